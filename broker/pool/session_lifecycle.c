#include "broker/pool/session_lifecycle.h"

#include "broker/base/log.h"
#include "broker/pool/dispatch.h"
#include "broker/pool/scope.h"

constexpr uint64_t ADMISSION_PAUSE = 250 * MILLISECOND;
constexpr uint64_t ADMISSION_PAUSE_INTERVAL = 5 * SECOND;
constexpr uint64_t MAX_FIRST_START_TIME = 300 * SECOND;
constexpr uint64_t MIN_CHECK_INTERVAL = 100 * MILLISECOND;

static void on_deadline(struct timer *timer) {
        session_schedule_update(CONTAINER_OF(timer, struct session, deadlines.timer));
}

static bool has_clients(const struct session *session) {
        return session == session->pool->probe.session ? probe_has_waiters(session->pool)
                                                       : session->attached.count > 0;
}

/* A command's first start may be installing its package, which a kill would leave incomplete. */
static bool is_unused_first_start(const struct session *session) {
        struct upstream *upstream = session->upstream;

        return !has_clients(session) && !session->disposition.is_close_pending &&
               !session->pool->worker->is_stopping && upstream->ops->is_first_start_pending &&
               upstream->ops->is_first_start_pending(upstream);
}

static void on_first_start_sample(struct session *session, const struct process_sample *sample) {
        uint64_t now = session_get_time(session);
        bool is_progressing = sample->is_busy && now - session->shared->created_at < MAX_FIRST_START_TIME;

        session_schedule_update(session);
        if (!is_unused_first_start(session))
                return;
        if (!session->deadlines.first_start_check_at || is_progressing)
                session->deadlines.first_start_check_at =
                        time_add_saturating(now, MAX(session->limits.drain_timeout, MIN_CHECK_INTERVAL));
        else
                session_close(session, CLOSE_CLIENT_DIED);
}

static bool is_reusable(const struct session *session) {
        const struct pool *pool = session->pool;

        if (pool->worker->is_stopping || session->disposition.is_tainted ||
            session->state == PROTOCOL_INITIALIZING)
                return false;
        if (session->scope)
                return !session->scope->has_owner_exited;
        return !pool->policy->is_private && !pool->generation.is_superseded &&
               roots_are_resolved(&session->profile.roots);
}

static enum close_reason get_release_reason(const struct session *session) {
        if (session->pool->worker->is_stopping)
                return CLOSE_SHUTDOWN;
        if (session->disposition.has_client_died)
                return CLOSE_CLIENT_DIED;
        return session->disposition.is_tainted ? CLOSE_ABANDONED_CALL : CLOSE_RELEASED;
}

/* Closes a session that has no binding, or makes it available, once its cancelled requests have drained. */
static void update_released(struct session *session) {
        struct pool *pool = session->pool;

        /* A request whose cancellation is deferred gets its drain timeout even during shutdown. */
        if (session->requests.executing_count > 0 &&
            (is_reusable(session) || pool->policy->defers_cancellation))
                return;
        if (!is_reusable(session)) {
                session_close(session, get_release_reason(session));
        } else if (session_apply_slot_event(session, session->scope ? SLOT_RESERVE : SLOT_MARK_IDLE)) {
                ck_pr_store_64(&session->shared->idle_started_at, session_get_time(session));
                pool_schedule_update(pool);
                named_server_notify_siblings(pool);
                pool_notify_global_capacity(pool->worker->group);
        }
}

static bool has_active_requests(struct session *session) {
        return session->requests.count > session->requests.listen_count ||
               session_get_handler(session)->has_running_task(session);
}

static bool is_idle(struct session *session) {
        struct binding *binding;

        if (session->requests.listen_count > 0 || session->state == PROTOCOL_INITIALIZING ||
            has_active_requests(session))
                return false;
        TAILQ_FOREACH(binding, &session->attached.bindings, link)
                if (binding->requests.queued_count > 0 || binding_get_status(binding).has_subscriptions)
                        return false;
        return true;
}

/* The requests of a busy shared session may always overlap. So it periodically pauses new ones, and closes if
 * the others end during the pause. Returns the next deadline. */
