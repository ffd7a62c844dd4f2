#pragma once

#include <signal.h>
#include <sys/types.h>

#include "tests/support/assertions.h"

/*
 * Starts and inspects processes. Commands are `sh -c` scripts. Each starts in its own process group, with
 * default signal handling.
 */

struct shell_result {
        int status; /* the exit status, or 128 plus the signal */
        const char *out;
        const char *err;
};

/* Runs the script with no input, and waits for it to exit. */
struct shell_result run_shell(const char *format, ...) PRINTF_LIKE(1);
/* The same; fails unless it exits 0. */
const char *run_and_get_stdout(const char *format, ...) PRINTF_LIKE(1);

/* Starts the script in the background. If it begins with "exec", the pid is that of its program. */
pid_t process_start(const char *format, ...) PRINTF_LIKE(1);
/* An `input` of -1 is /dev/null. An `output` of -1 is a file, for process_read_stdout(). */
pid_t process_start_on(int input, int output, const char *script);
const char *process_read_stdout(pid_t pid); /* the output so far */
const char *process_read_stderr(pid_t pid);
int process_wait(pid_t pid); /* returns the status, as in struct shell_result */

/* These accept any descendant of the test. */
void process_signal(pid_t pid, int signal); /* fails the test if `pid` is not a descendant */
void process_stop(pid_t pid);               /* sends SIGSTOP; waits until every thread has stopped */
bool process_is_alive(pid_t pid);           /* false for a zombie */
pid_t process_get_parent(pid_t pid);        /* 0 if `pid` does not exist */
int process_count_fds(pid_t pid);

struct pids {
        pid_t *items;
        size_t count;
};

struct pids process_list_descendants(pid_t root); /* excludes zombies */
size_t count_alive(struct pids pids);

/* Counts the live descendants of the test, which is their subreaper, whose command name is `name`. */
size_t process_count_by_name(const char *name);

/*
 * Waits until the test's descendants have no work left: every thread of mcpool's programs is blocked, so it
 * has handled its input and its expired timers, and every other thread has blocked once or is in a busy loop.
 */
void process_wait_until_quiescent(void);
/*
 * Waits until the descendants are quiescent and `pid` writes no more bytes, because of backpressure or exit.
 */
void process_wait_until_output_stalls(pid_t pid);

#define WAIT_UNTIL_EXITED(pid) WAIT_UNTIL(!process_is_alive(pid))

/* For other files of tests/support. */
pid_t process_spawn(int input, int output, const char *script); /* process_kill_started() does not kill it */
void process_kill_started(void);
void process_kill_descendants(void); /* the caller must be a subreaper */
