#pragma once

/* String helpers. The strings that they return are valid until the test ends, and are never freed. */

#include <stdarg.h>
#include <string.h>

#include "common/util.h"

/* Exempts `allocation` from leak checks, and returns it. Aborts if it is nullptr. */
void *track_allocation(void *allocation);

char *format_string(const char *format, ...) PRINTF_LIKE(1);
[[gnu::format(printf, 1, 0)]] char *vformat_string(const char *format, va_list arguments);
char *repeat_string(const char *text, size_t times);
/* Replaces each ' in `text` by ", so that JSON literals need no escapes. Returns `text`. */
char *replace_single_quotes(char *text);
int count_occurrences(const char *text, const char *part);

/* In a variadic function whose last named parameter is `format`: the formatted string. */
#define FORMAT_ARGUMENTS(format)                                                                             \
        ({                                                                                                   \
                va_list arguments_;                                                                          \
                va_start(arguments_, format);                                                                \
                char *text_ = vformat_string(format, arguments_);                                            \
                va_end(arguments_);                                                                          \
                text_;                                                                                       \
        })
