#pragma once

#include "common/buffer.h"

/* Appends a formatted description to `error_message`, and evaluates to `result`. */
#define error_format(error_message, result, ...) (buffer_printf((error_message), __VA_ARGS__), (result))

/* For a failed system call: also appends ": " and strerror(errno), and returns -errno. */
int error_format_errno(struct buffer *error_message, const char *format, ...) PRINTF_LIKE(2);
