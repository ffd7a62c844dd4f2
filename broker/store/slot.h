#pragma once

#include "broker/store/slot_state.h"
#include "broker/store/store.h"

/* Session slots and lease records: the lock-free part of a pool. Only the home worker calls these. */

/* The functions that return int return 0 or one of these. */
enum {
        SLOT_E_FULL = 1,
        SLOT_E_CLIENT_DEAD,
        SLOT_E_CONFLICT, /* the slot's current state does not allow the transition */
};

static inline uint64_t slot_get_state_word(const struct store *store, uint32_t index) {
        return ck_pr_load_64(&store->segment->sessions[index].record.state_word);
}

/* Only slot_create() enforces the segment's `max_sessions`. */
[[nodiscard]] int slot_create(struct store_worker *worker, uint32_t pool, struct record_ref *ref);
[[nodiscard]] int slot_create_above_cap(struct store_worker *worker, uint32_t pool, struct record_ref *ref);
void slot_destroy(struct store_worker *worker, struct record_ref *ref);

[[nodiscard]] int slot_grant(struct store_worker *worker, uint32_t index, struct client_id client);
bool slot_apply(struct store_worker *worker, uint32_t index, enum slot_event event); /* false if illegal */

/* Revokes the least recently used unused session of any worker, unless `needed_count` are already closing. */
void slot_evict_lru(struct store_worker *worker, uint32_t needed_count);

[[nodiscard]] int slot_open_lease(struct store_worker *worker, uint32_t pool, struct client_id client,
                                  struct record_ref *ref);
bool slot_end_lease(struct store_worker *worker, const struct record_ref *ref);     /* false if revoked */
void slot_destroy_lease(struct store_worker *worker, const struct record_ref *ref); /* if ended or revoked */
