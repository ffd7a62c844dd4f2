#include "tests/support/daemon.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/endpoint.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)

static pid_t running_daemons[16];

static pid_t *find_running(pid_t pid) {
        for (size_t i = 0; i < ARRAY_SIZE(running_daemons); i++)
                if (running_daemons[i] == pid)
                        return &running_daemons[i];
        return nullptr;
}

pid_t daemon_start_after(const char *prelude, const char *flags) {
        const char *socket = strstr(flags, "--socket") ? "" : "--socket \"$MCPOOL_SOCKET\"";
        pid_t *slot = find_running(0);
        char ready_line[1024] = "";
        int ready[2];

        CHECK_SYSCALL(slot && pipe2(ready, O_CLOEXEC) == 0);
        *slot = process_spawn(
                -1, ready[1],
                format_string("%s\nexec mcpoold %s %s --ready-fd 3 3>&1 1>&2", prelude, socket, flags));
        close(ready[1]);
        CHECK_SYSCALL(read(ready[0], ready_line, sizeof(ready_line) - 1) >= 0);
        close(ready[0]);
        if (strcmp(ready_line, "\n") != 0)
                fail_test("mcpoold did not start: %s%s", ready_line, process_read_stderr(*slot));
        return *slot;
}

pid_t daemon_start(const char *flags, ...) {
        return daemon_start_after("", FORMAT_ARGUMENTS(flags));
}

int daemon_wait(pid_t pid) {
        pid_t *slot = find_running(pid);

        if (slot)
                *slot = 0;
        return process_wait(pid);
}

int daemon_stop(pid_t pid) {
        process_signal(pid, SIGTERM);
        return daemon_wait(pid);
}

void daemon_kill(pid_t pid) {
        process_signal(pid, SIGKILL);
        daemon_wait(pid);
}

static bool stop_and_check_exit(pid_t pid) {
        struct pids tree = process_list_descendants(pid);
        uint64_t deadline = get_monotonic_time() + WAIT_TIMEOUT;
        int status;

        kill(pid, SIGCONT);
        kill(pid, SIGTERM);
        while ((process_is_alive(pid) || count_alive(tree) > 0) && sleep_before_deadline(deadline))
                continue;
        kill(pid, SIGKILL);
        status = daemon_wait(pid);
        if (status == 0 && count_alive(tree) == 0)
                return true;
        fprintf(stderr, "%s::%s: mcpoold exited with status %d and left %zu processes:\n%.8000s\n",
                criterion_current_test->category, criterion_current_test->name, status, count_alive(tree),
                process_read_stderr(pid));
        return false;
}

bool daemon_stop_all(void) {
        bool is_clean = true;

        for (size_t i = 0; i < ARRAY_SIZE(running_daemons); i++)
                if (running_daemons[i] && !stop_and_check_exit(running_daemons[i]))
                        is_clean = false;
        return is_clean;
}

static const char *read_endpoint_file(const char *suffix) {
        return file_read(format_string("%s%s", getenv("MCPOOL_SOCKET"), suffix));
}

const char *daemon_read_log(void) {
        return read_endpoint_file(ENDPOINT_LOG);
}

const struct segment *daemon_get_segment(void) {
        static const struct segment *segment;
        static ino_t mapped_inode;
        const char *line = read_endpoint_file(ENDPOINT_SEGMENT);
        CLEANUP(fd_closep)
        int fd = open(format_string("%.*s", (int)strcspn(line, "\n"), line), O_RDONLY | O_CLOEXEC);
        struct stat status;

        if (fd < 0 || fstat(fd, &status) < 0)
                fail_test("cannot open the broker's segment at \"%s\": %m", line);
        if (!segment || status.st_ino != mapped_inode) {
                segment = mmap(nullptr, sizeof(*segment), PROT_READ, MAP_SHARED, fd, 0);
                CHECK_SYSCALL(segment != MAP_FAILED);
                mapped_inode = status.st_ino;
        }
        return segment;
}

pid_t daemon_get_pid(void) {
        return (pid_t)daemon_get_segment()->broker_pid;
}

static unsigned get_record_state(const struct record *record) {
        return state_word_get_state(LOAD(record->state_word));
}

/* Counts the records of the segment's `kind` table that satisfy `condition`. */
#define COUNT_WHERE(kind, condition)                                                                         \
        ({                                                                                                   \
                const struct segment *segment = daemon_get_segment();                                        \
                int count = 0;                                                                               \
                for (uint32_t i = 1; i <= LOAD(segment->kind##_table.used_count); i++) {                     \
                        unsigned state = get_record_state(&segment->kind##s[i].record);                      \
                        count += (condition);                                                                \
                }                                                                                            \
                count;                                                                                       \
        })

int count_clients(void) {
        return COUNT_WHERE(client, state != RECORD_FREE);
}

int count_live_clients(void) {
        return COUNT_WHERE(client, state == RECORD_LIVE);
}

int count_pools(void) {
        return COUNT_WHERE(pool, state != RECORD_FREE);
}

int count_leases(void) {
        return COUNT_WHERE(lease, state != RECORD_FREE);
}

int count_waiters(void) {
        return COUNT_WHERE(lease,
                           state != RECORD_FREE && LOAD(segment->leases[i].status) == LEASE_STATUS_WAITING);
}

int count_sessions(void) {
        return COUNT_WHERE(session, state != SESSION_FREE);
}

int count_sessions_in(enum session_state expected) {
        return COUNT_WHERE(session, state == expected);
}

enum session_state get_session_state(pid_t pid) {
        const struct segment *segment = daemon_get_segment();

        for (uint32_t i = 1; i <= LOAD(segment->session_table.used_count); i++) {
                const struct shared_session *session = &segment->sessions[i];
                enum session_state state = get_record_state(&session->record);

                if (state != SESSION_FREE && LOAD(session->pid) == (uint32_t)pid)
                        return state;
        }
        return SESSION_FREE;
}

pid_t keeper_suspend(pid_t server) {
        pid_t keeper = process_get_parent(server);

        /* The keeper must first report the start and close its copy of the server's stdout. */
        WAIT_UNTIL(get_session_state(server) != SESSION_FREE);
        WAIT_UNTIL(strstr(run_and_get_stdout("readlink /proc/%d/fd/1", keeper), "null"));
        process_stop(keeper);
        return keeper;
}

uint64_t sum_counter(size_t offset) {
        const struct segment *segment = daemon_get_segment();
        uint64_t sum = 0;

        for (size_t i = 0; i < SEGMENT_MAX_WORKERS; i++)
                sum += LOAD(((const uint64_t *)&segment->counters[i])[offset / sizeof(uint64_t)]);
        return sum;
}
