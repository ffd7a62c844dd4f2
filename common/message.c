#include "common/message.h"

#include "common/json_scan.h"

struct parser {
        struct json_scanner scanner;
        struct message *message;
        enum error_code code; /* reported unless the nesting limit was exceeded */
};

/* A member that the parser indexes. A table of fields ends with an empty name. */
struct field {
        struct span name;
        size_t offset;               /* of its span in struct message */
        const struct field *members; /* the fields to index inside it, if it is an object */
};

#define FIELD(name, member, nested_fields) { SPAN(name), offsetof(struct message, member), nested_fields }
#define END_OF_FIELDS { SPAN_NONE, 0, nullptr }

static const struct field meta_fields[] = {
        FIELD("progressToken", progress_token, nullptr),
        FIELD(META_PREFIX "protocolVersion", protocol_version, nullptr),
        FIELD(META_PREFIX "clientCapabilities", client_capabilities, nullptr),
        FIELD(META_PREFIX "subscriptionId", subscription_id, nullptr),
        FIELD(META_PREFIX "logLevel", log_level, nullptr),
        FIELD(META_PREFIX "related-task", related_task, nullptr),
        END_OF_FIELDS,
};

static const struct field params_fields[] = {
        FIELD("name", name, nullptr),
        FIELD("_meta", meta, meta_fields),
        FIELD("uri", uri, nullptr),
        FIELD("progressToken", params_token, nullptr),
        FIELD("requestId", request_id, nullptr),
        FIELD("task", task, nullptr),
        FIELD("taskId", task_id, nullptr),
        END_OF_FIELDS,
};

static const struct field result_fields[] = {
        FIELD("_meta", meta, meta_fields),
        FIELD("task", task, nullptr),
        FIELD("taskId", task_id, nullptr),
        END_OF_FIELDS,
};

static const struct field envelope_fields[] = {
        FIELD("id", id, nullptr),
        FIELD("method", method_name, nullptr),
        FIELD("params", params, params_fields),
        FIELD("result", result, result_fields),
        FIELD("error", error, nullptr),
        END_OF_FIELDS,
};

static inline bool key_equals(struct span string, bool has_escapes, struct span name) {
        if (has_escapes)
                return json_string_equals(string, name.data);
        return string.size - 2 == name.size && memcmp(string.data + 1, name.data, name.size) == 0;
}

/* Unrolled over a constant table, this becomes a few comparisons of whole words. */
ALWAYS_INLINE const struct field *find_unescaped_key(const struct field *fields, size_t count,
                                                     struct span key) {
#pragma GCC unroll 8
        for (size_t i = 0; i < count - 1; i++)
                if (key_equals(key, false, fields[i].name))
                        return &fields[i];
        return nullptr;
}

static const struct field *find_field(const struct field *fields, struct span key, bool has_escapes) {
        if (has_escapes) {
                while (fields->name.size && !key_equals(key, true, fields->name))
                        fields++;
                return fields->name.size ? fields : nullptr;
        }
        if (fields == envelope_fields)
                return find_unescaped_key(envelope_fields, ARRAY_SIZE(envelope_fields), key);
        if (fields == params_fields)
                return find_unescaped_key(params_fields, ARRAY_SIZE(params_fields), key);
        if (fields == result_fields)
                return find_unescaped_key(result_fields, ARRAY_SIZE(result_fields), key);
        return find_unescaped_key(meta_fields, ARRAY_SIZE(meta_fields), key);
}

static bool reject(struct parser *parser, enum error_code code, const char *cursor, const char *description) {
        parser->code = code;
        json_scan_fail(&parser->scanner, cursor, description);
        return false;
}

static const char *scan_object(struct parser *parser, const char *cursor, const struct field *fields,
                               unsigned depth);

static struct span *get_field_span(struct message *message, const struct field *field) {
        return (void *)((char *)message + field->offset);
}

static void clear_fields(struct message *message, const struct field *fields) {
        for (; fields->name.size; fields++) {
                *get_field_span(message, fields) = (struct span){};
                if (fields->members)
                        clear_fields(message, fields->members);
        }
}

/* Indexes `fields` from `value` alone, which has been scanned already. Field tables nest three deep, so no
 * byte is scanned more than a constant number of times. */
[[gnu::cold]] static void reindex_fields(struct parser *parser, struct span value, const struct field *fields,
                                         unsigned depth) {
        clear_fields(parser->message, fields);
        if (json_is_object(value))
                scan_object(parser, value.data, fields, depth);
}

