#include "client/cli/dedicated/keeper.h"

#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "client/cli/cli.h"
#include "client/cli/dedicated/stderr_relay.h"
#include "common/deadline.h"

/* A host may wait for the exit before it reads stderr. The rest is then delivered after the exit. */
constexpr uint64_t STDERR_DELIVERY_TIMEOUT = KEEPER_GRACE_PERIOD;

enum keeper_state {
        STATE_RUNNING,
        STATE_FLUSHING,   /* the server has exited, and its stderr is being written to the host */
        STATE_CONFIRMING, /* the exit was reported to the shim */
        STATE_REPORTED,   /* the exit was also reported to the broker */
};

struct dedicated_keeper {
        struct keeper core;
        const struct spec *spec;
        enum keeper_state state;
        int shim_socket; /* -1 after its EOF */
        bool is_confirmed;
        bool was_signaled;
        bool has_ended_cleanly;
        int filter_pidfd;
        uint64_t flush_size;
        uint64_t flush_deadline;
        struct stderr_relay stderr_relay;
};

/* The host must see EOF on a descriptor that it passed, once the server and the shim have closed it. */
static void close_fds_except(int first, const int *kept_fds, size_t kept_count) {
        for (unsigned from = (unsigned)first;;) {
                unsigned next = UINT_MAX;

                for (size_t i = 0; i < kept_count; i++)
                        if (kept_fds[i] >= (int)from)
                                next = MIN(next, (unsigned)kept_fds[i]);
                if (next > from)
                        close_range(from, next - 1, 0);
                if (next == UINT_MAX)
                        return;
                from = next + 1;
        }
}

static struct keeper_status exec_server(const void *context) {
        const struct keeper_setup *setup = context;
        char **arguments = setup->spec->arguments.items;

        for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
                if (setup->fds[fd] >= 0 && dup2(setup->fds[fd], fd) < 0)
                        return (struct keeper_status){ KEEPER_NO_PROCESS, errno };
        signals_restore(setup->signals);
        execvpe(arguments[0], arguments, setup->spec->environment.items ?: (char *[]){ nullptr });
        return (struct keeper_status){ KEEPER_BAD_PROGRAM, errno };
}

/* Forks the signal filter (see signals.h). Returns its pidfd, or -1 with errno set. */
static int start_signal_filter(int filter_pipe, pid_t server_pid, bool is_shim_group_leader) {
        CLEANUP(fd_closep) int server_pidfd = pidfd_open(server_pid, 0);
        pid_t pid = server_pidfd >= 0 ? fork() : -1;

        if (pid != 0)
                return pid < 0 ? -1 : pidfd_open(pid, 0);
        process_title_set("mcpool-signals");
        close_fds_except(STDIN_FILENO, (int[]){ filter_pipe, server_pidfd }, 2);
        signals_run_filter(filter_pipe, server_pidfd, server_pid, is_shim_group_leader);
        _exit(EXIT_SUCCESS);
}

static struct keeper_status start_server(struct dedicated_keeper *keeper, const struct keeper_setup *setup) {
        bool is_shim_group_leader = getpgrp() == getppid();
        int r = keeper_init(&keeper->core, setup->fds[KEEPER_FD_LINK]);

        if (r < 0)
                return (struct keeper_status){ KEEPER_NO_PROCESS, -r };
        if (setup->spec->options.keep_detached)
                keeper_keep_detached(&keeper->core);

        struct keeper_status status = keeper_spawn(exec_server, setup);
        keeper_set_server(&keeper->core, status.kind == KEEPER_STARTED ? status.value : 0, getsid(0));
        if (status.kind != KEEPER_STARTED)
                return status;
        keeper->filter_pidfd =
                start_signal_filter(setup->fds[KEEPER_FD_FILTER_PIPE], status.value, is_shim_group_leader);
        if (keeper->filter_pidfd < 0) {
                status = (struct keeper_status){ KEEPER_NO_PROCESS, errno };
                keeper_schedule_kill(&keeper->core);
        }
        return status;
}

