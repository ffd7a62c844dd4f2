#include "bench/load/process.h"

#include <fcntl.h>
#include <glob.h>
#include <spawn.h>
#include <sys/wait.h>

#include "bench/load/settings.h"
#include "bench/wire/http.h"
#include "common/proctree.h"

constexpr uint64_t CPU_SAMPLE_INTERVAL = 50 * MILLISECOND;
constexpr uint64_t MAX_IDLE_CPU_TIME = 500 * MICROSECOND;

void command_append(struct command *command, struct command suffix) {
        size_t argument_count = 0;

        while (command->arguments[argument_count])
                argument_count++;
        for (const char **argument = suffix.arguments; *argument; argument++) {
                INVARIANT(argument_count + 1 < ARRAY_SIZE(command->arguments));
                command->arguments[argument_count++] = *argument;
        }
}

const char *get_build_path(const char *name) {
        return format_string("%s/%s", settings.build_directory, name);
}

const char *get_source_path(const char *name) {
        return format_string("%s/%s", settings.source_directory, name);
}

struct command get_npm_command(const char *name) {
        const char *script = get_source_path(format_string("tests/node_modules/.bin/%s", name));

        if (access(script, R_OK) < 0)
                fail("%s is not installed: run `make setup`", name);
        return COMMAND("node", script);
}

static int add_redirection(posix_spawn_file_actions_t *actions, int from, int to) {
        return from < 0 ? posix_spawn_file_actions_addopen(actions, to, "/dev/null", O_RDWR, 0)
                        : posix_spawn_file_actions_adddup2(actions, from, to);
}

pid_t process_start(const struct command *command, int stdin_fd, int stdout_fd) {
        posix_spawn_file_actions_t actions;
        pid_t pid;

        if (posix_spawn_file_actions_init(&actions) || add_redirection(&actions, stdin_fd, STDIN_FILENO) ||
            add_redirection(&actions, stdout_fd, STDOUT_FILENO) ||
            posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, SCENARIO_LOG,
                                             O_WRONLY | O_APPEND | O_CREAT, 0600))
                fail("out of memory");

        int error = posix_spawnp(&pid, command->arguments[0], &actions, nullptr, (char **)command->arguments,
                                 environ);
        if (error)
                fail("cannot start %s: %s", command->arguments[0], strerror(error));
        posix_spawn_file_actions_destroy(&actions);
        return pid;
}

void process_wait(pid_t pid) {
        int status;

        CHECK_SYSCALL(waitpid(pid, &status, 0));
        if (WIFSIGNALED(status))
                fail("process %d was killed by signal %d", pid, WTERMSIG(status));
        if (WEXITSTATUS(status) != 0)
                fail("process %d exited with %d", pid, WEXITSTATUS(status));
}

struct span process_run_and_capture(const struct command *command, struct buffer *out) {
        int fds[2];

        CHECK_SYSCALL(pipe2(fds, O_CLOEXEC));

        pid_t pid = process_start(command, -1, fds[1]);
        CLEANUP(stream_deinit) struct stream output = { .fd = fds[0] };
        close(fds[1]);
        while (stream_fill(&output))
                continue;
        process_wait(pid);
        buffer_assign(out, buffer_to_span(&output.bytes));
        return get_span_or_fail(out);
}

static bool is_listening(pid_t pid, uint16_t port) {
        CLEANUP(fd_closep) int fd = loopback_connect(port);

        if (CHECK_SYSCALL(waitpid(pid, nullptr, WNOHANG)) == pid)
                fail("a server exited before it listened on port %u", port);
        return fd >= 0;
}

pid_t process_start_listening(const struct command *command, uint16_t port) {
        pid_t pid = process_start(command, -1, -1);

        WAIT_UNTIL(is_listening(pid, port));
        return pid;
}

/* This function and the memory functions return 0 for a process that has exited. */
double process_get_cpu_time(pid_t pid) {
        struct timespec used;
        clockid_t clock;

        if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &used) < 0)
                return 0;
        return (double)used.tv_sec * SECOND + (double)used.tv_nsec;
}

/* Returns the sum of the numbers that follow `key` in the /proc file at `path`. */
static double sum_fields(const char *path, const char *key) {
        FILE *file = fopen(path, "re");
        char line[256];
        double sum = 0;

        if (!file)
                return 0;
        while (fgets(line, sizeof(line), file)) {
                if (span_starts_with(span_from_string(line), span_from_string(key)))
                        sum += strtod(line + strlen(key), nullptr);
        }
        fclose(file);
        return sum;
}

static double read_memory_field(pid_t pid, const char *key) {
        CLEANUP(freep) char *path = format_string("/proc/%d/smaps_rollup", pid);

        return sum_fields(path, key) * KIB;
}

double process_get_memory(pid_t pid) {
        return read_memory_field(pid, "Pss:");
}

double process_get_data_memory(pid_t pid) {
        return read_memory_field(pid, "Pss_Anon:") + read_memory_field(pid, "Pss_Shmem:");
}

double process_count_wake_ups(pid_t pid) {
        CLEANUP(freep) char *pattern = format_string("/proc/%d/task/*/status", pid);
        glob_t threads;
        double sum = 0;

        if (glob(pattern, 0, nullptr, &threads) != 0)
                fail("process %d has exited", pid);
        for (size_t i = 0; i < threads.gl_pathc; i++)
                sum += sum_fields(threads.gl_pathv[i], "voluntary_ctxt_switches:");
        globfree(&threads);
        return sum;
}

static void add_cpu_time(pid_t pid, pid_t, void *sum) {
        *(double *)sum += process_get_cpu_time(pid);
}

/* proctree_get_cpu_time() counts in ticks, which are too coarse for a short round. */
double get_descendants_cpu_time(pid_t root) {
        double sum = 0;

        proctree_visit_descendants(root, add_cpu_time, &sum);
        return sum;
}

double get_descendants_memory(pid_t root) {
        return (double)proctree_get_memory(root);
}

void wait_until_cpu_idle(void) {
        double before, after = get_descendants_cpu_time(getpid());

        do {
                before = after;
                sleep_until(get_monotonic_time() + CPU_SAMPLE_INTERVAL);
                after = get_descendants_cpu_time(getpid());
        } while (after < before || after - before > MAX_IDLE_CPU_TIME);
}

void sleep_until(uint64_t time) {
        struct timespec until = { (time_t)(time / SECOND), (long)(time % SECOND) };

        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, nullptr);
}
