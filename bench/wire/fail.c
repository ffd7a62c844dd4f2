#include "bench/wire/fail.h"

#include <errno.h>

void fail(const char *format, ...) {
        struct buffer error_message = {};
        va_list arguments;

        va_start(arguments, format);
        buffer_vprintf(&error_message, format, arguments);
        va_end(arguments);
        fprintf(stderr, "%s: %s\n", program_invocation_short_name, buffer_to_string(&error_message));
        exit(EXIT_FAILURE);
}

int check_syscall_result(long result, const char *call) {
        if (result < 0)
                fail("%s: %s", call, strerror(errno));
        return (int)result;
}

void *allocate_or_fail(size_t count, size_t size) {
        void *memory = calloc(count, size);

        if (!memory)
                fail("out of memory");
        return memory;
}

struct span get_span_or_fail(const struct buffer *buffer) {
        if (buffer->failed)
                fail("out of memory");
        return buffer_to_span(buffer);
}

char *format_string(const char *format, ...) {
        va_list arguments;
        char *text;

        va_start(arguments, format);
        CHECK_SYSCALL(vasprintf(&text, format, arguments));
        va_end(arguments);
        return text;
}
