#include "broker/store/table.h"

#include <string.h>

/* Each change of the free stack increments a tag in `free_top`, against the ABA problem: if a record is
 * popped and pushed again after pop_free_record() read its `next_free`, the compare-and-swap fails. */
static uint64_t make_next_top(uint64_t top, uint32_t index) {
        return ((top >> 32) + 1) << 32 | index;
}

static uint32_t pop_free_record(struct table *table) {
        uint64_t top = ck_pr_load_64(&table->shared->free_top);

        while ((uint32_t)top != 0) {
                ck_pr_fence_load();
                uint32_t next = table_get_next(table, (uint32_t)top);
                if (ck_pr_cas_64_value(&table->shared->free_top, top, make_next_top(top, next), &top))
                        break;
        }
        return (uint32_t)top;
}

static uint32_t allocate_unused_record(struct table *table) {
        uint32_t used_count = ck_pr_load_32(&table->shared->used_count);

        while (used_count + 1 < table->capacity)
                if (ck_pr_cas_32_value(&table->shared->used_count, used_count, used_count + 1, &used_count))
                        return used_count + 1;
        return 0;
}

uint32_t table_allocate(struct table *table, unsigned worker) {
        uint32_t index = pop_free_record(table) ?: allocate_unused_record(table);

        if (index == 0)
                return 0;

        struct record *record = table_get_record(table, index);
        ck_pr_fence_acquire();
        record->worker = worker;
        memset(record + 1, 0, table->record_size - sizeof(*record));
        return index;
}

void table_publish(struct table *table, uint32_t index, uint32_t owner, unsigned state) {
        uint64_t *word = &table_get_record(table, index)->state_word;

        ck_pr_fence_release();
        ck_pr_store_64(word, state_word_make(state_word_get_generation(ck_pr_load_64(word)), owner, state));
}

void table_mark_dead(struct table *table, uint32_t index, uint32_t generation) {
        INVARIANT(state_word_get_generation(table_get_state_word(table, index)) == generation);
        ck_pr_store_64(&table_get_record(table, index)->state_word,
                       state_word_make(generation, 0, RECORD_DEAD));
}

bool table_try_mark_dead(struct table *table, uint32_t index, uint64_t expected_word) {
        return ck_pr_cas_64(&table_get_record(table, index)->state_word, expected_word,
                            state_word_make(state_word_get_generation(expected_word), 0, RECORD_DEAD));
}

void table_push(struct table *table, uint32_t *stack, uint32_t index) {
        uint32_t top = ck_pr_load_32(stack);

        do {
                ck_pr_store_32(&table_get_record(table, index)->next_free, top);
                ck_pr_fence_release();
        } while (!ck_pr_cas_32_value(stack, top, index, &top));
}

void table_retire(struct table *table, uint32_t index) {
        uint32_t generation = state_word_get_generation(table_get_state_word(table, index));

        ck_pr_store_64(&table_get_record(table, index)->state_word,
                       state_word_make(generation + 1, 0, RECORD_FREE));
        table_push(table, &table->shared->retired_top, index);
}

uint32_t table_detach_retired(struct table *table) {
        uint32_t chain = ck_pr_fas_32(&table->shared->retired_top, 0);

        ck_pr_fence_acquire();
        return chain;
}

void table_recycle(struct table *table, uint32_t chain) {
        if (chain == 0)
                return;

        struct record *last = table_get_record(table, chain);
        for (uint32_t next; (next = ck_pr_load_32(&last->next_free)) != 0;)
                last = table_get_record(table, next);

        uint64_t top = ck_pr_load_64(&table->shared->free_top);
        do {
                ck_pr_store_32(&last->next_free, (uint32_t)top);
                ck_pr_fence_release();
        } while (!ck_pr_cas_64_value(&table->shared->free_top, top, make_next_top(top, chain), &top));
}
