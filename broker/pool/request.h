#pragma once

#include <sys/queue.h>

#include "broker/pool/state_machine.h"
#include "common/message.h"

struct binding;
struct request;
struct session;

enum request_state : uint8_t {
        REQUEST_NEW,       /* being processed for the first time */
        REQUEST_QUEUED,    /* waits in its binding to be sent */
        REQUEST_IN_FLIGHT, /* sent to a session */
        REQUEST_SUSPENDED, /* a listen that outlived its session, and will be sent to the next */
        REQUEST_DRAINING,  /* cancelled, and possibly still executing */
        REQUEST_DONE,
        REQUEST_STATE_COUNT,
};

extern const uint8_t request_transitions[REQUEST_STATE_COUNT];

/* Receives the response to an internal request, or nullptr if there will be none. */
typedef void (*response_handler)(struct session *session, const struct request *request,
                                 const struct message *response);

/* A request from a client or from the broker ("internal"), or a client's notification. */
struct request {
        enum request_state state;
        enum method method;
        bool is_notification;
        bool is_stateful;
        bool runs_server_code; /* so it drains after cancellation, and needs the execution lock */
        bool requests_logs;
        bool is_first_stateful; /* of its binding */
        bool is_acknowledged;   /* a listen */
        bool is_requeued;
        bool needs_probe; /* a server/discover that the cache cannot answer */

        struct binding *binding; /* nullptr if internal or cancelled */
        struct session *session; /* while in flight or draining */
        TAILQ_ENTRY(request) link;
        struct {
                TAILQ_ENTRY(request) link;
                struct request *next_in_bucket;
                uint64_t id;
                bool is_relayed; /* the response reaches the client without the proxy sending it */
        } entry;                 /* in the table of its session */
        void *context;           /* the frontend's */
        response_handler on_response;
        uint64_t sent_at; /* or when it began to drain */

        struct buffer text; /* while queued, if internal, or if its method retains it */
        struct buffer deferred_cancellation;
        struct span client_id;
        struct span progress_token;
        char storage[];
};

TAILQ_HEAD(request_list, request);

/* The requests of one binding, by state and in order of arrival. */
struct request_set {
        struct request_list queued, in_flight, suspended;
        unsigned count;
        unsigned queued_count;
        size_t queued_bytes;
};

/* The requests that a session has been sent and has not answered, in sending order and by upstream id. */
struct request_table {
        TAILQ_HEAD(, request) all;
        struct request **buckets;
        size_t bucket_count;
        uint64_t last_id;
        bool preserves_ids;        /* clients' ids are sent unchanged, and `id` is a hash of them */
        bool has_dropped_requests; /* whose responses may still arrive */
        unsigned count;
        unsigned executing_count; /* of requests that run server code, cancelled ones included */
        unsigned draining_count;
        unsigned listen_count;
        unsigned relayed_count;
};

/* Storage for any upstream id in decimal. */
struct id_text {
        char digits[20];
};

/* Whether a server that has handled `message` may hold state because of it. */
bool request_is_stateful(const struct message *message);

/* These return nullptr if an allocation fails. */
[[nodiscard]] struct request *request_new(struct binding *binding, const struct message *message,
                                          void *context);
[[nodiscard]] struct request *request_new_internal(const struct message *message, response_handler handler);
void request_free(struct request *request); /* in REQUEST_DONE */

/* Moves the request between its binding's lists, and out of its session's table where `state` has none. */
void request_set_state(struct request *request, enum request_state state);
[[nodiscard]] bool request_enter_session(struct request *request, struct session *session, bool is_relayed);
void request_detach_from_binding(struct request *request);

struct request *request_table_find(const struct request_table *table, uint64_t id);
struct request *request_table_find_json(const struct request_table *table, struct span id);

/* Returns the JSON id by which the server knows `request`. */
struct span request_table_format_id(const struct request_table *table, const struct request *request,
                                    struct id_text *text);

static inline void request_table_mark_dropped(struct request_table *table) {
        table->has_dropped_requests = true;
}

static inline void request_mark_stateful(struct request *request) {
        request->is_stateful = true;
}

static inline void request_mark_first_stateful(struct request *request, bool is_first) {
        request->is_first_stateful = is_first;
}

static inline void request_mark_acknowledged(struct request *request) {
        request->is_acknowledged = true;
}

static inline void request_set_needs_probe(struct request *request, bool needs_probe) {
        request->needs_probe = needs_probe;
}

/* The `params` of a request that has its text. */
static inline struct span request_get_params(const struct request *request) {
        return json_get(buffer_to_span(&request->text), "params");
}
