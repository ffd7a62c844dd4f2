#pragma once

#include <ck_pr.h>

#include "common/segment.h"
#include "common/util.h"

/* A lock-free allocator for one array of records in the segment. A record goes from allocated to retired, and
 * becomes free again only after the reclaimer has waited for a grace period. */
struct table {
        struct shared_table *shared;
        char *records;
        size_t record_size;
        uint32_t capacity;
};

static inline struct record *table_get_record(const struct table *table, uint32_t index) {
        return (struct record *)(void *)(table->records + index * table->record_size);
}

static inline uint64_t table_get_state_word(const struct table *table, uint32_t index) {
        return ck_pr_load_64(&table_get_record(table, index)->state_word);
}

static inline uint32_t table_get_next(const struct table *table, uint32_t index) {
        return ck_pr_load_32(&table_get_record(table, index)->next_free);
}

/* Returns the index of a record that is zeroed after its header and still RECORD_FREE, or 0 if full. */
[[nodiscard]] uint32_t table_allocate(struct table *table, unsigned worker);

/* Makes an allocated record visible to other threads and processes. */
void table_publish(struct table *table, uint32_t index, uint32_t owner, unsigned state);

/* These set RECORD_DEAD and clear the owner. The first is for a record that no other thread can change. */
void table_mark_dead(struct table *table, uint32_t index, uint32_t generation);
[[nodiscard]] bool table_try_mark_dead(struct table *table, uint32_t index, uint64_t expected_word);

/* Pushes a record onto a stack linked by `next_free`. It has no ABA tag, so it must be popped as a whole. */
void table_push(struct table *table, uint32_t *stack, uint32_t index);

/* Increments the record's generation. No other thread may be able to change its state word. */
void table_retire(struct table *table, uint32_t index);

/* Reclaimer only: detaches the chain of retired records, and frees it after a grace period. */
[[nodiscard]] uint32_t table_detach_retired(struct table *table);
void table_recycle(struct table *table, uint32_t chain);
