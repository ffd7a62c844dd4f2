#include "broker/proxy/lease.h"

#include "broker/base/log.h"
#include "broker/pool/session_lifecycle.h"
#include "broker/proxy/filter.h"

/* With this many messages queued, the client's input is paused, as a full pipe would block it. */
constexpr unsigned QUEUE_HIGH_WATERMARK = 1024;

const uint8_t lease_transitions[LEASE_STATE_COUNT] = {
        [LEASE_OPEN] = BIT(LEASE_DRAINING) | BIT(LEASE_CLOSING),
        [LEASE_DRAINING] = BIT(LEASE_FLUSHING) | BIT(LEASE_CLOSING),
        [LEASE_FLUSHING] = BIT(LEASE_CLOSING),
        [LEASE_CLOSING] = BIT(LEASE_CLOSED),
};

struct lease *lease_new(const struct lease_request *request, void (*on_revoked)(struct task *task)) {
        const struct lease_recovery_state *recovered = request->recovery_state;
        struct lease *lease = calloc(1, sizeof(*lease) + filter_chain.lease_state_size);

        if (!lease)
                return nullptr;
        lease->record_ref = (struct record_ref){ .on_revoked = on_revoked };
        lease->downstream = request->downstream;
        lease->is_stateless_client = request->is_stateless_client;
        lease->is_initialized = recovered && recovered->handshake.size > 0;
        lease->is_resuming = recovered && request->shim && recovered->is_intact;
        lease->is_opaque = recovered && request->shim && recovered->is_opaque;
        return lease;
}

void lease_free(struct lease *lease) {
        CALL_FILTERS(clear_state, lease);
        CALL_FILTERS(on_lease_free, lease);
        binding_deinit(&lease->binding);
        buffer_deinit(&lease->close_message);
        free(lease);
}

void lease_set_state(struct lease *lease, enum lease_state state) {
        check_transition(lease_transitions, lease->state, state);
        lease->state = state;
        lease_schedule_update(lease);
}

void lease_begin_drain(struct lease *lease) {
        if (lease->state == LEASE_OPEN)
                lease_set_state(lease, LEASE_DRAINING);
}

void lease_set_close_status(struct lease *lease, enum error_code code, const char *error_message) {
        lease->close_code = code;
        buffer_assign(&lease->close_message, span_from_string(error_message));
}

void lease_abort(struct lease *lease, enum error_code code, const char *error_message) {
        if (lease->is_aborted)
                return;
        lease->is_aborted = true;
        lease_set_close_status(lease, code, error_message);
        lease_schedule_update(lease);
}

void lease_persist_state(struct lease *lease) {
        struct lease_recovery_state state = { SPAN_NONE, .is_stateful = lease->binding.is_stateful,
                                              .is_opaque = lease->is_opaque };

        if (!lease->downstream->ops->persist_state)
                return;
        CALL_FILTERS(save_state, lease, &state);
        lease->downstream->ops->persist_state(lease->downstream, &state);
}

void lease_mark_stateful(struct lease *lease) {
        if (mark_session_stateful(&lease->binding))
                lease_persist_state(lease);
}

void lease_mark_initialized(struct lease *lease, const struct session *session) {
        lease->is_initialized = true;
        lease->server_has_logging = json_is_object(session_get_capability(session, "logging"));
        lease_persist_state(lease);
}

void lease_mark_opaque(struct lease *lease, const char *reason) {
        if (lease->is_opaque)
                return;
        log_warning(lease->binding.pool->key->name, "relaying bytes only, with no restart after a crash: %s",
                    reason);
        lease->is_opaque = true;
        lease_persist_state(lease);
        lease_schedule_update(lease);
}

void lease_finish_resuming(struct lease *lease) {
        struct shared_session *shared = lease->binding.session->shared;

        lease->is_resuming = false;
        binding_set_state(&lease->binding, BINDING_BOUND, nullptr);
        ck_pr_store_8(&shared->is_ready, lease->is_initialized || lease->binding.is_stateful);
        ck_pr_store_8(&shared->is_stateful, lease->binding.is_stateful);
}

void lease_update_pause(struct lease *lease) {
        bool is_queue_full = lease->binding.requests.queued_count >= QUEUE_HIGH_WATERMARK &&
                             lease->server_requests.count == 0;
        bool is_paused = lease->backpressure_bytes > 0 || is_queue_full || lease->is_input_blocked;

        if (is_paused != lease->is_paused && lease->downstream->ops->pause)
                lease->downstream->ops->pause(lease->downstream, is_paused);
        lease->is_paused = is_paused;
}

void lease_set_input_blocked(struct lease *lease, bool is_blocked) {
        lease->is_input_blocked = is_blocked;
        lease_update_pause(lease);
}

void lease_record_sent(struct lease *lease, size_t size) {
        if (!lease->binding.session->upstream->is_congested)
                return;
        lease->backpressure_bytes += size;
        lease_update_pause(lease);
}

void lease_clear_backpressure(struct lease *lease) {
        lease->backpressure_bytes = 0;
        lease_update_pause(lease);
}

void lease_send(struct lease *lease, const struct splice *splice, void *request_context) {
        if (!splice)
                lease_abort(lease, ERROR_LIMIT, NO_MEMORY_TEXT);
        else if (!session_is_relaying(lease->binding.session, splice->message))
                lease->downstream->ops->send(lease->downstream, splice, request_context);
}

void lease_send_format(struct lease *lease, void *request_context, const char *format, ...) {
        AUTO_MESSAGE(built);

        lease_send(lease, MESSAGE_FORMAT_ARGUMENTS(&built, format), request_context);
}

void lease_send_replacing(struct lease *lease, const struct message *message, struct span old,
                          struct span new, void *request_context) {
        struct splice splice = { .message = message };

        splice_replace(&splice, old, new);
        lease_send(lease, &splice, request_context);
}

bool lease_deliver(struct lease *lease, const struct message *notification, const struct request *related) {
        struct splice splice = { .message = notification };

        if (lease)
                lease_send(lease, &splice, lease_get_request_context(lease, related));
        return lease != nullptr;
}

void *lease_get_request_context(const struct lease *lease, const struct request *related) {
        const struct request *request, *found = nullptr;

        if (related && related->binding == &lease->binding)
                return related->context;
        TAILQ_FOREACH(request, &lease->binding.requests.in_flight, link) {
                if (request->runs_server_code && found)
                        return nullptr;
                if (request->runs_server_code)
                        found = request;
        }
        return found ? found->context : nullptr;
}

void lease_forward(struct lease *lease, const struct splice *splice) {
        session_send(lease->binding.session, splice);
        lease_record_sent(lease, splice->message->text.size);
}
