/*
 * The reclaimer does no I/O: the home workers cancel requests and close sessions.
 *
 * A worker grants in two steps, inside one epoch section: it checks that the client is alive, then sets the
 * client as the owner in a state word. If the client dies between the steps, an immediate sweep could visit
 * the record before its owner is set, and leak it. So the client is marked dead first, and swept one grace
 * period later. By then each section that saw the client alive has ended, and the sweep sees the owner that
 * it set; each later section sees the mark and grants nothing.
 */
#include "broker/store/reclaimer.h"

#include "broker/store/slot_state.h"
#include "broker/store/store.h"

/* Sections are short, so the thread of an open one has probably been preempted. Spinning would delay it. */
static void yield_to_readers(ck_epoch_t *, ck_epoch_record_t *, void *) {
        nanosleep(&(struct timespec){ .tv_nsec = 20 * MICROSECOND }, nullptr);
}

static void sweep_sessions(struct store *store, const bool *is_being_swept) {
        uint32_t used_count = ck_pr_load_32(&store->sessions.shared->used_count);

        for (uint32_t i = 1; i <= used_count; i++) {
                struct shared_session *slot = &store->segment->sessions[i];
                uint64_t word = ck_pr_load_64(&slot->record.state_word);

                /* If the compare-and-swap fails, the home worker has already released the session. */
                if (is_being_swept[state_word_get_owner(word)])
                        slot_compare_exchange(slot, word, SLOT_RELEASE, 0);
        }
}

static void sweep_leases(struct store *store, const bool *is_being_swept) {
        uint32_t used_count = ck_pr_load_32(&store->leases.shared->used_count);

        for (uint32_t i = 1; i <= used_count; i++) {
                uint64_t word = ck_pr_load_64(&store->segment->leases[i].record.state_word);

                if (is_being_swept[state_word_get_owner(word)] &&
                    table_try_mark_dead(&store->leases, i, word))
                        record_ref_revoke(&store->lease_refs[i]);
        }
}

/* Scans each table once for the whole chain of dead clients, then retires their records. */
static void sweep_clients(struct store *store, bool *is_being_swept, uint32_t chain) {
        for (uint32_t i = chain; i != 0; i = table_get_next(&store->clients, i))
                is_being_swept[i] = true;
        sweep_sessions(store, is_being_swept);
        sweep_leases(store, is_being_swept);
        for (uint32_t i = chain, next; i != 0; i = next) {
                next = table_get_next(&store->clients, i);
                is_being_swept[i] = false;
                table_retire(&store->clients, i);
        }
}

static void reclaim_records(struct store *store) {
        struct table *tables[] = { &store->clients, &store->pools, &store->sessions, &store->leases };
        uint32_t retired[ARRAY_SIZE(tables)];

        /* Detach first: the grace period covers only the records that were marked before it began. */
        uint32_t dead_clients = ck_pr_fas_32(&store->reclaimer.dead_client_stack, 0);
        for (size_t i = 0; i < ARRAY_SIZE(tables); i++)
                retired[i] = table_detach_retired(tables[i]);

        ck_epoch_synchronize_wait(&store->epoch, yield_to_readers, nullptr);

        if (dead_clients != 0)
                sweep_clients(store, store->reclaimer.is_being_swept, dead_clients);
        for (size_t i = 0; i < ARRAY_SIZE(tables); i++)
                table_recycle(tables[i], retired[i]);
}

static void *run_thread(void *context) {
        struct store *store = context;

        for (bool is_last = false; !is_last;) {
                sem_wait(&store->reclaimer.wakeup);
                while (sem_trywait(&store->reclaimer.wakeup) == 0)
                        continue;
                is_last = !ck_pr_load_uint(&store->reclaimer.is_running);
                reclaim_records(store);
        }
        return nullptr;
}

int reclaimer_start(struct store *store) {
        sem_init(&store->reclaimer.wakeup, 0, 0);

        int error = pthread_create(&store->reclaimer.thread, nullptr, run_thread, store);
        if (error)
                return -error;
        ck_pr_store_uint(&store->reclaimer.is_running, 1); /* the thread reads it only after a wakeup */
        pthread_setname_np(store->reclaimer.thread, "reclaimer");
        return 0;
}

void reclaimer_stop(struct store *store) {
        if (!ck_pr_fas_uint(&store->reclaimer.is_running, 0))
                return;
        reclaimer_wake(&store->reclaimer);
        pthread_join(store->reclaimer.thread, nullptr);
}

void reclaimer_wake(struct reclaimer *reclaimer) {
        sem_post(&reclaimer->wakeup);
}

void reclaimer_submit_client(struct store *store, struct client_id client) {
        table_mark_dead(&store->clients, client.index, client.generation);
        table_push(&store->clients, &store->reclaimer.dead_client_stack, client.index);
        reclaimer_wake(&store->reclaimer);
}
