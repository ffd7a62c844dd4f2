#include "client/lib/error.h"

#include "common/message.h"

/* Fixed in size, because heap memory would need a thread destructor and its allocation could fail. */
static thread_local struct {
        int code;
        char message[8 * KIB];
} last_error;

const char *mcpool_error(void) {
        return last_error.message;
}

int mcpool_error_code(void) {
        return last_error.code;
}

void error_record(int code, const char *format, ...) {
        va_list arguments;

        last_error.code = code;
        va_start(arguments, format);
        vsnprintf(last_error.message, sizeof(last_error.message), format, arguments);
        va_end(arguments);
}

int error_record_jsonrpc(struct span error) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        json_decode_string(&text, json_get(error, "message"));
        error_record(message_get_error_code(error), "%s",
                     text.size ? buffer_to_string(&text) : "the server responded with an error");
        return last_error.code;
}

int error_set_from_result(int result, struct buffer *error_message) {
        if (result == 0)
                return MCPOOL_OK;
        return error_set(result == -ENOMEM ? MCPOOL_E_SYSTEM : MCPOOL_E_INVALID, "%s",
                         error_message->size ? buffer_to_string(error_message) : strerror(-result));
}

int validate_json_object(const char *name, struct span text) {
        size_t offset = 0;
        const char *syntax_error = json_validate(text, &offset);

        if (syntax_error)
                return error_set(MCPOOL_E_INVALID, "%s: not JSON: %s at byte %zu", name, syntax_error,
                                 offset);
        if (!json_is_object(span_trim(text)))
                return error_set(MCPOOL_E_INVALID, "%s: not a JSON object", name);
        return MCPOOL_OK;
}
