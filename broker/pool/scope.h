#pragma once

#include "broker/pool/session.h"
#include "broker/store/scope_file.h"

/* A private session that outlives its connections. It is in memory while it has a session or a binding. */
struct scope {
        UT_hash_handle hh;
        struct pool *pool;
        struct scope_id id;
        struct session *session;
        struct binding *holder; /* the only binding that may use the session */
        unsigned binding_count;
        bool is_stateful;      /* and recorded so in the scope file */
        bool has_owner_exited; /* so its session closes with each connection */
        int owner_pidfd;       /* or -1 */
        struct event owner_event;
        char name[];
};

struct scope *scope_find(const struct pool *pool, struct span name);
void scope_end(struct scope *scope);

/* These return 0 or -errno. scope_join() may take `owner_pidfd`, and then sets it to -1. */
[[nodiscard]] int scope_join(struct binding *binding, const char *name, int *owner_pidfd);
[[nodiscard]] int scope_migrate(struct binding *binding, const char *name); /* nullptr: only leaves */
void scope_leave(struct binding *binding);

void scope_acquire(struct binding *binding); /* reports any loss that is still unreported */
void scope_mark_stateful(struct scope *scope);
void scope_on_loss_reported(struct binding *binding); /* accepts a binding without a scope */
void scope_on_session_closed(struct scope *scope, enum close_reason reason);

static inline void scope_set_session(struct scope *scope, struct session *session) {
        scope->session = session;
}
