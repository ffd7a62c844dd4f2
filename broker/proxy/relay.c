#include "broker/proxy/relay.h"

#include "broker/mcp/framing.h"
#include "broker/pool/session_lifecycle.h"
#include "broker/proxy/client_input.h"
#include "broker/proxy/completion.h"
#include "broker/proxy/filters/session_loss.h"
#include "broker/upstream/dedicated.h"

/* A host sends its first request at once, and an error response tells it more than a closed pipe. */
constexpr uint64_t FIRST_REQUEST_TIMEOUT = SECOND;

/* For a slow start or a slow reader. With the drain timeout added, it is less than the next broker waits. */
constexpr uint64_t HANDOVER_TIMEOUT = 45 * SECOND;

struct relay {
        struct lease *lease;
        struct shim_connection *shim; /* borrowed from the frontend */

        size_t relayed_size;         /* of the host's current line */
        struct buffer pending_bytes; /* unobserved input that waits for a server */
        bool is_output_mid_line;
        bool is_half_closed;
        bool has_sent_eof;
        bool has_ended; /* no more input is relayed */

        struct timer first_request_timer; /* waits for a request to fail with `start_error` */
        struct buffer start_error;
        struct crash_backoff backoff;
        struct deferred checkpoint;
};

static bool is_bound_and_ready(const struct lease *lease) {
        return lease_is_ready(lease) && lease->binding.state == BINDING_BOUND;
}

/* Whether the host's next bytes can go straight to its server. */
static bool is_relaying(struct lease *lease) {
        return is_bound_and_ready(lease) && lease->binding.requests.queued_count == 0 &&
               lease->state == LEASE_OPEN && !session_loss_is_pending(lease);
}

/* With these options the broker may write or withhold a line at any time, so it must buffer whole lines. */
static bool has_editing_options(const struct lease *lease) {
        return lease->binding.limits.call_timeout != TIMEOUT_INFINITE || lease->binding.limits.allows_parking;
}

static bool has_intercepted_requests(const struct session *session) {
        return session->requests.count > session->requests.relayed_count;
}

static void write_to_server(struct lease *lease, struct span bytes) {
        dedicated_upstream_write(lease->binding.session->upstream, bytes);
        lease_record_sent(lease, bytes.size);
}

static void update_input_blocked(struct lease *lease) {
        lease_set_input_blocked(lease, lease->relay->has_ended || lease->relay->pending_bytes.size > 0);
}

/* Once no internal request waits for a response, the server's output need not be examined. */
static bool try_make_upstream_opaque(struct lease *lease) {
        if (!is_bound_and_ready(lease))
                return false;
        FOREACH_SAFE(request, &lease->binding.session->requests.all, entry.link)
                if (!request->binding && request->state != REQUEST_DRAINING)
                        return false;
        dedicated_upstream_set_opaque(lease->binding.session->upstream);
        return true;
}

bool lease_is_observed(const struct lease *lease) {
        return !lease->is_opaque;
}

void lease_stop_observing(struct lease *lease, const char *reason) {
        if (lease->is_opaque)
                return;
        lease_mark_opaque(lease, reason);
        try_make_upstream_opaque(lease);
}

bool lease_can_relay(struct lease *lease, const struct message *message) {
        bool must_remap_ids = lease->server_requests.must_remap_ids;

        if (lease->relay->relayed_size > 0)
                return true;
        if (!is_relaying(lease) || lease->is_line_interrupted)
                return false;

        /* A response may be meant for an earlier server, or have an id that the broker assigned. */
        if (!message)
                return !has_editing_options(lease) && !must_remap_ids;
        return !must_remap_ids || (message->kind != MESSAGE_RESULT && message->kind != MESSAGE_ERROR);
}

bool lease_observe(struct lease *lease, const struct message *message, void *request_context) {
        struct session *session = lease->binding.session;

        if (client_input_check_limits(lease, message))
                return false;
        session_set_relayed_message(session, message);
        lease_submit(lease, message, request_context);
        session_set_relayed_message(session, nullptr);
        return true;
}

void lease_relay(struct lease *lease, struct span line, bool is_complete) {
        struct relay *relay = lease->relay;
        struct span unsent = span_skip(line, relay->relayed_size);

        if (relay->relayed_size > 0 || (is_relaying(lease) && relay->pending_bytes.size == 0)) {
                write_to_server(lease, unsent);
        } else {
                buffer_append(&relay->pending_bytes, unsent);
                binding_set_needs_session(&lease->binding, true);
                update_input_blocked(lease);
                lease_schedule_update(lease);
        }
        relay->relayed_size = is_complete ? 0 : line.size;
        if (is_complete && relay->first_request_timer.armed)
                lease_schedule_update(lease);
}

