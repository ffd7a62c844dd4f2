#pragma once

#include "broker/base/loop.h"
#include "broker/teardown/journal_format.h"
#include "common/endpoint.h"
#include "common/segment.h"

/* The persistent queue for cleanup that can block or fail. It runs on a loop that handles no requests. */

constexpr unsigned TEARDOWN_MAX_IN_FLIGHT = 8;

struct teardown_attempt;

/* Starts one attempt on the queue's loop, and calls teardown_finish() there, immediately or within `timeout`.
 * `key` and `id` are valid until that call. */
typedef void (*teardown_handler)(struct teardown_attempt *attempt, struct loop *loop, struct key *key,
                                 struct span id, uint64_t timeout);

void teardown_finish(struct teardown_attempt *attempt, const char *error_message); /* nullptr on success */

/* Call it before teardown_finish() if a retry is unlikely to succeed. The job then gets few retries. */
void teardown_mark_permanent_failure(struct teardown_attempt *attempt);

/* Call it before `loop` runs. Loads the journal. The queue maintains the teardown counters in `segment`. */
[[nodiscard]] int teardown_start(struct loop *loop, const struct endpoint *endpoint, struct segment *segment,
                                 const teardown_handler handlers[TEARDOWN_KIND_COUNT],
                                 struct buffer *error_message);

/* The queue stops once no attempt is in flight, or after 1 s. Unfinished jobs stay in the journal. */
void teardown_request_stop(void);
void teardown_stop(void); /* requests the stop and waits for it, so `loop` must run on another thread */

/* The functions below are thread-safe and never block. An `id` is not empty, and contains no newline. */
void teardown_add(enum teardown_kind kind, struct key *key, struct span id);

/* Journals an open session, so that the next broker tears it down if this one crashes. The caller later
 * passes the same arguments to teardown_add() or teardown_unregister(). */
void teardown_register(enum teardown_kind kind, struct key *key, struct span id);
void teardown_unregister(enum teardown_kind kind, struct key *key, struct span id);

/* A pool was opened for `key`, so the jobs from the journal that need its credentials can run. */
void teardown_on_key_available(struct key *key);