static const char *scan_member(struct parser *parser, const char *cursor, const struct field *fields,
                               unsigned depth) {
        struct json_scanner *scanner = &parser->scanner;
        struct span key = SPAN_NONE;

        json_scanner_set_special(scanner, false);
        cursor = json_scan_key(scanner, cursor, scanner->end, &key);
        if (!cursor)
                return nullptr;

        const struct field *field = find_field(fields, key, scanner->has_special_character);
        const char *value_end;
        if (json_peek(&cursor, scanner->end, '"'))
                value_end = json_scan_string(scanner, cursor, scanner->end);
        else if (field && field->members && json_peek(&cursor, scanner->end, '{'))
                value_end = scan_object(parser, cursor, field->members, depth + 1);
        else
                value_end = json_scan_value(scanner, cursor, depth);
        if (!value_end || !field)
                return value_end;

        struct span *value = get_field_span(parser->message, field);
        bool is_duplicate = value->size > 0;
        *value = span_from_range(cursor, value_end);
        if (LIKELY(!is_duplicate))
                return value_end;

        /* Parsers disagree on duplicates, so the broker and a server could read different values. */
        if (!scanner->is_lenient) {
                reject(parser, ERROR_INVALID_REQUEST, key.data, "duplicate routing key");
                return nullptr;
        }
        if (field->members)
                reindex_fields(parser, *value, field->members, depth + 1);
        return value_end;
}

/* `cursor` is at the opening brace. `depth` includes this object. */
static const char *scan_object(struct parser *parser, const char *cursor, const struct field *fields,
                               unsigned depth) {
        const char *end = parser->scanner.end;

        cursor = json_skip_space(cursor + 1, end);
        if (cursor < end && *cursor == '}')
                return cursor + 1;
        while ((cursor = scan_member(parser, cursor, fields, depth)) && json_peek(&cursor, end, ','))
                cursor++;
        if (cursor && cursor < end && *cursor == '}')
                return cursor + 1;
        return cursor ? json_scan_fail(&parser->scanner, cursor, "expected ',' or '}'") : nullptr;
}

static bool is_id(struct span value) {
        return json_is_string(value) || json_is_number(value);
}

static bool reject_value(struct parser *parser, struct span value, const char *description) {
        return reject(parser, ERROR_INVALID_REQUEST, (value.size ? value : parser->message->text).data,
                      description);
}

static bool classify_request(struct parser *parser, struct message *message) {
        struct span params = message->params;

        if (!json_is_string(message->method_name))
                return reject_value(parser, message->method_name, "the method is not a string");
        if (message->result.size || message->error.size)
                return reject_value(parser, message->text, "a request has a result or an error");
        if (message->id.size && !is_id(message->id))
                return reject_value(parser, message->id, "the id is not a string or a number");
        if (params.size && !json_is_object(params) && !json_is_array(params) && !json_is_null(params))
                return reject_value(parser, params, "params is not an object or an array");

        message->kind = message->id.size ? MESSAGE_REQUEST : MESSAGE_NOTIFICATION;
        message->method = method_find(message->method_name);
        if (message->kind == MESSAGE_NOTIFICATION)
                message->progress_token =
                        message->method == METHOD_PROGRESS ? message->params_token : SPAN_NONE;
        return true;
}

static bool classify_response(struct parser *parser, struct message *message) {
        /* Some libraries write both members, with null in the one that does not apply. */
        if (message->result.size && json_is_null(message->error))
                message->error = SPAN_NONE;
        if (message->error.size && json_is_null(message->result))
                message->result = SPAN_NONE;

        if (!message->result.size && !message->error.size)
                return reject_value(parser, message->text, "a message needs a method, a result or an error");
        if (message->result.size && message->error.size)
                return reject_value(parser, message->error, "a response has both a result and an error");
        if (!is_id(message->id) && (message->result.size || (message->id.size && !json_is_null(message->id))))
                return reject_value(parser, message->id, "the id is not a string or a number");

        message->kind = message->result.size ? MESSAGE_RESULT : MESSAGE_ERROR;
        message->progress_token = SPAN_NONE;
        return true;
}

/* Removes the envelope members that Python's SDK ignores, so that classification sees one kind of message. */
static void remove_ignored_members(struct parser *parser, struct message *message) {
        const struct span absent = {};
        bool has_method = json_is_string(message->method_name);
        bool is_error = json_is_object(message->error) && (!has_method || is_id(message->id));

        if (has_method && !is_error) {
                bool has_other_body = message->result.size > 0;

                message->result = message->error = absent;
                if (!is_id(message->id))
                        message->id = absent;
                if (has_other_body)
                        reindex_fields(parser, message->params, params_fields, 2);
        } else if (message->result.size || message->error.size) {
                bool has_other_body = message->params.size || (is_error && message->result.size);

                message->method_name = message->params = absent;
                if (is_error)
                        message->result = absent;
                else if (json_is_object(message->result))
                        message->error = absent;
                if (has_other_body) {
                        clear_fields(message, params_fields);
                        reindex_fields(parser, message->result, result_fields, 2);
                }
        }
}

