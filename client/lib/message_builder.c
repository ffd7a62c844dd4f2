#include "client/lib/message_builder.h"

#include <inttypes.h>

#include "client/lib/error.h"
#include "common/message.h"

#define CLIENT_INFO "{\"name\":\"mcpool\",\"version\":\"" MCPOOL_VERSION "\"}"
#define META_VERSION META_PREFIX "protocolVersion"
#define META_CAPABILITIES META_PREFIX "clientCapabilities"
#define META_CLIENT META_PREFIX "clientInfo"
#define WHITESPACE " \t\r\n"

/* The broker validates every line. Bodies up to this size are also validated here, for a better error. */
constexpr size_t MAX_VALIDATED_SIZE = 64 * KIB;

static const char meta_keys[][48] = { META_VERSION, META_CAPABILITIES, META_CLIENT };

int message_builder_init(struct message_builder *builder, const struct mcpool_target *target) {
        struct span version = buffer_to_span(&target->version);
        struct span capabilities = buffer_to_span(&target->capabilities);

        *builder = (struct message_builder){};
        if (target->is_modern) {
                buffer_printf(&builder->meta,
                              "{\"" META_VERSION "\":%.*s,\"" META_CAPABILITIES "\":%.*s,\"" META_CLIENT
                              "\":" CLIENT_INFO "}",
                              SPAN_ARGS(version), SPAN_ARGS(capabilities));
                buffer_printf(&builder->prefix,
                              JSONRPC_PREFIX
                              "\"id\":%d,\"method\":\"server/discover\",\"params\":{\"_meta\":%.*s}}\n",
                              INITIAL_REQUEST_ID, SPAN_ARGS(buffer_to_span(&builder->meta)));
        } else {
                buffer_printf(&builder->prefix,
                              JSONRPC_PREFIX
                              "\"id\":%d,\"method\":\"initialize\",\"params\":{\"protocolVersion\":%.*s,"
                              "\"capabilities\":%.*s,\"clientInfo\":" CLIENT_INFO "}}\n",
                              INITIAL_REQUEST_ID, SPAN_ARGS(version), SPAN_ARGS(capabilities));
        }
        if (builder->prefix.failed || builder->meta.failed)
                return error_set_system(ENOMEM, "build the initial request");
        return MCPOOL_OK;
}

void message_builder_deinit(struct message_builder *builder) {
        buffer_deinit(&builder->meta);
        buffer_deinit(&builder->prefix);
        buffer_deinit(&builder->compacted_body);
}

/* Sets the body to the JSON object `text`, or to "{}" for nullptr. `name` identifies it in errors. */
static int set_body(struct message_builder *builder, const char *text, const char *name, bool must_validate) {
        size_t indent = text ? strspn(text, WHITESPACE) : 0;
        const char *start = text ? text + indent : "{}";
        const char *line_end = strchrnul(start, '\n');
        struct span body = { start, (size_t)(line_end - start) + strlen(line_end) };
        bool has_newline = *line_end;

        if ((must_validate || has_newline || body.size <= MAX_VALIDATED_SIZE) &&
            validate_json_object(name, (struct span){ start - indent, indent + body.size }) < 0)
                return MCPOOL_E_INVALID;
        if (!json_is_object(body))
                return error_set(MCPOOL_E_INVALID, "%s: not a JSON object", name);
        buffer_clear(&builder->compacted_body);
        if (has_newline)
                json_append_compact(&builder->compacted_body, body);
        builder->body = has_newline ? buffer_to_span(&builder->compacted_body) : body;
        return builder->compacted_body.failed ? error_set_system(ENOMEM, "build a message") : MCPOOL_OK;
}

static int finish_message(struct message_builder *builder, struct span suffix) {
        size_t size = builder->prefix.size + builder->body.size + suffix.size - strlen("\n");

        builder->suffix = suffix;
        if (builder->prefix.failed)
                return error_set_system(ENOMEM, "build a message");
        if (size > LIMIT_MESSAGE_BYTES)
                return error_set(MCPOOL_E_INVALID, "the message (%zu bytes) exceeds the limit of %zu MiB",
                                 size, LIMIT_MESSAGE_BYTES / MIB);
        return MCPOOL_OK;
}