/* Of both sides, sending nothing. */
static void discard_requests(struct lease *lease) {
        FOREACH_SAFE(request, &lease->binding.requests.in_flight, link)
                request_discard(request);
        server_request_list_clear(&lease->server_requests);
}

static void flush_unobserved_input(struct lease *lease) {
        struct relay *relay = lease->relay;

        if (relay->pending_bytes.failed) {
                lease_abort(lease, ERROR_LIMIT, NO_MEMORY_TEXT);
        } else if (session_loss_is_pending(lease)) {
                lease_abort(lease, ERROR_SESSION_LOST,
                            "the server's session was lost, and any state with it");
        } else if (lease->binding.requests.queued_count == 0 && try_make_upstream_opaque(lease)) {
                discard_requests(lease);
                write_to_server(lease, buffer_to_span(&relay->pending_bytes));
                buffer_deinit(&relay->pending_bytes);
                binding_set_needs_session(&lease->binding, false);
                update_input_blocked(lease);
        }
}

/* Whether it relays, and holds no byte and no intercepted request. */
static bool is_idle(struct lease *lease) {
        const struct request *first = TAILQ_FIRST(&lease->binding.requests.in_flight);

        /* The ledger gets the initialize request only with its response. */
        if (first && first->method == METHOD_INITIALIZE)
                return false;
        return is_relaying(lease) && !has_editing_options(lease) &&
               !has_intercepted_requests(lease->binding.session) &&
               !(lease->server_requests.must_remap_ids && lease->server_requests.count > 0) &&
               lease->relay->pending_bytes.size == 0 &&
               dedicated_upstream_is_idle(lease->binding.session->upstream);
}

static bool accepts_partial_line(struct upstream *upstream) {
        const struct lease *lease = session_get_lease(upstream->owner);

        return lease && !has_editing_options(lease) && !lease->server_requests.must_remap_ids &&
               !has_intercepted_requests(upstream->owner);
}

static bool is_intercepted(const struct lease *lease, const struct message *message) {
        const struct session *session = lease->binding.session;
        bool is_response = message->kind == MESSAGE_RESULT || message->kind == MESSAGE_ERROR;

        if (lease->server_requests.must_remap_ids &&
            (message->kind == MESSAGE_REQUEST || message->method == METHOD_CANCELLED))
                return true;

        /* After a call timeout, a response that matches no request would be the second for its id. */
        bool drops_unmatched = is_response && session->requests.has_dropped_requests && !lease->is_opaque &&
                               lease->binding.limits.call_timeout != TIMEOUT_INFINITE;
        if (!drops_unmatched &&
            (!has_intercepted_requests(session) || (!is_response && message->method != METHOD_ACKNOWLEDGED)))
                return false;

        struct span id = is_response ? message->id : message->subscription_id;
        const struct request *request = request_table_find_json(&session->requests, id);
        return request ? !request->entry.is_relayed : drops_unmatched;
}

static void observe_output(struct session *session, const struct message *message) {
        if (message->kind != MESSAGE_BATCH) {
                session_set_relayed_message(session, message);
                session_handle_message(session->upstream, message, 0);
                session_set_relayed_message(session, nullptr);
                return;
        }

        struct json_cursor cursor = json_enter(message->text);
        struct message element;

        for (struct span text; json_next_element(&cursor, &text);)
                if (framing_parse_line(&element, text) && element.kind != MESSAGE_BATCH)
                        observe_output(session, &element);
}

static void on_output(struct upstream *upstream, const struct message *message, struct span bytes) {
        struct lease *lease = session_get_lease(upstream->owner);

        if (!lease)
                return;
        if (lease->is_opaque && message)
                lease_schedule_update(lease);
        if (message && !lease->relay->is_output_mid_line && is_intercepted(lease, message)) {
                session_handle_message(upstream, message, 0);
                return;
        }
        if (message)
                observe_output(upstream->owner, message);
        if (bytes.size)
                lease->relay->is_output_mid_line = bytes.data[bytes.size - 1] != '\n';
        lease->downstream->ops->relay(lease->downstream, bytes);
}

static void end_lease(struct lease *lease) {
        lease->relay->has_ended = true;
        update_input_blocked(lease);
        binding_set_needs_session(&lease->binding, false);
        lease_begin_drain(lease);
        lease_schedule_update(lease);
}

/* The ledger keeps the requests in flight, for the next broker to observe. */
static void hand_over(struct lease *lease) {
        lease->downstream->ops->suspend(lease->downstream);
        discard_requests(lease);
        session_set_close_mode(lease->binding.session, UPSTREAM_CLOSE_HANDOVER);
        lease->relay->has_ended = true;
        update_input_blocked(lease);
        lease_abort(lease, ERROR_STOPPING, STOPPING_TEXT);
}

