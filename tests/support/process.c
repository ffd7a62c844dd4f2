#include "tests/support/process.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <spawn.h>
#include <sys/wait.h>

#include "tests/support/sandbox.h"

constexpr int STAT_FIELD_USER_TIME = 14; /* of /proc/PID/stat; the system time follows it */
constexpr unsigned long SPIN_TICKS = 3;

static struct pids started_processes;

static void pids_add(struct pids *pids, pid_t pid) {
        pids->items = reallocarray(pids->items, pids->count + 1, sizeof(pid));
        INVARIANT(pids->items);
        pids->items[pids->count++] = pid;
}

static const char *get_capture_path(pid_t pid, const char *stream) {
        return get_sandbox_path(format_string("%d.%s", pid, stream));
}

/* The child's pid is not known yet, so the file is named after pid 0, and renamed after the spawn. */
static void capture_stream(posix_spawn_file_actions_t *actions, int fd, const char *stream) {
        CHECK_SYSCALL(posix_spawn_file_actions_addopen(actions, fd, get_capture_path(0, stream),
                                                       O_WRONLY | O_CREAT | O_APPEND, 0600) == 0);
}

static void redirect_streams(posix_spawn_file_actions_t *actions, int input, int output) {
        CHECK_SYSCALL(posix_spawn_file_actions_init(actions) == 0);
        if (input < 0)
                CHECK_SYSCALL(posix_spawn_file_actions_addopen(actions, STDIN_FILENO, "/dev/null", O_RDONLY,
                                                               0) == 0);
        else
                CHECK_SYSCALL(posix_spawn_file_actions_adddup2(actions, input, STDIN_FILENO) == 0);
        if (output < 0)
                capture_stream(actions, STDOUT_FILENO, "stdout");
        else
                CHECK_SYSCALL(posix_spawn_file_actions_adddup2(actions, output, STDOUT_FILENO) == 0);
        capture_stream(actions, STDERR_FILENO, "stderr");
        CHECK_SYSCALL(posix_spawn_file_actions_addclosefrom_np(actions, STDERR_FILENO + 1) == 0);
}

pid_t process_spawn(int input, int output, const char *script) {
        const char *arguments[] = { "sh", "-c", script, nullptr };
        posix_spawn_file_actions_t actions;
        posix_spawnattr_t attributes;
        sigset_t all;
        pid_t pid;

        redirect_streams(&actions, input, output);
        sigfillset(&all);
        posix_spawnattr_init(&attributes);
        posix_spawnattr_setsigdefault(&attributes, &all);
        posix_spawnattr_setflags(&attributes,
                                 POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
        errno = posix_spawn(&pid, "/bin/sh", &actions, &attributes, (char **)arguments, environ);
        CHECK_SYSCALL(errno == 0);
        posix_spawn_file_actions_destroy(&actions);
        posix_spawnattr_destroy(&attributes);

        CHECK_SYSCALL(rename(get_capture_path(0, "stderr"), get_capture_path(pid, "stderr")) == 0);
        CHECK_SYSCALL(output >= 0 ||
                      rename(get_capture_path(0, "stdout"), get_capture_path(pid, "stdout")) == 0);
        return pid;
}

pid_t process_start_on(int input, int output, const char *script) {
        pid_t pid = process_spawn(input, output, script);

        pids_add(&started_processes, pid);
        return pid;
}

pid_t process_start(const char *format, ...) {
        return process_start_on(-1, -1, FORMAT_ARGUMENTS(format));
}

const char *process_read_stdout(pid_t pid) {
        return file_read(get_capture_path(pid, "stdout"));
}

const char *process_read_stderr(pid_t pid) {
        return file_read(get_capture_path(pid, "stderr"));
}

/* The zombie is not reaped until the test ends, so no unrelated process can get its pid. */
int process_wait(pid_t pid) {
        siginfo_t info = {};

        WAIT_UNTIL(waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) < 0 || info.si_pid == pid);
        CHECK_SYSCALL(info.si_pid == pid);
        return info.si_code == CLD_EXITED ? info.si_status : 128 + info.si_status;
}

struct shell_result run_shell(const char *format, ...) {
        pid_t pid = process_start_on(-1, -1, FORMAT_ARGUMENTS(format));
        int status = process_wait(pid);

        return (struct shell_result){ status, process_read_stdout(pid), process_read_stderr(pid) };
}

const char *run_and_get_stdout(const char *format, ...) {
        const char *script = FORMAT_ARGUMENTS(format);
        struct shell_result result = run_shell("%s", script);

        if (result.status != 0)
                fail_test("`%s` exited with %d: %s%s", script, result.status, result.err, result.out);
        return result.out;
}

/*
 * Returns the fields of /proc/PID/stat from the state on, or nullptr. It does not use common/proctree.c,
 * which is under test.
 */
static const char *read_stat_fields(pid_t pid) {
        const char *name_end = strrchr(file_read(format_string("/proc/%d/stat", pid)), ')');

        return name_end ? name_end + 2 : nullptr;
}

bool process_is_alive(pid_t pid) {
        const char *status = read_stat_fields(pid);

        return status && !strchr("ZX", status[0]);
}

pid_t process_get_parent(pid_t pid) {
        const char *status = read_stat_fields(pid);

        return status ? (pid_t)strtol(status + 1, nullptr, 10) : 0;
}

void process_signal(pid_t pid, int signal) {
        for (pid_t ancestor = process_get_parent(pid); ancestor != getpid();
             ancestor = process_get_parent(ancestor))
                if (ancestor == 0)
                        fail_test("process %d does not exist or is not a descendant of this test", pid);
        CHECK_SYSCALL(kill(pid, signal) == 0);
}

