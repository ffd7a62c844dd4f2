#include "broker/pool/pool_manager.h"

#include "broker/pool/scope.h"
#include "broker/pool/session_lifecycle.h"

/* A starting spare would slow the first request of the client that has just taken one. */
constexpr uint64_t SPARE_START_DELAY = 25 * MILLISECOND;

enum select_result : uint8_t {
        SELECT_DONE,         /* the binding need not wait any more */
        SELECT_BLOCKED,      /* for a reason that is specific to it */
        SELECT_POOL_LIMIT,   /* the pool is at its --max, and has nothing to evict */
        SELECT_GLOBAL_LIMIT, /* the broker is at its --max-sessions */
};

static bool has_compatible_capabilities(const struct session *session, const struct binding *binding) {
        if (session->profile.era != binding->profile.era)
                return false;
        if (binding->profile.era != ERA_LEGACY)
                return true;
        if (binding->policy->is_singleton)
                return session->profile.has_roots == binding->profile.has_roots;
        return digest_equal(&session->profile.capabilities_digest, &binding->profile.capabilities_digest);
}

/* A session whose first client is slow to send its roots gets those of the next; the first then leaves it. */
static bool is_compatible(const struct session *session, const struct binding *binding) {
        const struct roots *roots = &session->profile.roots;

        return has_compatible_capabilities(session, binding) &&
               (roots->state != ROOTS_KNOWN || roots_equal(roots, &binding->profile.roots));
}

static bool is_unused(const struct session *session) {
        return session_get_slot_state(session) == SESSION_IDLE ||
               session_get_slot_state(session) == SESSION_SPARE;
}

/* Closes a session whose server is dead, or unused with an outdated executable. True if it is closed. */
static bool close_if_unhealthy(struct session *session) {
        struct upstream *upstream = session->upstream;

        if (session->file_fingerprint != pool_get_fingerprint(session->pool) && is_unused(session))
                session_close(session, CLOSE_STALE);
        else if (upstream->ops->is_alive && !upstream->ops->is_alive(upstream))
                session_close(session, CLOSE_SERVER_LOST);
        return session->state == PROTOCOL_CLOSED;
}

/* A grant to a dead client also ends its wait. */
static bool try_grant(struct session *session, struct binding *binding) {
        return grant_session(session, binding) != SLOT_E_CONFLICT;
}

static bool grant_spare(struct binding *binding) {
        if (binding->pool->spares.count == 0 || binding->policy->is_single_use)
                return false;

        /* The oldest spare is the furthest through its start. */
        for (;;) {
                struct session *oldest = nullptr;

                FOREACH_SESSION(session, binding->pool)
                        if (session_get_slot_state(session) == SESSION_SPARE)
                                oldest = session;
                if (!oldest || (!close_if_unhealthy(oldest) && try_grant(oldest, binding)))
                        return oldest;
        }
}

/* Reserves the capacity of a closing session, and evicts the least recently used one if there is none. */
static enum select_result reserve_capacity(struct pool *pool, unsigned *reserved_count) {
        struct session *victim = nullptr;

        if (*reserved_count == pool->closing_count) {
                FOREACH_SESSION(session, pool)
                        if (is_unused(session) &&
                            (!victim || session->shared->idle_started_at <= victim->shared->idle_started_at))
                                victim = session;
                if (!victim)
                        return SELECT_POOL_LIMIT;
                session_close(victim, CLOSE_EVICTED);
        }
        *reserved_count = MIN(*reserved_count + 1, pool->closing_count);
        return SELECT_BLOCKED;
}

static enum select_result select_new(struct binding *binding, unsigned *reserved_count) {
        struct pool *pool = binding->pool;
        bool is_probe = binding_needs_probe(binding);
        bool is_backing_off =
                pool->backoff.timer.armed && pool->backoff.file_fingerprint == pool_get_fingerprint(pool);
        struct session *session;

