#include "broker/pool/binding.h"

#include "broker/pool/session.h"
#include "common/environment_filter.h"

const uint8_t binding_transitions[BINDING_STATE_COUNT] = {
        [BINDING_UNBOUND] = BIT(BINDING_WAITING),
        [BINDING_WAITING] = BIT(BINDING_UNBOUND) | BIT(BINDING_RESTORING) | BIT(BINDING_COALESCING),
        [BINDING_RESTORING] = BIT(BINDING_BOUND) | BIT(BINDING_UNBOUND) | BIT(BINDING_PARKED),
        [BINDING_BOUND] = BIT(BINDING_UNBOUND) | BIT(BINDING_PARKED),
        [BINDING_COALESCING] = BIT(BINDING_COALESCED) | BIT(BINDING_UNBOUND),
        [BINDING_COALESCED] = BIT(BINDING_PARKED),
        [BINDING_PARKED] = BIT(BINDING_UNPARKING),
        [BINDING_UNPARKING] = BIT(BINDING_PARKED) | BIT(BINDING_RESTORING) | BIT(BINDING_COALESCING),
};

static const enum lease_status published_statuses[BINDING_STATE_COUNT] = {
        [BINDING_UNBOUND] = LEASE_STATUS_UNBOUND,    [BINDING_WAITING] = LEASE_STATUS_WAITING,
        [BINDING_RESTORING] = LEASE_STATUS_BOUND,    [BINDING_BOUND] = LEASE_STATUS_BOUND,
        [BINDING_COALESCING] = LEASE_STATUS_UNBOUND, [BINDING_COALESCED] = LEASE_STATUS_PARKED,
        [BINDING_PARKED] = LEASE_STATUS_PARKED,      [BINDING_UNPARKING] = LEASE_STATUS_WAITING,
};

int binding_set_spec(struct binding *binding, const struct spec *spec) {
        const struct pool_policy *policy = get_pool_policy(&spec->options, binding->config.has_shim);
        struct spec *private_spec = nullptr;

        if (policy->is_single_use && spec_copy(&private_spec, spec) < 0)
                return -ENOMEM;

        /* Other clients may get a parkable server's responses, so it must not see per-client variables. */
        if (private_spec && options_allow_parking(&spec->options) &&
            filter_volatile_variables(private_spec) < 0) {
                spec_free(private_spec);
                return -ENOMEM;
        }

        /* The shim has the environment, which would be much of the memory of an idle client. */
        if (private_spec && policy->is_relayed)
                string_list_deinit(&private_spec->environment);

        spec_free(binding->private_spec);
        binding->private_spec = private_spec;
        binding->policy = policy;
        binding->limits = get_pool_limits(&spec->options);
        binding->settings = spec->settings;
        return 0;
}

int binding_init(struct binding *binding, struct pool *pool, const struct spec *spec,
                 const struct binding_config *config) {
        *binding = (struct binding){ .config = *config, .pool = pool };
        TAILQ_INIT(&binding->requests.queued);
        TAILQ_INIT(&binding->requests.in_flight);
        TAILQ_INIT(&binding->requests.suspended);
        timer_init(&binding->wait_timer, pool->worker->loop, pool->ops->on_wait_timeout);
        return binding_set_spec(binding, spec);
}

static void leave_pool(struct binding *binding) {
        if (!binding->shared)
                return;
        TAILQ_REMOVE(&binding->pool->bindings, binding, pool_link);
        if (TAILQ_EMPTY(&binding->pool->bindings))
                pool_schedule_update(binding->pool);
}

void binding_deinit(struct binding *binding) {
        loop_cancel_deferred(binding->pool->worker->loop, &binding->update);
        timer_disarm(&binding->wait_timer);
        leave_pool(binding);
        profile_deinit(&binding->profile);
        spec_free(binding->private_spec);
}

void binding_join_pool(struct binding *binding, struct pool *pool, struct shared_lease *shared) {
        leave_pool(binding);
        binding->pool = pool;
        binding->shared = shared;
        binding->is_congested &= binding->policy->is_exclusive;
        ck_pr_store_32(&shared->pool, pool->index);
        pool_add_binding(pool, binding);
}

void binding_schedule_update(struct binding *binding) {
        loop_defer(binding->pool->worker->loop, &binding->update, binding->config.ops->on_update);
}

bool binding_has_client(const struct binding *binding) {
        return store_is_alive(binding->pool->worker->group->store, binding->config.client);
}

