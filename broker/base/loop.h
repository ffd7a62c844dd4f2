#pragma once

#include <ck_stack.h>
#include <event2/event.h>
#include <event2/event_struct.h>
#include <sys/queue.h>

#include "common/util.h"

/* One thread's event loop, with timers, deferred work and tasks. Only loop_post() is thread-safe. */
struct loop;

/* Iterates over a TAILQ. The body may remove the current item. */
/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `item` */
#define FOREACH_SAFE(item, list, link)                                                                       \
        for (typeof(TAILQ_FIRST(list)) item = TAILQ_FIRST(list), item##_next;                                \
             (item) && (item##_next = TAILQ_NEXT(item, link), true); (item) = item##_next)

/* NOLINTEND(bugprone-macro-parentheses) */

[[nodiscard]] int loop_new(struct loop **out);
struct loop *loop_free(struct loop *loop);
struct event_base *loop_get_base(struct loop *loop);

void loop_run(struct loop *loop); /* on the calling thread, until loop_quit() */
[[nodiscard]] int loop_start(struct loop *loop, const char *name); /* calls loop_run() on a new thread */
bool loop_is_started(const struct loop *loop);
void loop_quit(struct loop *loop);
void loop_join(struct loop *loop); /* waits until the posted tasks have run and the thread has exited */

uint64_t loop_get_time(const struct loop *loop); /* the clock of its timers, which unit tests replace */
void loop_run_pending_work(struct loop *loop); /* tasks and deferred work; polls nothing, and never blocks */

/* Records a message from `source`. While all messages come from two sources, the loop busy-polls briefly
 * before it sleeps. With more sources each wakeup finds a batch, and polling would only waste CPU time. */
void loop_record_activity(struct loop *loop, const void *source);

/* Work for another thread. The tasks of one sender run in order, and the work that a task defers runs before
 * the next task. A task must not be posted again until it has started. */
struct task {
        ck_stack_entry_t link;
        void (*run)(struct task *task);
};

void loop_post(struct loop *loop, struct task *task, void (*run)(struct task *task));

/* Work for the end of the current iteration, such as a flush. Initialize it to zero. Queued at most once. */
struct deferred {
        TAILQ_ENTRY(deferred) link;
        void (*run)(struct deferred *deferred);
};

void loop_defer(struct loop *loop, struct deferred *deferred, void (*run)(struct deferred *deferred));
void loop_cancel_deferred(struct loop *loop, struct deferred *deferred);

struct timer {
        struct event event;
        struct loop *loop;
        void (*fire)(struct timer *timer);
        bool armed;
};

void timer_init(struct timer *timer, struct loop *loop, void (*fire)(struct timer *timer));
void timer_arm(struct timer *timer, uint64_t delay); /* restarts an armed timer; TIMEOUT_INFINITE disarms */
void timer_arm_at(struct timer *timer, uint64_t deadline);
void timer_disarm(struct timer *timer);
