#pragma once

#include "common/util.h"

/* The time until `deadline` as a poll() timeout in milliseconds, rounded up. */
static inline int deadline_to_poll_timeout(uint64_t deadline) {
        if (deadline == TIMEOUT_INFINITE)
                return -1;

        uint64_t now = get_monotonic_time();
        return deadline <= now ? 0 : (int)MIN((deadline - now - 1) / MILLISECOND + 1, INT_MAX);
}

/* poll() with an absolute deadline, retried on EINTR. Returns 0 if an fd is ready, -ETIMEDOUT or -errno. */
static inline int deadline_poll(struct pollfd *fds, size_t count, uint64_t deadline) {
        int ready_count = (int)TEMP_FAILURE_RETRY(poll(fds, count, deadline_to_poll_timeout(deadline)));

        if (ready_count < 0)
                return -errno;
        return ready_count > 0 ? 0 : -ETIMEDOUT;
}

static inline int deadline_wait(int fd, short events, uint64_t deadline) {
        return deadline_poll(&(struct pollfd){ .fd = fd, .events = events }, 1, deadline);
}
