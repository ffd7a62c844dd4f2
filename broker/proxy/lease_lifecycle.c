/* Opens, drains and closes leases, and handles the events of their bindings. */

#include "broker/pool/pool_manager.h"
#include "broker/pool/scope.h"
#include "broker/pool/session_lifecycle.h"
#include "broker/proxy/client_input.h"
#include "broker/proxy/filter.h"
#include "broker/proxy/relay.h"
#include "broker/proxy/router.h"

constexpr uint64_t FLUSH_TIMEOUT = SECOND; /* at a stop, for the frontend to write the last responses */

static void release_resources(struct lease *lease, enum release_reason reason) {
        struct binding *binding = &lease->binding;

        binding_cancel_wait(binding);
        binding_stop_coalescing(binding);
        if (binding->session)
                release_session(binding, reason);
        scope_leave(binding);
        timer_disarm(&binding->wait_timer);
        timer_disarm(&lease->call_timer);
}

static void begin_close(struct lease *lease, enum release_reason reason) {
        struct request_set *set = &lease->binding.requests;
        struct request_list *lists[] = { &set->queued, &set->suspended, &set->in_flight };

        lease_set_state(lease, LEASE_CLOSING);
        timer_disarm(&lease->stop_timer);
        server_request_cancel_all(lease);
        for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
                for (struct request *request; (request = TAILQ_FIRST(lists[i]));)
                        request_cancel(request, nullptr);
        release_resources(lease, reason);
}

void lease_close(struct lease *lease) {
        if (lease->state >= LEASE_CLOSING)
                return;
        begin_close(lease, RELEASE_RETURNED);
        if (slot_end_lease(lease->binding.pool->worker->store_context, &lease->record_ref))
                lease_set_state(lease, LEASE_CLOSED);
}

/* A client may return its lease and exit so quickly that the reclaimer still wins the record. */
static void on_revoked(struct task *task) {
        struct lease *lease = CONTAINER_OF(task, struct lease, record_ref.revocation_task);

        if (lease->state < LEASE_CLOSING) {
                counter_add(&lease->binding.pool->worker->counters->reclaimed_count, 1);
                begin_close(lease, RELEASE_CLIENT_DIED);
        }
        lease_set_state(lease, LEASE_CLOSED);
}

/* With nothing executing, a single-use server ends cleanly, as after EOF on a direct connection. */
void lease_return(struct lease *lease) {
        struct session *session = lease->binding.session;

        if (session && lease->binding.policy->is_single_use && !lease->relay &&
            session->requests.executing_count == 0 && !session->pool->worker->is_stopping)
                session_set_close_mode(session, UPSTREAM_CLOSE_KEEP_DETACHED);
        lease_close(lease);
}

void lease_half_close(struct lease *lease) {
        if (lease->has_input_ended || lease->state >= LEASE_FLUSHING)
                return;
        lease_mark_input_ended(lease);
        lease_schedule_update(lease);

        /* A dedicated server gets the EOF, and its exit ends the lease. */
        if (lease->relay)
                return;
        lease_begin_drain(lease);
        server_request_cancel_all(lease);
        CALL_FILTERS(on_input_ended, lease);
}

void lease_set_congested(struct lease *lease, bool is_congested) {
        binding_set_congested(&lease->binding, is_congested);
}

bool lease_has_client(const struct lease *lease) {
        return binding_has_client(&lease->binding);
}

static void on_stop_timer(struct timer *timer) {
        struct lease *lease = CONTAINER_OF(timer, struct lease, stop_timer);

        if (lease->state == LEASE_FLUSHING) {
                lease_close(lease);
                return;
        }

        /* The error of a request that runs server code also reports the loss of the session's state. */
        for (struct request *request; (request = TAILQ_FIRST(&lease->binding.requests.in_flight));) {
                if (request->runs_server_code) {
                        binding_set_stateful(&lease->binding, false);
                        scope_on_loss_reported(&lease->binding);
                }
                request_cancel_with_error(
                        request, ERROR_STOPPING,
                        "the broker stopped before the call had finished; its outcome is unknown, "
                        "and the session's state is lost");
        }
        lease_persist_state(lease);
        timer_arm(timer, FLUSH_TIMEOUT);
        lease_schedule_update(lease);
}

static void stop_lease(struct lease *lease) {
        if (lease->state >= LEASE_CLOSING)
                return;
        if (lease->relay)
                lease_record_activity(lease);
        if (lease->relay && !relay_can_restart(lease))
                lease_set_close_status(lease, ERROR_SESSION_LOST,
                                       "the broker was stopped, and the server with it");
        else if (!lease->has_input_ended)
                lease_set_close_status(lease, ERROR_STOPPING, STOPPING_TEXT);
        lease_begin_drain(lease);
        lease_fail_queued(lease, ERROR_STOPPING, NOT_SENT_STOPPING_TEXT);
        timer_arm(&lease->stop_timer, lease->binding.limits.drain_timeout);
}

