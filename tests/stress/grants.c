/*
 * Races grants against client deaths on the real store and reclaimer, and checks that no record is leaked.
 *
 * Workers repeatedly grant sessions and leases to the current client, while the main thread registers a new
 * client and submits the previous one to the reclaimer. After the sweep, that client must own no record.
 *
 * Usage: grants [DEATHS]
 */
#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>

#include "broker/store/reclaimer.h"
#include "broker/store/slot.h"

constexpr int WORKER_COUNT = 2;
constexpr int SESSIONS_PER_WORKER = 8;
constexpr uint64_t STALL_DURATION = 200 * MICROSECOND;

/* A session and a lease, which a worker grants repeatedly. */
struct held_session {
        struct store_worker *store_worker;
        struct record_ref session;
        struct record_ref lease;
        struct client_id client;
        bool has_session;
        bool has_lease;
};

struct worker {
        struct task task;
        struct store_worker *store_worker;
        pthread_t thread;
        uint32_t pool;
        struct held_session held_sessions[SESSIONS_PER_WORKER];
        uint64_t grant_count;
        uint64_t leaked_count;
};

static _Atomic uint64_t current_client;
static atomic_bool is_stopping;
static sem_t stalled, reported;
static struct worker workers[WORKER_COUNT];

static struct client_id load_client(void) {
        uint64_t packed = atomic_load(&current_client);

        return (struct client_id){ (uint32_t)packed, (uint32_t)(packed >> 32) };
}

/* The reclaimer increments a client's generation only after the sweep. */
static bool is_swept(const struct store *store, struct client_id client) {
        return state_word_get_generation(ck_pr_load_64(
                       &store->segment->clients[client.index].record.state_word)) != client.generation;
}

static void on_lease_revoked(struct task *revocation_task) {
        struct held_session *held = CONTAINER_OF(revocation_task, struct held_session, lease.revocation_task);

        slot_destroy_lease(held->store_worker, &held->lease);
        held->has_lease = false;
}

/* After the sweep, counts each record that the dead client still owns as leaked, and releases it. */
static void check_reclaimed(struct worker *worker, struct held_session *held) {
        struct store_worker *store_worker = worker->store_worker;

        if (!is_swept(store_worker->store, held->client))
                return;
        if (held->has_session) {
                worker->leaked_count += slot_apply(store_worker, held->session.index, SLOT_RELEASE);
                INVARIANT(slot_apply(store_worker, held->session.index, SLOT_MARK_IDLE));
                held->has_session = false;
        }
        if (held->has_lease && slot_end_lease(store_worker, &held->lease)) {
                worker->leaked_count++;
                on_lease_revoked(&held->lease.revocation_task);
        }
}

static void grant_session(struct worker *worker, struct held_session *held) {
        struct store_worker *store_worker = worker->store_worker;

        held->client = load_client();
        held->has_lease = slot_open_lease(store_worker, worker->pool, held->client, &held->lease) == 0;
        held->has_session = slot_grant(store_worker, held->session.index, held->client) == 0;
        worker->grant_count += held->has_lease + held->has_session;
}

/* Releases the records of a live client. If the client dies meanwhile, this races with the sweep. */
static void release_session(struct worker *worker, struct held_session *held) {
        struct store_worker *store_worker = worker->store_worker;

        if (!store_is_alive(store_worker->store, held->client))
                return;
        if (held->has_session) {
                slot_apply(store_worker, held->session.index, SLOT_RELEASE);
                INVARIANT(slot_apply(store_worker, held->session.index, SLOT_MARK_IDLE));
                held->has_session = false;
        }
        if (held->has_lease && slot_end_lease(store_worker, &held->lease))
                on_lease_revoked(&held->lease.revocation_task);
}

