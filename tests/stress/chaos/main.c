/*
 * Kills and stops clients, servers, keepers and the broker at random, under load and in every mode, and
 * checks mcpool's guarantees as a client. It runs in the current directory, which should be empty.
 *
 * Usage: chaos MCPOOL CLIENT_KILLS SERVER_KILLS BROKER_KILLS SEED
 */
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "common/proctree.h"
#include "common/segment.h"
#include "tests/stress/chaos/chaos.h"

constexpr unsigned HOST_COUNT = 24;
constexpr uint64_t WAIT_TIMEOUT = 45 * SECOND;
constexpr uint64_t STOP_DURATION = 20 * MILLISECOND;
constexpr size_t MEMORY_TOLERANCE = MIB; /* thread stacks and caches, and pages that are partly in use */

/*
 * libevent keeps a small record for each descriptor number that it has watched, and each record can pin a
 * heap page. The broker's resident memory therefore depends on its peak descriptor count. That peak rises
 * with the machine's speed, since a disconnect burst is reclaimed late, so the measured phase limits it.
 */
constexpr unsigned MEASURED_PHASE_MAX_FDS = 256;

struct run_target {
        uint64_t client_kill_count, server_kill_count, broker_kill_count;
        size_t max_broker_fds; /* 0 for no limit */
};

struct resource_usage {
        size_t fd_count;
        size_t memory;
};

static struct chaos_host hosts[HOST_COUNT];

void report_violation(struct chaos *chaos, const struct chaos_host *host, const char *format, ...) {
        va_list arguments;

        chaos->violation_count++;
        if (host)
                printf("host %u (%s%s): ", host->serial, mode_get_name(host->mode),
                       host->scope ? ", scoped" : "");
        va_start(arguments, format);
        vprintf(format, arguments);
        va_end(arguments);
        printf("\n");
}

/* A host's pid must not be reused before host_kill() has signalled it, so only other children are reaped. */
static void reap_unless_host(pid_t pid, pid_t, void *) {
        for (size_t i = 0; i < HOST_COUNT; i++)
                if (hosts[i].pid == pid)
                        return;
        waitpid(pid, nullptr, WNOHANG);
}

static void reap_children(void) {
        proctree_visit_children(getpid(), reap_unless_host, nullptr);
}

/* Returns the number of hosts that are running. */
static unsigned poll_hosts(struct chaos *chaos) {
        struct pollfd outputs[HOST_COUNT];
        unsigned running_count = 0;

        for (size_t i = 0; i < HOST_COUNT; i++)
                outputs[i] = (struct pollfd){ .fd = hosts[i].pid ? hosts[i].output : -1, .events = POLLIN };
        poll(outputs, HOST_COUNT, 5);
        for (size_t i = 0; i < HOST_COUNT; i++) {
                struct chaos_host *host = &hosts[i];

                if (outputs[i].revents) {
                        host_read(chaos, host);
                } else if (host->pid && get_monotonic_time() - host->last_output_at > WAIT_TIMEOUT) {
                        report_violation(chaos, host, "timed out waiting for a response");
                        host_kill(host);
                }
                running_count += host->pid != 0;
        }
        return running_count;
}

/* Server, keeper and broker kills advance in proportion to the client kills. */
static void inject_fault(struct chaos *chaos, const struct run_target *target) {
        struct chaos_host *host = &hosts[get_random_index(chaos, HOST_COUNT)];
        uint64_t progress = MIN(chaos->client_kill_count, target->client_kill_count);

        if (host->pid && host->will_be_killed && get_random_index(chaos, 8) == 0) {
                chaos->client_kill_count++;
                host_kill(host);
        }
        if (chaos->server_kill_count < target->server_kill_count * progress / target->client_kill_count)
                kill_server(chaos, host);
        else if (chaos->broker_kill_count < target->broker_kill_count * progress / target->client_kill_count)
                kill_broker(chaos);
        else if (chaos->keeper_kill_count < chaos->server_kill_count / 4)
                kill_keeper(chaos, host);
}