static void on_handover_timer(struct timer *timer) {
        stop_lease(CONTAINER_OF(timer, struct lease, handover_timer));
}

/* A listen is answered only when it ends, so only its acknowledgement is waited for. */
static bool has_pending_responses(const struct binding *binding) {
        const struct request *request;

        TAILQ_FOREACH(request, &binding->requests.in_flight, link)
                if (!request->is_acknowledged)
                        return true;
        return binding->requests.queued_count > 0;
}

static void finish_drain(struct lease *lease) {
        CALL_FILTERS(on_drained, lease);
        server_request_cancel_all(lease);
        lease_set_state(lease, LEASE_FLUSHING);
        release_resources(lease, RELEASE_RETURNED);
        if (lease->downstream->ops->on_drained)
                lease->downstream->ops->on_drained(lease->downstream);
        else
                lease_close(lease);
}

static void destroy_lease(struct lease *lease) {
        if (lease->relay)
                relay_free(lease);
        server_request_list_clear(&lease->server_requests);
        lease_free(lease);
}

static void on_update(struct deferred *update) {
        struct lease *lease = CONTAINER_OF(update, struct lease, binding.update);

        if (lease->is_aborted)
                lease_close(lease);
        if (lease->state == LEASE_CLOSED) {
                const char *error_message = lease->close_code ? buffer_to_string(&lease->close_message) : "";

                slot_destroy_lease(lease->binding.pool->worker->store_context, &lease->record_ref);
                lease->downstream->ops->on_closed(lease->downstream, lease->close_code, error_message);
                destroy_lease(lease);
        } else if (lease->state < LEASE_FLUSHING) {
                client_input_process_queue(lease);
                if (lease->relay)
                        relay_update(lease);
                if (lease->state == LEASE_DRAINING && !has_pending_responses(&lease->binding))
                        finish_drain(lease);
        }
}

static struct binding_status get_status(struct binding *binding) {
        struct lease *lease = lease_from_binding(binding);
        struct binding_status status = lease->relay ? relay_get_status(lease) : (struct binding_status){};

        status.has_server_requests = lease->server_requests.count > 0;
        CALL_FILTERS(get_status, lease, &status);
        return status;
}

static void on_granted(struct binding *binding) {
        struct lease *lease = lease_from_binding(binding);

        if (lease->close_code == ERROR_START_FAILED)
                lease_set_close_status(lease, ERROR_NONE, "");
        lease_clear_backpressure(lease);
        if (binding->session->state == PROTOCOL_NEW)
                CALL_FILTERS(start_session, lease);
        CALL_FILTERS(on_granted, lease);
        if (lease->is_resuming)
                lease_finish_resuming(lease);
}

static void on_releasing(struct binding *binding) {
        struct lease *lease = lease_from_binding(binding);

        if (binding->session->state != PROTOCOL_CLOSED)
                CALL_FILTERS(on_releasing, lease);
        if (lease->relay)
                relay_on_releasing(lease);
}

static void on_state_lost(struct binding *binding, const char *error_message) {
        binding_set_stateful(binding, false);
        CALL_FILTERS(clear_state, lease_from_binding(binding));
        CALL_FILTERS(on_state_lost, lease_from_binding(binding), error_message);
}

static void on_session_closed(struct binding *binding, enum close_reason reason, const char *error_message) {
        struct lease *lease = lease_from_binding(binding);

        /* A client that pools a remote server's sessions expects them to expire. */
        if (binding->is_stateful && reason != CLOSE_START_FAILED &&
            (reason != CLOSE_EXPIRED || lease_is_private(lease)))
                on_state_lost(binding, error_message);
        binding_set_stateful(binding, false);
        CALL_FILTERS(on_session_closed, lease, reason, error_message);

        /* An earlier broker may have relayed server requests that are still unanswered. */
        server_request_discard_all(lease, lease->relay && binding->config.is_reconnected);
        binding_set_needs_session(binding,
                                  reason != CLOSE_PARKED && (get_status(binding).has_subscriptions ||
                                                             !TAILQ_EMPTY(&binding->requests.suspended)));
        release_session(binding, reason == CLOSE_PARKED ? RELEASE_PARKED : RELEASE_RETURNED);
        if (reason == CLOSE_START_FAILED)
                lease_fail_queued(lease, ERROR_START_FAILED, error_message);
        lease_clear_backpressure(lease);
        lease_persist_state(lease);
        lease_schedule_update(lease);
}