static void detach_from_host(struct dedicated_keeper *keeper, const int *fds) {
        const int kept_fds[] = { fds[KEEPER_FD_STDERR_SOURCE], fds[KEEPER_FD_LOG],     fds[KEEPER_FD_LINK],
                                 fds[KEEPER_FD_SHIM],          keeper->core.signal_fd, keeper->filter_pidfd };

        setsid();
        close_fds_except(STDERR_FILENO + 1, kept_fds, ARRAY_SIZE(kept_fds));
        stderr_relay_init(&keeper->stderr_relay, fds[KEEPER_FD_STDERR_SOURCE], fds[KEEPER_FD_LOG]);
        for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
                fd_replace_with_null(fd);
}

static void read_shim_commands(struct dedicated_keeper *keeper) {
        while (keeper->shim_socket >= 0) {
                char command = SHIM_COMMAND_STOP;
                ssize_t count = recv(keeper->shim_socket, &command, 1, MSG_DONTWAIT);

                if (count < 0 && errno == ECONNRESET)
                        continue; /* it is reported before the remaining commands */
                if (count < 0 && errno == EAGAIN)
                        return;
                if (count <= 0)
                        keeper->shim_socket = fd_close(keeper->shim_socket);
                keeper->is_confirmed = true;
                keeper->was_signaled |= command == SHIM_COMMAND_CONFIRM_SIGNALED;
                keeper->has_ended_cleanly |= command == SHIM_COMMAND_END_CLEANLY;
                if (keeper->has_ended_cleanly)
                        keeper_keep_detached(&keeper->core);
                if (command == SHIM_COMMAND_STOP)
                        keeper_schedule_termination(&keeper->core, KEEPER_GRACE_PERIOD);
        }
}

static void report_stop(const struct dedicated_keeper *keeper) {
        siginfo_t server = {};

        if (waitid(P_PID, (id_t)keeper->core.server_pid, &server, WSTOPPED | WNOHANG) == 0 && server.si_pid)
                keeper_send_status(keeper->shim_socket,
                                   (struct keeper_status){ KEEPER_STOPPED, server.si_status });
}

static void update_state(struct dedicated_keeper *keeper) {
        struct keeper *core = &keeper->core;
        struct keeper_status exit_report = { KEEPER_EXITED, core->server_status };

        if (keeper->state == STATE_RUNNING && core->has_server_exited) {
                /* Reap the filter immediately, or it would be reported as an orphan of the server. */
                pidfd_send_signal(keeper->filter_pidfd, SIGKILL, nullptr, 0);
                waitid(P_PIDFD, (id_t)keeper->filter_pidfd, &(siginfo_t){}, WEXITED);
                keeper->flush_size = stderr_relay_get_written_size(&keeper->stderr_relay);
                keeper->flush_deadline = get_monotonic_time() + STDERR_DELIVERY_TIMEOUT;
                keeper->state = STATE_FLUSHING;
        }
        if (keeper->state == STATE_FLUSHING && (keeper->stderr_relay.delivered_size >= keeper->flush_size ||
                                                get_monotonic_time() >= keeper->flush_deadline)) {
                keeper_send_status(keeper->shim_socket, exit_report);
                keeper->state = STATE_CONFIRMING;
        }
        /* A broker that requested termination needs no confirmation, and must not wait for a stopped shim. */
        if (keeper->state == STATE_CONFIRMING &&
            (keeper->is_confirmed || keeper_get_deadline(core) != TIMEOUT_INFINITE)) {
                if (keeper->was_signaled)
                        exit_report.kind = KEEPER_EXITED_AFTER_SIGNAL;
                keeper_send_status(core->control_fd, exit_report);
                keeper->state = STATE_REPORTED;
        }
        /* After a clean exit, the remaining descendants get the grace period to finish or detach. */
        if (keeper->state == STATE_REPORTED && core->term_at != TIMEOUT_INFINITE &&
            !keeper->has_ended_cleanly)
                keeper_schedule_termination(core, 0);
}

