#include "client/cli/dedicated/server.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "client/cli/cli.h"
#include "common/fd_passing.h"
#include "common/proctree.h"

struct orphan_walk {
        bool keeps_detached;
        bool has_killed;
};

int server_init(struct server *server, const struct spec *spec) {
        *server = (struct server){ spec, .fds = { -1, -1, -1, -1 }, .keeper_socket = -1, .filter_pipe = -1 };
        return signals_init(&server->signals);
}

static bool open_pair(int socket_type, int *read_end, int *write_end) {
        int pair[2];

        if ((socket_type ? socketpair(AF_UNIX, socket_type | SOCK_CLOEXEC, 0, pair)
                         : pipe2(pair, O_CLOEXEC)) < 0)
                return false;
        *read_end = pair[0];
        *write_end = pair[1];
        return true;
}

/* The server's end has the same type and blocking mode as the host's stream `host_fd`. */
static bool open_stream(int host_fd, int *server_end, int *other_end) {
        int type = fd_is_socket(host_fd) ? SOCK_STREAM : 0;

        return (host_fd == STDIN_FILENO ? open_pair(type, server_end, other_end)
                                        : open_pair(type, other_end, server_end)) &&
               fcntl(*server_end, F_SETFL, fcntl(host_fd, F_GETFL) & O_NONBLOCK) == 0 &&
               fcntl(*other_end, F_SETFL, O_NONBLOCK) == 0;
}

static bool open_fds(struct server *server, int *keeper_fds) {
        int *fds = server->fds;

        if (!open_stream(STDIN_FILENO, &keeper_fds[KEEPER_FD_SERVER_STDIN], &fds[LAUNCH_STDIN]) ||
            !open_stream(STDOUT_FILENO, &keeper_fds[KEEPER_FD_SERVER_STDOUT], &fds[LAUNCH_STDOUT]) ||
            !open_pair(0, &fds[LAUNCH_STDERR], &keeper_fds[KEEPER_FD_LOG]) ||
            !open_pair(SOCK_SEQPACKET, &fds[LAUNCH_CONTROL], &keeper_fds[KEEPER_FD_LINK]) ||
            !open_pair(SOCK_SEQPACKET, &server->keeper_socket, &keeper_fds[KEEPER_FD_SHIM]) ||
            !open_pair(0, &keeper_fds[KEEPER_FD_FILTER_PIPE], &server->filter_pipe))
                return false;

        const int nonblocking[] = { fds[LAUNCH_STDERR], keeper_fds[KEEPER_FD_LOG], fds[LAUNCH_CONTROL],
                                    server->filter_pipe };
        for (size_t i = 0; i < ARRAY_SIZE(nonblocking); i++)
                fcntl(nonblocking[i], F_SETFL, O_NONBLOCK);
        return isatty(STDERR_FILENO) || open_stream(STDERR_FILENO, &keeper_fds[KEEPER_FD_SERVER_STDERR],
                                                    &keeper_fds[KEEPER_FD_STDERR_SOURCE]);
}

void server_close_fd(struct server *server, enum launch_fd index) {
        server->fds[index] = fd_close(server->fds[index]);
}

/* Data left unread in a socket would give the server ECONNRESET, or keep it from polling as writable. */
void server_close_output(struct server *server) {
        int fd = server->fds[LAUNCH_STDOUT];
        char discarded[16 * KIB];

        if (shutdown(fd, SHUT_RD) == 0)
                while (read(fd, discarded, sizeof(discarded)) > 0)
                        continue;
        server_close_fd(server, LAUNCH_STDOUT);
}

static void disconnect_keeper(struct server *server) {
        server->keeper_socket = fd_close(server->keeper_socket);
        server->filter_pipe = fd_close(server->filter_pipe);
}

