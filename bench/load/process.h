#pragma once

/* Starts processes, and measures their CPU time and memory. */

#include "bench/wire/fail.h"

/* A command line. It does not own its strings. */
struct command {
        const char *arguments[32]; /* ends in nullptr */
};

#define COMMAND(...) ((struct command){ { __VA_ARGS__ } })
void command_append(struct command *command, struct command suffix);

/* These resolve `name` in the build directory, the source tree and tests/node_modules/.bin. */
const char *get_build_path(const char *name);
const char *get_source_path(const char *name);
struct command get_npm_command(const char *name);

/* A descriptor of -1 means /dev/null. */
pid_t process_start(const struct command *command, int stdin_fd, int stdout_fd);
void process_wait(pid_t pid); /* requires exit status 0 */
struct span process_run_and_capture(const struct command *command, struct buffer *out); /* returns stdout */

/* Starts `command`, and waits until it accepts connections on `port`. */
pid_t process_start_listening(const struct command *command, uint16_t port);

/* CPU time is in nanoseconds; memory is PSS in bytes. */
double process_get_cpu_time(pid_t pid);
double process_get_memory(pid_t pid);
double process_get_data_memory(pid_t pid); /* excludes mapped files, whose PSS depends on other processes */
double process_count_wake_ups(pid_t pid);  /* voluntary context switches of all threads */
double get_descendants_cpu_time(pid_t root);
double get_descendants_memory(pid_t root);

/* Waits until the descendants of this process use almost no CPU time. */
void wait_until_cpu_idle(void);
void sleep_until(uint64_t time);

/* The scenario's timeout bounds the wait. */
#define WAIT_UNTIL(condition)                                                                                \
        do {                                                                                                 \
                while (!(condition))                                                                         \
                        sleep_until(get_monotonic_time() + MILLISECOND);                                     \
        } while (0)
