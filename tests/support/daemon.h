#pragma once

/* Starts and stops mcpoold, and reads its log and its shared segment. */

#include <sys/types.h>

#include "common/segment.h"
#include "tests/support/assertions.h"

/*
 * Starts mcpoold on the sandbox's socket, unless `flags` names another. Unless the test stops or kills it
 * with these functions, it must still run at the test's end, exit 0 on SIGTERM and leave no process.
 */

pid_t daemon_start(const char *flags, ...) PRINTF_LIKE(1); /* returns once it accepts clients */
/* `prelude` is shell text that runs first, such as "ulimit -n 256". */
pid_t daemon_start_after(const char *prelude, const char *flags);
int daemon_stop(pid_t pid); /* sends SIGTERM; returns the exit status */
void daemon_kill(pid_t pid);
int daemon_wait(pid_t pid); /* waits for it to exit; returns the exit status */
bool daemon_stop_all(void); /* for sandbox_close() */

/* The remaining functions inspect the broker at MCPOOL_SOCKET, even if a client started it. */
pid_t daemon_get_pid(void);
const char *daemon_read_log(void);
const struct segment *daemon_get_segment(void);

int count_clients(void);
int count_live_clients(void); /* excludes dead clients that are not reclaimed yet */
int count_pools(void);
int count_leases(void);
int count_waiters(void);
int count_sessions(void); /* in any state */
int count_sessions_in(enum session_state expected);

/*
 * Stops the keeper of `server` with SIGSTOP and returns its pid. Until it gets SIGCONT, it neither reports
 * the server's exit nor terminates the server at the end of the grace period.
 */
pid_t keeper_suspend(pid_t server);

enum session_state get_session_state(pid_t pid); /* SESSION_FREE if no session has that process */

/* A field of struct shared_counters, summed over the workers: COUNTER(close_count[CLOSE_EVICTED]). */
#define COUNTER(field) sum_counter(offsetof(struct shared_counters, field))
uint64_t sum_counter(size_t offset);
