#pragma once

#include "broker/pool/parking.h"
#include "broker/pool/session_lifecycle.h"

/* One connection to a server. Who owns it is recorded in its shared slot; the rest is here. */

enum protocol_state : uint8_t {
        PROTOCOL_NEW,     /* nothing has been sent, or the server has rejected initialize */
        PROTOCOL_SPARE,   /* started ahead of a client */
        PROTOCOL_PROBING, /* started only for server/discover */
        PROTOCOL_INITIALIZING,
        PROTOCOL_AWAITING_ROOTS, /* requests wait while the server reads and applies its roots */
        PROTOCOL_READY,
        PROTOCOL_EXPIRING, /* a remote server no longer knows it; the upstream will fail */
        PROTOCOL_CLOSED,
        PROTOCOL_STATE_COUNT,
};

extern const uint8_t session_transitions[PROTOCOL_STATE_COUNT];

struct process_sample {
        bool is_busy; /* since the previous sample; true for the first */
        bool is_listening;
        uint64_t memory_bytes;
};

typedef void (*sample_handler)(struct session *session, const struct process_sample *sample);

/* Implemented by session_lifecycle.c. */
struct session_ops {
        void (*on_update)(struct deferred *update);
        void (*on_state_changed)(struct session *session);
        void (*on_closing)(struct session *session, enum close_reason reason, const char *error_message);
};

struct session {
        const struct session_ops *ops;
        enum protocol_state state;
        struct pool *pool;
        struct record_ref record_ref;
        struct shared_session *shared;
        struct upstream *upstream;
        struct pool_limits limits; /* of its latest binding */
        uint64_t file_fingerprint;
        struct deferred update;

        struct binding_list attached;
        struct scope *scope;
        struct profile profile;
        struct {
                struct buffer response; /* to initialize */
                bool is_confirmed;      /* notifications/initialized has been sent */
                uint64_t first_output_at;
        } handshake;

        /* How the session will end. */
        struct {
                bool is_tainted;       /* it must not pass to another client */
                bool is_close_pending; /* it closes with `reason` once no request is active */
                bool has_client_died;
                bool is_evicted; /* by another thread, whose task has arrived */
                bool is_out_of_memory;
                enum close_reason reason;
                enum upstream_close_mode close_mode;
        } disposition;

        struct request_table requests;
        const struct message *relayed_message; /* the one being observed, whose bytes are relayed */
        struct execution_lock lock;
        struct session_deadlines deadlines;
        struct parking parking;
        struct process_sampler {
                struct sample_task *task; /* in progress, or nullptr */
                uint64_t sampled_at;      /* 0 until there is a baseline */
                uint64_t cpu_time;
        } sampler;
        alignas(max_align_t) char context[]; /* see struct session_handler */
};

/* Allocates a session and its slot, for `binding` or for none. Returns 0, SLOT_E_FULL or -ENOMEM. */
[[nodiscard]] int session_new(struct session **out, struct pool *pool, const struct binding *binding,
                              const struct session_ops *ops);
void session_free(struct session *session); /* its slot must be closing */

void session_set_state(struct session *session, enum protocol_state state);
bool session_apply_slot_event(struct session *session, enum slot_event event); /* false if it is illegal */

void session_on_granted(struct session *session, const struct binding *binding);
void session_on_released(struct session *session, bool has_client_died); /* by its last binding */
void session_set_profile(struct session *session, const struct profile *profile);
void session_record_output(struct session *session);
struct span session_get_capability(const struct session *session, const char *name); /* of its server */

/* Sends anything but a request. A nullptr `splice` stands for a failed allocation, and fails the session. */
void session_send(struct session *session, const struct splice *splice);
void session_send_format(struct session *session, const char *format, ...) PRINTF_LIKE(2);

void session_close(struct session *session, enum close_reason reason);
void session_fail(struct session *session, enum close_reason reason, const char *error_message);
void session_close_when_idle(struct session *session, enum close_reason reason);
const char *close_reason_get_description(enum close_reason reason); /* for clients */

/* Reads the activity of the server's process tree from /proc, on the background thread. */
void sampler_start(struct session *session, sample_handler on_sample); /* cancels one in progress */
void sampler_reset(struct process_sampler *sampler);                   /* likewise, and drops the baseline */

/* Schedules updates of the session and of all that may be waiting for it. */
void session_notify_waiters(struct session *session);

struct session *pool_get_session(const struct pool *pool, uint32_t index); /* nullptr for index 0 */

/* Newest first. A closed session stays in the list until its upstream has ended. */
#define FOREACH_SESSION(session, pool)                                                                       \
        for (struct session * (session) = pool_get_session(pool, (pool)->shared->first_session); (session);  \
             (session) = pool_get_session(pool, (session)->shared->next_in_pool))

static inline void session_schedule_update(struct session *session) {
        loop_defer(session->pool->worker->loop, &session->update, session->ops->on_update);
}

static inline void session_mark_tainted(struct session *session) {
        session->disposition.is_tainted = true;
}

static inline void session_set_close_mode(struct session *session, enum upstream_close_mode mode) {
        session->disposition.close_mode = mode;
}

[[nodiscard]] static inline bool session_set_initialize_response(struct session *session, struct span text) {
        return buffer_assign(&session->handshake.response, text);
}

static inline void session_confirm_handshake(struct session *session) {
        session->handshake.is_confirmed = true;
}

static inline void session_set_relayed_message(struct session *session, const struct message *message) {
        session->relayed_message = message;
}

static inline void session_pause(struct session *session, bool is_paused) {
        session->upstream->ops->pause(session->upstream, is_paused);
}

static inline uint64_t session_get_time(const struct session *session) {
        return loop_get_time(session->pool->worker->loop);
}

static inline const struct session_handler *session_get_handler(const struct session *session) {
        return session->pool->worker->group->handler;
}

static inline enum session_state session_get_slot_state(const struct session *session) {
        return state_word_get_state(ck_pr_load_64(&session->shared->record.state_word));
}

/* Returns the binding of an exclusive session, or nullptr. */
static inline struct binding *session_get_holder(const struct session *session) {
        return session->pool->policy->is_exclusive ? TAILQ_FIRST(&session->attached.bindings) : nullptr;
}

/* Whether the bytes of `message` reach the other side by the relay. Accepts a nullptr session. */
static inline bool session_is_relaying(const struct session *session, const struct message *message) {
        return session && session->relayed_message == message;
}

static inline bool close_reason_is_failure(enum close_reason reason) {
        return reason == CLOSE_START_FAILED || reason == CLOSE_SERVER_LOST;
}
