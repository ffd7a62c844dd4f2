#include "broker/proxy/filters/session_loss.h"

#include "broker/pool/scope.h"
#include "broker/proxy/filter.h"

#define OUTCOME_UNKNOWN_TEXT "The outcome of this request is unknown, and it was not sent again."

struct session_loss_lease {
        bool is_error_pending;
        struct buffer reason;
};

bool session_loss_is_pending(struct lease *lease) {
        return LEASE_STATE(session_loss, lease)->is_error_pending;
}

static void set_pending_error(struct lease *lease, const char *reason) {
        LEASE_STATE(session_loss, lease)->is_error_pending = true;
        buffer_assign(&LEASE_STATE(session_loss, lease)->reason, span_from_string(reason));
}

/* A notification cannot carry the error, so it is dropped and the error stays pending. */
static void report_loss(struct request *request, const char *reason, const char *outcome) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        struct lease *lease = CONTAINER_OF(request->binding, struct lease, binding);
        bool is_reported = !request->is_notification && session_loss_is_pending(lease);

        buffer_printf(&text, "the %s was lost, and any state with it: %s. %s",
                      lease->binding.scope ? "scope's session" : "session", reason, outcome);
        request_respond_error(request, lease->binding.scope ? ERROR_SCOPE_LOST : ERROR_SESSION_LOST,
                              buffer_to_string(&text));
        if (is_reported) {
                LEASE_STATE(session_loss, lease)->is_error_pending = false;
                scope_on_loss_reported(&lease->binding);
                lease_persist_state(lease);
        }
}

void session_loss_fail_interrupted(struct request *request) {
        report_loss(request, "the server ended while it read this request", OUTCOME_UNKNOWN_TEXT);
}

static enum filter_result on_input(struct lease *lease, struct request *request, struct splice *) {
        if (!request->is_stateful || !session_loss_is_pending(lease))
                return FILTER_CONTINUE;
        report_loss(request, buffer_to_string(&LEASE_STATE(session_loss, lease)->reason),
                    "This request was not sent; the next gets a new session.");
        return FILTER_HANDLED;
}

static void on_session_closed(struct lease *lease, enum close_reason reason, const char *error_message) {
        FOREACH_SAFE(request, &lease->binding.requests.in_flight, link) {
                if (request->method == METHOD_LISTEN && !close_reason_is_failure(reason) &&
                    !(request->is_stateful && session_loss_is_pending(lease)))
                        dispatch_suspend(request);
                else if (reason == CLOSE_START_FAILED)
                        request_respond_error(request, ERROR_START_FAILED, error_message);
                else if (request->is_stateful)
                        report_loss(request, error_message, OUTCOME_UNKNOWN_TEXT);
                else if (request->method == METHOD_PING && lease->binding.profile.era != ERA_MODERN)
                        request_respond_empty(request);
                else
                        request_respond_error(request, ERROR_UPSTREAM, error_message);
        }
}

static void save_state(struct lease *lease, struct lease_recovery_state *state) {
        state->is_stateful |= session_loss_is_pending(lease);
}

static int restore_state(struct lease *lease, const struct lease_recovery_state *state) {
        if (state->is_intact)
                binding_set_stateful(&lease->binding, state->is_stateful);
        else if (state->is_stateful || state->is_opaque)
                set_pending_error(lease, close_reason_get_description(CLOSE_SHUTDOWN));
        else if (state->was_loss_reported)
                scope_on_loss_reported(&lease->binding);
        return 0;
}

static void on_lease_free(struct lease *lease) {
        buffer_deinit(&LEASE_STATE(session_loss, lease)->reason);
}

struct filter session_loss_filter = {
        .lease_state_size = sizeof(struct session_loss_lease),
        .client_requests = ALL_METHODS,
        .client_notifications = ALL_METHODS,
        .on_input = on_input,
        .on_state_lost = set_pending_error,
        .on_session_closed = on_session_closed,
        .save_state = save_state,
        .restore_state = restore_state,
        .on_lease_free = on_lease_free,
};
