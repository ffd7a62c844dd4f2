#include "broker/base/loop.h"
#include "tests/unit/manual_clock.h"

#include <inttypes.h>
#include <string.h>

#include <criterion/criterion.h>

constexpr uint64_t START_TIME = 100 * SECOND;

static struct loop *loop;
static char trace[256]; /* "NAME@MILLISECONDS " for each callback that has run */
static struct timer timers[3];
static struct task tasks[5];
static struct deferred deferred;

static void record_event(const char *name) {
        size_t length = strlen(trace);

        snprintf(trace + length, sizeof(trace) - length, "%s@%" PRIu64 " ", name,
                 (loop_get_time(loop) - START_TIME) / MILLISECOND);
}

static void on_timer(struct timer *timer) {
        cr_assert_not(timer->armed);
        record_event((char[]){ (char)('a' + (timer - timers)), '\0' });
}

static void on_task(struct task *) {
        record_event("task");
}

static void on_deferred(struct deferred *) {
        record_event("deferred");
}

static void set_up(void) {
        cr_assert_eq(loop_new(&loop), 0);
        loop_use_manual_clock(loop, START_TIME);
        for (size_t i = 0; i < ARRAY_SIZE(timers); i++)
                timer_init(&timers[i], loop, on_timer);
}

static void tear_down(void) {
        loop = loop_free(loop);
}

TestSuite(manual_clock, .init = set_up, .fini = tear_down);

Test(manual_clock, fires_timers_by_deadline_then_by_arming_order) {
        timer_arm(&timers[2], 20 * MILLISECOND);
        timer_arm(&timers[0], 20 * MILLISECOND);
        timer_arm_at(&timers[1], START_TIME + 10 * MILLISECOND);
        loop_advance_clock(loop, 20 * MILLISECOND - 1);
        cr_assert_str_eq(trace, "b@10 ");
        cr_assert_eq(loop_get_time(loop), START_TIME + 20 * MILLISECOND - 1);
        loop_advance_clock(loop, 1);
        cr_assert_str_eq(trace, "b@10 c@20 a@20 ");
}

Test(manual_clock, arming_replaces_the_deadline_and_disarming_cancels_it) {
        for (size_t i = 0; i < ARRAY_SIZE(timers); i++)
                timer_arm(&timers[i], MILLISECOND);
        timer_arm(&timers[0], 5 * MILLISECOND);
        timer_disarm(&timers[1]);
        timer_arm_at(&timers[2], TIMEOUT_INFINITE);
        loop_advance_clock(loop, SECOND);
        cr_assert_str_eq(trace, "a@5 ");
}

static void on_deferred_post_task(struct deferred *) {
        loop_post(loop, &tasks[0], on_task);
}

static void on_task_defer_post(struct task *) {
        loop_defer(loop, &deferred, on_deferred_post_task);
}

Test(manual_clock, zero_duration_runs_all_pending_work) {
        timer_arm(&timers[0], 0);
        timer_arm(&timers[1], 1);
        for (size_t i = 1; i < 4; i++)
                loop_post(loop, &tasks[i], on_task);
        loop_post(loop, &tasks[4], on_task_defer_post);
        loop_defer(loop, &deferred, on_deferred);
        loop_advance_clock(loop, 0);
        cr_assert_str_eq(trace, "deferred@0 task@0 task@0 task@0 task@0 a@0 ");
        cr_assert_eq(loop_get_time(loop), START_TIME);
}

static void on_periodic_timer(struct timer *timer) {
        timer_arm(timer, 10 * MILLISECOND);
        loop_post(loop, &tasks[0], on_task);
        loop_defer(loop, &deferred, on_deferred);
}

Test(manual_clock, work_of_a_timer_runs_before_the_next_timer) {
        timer_init(&timers[0], loop, on_periodic_timer);
        timer_arm(&timers[0], 10 * MILLISECOND);
        timer_arm(&timers[1], 15 * MILLISECOND);
        loop_advance_clock(loop, 25 * MILLISECOND);
        cr_assert_str_eq(trace, "deferred@10 task@10 b@15 deferred@20 task@20 ");
}

Test(loop, default_clock_is_the_monotonic_clock) {
        uint64_t start_time = get_monotonic_time();

        cr_assert_eq(loop_new(&loop), 0);
        uint64_t loop_time = loop_get_time(loop);
        cr_assert(start_time <= loop_time && loop_time <= get_monotonic_time());
        loop = loop_free(loop);
}