static size_t count_fds(pid_t pid) {
        char path[32];
        size_t fd_count = 0;

        snprintf(path, sizeof(path), "/proc/%d/fd", pid);
        DIR *directory = opendir(path);
        INVARIANT(directory);
        for (const struct dirent *entry; (entry = readdir(directory));)
                fd_count += entry->d_name[0] != '.';
        closedir(directory);
        return fd_count;
}

/* At `max_broker_fds` one host still runs, so that a run whose broker leaks descriptors terminates. */
static void start_hosts(struct chaos *chaos, size_t max_broker_fds) {
        pid_t broker = max_broker_fds ? find_broker() : 0;
        size_t host_count = broker && count_fds(broker) >= max_broker_fds ? 1 : HOST_COUNT;

        for (size_t i = 0; i < host_count; i++)
                if (!hosts[i].pid)
                        host_start(chaos, &hosts[i]);
}

static void run_until(struct chaos *chaos, struct run_target target) {
        uint64_t stopped_at = 0;

        while (chaos->violation_count == 0 && (chaos->client_kill_count < target.client_kill_count ||
                                               chaos->server_kill_count < target.server_kill_count ||
                                               chaos->broker_kill_count < target.broker_kill_count)) {
                start_hosts(chaos, target.max_broker_fds);
                poll_hosts(chaos);
                inject_fault(chaos, &target);
                if (get_monotonic_time() - stopped_at > STOP_DURATION) {
                        stop_random_process(chaos);
                        reap_children();
                        stopped_at = get_monotonic_time();
                }
        }
        resume_stopped_process();
        while (poll_hosts(chaos) > 0)
                continue;
}

static void count_process(pid_t, pid_t, void *context) {
        ++*(unsigned *)context;
}

static bool has_used_record(const void *records, size_t size, const struct shared_table *table) {
        for (uint32_t i = 1; i <= table->used_count; i++)
                if (state_word_get_state(
                            ((const struct record *)((const char *)records + i * size))->state_word) !=
                    RECORD_FREE)
                        return true;
        return false;
}

static bool segment_is_empty(void) {
        CLEANUP(fd_closep) int path_fd = open("socket.segment", O_RDONLY);
        char path[64] = "";

        if (read(path_fd, path, sizeof(path) - 1) <= 0)
                return false;
        path[strcspn(path, "\n")] = '\0';
        CLEANUP(fd_closep) int fd = open(path, O_RDONLY);
        struct segment *segment = mmap(nullptr, sizeof(*segment), PROT_READ, MAP_SHARED, fd, 0);
        INVARIANT(segment != MAP_FAILED);

        bool is_in_use =
                has_used_record(segment->clients, sizeof(segment->clients[0]), &segment->client_table) ||
                has_used_record(segment->pools, sizeof(segment->pools[0]), &segment->pool_table) ||
                has_used_record(segment->sessions, sizeof(segment->sessions[0]), &segment->session_table) ||
                has_used_record(segment->leases, sizeof(segment->leases[0]), &segment->lease_table);
        munmap(segment, sizeof(*segment));
        return !is_in_use;
}

static bool wait_for_process_count(unsigned expected_count) {
        for (uint64_t deadline = get_monotonic_time() + WAIT_TIMEOUT; get_monotonic_time() < deadline;
             poll(nullptr, 0, 10)) {
                unsigned count = 0;

                reap_children();
                proctree_visit_descendants(getpid(), count_process, &count);
                if (count == expected_count && (expected_count == 0 || segment_is_empty()))
                        return true;
        }
        return false;
}

static struct resource_usage get_resource_usage(pid_t pid) {
        struct resource_usage usage = { .fd_count = count_fds(pid) };
        char text[256];

        snprintf(text, sizeof(text), "/proc/%d/status", pid);
        FILE *status = fopen(text, "re");
        INVARIANT(status);
        while (fgets(text, sizeof(text), status))
                if (strncmp(text, "RssAnon:", 8) == 0)
                        usage.memory = strtoull(text + 8, nullptr, 10) * KIB;
        fclose(status);
        return usage;
}

