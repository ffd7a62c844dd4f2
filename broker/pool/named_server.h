#pragma once

#include <sys/queue.h>

#include "broker/key/key.h"

/*
 * A server of the config file, across reloads. A reload that changes its entry gives it another key, and so
 * another pool. The named server owns these generations, and keeps its guarantees across them: a scope keeps
 * its session, and a serial server has one process for each tenant. All named servers are on one worker.
 */

struct binding;
struct pool;
struct pool_ops;
struct worker;

/* A pool's membership in its named server. */
struct generation {
        struct named_server *server; /* nullptr if the pool's key has no name */
        TAILQ_ENTRY(pool) link;
        bool is_superseded; /* by a reload: its sessions close as their clients leave */
};

/* Finds or creates the pool of any `key`, which the caller has from the current config. As pool_new(). */
[[nodiscard]] int named_server_get_pool(struct pool **out, struct worker *worker, struct key *key,
                                        const struct pool_ops *ops);
void named_server_remove_pool(struct pool *pool);

/* Returns the generation that has the scope, whether superseded or not, or nullptr. */
struct pool *named_server_find_scope(struct worker *worker, const struct key *key, const char *scope_name,
                                     const struct spec *client_spec);

/* Marks the generations of the server whose name has this digest, and calls `on_superseded` for each. */
unsigned named_server_supersede(struct worker *worker, const struct digest *name_digest,
                                void (*on_superseded)(struct pool *pool));

/* True if the waiter has left a superseded pool: for the current generation, or because there is none. */
bool named_server_migrate(struct binding *waiter);

/* Siblings are generations of one tenant whose processes must not run at the same time. */
bool named_server_must_wait_for_sibling(const struct binding *waiter);
void named_server_close_sibling_sessions(struct pool *pool);
void named_server_notify_siblings(struct pool *pool);