static void wait_for_event(struct dedicated_keeper *keeper, uint64_t deadline) {
        struct pollfd fds[3 + STDERR_RELAY_FD_COUNT] = {
                { .fd = keeper->core.control_fd, .events = POLLIN },
                { .fd = keeper->core.signal_fd, .events = POLLIN },
                { .fd = keeper->shim_socket, .events = POLLIN },
        };

        stderr_relay_get_fds(&keeper->stderr_relay, fds + 3);
        deadline_poll(fds, ARRAY_SIZE(fds), deadline);
        /* The keeper forwards no signal: a sender that signals the whole tree also signals the server. */
        keeper_read_signals(&keeper->core);
        stderr_relay_transfer(&keeper->stderr_relay);
}

static void supervise_tree(struct dedicated_keeper *keeper) {
        for (;;) {
                keeper_read_commands(&keeper->core);
                read_shim_commands(keeper);

                bool has_children = keeper_reap_children(&keeper->core);
                if (!keeper->core.has_server_exited)
                        report_stop(keeper);
                update_state(keeper);
                if (keeper->state == STATE_REPORTED && !has_children)
                        return;
                keeper_send_due_signals(&keeper->core);
                wait_for_event(keeper, MIN(keeper_get_deadline(&keeper->core),
                                           keeper->state == STATE_FLUSHING ? keeper->flush_deadline
                                                                           : TIMEOUT_INFINITE));
        }
}

static struct keeper_status exec_on_stop(const void *context) {
        const struct dedicated_keeper *keeper = context;
        struct string_list environment = keeper->spec->environment;
        char pid[16];
        sigset_t no_signals;

        setsid();
        sigemptyset(&no_signals);
        sigprocmask(SIG_SETMASK, &no_signals, nullptr);
        snprintf(pid, sizeof(pid), "%d", keeper->core.server_pid);
        if (string_list_set_variable(&environment, KEEPER_PID_VARIABLE, pid) == 0)
                execle("/bin/sh", "sh", "-c", keeper->spec->options.on_stop, nullptr, environment.items);
        return (struct keeper_status){ KEEPER_BAD_PROGRAM, errno };
}

/* Keeps relaying, so that a surviving detached descendant does not lose its stderr. */
static void relay_remaining_stderr(struct dedicated_keeper *keeper) {
        uint64_t deadline = keeper->core.keeps_detached ? TIMEOUT_INFINITE
                                                        : get_monotonic_time() + STDERR_DELIVERY_TIMEOUT;

        keeper_close_control_socket(&keeper->core);
        keeper->shim_socket = fd_close(keeper->shim_socket);
        while (keeper->stderr_relay.source >= 0 && get_monotonic_time() < deadline) {
                wait_for_event(keeper, deadline);
                keeper_reap_children(&keeper->core);
        }
}

void dedicated_keeper_run(const struct keeper_setup *setup) {
        struct dedicated_keeper keeper = { .spec = setup->spec,
                                           .shim_socket = setup->fds[KEEPER_FD_SHIM],
                                           .filter_pidfd = -1 };

        process_title_set(KEEPER_PROGRAM);

        struct keeper_status start_status = start_server(&keeper, setup);
        detach_from_host(&keeper, setup->fds);
        keeper_send_status(keeper.shim_socket, start_status);
        if (start_status.kind == KEEPER_STARTED) {
                supervise_tree(&keeper);
        } else {
                keeper_send_status(keeper.core.control_fd, start_status);
                keeper_supervise_tree(&keeper.core);
        }
        keeper_send_status(keeper.core.control_fd, (struct keeper_status){ KEEPER_DONE, 0 });
        if (start_status.kind == KEEPER_STARTED && setup->spec->options.on_stop)
                keeper_run_on_stop(&keeper.core, exec_on_stop, &keeper);
        relay_remaining_stderr(&keeper);
        _exit(EXIT_SUCCESS);
}
