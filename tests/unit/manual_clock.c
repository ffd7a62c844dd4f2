/* Replaces the clock and the timers of one loop. unit.mk redirects the product's calls to this file. */

#include "tests/unit/manual_clock.h"

#include <string.h>

static struct {
        struct loop *loop;
        uint64_t time;
        struct armed_timer {
                struct timer *timer;
                uint64_t deadline;
        } timers[256]; /* in arming order */
        size_t timer_count;
} manual;

uint64_t __real_loop_get_time(const struct loop *loop), __wrap_loop_get_time(const struct loop *loop);
void __real_timer_arm(struct timer *timer, uint64_t delay),
        __wrap_timer_arm(struct timer *timer, uint64_t delay);
void __real_timer_arm_at(struct timer *timer, uint64_t deadline);
void __wrap_timer_arm_at(struct timer *timer, uint64_t deadline);
void __real_timer_disarm(struct timer *timer), __wrap_timer_disarm(struct timer *timer);

uint64_t __wrap_loop_get_time(const struct loop *loop) {
        return loop == manual.loop ? manual.time : __real_loop_get_time(loop);
}

void __wrap_timer_disarm(struct timer *timer) {
        if (!timer->armed || timer->loop != manual.loop) {
                __real_timer_disarm(timer);
                return;
        }

        size_t i = 0;
        while (manual.timers[i].timer != timer)
                INVARIANT(++i < manual.timer_count);
        memmove(&manual.timers[i], &manual.timers[i + 1],
                (--manual.timer_count - i) * sizeof(manual.timers[0]));
        timer->armed = false;
}

void __wrap_timer_arm(struct timer *timer, uint64_t delay) {
        if (timer->loop != manual.loop) {
                __real_timer_arm(timer, delay);
                return;
        }
        __wrap_timer_disarm(timer);
        if (delay == TIMEOUT_INFINITE)
                return;
        INVARIANT(manual.timer_count < ARRAY_SIZE(manual.timers));
        manual.timers[manual.timer_count++] =
                (struct armed_timer){ timer, time_add_saturating(manual.time, delay) };
        timer->armed = true;
}

/* Like the real function, it waits at least 1 ms. */
void __wrap_timer_arm_at(struct timer *timer, uint64_t deadline) {
        if (timer->loop != manual.loop)
                __real_timer_arm_at(timer, deadline);
        else if (deadline == TIMEOUT_INFINITE)
                __wrap_timer_disarm(timer);
        else
                __wrap_timer_arm(timer, MAX(deadline - MIN(deadline, manual.time), MILLISECOND));
}

void loop_use_manual_clock(struct loop *loop, uint64_t start_time) {
        manual.loop = loop;
        manual.time = start_time;
        manual.timer_count = 0;
}

static const struct armed_timer *find_due_timer(uint64_t end_time) {
        const struct armed_timer *earliest = nullptr;

        for (size_t i = 0; i < manual.timer_count; i++)
                if (!earliest || manual.timers[i].deadline < earliest->deadline)
                        earliest = &manual.timers[i];
        return earliest && earliest->deadline <= end_time ? earliest : nullptr;
}

void loop_advance_clock(struct loop *loop, uint64_t duration) {
        uint64_t end_time = time_add_saturating(manual.time, duration);

        INVARIANT(loop == manual.loop);
        loop_run_pending_work(loop);
        for (const struct armed_timer *due; (due = find_due_timer(end_time));) {
                struct timer *timer = due->timer;

                manual.time = due->deadline;
                __wrap_timer_disarm(timer);
                timer->fire(timer);
                loop_run_pending_work(loop);
        }
        manual.time = end_time;
}
