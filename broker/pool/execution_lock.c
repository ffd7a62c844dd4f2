#include "broker/pool/execution_lock.h"

#include "broker/pool/session.h"

void execution_lock_enable(struct session *session) {
        const struct request *request;
        struct binding *owner = nullptr;
        bool has_one_owner = true;

        if (session->lock.is_enabled)
                return;
        TAILQ_FOREACH(request, &session->requests.all, entry.link) {
                if (!request->runs_server_code)
                        continue;
                has_one_owner &= request->binding && (!owner || owner == request->binding);
                owner = request->binding;
        }
        session->lock.is_enabled = true;
        session->lock.holder = has_one_owner ? owner : nullptr;
}

static bool can_acquire(struct binding *binding) {
        const struct session *session = binding->session;
        const struct binding *first_waiter = TAILQ_FIRST(&session->lock.waiters);

        /* A cancelled request may still be executing, so further requests wait for the next process. */
        if (session->disposition.is_tainted && !binding_get_status(binding).has_server_requests)
                return false;
        if (session->requests.executing_count == 0)
                return !first_waiter || first_waiter == binding;
        if (binding->policy->concurrency == CONCURRENCY_ONE_REQUEST || session->lock.holder != binding)
                return false;

        /* The client may need another request in order to answer a request from the server. */
        return !first_waiter || binding_get_status(binding).has_server_requests;
}

bool execution_lock_acquire(struct binding *binding) {
        struct execution_lock *lock = &binding->session->lock;
        struct lock_waiter *waiter = &binding->lock_waiter;
        bool is_acquired = can_acquire(binding);

        if (is_acquired)
                lock->holder = binding;
        else
                binding_start_timeout(binding, binding->limits.lock_timeout);

        if (is_acquired && waiter->is_waiting) {
                TAILQ_REMOVE(&lock->waiters, binding, lock_waiter.link);
                timer_disarm(&binding->wait_timer);
        } else if (!is_acquired && !waiter->is_waiting) {
                TAILQ_INSERT_TAIL(&lock->waiters, binding, lock_waiter.link);
        }
        waiter->is_waiting = !is_acquired;
        return is_acquired;
}

void execution_lock_cancel_wait(struct binding *binding) {
        if (!binding->lock_waiter.is_waiting)
                return;
        TAILQ_REMOVE(&binding->session->lock.waiters, binding, lock_waiter.link);
        binding->lock_waiter.is_waiting = false;
        execution_lock_release(binding->session);
}

void execution_lock_remove_binding(struct binding *binding) {
        execution_lock_cancel_wait(binding);
        if (binding->session->lock.holder == binding)
                binding->session->lock.holder = nullptr;
}

void execution_lock_release(struct session *session) {
        if (session->requests.executing_count > 0)
                return;
        session->lock.holder = nullptr;
        if (!TAILQ_EMPTY(&session->lock.waiters))
                binding_schedule_update(TAILQ_FIRST(&session->lock.waiters));
}
