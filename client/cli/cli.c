#include "client/cli/cli.h"

#include <mcpool.h>
#include <sys/prctl.h>

static size_t title_capacity; /* the arguments are contiguous, starting at program_invocation_name */

void process_title_init(const char *last_argument) {
        title_capacity = (size_t)(strchr(last_argument, '\0') + 1 - program_invocation_name);
}

void process_title_set(const char *title) {
        prctl(PR_SET_NAME, title);
        memset(program_invocation_name, 0, title_capacity);
        snprintf(program_invocation_name, title_capacity, "%s", title);
}

void cli_warn(const char *format, ...) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        CLEANUP(buffer_deinit) struct buffer printable = {};
        va_list arguments;

        va_start(arguments, format);
        buffer_vprintf(&text, format, arguments);
        va_end(arguments);
        for (struct span remaining = span_from_string(buffer_to_string(&text)); remaining.size;) {
                buffer_append(&printable, printable.size ? SPAN("\n  ") : SPAN_NONE);
                buffer_append_printable(&printable, span_split(&remaining, '\n'));
        }
        fprintf(stderr, "mcpool: %s\n", buffer_to_string(&printable));
}

int cli_fail_library(int status) {
        if (status == MCPOOL_E_REPLY)
                return cli_fail(EXIT_FAILURE, "error %d: %s", mcpool_error_code(), mcpool_error());
        cli_warn("%s", mcpool_error());
        if (status == MCPOOL_E_NO_BROKER || status == MCPOOL_E_CONFINED || status == MCPOOL_E_VERSION)
                return EXIT_NO_BROKER;
        return status == MCPOOL_E_INVALID ? EXIT_USAGE : EXIT_FAILURE;
}

/* Prints only the first token of `command`, since the rest of a mistyped command may be a secret. */
int cli_fail_exec(const char *command, int error) {
        return cli_fail(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run %.*s: %s",
                        (int)strcspn(command, " \t="), command, strerror(error));
}

int cli_fail_monitor(int result, struct buffer *error_message) {
        return cli_fail(result == -ESRCH ? EXIT_NO_BROKER : EXIT_FAILURE, "%s",
                        buffer_to_string(error_message));
}

int cli_print(struct span text) {
        if (fwrite(text.data, 1, text.size, stdout) == text.size && fflush(stdout) == 0)
                return EXIT_SUCCESS;
        return cli_fail(EXIT_FAILURE, "cannot write the output: %s", strerror(errno));
}

int cli_print_buffer(const struct buffer *text) {
        return text->failed ? cli_fail(EXIT_FAILURE, "%s", strerror(ENOMEM))
                            : cli_print(buffer_to_span(text));
}

int cli_fail_usage(const char *command, const char *error_message, const char *argument) {
        return cli_fail(EXIT_USAGE, "%s '%.*s'; see 'mcpool %s%s--help'", error_message,
                        (int)strcspn(argument, "="), argument, command, *command ? " " : "");
}
