#include "common/snapshot.h"

#include <string.h>

#include "common/util.h"

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_RELAXED)
constexpr int COPY_ATTEMPTS = 4;

typedef uint64_t aliased_word [[gnu::may_alias]];

/* Races with writers by design: the caller discards the copy if the generation has changed. */
[[gnu::no_sanitize("thread")]]
static void copy_words(aliased_word *destination, const volatile aliased_word *source, size_t size) {
        for (size_t i = 0; i < size / sizeof(*destination); i++)
                destination[i] = source[i];
}

/* A record whose generation changes during each of COPY_ATTEMPTS copies is reported as free. */
static void copy_record(struct record *copy, const struct record *record, size_t size) {
        for (int attempt = 0; attempt < COPY_ATTEMPTS; attempt++) {
                uint64_t state_word = __atomic_load_n(&record->state_word, __ATOMIC_ACQUIRE);

                if (state_word_get_state(state_word) == RECORD_FREE)
                        break;
                copy_words((aliased_word *)copy, (const aliased_word *)record, size);
                __atomic_thread_fence(__ATOMIC_ACQUIRE);
                if (state_word_get_generation(LOAD(record->state_word)) ==
                    state_word_get_generation(state_word)) {
                        copy->state_word = state_word;
                        return;
                }
        }
        memset(copy, 0, size);
}

static void *copy_table(const struct shared_table *table, const void *records, size_t record_size,
                        uint32_t capacity, uint32_t *end) {
        uint32_t last_index = LOAD(table->used_count);
        uint32_t count = MIN(last_index, capacity - 1) + 1;
        char *copies = calloc(count, record_size);

        if (!copies)
                return nullptr;
        for (size_t offset = record_size; offset < count * record_size; offset += record_size)
                copy_record((void *)(copies + offset), (const void *)((const char *)records + offset),
                            record_size);
        *end = count;
        return copies;
}

#define COPY_TABLE(table, records, end)                                                                      \
        copy_table(table, records, sizeof(*(records)), ARRAY_SIZE(records), end)

static uint32_t validate_index(uint32_t index, uint32_t end) {
        return index < end ? index : 0;
}

static void validate_owner(const struct snapshot *snapshot, struct record *record) {
        uint32_t owner = validate_index(state_word_get_owner(record->state_word), snapshot->clients_end);

        record->state_word = state_word_make(state_word_get_generation(record->state_word), owner,
                                             state_word_get_state(record->state_word));
}

static void validate_records(struct snapshot *snapshot) {
        for (uint32_t i = 1; i < snapshot->pools_end; i++) {
                struct shared_pool *pool = &snapshot->pools[i];

                pool->name[sizeof(pool->name) - 1] = '\0';
                pool->key_difference[sizeof(pool->key_difference) - 1] = '\0';
                pool->first_session = validate_index(pool->first_session, snapshot->sessions_end);
        }
        for (uint32_t i = 1; i < snapshot->sessions_end; i++) {
                struct shared_session *session = &snapshot->sessions[i];

                validate_owner(snapshot, &session->record);
                session->pool = validate_index(session->pool, snapshot->pools_end);
                session->next_in_pool = validate_index(session->next_in_pool, snapshot->sessions_end);
        }
        for (uint32_t i = 1; i < snapshot->leases_end; i++) {
                struct shared_lease *lease = &snapshot->leases[i];

                validate_owner(snapshot, &lease->record);
                lease->pool = validate_index(lease->pool, snapshot->pools_end);
                lease->session = validate_index(lease->session, snapshot->sessions_end);
        }
}

int snapshot_take(struct snapshot *snapshot, const struct segment *segment) {
        *snapshot = (struct snapshot){
                .created_at = segment->created_at,
                .broker_pid = segment->broker_pid,
                .worker_count = segment->worker_count,
                .max_sessions = LOAD(segment->max_sessions),
                .pending_teardown_count = LOAD(segment->pending_teardown_count),
                .completed_teardown_count = LOAD(segment->completed_teardown_count),
                .teardown_failure_count = LOAD(segment->teardown_failure_count),
                .dropped_log_line_count = LOAD(segment->dropped_log_line_count),
        };
        aliased_word *sums = (aliased_word *)&snapshot->counters;
        for (size_t worker = 0; worker < SEGMENT_MAX_WORKERS; worker++)
                for (size_t i = 0; i < sizeof(snapshot->counters) / sizeof(*sums); i++)
                        sums[i] += LOAD(((const aliased_word *)&segment->counters[worker])[i]);

        /* A record is created after those that it refers to, so it is copied before them. */
        snapshot->leases = COPY_TABLE(&segment->lease_table, segment->leases, &snapshot->leases_end);
        snapshot->sessions = COPY_TABLE(&segment->session_table, segment->sessions, &snapshot->sessions_end);
        snapshot->pools = COPY_TABLE(&segment->pool_table, segment->pools, &snapshot->pools_end);
        snapshot->clients = COPY_TABLE(&segment->client_table, segment->clients, &snapshot->clients_end);
        if (!snapshot->leases || !snapshot->sessions || !snapshot->pools || !snapshot->clients)
                return -ENOMEM;

        validate_records(snapshot);
        snapshot->taken_at = get_monotonic_time();
        return 0;
}

void snapshot_deinit(struct snapshot *snapshot) {
        free(snapshot->clients);
        free(snapshot->pools);
        free(snapshot->sessions);
        free(snapshot->leases);
        *snapshot = (struct snapshot){};
}

uint32_t snapshot_count_clients(const struct snapshot *snapshot) {
        uint32_t count = 0;

        for (uint32_t i = 1; i < snapshot->clients_end; i++)
                count += record_is_live(&snapshot->clients[i].record);
        return count;
}

uint64_t latency_get_bound(unsigned bucket) {
        return bucket < SEGMENT_LATENCY_BUCKETS - 1 ? MICROSECOND << bucket : TIMEOUT_INFINITE;
}

uint64_t latency_get_percentile(const uint64_t buckets[SEGMENT_LATENCY_BUCKETS], unsigned percent) {
        uint64_t total = 0, cumulative_count = 0;

        for (unsigned i = 0; i < SEGMENT_LATENCY_BUCKETS; i++)
                total += buckets[i];
        for (unsigned i = 0; i < SEGMENT_LATENCY_BUCKETS; i++) {
                cumulative_count += buckets[i];
                if (cumulative_count > 0 && cumulative_count * 100 >= total * percent)
                        return latency_get_bound(i);
        }
        return 0;
}