static void on_checkpoint(struct deferred *checkpoint) {
        struct lease *lease = CONTAINER_OF(checkpoint, struct relay, checkpoint)->lease;

        if (lease->relay->has_ended || lease->is_aborted || !is_idle(lease))
                return;
        if (lease->downstream->ops->mark_intact(lease->downstream) && lease->handover_timer.armed)
                hand_over(lease);
}

void lease_record_activity(struct lease *lease) {
        lease->downstream->ops->mark_busy(lease->downstream);
        loop_defer(lease->binding.pool->worker->loop, &lease->relay->checkpoint, on_checkpoint);
}

static void on_unobservable(struct upstream *upstream, const char *reason) {
        struct lease *lease = session_get_lease(upstream->owner);

        if (lease)
                lease_stop_observing(lease, reason);
}

static void on_activity(struct upstream *upstream) {
        struct lease *lease = session_get_lease(upstream->owner);

        if (lease)
                lease_record_activity(lease);
}

bool relay_begin_handover(struct lease *lease, bool is_requested) {
        bool is_due = lease->relay->has_sent_eof || (is_requested && lease->state == LEASE_OPEN);

        if (!is_due || !lease->binding.session || has_editing_options(lease))
                return false;
        timer_arm(&lease->handover_timer, HANDOVER_TIMEOUT);
        lease_record_activity(lease);
        return true;
}

bool relay_can_restart(const struct lease *lease) {
        return !lease->is_opaque && !lease->relay->is_half_closed;
}

struct binding_status relay_get_status(const struct lease *lease) {
        return (struct binding_status){
                .is_irreplaceable = lease->has_input_ended || !relay_can_restart(lease),
                .has_sent_eof = lease->relay->has_sent_eof,
                .is_backing_off = lease->relay->backoff.timer.armed,
        };
}

void lease_close_output(struct lease *lease) {
        lease->relay->is_half_closed = true;
        if (lease->binding.session)
                dedicated_upstream_close_direction(lease->binding.session->upstream, RELAY_TO_HOST);
        else
                end_lease(lease);
}

static void on_half_closed(struct upstream *upstream, enum relay_direction direction) {
        const struct session *session = upstream->owner;
        struct lease *lease = session_get_lease(session);

        if (!lease || (direction == RELAY_TO_SERVER && lease->has_input_ended))
                return;

        /* The requests in flight can no longer be answered, so this is handled as a crash. */
        if (direction == RELAY_TO_HOST && session->requests.count > 0 && !lease->has_input_ended &&
            relay_can_restart(lease)) {
                dedicated_upstream_stop_server(upstream);
                return;
        }
        lease->relay->is_half_closed = true;
        if (direction == RELAY_TO_HOST)
                lease->downstream->ops->close_output(lease->downstream);
        else
                lease->downstream->ops->close_input(lease->downstream);
}

static bool has_had_request(const struct lease *lease) {
        return lease->binding.session->requests.last_id > 0 || lease->binding.profile.era != ERA_UNKNOWN;
}

/* Only --park-after declares that a server which has only been listed holds no state. */
static void assume_stateful(struct lease *lease) {
        if (!lease->binding.limits.allows_parking)
                lease_mark_stateful(lease);
}

/* Fails the requests in flight. A server that fails before its handshake leaves no session to restore. */
static void report_crash(struct lease *lease, const char *description) {
        struct session *session = lease->binding.session;
        const struct request *first = TAILQ_FIRST(&lease->binding.requests.in_flight);
        bool is_final = !has_had_request(lease) ||
                        (first && first->method == METHOD_INITIALIZE && !lease->is_initialized);
        bool has_started = session->shared->is_ready && !is_final;
        uint64_t uptime = session_get_time(session) - session->shared->created_at;

        assume_stateful(lease);
        crash_backoff_record(&lease->relay->backoff, uptime, 0);
        session_handle_failure(session->upstream,
                               has_started ? UPSTREAM_CONNECTION_FAILED : UPSTREAM_NEVER_STARTED,
                               description);
        if (is_final)
                end_lease(lease);
}

static void on_backoff_timer(struct timer *timer) {
        pool_schedule_update(CONTAINER_OF(timer, struct relay, backoff.timer)->lease->binding.pool);
}

static void report_failed_start(struct timer *timer) {
        struct relay *relay = CONTAINER_OF(timer, struct relay, first_request_timer);

        timer_disarm(timer);
        report_crash(relay->lease, buffer_to_string(&relay->start_error));
}

static bool is_crash(const struct lease *lease, const struct server_exit *exit) {
        if (exit->was_signaled || !relay_can_restart(lease) || lease->relay->has_sent_eof)
                return false;
        return !exit->is_success || (lease->binding.session->requests.count > 0 && !exit->is_output_open);
}