static void begin_method_message(struct message_builder *builder, const char *method, bool is_request) {
        char id[32] = "";

        if (is_request)
                snprintf(id, sizeof(id), "\"id\":%" PRIu64 ",", ++builder->last_id);
        buffer_clear(&builder->prefix);
        buffer_append(&builder->prefix, SPAN(JSONRPC_PREFIX));
        buffer_append(&builder->prefix, span_from_string(id));
        buffer_append(&builder->prefix, SPAN("\"method\":"));
        json_encode_string(&builder->prefix, span_from_string(method));
}

/* Moves the start of `params` into the prefix, and appends the `_meta` members that `params` lacks. */
static void insert_meta(struct message_builder *builder, struct span *params) {
        struct span caller_meta = json_get(*params, "_meta"), default_meta = buffer_to_span(&builder->meta);
        const char *first_member = (json_is_object(caller_meta) ? caller_meta.data : params->data) + 1;
        size_t moved_size = (size_t)(first_member - params->data);
        const char *separator = "";

        buffer_append(&builder->prefix, (struct span){ params->data, moved_size });
        *params = span_skip(*params, moved_size);
        if (caller_meta.size == 0) {
                buffer_append(&builder->prefix, SPAN("\"_meta\":"));
                buffer_append(&builder->prefix, default_meta);
                separator = ",";
        }
        for (size_t i = 0; i < ARRAY_SIZE(meta_keys) && json_is_object(caller_meta); i++) {
                if (json_get(caller_meta, meta_keys[i]).size)
                        continue;
                buffer_printf(&builder->prefix, "%s\"%s\":%.*s", separator, meta_keys[i],
                              SPAN_ARGS(json_get(default_meta, meta_keys[i])));
                separator = ",";
        }
        if (first_member[strspn(first_member, WHITESPACE)] != '}')
                buffer_append(&builder->prefix, span_from_string(separator));
}

static int build_method_message(struct message_builder *builder, const char *method, const char *params,
                                bool is_request) {
        bool needs_meta = is_request && builder->meta.size;

        if (!method || !*method)
                return error_set(MCPOOL_E_INVALID, "the method is empty");
        begin_method_message(builder, method, is_request);
        builder->body = SPAN_NONE;
        if (params || needs_meta) {
                int r = set_body(builder, params, "params", needs_meta);

                if (r < 0)
                        return r;
                buffer_append(&builder->prefix, SPAN(",\"params\":"));
        }
        if (needs_meta)
                insert_meta(builder, &builder->body);
        return finish_message(builder, SPAN("}\n"));
}

int build_request(struct message_builder *builder, const char *name, const char *json) {
        return build_method_message(builder, name, json, true);
}

int build_notification(struct message_builder *builder, const char *name, const char *json) {
        return build_method_message(builder, name, json, false);
}

int build_tool_call(struct message_builder *builder, const char *name, const char *json) {
        if (!name || !*name)
                return error_set(MCPOOL_E_INVALID, "the tool name is empty");

        int r = set_body(builder, json, "arguments", false);
        if (r < 0)
                return r;
        begin_method_message(builder, "tools/call", true);
        buffer_append(&builder->prefix, SPAN(",\"params\":{\"name\":"));
        json_encode_string(&builder->prefix, span_from_string(name));
        if (builder->meta.size) {
                buffer_append(&builder->prefix, SPAN(",\"_meta\":"));
                buffer_append(&builder->prefix, buffer_to_span(&builder->meta));
        }
        buffer_append(&builder->prefix, SPAN(",\"arguments\":"));
        return finish_message(builder, SPAN("}}\n"));
}

static int validate_id(const char *id) {
        if (!id || strchr(id, '\n') || json_validate(span_from_string(id), nullptr) ||
            !strchr("\"-0123456789", id[0]))
                return error_set(MCPOOL_E_INVALID, "id: not a JSON string or number on one line");
        return MCPOOL_OK;
}

int build_result_response(struct message_builder *builder, const char *id, const char *result) {
        int r = validate_id(id) ?: set_body(builder, result, "result", false);

        if (r < 0)
                return r;
        buffer_clear(&builder->prefix);
        buffer_printf(&builder->prefix, JSONRPC_PREFIX "\"id\":%s,\"result\":", id);
        return finish_message(builder, SPAN("}\n"));
}

int build_error_response(struct message_builder *builder, const char *id, int code,
                         const char *error_message) {
        int r = validate_id(id);

        if (r < 0)
                return r;
        buffer_clear(&builder->prefix);
        message_write_error(&builder->prefix, span_from_string(id), code, span_from_string(error_message));
        builder->body = SPAN_NONE;
        return finish_message(builder, SPAN("\n"));
}