        if (!is_probe && grant_spare(binding))
                return SELECT_DONE;
        if (!binding->policy->limits_each_profile && pool->session_count >= binding->limits.max_sessions)
                return reserve_capacity(pool, reserved_count);
        if (named_server_must_wait_for_sibling(binding)) {
                named_server_close_sibling_sessions(pool);
                return SELECT_BLOCKED;
        }
        if (binding->policy->is_relayed ? binding_get_status(binding).is_backing_off : is_backing_off)
                return SELECT_BLOCKED;

        bool has_handshake = is_probe || binding->profile.era == ERA_LEGACY;
        int r = open_session(&session, pool, binding,
                             has_handshake ? UPSTREAM_FOR_HANDSHAKE : UPSTREAM_FOR_CALL);
        if (r == SLOT_E_FULL)
                return SELECT_GLOBAL_LIMIT;
        if (r < 0) {
                char error_message[128];

                snprintf(error_message, sizeof(error_message), "the server could not be started: %s",
                         strerror(-r));
                binding->config.ops->on_acquire_failed(binding, ERROR_START_FAILED, error_message);
        } else if (is_probe) {
                probe_start(session, binding);
                return SELECT_BLOCKED;
        } else {
                binding_count_start(binding, false);
                if (grant_session(session, binding) != 0)
                        session_close(session, CLOSE_CLIENT_DIED);
        }
        return SELECT_DONE;
}

static enum select_result select_probe(struct binding *binding, unsigned *reserved_count) {
        struct pool *pool = binding->pool;
        struct span request = buffer_to_span(&binding_get_first_queued(binding)->text);

        if (discover_cache_find(&pool->discover_cache, request, pool_get_fingerprint(pool)).size ||
            probe_get_required_era(binding) != ERA_UNKNOWN)
                return SELECT_DONE;
        return pool->probe.session ? SELECT_BLOCKED : select_new(binding, reserved_count);
}

static enum select_result select_in_scope(struct binding *binding, unsigned *reserved_count) {
        struct scope *scope = binding->scope;
        struct session *session = scope->session;

        if ((scope->holder && scope->holder != binding) ||
            (session && session_get_slot_state(session) != SESSION_HELD))
                return SELECT_BLOCKED;
        if (session && !close_if_unhealthy(session) && session->profile.era != binding->profile.era) {
                if (session->state != PROTOCOL_NEW && session->shared->is_stateful) {
                        binding->config.ops->on_acquire_failed(
                                binding, ERROR_REFUSED, "the scope's session uses another protocol era");
                        return SELECT_DONE;
                }
                session_close(session, CLOSE_RELEASED);
        }

        scope_acquire(binding);
        if (scope->session)
                return try_grant(scope->session, binding) ? SELECT_DONE : SELECT_BLOCKED;
        return select_new(binding, reserved_count);
}

/* The roots select the session, but a client can be asked for them only after its initialize response. */
static enum select_result select_initialize_response(struct binding *binding, unsigned *reserved_count) {
        bool is_starting = false;

        FOREACH_SESSION(session, binding->pool) {
                if (session->state == PROTOCOL_CLOSED || !has_compatible_capabilities(session, binding) ||
                    (is_unused(session) && close_if_unhealthy(session)))
                        continue;
                if (session->handshake.response.size) {
                        binding->config.ops->on_initialize_response(binding, session);
                        return SELECT_DONE;
                }
                is_starting = true;
        }
        return is_starting && !binding->policy->is_exclusive ? SELECT_BLOCKED
                                                             : select_new(binding, reserved_count);
}

static enum select_result select_idle(struct binding *binding, unsigned *reserved_count) {
        FOREACH_SESSION(session, binding->pool)
                if (session_get_slot_state(session) == SESSION_IDLE &&
                    !session->disposition.is_close_pending && is_compatible(session, binding) &&
                    !close_if_unhealthy(session) && try_grant(session, binding))
                        return SELECT_DONE;
        return select_new(binding, reserved_count);
}

static enum select_result select_least_loaded(struct binding *binding, unsigned *reserved_count) {
        struct session *least_loaded = nullptr;
        unsigned compatible_count = 0;

