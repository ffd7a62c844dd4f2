#pragma once

#include "common/buffer.h"

/*
 * A measurement taken after an error is invalid, so every error prints a message and exits. Each scenario
 * runs in its own process, and the runner cleans up after it.
 */
[[noreturn]] void fail(const char *format, ...) PRINTF_LIKE(1);

/* Returns the result of `call`. If that is negative, fails with errno. */
#define CHECK_SYSCALL(call) check_syscall_result((call), #call)
int check_syscall_result(long result, const char *call); /* read() and write() return at most INT_MAX */

void *allocate_or_fail(size_t count, size_t size); /* zeroed */
struct span get_span_or_fail(const struct buffer *buffer);

/* For labels, paths and arguments. Callers need not free the result. */
char *format_string(const char *format, ...) PRINTF_LIKE(1);
