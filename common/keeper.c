#include "common/keeper.h"

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/deadline.h"
#include "common/proctree.h"

constexpr uint64_t KILL_INTERVAL = 20 * MILLISECOND; /* a tree can fork while it is being killed */

struct tree_walk {
        const struct keeper *keeper;
        int signal;
        bool has_attached_process;
};

int keeper_init(struct keeper *keeper, int control_fd) {
        sigset_t handled_signals;

        sigemptyset(&handled_signals);
        sigaddset(&handled_signals, SIGCHLD);
        sigaddset(&handled_signals, SIGTERM);
        sigaddset(&handled_signals, SIGINT);
        sigaddset(&handled_signals, SIGHUP);
        sigprocmask(SIG_BLOCK, &handled_signals, nullptr);
        prctl(PR_SET_NAME, KEEPER_PROGRAM);
        *keeper = (struct keeper){ .control_fd = control_fd,
                                   .signal_fd = signalfd(-1, &handled_signals, SFD_CLOEXEC | SFD_NONBLOCK),
                                   .term_at = TIMEOUT_INFINITE,
                                   .kill_at = TIMEOUT_INFINITE };
        return keeper->signal_fd < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) < 0 ? -errno : 0;
}

struct keeper_status keeper_spawn(keeper_exec_function exec_program, const void *context) {
        struct keeper_status exec_error;
        int error_pipe[2];

        if (pipe2(error_pipe, O_CLOEXEC) < 0)
                return (struct keeper_status){ KEEPER_NO_PROCESS, errno };

        pid_t pid = fork();
        if (pid == 0) {
                exec_error = exec_program(context);
                _exit(write(error_pipe[1], &exec_error, sizeof(exec_error)) < 0 ? 126 : 127);
        }

        struct keeper_status status = { pid < 0 ? KEEPER_NO_PROCESS : KEEPER_STARTED, pid < 0 ? errno : pid };
        close(error_pipe[1]);
        if (read(error_pipe[0], &exec_error, sizeof(exec_error)) == sizeof(exec_error))
                status = exec_error;
        close(error_pipe[0]);
        return status;
}

void keeper_set_server(struct keeper *keeper, pid_t pid, pid_t session) {
        keeper->server_pid = pid;
        keeper->server_session = session;
        keeper->has_server_exited = false;
}

void keeper_keep_detached(struct keeper *keeper) {
        keeper->keeps_detached = true;
}

void keeper_close_control_socket(struct keeper *keeper) {
        keeper->control_fd = fd_close(keeper->control_fd);
}

void keeper_schedule_kill(struct keeper *keeper) {
        keeper->kill_at = 0;
}

void keeper_send_status(int control_fd, struct keeper_status status) {
        if (control_fd >= 0)
                send(control_fd, &status, sizeof(status), MSG_NOSIGNAL | MSG_DONTWAIT);
}

void keeper_schedule_termination(struct keeper *keeper, uint64_t delay) {
        if (keeper->kill_at == TIMEOUT_INFINITE)
                keeper->term_at = MIN(keeper->term_at, get_monotonic_time() + delay);
}

void keeper_read_commands(struct keeper *keeper) {
        while (keeper->control_fd >= 0) {
                enum keeper_command command = KEEPER_STOP;
                ssize_t count = recv(keeper->control_fd, &command, 1, MSG_DONTWAIT);

                if (count < 0 && errno == EAGAIN)
                        return;
                if (count <= 0)
                        keeper_close_control_socket(keeper);
                if (command == KEEPER_KEEP_DETACHED)
                        keeper->keeps_detached = true;
                else if (command == KEEPER_KILL)
                        keeper->kill_at = 0;
                else
                        keeper_schedule_termination(keeper,
                                                    command == KEEPER_TERMINATE ? 0 : KEEPER_GRACE_PERIOD);
        }
}

bool keeper_read_signals(const struct keeper *keeper) {
        struct signalfd_siginfo signal;
        bool has_other = false;

        while (read(keeper->signal_fd, &signal, sizeof(signal)) > 0)
                has_other |= signal.ssi_signo != SIGCHLD;
        return has_other;
}

static bool is_detached(const struct keeper *keeper, pid_t pid) {
        pid_t session = getsid(pid);

        return session >= 0 && session != keeper->server_session && pid != keeper->server_pid;
}

