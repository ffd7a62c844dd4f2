#pragma once

#include "common/span.h"

/* Membership tests for small constant sets of strings. */

/* `set` ends with nullptr. */
static inline bool span_is_in(struct span text, const char *const *set) {
        while (*set && !span_equal(text, span_from_string(*set)))
                set++;
        return *set;
}

/* Ignores ASCII case. `prefixes` ends with nullptr. */
static inline bool span_has_prefix_in(struct span text, const char *const *prefixes) {
        while (*prefixes &&
               (text.size < strlen(*prefixes) || strncasecmp(text.data, *prefixes, strlen(*prefixes)) != 0))
                prefixes++;
        return *prefixes;
}

#define SPAN_IS_ONE_OF(text, ...) span_is_in(text, (const char *const[]){ __VA_ARGS__, nullptr })
#define SPAN_HAS_PREFIX_NOCASE(text, ...)                                                                    \
        span_has_prefix_in(text, (const char *const[]){ __VA_ARGS__, nullptr })