static uint64_t update_pending_close(struct session *session) {
        struct session_deadlines *deadlines = &session->deadlines;
        uint64_t now = session_get_time(session);

        if (!has_active_requests(session)) {
                session_close(session, session->disposition.reason);
        } else if (session->pool->policy->is_exclusive) {
                return TIMEOUT_INFINITE;
        } else if (now >= deadlines->admission_toggle_at) {
                deadlines->is_admission_paused = !deadlines->is_admission_paused;
                deadlines->admission_toggle_at =
                        now + (deadlines->is_admission_paused ? ADMISSION_PAUSE : ADMISSION_PAUSE_INTERVAL);
                session_notify_waiters(session);
        }
        return deadlines->admission_toggle_at;
}

/* Applies the maximum lifetime and the idle timeout. Returns the next deadline. */
static uint64_t check_timeouts(struct session *session) {
        const struct pool_limits *limits = &session->limits;
        uint64_t now = session_get_time(session);
        uint64_t idle_deadline = time_add_saturating(session->shared->idle_started_at, limits->idle_timeout);
        uint64_t lifetime_deadline =
                time_add_saturating(session->shared->created_at,
                                    session->scope ? limits->max_scope_lifetime : limits->max_lifetime);

        if (lifetime_deadline <= now) {
                session_close_when_idle(session, CLOSE_LIFETIME);
                lifetime_deadline = TIMEOUT_INFINITE;
        }
        if (session->state == PROTOCOL_SPARE)
                return lifetime_deadline;
        if (idle_deadline <= now && is_idle(session))
                session_close(session, CLOSE_IDLE_TIMEOUT);
        if (idle_deadline <= now)
                idle_deadline = time_add_saturating(now, MAX(limits->idle_timeout, MIN_CHECK_INTERVAL));
        return MIN(idle_deadline, lifetime_deadline);
}

/* Each step may close the session. */
static void update_deadlines(struct session *session) {
        uint64_t drain_deadline = dispatch_expire_draining(session);
        uint64_t close_deadline = TIMEOUT_INFINITE, timeout_deadline = TIMEOUT_INFINITE;

        if (session->state != PROTOCOL_CLOSED && session->disposition.is_close_pending)
                close_deadline = update_pending_close(session);
        if (session->state != PROTOCOL_CLOSED && session->state != PROTOCOL_SPARE &&
            session->attached.count == 0)
                update_released(session);
        if (session->state != PROTOCOL_CLOSED && !session_get_holder(session) &&
            session_get_slot_state(session) != SESSION_DRAINING)
                timeout_deadline = check_timeouts(session);
        if (session->state != PROTOCOL_CLOSED)
                timer_arm_at(&session->deadlines.timer,
                             MIN(drain_deadline, MIN(close_deadline, timeout_deadline)));
}

static void on_update(struct deferred *update) {
        struct session *session = CONTAINER_OF(update, struct session, update);

        if (session->disposition.is_out_of_memory && session->state != PROTOCOL_CLOSED)
                session_handle_failure(session->upstream, UPSTREAM_CONNECTION_FAILED, NO_MEMORY_TEXT);
        if (session->state == PROTOCOL_CLOSED)
                return;

        if (is_unused_first_start(session)) {
                if (session_get_time(session) < session->deadlines.first_start_check_at)
                        timer_arm_at(&session->deadlines.timer, session->deadlines.first_start_check_at);
                else if (!session->sampler.task)
                        sampler_start(session, on_first_start_sample);
        } else if (session != session->pool->probe.session) {
                update_deadlines(session);
        } else if (!has_clients(session)) {
                session_close(session, CLOSE_PROBED);
        }
}

static void on_state_changed(struct session *session) {
        const struct pool_policy *policy = session->pool->policy;

        if (session->state == PROTOCOL_READY) {
                bool has_ambiguous_requests = session->profile.accepts_server_requests &&
                                              !session->upstream->has_request_correlation;

                ck_pr_store_64(&session->shared->idle_started_at, session_get_time(session));
                if (policy->concurrency == CONCURRENCY_ONE_REQUEST ||
                    (policy->concurrency == CONCURRENCY_ONE_CLIENT && has_ambiguous_requests))
                        execution_lock_enable(session);
                parking_start(session);
        }
        if (session->state == PROTOCOL_READY || session->state == PROTOCOL_AWAITING_ROOTS)
                session_notify_waiters(session);
        session_get_handler(session)->on_state_changed(session);
}

static void on_closing(struct session *session, enum close_reason reason, const char *error_message) {
        if (session == session->pool->probe.session)
                probe_on_closing(session->pool, reason, error_message);
        if (session->scope)
                scope_on_session_closed(session->scope, reason);
        parking_disable(session);
        for (struct binding *binding; (binding = TAILQ_FIRST(&session->attached.bindings));)
                binding->config.ops->on_session_closed(binding, reason, error_message);
        for (struct request *request; (request = TAILQ_FIRST(&session->requests.all));)
                dispatch_complete_internal(request, nullptr);
        timer_disarm(&session->deadlines.timer);
        sampler_reset(&session->sampler);
}

