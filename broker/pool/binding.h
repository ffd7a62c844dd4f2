#pragma once

#include "broker/pool/execution_lock.h"
#include "broker/pool/policy.h"
#include "broker/pool/profile.h"
#include "broker/pool/request.h"
#include "broker/store/store.h"

/* A client as the pool layer sees it: its attachment to a session, or its wait for one. */

enum binding_state : uint8_t {
        BINDING_UNBOUND,
        BINDING_WAITING,   /* in its pool's wait queue */
        BINDING_RESTORING, /* has a session, which has not yet been sent the client's settings */
        BINDING_BOUND,
        BINDING_COALESCING, /* waits for the initialize response of another client's session */
        BINDING_COALESCED,  /* parked, and served from the lists of that session */
        BINDING_PARKED,     /* initialized, with no session until it needs one */
        BINDING_UNPARKING,  /* parked, and in the wait queue */
        BINDING_STATE_COUNT,
};

extern const uint8_t binding_transitions[BINDING_STATE_COUNT];

/* What only the binding's owner knows. */
struct binding_status {
        bool has_subscriptions;
        bool has_server_requests; /* that the client has yet to answer */
        bool is_irreplaceable;    /* another process could not take the place of its server */
        bool has_sent_eof;        /* to its server, which is ending and must not be interrupted */
        bool is_backing_off;      /* after crashes of its own servers */
};

struct binding_ops {
        void (*on_update)(struct deferred *update);
        struct binding_status (*get_status)(struct binding *binding);

        void (*on_granted)(struct binding *binding);
        void (*on_releasing)(struct binding *binding); /* it still has the session */

        /* The session's initialize response suits the binding, which is not granted the session. */
        void (*on_initialize_response)(struct binding *binding, const struct session *session);
        void (*on_acquire_failed)(struct binding *binding, enum error_code code, const char *error_message);
        void (*on_fatal_error)(struct binding *binding, enum error_code code, const char *error_message);
        void (*on_request_failed)(struct request *request, enum error_code code, const char *error_message);

        /* The owner must end or suspend its requests in flight, and call release_session(). */
        void (*on_session_closed)(struct binding *binding, enum close_reason reason,
                                  const char *error_message);
        void (*on_scope_lost)(struct binding *binding, const char *error_message);
        void (*on_writable)(struct binding *binding); /* the upstream is no longer congested */
        void (*on_stderr)(struct binding *binding, struct span text);

        /* For a named server: its key and spec in the current config. The caller takes both. */
        int (*resolve)(struct binding *binding, struct key **key, struct spec **spec,
                       struct buffer *error_message);
        void (*on_migrated)(struct binding *binding);
        void (*on_stop)(struct binding *binding, bool is_handover);
};

/* What is fixed when a binding is created. */
struct binding_config {
        const struct binding_ops *ops;
        struct client_id client;
        const struct spec *client_spec; /* borrowed: a local client's, for a named server; or nullptr */
        bool has_shim;
        bool is_reconnected; /* its client began under an earlier broker */
};

struct binding_list {
        TAILQ_HEAD(, binding) bindings;
        unsigned count;
};

struct wait_queue {
        TAILQ_HEAD(, binding) bindings; /* in order of arrival */
        struct binding *cursor;         /* the next one of a pass over the queue */
};

struct binding {
        struct binding_config config;
        enum binding_state state;
        struct pool *pool;
        struct shared_lease *shared;
        struct deferred update;
        TAILQ_ENTRY(binding) pool_link;
        TAILQ_ENTRY(binding) link; /* in the wait queue, or in a list of a session, according to `state` */

        const struct pool_policy *policy;
        struct pool_limits limits;
        struct spec *private_spec;        /* what its servers are started with, if they are single-use */
        struct process_settings settings; /* its client's, which the key may omit */
        struct profile profile;

        struct session *session;
        struct session *coalesced_session;
        struct scope *scope;
        struct request_set requests;
        struct lock_waiter lock_waiter;
        struct timer wait_timer;
        uint64_t wait_timeout; /* what wait_timer was armed with */
        uint64_t enqueued_at;

        bool needs_session;    /* even with no request queued, as it does for subscriptions */
        bool is_stateful;      /* its session holds state of its client */
        bool is_congested;     /* its client reads slowly */
        bool is_start_counted; /* a start has been made or avoided for it */
        bool has_tried_coalescing;
};

/* These return 0 or -ENOMEM. The spec may change only while the binding has no session. */
[[nodiscard]] int binding_init(struct binding *binding, struct pool *pool, const struct spec *spec,
                               const struct binding_config *config);
[[nodiscard]] int binding_set_spec(struct binding *binding, const struct spec *spec);
void binding_deinit(struct binding *binding);
void binding_join_pool(struct binding *binding, struct pool *pool, struct shared_lease *shared);

void binding_schedule_update(struct binding *binding);

/* False once the client is marked dead. Reclamation may lag; until then the binding sends nothing. */
bool binding_has_client(const struct binding *binding);

/* `session` is the one to attach to or coalesce with, if `state` begins either; else nullptr. */
void binding_set_state(struct binding *binding, enum binding_state state, struct session *session);

/* These three do nothing if the binding is already in the state that they ask for. */
void binding_wait_for_session(struct binding *binding);
void binding_cancel_wait(struct binding *binding);
void binding_stop_coalescing(struct binding *binding);

void binding_start_timeout(struct binding *binding, uint64_t timeout); /* unless one is running */
void binding_count_start(struct binding *binding, bool is_avoided);    /* counts only the first */
void binding_set_congested(struct binding *binding, bool is_congested);
void binding_list_schedule_updates(const struct binding_list *list);

/* Returns the first waiter if `is_first`, else the next. Any waiter may be removed between calls. */
struct binding *wait_queue_advance(struct wait_queue *queue, bool is_first);

static inline void binding_set_scope(struct binding *binding, struct scope *scope) {
        binding->scope = scope;
}

static inline void binding_set_needs_session(struct binding *binding, bool needs_session) {
        binding->needs_session = needs_session;
}

static inline void binding_set_stateful(struct binding *binding, bool is_stateful) {
        binding->is_stateful = is_stateful;
}

static inline void binding_mark_coalescing_tried(struct binding *binding) {
        binding->has_tried_coalescing = true;
}

static inline struct binding_status binding_get_status(struct binding *binding) {
        return binding->config.ops->get_status(binding);
}

static inline bool binding_is_waiting(const struct binding *binding) {
        return binding->state == BINDING_WAITING || binding->state == BINDING_UNPARKING;
}

static inline struct request *binding_get_first_queued(const struct binding *binding) {
        return TAILQ_FIRST(&binding->requests.queued);
}

/* Whether its client waits for the response to initialize. */
static inline bool binding_is_initializing(const struct binding *binding) {
        const struct request *first = binding_get_first_queued(binding);

        return first && first->method == METHOD_INITIALIZE && !first->is_notification;
}

static inline bool binding_needs_probe(const struct binding *binding) {
        return binding_get_first_queued(binding) && binding_get_first_queued(binding)->needs_probe;
}