static void on_round(struct task *task) {
        struct worker *worker = CONTAINER_OF(task, struct worker, task);
        bool should_stop = atomic_load(&is_stopping), has_grants = false;

        for (int i = 0; i < 1024 * SESSIONS_PER_WORKER; i++) {
                struct held_session *held = &worker->held_sessions[i % SESSIONS_PER_WORKER];

                if (held->has_session || held->has_lease) {
                        release_session(worker, held);
                        check_reclaimed(worker, held);
                } else if (!should_stop) {
                        grant_session(worker, held);
                }
        }
        for (int i = 0; i < SESSIONS_PER_WORKER; i++)
                has_grants |= worker->held_sessions[i].has_session || worker->held_sessions[i].has_lease;
        if (should_stop && !has_grants)
                sem_post(&reported);
        else
                loop_post(worker->store_worker->loop, task, on_round);
}

static void on_start(struct task *task) {
        CONTAINER_OF(task, struct worker, task)->thread = pthread_self();
        sem_post(&reported);
        on_round(task);
}

static void worker_init(struct worker *worker, struct store_worker *store_worker) {
        *worker = (struct worker){ .store_worker = store_worker,
                                   .pool = store_allocate(store_worker->store, &store_worker->store->pools,
                                                          store_worker->index) };
        for (int i = 0; i < SESSIONS_PER_WORKER; i++) {
                struct held_session *held = &worker->held_sessions[i];

                held->store_worker = store_worker;
                held->lease.on_revoked = on_lease_revoked;
                INVARIANT(slot_create(store_worker, worker->pool, &held->session) == 0);
                INVARIANT(slot_apply(store_worker, held->session.index, SLOT_MARK_SPARE));
        }
}

static void register_next_client(struct store *store) {
        struct client_id client;

        while (store_register_client(store, 1, 0, &client) < 0)
                sched_yield();
        atomic_store(&current_client, (uint64_t)client.generation << 32 | client.index);
}

/* Simulates preemption at an arbitrary instruction, for long enough that a sweep could complete. */
static void on_stall_signal(int) {
        int saved_errno = errno;

        sem_post(&stalled);
        nanosleep(&(struct timespec){ .tv_nsec = STALL_DURATION }, nullptr);
        errno = saved_errno;
}

static void kill_clients(struct store *store, uint64_t death_count) {
        sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = on_stall_signal, .sa_flags = SA_RESTART },
                  nullptr);
        for (uint64_t i = 0; i < death_count; i++) {
                struct client_id client = load_client();

                pthread_kill(workers[i % WORKER_COUNT].thread, SIGUSR1);
                sem_wait(&stalled);
                register_next_client(store);
                reclaimer_submit_client(store, client);
                nanosleep(&(struct timespec){ .tv_nsec = STALL_DURATION }, nullptr);
        }
        atomic_store(&is_stopping, true);
}

int main(int argc, char **argv) {
        uint64_t death_count = argc > 1 ? strtoull(argv[1], nullptr, 10) : 1000, grant_count = 0,
                 leaked_count = 0;
        struct loop *loops[WORKER_COUNT];
        struct store *store;

        sem_init(&stalled, 0, 0);
        sem_init(&reported, 0, 0);
        for (int i = 0; i < WORKER_COUNT; i++)
                INVARIANT(loop_new(&loops[i]) == 0);
        INVARIANT(store_new(&store, loops, WORKER_COUNT, WORKER_COUNT * SESSIONS_PER_WORKER) == 0);
        register_next_client(store);
        for (int i = 0; i < WORKER_COUNT; i++) {
                worker_init(&workers[i], &store->workers[i]);
                loop_post(loops[i], &workers[i].task, on_start);
                INVARIANT(loop_start(loops[i], "worker") == 0);
                sem_wait(&reported);
        }

        kill_clients(store, death_count);
        for (int i = 0; i < WORKER_COUNT; i++)
                sem_wait(&reported);
        reclaimer_stop(store);
        for (int i = 0; i < WORKER_COUNT; i++) {
                loop_join(loops[i]);
                loop_free(loops[i]);
                grant_count += workers[i].grant_count;
                leaked_count += workers[i].leaked_count;
        }
        store_free(store);
        printf("%" PRIu64 " deaths, %" PRIu64 " grants, %" PRIu64 " leaked\n", death_count, grant_count,
               leaked_count);
        return leaked_count > 0 || grant_count == 0;
}