static void on_upstream_started(struct upstream *upstream, pid_t pid, pid_t keeper_pid) {
        struct session *session = upstream->owner;

        ck_pr_store_32(&session->shared->keeper_pid, (uint32_t)keeper_pid);
        ck_pr_store_32(&session->shared->pid, (uint32_t)pid);
        if (pid)
                log_info(session->pool->key->name, "session %u started, pid %d", session->record_ref.index,
                         pid);
}

static void on_upstream_ready(struct upstream *upstream) {
        session_schedule_update(upstream->owner);
}

void session_handle_message(struct upstream *upstream, const struct message *message, uint64_t request_id) {
        struct session *session = upstream->owner;
        bool is_response = message->kind == MESSAGE_RESULT || message->kind == MESSAGE_ERROR;

        if (session->state == PROTOCOL_CLOSED)
                return;
        session_record_output(session);
        if (!is_response && !method_table[message->method].is_client_independent &&
            message->method != METHOD_ACKNOWLEDGED)
                parking_on_unsolicited_message(session);
        session_get_handler(session)->on_message(
                session, message, is_response ? nullptr : request_table_find(&session->requests, request_id));
}

static void on_request_failed(struct upstream *upstream, uint64_t request_id, const char *error_message) {
        struct session *session = upstream->owner;
        struct request *request = request_table_find(&session->requests, request_id);

        /* The end of its HTTP exchange does not show that a draining request has stopped. */
        if (!request || request->state == REQUEST_DRAINING)
                return;
        if (request->binding)
                request->binding->config.ops->on_request_failed(request, ERROR_UPSTREAM, error_message);
        else if (request->method == METHOD_INITIALIZE || request->method == METHOD_DISCOVER)
                session_fail(session, CLOSE_START_FAILED, error_message);
        else
                dispatch_complete_internal(request, nullptr);
}

static void on_request_unprocessed(struct upstream *upstream, uint64_t request_id, struct span text) {
        struct session *session = upstream->owner;
        struct request *request = request_table_find(&session->requests, request_id);

        if (!request)
                return;
        if (session->state != PROTOCOL_EXPIRING)
                session_set_state(session, PROTOCOL_EXPIRING);
        if (request->binding)
                dispatch_requeue(request, text);
        else
                dispatch_complete_internal(request, nullptr);
}

static void on_stderr(struct upstream *upstream, struct span text) {
        struct binding *holder = session_get_holder(upstream->owner);

        if (holder && holder->policy->is_private)
                holder->config.ops->on_stderr(holder, text);
}

static void on_upstream_drained(struct upstream *upstream) {
        const struct session *session = upstream->owner;
        struct binding *binding;

        TAILQ_FOREACH(binding, &session->attached.bindings, link)
                binding->config.ops->on_writable(binding);
}

void session_handle_failure(struct upstream *upstream, enum upstream_failure failure,
                            const char *error_message) {
        static const enum close_reason reasons[] = {
                [UPSTREAM_NEVER_STARTED] = CLOSE_START_FAILED,
                [UPSTREAM_CONNECTION_FAILED] = CLOSE_SERVER_LOST,
                [UPSTREAM_EXPIRED] = CLOSE_EXPIRED,
        };
        struct session *session = upstream->owner;
        struct pool *pool = session->pool;
        enum close_reason reason =
                session->state == PROTOCOL_INITIALIZING ? CLOSE_START_FAILED : reasons[failure];
        bool is_probe = session == pool->probe.session, is_relayed = session->requests.preserves_ids;

        /* Without a handshake, a server that has sent nothing may still have executed a request. */
        if (reason == CLOSE_START_FAILED && session->requests.executing_count > 0 && session->shared->pid)
                reason = CLOSE_SERVER_LOST;

        /* A relayed session's binding has a backoff of its own. */
        if (reason != CLOSE_EXPIRED && !is_probe && !is_relayed)
                crash_backoff_record(&pool->backoff, session_get_time(session) - session->shared->created_at,
                                     pool_get_fingerprint(pool));
        if (reason == CLOSE_START_FAILED && !is_probe)
                discover_cache_clear(&pool->discover_cache);
        session_fail(session, reason, error_message);
}

