/* A private server asks its client for roots directly, and the filter only records the response. In any other
 * pool the roots select the session, so the filter asks the client and answers the server from that. */

#include "broker/pool/session_lifecycle.h"
#include "broker/proxy/filter.h"

/* A server requests its roots after the handshake, and needs time to apply them. So requests wait for
 * ROOTS_DELAY after the last response, which is extended until ROOTS_TIMEOUT after the server's first output.
 */
constexpr uint64_t ROOTS_DELAY = 300 * MILLISECOND;
constexpr uint64_t ROOTS_TIMEOUT = 5 * SECOND; /* also for a client's response */
constexpr size_t MAX_PENDING_REQUESTS = 64;

#define NO_RESPONSE_JSON "\"error\":{\"code\":-31011,\"message\":\"no response to roots/list\"}"
#define NO_CAPABILITY_JSON "\"error\":{\"code\":-32601,\"message\":\"Method not found\"}"

struct roots_lease {
        struct lease *lease;
        struct timer response_timer;
        bool matches_scope; /* its roots have been compared with those of its scope's session */
};

struct roots_session {
        struct session *session;
        struct timer delay_timer;
        struct string_list pending_ids; /* of the server's roots/list requests that wait for the roots */
};

static bool can_extend_delay(const struct session *session) {
        return session->state == PROTOCOL_AWAITING_ROOTS &&
               session_get_time(session) - session->handshake.first_output_at < ROOTS_TIMEOUT;
}

static void extend_delay(struct session *session) {
        if (can_extend_delay(session))
                timer_arm(&SESSION_STATE(roots, session)->delay_timer, ROOTS_DELAY);
}

static void on_delay_timer(struct timer *timer) {
        const struct roots_session *state = CONTAINER_OF(timer, struct roots_session, delay_timer);
        struct session *session = state->session;

        if ((session->profile.roots.state == ROOTS_REQUESTED || state->pending_ids.count > 0) &&
            can_extend_delay(session))
                timer_arm(timer, ROOTS_DELAY);
        else
                session_set_state(session, PROTOCOL_READY);
}

static void on_session_state_changed(struct session *session) {
        struct roots_session *state = SESSION_STATE(roots, session);

        timer_disarm(&state->delay_timer);
        if (session->state == PROTOCOL_AWAITING_ROOTS) {
                state->session = session;
                timer_init(&state->delay_timer, session->pool->worker->loop, on_delay_timer);
                timer_arm(&state->delay_timer, ROOTS_DELAY);
        }
}

static void respond_to_server(struct session *session, struct span id) {
        const struct roots *roots = &session->profile.roots;
        struct span json = buffer_to_span(&roots->response_json);

        if (!json.size)
                json = roots->state == ROOTS_NONE ? SPAN(NO_CAPABILITY_JSON) : SPAN(NO_RESPONSE_JSON);
        session_send_format(session, JSONRPC_PREFIX "\"id\":%.*s,%.*s}", SPAN_ARGS(id), SPAN_ARGS(json));
        extend_delay(session);
}

static enum filter_result on_server_request(struct session *session, const struct message *request) {
        struct string_list *pending_ids = &SESSION_STATE(roots, session)->pending_ids;

        if (request->method != METHOD_ROOTS_LIST || session->pool->policy->is_private)
                return FILTER_CONTINUE;
        if (roots_are_resolved(&session->profile.roots) || pending_ids->count >= MAX_PENDING_REQUESTS ||
            string_list_add(pending_ids, request->id) < 0)
                respond_to_server(session, request->id);
        return FILTER_HANDLED;
}

static void on_server_request_sent(struct lease *lease, const struct message *request) {
        if (request->method == METHOD_ROOTS_LIST)
                roots_set_state(&lease->binding.session->profile.roots, ROOTS_REQUESTED);
}

