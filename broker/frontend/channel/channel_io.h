#pragma once

#include "broker/frontend/channel/ledger.h"

/* Tracks a request, and its ledger entry, until the response has been written. */
struct pending_response {
        STAILQ_ENTRY(pending_response) link;
        uint32_t ledger_entry;
        struct channel_batch *batch; /* or nullptr */
        uint64_t end_offset;         /* of the response in the output stream, once it is queued */
};

STAILQ_HEAD(pending_response_list, pending_response);

/* Passes messages between a channel's stream and its lease, on the home worker. Each request gets exactly one
 * response, also across a crash of the broker. */
struct channel_io {
        struct downstream downstream;
        struct lease *lease;         /* nullptr between leases */
        struct channel_relay *relay; /* nullptr unless the lease is dedicated */
        struct stream stream;
        struct ledger ledger;
        struct pending_response_list queued; /* in output order */
        bool keeps_ledger_entries;           /* for the next broker */
        bool is_drained;                     /* the lease is closed once the output has been flushed */
        enum error_code error_code;          /* the first error, which closes the channel */
        struct buffer error_message;
        struct deferred update;
        void (*on_update_without_lease)(struct channel_io *io);

        /* A pooled server never sees the client's EOF. Piped requests are still answered. An interactive
         * client, which read its first response before it sent more, closes stdin to cancel them. */
        enum {
                BEFORE_FIRST_REQUEST,
                AFTER_FIRST_REQUEST, /* the last message was the first request, or an initialize */
                CLIENT_CLASSIFIED,
        } classification;
        const struct pending_response *first_response;
        uint64_t first_response_end; /* its `end_offset`; UINT64_MAX until it is queued */
        bool is_interactive;
        bool is_piped;   /* as in struct channel_request */
        bool delays_eof; /* a library client's lease on a private server */
        struct timer eof_timer;
};

/* The caller has set `downstream`, `relay`, `on_update_without_lease` and `is_piped`, and zeroed the rest. */
void channel_io_init(struct channel_io *io, struct loop *loop);

/* Records the error unless there is one, and frees everything but `error_message`. */
void channel_io_close(struct channel_io *io, enum error_code code, const char *error_message);

/* As lease_open(). Supplies the recovery state of a ledger that an earlier broker has used. */
[[nodiscard]] int channel_io_open_lease(struct channel_io *io, struct router *router,
                                        struct lease_request request);
void channel_io_detach_lease(struct channel_io *io);  /* it has closed, and the channel stays open */
void channel_io_discard_input(struct channel_io *io); /* until the next lease is opened */

/* Returns nullptr if the request's id is too long, the ledger is full, or allocation fails. */
[[nodiscard]] struct pending_response *channel_io_add_request(struct channel_io *io,
                                                              const struct message *request);
[[nodiscard]] struct pending_response *pending_response_new(uint32_t ledger_entry);

/* Records that the queued output ends with `responses`, and empties that list. */
void channel_io_mark_queued(struct channel_io *io, struct pending_response_list *responses);

void channel_io_schedule_update(struct channel_io *io);
void channel_io_check_backlog(struct channel_io *io); /* after each write */
void channel_io_fail(struct channel_io *io, enum error_code code, const char *error_message);

/* For struct stream_events. */
void channel_io_on_line(struct stream *stream, struct span line);
void channel_io_on_flushed(struct stream *stream);
void channel_io_on_output_failed(struct stream *stream, int error);
void channel_io_on_idle(struct stream *stream);

/* For struct downstream_ops. `request_context` is a struct pending_response. */
void channel_io_send(struct downstream *downstream, const struct splice *splice, void *request_context);
void channel_io_send_response(struct downstream *downstream, const struct splice *splice,
                              void *request_context);
void channel_io_discard_request(struct downstream *downstream, void *request_context);
void channel_io_on_drained(struct downstream *downstream);
void channel_io_suspend(struct downstream *downstream);

static inline struct channel_io *channel_io_from_stream(struct stream *stream) {
        return CONTAINER_OF(stream, struct channel_io, stream);
}

static inline struct channel_io *channel_io_from_downstream(struct downstream *downstream) {
        return CONTAINER_OF(downstream, struct channel_io, downstream);
}
