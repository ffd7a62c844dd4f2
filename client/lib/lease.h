#pragma once

#include <sys/queue.h>

#include "client/lib/channel.h"
#include "client/lib/message_builder.h"

/*
 * The library's side of a lease: its state, its pending requests, and the messages on its channel. The
 * control socket belongs to the connection, above this module.
 *
 * A lease ends in two steps. lease_set_error() stores the terminal status and runs no callback, so it may be
 * called anywhere. lease_finalize() later delivers the buffered responses and fails the pending requests.
 */

enum client_lease_state : uint8_t {
        CLIENT_LEASE_OPENING, /* the initial request has no response yet; other messages are deferred */
        CLIENT_LEASE_OPEN,
        CLIENT_LEASE_FAILED,    /* `error` is set */
        CLIENT_LEASE_FINALIZED, /* the channel is closed, and no more input is handled */
        CLIENT_LEASE_RETURNED,  /* no more callbacks run */
        CLIENT_LEASE_STATE_COUNT,
};

/* Results of lease_poll() besides enum mcpool_status, which ask the caller to read the control socket. */
enum {
        LEASE_NEEDS_ENDED_FRAME = 1, /* the channel is at EOF or has failed; FRAME_ENDED gives the reason */
        LEASE_CONTROL_READABLE,
};

struct mcpool_lease {
        TAILQ_ENTRY(mcpool_lease) link;
        struct mcpool *pool;
        void (*on_failed)(struct mcpool *pool); /* called on the transition to CLIENT_LEASE_FAILED */
        struct mcpool_handlers handlers;
        enum client_lease_state state;

        uint64_t tag;       /* identifies the lease in frames; 0 until it is attached */
        uint64_t cache_key; /* for the channel cache; 0 if the channel must not be cached */
        struct channel channel;
        int epoll_fd; /* the connection's, or -1 */
        bool is_input_watched;
        bool is_output_watched;

        struct message_builder builder;
        struct buffer deferred_lines;           /* written on the transition to CLIENT_LEASE_OPEN */
        TAILQ_HEAD(, pending_request) requests; /* oldest first, which is the usual order of responses */
        char *server_info;                      /* the result of the initial request, or nullptr */

        struct {
                int status;
                int code;
                char *message;
        } error;
};

static inline bool lease_is_active(const struct mcpool_lease *lease) {
        return lease->state == CLIENT_LEASE_OPENING || lease->state == CLIENT_LEASE_OPEN;
}

/* Functions that return int return an enum mcpool_status, and set mcpool_error() on failure. */

/* The new lease has no channel. Its initial request is in `builder.prefix`. `handlers` may be nullptr. */
[[nodiscard]] int lease_allocate(struct mcpool_lease **out, struct mcpool *pool,
                                 void (*on_failed)(struct mcpool *pool), const struct mcpool_target *target,
                                 const struct mcpool_handlers *handlers);
void lease_deallocate(struct mcpool_lease *lease);

/* Takes over `channel`, and leaves it closed. */
void lease_attach(struct mcpool_lease *lease, struct channel *channel, uint64_t tag, uint64_t cache_key);

/* Keeps the channel registered with `epoll_fd`, which may be -1. The event data is `lease`. */
void lease_set_epoll_fd(struct mcpool_lease *lease, int epoll_fd);

/* Only the first error is stored. */
void lease_set_error(struct mcpool_lease *lease, int status, int code, struct span error_message);
int lease_get_error(const struct mcpool_lease *lease); /* MCPOOL_OK while the lease is active */

/* For a failed lease; repeat until its state changes. It reads at most once, so that a reply stays valid. */
void lease_finalize(struct mcpool_lease *lease);

/* Returns true if the channel can serve another lease. */
bool lease_mark_returned(struct mcpool_lease *lease);

/* Writes queued output, reads once and runs callbacks. Returns MCPOOL_OK or LEASE_NEEDS_ENDED_FRAME. */
[[nodiscard]] int lease_handle_io(struct mcpool_lease *lease, bool is_readable, bool is_writable);

/* Waits once and handles the events. An opening lease also polls `control_fd`. A timeout sets no message. */
[[nodiscard]] int lease_poll(struct mcpool_lease *lease, int control_fd, uint64_t deadline);

/* These send the last message of `builder`. Output that is unwritten at `deadline` is queued. */
int lease_send_message(struct mcpool_lease *lease, uint64_t deadline);
[[nodiscard]] int lease_send_request(struct mcpool_lease *lease, mcpool_reply_callback callback,
                                     void *context, uint64_t deadline);

/* Discards the pending request `id`, without its callback. Returns false if there is none. */
bool lease_discard_request(struct mcpool_lease *lease, uint64_t id);
