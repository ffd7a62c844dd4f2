#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "broker/store/table.h"

struct store;
struct client_id;

/* The thread that releases the records of dead clients, and recycles retired records. */
struct reclaimer {
        pthread_t thread;
        sem_t wakeup;
        unsigned is_running;                      /* atomic */
        uint32_t dead_client_stack;               /* any thread pushes */
        bool is_being_swept[SEGMENT_MAX_CLIENTS]; /* by client index */
};

[[nodiscard]] int reclaimer_start(struct store *store);
void reclaimer_wake(struct reclaimer *reclaimer);
void reclaimer_stop(struct store *store); /* returns once all submitted clients are reclaimed */

/* Any thread, once for each client. Moves its sessions to SESSION_DRAINING, and revokes its leases. */
void reclaimer_submit_client(struct store *store, struct client_id client);
