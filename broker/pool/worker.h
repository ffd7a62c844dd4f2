#pragma once

#include "broker/store/slot.h"
#include "broker/upstream/upstream.h"

/*
 * A worker thread's pools. Only that thread touches them, with their sessions, bindings and requests.
 *
 * An event that may unblock an object schedules an update of it, which examines its whole state at the end
 * of the loop iteration. Bindings and pools are freed only in such an update.
 */

struct binding;
struct request;
struct session;

/* What the pool layer needs from the layer above it for each session. */
struct session_handler {
        size_t context_size; /* of session->context, which starts zeroed */

        /* `binding` is the one that the session is started for, or nullptr for a spare. */
        int (*open_upstream)(struct upstream **out, const struct upstream_request *request,
                             struct binding *binding);
        void (*on_state_changed)(struct session *session);

        /* `related` is the request in whose HTTP exchange the message came, or nullptr. */
        void (*on_message)(struct session *session, const struct message *message, struct request *related);
        void (*on_parking_disabled)(struct session *session);
        bool (*has_running_task)(struct session *session);
        void (*on_free)(struct session *session);
};

struct worker {
        struct worker_group *group;
        struct store_worker *store_context;
        struct shared_counters *counters;
        struct loop *loop;
        struct pool *pools; /* a hash table, by key */
        LIST_HEAD(, named_server) named_servers;

        TAILQ_HEAD(, pool) blocked_pools; /* that wait for capacity under the broker's session limit */
        struct task capacity_task;
        unsigned is_capacity_task_posted; /* any worker, atomically */

        bool is_stopping;
        struct deferred *stopped; /* scheduled, and cleared, once a stopping worker has no pool */
        void (*on_stopped)(struct deferred *stopped);
};

struct worker_group {
        struct store *store;
        struct scope_file *scope_file;
        struct loop *background; /* may block */
        const struct session_handler *handler;
        unsigned blocked_pool_count; /* any worker, atomically */
        unsigned worker_count;
        struct worker workers[] __attribute__((counted_by(worker_count)));
};

/* Borrows all arguments. Returns nullptr if the allocation fails; the caller free()s the result. */
[[nodiscard]] struct worker_group *worker_group_new(struct store *store, struct scope_file *scope_file,
                                                    struct loop *background,
                                                    const struct session_handler *handler);

void worker_begin_stop(struct worker *worker, struct deferred *stopped,
                       void (*on_stopped)(struct deferred *stopped));
void worker_check_stopped(struct worker *worker);
