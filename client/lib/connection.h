#pragma once

#include "client/lib/control_socket.h"
#include "client/lib/lease.h"

/* Each entry costs three descriptors, and two pipes of the user's quota. */
constexpr int CHANNEL_CACHE_SIZE = 4;

/* The channels of returned leases, which both sides keep open for another checkout of the same target. */
struct channel_cache {
        struct cached_channel {
                uint64_t tag;
                uint64_t cache_key; /* from target_get_cache_key() */
                struct channel channel;
        } entries[CHANNEL_CACHE_SIZE]; /* oldest first */
        size_t count;
};

/* A connection to the broker. It owns the control socket and the leases, and applies frames to them. */
struct mcpool {
        struct connect_options options;
        struct control_socket control; /* stays open after the broker is lost, to keep mcpool_fd() readable */
        bool is_lost;
        bool has_failed_leases; /* a lease may need lease_finalize() */
        bool is_dispatching;    /* inside a wait or a dispatch, so any library call comes from a callback */
        bool *is_owner_process; /* in a page that fork() zeroes, which saves a getpid() in each call */
        int epoll_fd;           /* -1 until requested; blocking calls do not use it */
        uint64_t last_tag;
        TAILQ_HEAD(, mcpool_lease) leases;
        TAILQ_HEAD(, mcpool_lease) returned_leases; /* returned while dispatching; not yet freed */
        struct channel_cache channel_cache;
};

/* Functions that return int return an enum mcpool_status, and set mcpool_error() on failure. */

/* `path` is the socket as in mcpool_connect(), and replaces `options.endpoint`. */
[[nodiscard]] int connection_open(struct mcpool **out, const char *path, struct connect_options options);

[[nodiscard]] int connection_check_process(const struct mcpool *pool); /* fails in a forked child */

/* These two enclose any code that waits or runs callbacks. Entering fails inside a callback. */
[[nodiscard]] int connection_enter(struct mcpool *pool);
void connection_leave(struct mcpool *pool);

[[nodiscard]] int connection_send(struct mcpool *pool, const struct frame *frame);

/* Waits for one frame. FRAME_ENDED or a lost broker fails the affected leases, but no callback runs. */
[[nodiscard]] int connection_receive(struct mcpool *pool, struct frame *out, uint64_t deadline);

/* Sends a command frame and waits for FRAME_DONE. Returns that frame's count, or a negative status. */
[[nodiscard]] int connection_run_command(struct mcpool *pool, enum frame_type type, const char *text,
                                         uint64_t deadline);

/* Waits once for `lease` and runs its callbacks. Requires connection_enter(). */
[[nodiscard]] int connection_poll_lease(struct mcpool *pool, struct mcpool_lease *lease, uint64_t deadline);

static inline uint64_t timeout_to_deadline(int timeout_ms) {
        return timeout_ms < 0 ? TIMEOUT_INFINITE : get_monotonic_time() + (uint64_t)timeout_ms * MILLISECOND;
}
