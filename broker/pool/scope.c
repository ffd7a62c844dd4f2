#include "broker/pool/scope.h"

static struct scope_file *get_scope_file(const struct scope *scope) {
        return scope->pool->worker->group->scope_file;
}

static void stop_watching_owner(struct scope *scope) {
        if (scope->owner_pidfd >= 0)
                event_del(&scope->owner_event);
        scope->owner_pidfd = fd_close(scope->owner_pidfd);
}

static void free_if_unused(struct scope *scope) {
        if (scope->binding_count > 0 || scope->session)
                return;
        HASH_DEL(scope->pool->scopes, scope);
        stop_watching_owner(scope);
        free(scope);
}

static void discard_state(struct scope *scope) {
        scope->is_stateful = false;
        scope_file_remove(get_scope_file(scope), &scope->id);
}

struct scope *scope_find(const struct pool *pool, struct span name) {
        struct scope *scope;

        HASH_FIND(hh, pool->scopes, name.data, name.size, scope);
        return scope;
}

void scope_end(struct scope *scope) {
        struct binding *waiter;

        /* Connections that wait for the scope expect to find its state. */
        TAILQ_FOREACH(waiter, &scope->pool->waiters.bindings, link)
                if (waiter->scope == scope && scope->is_stateful)
                        waiter->config.ops->on_scope_lost(waiter,
                                                          close_reason_get_description(CLOSE_SCOPE_ENDED));
        stop_watching_owner(scope);
        discard_state(scope);
        if (scope->session)
                session_close(scope->session, CLOSE_SCOPE_ENDED);
}

static void on_owner_exited(int, short, void *context) {
        struct scope *scope = context;

        scope->has_owner_exited = true;
        scope_end(scope);
}

static struct scope *scope_new(struct pool *pool, const char *name, const struct spec *client_spec) {
        size_t name_size = strlen(name);
        struct digest identity;

        if (key_get_scope_identity(&identity, pool->key, client_spec) < 0)
                return nullptr;

        struct scope *scope = malloc(sizeof(*scope) + name_size + 1);
        if (!scope)
                return nullptr;
        *scope = (struct scope){ .pool = pool, .id = scope_id_compute(&identity, name), .owner_pidfd = -1 };
        memcpy(scope->name, name, name_size + 1);
        HASH_ADD_KEYPTR(hh, pool->scopes, scope->name, name_size, scope);
        if (scope->hh.tbl)
                return scope;
        free(scope);
        return nullptr;
}

int scope_join(struct binding *binding, const char *name, int *owner_pidfd) {
        struct scope *scope = scope_find(binding->pool, span_from_string(name))
                                      ?: scope_new(binding->pool, name, binding->config.client_spec);

        if (!scope)
                return -ENOMEM;
        binding_set_scope(binding, scope);
        scope->binding_count++;
        if (*owner_pidfd < 0 || scope->owner_pidfd >= 0)
                return 0;

        scope->owner_pidfd = *owner_pidfd;
        *owner_pidfd = -1;
        scope->has_owner_exited = false;
        event_assign(&scope->owner_event, loop_get_base(scope->pool->worker->loop), scope->owner_pidfd,
                     EV_READ, on_owner_exited, scope);
        return event_add(&scope->owner_event, nullptr) < 0 ? get_errno_or_default(ENOMEM) : 0;
}

void scope_leave(struct binding *binding) {
        struct scope *scope = binding->scope;

        if (!scope)
                return;
        if (scope->holder == binding) {
                scope->holder = nullptr;
                pool_schedule_update(scope->pool);
        }
        binding_set_scope(binding, nullptr);
        scope->binding_count--;
        free_if_unused(scope);
}

int scope_migrate(struct binding *binding, const char *name) {
        const struct scope *old = binding->scope;
        CLEANUP(fd_closep)
        int owner_pidfd = old->owner_pidfd >= 0 ? fcntl(old->owner_pidfd, F_DUPFD_CLOEXEC, 0) : -1;
        int r = old->owner_pidfd >= 0 && owner_pidfd < 0 ? -errno : 0;
        bool has_owner_exited = old->has_owner_exited;

        scope_leave(binding);
        if (r == 0 && name)
                r = scope_join(binding, name, &owner_pidfd);
        if (binding->scope)
                binding->scope->has_owner_exited |= has_owner_exited;
        return r;
}

void scope_acquire(struct binding *binding) {
        struct scope *scope = binding->scope;
        enum close_reason reason;

        if (scope->holder == binding)
                return;
        scope->holder = binding;
        binding_set_stateful(binding, scope->is_stateful);
        if (scope_file_is_lost(get_scope_file(scope), &scope->id, &reason))
                binding->config.ops->on_scope_lost(binding, close_reason_get_description(reason));
}

void scope_mark_stateful(struct scope *scope) {
        if (!scope->is_stateful)
                scope_file_mark_live(get_scope_file(scope), &scope->id);
        scope->is_stateful = true;
}

/* A report to a dead client does not count, so the scope's next connection gets one too. */
void scope_on_loss_reported(struct binding *binding) {
        if (binding->scope && binding_has_client(binding))
                discard_state(binding->scope);
}

void scope_on_session_closed(struct scope *scope, enum close_reason reason) {
        if (scope->is_stateful)
                scope_file_mark_lost(get_scope_file(scope), &scope->id, reason);
        scope->is_stateful = false;
        scope->session = nullptr;
        free_if_unused(scope);
}
