#pragma once

#include "tests/support/process.h"

/*
 * Each test of these suites runs in a new directory, which is its working directory and its HOME.
 * MCPOOL_SOCKET names a socket there. PATH begins with the built programs, the fixtures, the npm packages'
 * commands and the extra tools. When the test ends, every process that it started is killed.
 */
#define SANDBOX_SUITE(name) TestSuite(name, .init = sandbox_open, .fini = sandbox_close)

/* The same, with a daemon running. */
#define DAEMON_SUITE(name) TestSuite(name, .init = sandbox_open_with_daemon, .fini = sandbox_close)

void sandbox_open(void);
void sandbox_open_with_daemon(void);
void sandbox_close(void);

/*
 * The sandbox sets MCPOOL_BROKER_TIMEOUT to its maximum, so that no shim runs without the broker because the
 * machine is slow. A test that expects the timeout calls this before it starts the shim.
 */
void sandbox_use_default_broker_timeout(void);

/* Absolute paths. */
const char *get_sandbox_path(const char *name);
const char *get_program_path(const char *name); /* such as "mcpoold" */
const char *get_source_path(const char *name);  /* such as "tests/fixtures/server.mjs" */

/* These skip the test if the requirement is not met. If the environment variable CI is set, they fail it. */
void require(bool is_met, const char *requirement);
/* Returns the path of an extra tool, such as "python" or "temporal". */
const char *require_tool(const char *name);
void require_command(const char *name); /* a command that `make setup-all` installs */

void file_write(const char *path, const char *format, ...) PRINTF_LIKE(2);
void script_write(const char *path, const char *format, ...) PRINTF_LIKE(2); /* an executable sh script */
void file_touch(const char *path);
bool file_exists(const char *path);
const char *file_read(const char *path);   /* "" if it does not exist */
pid_t file_wait_for_pid(const char *path); /* waits until the file has a whole line, and parses it */

int reserve_free_port(void); /* on 127.0.0.1; reserved for this test during the run */
bool port_is_open(int port);
/* Returns a non-blocking socket of `type` that is bound to `path`. A SOCK_STREAM socket also listens. */
int bind_unix_socket(const char *path, int type);

/* The timeout of each wait. It is long, since only a failing test reaches it. */
constexpr uint64_t WAIT_TIMEOUT = 40 * SECOND;

bool sleep_before_deadline(uint64_t deadline); /* sleeps 5 ms; returns false once `deadline` has passed */

#define WAIT_UNTIL(condition)                                                                                \
        for (uint64_t deadline_ = get_monotonic_time() + WAIT_TIMEOUT; !(condition);)                        \
        (sleep_before_deadline(deadline_)                                                                    \
                 ? (void)0                                                                                   \
                 : fail_test("%s:%d: timed out waiting for: %s", __FILE__, __LINE__, #condition))

/*
 * Asserts that an event does not happen. It checks `condition` repeatedly for `duration`, and once more when
 * the processes under test are quiescent, so that the test does not pass because they had no CPU time.
 */
#define ASSERT_HOLDS_FOR(condition, duration)                                                                \
        for (uint64_t deadline_ = get_monotonic_time() + (duration); sleep_before_next_check(&deadline_);)   \
        ((condition) ? (void)0                                                                               \
                     : fail_test("%s:%d: condition became false: %s", __FILE__, __LINE__, #condition))

/*
 * For ASSERT_HOLDS_FOR. Once `deadline` has passed, waits for quiescence and sets it to 0. Returns false if
 * it is 0.
 */
bool sleep_before_next_check(uint64_t *deadline);