static bool has_stopped(pid_t pid) {
        return strcmp(run_and_get_stdout("ps -L -o s= -p %d | sort -u", pid), "T\n") == 0;
}

void process_stop(pid_t pid) {
        process_signal(pid, SIGSTOP);
        WAIT_UNTIL(has_stopped(pid));
}

int process_count_fds(pid_t pid) {
        glob_t found;
        int count;

        CHECK_SYSCALL(glob(format_string("/proc/%d/fd/*", pid), GLOB_NOSORT, nullptr, &found) == 0);
        count = (int)found.gl_pathc;
        globfree(&found);
        return count;
}

static void add_children(struct pids *pids, pid_t parent) {
        glob_t threads;

        if (glob(format_string("/proc/%d/task/*/children", parent), GLOB_NOSORT, nullptr, &threads) != 0)
                return;
        for (size_t i = 0; i < threads.gl_pathc; i++) {
                char *cursor = (char *)file_read(threads.gl_pathv[i]);

                for (pid_t child; (child = (pid_t)strtol(cursor, &cursor, 10)) > 0;)
                        if (process_is_alive(child))
                                pids_add(pids, child);
        }
        globfree(&threads);
}

struct pids process_list_descendants(pid_t root) {
        struct pids pids = {};

        add_children(&pids, root);
        for (size_t i = 0; i < pids.count; i++)
                add_children(&pids, pids.items[i]);
        if (pids.items)
                track_allocation(pids.items);
        return pids;
}

size_t count_alive(struct pids pids) {
        size_t count = 0;

        for (size_t i = 0; i < pids.count; i++)
                count += process_is_alive(pids.items[i]);
        return count;
}

size_t process_count_by_name(const char *name) {
        struct pids descendants = process_list_descendants(getpid());
        const char *expected = format_string("%s\n", name);
        size_t count = 0;

        for (size_t i = 0; i < descendants.count; i++)
                count += strcmp(file_read(format_string("/proc/%d/comm", descendants.items[i])), expected) ==
                         0;
        return count;
}

/* Returns whether the thread is runnable or in uninterruptible sleep, and stores its CPU time in ticks. */
static bool is_thread_running(pid_t thread, unsigned long *cpu_ticks) {
        const char *name_end =
                strrchr(file_read(format_string("/proc/%d/task/%d/stat", thread, thread)), ')');

        if (!name_end)
                return false;

        char *cursor = (char *)name_end + strlen(") S");
        for (int field = 4; field < STAT_FIELD_USER_TIME; field++)
                strtol(cursor, &cursor, 10);
        *cpu_ticks = strtoul(cursor, &cursor, 10);
        *cpu_ticks += strtoul(cursor, nullptr, 10);
        return strchr("RD", name_end[2]);
}

/* Waits until the thread blocks, exits or uses SPIN_TICKS of CPU time. Returns whether it was running. */
static bool wait_for_thread(pid_t thread) {
        unsigned long initial_ticks = 0, ticks = 0;

        if (!is_thread_running(thread, &initial_ticks))
                return false;
        WAIT_UNTIL(!is_thread_running(thread, &ticks) || ticks >= initial_ticks + SPIN_TICKS);
        return true;
}

/* Calls wait_for_thread() on every descendant's threads. Returns whether all of mcpool's were blocked. */
static bool wait_for_all_threads(void) {
        struct pids descendants = process_list_descendants(getpid());
        bool was_blocked = true;

        for (size_t i = 0; i < descendants.count; i++) {
                const char *directory = format_string("/proc/%d", descendants.items[i]);
                bool is_mcpool = strstr(file_read(format_string("%s/comm", directory)), "mcpool");
                glob_t threads;

                if (glob(format_string("%s/task/*", directory), GLOB_NOSORT, nullptr, &threads) != 0)
                        continue;
                for (size_t j = 0; j < threads.gl_pathc; j++)
                        if (wait_for_thread((pid_t)strtol(basename(threads.gl_pathv[j]), nullptr, 10)) &&
                            is_mcpool)
                                was_blocked = false;
                globfree(&threads);
        }
        return was_blocked;
}

/* A scan is not atomic: a thread can wake one that was already scanned. The second scan detects that. */
void process_wait_until_quiescent(void) {
        for (int scan_count = 0; scan_count < 2; scan_count++)
                WAIT_UNTIL(wait_for_all_threads());
}

static unsigned long long get_written_byte_count(pid_t pid) {
        const char *field = strstr(file_read(format_string("/proc/%d/io", pid)), "wchar:");

        return field ? strtoull(field + strlen("wchar:"), nullptr, 10) : 0;
}

static bool is_output_stalled(pid_t pid) {
        unsigned long long initial_count = get_written_byte_count(pid);

        process_wait_until_quiescent();
        return get_written_byte_count(pid) == initial_count;
}

void process_wait_until_output_stalls(pid_t pid) {
        WAIT_UNTIL(is_output_stalled(pid));
}

void process_kill_started(void) {
        for (size_t i = 0; i < started_processes.count; i++)
                if (process_get_parent(started_processes.items[i]) == getpid())
                        kill(-started_processes.items[i], SIGKILL);
}

/*
 * Signals only children, whose pids cannot be reused until they are reaped. Their children are then
 * reparented to this process.
 */
void process_kill_descendants(void) {
        pid_t reaped;

        do {
                struct pids children = {};

                add_children(&children, getpid());
                for (size_t i = 0; i < children.count; i++)
                        kill(children.items[i], SIGKILL);
                free(children.items);
                while ((reaped = waitpid(-1, nullptr, WNOHANG | __WALL)) > 0)
                        continue;
        } while (reaped == 0 && sleep_before_deadline(TIMEOUT_INFINITE));
}
