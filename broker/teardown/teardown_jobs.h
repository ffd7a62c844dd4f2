#pragma once

#include "broker/teardown/journal.h"

/* Stores the teardown jobs and the open sessions that will need one, and mirrors both in the journal. This
 * module selects the next job; teardown.c decides when it runs. For the teardown queue's thread only. */

/* Each corresponds to a function of teardown.h. */
enum teardown_operation : uint8_t {
        TEARDOWN_ADD,
        TEARDOWN_REGISTER,
        TEARDOWN_UNREGISTER,
        TEARDOWN_RESOLVE_KEY, /* teardown_on_key_available() */
};

/* A dequeued job. It stays in the journal until teardown_jobs_complete(). The caller owns `key` and `id`. */
struct teardown_job {
        TAILQ_ENTRY(teardown_job) link;
        struct teardown_group *group;
        enum teardown_kind kind;
        struct key *key;
        struct buffer id;
        struct teardown_history {
                uint32_t created_at; /* Unix time in seconds */
                uint32_t failure_count;
        } history;
};

struct teardown_counts {
        size_t pending_count; /* jobs that are ready, in flight or waiting for a retry, and have their key */
        size_t retry_count;
        size_t unresolved_key_count;
};

[[nodiscard]] int teardown_jobs_open(const struct endpoint *endpoint, const struct loop *loop);
void teardown_jobs_close(void); /* unfinished jobs stay in the journal, for the next broker */
void teardown_jobs_flush(void);
struct teardown_counts teardown_jobs_get_counts(void);
[[nodiscard]] int teardown_jobs_apply(enum teardown_operation operation, enum teardown_kind kind,
                                      struct key *key, struct span id);

/* Selects keys round-robin, and last those whose latest attempt failed. Returns false if no job is ready. */
[[nodiscard]] bool teardown_jobs_dequeue(struct teardown_job *job);

/* A failed job waits for teardown_jobs_retry(), unless it has expired or has failed permanently too often. */
void teardown_jobs_complete(struct teardown_job *job, const char *error_message, bool is_permanent_failure);
void teardown_jobs_retry(void);