static void on_exited(struct upstream *upstream, const struct server_exit *exit) {
        struct session *session = upstream->owner;
        struct lease *lease = session_get_lease(session);

        if (!lease) {
                session_schedule_update(session);
        } else if (!is_crash(lease, exit)) {
                discard_requests(lease);
                FOREACH_SAFE(request, &lease->binding.requests.queued, link)
                        request_discard(request);
                end_lease(lease);
                session_set_close_mode(session, UPSTREAM_CLOSE_AFTER_EXIT);
                session_close(session, CLOSE_RELEASED);
        } else if (has_had_request(lease)) {
                report_crash(lease, exit->description);
        } else {
                buffer_assign(&lease->relay->start_error, span_from_string(exit->description));
                timer_arm(&lease->relay->first_request_timer, FIRST_REQUEST_TIMEOUT);
                lease_schedule_update(lease);
        }
}

int relay_open_upstream(struct lease *lease, struct upstream **out, const struct upstream_request *request) {
        static const struct relay_events events = {
                .on_activity = on_activity,
                .accepts_partial_line = accepts_partial_line,
                .on_output = on_output,
                .on_unobservable = on_unobservable,
                .on_half_closed = on_half_closed,
                .on_exited = on_exited,
        };

        return dedicated_upstream_open(out, request, lease->relay->shim, &events);
}

void relay_on_releasing(struct lease *lease) {
        struct relay *relay = lease->relay;

        timer_disarm(&relay->first_request_timer);
        if (relay->has_ended)
                return;

        /* An incomplete line plus a newline is never valid JSON, so the host cannot take it for a message. */
        if (relay->is_output_mid_line && !lease->is_opaque && lease->state < LEASE_CLOSING)
                lease->downstream->ops->relay(lease->downstream, SPAN("\n"));
        relay->is_output_mid_line = false;
        lease_set_line_interrupted(lease, lease->is_line_interrupted || relay->relayed_size > 0);
        relay->relayed_size = 0;
        lease_record_activity(lease);
        if (!relay_can_restart(lease) || relay->has_sent_eof)
                end_lease(lease);
}

static void deliver_eof(struct lease *lease) {
        if (!lease->binding.session && !lease->binding.needs_session) {
                end_lease(lease);
        } else if (is_bound_and_ready(lease)) {
                lease->relay->has_sent_eof = true;
                dedicated_upstream_close_direction(lease->binding.session->upstream, RELAY_TO_SERVER);
        }
}

void relay_update(struct lease *lease) {
        struct relay *relay = lease->relay;
        const struct binding *binding = &lease->binding;

        if (relay->has_ended)
                return;
        if (relay->first_request_timer.armed && (has_had_request(lease) || lease->has_input_ended)) {
                report_failed_start(&relay->first_request_timer);
                return;
        }
        if (lease->state == LEASE_OPEN && lease_is_ready(lease))
                assume_stateful(lease);
        if (lease->is_opaque)
                flush_unobserved_input(lease);

        bool has_pending_bytes = relay->pending_bytes.size > 0;
        if (has_pending_bytes && !binding->session && !binding->needs_session)
                lease_abort(lease, ERROR_WAIT_TIMEOUT,
                            "timed out waiting for a session; the input was not delivered");
        if (lease->has_input_ended && binding->requests.queued_count == 0 && !has_pending_bytes)
                deliver_eof(lease);
        lease_record_activity(lease);
}

int relay_new(struct lease *lease, const struct lease_request *request) {
        struct loop *loop = lease->binding.pool->worker->loop;
        struct relay *relay = malloc(sizeof(*relay));

        if (!relay)
                return -ENOMEM;
        *relay = (struct relay){ .lease = lease, .shim = request->shim };
        timer_init(&relay->first_request_timer, loop, report_failed_start);
        timer_init(&relay->backoff.timer, loop, on_backoff_timer);
        lease_set_relay(lease, relay);

        /* A server that replaces a lost one, or that may be parked, starts at the next request. */
        binding_set_needs_session(&lease->binding, (!request->recovery_state || lease->is_resuming) &&
                                                           !lease->binding.limits.allows_parking);
        return 0;
}

void relay_free(struct lease *lease) {
        struct relay *relay = lease->relay;

        loop_cancel_deferred(lease->binding.pool->worker->loop, &relay->checkpoint);
        timer_disarm(&relay->first_request_timer);
        timer_disarm(&relay->backoff.timer);
        timer_disarm(&lease->handover_timer);
        buffer_deinit(&relay->start_error);
        buffer_deinit(&relay->pending_bytes);
        free(relay);
}
