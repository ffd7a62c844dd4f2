#include "broker/pool/worker.h"

struct worker_group *worker_group_new(struct store *store, struct scope_file *scope_file,
                                      struct loop *background, const struct session_handler *handler) {
        unsigned worker_count = store->segment->worker_count;
        struct worker_group *group = calloc(1, sizeof(*group) + worker_count * sizeof(struct worker));

        if (!group)
                return nullptr;
        *group =
                (struct worker_group){ store, scope_file, background, handler, .worker_count = worker_count };
        for (unsigned i = 0; i < worker_count; i++) {
                struct worker *worker = &group->workers[i];

                worker->group = group;
                worker->store_context = &store->workers[i];
                worker->counters = store->workers[i].counters;
                worker->loop = store->workers[i].loop;
                TAILQ_INIT(&worker->blocked_pools);
        }
        return group;
}

void worker_begin_stop(struct worker *worker, struct deferred *stopped,
                       void (*on_stopped)(struct deferred *stopped)) {
        worker->is_stopping = true;
        worker->stopped = stopped;
        worker->on_stopped = on_stopped;
        worker_check_stopped(worker);
}

void worker_check_stopped(struct worker *worker) {
        if (worker->stopped && !worker->pools) {
                loop_defer(worker->loop, worker->stopped, worker->on_stopped);
                worker->stopped = nullptr;
        }
}