static void on_server_request_done(struct lease *lease, enum method method, const struct message *response) {
        struct session *session = lease->binding.session;

        if (method != METHOD_ROOTS_LIST)
                return;
        roots_set_response(&session->profile.roots, response);
        extend_delay(session);
        binding_list_schedule_updates(&session->parking.coalesced);
}

static void copy_to_session(struct binding *binding) {
        if (!roots_copy(&binding->session->profile.roots, &binding->profile.roots))
                session_send(binding->session, nullptr);
}

/* Gives a session that has no roots yet those of the lease. */
static void assign_roots(struct lease *lease) {
        struct session *session = lease->binding.session;
        struct string_list *pending_ids = &SESSION_STATE(roots, session)->pending_ids;

        if (lease_is_private(lease) || session->profile.roots.state != ROOTS_UNKNOWN ||
            lease->binding.profile.roots.state != ROOTS_KNOWN)
                return;
        copy_to_session(&lease->binding);
        if (pending_ids->count > 0 && session->state == PROTOCOL_READY)
                session_set_state(session, PROTOCOL_AWAITING_ROOTS);
        for (size_t i = 0; i < pending_ids->count; i++)
                respond_to_server(session, span_from_string(pending_ids->items[i]));
        string_list_deinit(pending_ids);
        pool_schedule_update(session->pool);
}

static void on_client_response(struct lease *lease, const struct message *response) {
        struct binding *binding = &lease->binding;

        timer_disarm(&LEASE_STATE(roots, lease)->response_timer);
        roots_set_response(&binding->profile.roots, response);
        lease_schedule_update(lease);
        if (!binding->session)
                return;
        assign_roots(lease);

        /* A reused server gets the new roots. It may keep what the old ones allowed, so it is tainted. */
        if (binding->policy->is_exclusive && !binding->policy->is_private &&
            !roots_equal(&binding->session->profile.roots, &binding->profile.roots)) {
                copy_to_session(binding);
                session_mark_tainted(binding->session);
                session_send_format(binding->session,
                                    JSONRPC_PREFIX "\"method\":\"notifications/roots/list_changed\"}");
        }
}

static void on_response_timeout(struct timer *timer) {
        on_client_response(CONTAINER_OF(timer, struct roots_lease, response_timer)->lease, nullptr);
}

static void request_roots(struct lease *lease) {
        if (lease->binding.profile.roots.state != ROOTS_UNKNOWN)
                return;
        if (lease->has_input_ended) {
                on_client_response(lease, nullptr);
                return;
        }
        roots_set_state(&lease->binding.profile.roots, ROOTS_REQUESTED);
        server_request_send_internal(lease, METHOD_ROOTS_LIST, on_client_response);
}

/* For a request that needs the roots. The timeout starts only now, because an HTTP client may not receive
 * roots/list until it makes a request. */
static void wait_for_roots(struct lease *lease) {
        struct roots_lease *state = LEASE_STATE(roots, lease);

        request_roots(lease);
        if (lease->binding.profile.roots.state == ROOTS_REQUESTED && !state->response_timer.armed) {
                state->lease = lease;
                timer_init(&state->response_timer, lease->binding.pool->worker->loop, on_response_timeout);
                timer_arm(&state->response_timer, ROOTS_TIMEOUT);
        }
}

static enum filter_result on_input(struct lease *lease, struct request *request, struct splice *) {
        struct roots *roots = &lease->binding.profile.roots;
        bool is_change = request->method == METHOD_ROOTS_CHANGED;

        if (!request->is_notification || (!is_change && request->method != METHOD_INITIALIZED))
                return FILTER_CONTINUE;
        if (is_change && roots->state == ROOTS_KNOWN)
                roots_set_state(roots, ROOTS_UNKNOWN);
        if (!lease_is_private(lease))
                request_roots(lease);
        if (!is_change || (lease_is_private(lease) && lease->binding.session))
                return FILTER_CONTINUE;

        /* The next server of a parked client will request the roots itself. */
        binding_stop_coalescing(&lease->binding);
        request_discard(request);
        return FILTER_HANDLED;
}

