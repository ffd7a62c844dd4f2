#pragma once

#include "common/buffer.h"

/* Output, exit statuses and process titles of the `mcpool` commands. */

/* The values follow the shell and <sysexits.h>. */
constexpr int EXIT_USAGE = 2;
constexpr int EXIT_NO_BROKER = 69;
constexpr int EXIT_CANNOT_RUN = 126;
constexpr int EXIT_NOT_FOUND = 127;
constexpr int STATUS_CONTINUE = -1; /* in place of an exit status: the command has not finished */

/* Prints a message on stderr. Newlines are kept, and other control characters are escaped. */
void cli_warn(const char *format, ...) PRINTF_LIKE(1);

/* These print an error and evaluate to an exit status. */
#define cli_fail(status, ...) (cli_warn(__VA_ARGS__), (status))
int cli_fail_library(int status);                               /* an enum mcpool_status */
int cli_fail_exec(const char *command, int error);              /* the errno of an exec function */
int cli_fail_monitor(int result, struct buffer *error_message); /* -errno; -ESRCH if no broker runs */

/* Truncates `argument` at "=", since a secret may follow. */
int cli_fail_usage(const char *command, const char *error_message, const char *argument);

/* These write to stdout and return an exit status. */
int cli_print(struct span text);
int cli_print_buffer(const struct buffer *text);

/* Renames a forked helper, so that `ps` and process searches do not mistake it for the shim or the server. */
void process_title_init(const char *last_argument);
void process_title_set(const char *title); /* overwrites this process's arguments */
