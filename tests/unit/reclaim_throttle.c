#include "broker/frontend/control/reclaim_throttle.h"

#include "tests/support/support.h"

constexpr size_t BURST_SIZE = 200;

/* The tests fire the timer themselves, so that no outcome depends on the machine's speed. */
static struct reclaim_throttle throttle;
static struct reclaim_entry entries[BURST_SIZE];
static struct loop *loop;
static size_t submitted_count, reclaimed_count;

static void set_up_throttle(void) {
        CHECK_SYSCALL(loop_new(&loop) == 0);
        reclaim_throttle_init(&throttle, loop);
}

static void tear_down_throttle(void) {
        reclaim_throttle_deinit(&throttle);
        loop_free(loop);
}

TestSuite(reclaim_throttle, .init = set_up_throttle, .fini = tear_down_throttle);

static void on_reclaim(struct reclaim_entry *entry) {
        ASSERT_EQUAL(entry - entries, reclaimed_count++);
}

static void submit_entries(size_t count) {
        while (count-- > 0) {
                struct reclaim_entry *entry = &entries[submitted_count++];

                reclaim_throttle_submit(&throttle, entry, on_reclaim);
                entry->due_at = TIMEOUT_INFINITE;
        }
}

/* Returns the number of entries that the tick runs. */
static size_t fire_tick(void) {
        size_t previous_count = reclaimed_count;

        cr_assert(throttle.tick.armed);
        timer_disarm(&throttle.tick);
        throttle.tick.fire(&throttle.tick);
        return reclaimed_count - previous_count;
}

Test(reclaim_throttle, disconnects_up_to_the_burst_threshold_are_reclaimed_immediately) {
        for (int i = 0; i < 10; i++) {
                submit_entries(4);
                ASSERT_EQUAL(reclaimed_count, submitted_count);
                fire_tick();
                cr_assert_not(throttle.tick.armed);
        }
}

Test(reclaim_throttle, a_burst_is_reclaimed_in_batches_after_the_cooldown) {
        submit_entries(BURST_SIZE / 2);
        ASSERT_EQUAL(reclaimed_count, 4);
        ASSERT_EQUAL(fire_tick(), 0);
        submit_entries(BURST_SIZE / 2);
        ASSERT_EQUAL(fire_tick(), 0);

        WAIT_UNTIL(fire_tick() > 0);
        ASSERT_EQUAL(reclaimed_count, 4 + 16);
        for (size_t remaining_count; (remaining_count = BURST_SIZE - reclaimed_count) > 0;)
                ASSERT_EQUAL(fire_tick(), MIN(16, remaining_count));
        cr_assert_not(throttle.tick.armed);
}

Test(reclaim_throttle, an_entry_runs_at_its_deadline_during_a_burst) {
        submit_entries(4);
        reclaim_throttle_submit(&throttle, &entries[submitted_count++], on_reclaim);
        cr_assert_leq(entries[4].due_at, get_monotonic_time() + SECOND);
        entries[4].due_at = get_monotonic_time();
        submit_entries(50);
        ASSERT_EQUAL(fire_tick(), 1);
}
