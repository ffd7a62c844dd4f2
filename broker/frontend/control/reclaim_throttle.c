#include "broker/frontend/control/reclaim_throttle.h"

constexpr uint64_t TICK_INTERVAL = 4 * MILLISECOND;
constexpr unsigned BURST_THRESHOLD = 4; /* disconnects in one tick */
constexpr int BATCH_SIZE = 16;          /* entries run in one tick */
constexpr uint64_t MAX_DELAY = SECOND;

/* After the last exit, parents reap and the kernel frees memory for about this long. */
constexpr uint64_t BURST_COOLDOWN = 50 * MILLISECOND;

static void on_tick(struct timer *tick) {
        struct reclaim_throttle *throttle = CONTAINER_OF(tick, struct reclaim_throttle, tick);
        uint64_t now = get_monotonic_time();

        if (throttle->disconnect_count > BURST_THRESHOLD)
                throttle->resume_at = now + BURST_COOLDOWN;
        throttle->disconnect_count = 0;

        int remaining_count = now >= throttle->resume_at ? BATCH_SIZE : 0;
        FOREACH_SAFE(entry, &throttle->queue, link) {
                if (remaining_count-- <= 0 && entry->due_at > now) {
                        timer_arm(tick, TICK_INTERVAL);
                        return;
                }
                TAILQ_REMOVE(&throttle->queue, entry, link);
                entry->run(entry);
        }
}

void reclaim_throttle_init(struct reclaim_throttle *throttle, struct loop *loop) {
        *throttle = (struct reclaim_throttle){ .queue = TAILQ_HEAD_INITIALIZER(throttle->queue) };
        timer_init(&throttle->tick, loop, on_tick);
}

void reclaim_throttle_deinit(struct reclaim_throttle *throttle) {
        timer_disarm(&throttle->tick);
}

void reclaim_throttle_submit(struct reclaim_throttle *throttle, struct reclaim_entry *entry,
                             void (*run)(struct reclaim_entry *entry)) {
        if (!throttle->tick.armed)
                timer_arm(&throttle->tick, TICK_INTERVAL);
        if (++throttle->disconnect_count <= BURST_THRESHOLD && TAILQ_EMPTY(&throttle->queue)) {
                run(entry);
                return;
        }
        *entry = (struct reclaim_entry){ .due_at = get_monotonic_time() + MAX_DELAY, .run = run };
        TAILQ_INSERT_TAIL(&throttle->queue, entry, link);
}
