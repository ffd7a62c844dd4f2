#include "broker/proxy/router.h"

#include "broker/pool/pool_manager.h"
#include "broker/pool/scope.h"
#include "broker/proxy/filter.h"
#include "broker/proxy/relay.h"
#include "broker/proxy/server_input.h"
#include "broker/store/reclaimer.h"

static struct filter *const filter_table[] = { FILTERS(FILTER_ADDRESS) nullptr };

static int open_upstream(struct upstream **out, const struct upstream_request *request,
                         struct binding *binding) {
        if (binding && binding->policy->is_relayed)
                return relay_open_upstream(lease_from_binding(binding), out, request);
        return request->spec->url ? http_upstream_open(out, request) : stdio_upstream_open(out, request);
}

static void on_session_state_changed(struct session *session) {
        CALL_FILTERS(on_session_state_changed, session);
}

static void on_parking_disabled(struct session *session) {
        CALL_FILTERS(on_parking_disabled, session);
}

static bool has_running_task(struct session *session) {
        FOREACH_FILTER(filter, has_running_task)
                if (filter->has_running_task(session))
                        return true;
        return false;
}

static void on_session_free(struct session *session) {
        CALL_FILTERS(on_session_free, session);
}

int router_new(struct router **out, struct store *store, struct scope_file *scope_file,
               struct loop *main_loop, struct loop *background_loop) {
        struct router *router = malloc(sizeof(*router));

        if (!router)
                return -ENOMEM;
        filter_chain_init(filter_table);
        router->main_loop = main_loop;
        router->session_handler = (struct session_handler){
                .context_size = filter_chain.session_state_size,
                .open_upstream = open_upstream,
                .on_state_changed = on_session_state_changed,
                .on_message = server_input_handle,
                .on_parking_disabled = on_parking_disabled,
                .has_running_task = has_running_task,
                .on_free = on_session_free,
        };
        router->group = worker_group_new(store, scope_file, background_loop, &router->session_handler);
        *out = router->group ? router : router_free(router);
        return *out ? 0 : -ENOMEM;
}

struct router *router_free(struct router *router) {
        if (router)
                free(router->group);
        free(router);
        return nullptr;
}

struct loop *router_get_loop(struct router *router, unsigned worker_index) {
        return router_get_worker(router, worker_index)->loop;
}

int router_register_client(struct router *router, pid_t pid, pid_t host_pid, struct client_id *out) {
        return store_register_client(router->group->store, pid, host_pid, out);
}

void router_mark_dead(struct router *router, struct client_id client) {
        store_mark_dead(router->group->store, client);
}

void router_reclaim_client(struct router *router, struct client_id client) {
        reclaimer_submit_client(router->group->store, client);
}

/* An admin command goes from the main thread to all workers, which post their results back. */
struct worker_task {
        struct admin_command *command;
        struct worker *worker;
        struct task task;
        struct deferred stopped;
        unsigned affected_count;
};

struct admin_command {
        enum admin_command_type type;
        struct router *router;
        void (*on_done)(void *context, unsigned affected_count);
        void *context;
        unsigned pending_count; /* the main thread only, as is affected_count */
        unsigned affected_count;
        struct buffer name;
        struct worker_task tasks[];
};

static void on_worker_done(struct task *base) {
        const struct worker_task *task = CONTAINER_OF(base, struct worker_task, task);
        struct admin_command *command = task->command;

        command->affected_count += task->affected_count;
        if (--command->pending_count > 0)
                return;

        /* The workers have removed the live scopes from the file; any others are unreported losses. */
        if (command->type == ADMIN_END_SCOPE)
                command->affected_count += scope_file_remove_by_name(command->router->group->scope_file,
                                                                     buffer_to_span(&command->name));
        if (command->on_done)
                command->on_done(command->context, command->affected_count);
        buffer_deinit(&command->name);
        free(command);
}

static void report_result(struct deferred *stopped) {
        struct worker_task *task = CONTAINER_OF(stopped, struct worker_task, stopped);

        loop_post(task->command->router->main_loop, &task->task, on_worker_done);
}

/* By the name or the id that `mcpool status` shows. */
static bool pool_matches_name(const struct pool *pool, struct span name) {
        char id[16];

        snprintf(id, sizeof(id), "%u", pool->index);
        return span_equal(span_from_string(pool->key->name), name) || span_equal(span_from_string(id), name);
}

/* Returns whether the command has affected the pool. */
static bool apply_command(const struct admin_command *command, struct pool *pool) {
        if (command->type == ADMIN_END_SCOPE) {
                struct scope *scope = scope_find(pool, buffer_to_span(&command->name));

                if (!scope)
                        return false;
                scope_end(scope);
        } else if (command->type == ADMIN_RESTART) {
                if (!pool_matches_name(pool, buffer_to_span(&command->name)))
                        return false;
                pool_restart(pool);
        } else {
                pool_stop(pool, command->type == ADMIN_HAND_OVER);
        }
        return true;
}

static void run_command(struct task *base) {
        struct worker_task *task = CONTAINER_OF(base, struct worker_task, task);
        const struct admin_command *command = task->command;
        bool is_stop = command->type == ADMIN_STOP || command->type == ADMIN_HAND_OVER;

        if (is_stop)
                worker_begin_stop(task->worker, &task->stopped, report_result);
        if (command->type == ADMIN_SUPERSEDE) {
                struct digest name_digest = digest_compute(buffer_to_span(&command->name));

                task->affected_count = named_server_supersede(task->worker, &name_digest, pool_on_superseded);
        } else {
                for (struct pool *pool = task->worker->pools; pool; pool = pool->hh.next)
                        task->affected_count += apply_command(command, pool);
        }
        if (!is_stop)
                report_result(&task->stopped);
}

int router_broadcast(struct router *router, enum admin_command_type type, struct span name,
                     void (*on_done)(void *context, unsigned affected_count), void *context) {
        unsigned worker_count = router->group->worker_count;
        struct admin_command *command = malloc(sizeof(*command) + worker_count * sizeof(struct worker_task));
        struct buffer name_copy = {};

        INVARIANT(worker_count > 0);
        if (!command || !buffer_assign(&name_copy, name)) {
                free(command);
                return -ENOMEM;
        }
        *command = (struct admin_command){ type, router, on_done, context, worker_count, .name = name_copy };
        for (unsigned i = 0; i < worker_count; i++) {
                command->tasks[i] = (struct worker_task){ command, .worker = router_get_worker(router, i) };
                loop_post(command->tasks[i].worker->loop, &command->tasks[i].task, run_command);
        }
        return 0;
}
