#pragma once

#include "common/segment.h"

/*
 * A private copy of a live segment. Each record is consistent, but records are copied one at a time, so
 * different records may reflect slightly different times.
 *
 * Records keep their indexes. Record 0 and free records are zeroed, every index in a record is within its
 * table, and every string is null-terminated, so a reader needs no validation.
 */
struct snapshot {
        uint64_t taken_at;
        uint64_t created_at;
        uint32_t broker_pid;
        uint32_t worker_count;
        uint32_t max_sessions;
        uint32_t pending_teardown_count;
        uint64_t completed_teardown_count;
        uint64_t teardown_failure_count;
        uint64_t dropped_log_line_count;
        struct shared_counters counters; /* summed over the workers */

        struct shared_client *clients;
        struct shared_pool *pools;
        struct shared_session *sessions;
        struct shared_lease *leases;
        uint32_t clients_end, pools_end, sessions_end, leases_end; /* one past the last index */
};

/* Never waits for a writer. Returns 0 or -ENOMEM. `snapshot` needs snapshot_deinit() in either case. */
[[nodiscard]] int snapshot_take(struct snapshot *snapshot, const struct segment *segment);
void snapshot_deinit(struct snapshot *snapshot);

static inline bool record_is_used(const struct record *record) {
        return state_word_get_state(record->state_word) != RECORD_FREE;
}

static inline bool record_is_live(const struct record *record) {
        return state_word_get_state(record->state_word) == RECORD_LIVE;
}

uint32_t snapshot_count_clients(const struct snapshot *snapshot);

/* The upper bound of a latency bucket: TIMEOUT_INFINITE for the last. */
uint64_t latency_get_bound(unsigned bucket);

/* The upper bound of the bucket that contains the percentile, or 0 if the histogram is empty. */
uint64_t latency_get_percentile(const uint64_t buckets[SEGMENT_LATENCY_BUCKETS], unsigned percent);
