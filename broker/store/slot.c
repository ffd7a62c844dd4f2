#include "broker/store/slot.h"

static bool apply_transition(struct store *store, uint32_t index, enum slot_event event, uint32_t owner) {
        for (;;) {
                uint64_t state_word = slot_get_state_word(store, index);

                if (!slot_is_event_allowed(state_word, event))
                        return false;
                if (slot_compare_exchange(&store->segment->sessions[index], state_word, event, owner))
                        return true;
        }
}

bool slot_apply(struct store_worker *worker, uint32_t index, enum slot_event event) {
        return apply_transition(worker->store, index, event, 0);
}

static void begin_epoch_section(struct store_worker *worker) {
        ck_epoch_begin(&worker->epoch, nullptr);
        ck_pr_fence_load(); /* packaged versions of ck omit this fence on weakly ordered CPUs */
}

/* reclaimer.c explains why the liveness check and the transition must be in one epoch section. */
int slot_grant(struct store_worker *worker, uint32_t index, struct client_id client) {
        int r = SLOT_E_CLIENT_DEAD;

        begin_epoch_section(worker);
        if (store_is_alive(worker->store, client))
                r = apply_transition(worker->store, index, SLOT_GRANT, client.index) ? 0 : SLOT_E_CONFLICT;
        ck_epoch_end(&worker->epoch, nullptr);
        return r;
}

/* Allocates a record for `ref`, and stores `ref` in `refs` at its index. Returns false if `table` is full. */
static bool allocate_ref(struct store_worker *worker, struct table *table, struct record_ref **refs,
                         struct record_ref *ref) {
        ref->loop = worker->loop;
        ref->index = store_allocate(worker->store, table, worker->index);
        if (ref->index != 0)
                refs[ref->index] = ref;
        return ref->index != 0;
}

/* The caller has incremented `session_count`. This function decrements it on failure. */
static int publish_slot(struct store_worker *worker, uint32_t pool, struct record_ref *ref) {
        struct store *store = worker->store;
        struct segment *segment = store->segment;

        if (!allocate_ref(worker, &store->sessions, store->session_refs, ref)) {
                ck_pr_dec_32(&segment->session_count);
                return SLOT_E_FULL;
        }

        struct shared_session *session = &segment->sessions[ref->index];
        session->created_at = session->idle_started_at = loop_get_time(worker->loop);
        session->pool = pool;
        session->next_in_pool = segment->pools[pool].first_session;
        table_publish(&store->sessions, ref->index, 0, SESSION_STARTING);
        ck_pr_store_32(&segment->pools[pool].first_session, ref->index);
        return 0;
}

int slot_create(struct store_worker *worker, uint32_t pool, struct record_ref *ref) {
        struct segment *segment = worker->store->segment;
        uint32_t count = ck_pr_load_32(&segment->session_count);

        while (count < segment->max_sessions)
                if (ck_pr_cas_32_value(&segment->session_count, count, count + 1, &count))
                        return publish_slot(worker, pool, ref);
        return SLOT_E_FULL;
}

int slot_create_above_cap(struct store_worker *worker, uint32_t pool, struct record_ref *ref) {
        ck_pr_inc_32(&worker->store->segment->session_count);
        return publish_slot(worker, pool, ref);
}

void slot_destroy(struct store_worker *worker, struct record_ref *ref) {
        struct store *store = worker->store;
        struct segment *segment = store->segment;
        const struct shared_session *session = &segment->sessions[ref->index];
        uint32_t *link = &segment->pools[session->pool].first_session;

        INVARIANT(state_word_get_state(slot_get_state_word(store, ref->index)) == SESSION_CLOSING);
        while (*link != ref->index)
                link = &segment->sessions[*link].next_in_pool;
        ck_pr_store_32(link, session->next_in_pool);
        store_retire(store, &store->sessions, ref->index);
        ck_pr_dec_32(&segment->session_count);
}

struct victim {
        uint32_t index; /* 0 if no session can be evicted */
        uint64_t state_word;
        uint64_t rank; /* the lowest is evicted first */
};

/* Returns the number of sessions that are closing. */
static uint32_t find_victim(const struct store *store, struct victim *victim) {
        uint32_t used_count = ck_pr_load_32(&store->sessions.shared->used_count), closing_count = 0;

        *victim = (struct victim){ .rank = UINT64_MAX };
        for (uint32_t i = 1; i <= used_count; i++) {
                uint64_t state_word = slot_get_state_word(store, i);

                closing_count += state_word_get_state(state_word) == SESSION_CLOSING;
                if (!slot_is_event_allowed(state_word, SLOT_EVICT))
                        continue;

                /* A scope's session contains client state, so it is evicted last. */
                uint64_t rank = ck_pr_load_64(&store->segment->sessions[i].idle_started_at) |
                                (uint64_t)(state_word_get_state(state_word) == SESSION_HELD) << 63;
                if (rank < victim->rank)
                        *victim = (struct victim){ i, state_word, rank };
        }
        return closing_count;
}

void slot_evict_lru(struct store_worker *worker, uint32_t needed_count) {
        struct store *store = worker->store;
        struct victim victim;

        /* The epoch section prevents the reuse of other workers' records during the scan. */
        begin_epoch_section(worker);
        while (find_victim(store, &victim) < needed_count && victim.index != 0) {
                if (slot_compare_exchange(&store->segment->sessions[victim.index], victim.state_word,
                                          SLOT_EVICT, 0)) {
                        record_ref_revoke(&store->session_refs[victim.index]);
                        break;
                }
        }
        ck_epoch_end(&worker->epoch, nullptr);
}

int slot_open_lease(struct store_worker *worker, uint32_t pool, struct client_id client,
                    struct record_ref *ref) {
        struct store *store = worker->store;
        int r = 0;

        begin_epoch_section(worker);
        if (!store_is_alive(store, client)) {
                r = SLOT_E_CLIENT_DEAD;
        } else if (!allocate_ref(worker, &store->leases, store->lease_refs, ref)) {
                r = SLOT_E_FULL;
        } else {
                store->segment->leases[ref->index].created_at = loop_get_time(worker->loop);
                store->segment->leases[ref->index].pool = pool;
                table_publish(&store->leases, ref->index, client.index, RECORD_LIVE);
        }
        ck_epoch_end(&worker->epoch, nullptr);
        return r;
}

bool slot_end_lease(struct store_worker *worker, const struct record_ref *ref) {
        struct table *leases = &worker->store->leases;
        uint64_t state_word = table_get_state_word(leases, ref->index);

        return state_word_get_state(state_word) == RECORD_LIVE &&
               table_try_mark_dead(leases, ref->index, state_word);
}

void slot_destroy_lease(struct store_worker *worker, const struct record_ref *ref) {
        store_retire(worker->store, &worker->store->leases, ref->index);
}
