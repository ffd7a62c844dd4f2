#pragma once

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdckdint.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* Standard headers, macros, and helpers for time and descriptors that all of mcpool uses. */

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define BIT(index) (UINT64_C(1) << (index))
#define CONTAINER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer) - offsetof(type, member)))
#define CLEANUP(function) __attribute__((cleanup(function)))
#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* An assertion that stays enabled in release builds. Never use it to validate a peer's input. */
#define INVARIANT(condition)                                                                                 \
        do {                                                                                                 \
                if (__builtin_expect(!(condition), 0)) {                                                     \
                        fprintf(stderr, "%s:%d: broken invariant: %s\n", __FILE__, __LINE__, #condition);    \
                        abort();                                                                             \
                }                                                                                            \
        } while (0)

constexpr size_t KIB = 1024;
constexpr size_t MIB = 1024 * KIB;

/* Times and durations are nanoseconds, on the monotonic clock. */
constexpr uint64_t MICROSECOND = 1000;
constexpr uint64_t MILLISECOND = 1000 * MICROSECOND;
constexpr uint64_t SECOND = 1000 * MILLISECOND;
constexpr uint64_t TIMEOUT_INFINITE = UINT64_MAX;

static inline uint64_t get_monotonic_time(void) {
        struct timespec now;

        clock_gettime(CLOCK_MONOTONIC, &now);
        return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline uint64_t time_add_saturating(uint64_t start, uint64_t duration) {
        uint64_t sum;

        return ckd_add(&sum, start, duration) ? TIMEOUT_INFINITE : sum;
}

/* Returns -errno, or -`fallback` if the failed call left errno at 0. */
static inline int get_errno_or_default(int fallback) {
        return errno > 0 ? -errno : -fallback;
}

/* Closes `fd` unless it is negative. Returns -1. */
static inline int fd_close(int fd) {
        if (fd >= 0)
                close(fd);
        return -1;
}

/* Whether poll() would report one of `events` right now. */
static inline bool fd_is_ready(int fd, short events) {
        struct pollfd query = { .fd = fd, .events = events };

        return poll(&query, 1, 0) > 0 && (query.revents & events);
}

static inline bool fd_is_socket(int fd) {
        struct stat status;

        return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode);
}

/* Reopens a pipe, so that O_NONBLOCK affects no other process. Returns a descriptor, or -1 with errno. */
static inline int fd_reopen_nonblocking(int fd, int access) {
        char path[32];

        snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
        return open(path, access | O_NONBLOCK | O_CLOEXEC);
}

static inline void fd_closep(const int *fd) {
        fd_close(*fd);
}

static inline void freep(void *pointer) {
        free(*(void **)pointer);
}

/* Redirects a standard stream to /dev/null, so that a later open() does not reuse its number. */
static inline void fd_replace_with_null(int fd) {
        int null = open("/dev/null", O_RDWR | O_CLOEXEC);

        if (null < 0 || dup2(null, fd) < 0)
                close(fd);
        fd_close(null);
}