        FOREACH_SESSION(session, binding->pool) {
                if (is_unused(session))
                        close_if_unhealthy(session);
                if (!is_compatible(session, binding))
                        continue;
                compatible_count++;
                if (session_get_slot_state(session) != SESSION_CLOSING &&
                    (!least_loaded || session->attached.count < least_loaded->attached.count))
                        least_loaded = session;
        }

        if (compatible_count < binding->limits.max_sessions &&
            (!least_loaded || least_loaded->attached.count > 0)) {
                enum select_result result = select_new(binding, reserved_count);

                if (result == SELECT_DONE || !least_loaded)
                        return result == SELECT_POOL_LIMIT ? SELECT_BLOCKED : result;
        }
        return least_loaded && try_grant(least_loaded, binding) ? SELECT_DONE : SELECT_BLOCKED;
}

/* Finds or starts the session for a waiter. `reserved_count` counts the closing sessions whose capacity will
 * go to earlier waiters. */
static enum select_result select_session(struct binding *binding, unsigned *reserved_count) {
        if (!binding_has_client(binding))
                return SELECT_BLOCKED; /* until it is reclaimed */
        if (named_server_migrate(binding))
                return SELECT_DONE;
        if (binding_needs_probe(binding))
                return select_probe(binding, reserved_count);

        /* The request that it waited for may have been cancelled in this loop iteration. */
        if ((binding->profile.era == ERA_UNKNOWN && !binding->policy->is_relayed) ||
            (binding->requests.queued_count == 0 && !binding->needs_session))
                return SELECT_DONE;

        if (binding->scope)
                return select_in_scope(binding, reserved_count);
        if (binding->policy->selection == SELECTION_NEW)
                return parking_try_coalesce(binding) ? SELECT_DONE : select_new(binding, reserved_count);
        if (!roots_are_resolved(&binding->profile.roots))
                return binding_is_initializing(binding) ? select_initialize_response(binding, reserved_count)
                                                        : SELECT_DONE;
        return binding->policy->selection == SELECTION_IDLE ? select_idle(binding, reserved_count)
                                                            : select_least_loaded(binding, reserved_count);
}

static void serve_waiters(struct pool *pool) {
        bool is_at_pool_limit = false, is_at_global_limit = false;
        unsigned reserved_count = 0;

        for (struct binding *waiter = wait_queue_advance(&pool->waiters, true); waiter;
             waiter = wait_queue_advance(&pool->waiters, false)) {
                /* Behind a waiter that found no capacity, only one that needs none can be served. */
                if (is_at_pool_limit && !pool->generation.is_superseded && pool->policy->is_exclusive &&
                    !waiter->scope && !binding_needs_probe(waiter))
                        continue;

                enum select_result result = select_session(waiter, &reserved_count);
                is_at_pool_limit |= result == SELECT_POOL_LIMIT;
                is_at_global_limit |= result == SELECT_GLOBAL_LIMIT;
                if (result == SELECT_DONE) {
                        binding_cancel_wait(waiter);
                        binding_schedule_update(waiter);
                }
        }

        pool_set_at_global_limit(pool, is_at_global_limit);
        if (is_at_global_limit)
                slot_evict_lru(pool->worker->store_context,
                               ck_pr_load_uint(&pool->worker->group->blocked_pool_count));
}

static void on_update(struct deferred *update) {
        struct pool *pool = CONTAINER_OF(update, struct pool, update);
        bool has_cached_state = !discover_cache_is_empty(&pool->discover_cache) ||
                                pool->backoff.crash_count > 0 || pool->spares.target > 0;

        serve_waiters(pool);
        if (pool_needs_spare(pool) && !pool->spares.timer.armed)
                timer_arm(&pool->spares.timer, SPARE_START_DELAY);
        if (!TAILQ_EMPTY(&pool->bindings))
                return;

        if (has_cached_state && !pool->cache_timer.armed)
                timer_arm(&pool->cache_timer, pool->limits.idle_timeout);
        if (pool->session_count == 0 && (!has_cached_state || pool->worker->is_stopping)) {
                named_server_remove_pool(pool);
                pool_free(pool);
        }
}

