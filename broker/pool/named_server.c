#include "broker/pool/named_server.h"

#include "broker/pool/scope.h"

struct named_server {
        LIST_ENTRY(named_server) link;
        struct digest name_digest;
        TAILQ_HEAD(, pool) generations;
};

static struct named_server *find_server(const struct worker *worker, const struct digest *name_digest) {
        struct named_server *server;

        LIST_FOREACH(server, &worker->named_servers, link)
                if (digest_equal(&server->name_digest, name_digest))
                        break;
        return server;
}

static int add_generation(struct pool *pool) {
        struct named_server *server = find_server(pool->worker, &pool->key->command);

        if (!server) {
                server = malloc(sizeof(*server));
                if (!server)
                        return -ENOMEM;
                server->name_digest = pool->key->command;
                TAILQ_INIT(&server->generations);
                LIST_INSERT_HEAD(&pool->worker->named_servers, server, link);
        }
        pool->generation.server = server;
        TAILQ_INSERT_TAIL(&server->generations, pool, generation.link);
        return 0;
}

int named_server_get_pool(struct pool **out, struct worker *worker, struct key *key,
                          const struct pool_ops *ops) {
        HASH_FIND_PTR(worker->pools, &key, *out);

        int r = *out ? 0 : pool_new(out, worker, key, ops);
        if (r < 0)
                return r;
        (*out)->generation.is_superseded = false;
        return key->is_named && !(*out)->generation.server ? add_generation(*out) : 0;
}

void named_server_remove_pool(struct pool *pool) {
        struct named_server *server = pool->generation.server;

        if (!server)
                return;
        TAILQ_REMOVE(&server->generations, pool, generation.link);
        if (TAILQ_EMPTY(&server->generations)) {
                LIST_REMOVE(server, link);
                free(server);
        }
}

struct pool *named_server_find_scope(struct worker *worker, const struct key *key, const char *scope_name,
                                     const struct spec *client_spec) {
        const struct named_server *server =
                scope_name && key->is_named ? find_server(worker, &key->command) : nullptr;
        struct digest identity;
        struct pool *pool;

        if (!server || key_get_scope_identity(&identity, key, client_spec) < 0)
                return nullptr;
        TAILQ_FOREACH(pool, &server->generations, generation.link) {
                const struct scope *scope = scope_find(pool, span_from_string(scope_name));

                if (scope && memcmp(scope->id.key, identity.bytes, sizeof(scope->id.key)) == 0)
                        break;
        }
        return pool;
}

bool named_server_migrate(struct binding *waiter) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        CLEANUP(spec_freep) struct spec *spec = nullptr;
        struct pool *old_pool = waiter->pool, *pool = nullptr;
        const struct binding_ops *ops = waiter->config.ops;
        const struct scope *scope = waiter->scope;
        struct key *key = nullptr;

        /* A scope stays as long as its session does, and its connections migrate one at a time. */
        if (!old_pool->generation.is_superseded ||
            (scope && (scope->session || (scope->holder && scope->holder != waiter))))
                return false;

        /* The pool is the same if only options have changed, or if the entry was changed back. */
        int r = ops->resolve(waiter, &key, &spec, &error_message);
        if (r == 0)
                r = named_server_get_pool(&pool, old_pool->worker, key, old_pool->ops)
                            ?: binding_set_spec(waiter, spec);
        key_unref(key);

        if (r != 0) {
                ops->on_acquire_failed(waiter, ERROR_START_FAILED,
                                       error_message.size ? buffer_to_string(&error_message) : strerror(-r));
                return true;
        }
        if (pool == old_pool)
                return false;

        binding_cancel_wait(waiter);
        binding_join_pool(waiter, pool, waiter->shared);
        ops->on_migrated(waiter);
        r = waiter->scope ? scope_migrate(waiter, spec->options.scope) : 0;
        if (r < 0)
                ops->on_fatal_error(waiter, ERROR_LIMIT, strerror(-r));
        return true;
}

/* A session that one client holds cannot be taken from it, so exclusive pools have no siblings. */
static bool can_have_siblings(const struct pool *pool) {
        return pool->generation.server && !pool->policy->is_exclusive &&
               (pool->policy->is_singleton || pool->generation.is_superseded);
}

/* Returns the sibling of `pool` that follows `previous`, or the first if that is nullptr. */
static struct pool *get_next_sibling(const struct pool *pool, const struct pool *previous) {
        if (!can_have_siblings(pool))
                return nullptr;

        struct span tenant = span_from_string(pool->key->spec->options.tenant);
        struct pool *other = previous ? TAILQ_NEXT(previous, generation.link)
                                      : TAILQ_FIRST(&pool->generation.server->generations);

        while (other && (other == pool || !can_have_siblings(other) ||
                         !span_equal(tenant, span_from_string(other->key->spec->options.tenant))))
                other = TAILQ_NEXT(other, generation.link);
        return other;
}

#define FOREACH_SIBLING(sibling, of)                                                                         \
        for (struct pool * (sibling) = nullptr; ((sibling) = get_next_sibling(of, sibling));)

bool named_server_must_wait_for_sibling(const struct binding *waiter) {
        FOREACH_SIBLING(sibling, waiter->pool) {
                const struct binding *first = TAILQ_FIRST(&sibling->waiters.bindings);

                if (sibling->session_count > 0 || (first && first->enqueued_at < waiter->enqueued_at))
                        return true;
        }
        return false;
}

void named_server_close_sibling_sessions(struct pool *pool) {
        FOREACH_SIBLING(sibling, pool)
                FOREACH_SESSION(session, sibling)
                        if (sibling->generation.is_superseded ||
                            session_get_slot_state(session) == SESSION_IDLE)
                                session_close_when_idle(session, CLOSE_RESTARTED);
}

void named_server_notify_siblings(struct pool *pool) {
        FOREACH_SIBLING(sibling, pool)
                pool_schedule_update(sibling);
}

unsigned named_server_supersede(struct worker *worker, const struct digest *name_digest,
                                void (*on_superseded)(struct pool *pool)) {
        const struct named_server *server = find_server(worker, name_digest);
        unsigned pool_count = 0;

        for (struct pool *pool = server ? TAILQ_FIRST(&server->generations) : nullptr; pool;
             pool = TAILQ_NEXT(pool, generation.link), pool_count++) {
                pool->generation.is_superseded = true;

                /* An HTTP client may have started the next process before this worker saw the reload. */
                FOREACH_SIBLING(sibling, pool)
                        if (sibling->session_count > 0 && sibling->policy->is_singleton)
                                named_server_close_sibling_sessions(sibling);
                named_server_notify_siblings(pool);
                on_superseded(pool);
        }
        return pool_count;
}
