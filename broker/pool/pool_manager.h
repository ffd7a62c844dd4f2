#pragma once

#include "broker/pool/pool.h"

/* Runs pools: selects sessions for waiters, starts spares, applies admin commands, frees unused pools. */

/* Returns the pool for a new binding of `key`: the one that has its scope, else the key's. As pool_new(). */
[[nodiscard]] int pool_get(struct pool **out, struct worker *worker, struct key *key, const char *scope_name,
                           const struct spec *client_spec);

void pool_restart(struct pool *pool); /* each session closes once it has no active request */
void pool_on_superseded(struct pool *pool);
void pool_stop(struct pool *pool, bool is_handover); /* in a handover, dedicated servers keep running */
