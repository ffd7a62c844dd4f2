#pragma once

#include "broker/base/loop.h"
#include "broker/key/key.h"
#include "broker/mcp/splice.h"

/*
 * One connection to a server over any transport, used by one worker. An operation never raises an event, and
 * an event handler may call any operation. `request_id` is the id that the broker assigned to a request: a
 * positive integer that is never reused.
 */
struct upstream;
struct teardown_attempt;

enum upstream_failure {
        UPSTREAM_NEVER_STARTED,
        UPSTREAM_CONNECTION_FAILED,
        UPSTREAM_EXPIRED, /* the server no longer recognizes the session id */
};

struct upstream_events {
        /* A pid that is not yet known is 0, and the event is repeated once it is known. */
        void (*on_started)(struct upstream *upstream, pid_t pid, pid_t keeper_pid);
        void (*on_ready)(struct upstream *upstream); /* is_first_start_pending() has become false */

        /* One line of valid JSON, never a batch. `request_id` is that of the HTTP request stream, or 0. */
        void (*on_message)(struct upstream *upstream, const struct message *message, uint64_t request_id);

        /* No response to `request_id` will arrive. The session remains usable. */
        void (*on_request_failed)(struct upstream *upstream, uint64_t request_id, const char *error_message);

        /* The session has expired, and the server did not process `request`. `on_failed` follows once every
         * other request in flight has a response, has failed or is reported as unprocessed. */
        void (*on_request_unprocessed)(struct upstream *upstream, uint64_t request_id, struct span request);

        void (*on_stderr)(struct upstream *upstream, struct span text); /* unmodified bytes */
        void (*on_drained)(struct upstream *upstream);                  /* `is_congested` has become false */

        /* Only `on_closed` can follow, and only after close(). `error_message` contains no secret. */
        void (*on_failed)(struct upstream *upstream, enum upstream_failure kind, const char *error_message);
        void (*on_closed)(struct upstream *upstream); /* the last event; the upstream then frees itself */
};

enum upstream_close_mode {
        UPSTREAM_CLOSE_GRACEFUL,
        UPSTREAM_CLOSE_KEEP_DETACHED, /* graceful, and detached descendants are not terminated */
        UPSTREAM_CLOSE_IMMEDIATE,
        UPSTREAM_CLOSE_SHUTDOWN,   /* graceful, but the broker may exit before it completes */
        UPSTREAM_CLOSE_AFTER_EXIT, /* dedicated: the server exited without a crash, and its shim cleans up */
        UPSTREAM_CLOSE_HANDOVER,   /* dedicated: the server keeps running under the next broker */
};

struct upstream_ops {
        /* Allowed before `on_started`. Order is preserved. `request_id` is 0 unless this is a request. */
        void (*send)(struct upstream *upstream, const struct splice *splice, uint64_t request_id);

        /* Sends `notification`, a notifications/cancelled, or performs the transport's equivalent. */
        void (*cancel)(struct upstream *upstream, const struct splice *notification, uint64_t request_id);

        /* Optional: stops waiting for the response to a cancelled request. */
        void (*discard_request)(struct upstream *upstream, uint64_t request_id);

        void (*pause)(struct upstream *upstream, bool is_paused); /* stops reading, for a slow client */
        bool (*is_alive)(struct upstream *upstream); /* optional: polls now, before pending events run */

        /* Optional: whether this is the first start of a command, and the server is not yet ready. */
        bool (*is_first_start_pending)(struct upstream *upstream);

        /* Call once. Buffered messages get a grace period for delivery. Queues the session's teardown. */
        void (*close)(struct upstream *upstream, enum upstream_close_mode mode);
};

struct upstream {
        const struct upstream_ops *ops;
        const struct upstream_events *events;
        void *owner;
        bool is_congested;            /* too much unsent data is buffered; `on_drained` will follow */
        bool has_request_correlation; /* `on_message` identifies the related request */
};

enum upstream_purpose {
        UPSTREAM_FOR_HANDSHAKE, /* the server responds to the first request as soon as it is ready */
        UPSTREAM_FOR_CALL,      /* the first request may run for a long time */
        UPSTREAM_FOR_SPARE,     /* no request is waiting */
};

/* Parameters for opening an upstream. The pointers are borrowed. */
struct upstream_request {
        struct loop *loop;
        struct key *key;
        const struct spec *spec;                 /* the key's, or the client's own in `private` mode */
        const struct process_settings *settings; /* overrides `spec->settings` */
        enum upstream_purpose purpose;
        const struct upstream_events *events;
        void *owner;
        bool keeps_detached;
};

/* Returns the request id in the JSON value `id`, or 0 if that is not a positive integer. */
static inline uint64_t upstream_parse_request_id(struct span id) {
        int64_t number;

        return json_to_id_number(id, &number) && number > 0 ? (uint64_t)number : 0;
}

/* Both return 0 or -errno. */
[[nodiscard]] int stdio_upstream_open(struct upstream **out, const struct upstream_request *request);
[[nodiscard]] int http_upstream_open(struct upstream **out, const struct upstream_request *request);

void http_cleanup_thread(void); /* call before a thread exits: aborts its DELETEs, closes its connections */

/* The teardown_handler for TEARDOWN_DELETE: sends the DELETE request that ends a remote session. */
void http_delete_session(struct teardown_attempt *attempt, struct loop *loop, struct key *key, struct span id,
                         uint64_t timeout);
