#include "broker/mcp/mcp_headers.h"

#include <sodium.h>

#include "broker/mcp/header_lines.h"
#include "common/hash.h"
#include "common/string_list.h"

#define ANNOTATION "x-mcp-header"
#define LOWERCASE_TOKEN_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789!#$%&'*+-.^_`|~"
#define BASE64_PREFIX "=?base64?"
#define BASE64_SUFFIX "?="

constexpr unsigned MAX_TOOLS = 16384;
constexpr size_t MAX_PARAMS = 256;

struct tool_schema {
        UT_hash_handle hh;
        struct span schema;
        char bytes[]; /* the tool name, followed by the schema */
};

static bool is_base64_encoded(struct span text) {
        return span_starts_with(text, SPAN(BASE64_PREFIX)) &&
               span_equal(span_get_suffix(text, strlen(BASE64_SUFFIX)), SPAN(BASE64_SUFFIX));
}

static bool is_scalar(struct span value) {
        return value.size && !json_is_object(value) && !json_is_array(value) && !json_is_null(value);
}

static bool needs_encoding(struct span text) {
        for (size_t i = 0; i < text.size; i++)
                if (!isprint((unsigned char)text.data[i]))
                        return true;
        return span_trim(text).size != text.size || is_base64_encoded(text);
}

static void append_base64(struct buffer *out, struct span text) {
        size_t size = sodium_base64_encoded_len(text.size, sodium_base64_VARIANT_ORIGINAL);

        buffer_append(out, SPAN(BASE64_PREFIX));

        char *free_space = buffer_reserve(out, size);
        if (free_space) {
                sodium_bin2base64(free_space, size, (const uint8_t *)text.data, text.size,
                                  sodium_base64_VARIANT_ORIGINAL);
                out->size += size - 1;
        }
        buffer_append(out, SPAN(BASE64_SUFFIX));
}

void mcp_headers_append_value(struct buffer *lines, struct span name, struct span value) {
        CLEANUP(buffer_deinit) struct buffer text = {}, encoded = {};

        if (!is_scalar(value))
                return;
        if (json_is_string(value)) {
                json_decode_string(&text, value);
                value = buffer_to_span(&text);
        }
        if (needs_encoding(value)) {
                append_base64(&encoded, value);
                value = buffer_to_span(&encoded);
        }
        header_append(lines, name, value);
        lines->failed |= text.failed || encoded.failed;
}

static bool decode_base64(struct buffer *out, struct span encoded) {
        struct span digits = span_skip(encoded, strlen(BASE64_PREFIX));
        char *free_space = digits.size >= strlen(BASE64_SUFFIX) ? buffer_reserve(out, digits.size) : nullptr;

        return free_space && sodium_base642bin((uint8_t *)free_space, digits.size, digits.data,
                                               digits.size - strlen(BASE64_SUFFIX), nullptr, &out->size,
                                               nullptr, sodium_base64_VARIANT_ORIGINAL) == 0;
}

static bool is_equal_integer(struct span text, struct span value) {
        int64_t header_number, body_number;

        return !json_validate(text, nullptr) && json_to_integer(text, &header_number) &&
               json_to_integer(value, &body_number) && header_number == body_number;
}

bool mcp_header_matches(struct span header, struct span value) {
        CLEANUP(buffer_deinit) struct buffer decoded = {}, text = {};

        if (!header.data || !is_scalar(value))
                return !header.data && !is_scalar(value);
        if (is_base64_encoded(header)) {
                if (!decode_base64(&decoded, header))
                        return false;
                header = buffer_to_span(&decoded);
        }
        if (!json_is_string(value))
                return span_equal(header, value) || is_equal_integer(header, value);
        json_decode_string(&text, value);
        return !text.failed && span_equal(header, buffer_to_span(&text));
}

struct span get_mcp_name(const struct message *message) {
        switch (message->method) {
        case METHOD_TOOLS_CALL:
        case METHOD_PROMPTS_GET:
                return message->name;
        case METHOD_RESOURCES_READ:
                return message->uri;
        default:
                return span_starts_with(message->method_name, SPAN("\"tasks")) ? message->task_id : SPAN_NONE;
        }
}

