#pragma once

#include <ck_epoch.h>

#include "broker/base/loop.h"
#include "broker/store/reclaimer.h"

/* Owns the shared segment, its record tables, and the private data that refers to records. */

/* One generation of a client record. */
struct client_id {
        uint32_t index;
        uint32_t generation;
};

/* A worker's reference to a lease or session record. Another thread can revoke it with a compare-and-swap on
 * the state word. That thread then posts `on_revoked`, and the reference must stay valid until it has run. */
struct record_ref {
        struct task revocation_task;
        void (*on_revoked)(struct task *revocation_task);
        struct loop *loop;
        uint32_t index;
};

/* For the thread whose compare-and-swap succeeded. `entry` is in `session_refs` or `lease_refs`. */
static inline void record_ref_revoke(struct record_ref *const *entry) {
        ck_pr_fence_acquire();
        loop_post((*entry)->loop, &(*entry)->revocation_task, (*entry)->on_revoked);
}

/* One worker's access to the store. */
struct store_worker {
        ck_epoch_record_t epoch;
        struct store *store;
        struct loop *loop;
        struct shared_counters *counters;
        unsigned index;
};

struct store {
        ck_epoch_t epoch;
        struct store_worker workers[SEGMENT_MAX_WORKERS];
        struct segment *segment;
        int fd;
        struct table clients, pools, sessions, leases;

        /* By record index. An entry is set before its record is published. */
        struct record_ref *session_refs[SEGMENT_MAX_SESSIONS];
        struct record_ref *lease_refs[SEGMENT_MAX_LEASES];

        struct reclaimer reclaimer;
        unsigned retired_count; /* any thread */
};

/* `loops` has one element for each worker. Starts the reclaimer. */
[[nodiscard]] int store_new(struct store **out, struct loop *const *loops, unsigned worker_count,
                            uint32_t max_sessions);
struct store *store_free(struct store *store);

/* Returns the index of a new record, or 0 if `table` is full. */
[[nodiscard]] uint32_t store_allocate(struct store *store, struct table *table, unsigned worker);
void store_retire(struct store *store, struct table *table, uint32_t index);

/* Returns 0 or -ENOSPC. */
[[nodiscard]] int store_register_client(struct store *store, pid_t pid, pid_t host_pid,
                                        struct client_id *out);
void store_mark_dead(struct store *store, struct client_id client); /* until reclaimer_submit_client() */
bool store_is_alive(const struct store *store, struct client_id client);

/* For a counter that one thread writes and any thread may read. */
static inline void counter_add(uint64_t *counter, uint64_t amount) {
        ck_pr_store_64(counter, *counter + amount);
}