static void on_initialize_response(struct binding *binding, const struct session *session) {
        request_respond_initialize(binding_get_first_queued(binding), session);
}

static void on_acquire_failed(struct binding *binding, enum error_code code, const char *error_message) {
        lease_fail_queued(lease_from_binding(binding), code, error_message);
}

static void on_fatal_error(struct binding *binding, enum error_code code, const char *error_message) {
        lease_abort(lease_from_binding(binding), code, error_message);
}

static void on_writable(struct binding *binding) {
        lease_clear_backpressure(lease_from_binding(binding));
}

static void on_stderr(struct binding *binding, struct span text) {
        struct downstream *downstream = lease_from_binding(binding)->downstream;

        if (downstream->ops->on_stderr)
                downstream->ops->on_stderr(downstream, text);
}

static int resolve_name(struct binding *binding, struct key **key, struct spec **spec,
                        struct buffer *error_message) {
        struct downstream *downstream = lease_from_binding(binding)->downstream;

        return downstream->ops->resolve(downstream, key, spec, error_message);
}

static void on_migrated(struct binding *binding) {
        CALL_FILTERS(on_migrated, lease_from_binding(binding));
}

static void on_stop(struct binding *binding, bool is_handover) {
        struct lease *lease = lease_from_binding(binding);

        if (!lease->relay || !relay_begin_handover(lease, is_handover))
                stop_lease(lease);
}

static const struct binding_ops binding_ops = {
        .on_update = on_update,
        .get_status = get_status,
        .on_granted = on_granted,
        .on_releasing = on_releasing,
        .on_initialize_response = on_initialize_response,
        .on_acquire_failed = on_acquire_failed,
        .on_fatal_error = on_fatal_error,
        .on_request_failed = request_respond_error,
        .on_session_closed = on_session_closed,
        .on_scope_lost = on_state_lost,
        .on_writable = on_writable,
        .on_stderr = on_stderr,
        .resolve = resolve_name,
        .on_migrated = on_migrated,
        .on_stop = on_stop,
};

/* Initializes the lease and publishes its record. Returns 0, LEASE_E_* or -errno. */
static int init_lease(struct lease *lease, struct pool *pool, const struct lease_request *request) {
        const struct lease_recovery_state *recovered = request->recovery_state;
        struct binding_config config = { &binding_ops, request->client, request->client_spec,
                                         .has_shim = request->shim, .is_reconnected = recovered };
        struct worker *worker = pool->worker;

        server_request_list_init(&lease->server_requests,
                                 recovered ? loop_get_time(worker->loop) / MILLISECOND : 0,
                                 recovered && !recovered->is_intact);
        timer_init(&lease->call_timer, worker->loop, client_input_on_call_timer);
        timer_init(&lease->stop_timer, worker->loop, on_stop_timer);
        timer_init(&lease->handover_timer, worker->loop, on_handover_timer);

        int r = binding_init(&lease->binding, pool, request->spec, &config);
        if (r == 0 && request->shim)
                r = relay_new(lease, request);
        if (r != 0)
                return r;

        r = slot_open_lease(worker->store_context, pool->index, request->client, &lease->record_ref);
        if (r != 0)
                return r == SLOT_E_FULL ? LEASE_E_FULL : LEASE_E_CLIENT_DEAD;
        binding_join_pool(&lease->binding, pool,
                          &worker->group->store->segment->leases[lease->record_ref.index]);
        counter_add(&worker->counters->checkout_count, 1);
        return 0;
}

int lease_open(struct lease **out, struct router *router, const struct lease_request *request) {
        CLEANUP(fd_closep) int owner_pidfd = request->scope_owner;
        struct worker *worker = router_get_worker(router, request->key->worker);
        const char *scope_name = request->spec->options.scope;
        struct pool *pool;

        int r = worker->is_stopping ? LEASE_E_STOPPING
                                    : pool_get(&pool, worker, request->key, scope_name, request->client_spec);
        if (r != 0)
                return r == -ENOSPC ? LEASE_E_FULL : r;

        struct lease *lease = lease_new(request, on_revoked);
        if (!lease)
                return -ENOMEM;
        r = init_lease(lease, pool, request);
        if (r != 0) {
                destroy_lease(lease);
                return r;
        }

        /* From here on the reclaimer can see the lease, so a failure must close it normally. */
        r = scope_name ? scope_join(&lease->binding, scope_name, &owner_pidfd) : 0;
        FOREACH_FILTER(filter, restore_state)
                if (r == 0 && request->recovery_state)
                        r = filter->restore_state(lease, request->recovery_state);
        if (r < 0)
                lease_abort(lease, ERROR_LIMIT, strerror(-r));
        if (lease->relay)
                lease_schedule_update(lease);
        *out = lease;
        return 0;
}
