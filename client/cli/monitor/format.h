#pragma once

#include "common/util.h"

/* Human-readable numbers, returned by value so that one printf() call can use several. */
struct formatted_value {
        char text[32];
};

struct formatted_value format_value(const char *format, ...) PRINTF_LIKE(1);
struct formatted_value format_count(uint64_t count);
struct formatted_value format_bytes(uint64_t bytes);      /* 53.2MiB */
struct formatted_value format_age(uint64_t duration);     /* 42s, 5m07s, 3h20m, 2d04h */
struct formatted_value format_latency(uint64_t duration); /* 64us, 4.1ms, 1.0s; "-" for 0 */
struct formatted_value format_rate(double per_second);    /* 0.5, 120, 34.5k */
struct formatted_value format_pid(uint32_t pid);          /* "-" for 0 */
