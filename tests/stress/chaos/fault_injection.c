/* Sends SIGKILL and SIGSTOP. Each target is a descendant, opened as a pidfd, so pid reuse is harmless. */
#include <fcntl.h>
#include <signal.h>
#include <sys/pidfd.h>

#include "common/proctree.h"
#include "tests/stress/chaos/chaos.h"

constexpr unsigned MAX_CHILDREN = 4096;

struct child_list {
        pid_t pids[MAX_CHILDREN];
        unsigned count;
};

static int stopped_pidfd = -1;

static void add_child(pid_t pid, pid_t, void *context) {
        struct child_list *children = context;

        if (children->count < MAX_CHILDREN)
                children->pids[children->count++] = pid;
}

static pid_t select_child(struct chaos *chaos, pid_t parent) {
        struct child_list children = { .count = 0 };

        if (parent)
                proctree_visit_children(parent, add_child, &children);
        return children.count ? children.pids[get_random_index(chaos, children.count)] : 0;
}

/* Returns a pidfd if `pid` is still a running child of `parent` after pidfd_open(), or -1. */
static int open_child_pidfd(pid_t pid, pid_t parent) {
        struct child_list children = { .count = 0 };
        int pidfd = pid ? pidfd_open(pid, 0) : -1;

        proctree_visit_children(parent, add_child, &children);
        for (unsigned i = 0; pidfd >= 0 && i < children.count; i++)
                if (children.pids[i] == pid && !fd_is_ready(pidfd, POLLIN))
                        return pidfd;
        return fd_close(pidfd);
}

static bool signal_child(pid_t pid, pid_t parent, int signal) {
        CLEANUP(fd_closep) int pidfd = open_child_pidfd(pid, parent);

        return pidfd >= 0 && pidfd_send_signal(pidfd, signal, nullptr, 0) == 0;
}

/* A shim starts the broker detached, which makes it a child of this subreaper. */
pid_t find_broker(void) {
        CLEANUP(fd_closep) int fd = open("socket.segment", O_RDONLY | O_CLOEXEC);
        char path[64] = "";

        if (fd < 0 || read(fd, path, sizeof(path) - 1) <= 0)
                return 0;

        pid_t pid = (pid_t)strtol(path + strlen("/proc/"), nullptr, 10);
        CLEANUP(fd_closep) int pidfd = open_child_pidfd(pid, getpid());
        return pidfd >= 0 ? pid : 0;
}

static void record_kill(pid_t pid, pid_t, void *context) {
        struct chaos *chaos = context;

        chaos->killed_at[pid % ARRAY_SIZE(chaos->killed_at)] = get_monotonic_time();
}

static bool has_dedicated_server(const struct chaos_host *host) {
        return host->pid && host->is_dedicated;
}

/* A dedicated keeper's other child is its signal filter. */
static pid_t select_server(struct chaos *chaos, pid_t keeper) {
        pid_t child = select_child(chaos, keeper);

        return proctree_has_name(child, "chaos") ? child : 0;
}

void kill_server(struct chaos *chaos, struct chaos_host *host) {
        pid_t keeper = select_child(chaos, has_dedicated_server(host) ? host->pid : find_broker());
        pid_t server = select_server(chaos, keeper);

        if (server && signal_child(server, keeper, SIGKILL)) {
                host->was_server_killed |= has_dedicated_server(host);
                record_kill(server, keeper, chaos);
                chaos->server_kill_count++;
        }
}

void kill_keeper(struct chaos *chaos, struct chaos_host *host) {
        /* A shim that is reconnecting to a new broker adopts no orphans. */
        bool is_dedicated = has_dedicated_server(host) && host->broker_kill_count == chaos->broker_kill_count;
        pid_t parent = is_dedicated ? host->pid : find_broker();
        pid_t keeper = select_child(chaos, parent), server = select_server(chaos, keeper);

        resume_stopped_process();
        CLEANUP(fd_closep) int server_pidfd = open_child_pidfd(server, keeper);
        if (server_pidfd < 0)
                return;
        proctree_visit_descendants(keeper, record_kill, chaos);
        if (!signal_child(keeper, parent, SIGKILL))
                return;
        host->was_server_killed |= is_dedicated;
        chaos->keeper_kill_count++;

        /* A server leaks if its keeper and the parent both die, so wait until the parent has killed it. */
        if (poll(&(struct pollfd){ .fd = server_pidfd, .events = POLLIN }, 1, 10000) != 1)
                report_violation(chaos, nullptr, "a server outlived its keeper");
        chaos->keeper_killed_at = get_monotonic_time();
}

/* Waits for the exit, or kill_keeper() could select a keeper of the dying broker. */
void kill_broker(struct chaos *chaos) {
        CLEANUP(fd_closep) int pidfd = open_child_pidfd(find_broker(), getpid());

        if (pidfd < 0 || get_monotonic_time() - chaos->keeper_killed_at < 100 * MILLISECOND ||
            pidfd_send_signal(pidfd, SIGKILL, nullptr, 0) < 0)
                return;
        chaos->broker_kill_count++;
        poll(&(struct pollfd){ .fd = pidfd, .events = POLLIN }, 1, -1);
}

void resume_stopped_process(void) {
        if (stopped_pidfd >= 0)
                pidfd_send_signal(stopped_pidfd, SIGCONT, nullptr, 0);
        stopped_pidfd = fd_close(stopped_pidfd);
}

/* Stops a shim or the broker, a keeper, or a server, with equal probability for the three levels. */
void stop_random_process(struct chaos *chaos) {
        unsigned depth = get_random_index(chaos, 3);
        pid_t parent = depth == 0 ? getpid() : find_broker();

        if (depth == 2)
                parent = select_child(chaos, parent);
        resume_stopped_process();
        stopped_pidfd = open_child_pidfd(select_child(chaos, parent), parent);
        chaos->stop_count += stopped_pidfd >= 0 && pidfd_send_signal(stopped_pidfd, SIGSTOP, nullptr, 0) == 0;
}