/* Waits until only the broker remains, with an empty segment and no more resources than at `start`. */
static struct resource_usage wait_until_idle(struct chaos *chaos, const struct resource_usage *start) {
        struct resource_usage now = {};

        if (!wait_for_process_count(1)) {
                report_violation(chaos, nullptr, "a process or a segment record leaked");
                return now;
        }
        for (uint64_t deadline = get_monotonic_time() + WAIT_TIMEOUT; get_monotonic_time() < deadline;
             poll(nullptr, 0, 10)) {
                now = get_resource_usage(find_broker());
                if (!start ||
                    (now.fd_count == start->fd_count && now.memory <= start->memory + MEMORY_TOLERANCE))
                        return now;
        }
        report_violation(chaos, nullptr, "the broker's descriptor count or memory grew");
        return now;
}

static void stop_descendants(void) {
        proctree_signal_descendants(SIGTERM);
        if (!wait_for_process_count(0))
                proctree_signal_descendants(SIGKILL);
}

static void run_scenario(struct chaos *chaos, struct run_target target) {
        /* The last broker runs for a fifth of the kills, to show that its resource usage does not grow. */
        run_until(chaos, (struct run_target){ .client_kill_count = target.client_kill_count * 4 / 5,
                                              .server_kill_count = target.server_kill_count * 4 / 5,
                                              .broker_kill_count = target.broker_kill_count });
        host_start(chaos, &hosts[0]);
        while (poll_hosts(chaos) > 0)
                continue;
        struct resource_usage start = wait_until_idle(chaos, nullptr);
        if (chaos->violation_count > 0)
                return;
        target.client_kill_count =
                MAX(target.client_kill_count, chaos->client_kill_count + target.client_kill_count / 5);
        target.max_broker_fds = MEASURED_PHASE_MAX_FDS;
        run_until(chaos, target);
        struct resource_usage end = wait_until_idle(chaos, &start);

        for (uint32_t nonce = 1; nonce <= chaos->last_nonce; nonce++)
                if (chaos->execution_counts[nonce] > 1)
                        report_violation(chaos, nullptr, "call %u was executed twice", nonce);
        printf("killed %" PRIu64 " clients, %" PRIu64 " servers, %" PRIu64 " keepers and %" PRIu64
               " brokers; stopped %" PRIu64 "\n",
               chaos->client_kill_count, chaos->server_kill_count, chaos->keeper_kill_count,
               chaos->broker_kill_count, chaos->stop_count);
        printf("%u calls, %" PRIu64 " results, %" PRIu64 " errors, %" PRIu64 " violations\n",
               chaos->last_nonce, chaos->result_count, chaos->error_count, chaos->violation_count);
        printf("the last broker went from %zu descriptors and %zu KiB to %zu and %zu KiB\n", start.fd_count,
               start.memory / KIB, end.fd_count, end.memory / KIB);
}

int main(int argc, char **argv) {
        static struct chaos chaos;

        if (argc == 2 && strcmp(argv[1], "--server") == 0)
                return server_main();
        if (argc != 6) {
                fputs("usage: chaos MCPOOL CLIENT_KILLS SERVER_KILLS BROKER_KILLS SEED\n", stderr);
                return 2;
        }
        setlinebuf(stdout);
        chaos.program = argv[1];
        chaos.random[0] = (unsigned short)strtoul(argv[5], nullptr, 10);
        chaos.execution_counts = map_execution_counts();
        INVARIANT(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0 && signal(SIGPIPE, SIG_IGN) != SIG_ERR);

        run_scenario(&chaos, (struct run_target){ .client_kill_count = MAX(strtoull(argv[2], nullptr, 10), 5),
                                                  .server_kill_count = strtoull(argv[3], nullptr, 10),
                                                  .broker_kill_count = strtoull(argv[4], nullptr, 10) });
        stop_descendants();
        return chaos.violation_count > 0;
}
