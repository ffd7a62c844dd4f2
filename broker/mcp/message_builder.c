#include "broker/mcp/message_builder.h"

void built_message_deinit(struct built_message *built) {
        buffer_deinit(&built->text);
}

struct splice *message_wrap_text(struct built_message *built, struct span text) {
        struct parse_error error;

        if (built->text.failed || !message_parse_lenient(&built->message, text, &error))
                return nullptr;
        splice_init(&built->splice, &built->message);
        return &built->splice;
}

struct splice *message_format_error(struct built_message *built, struct span id, enum error_code code,
                                    const char *error_message) {
        message_write_error(&built->text, id, code, span_from_string(error_message));
        return message_wrap_text(built, buffer_to_span(&built->text));
}
