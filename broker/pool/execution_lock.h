#pragma once

#include <sys/queue.h>

struct binding;
struct session;

/*
 * Serializes the requests that run server code on one session: one request at a time on a serial session, and
 * one client at a time on a shared session whose server requests could not be attributed otherwise. Waiters
 * get the lock in order of arrival.
 */
struct execution_lock {
        bool is_enabled;
        struct binding *holder; /* whose requests are executing; nullptr if none or several */
        TAILQ_HEAD(, binding) waiters;
};

struct lock_waiter {
        TAILQ_ENTRY(binding) link;
        bool is_waiting;
};

void execution_lock_enable(struct session *session); /* also with requests in flight */

/* For one more request. If false, the binding waits, and gets an update when the lock may be free. */
bool execution_lock_acquire(struct binding *binding);
void execution_lock_cancel_wait(struct binding *binding);
void execution_lock_remove_binding(struct binding *binding); /* before it is detached */
void execution_lock_release(struct session *session);        /* does nothing while a request is executing */
