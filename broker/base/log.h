#pragma once

#include "common/endpoint.h"

/* The broker's log. A dedicated thread writes each line to a size-limited file and to stderr. */

enum log_level {
        LOG_LEVEL_INFO,
        LOG_LEVEL_WARNING,
        LOG_LEVEL_SERVER, /* output of a server */
};

[[nodiscard]] int log_start(const struct endpoint *endpoint, uint64_t *dropped_count);
void log_stop(void);
void log_reopen(void); /* call it if the log file was removed or replaced */

/* Any thread; never blocks. `name` is a pool name or nullptr. The text is escaped, but not redacted. */
[[gnu::format(printf, 3, 4)]] void log_line(enum log_level level, const char *name, const char *format, ...);

/* If the queue is full, counts one dropped line and returns true, so that the caller can skip formatting. */
bool log_is_congested(void);

#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