void mcp_headers_append_routing(const struct message *message, struct buffer *lines) {
        mcp_headers_append_value(lines, SPAN("Mcp-Method"), message->method_name);
        mcp_headers_append_value(lines, SPAN("Mcp-Name"), get_mcp_name(message));
}

struct annotation_scan {
        struct string_list names; /* lowercase x-mcp-header values found so far */
        bool is_invalid;
};

static bool can_have_annotation(struct span json) {
        return json.size && memmem(json.data, json.size, ANNOTATION, strlen(ANNOTATION));
}

static bool is_primitive(struct span type) {
        return json_string_equals(type, "string") || json_string_equals(type, "integer") ||
               json_string_equals(type, "boolean");
}

/* `type` may be an array, as for a nullable parameter. */
static bool is_header_type(struct span type) {
        struct json_cursor cursor = json_enter(type);
        bool has_primitive = is_primitive(type);

        for (struct span element; json_next_element(&cursor, &element);) {
                if (!is_primitive(element) && !json_string_equals(element, "null"))
                        return false;
                has_primitive |= is_primitive(element);
        }
        return has_primitive;
}

static void record_annotation(struct annotation_scan *scan, struct span value) {
        CLEANUP(buffer_deinit) struct buffer name = {};

        json_decode_string(&name, value);
        for (size_t i = 0; i < name.size; i++)
                name.data[i] = (char)tolower((unsigned char)name.data[i]);

        bool is_token = name.size && strspn(buffer_to_string(&name), LOWERCASE_TOKEN_CHARACTERS) == name.size;
        scan->is_invalid |= !is_token || name.failed || scan->names.count == MAX_PARAMS ||
                            string_list_contains(&scan->names, buffer_to_span(&name)) ||
                            string_list_add(&scan->names, buffer_to_span(&name)) < 0;
}

static bool is_data_keyword(struct span keyword) {
        return json_string_equals(keyword, "default") || json_string_equals(keyword, "const") ||
               json_string_equals(keyword, "enum") || json_string_equals(keyword, "examples");
}

enum schema_location {
        LOCATION_ROOT,
        LOCATION_PROPERTY, /* reached from the root through `properties` keywords only */
        LOCATION_OTHER,
};

/* Collects and validates the annotations in `schema`. LIMIT_NESTING bounds the recursion depth. */
static void scan_schema(struct annotation_scan *scan, struct span schema, enum schema_location location) {
        if (scan->is_invalid || !can_have_annotation(schema))
                return;

        struct json_cursor cursor = json_enter(schema);
        struct span key, value;
        while (json_is_array(schema) && json_next_element(&cursor, &value))
                scan_schema(scan, value, LOCATION_OTHER);
        while (json_is_object(schema) && json_next_member(&cursor, &key, &value)) {
                if (json_string_equals(key, ANNOTATION)) {
                        scan->is_invalid |=
                                location != LOCATION_PROPERTY || !is_header_type(json_get(schema, "type"));
                        record_annotation(scan, value);
                } else if (json_string_equals(key, "properties")) {
                        struct json_cursor properties = json_enter(value);

                        while (json_next_member(&properties, &key, &value))
                                scan_schema(scan, value,
                                            location == LOCATION_OTHER ? location : LOCATION_PROPERTY);
                } else if (!is_data_keyword(key)) {
                        scan_schema(scan, value, LOCATION_OTHER);
                }
        }
}

static struct tool_schema *find_tool(const struct tool_schema_cache *cache, struct span name) {
        struct tool_schema *tool;

        HASH_FIND(hh, cache->tools, name.data, name.size, tool);
        return tool;
}

/* An empty `schema` removes the tool. If storing fails, calls lack headers and the server rejects them. */
static void set_tool_schema(struct tool_schema_cache *cache, struct span name, struct span schema) {
        struct tool_schema *tool = find_tool(cache, name);

        if (tool) {
                HASH_DEL(cache->tools, tool);
                free(tool);
        }
        if (!schema.size || HASH_COUNT(cache->tools) == MAX_TOOLS)
                return;
        tool = malloc(sizeof(*tool) + name.size + schema.size);
        if (!tool)
                return;
        memcpy(mempcpy(tool->bytes, name.data, name.size), schema.data, schema.size);
        tool->schema = (struct span){ tool->bytes + name.size, schema.size };
        HASH_ADD_KEYPTR(hh, cache->tools, tool->bytes, name.size, tool);
        if (!tool->hh.tbl)
                free(tool);
}