static void send_command(const struct server *server, enum shim_command command) {
        send(server->keeper_socket, &command, 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

/* Returns KEEPER_DONE if the keeper has exited. */
static struct keeper_status receive_report(const struct server *server) {
        struct keeper_status report;
        ssize_t size;

        do
                size = recv(server->keeper_socket, &report, sizeof(report), 0);
        while (size < 0 && (errno == ECONNRESET || errno == EINTR));
        return size == sizeof(report) ? report : (struct keeper_status){ KEEPER_DONE, 0 };
}

static void kill_orphan(pid_t pid, pid_t, void *context) {
        struct orphan_walk *walk = context;

        if (proctree_has_name(pid, KEEPER_PROGRAM) || (walk->keeps_detached && getsid(pid) != getsid(0)))
                return;
        walk->has_killed |= kill(pid, SIGKILL) == 0 && waitpid(pid, nullptr, __WALL) == pid;
}

/* Also kills the descendants of a killed keeper. They are reparented to the shim one generation at a time. */
static void reap_child(const struct server *server, pid_t pid) {
        struct orphan_walk walk = { .keeps_detached = server->spec->options.keep_detached };
        bool is_keeper = proctree_has_name(pid, KEEPER_PROGRAM);
        int status = 0;

        waitpid(pid, &status, __WALL);
        for (walk.has_killed = is_keeper && status != 0; walk.has_killed;) {
                walk.has_killed = false;
                proctree_visit_children(getpid(), kill_orphan, &walk);
        }
}

static void record_exit(struct server *server, int status) {
        if (!server->is_status_ignored)
                server->status = status;
        server->is_running = false;
        server->filter_pipe = fd_close(server->filter_pipe);
        signals_unblock(&server->signals);
}

int server_start(struct server *server) {
        struct keeper_setup setup = { .spec = server->spec, .signals = &server->signals };

        if (server->is_in_use)
                return 0;
        disconnect_keeper(server);
        for (size_t i = 0; i < KEEPER_FD_COUNT; i++)
                setup.fds[i] = -1;
        signals_block_all(&server->signals);
        server->keeper_pid = open_fds(server, setup.fds) ? fork() : -1;
        if (server->keeper_pid == 0)
                dedicated_keeper_run(&setup);

        int r = server->keeper_pid < 0 ? -errno : 0;
        fd_close_all(setup.fds, KEEPER_FD_COUNT);
        server->is_running = server->is_in_use = r == 0;
        server->was_signaled = server->is_stopping = server->is_status_ignored = false;
        server->status = r == 0 ? 0 : W_EXITCODE(EXIT_CANNOT_RUN, 0);
        if (r < 0) {
                fd_close_all(server->fds, LAUNCH_FD_COUNT);
                disconnect_keeper(server);
                signals_unblock(&server->signals);
                return r;
        }
        prctl(PR_SET_CHILD_SUBREAPER, 1);

        struct keeper_status report = receive_report(server);
        server->pid = report.kind == KEEPER_STARTED ? report.value : 0;
        if (report.kind == KEEPER_STARTED)
                return 0;

        int error = report.kind == KEEPER_DONE ? EINTR : report.value;
        record_exit(server, W_EXITCODE(cli_fail_exec(server->spec->arguments.items[0], error), 0));
        if (report.kind == KEEPER_DONE)
                reap_child(server, server->keeper_pid);
        disconnect_keeper(server);
        return 0;
}

void server_release(struct server *server) {
        server->is_status_ignored |= options_allow_parking(&server->spec->options) && server->is_in_use &&
                                     server->fds[LAUNCH_STDIN] >= 0;
        fd_close_all(server->fds, LAUNCH_FD_COUNT);
        send_command(server, SHIM_COMMAND_STOP);
        server->is_in_use = false;
        signals_unblock(&server->signals);
}

void server_stop(struct server *server) {
        server->is_stopping = true;
        send_command(server, SHIM_COMMAND_CONFIRM_SIGNALED);
        send_command(server, SHIM_COMMAND_STOP);
}

bool server_end_cleanly(struct server *server) {
        bool is_clean = server->is_in_use && !server->is_stopping &&
                        (WIFEXITED(server->status) || server->was_signaled);

        if (is_clean)
                send_command(server, SHIM_COMMAND_END_CLEANLY);
        return is_clean;
}

void server_handle_signals(struct server *server) {
        signals_forward(&server->signals, server->filter_pipe);
        for (siginfo_t child = {};
             waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0 && child.si_pid;
             child.si_pid = 0)
                reap_child(server, child.si_pid);
}

void server_handle_report(struct server *server) {
        struct keeper_status report = receive_report(server);

        if (report.kind == KEEPER_DONE)
                server->keeper_socket = fd_close(server->keeper_socket);
        if (!server->is_running)
                return;
        /* A signal to the process group may have killed the server before the shim has read its own copy. */
        signals_forward(&server->signals, server->filter_pipe);
        if (report.kind == KEEPER_STOPPED) {
                signals_mirror_stop(&server->signals, report.value);
                return;
        }
        if (report.kind == KEEPER_DONE)
                reap_child(server, server->keeper_pid);

        int status = report.kind == KEEPER_EXITED ? report.value : W_EXITCODE(0, SIGKILL);
        server->was_signaled = signals_caused_exit(&server->signals, status);
        send_command(server, server->was_signaled ? SHIM_COMMAND_CONFIRM_SIGNALED : SHIM_COMMAND_CONFIRM);
        record_exit(server, status);
}