static void on_spare_timer(struct timer *timer) {
        struct pool *pool = CONTAINER_OF(timer, struct pool, spares.timer);
        struct session *spare;

        while (pool_needs_spare(pool) && open_session(&spare, pool, nullptr, UPSTREAM_FOR_SPARE) == 0) {
                session_apply_slot_event(spare, SLOT_MARK_SPARE);
                session_set_state(spare, PROTOCOL_SPARE);
                session_schedule_update(spare);
        }
}

static void clear_cached_state(struct pool *pool, unsigned spare_target, enum close_reason reason) {
        pool_reset(pool, spare_target);
        FOREACH_SESSION(session, pool)
                if (session->state == PROTOCOL_SPARE)
                        session_close(session, reason);
        pool_schedule_update(pool);
}

static void on_cache_timeout(struct timer *timer) {
        clear_cached_state(CONTAINER_OF(timer, struct pool, cache_timer), 0, CLOSE_IDLE_TIMEOUT);
}

static const char *describe_wait_reason(const struct binding *binding) {
        const struct pool *pool = binding->pool;

        if (binding->lock_waiter.is_waiting)
                return "an earlier call is still running";
        if (binding->session || pool->probe.session)
                return "the server is still starting";
        if (binding->scope && binding->scope->session)
                return "another connection holds this scope";
        if (named_server_must_wait_for_sibling(binding))
                return "the serial server is in use with other settings (see `mcpool status`)";
        if (pool->is_at_global_limit)
                return "the broker is at its limit of sessions (mcpoold --max-sessions)";
        return pool->backoff.timer.armed ? "restarts are delayed after repeated crashes"
                                         : "the pool is full (--max)";
}

static void on_wait_timeout(struct timer *timer) {
        struct binding *binding = CONTAINER_OF(timer, struct binding, wait_timer);
        char error_message[200];

        /* A client that has coalesced with a slow session starts its own instead. */
        if (binding->coalesced_session) {
                binding_stop_coalescing(binding);
                return;
        }
        snprintf(error_message, sizeof(error_message),
                 "timed out after %g s waiting for a session: %s; the request was not sent",
                 (double)binding->wait_timeout / SECOND, describe_wait_reason(binding));
        binding->config.ops->on_acquire_failed(binding, ERROR_WAIT_TIMEOUT, error_message);
}

static void on_waiter_removed(struct pool *pool) {
        if (pool->is_at_global_limit)
                pool_schedule_update(pool);
        named_server_notify_siblings(pool);
        if (pool->probe.session)
                session_schedule_update(pool->probe.session);
}

int pool_get(struct pool **out, struct worker *worker, struct key *key, const char *scope_name,
             const struct spec *client_spec) {
        static const struct pool_ops ops = { on_update, on_cache_timeout, on_spare_timer, on_wait_timeout,
                                             on_waiter_removed };

        *out = named_server_find_scope(worker, key, scope_name, client_spec);
        return *out ? 0 : named_server_get_pool(out, worker, key, &ops);
}

void pool_restart(struct pool *pool) {
        clear_cached_state(pool, pool->spares.target, CLOSE_RESTARTED);
        FOREACH_SESSION(session, pool) {
                struct binding *holder = session_get_holder(session);

                if (!holder || !binding_get_status(holder).has_sent_eof)
                        session_close_when_idle(session, CLOSE_RESTARTED);
        }
}

void pool_on_superseded(struct pool *pool) {
        clear_cached_state(pool, 0, CLOSE_RESTARTED);
        FOREACH_SESSION(session, pool)
                session_schedule_update(session);
}

void pool_stop(struct pool *pool, bool is_handover) {
        struct binding *binding;

        clear_cached_state(pool, 0, CLOSE_SHUTDOWN);
        TAILQ_FOREACH(binding, &pool->bindings, pool_link)
                binding->config.ops->on_stop(binding, is_handover);
        FOREACH_SESSION(session, pool)
                session_schedule_update(session);
}
