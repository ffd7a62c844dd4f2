#include "common/error.h"

int error_format_errno(struct buffer *error_message, const char *format, ...) {
        int error = errno;
        va_list arguments;

        va_start(arguments, format);
        buffer_vprintf(error_message, format, arguments);
        va_end(arguments);
        buffer_printf(error_message, ": %s", strerror(error));
        return -error;
}
