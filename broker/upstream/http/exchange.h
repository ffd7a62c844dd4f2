#pragma once

#include "broker/upstream/http/remote_session.h"
#include "broker/upstream/http/sse.h"
#include "broker/upstream/http/transfer.h"

/*
 * An exchange is one outgoing message, or the GET stream, and its HTTP transfers including reconnections. A
 * queue lists the exchanges of one session by state. Any event handler may end any exchange, so ended
 * exchanges are freed only from `on_update`, at the end of the loop iteration.
 */

#define DROPPED_MESSAGE_FORMAT "dropped a message of %zu bytes from the server: %s"
#define MESSAGE_TOO_LARGE_TEXT "a message exceeds the limit of 64 MiB"

enum exchange_kind {
        EXCHANGE_REQUEST,
        EXCHANGE_NOTIFICATION, /* later messages wait until the server has accepted it */
        EXCHANGE_PRIORITY,     /* a response or cancellation; never waits, since requests may depend on it */
        EXCHANGE_STREAM,       /* the GET stream */
        EXCHANGE_SCHEMA_FETCH, /* the broker's own tools/list request, which fills the tool schema cache */
};

enum exchange_state {
        EXCHANGE_QUEUED,
        EXCHANGE_QUEUED_PRIORITY,
        EXCHANGE_AWAITING_SCHEMA, /* a tool call, until the schema fetch ends */
        EXCHANGE_ACTIVE,
        EXCHANGE_ENDED,
        EXCHANGE_STATE_COUNT,
};

enum exchange_phase {
        PHASE_AWAITING_HEADERS,
        PHASE_READING_BODY,
        PHASE_AWAITING_RECONNECT,
};

/* Whether a tool call has waited for a schema fetch. ERROR_HEADER_MISMATCH causes one refetch. */
enum schema_status {
        SCHEMA_NOT_FETCHED,
        SCHEMA_FETCHED,
        SCHEMA_REFETCHED,
};

struct exchange {
        TAILQ_ENTRY(exchange) link;
        struct exchange_queue *queue;
        struct remote_session *session;
        enum exchange_kind kind;
        enum exchange_state state;
        enum exchange_phase phase;
        enum schema_status schema_status;
        uint64_t request_id; /* 0 except for EXCHANGE_REQUEST */
        enum method method;
        struct buffer body;
        struct buffer modern_headers; /* the Mcp-* lines that repeat the body; empty in the legacy era */
        struct buffer tool_name;      /* of a modern tools/call */

        struct transfer transfer;
        struct sse_parser sse;
        struct timer timer;      /* timeout, linger or reconnect delay */
        const char *parse_error; /* static text about the last invalid message, or nullptr */
        unsigned failure_count;  /* consecutive transfers that returned no event stream */

        bool has_session;        /* the request identified a session */
        bool has_streamed;       /* a transfer has returned an event stream */
        bool is_first_page;      /* a tools/list request without a cursor */
        bool is_complete;        /* a request has its response, or the server has accepted another message */
        bool is_cancelled;       /* by exchange_cancel() */
        bool is_failure_pending; /* exchange_cancel() ended it, and `on_update` must report that */
};

struct exchange_events {
        void (*on_update)(struct deferred *update); /* see exchange_queue_schedule_update() */

        /* A JSON body or an SSE message, which the handler may modify. Returns a parse error, or nullptr. */
        const char *(*on_text)(struct exchange *exchange, char *data, size_t size);
        void (*on_sse_endpoint)(struct exchange *exchange, struct span reference);
        void (*on_transfer_ended)(struct exchange *exchange); /* not if it is complete */
        void (*on_failed)(struct exchange *exchange, const char *error_message);
};

struct exchange_queue {
        struct remote_session *session;
        const struct exchange_events *events;
        struct deferred update;
        struct {
                TAILQ_HEAD(exchange_list, exchange) exchanges;
                size_t count;
                size_t byte_count; /* of the request bodies */
        } states[EXCHANGE_STATE_COUNT];
        struct exchange *barrier; /* EXCHANGE_QUEUED waits until this exchange is complete or has ended */
        struct exchange *stream;
        struct exchange *schema_fetch;
        unsigned schema_page_count;
        bool is_paused;
        bool is_out_of_memory;
};

void exchange_queue_init(struct exchange_queue *queue, struct remote_session *session,
                         const struct exchange_events *events);
void exchange_queue_schedule_update(struct exchange_queue *queue); /* every state change does this */
void exchange_queue_pause(struct exchange_queue *queue, bool is_paused);
void exchange_queue_open_stream(struct exchange_queue *queue);
void exchange_queue_finish_schema_fetch(struct exchange_queue *queue); /* requeues the waiting tool calls */

/* Returns the request that is neither complete nor ended, or nullptr. */
struct exchange *exchange_queue_find(struct exchange_queue *queue, uint64_t request_id);

/* Queues an exchange. On failure, returns nullptr and sets `is_out_of_memory`. */
struct exchange *exchange_new(struct exchange_queue *queue, enum exchange_kind kind,
                              const struct splice *splice, uint64_t request_id);
void exchange_free(struct exchange *exchange);

void exchange_start(struct exchange *exchange);
void exchange_requeue(struct exchange *exchange); /* at the front of EXCHANGE_QUEUED */
void exchange_await_schema(struct exchange *exchange, enum schema_status status);

/* Starts an EXCHANGE_SCHEMA_FETCH for a waiting call, or with `cursor` for the page after `origin`. */
void exchange_fetch_schemas(struct exchange *origin, struct span cursor);

/* Sends a GET after a backoff delay, with Last-Event-ID if `should_resume`. */
void exchange_reconnect(struct exchange *exchange, bool should_resume);
void exchange_cancel(struct exchange *exchange, const struct splice *notification); /* raises no event */
void exchange_complete(struct exchange *exchange); /* it ends when its transfer does, or after a timeout */
void exchange_end(struct exchange *exchange);

/* Ends it. Raises `on_failed`, unless it is complete or the session delivers no events. */
void exchange_fail(struct exchange *exchange, const char *error_message);

static inline bool exchange_is_one_way(const struct exchange *exchange) {
        return exchange->kind == EXCHANGE_NOTIFICATION || exchange->kind == EXCHANGE_PRIORITY;
}

/* Whether the server may have received the message, in this transfer or before a reconnection. */
static inline bool exchange_was_sent(const struct exchange *exchange) {
        return exchange->transfer.was_sent || exchange->has_streamed;
}
