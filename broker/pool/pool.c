#include "broker/pool/pool.h"

#include "broker/base/log.h"
#include "broker/teardown/teardown.h"

constexpr uint64_t MIN_BACKOFF = 200 * MILLISECOND;
constexpr uint64_t MAX_BACKOFF = 5 * SECOND;
constexpr uint64_t HEALTHY_UPTIME = 10 * SECOND; /* a crash after this uptime counts as the first */

void crash_backoff_record(struct crash_backoff *backoff, uint64_t uptime, uint64_t file_fingerprint) {
        if (uptime >= HEALTHY_UPTIME || backoff->file_fingerprint != file_fingerprint)
                backoff->crash_count = 0;
        backoff->file_fingerprint = file_fingerprint;
        if (backoff->timer.armed)
                return;
        if (backoff->crash_count > 0)
                timer_arm(&backoff->timer,
                          MIN(MIN_BACKOFF << MIN(backoff->crash_count - 1, 16), MAX_BACKOFF));
        backoff->crash_count++;
}

static void on_backoff_timer(struct timer *timer) {
        pool_schedule_update(CONTAINER_OF(timer, struct pool, backoff.timer));
}

int pool_new(struct pool **out, struct worker *worker, struct key *key, const struct pool_ops *ops) {
        struct store *store = worker->group->store;
        CLEANUP(freep) struct pool *pool = calloc(1, sizeof(*pool));

        if (!pool)
                return -ENOMEM;
        pool->key = key;
        HASH_ADD_PTR(worker->pools, key, pool);
        if (!pool->hh.tbl)
                return -ENOMEM;
        pool->index = store_allocate(store, &store->pools, worker->store_context->index);
        if (pool->index == 0) {
                HASH_DEL(worker->pools, pool);
                return -ENOSPC;
        }

        pool->ops = ops;
        pool->worker = worker;
        key_ref(key);
        pool->policy = get_pool_policy(&key->spec->options, false);
        TAILQ_INIT(&pool->bindings);
        TAILQ_INIT(&pool->waiters.bindings);
        timer_init(&pool->cache_timer, worker->loop, ops->on_cache_timeout);
        timer_init(&pool->spares.timer, worker->loop, ops->on_spare_timer);
        timer_init(&pool->backoff.timer, worker->loop, on_backoff_timer);

        pool->shared = &store->segment->pools[pool->index];
        pool->shared->mode = (uint16_t)key->spec->options.mode;
        pool->shared->is_remote = key->spec->url != nullptr;
        memcpy(pool->shared->name, key->name, sizeof(pool->shared->name));
        memcpy(pool->shared->key_difference, key->difference_summary, sizeof(pool->shared->key_difference));
        table_publish(&store->pools, pool->index, 0, RECORD_LIVE);
        teardown_on_key_available(key);

        if (pool->policy->is_singleton && !key->is_named && key->difference_summary[0])
                log_warning(key->name, "not serialized with an earlier serial pool, whose key differs in: %s",
                            key->difference_summary);
        pool_schedule_update(pool);
        *out = pool;
        pool = nullptr;
        return 0;
}

void pool_free(struct pool *pool) {
        struct worker *worker = pool->worker;

        pool_set_at_global_limit(pool, false);
        loop_cancel_deferred(worker->loop, &pool->update);
        timer_disarm(&pool->cache_timer);
        timer_disarm(&pool->spares.timer);
        pool_reset(pool, 0);
        HASH_DEL(worker->pools, pool);
        store_retire(worker->group->store, &worker->group->store->pools, pool->index);
        key_unref(pool->key);
        free(pool);
        worker_check_stopped(worker);
}

void pool_add_binding(struct pool *pool, struct binding *binding) {
        TAILQ_INSERT_TAIL(&pool->bindings, binding, pool_link);
        timer_disarm(&pool->cache_timer);
        pool->limits = binding->limits;
        if (binding->limits.spare_count > 0 && !pool->key->spec->url && !pool->generation.is_superseded)
                pool->spares.target = binding->limits.spare_count;
}

void pool_count_sessions(struct pool *pool, int total_change, int closing_change) {
        pool->session_count += total_change;
        pool->closing_count += closing_change;
}

void pool_count_spares(struct pool *pool, int change) {
        pool->spares.count += change;
}

void pool_reset(struct pool *pool, unsigned spare_target) {
        pool->spares.target = spare_target;
        pool->backoff.crash_count = 0;
        timer_disarm(&pool->backoff.timer);
        discover_cache_clear(&pool->discover_cache);
}

void pool_allow_spares(struct pool *pool, bool can_start) {
        pool->spares.can_start = can_start;
        if (pool_needs_spare(pool))
                pool_schedule_update(pool);
}

bool pool_needs_spare(const struct pool *pool) {
        return pool->spares.count < pool->spares.target && pool->spares.can_start &&
               pool->session_count < pool->limits.max_sessions && TAILQ_EMPTY(&pool->waiters.bindings);
}

void pool_set_at_global_limit(struct pool *pool, bool is_at_limit) {
        struct worker *worker = pool->worker;

        if (is_at_limit == pool->is_at_global_limit)
                return;
        pool->is_at_global_limit = is_at_limit;
        if (is_at_limit)
                TAILQ_INSERT_TAIL(&worker->blocked_pools, pool, blocked_link);
        else
                TAILQ_REMOVE(&worker->blocked_pools, pool, blocked_link);
        ck_pr_add_uint(&worker->group->blocked_pool_count, is_at_limit ? 1 : -1U);
        ck_pr_fence_memory();

        /* A session freed between the failed start and the increment has caused no notification. */
        if (is_at_limit)
                pool_schedule_update(pool);
}

static void on_capacity_task(struct task *task) {
        struct worker *worker = CONTAINER_OF(task, struct worker, capacity_task);
        struct pool *pool;

        ck_pr_fas_uint(&worker->is_capacity_task_posted, 0);
        TAILQ_FOREACH(pool, &worker->blocked_pools, blocked_link)
                pool_schedule_update(pool);
}

void pool_notify_global_capacity(struct worker_group *group) {
        ck_pr_fence_atomic_load();
        if (ck_pr_load_uint(&group->blocked_pool_count) == 0)
                return;
        for (unsigned i = 0; i < group->worker_count; i++) {
                struct worker *worker = &group->workers[i];

                if (ck_pr_fas_uint(&worker->is_capacity_task_posted, 1) == 0)
                        loop_post(worker->loop, &worker->capacity_task, on_capacity_task);
        }
}