static bool classify_message(struct parser *parser, struct message *message) {
        if (json_is_array(message->text)) {
                message->kind = MESSAGE_BATCH;
                return !json_is_empty(message->text) ||
                       reject_value(parser, message->text, "the batch is empty");
        }
        if (!json_is_object(message->text))
                return reject_value(parser, message->text, "the message is not a JSON object");

        if (parser->scanner.is_lenient)
                remove_ignored_members(parser, message);

        static_assert(LIMIT_ID_BYTES == 4096, "update the error message");
        if (message->id.size > LIMIT_ID_BYTES)
                return reject(parser, ERROR_LIMIT, message->id.data, "the id is longer than 4096 bytes");
        return message->method_name.size ? classify_request(parser, message)
                                         : classify_response(parser, message);
}

/* Returns the end of the string at `cursor`, whatever it contains. */
static const char *skip_unvalidated_string(const char *cursor, const char *end) {
        for (cursor++; cursor < end && *cursor != '"'; cursor++)
                if (*cursor == '\\' && end - cursor > 1)
                        cursor++;
        return cursor < end ? cursor + 1 : end;
}

static void recover_member(struct message *message, const char *cursor, const char *end, bool is_lenient) {
        struct json_scanner scanner = { .end = end };
        struct span key = SPAN_NONE;

        cursor = json_scan_key(&scanner, cursor, end, &key);
        if (!cursor)
                return;

        bool is_method = json_string_equals(key, "method");
        struct span *field = is_method ? &message->method_name : &message->id;
        cursor = json_skip_space(cursor, end);
        struct span remaining = span_from_range(cursor, end);
        if ((field->size && !is_lenient) ||
            !(is_method || (json_string_equals(key, "id") && is_id(remaining))))
                return;

        /* A truncated number could be another request's id, so a delimiter must follow it. */
        const char *value_end = json_scan_value(&scanner, cursor, 0);
        const char *next = value_end;
        if (value_end &&
            (json_is_string(remaining) || json_peek(&next, end, ',') || json_peek(&next, end, '}')))
                *field = span_from_range(cursor, value_end);
}

/* Finds the id and method of an invalid message by tracking only brackets and quotes. The TypeScript SDK
 * writes the id last, after any error, and without the id the requester would never get a response. */
static void recover_id_and_method(struct message *message, const char *cursor, const char *end,
                                  bool is_lenient) {
        size_t depth = 1;

        *message = (struct message){};
        if (!json_peek(&cursor, end, '{'))
                return;
        for (cursor++; cursor < end && depth > 0;) {
                if (*cursor == '"') {
                        if (depth == 1)
                                recover_member(message, cursor, end, is_lenient);
                        cursor = skip_unvalidated_string(cursor, end);
                        continue;
                }
                depth += *cursor == '{' || *cursor == '[';
                depth -= *cursor == '}' || *cursor == ']';
                cursor++;
        }
}

static bool parse_message(struct message *message, struct span text, bool is_lenient,
                          struct parse_error *error) {
        if (text.size == 0)
                text = SPAN_NONE;

        const char *start = text.data;
        const char *end = start + text.size;
        struct parser parser = { { .end = end, .is_lenient = is_lenient }, message, ERROR_PARSE };

        /* Forces a function call: the inline `rep stos` of a memset() costs a tenth of the whole parse. */
        explicit_bzero(message, sizeof(*message));
        const char *value_end = json_peek(&start, end, '{') ? scan_object(&parser, start, envelope_fields, 1)
                                                            : json_scan_value(&parser.scanner, start, 0);
        if (value_end && json_scan_end(&parser.scanner, value_end)) {
                message->text = span_from_range(start, value_end);
                if (classify_message(&parser, message))
                        return true;
        }

        *error = (struct parse_error){
                .code = parser.scanner.is_too_deep ? ERROR_LIMIT : parser.code,
                .description = parser.scanner.error_message,
                .offset = (size_t)(parser.scanner.error_position - text.data),
        };
        recover_id_and_method(message, start, end, is_lenient);
        return false;
}

bool message_parse(struct message *message, struct span text, struct parse_error *error) {
        return parse_message(message, text, false, error);
}

bool message_parse_lenient(struct message *message, struct span text, struct parse_error *error) {
        return parse_message(message, text, true, error);
}

int message_get_error_code(struct span error) {
        int64_t code;
        bool is_integer = json_to_integer(json_get(error, "code"), &code);

        return is_integer && code >= INT_MIN && code <= INT_MAX ? (int)code : 0;
}

void message_write_error(struct buffer *out, struct span id, int code, struct span text) {
        buffer_append(out, SPAN(JSONRPC_PREFIX));
        if (id.size)
                buffer_printf(out, "\"id\":%.*s,", SPAN_ARGS(id));
        buffer_printf(out, "\"error\":{\"code\":%d,\"message\":", code);
        json_encode_string(out, text);
        buffer_append(out, SPAN("}}"));
}