/* Returns false if the tool has an invalid annotation. */
static bool update_tool(struct tool_schema_cache *cache, struct span tool) {
        CLEANUP(buffer_deinit) struct buffer name = {};
        struct span schema = json_get(tool, "inputSchema");
        struct annotation_scan scan = {};

        scan_schema(&scan, schema, LOCATION_ROOT);
        json_decode_string(&name, json_get(tool, "name"));
        set_tool_schema(cache, buffer_to_span(&name),
                        scan.names.count && !scan.is_invalid ? schema : SPAN_NONE);
        string_list_deinit(&scan.names);
        return !scan.is_invalid;
}

bool tool_schema_cache_update(struct tool_schema_cache *cache, const struct message *page,
                              struct buffer *filtered) {
        if (!cache->tools && !can_have_annotation(page->text))
                return false;

        CLEANUP(buffer_deinit) struct buffer valid_tools = {};
        struct span tools = json_get(page->result, "tools"), tool;
        bool has_dropped = false;
        for (struct json_cursor cursor = json_enter(tools); json_next_element(&cursor, &tool);) {
                if (update_tool(cache, tool))
                        buffer_printf(&valid_tools, "%s%.*s", valid_tools.size ? "," : "", SPAN_ARGS(tool));
                else
                        has_dropped = true;
        }
        if (has_dropped) {
                buffer_append(filtered, span_from_range(page->text.data, tools.data + 1));
                buffer_append(filtered, buffer_to_span(&valid_tools));
                buffer_append(filtered, span_from_range(tools.data + tools.size - 1,
                                                        page->text.data + page->text.size));
                filtered->failed |= valid_tools.failed;
        }
        return has_dropped;
}

bool tool_schema_cache_contains(const struct tool_schema_cache *cache, struct span tool) {
        return cache->is_complete || find_tool(cache, tool);
}

void tool_schema_cache_deinit(struct tool_schema_cache *cache) {
        struct tool_schema *tool = cache->tools;

        HASH_CLEAR(hh, cache->tools);
        for (struct tool_schema *next; tool; tool = next) {
                next = tool->hh.next;
                free(tool);
        }
        cache->is_complete = false;
}

static bool visit_params(struct span schema, struct span argument, tool_param_visitor visit, void *context) {
        CLEANUP(buffer_deinit) struct buffer name = {};
        struct span annotation = json_get(schema, ANNOTATION), key, property;

        if (annotation.size) {
                buffer_append(&name, SPAN("Mcp-Param-"));
                json_decode_string(&name, annotation);

                const char *header = buffer_to_string(&name);
                if (name.failed || !visit(context, header, argument))
                        return false;
        }
        for (struct json_cursor cursor = json_enter(json_get(schema, "properties"));
             json_next_member(&cursor, &key, &property);) {
                if (!can_have_annotation(property))
                        continue;
                buffer_clear(&name);
                json_decode_string(&name, key);

                struct span inner = json_get(argument, buffer_to_string(&name));
                if (name.failed || !visit_params(property, inner, visit, context))
                        return false;
        }
        return true;
}

bool tool_schema_cache_visit_params(const struct tool_schema_cache *cache, struct span tool,
                                    struct span request, tool_param_visitor visit, void *context) {
        const struct tool_schema *found = find_tool(cache, tool);

        return !found || visit_params(found->schema, json_get(json_get(request, "params"), "arguments"),
                                      visit, context);
}

static bool append_param(void *lines, const char *header, struct span argument) {
        mcp_headers_append_value(lines, span_from_string(header), argument);
        return true;
}

void tool_schema_cache_append_params(const struct tool_schema_cache *cache, struct span tool,
                                     struct span request, struct buffer *lines) {
        lines->failed |= !tool_schema_cache_visit_params(cache, tool, request, append_param, lines);
}
