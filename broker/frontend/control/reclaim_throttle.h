#pragma once

#include "broker/base/loop.h"

/*
 * Rate-limits the reclamation of dead clients. A burst of exits saturates the CPUs, and the scheduler then
 * delays any thread that runs, along with the live requests on that thread. So up to BURST_THRESHOLD
 * disconnects per tick are reclaimed at once. Above that, reclamation waits BURST_COOLDOWN, then handles
 * BATCH_SIZE clients per tick.
 */
struct reclaim_throttle {
        TAILQ_HEAD(, reclaim_entry) queue;
        struct timer tick;
        unsigned disconnect_count; /* since the last tick */
        uint64_t resume_at;
};

struct reclaim_entry {
        TAILQ_ENTRY(reclaim_entry) link;
        uint64_t due_at;
        void (*run)(struct reclaim_entry *entry);
};

void reclaim_throttle_init(struct reclaim_throttle *throttle, struct loop *loop);
void reclaim_throttle_deinit(struct reclaim_throttle *throttle); /* does not run the queued entries */

/* Calls `run` within MAX_DELAY (1 s), possibly before returning. */
void reclaim_throttle_submit(struct reclaim_throttle *throttle, struct reclaim_entry *entry,
                             void (*run)(struct reclaim_entry *entry));