static void check_attached(pid_t pid, pid_t, void *context) {
        struct tree_walk *walk = context;

        walk->has_attached_process |= !is_detached(walk->keeper, pid);
}

bool keeper_reap_children(struct keeper *keeper) {
        struct tree_walk walk = { .keeper = keeper };
        int status;
        pid_t pid;

        while ((pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0) {
                if (pid == keeper->server_pid && !keeper->has_server_exited) {
                        keeper->has_server_exited = true;
                        keeper->server_status = status;
                }
        }
        if (pid < 0 || !keeper->keeps_detached || !keeper->has_server_exited)
                return pid == 0;
        proctree_visit_children(getpid(), check_attached, &walk);
        return walk.has_attached_process;
}

static void signal_descendant(pid_t pid, pid_t parent, void *context) {
        const struct tree_walk *walk = context;
        const struct keeper *keeper = walk->keeper;
        bool is_orphan = parent == getpid() && pid != keeper->server_pid;
        int status_fd = walk->signal == SIGTERM ? keeper->control_fd : -1;

        if (keeper->keeps_detached && is_detached(keeper, pid))
                return;
        /* Report the root of each detached subtree, and each orphan that detaching would have kept. */
        if (is_detached(keeper, pid) && (is_orphan || getsid(pid) == pid))
                keeper_send_status(status_fd, (struct keeper_status){ KEEPER_TERMINATED_DETACHED, pid });
        else if (is_orphan && keeper->keeps_detached && keeper->has_server_exited)
                keeper_send_status(status_fd, (struct keeper_status){ KEEPER_TERMINATED_ORPHAN, pid });
        proctree_signal_process(pid, parent, walk->signal);
}

static void signal_tree(const struct keeper *keeper, int signal) {
        proctree_visit_descendants(getpid(), signal_descendant,
                                   &(struct tree_walk){ .keeper = keeper, .signal = signal });
}

void keeper_send_due_signals(struct keeper *keeper) {
        uint64_t now = get_monotonic_time();

        if (now >= keeper->kill_at) {
                signal_tree(keeper, SIGKILL);
                keeper->kill_at = now + KILL_INTERVAL;
        } else if (now >= keeper->term_at) {
                signal_tree(keeper, SIGTERM);
                signal_tree(keeper, SIGCONT);
                keeper->term_at = TIMEOUT_INFINITE;
                keeper->kill_at = now + KEEPER_GRACE_PERIOD;
        }
}

void keeper_supervise_tree(struct keeper *keeper) {
        for (;;) {
                bool had_server_exited = keeper->has_server_exited;

                keeper_read_commands(keeper);
                bool has_children = keeper_reap_children(keeper);
                keeper_read_commands(keeper); /* a command may have arrived just before the exit */
                if (keeper->has_server_exited && !had_server_exited) {
                        keeper_send_status(keeper->control_fd,
                                           (struct keeper_status){ KEEPER_EXITED, keeper->server_status });
                        keeper_schedule_termination(keeper, 0);
                }
                if (!has_children)
                        return;
                keeper_send_due_signals(keeper);

                struct pollfd poll_fds[] = { { .fd = keeper->control_fd, .events = POLLIN },
                                             { .fd = keeper->signal_fd, .events = POLLIN } };
                deadline_poll(poll_fds, ARRAY_SIZE(poll_fds), keeper_get_deadline(keeper));
                if (keeper_read_signals(keeper))
                        keeper_schedule_termination(keeper, 0);
        }
}

void keeper_run_on_stop(struct keeper *keeper, keeper_exec_function exec_command, const void *context) {
        enum keeper_command command = KEEPER_STOP;

        while (command != KEEPER_SKIP_ON_STOP && recv(keeper->control_fd, &command, 1, 0) > 0)
                continue;
        keeper_close_control_socket(keeper);
        if (command == KEEPER_SKIP_ON_STOP)
                return;

        struct keeper_status status = keeper_spawn(exec_command, context);
        if (status.kind != KEEPER_STARTED)
                return;
        /* Supervise the command like a server. It is the leader of a process session. */
        keeper_set_server(keeper, status.value, status.value);
        keeper->term_at = TIMEOUT_INFINITE;
        keeper->kill_at = get_monotonic_time() + KEEPER_ON_STOP_TIMEOUT;
        keeper_supervise_tree(keeper);
}
