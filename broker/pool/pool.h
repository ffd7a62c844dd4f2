#pragma once

#include "broker/pool/binding.h"
#include "broker/pool/discover_cache.h"
#include "broker/pool/named_server.h"
#include "broker/pool/probe.h"
#include "broker/pool/worker.h"

/* Delays starts after repeated crashes. The first crash causes no delay; each further one doubles it. */
struct crash_backoff {
        struct timer timer; /* armed during the delay; its owner initializes it */
        unsigned crash_count;
        uint64_t file_fingerprint; /* of the executable that crashed: another one starts at once */
};

void crash_backoff_record(struct crash_backoff *backoff, uint64_t uptime, uint64_t file_fingerprint);

/* Implemented by pool_manager.c. */
struct pool_ops {
        void (*on_update)(struct deferred *update);
        void (*on_cache_timeout)(struct timer *cache_timer);
        void (*on_spare_timer)(struct timer *spare_timer);
        void (*on_wait_timeout)(struct timer *binding_wait_timer);
        void (*on_waiter_removed)(struct pool *pool);
};

/* The sessions and bindings of one key. Its sessions are listed in the shared segment, and nowhere else. */
struct pool {
        const struct pool_ops *ops;
        struct worker *worker;
        struct key *key;
        uint32_t index;
        struct shared_pool *shared;
        const struct pool_policy *policy; /* of its key; bindings may differ in the kind of private policy */
        struct pool_limits limits;        /* of its latest binding */
        struct deferred update;
        UT_hash_handle hh;
        TAILQ_ENTRY(pool) blocked_link;
        bool is_at_global_limit; /* it is in its worker's blocked_pools */
        struct generation generation;

        TAILQ_HEAD(, binding) bindings;
        struct wait_queue waiters;
        struct scope *scopes;
        unsigned session_count;
        unsigned closing_count;

        struct {
                unsigned count, target;
                bool can_start; /* a session has become ready, and no spare has been lost since */
                struct timer timer;
        } spares;

        struct crash_backoff backoff;
        struct probe probe;
        struct discover_cache discover_cache;
        struct timer cache_timer; /* armed while it has no binding; ends its spares, backoff and cache */
};

/* Returns 0, -ENOMEM, or -ENOSPC if the segment has no free pool record. */
[[nodiscard]] int pool_new(struct pool **out, struct worker *worker, struct key *key,
                           const struct pool_ops *ops);
void pool_free(struct pool *pool);

void pool_add_binding(struct pool *pool, struct binding *binding);

/* Counts sessions that have been opened (1, 0), closed (0, 1) or freed (-1, -1). */
void pool_count_sessions(struct pool *pool, int total_change, int closing_change);
void pool_count_spares(struct pool *pool, int change);
void pool_reset(struct pool *pool, unsigned spare_target); /* clears its backoff and its discover cache */
void pool_allow_spares(struct pool *pool, bool can_start);
bool pool_needs_spare(const struct pool *pool);

void pool_set_at_global_limit(struct pool *pool, bool is_at_limit);

/* A session has been freed or can be evicted: updates the pools of all workers that are at the limit. */
void pool_notify_global_capacity(struct worker_group *group);

static inline void pool_schedule_update(struct pool *pool) {
        loop_defer(pool->worker->loop, &pool->update, pool->ops->on_update);
}

/* Of the executable and its script, as the latest checkout found them. */
static inline uint64_t pool_get_fingerprint(const struct pool *pool) {
        return ck_pr_load_64(&pool->key->file_fingerprint);
}