/* A client of a shared session whose roots have changed moves to another, once it has nothing in flight. */
static bool can_acquire_session(struct lease *lease) {
        struct binding *binding = &lease->binding;

        if (binding->policy->is_private)
                return true;
        if (!roots_are_resolved(&binding->profile.roots)) {
                wait_for_roots(lease);
                return false;
        }

        const struct roots *session_roots = binding->session ? &binding->session->profile.roots : nullptr;
        if (!session_roots || binding->policy->is_exclusive || session_roots->state != ROOTS_KNOWN ||
            roots_equal(session_roots, &binding->profile.roots))
                return true;
        if (!TAILQ_EMPTY(&binding->requests.in_flight))
                return false;
        server_request_cancel_all(lease);
        release_session(binding, RELEASE_RETURNED);
        return true;
}

/* A server may keep what its roots allow, so a scope serves only connections that have the same roots. */
static enum filter_result check_scope_roots(struct lease *lease, struct request *request, struct splice *) {
        const struct roots *session_roots = &lease->binding.session->profile.roots;
        const struct roots *roots = &lease->binding.profile.roots;

        if (!lease->binding.scope || LEASE_STATE(roots, lease)->matches_scope)
                return FILTER_CONTINUE;
        if (session_roots->state == ROOTS_KNOWN && session_roots->response_json.size) {
                wait_for_roots(lease);
                if (!roots_are_resolved(roots))
                        return FILTER_BLOCKED;
                if (!roots_equal(session_roots, roots)) {
                        request_respond_error(request, ERROR_REFUSED,
                                              "roots differ from those of the scope's session");
                        return FILTER_HANDLED;
                }
        }
        LEASE_STATE(roots, lease)->matches_scope = true;
        return FILTER_CONTINUE;
}

/* A server's responses can depend on its roots only once it has requested them. */
static enum filter_result check_coalesced_roots(struct lease *lease) {
        const struct roots *session_roots = &lease->binding.coalesced_session->profile.roots;
        const struct roots *roots = &lease->binding.profile.roots;

        if (session_roots->state == ROOTS_NONE || session_roots->state == ROOTS_UNKNOWN ||
            !lease->binding.profile.has_roots)
                return FILTER_CONTINUE;
        wait_for_roots(lease);
        if (!roots_are_resolved(session_roots))
                parking_wait_for_holder(&lease->binding);
        if (!roots_are_resolved(session_roots) || !roots_are_resolved(roots))
                return FILTER_BLOCKED;
        return roots_equal(session_roots, roots) ? FILTER_CONTINUE : FILTER_DROPPED;
}

static void on_granted(struct lease *lease) {
        LEASE_STATE(roots, lease)->matches_scope = false;
        assign_roots(lease);
}

static void on_input_ended(struct lease *lease) {
        if (lease->binding.profile.roots.state == ROOTS_REQUESTED)
                on_client_response(lease, nullptr);
}

static void on_lease_free(struct lease *lease) {
        timer_disarm(&LEASE_STATE(roots, lease)->response_timer);
}

static void on_session_free(struct session *session) {
        string_list_deinit(&SESSION_STATE(roots, session)->pending_ids);
}

struct filter roots_filter = {
        .lease_state_size = sizeof(struct roots_lease),
        .session_state_size = sizeof(struct roots_session),
        .client_requests = ALL_METHODS,
        .client_notifications = ALL_METHODS,
        .on_input = on_input,
        .on_send = check_scope_roots,
        .before_sharing_response = check_coalesced_roots,
        .on_server_request = on_server_request,
        .on_server_request_sent = on_server_request_sent,
        .on_server_request_done = on_server_request_done,
        .can_acquire_session = can_acquire_session,
        .on_granted = on_granted,
        .on_input_ended = on_input_ended,
        .on_lease_free = on_lease_free,
        .on_session_state_changed = on_session_state_changed,
        .on_session_free = on_session_free,
};
