#pragma once

#include "broker/mcp/message_builder.h"
#include "broker/pool/session.h"
#include "broker/proxy/proxy.h"
#include "broker/proxy/server_request.h"

/* The state of a lease, and its output: to its client through the frontend, and to its session. */

enum lease_state : uint8_t {
        LEASE_OPEN,
        LEASE_DRAINING, /* after EOF or a stop: accepts no request, and waits for the open ones */
        LEASE_FLUSHING, /* all are answered, and the frontend is writing its output */
        LEASE_CLOSING,  /* waits for the task of the reclaimer, if that has won its record */
        LEASE_CLOSED,   /* its next update frees it */
        LEASE_STATE_COUNT,
};

extern const uint8_t lease_transitions[LEASE_STATE_COUNT];

struct lease {
        enum lease_state state;
        struct binding binding;
        struct record_ref record_ref;
        struct downstream *downstream;
        struct relay *relay; /* of a dedicated lease; else nullptr */
        struct server_request_list server_requests;
        struct timer stop_timer, handover_timer;
        struct timer call_timer;

        bool is_stateless_client; /* see struct lease_request */
        bool is_initialized;      /* its client has had a successful response to initialize */
        bool server_has_logging;  /* according to that response */
        bool is_resuming;         /* its server still runs, and was initialized under an earlier broker */
        bool is_opaque;           /* dedicated: its messages are no longer observed */

        bool has_input_ended;
        bool is_line_interrupted;  /* a server that is now closed has read part of the current line */
        bool is_input_blocked;     /* by the relay */
        bool is_paused;            /* the frontend reads no input */
        size_t backpressure_bytes; /* sent since its upstream became congested */

        bool is_aborted;            /* it closes at its next update */
        enum error_code close_code; /* for on_closed() */
        struct buffer close_message;
        alignas(max_align_t) char filter_state[];
};

/* The caller initializes its binding, server requests and timers. */
[[nodiscard]] struct lease *lease_new(const struct lease_request *request, void (*on_revoked)(struct task *));
void lease_free(struct lease *lease);
void lease_set_state(struct lease *lease, enum lease_state state);
void lease_begin_drain(struct lease *lease); /* if it is open */
void lease_set_close_status(struct lease *lease, enum error_code code, const char *error_message);
void lease_abort(struct lease *lease, enum error_code code, const char *error_message); /* from any context */

void lease_persist_state(struct lease *lease);
void lease_mark_stateful(struct lease *lease);
void lease_mark_initialized(struct lease *lease, const struct session *session);
void lease_mark_opaque(struct lease *lease, const char *reason);
void lease_finish_resuming(struct lease *lease);

void lease_update_pause(struct lease *lease);
void lease_set_input_blocked(struct lease *lease, bool is_blocked);
void lease_record_sent(struct lease *lease, size_t size); /* to its session */
void lease_clear_backpressure(struct lease *lease);

/* To the client. A nullptr `splice` stands for a failed allocation, and aborts the lease. */
void lease_send(struct lease *lease, const struct splice *splice, void *request_context);
void lease_send_replacing(struct lease *lease, const struct message *message, struct span old,
                          struct span new, void *request_context);
void lease_send_format(struct lease *lease, void *request_context, const char *format, ...) PRINTF_LIKE(3);

/* A server's notification, unedited. Accepts a nullptr lease, and then returns false. */
bool lease_deliver(struct lease *lease, const struct message *notification, const struct request *related);

/* The context of `related` if that is the lease's; else of its only executing request, or nullptr. */
void *lease_get_request_context(const struct lease *lease, const struct request *related);

void lease_forward(struct lease *lease, const struct splice *splice); /* to its session: not a request */

/* Accepts nullptr. */
static inline struct lease *lease_from_binding(struct binding *binding) {
        return binding ? CONTAINER_OF(binding, struct lease, binding) : nullptr;
}

static inline struct lease *session_get_lease(const struct session *exclusive_session) {
        return lease_from_binding(session_get_holder(exclusive_session));
}

#define FOREACH_LEASE(item, list)                                                                            \
        for (struct lease * (item) = lease_from_binding(TAILQ_FIRST(&(list)->bindings)); (item);             \
             (item) = lease_from_binding(TAILQ_NEXT(&(item)->binding, link)))

static inline void lease_schedule_update(struct lease *lease) {
        binding_schedule_update(&lease->binding);
}

static inline void lease_set_relay(struct lease *lease, struct relay *relay) {
        lease->relay = relay;
}

static inline void lease_mark_input_ended(struct lease *lease) {
        lease->has_input_ended = true;
}

static inline void lease_set_line_interrupted(struct lease *lease, bool is_interrupted) {
        lease->is_line_interrupted = is_interrupted;
}

static inline bool lease_is_private(const struct lease *lease) {
        return lease->binding.policy->is_private;
}

static inline bool lease_is_ready(const struct lease *lease) {
        return lease->binding.session && lease->binding.session->state == PROTOCOL_READY;
}