static void on_upstream_closed(struct upstream *upstream) {
        struct session *session = upstream->owner;
        struct pool *pool = session->pool;

        if (session == pool->probe.session)
                probe_on_exited(pool);
        pool_count_sessions(pool, -1, -1);
        pool_schedule_update(pool);
        named_server_notify_siblings(pool);
        session_get_handler(session)->on_free(session);
        session_free(session);
}

int open_session(struct session **out, struct pool *pool, struct binding *binding,
                 enum upstream_purpose purpose) {
        static const struct session_ops ops = { on_update, on_state_changed, on_closing };
        static const struct upstream_events events = {
                .on_started = on_upstream_started,
                .on_ready = on_upstream_ready,
                .on_message = session_handle_message,
                .on_request_failed = on_request_failed,
                .on_request_unprocessed = on_request_unprocessed,
                .on_stderr = on_stderr,
                .on_drained = on_upstream_drained,
                .on_failed = session_handle_failure,
                .on_closed = on_upstream_closed,
        };
        const struct spec *spec = binding && binding->private_spec ? binding->private_spec : pool->key->spec;
        struct session *session;

        int r = session_new(&session, pool, binding, &ops);
        if (r != 0)
                return r;
        timer_init(&session->deadlines.timer, pool->worker->loop, on_deadline);
        parking_init(session);

        struct upstream_request request = {
                .loop = pool->worker->loop,
                .key = pool->key,
                .spec = spec,
                .settings = binding && binding->settings.is_present ? &binding->settings : &spec->settings,
                .purpose = purpose,
                .events = &events,
                .owner = session,
                .keeps_detached = session->limits.keeps_detached,
        };
        r = session_get_handler(session)->open_upstream(&session->upstream, &request, binding);
        if (r < 0) {
                session_apply_slot_event(session, SLOT_CLOSE);
                session_free(session);
                return r;
        }

        pool_count_sessions(pool, 1, 0);
        counter_add(&pool->shared->start_count, 1);
        counter_add(&pool->worker->counters->start_count, 1);
        *out = session;
        return 0;
}

int grant_session(struct session *session, struct binding *binding) {
        struct worker *worker = session->pool->worker;
        int r = 0;

        if (binding->policy->is_exclusive)
                r = slot_grant(worker->store_context, session->record_ref.index, binding->config.client);
        else if (!session_apply_slot_event(session, SLOT_SHARE))
                r = SLOT_E_CONFLICT;
        if (r == SLOT_E_CLIENT_DEAD)
                binding->config.ops->on_fatal_error(binding, ERROR_NONE, "");
        if (r != 0)
                return r;

        session_on_granted(session, binding);
        if (binding->scope)
                scope_set_session(binding->scope, session);
        if (session->state != PROTOCOL_NEW)
                binding_count_start(binding, true);
        if (binding->state == BINDING_UNPARKING)
                counter_add(&worker->counters->unpark_count, 1);
        if (binding->is_congested)
                session_pause(session, true);

        /* As on a direct connection, the wait timeout does not apply to a client's own handshake. */
        if (session->state == PROTOCOL_NEW && binding_is_initializing(binding))
                timer_disarm(&binding->wait_timer);
        binding_set_state(binding, BINDING_RESTORING, session);
        binding->config.ops->on_granted(binding);
        return 0;
}

void release_session(struct binding *binding, enum release_reason reason) {
        struct session *session = binding->session;

        binding->config.ops->on_releasing(binding);
        execution_lock_remove_binding(binding);
        binding_set_state(binding, reason == RELEASE_PARKED ? BINDING_PARKED : BINDING_UNBOUND, nullptr);
        if (session->attached.count > 0 || session->state == PROTOCOL_CLOSED)
                return;

        session_on_released(session, reason == RELEASE_CLIENT_DIED);
        if (binding->is_congested)
                session_pause(session, false);
        session->deadlines.first_start_check_at = 0;
        parking_disable(session);
}

bool mark_session_stateful(struct binding *binding) {
        struct session *session = binding->session;

        if (!session->shared->is_stateful) {
                ck_pr_store_8(&session->shared->is_stateful, true);
                parking_disable(session);
        }
        if (binding->scope)
                scope_mark_stateful(binding->scope);

        /* The user of a shared or serial pool has declared that its server keeps nothing for one client. */
        if (binding->is_stateful || !binding->policy->is_exclusive)
                return false;
        binding_set_stateful(binding, true);
        return true;
}
