/* The one-pass index agrees with json_get(), and every parse error yields a valid error response. */

#include "common/message.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/json_grammar.h"

static void check_member(struct span actual, struct span object, const char *key) {
        struct span expected = json_get(object, key);

        INVARIANT(actual.size == expected.size && (!actual.size || actual.data == expected.data));
}

static void check_index(const struct message *message) {
        bool has_method = message->kind == MESSAGE_REQUEST || message->kind == MESSAGE_NOTIFICATION;

        if (message->kind != MESSAGE_NOTIFICATION)
                check_member(message->id, message->text, "id");
        if (has_method) {
                check_member(message->method_name, message->text, "method");
                check_member(message->params, message->text, "params");
        }
        check_member(message->name, message->params, "name");
        check_member(message->uri, message->params, "uri");
        check_member(message->request_id, message->params, "requestId");
        INVARIANT(has_method == json_is_string(message->method_name));
        INVARIANT((message->method == METHOD_TOOLS_CALL) ==
                  json_string_equals(message->method_name, "tools/call"));
        if (message->kind == MESSAGE_RESULT)
                check_member(message->result, message->text, "result");
        if (message->kind == MESSAGE_ERROR)
                check_member(message->error, message->text, "error");
        if (message->kind == MESSAGE_REQUEST)
                check_member(message->progress_token, message->meta, "progressToken");
        if (has_method || !message->params.size) {
                check_member(message->meta, has_method ? message->params : message->result, "_meta");
                check_member(message->task_id, has_method ? message->params : message->result, "taskId");
        }
        check_member(message->protocol_version, message->meta, "io.modelcontextprotocol/protocolVersion");
        check_member(message->subscription_id, message->meta, "io.modelcontextprotocol/subscriptionId");
}

static void check_parse_error(const struct message *message, const struct parse_error *error,
                              struct span text, bool is_json) {
        SCRATCH response = {};

        INVARIANT(error->offset <= text.size && !(error->code == ERROR_PARSE && is_json));
        INVARIANT(!message->method_name.size || grammar_accepts(message->method_name));
        message_write_error(&response, message->id, error->code, span_from_string(error->description));
        INVARIANT(grammar_accepts(buffer_to_span(&response)));
}

/* `strict` is nullptr if message_parse() rejected `text`. */
static void check_lenient_parser(struct span text, const struct message *strict) {
        struct message message;
        struct parse_error error;
        SCRATCH standardized = {};

        append_standardized(&standardized, text);
        bool is_json = grammar_accepts(buffer_to_span(&standardized));
        if (!message_parse_lenient(&message, text, &error)) {
                INVARIANT(!strict);
                check_parse_error(&message, &error, text, is_json);
                return;
        }
        INVARIANT(is_json && (!strict || strict->kind == message.kind));
        INVARIANT(message.method_name.size || !message.params.size);
        INVARIANT(!!message.method_name.size + !!message.result.size + !!message.error.size ==
                  (message.kind != MESSAGE_BATCH));
        check_index(&message);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
        struct span text = make_input_span(data, size);
        struct message message;
        struct parse_error error;
        bool is_accepted = message_parse(&message, text, &error);

        if (is_accepted) {
                INVARIANT(grammar_accepts(text));
                check_index(&message);
        } else {
                check_parse_error(&message, &error, text, grammar_accepts(text));
        }
        check_lenient_parser(text, is_accepted ? &message : nullptr);
        return 0;
}