static void enqueue_waiter(struct binding *binding) {
        struct pool *pool = binding->pool;

        binding->enqueued_at = loop_get_time(pool->worker->loop);
        TAILQ_INSERT_TAIL(&pool->waiters.bindings, binding, link);
        ck_pr_store_32(&pool->shared->waiting_count, pool->shared->waiting_count + 1);
        binding_start_timeout(binding, binding->limits.wait_timeout);
        pool_schedule_update(pool);
}

static void dequeue_waiter(struct binding *binding) {
        struct pool *pool = binding->pool;

        if (pool->waiters.cursor == binding)
                pool->waiters.cursor = TAILQ_NEXT(binding, link);
        TAILQ_REMOVE(&pool->waiters.bindings, binding, link);
        ck_pr_store_32(&pool->shared->waiting_count, pool->shared->waiting_count - 1);
        pool->ops->on_waiter_removed(pool);
}

struct binding *wait_queue_advance(struct wait_queue *queue, bool is_first) {
        struct binding *binding = is_first ? TAILQ_FIRST(&queue->bindings) : queue->cursor;

        queue->cursor = binding ? TAILQ_NEXT(binding, link) : nullptr;
        return binding;
}

/* Returns the list of a session that holds the binding, or nullptr. */
static struct binding_list *get_session_list(const struct binding *binding) {
        if (binding->session)
                return &binding->session->attached;
        return binding->coalesced_session ? &binding->coalesced_session->parking.coalesced : nullptr;
}

void binding_set_state(struct binding *binding, enum binding_state state, struct session *session) {
        bool keeps_session = state == BINDING_BOUND || state == BINDING_COALESCED;
        struct binding_list *list = get_session_list(binding);

        check_transition(binding_transitions, binding->state, state);
        if (binding_is_waiting(binding))
                dequeue_waiter(binding);
        if (list && !keeps_session) {
                TAILQ_REMOVE(&list->bindings, binding, link);
                list->count--;
                binding->session = binding->coalesced_session = nullptr;
        }

        binding->state = state;
        if (binding_is_waiting(binding))
                enqueue_waiter(binding);
        if (session) {
                *(state == BINDING_RESTORING ? &binding->session : &binding->coalesced_session) = session;
                list = get_session_list(binding);
                TAILQ_INSERT_TAIL(&list->bindings, binding, link);
                list->count++;
        }
        ck_pr_store_32(&binding->shared->session, binding->session ? binding->session->record_ref.index : 0);
        ck_pr_store_32(&binding->shared->status, published_statuses[state]);
}

/* Leaves the wait queue or the coalesced session. A binding that was parked stays parked. */
static void end_wait(struct binding *binding) {
        bool is_parked = binding->state == BINDING_COALESCED || binding->state == BINDING_UNPARKING;

        binding_set_state(binding, is_parked ? BINDING_PARKED : BINDING_UNBOUND, nullptr);
}

void binding_stop_coalescing(struct binding *binding) {
        if (!binding->coalesced_session)
                return;
        end_wait(binding);
        timer_disarm(&binding->wait_timer); /* the wait for its own session gets the full timeout */
        binding_schedule_update(binding);
}

void binding_wait_for_session(struct binding *binding) {
        binding_stop_coalescing(binding);
        if (binding->state == BINDING_PARKED)
                binding_set_state(binding, BINDING_UNPARKING, nullptr);
        else if (!binding_is_waiting(binding))
                binding_set_state(binding, BINDING_WAITING, nullptr);
}

void binding_cancel_wait(struct binding *binding) {
        if (binding_is_waiting(binding))
                end_wait(binding);
}

void binding_start_timeout(struct binding *binding, uint64_t timeout) {
        if (binding->wait_timer.armed)
                return;
        binding->wait_timeout = timeout;
        timer_arm(&binding->wait_timer, timeout);
}

void binding_count_start(struct binding *binding, bool is_avoided) {
        if (is_avoided && !binding->is_start_counted) {
                counter_add(&binding->pool->shared->avoided_start_count, 1);
                counter_add(&binding->pool->worker->counters->avoided_start_count, 1);
        }
        binding->is_start_counted = true;
}

/* Only a server that has no other client may be paused for this one. */
void binding_set_congested(struct binding *binding, bool is_congested) {
        if (is_congested == binding->is_congested || !binding->policy->is_exclusive)
                return;
        binding->is_congested = is_congested;
        if (binding->session)
                session_pause(binding->session, is_congested);
}

void binding_list_schedule_updates(const struct binding_list *list) {
        struct binding *binding;

        TAILQ_FOREACH(binding, &list->bindings, link)
                binding_schedule_update(binding);
}
