#pragma once

#include <signal.h>
#include <stdint.h>

/*
 * Each signal from the host must reach the server exactly once. A signal to the process group reaches it
 * directly, and one to the shim's pid must be forwarded, but the shim cannot distinguish the two. So it
 * passes each signal to a filter: a process in the same group, which forwards the signals that it has not
 * received itself. The keeper cannot be the filter, since it must survive a SIGKILL to the group.
 */

/* The shim's signal state. While there is no server, signals have their inherited effect on the shim. */
struct signal_state {
        sigset_t inherited_mask;
        bool was_sigchld_ignored;
        bool is_stop_requested; /* a stop signal was received, and no SIGCONT since */
        sigset_t received;
        uint64_t last_terminating_at; /* time of the last signal that terminates by default, or 0 */
        int fd;                       /* a signalfd */
};

[[nodiscard]] int signals_init(struct signal_state *state); /* 0 or -errno */
void signals_block_all(struct signal_state *state);         /* for a new server; also clears `received` */
void signals_unblock(const struct signal_state *state);     /* except SIGCHLD and SIGPIPE */
void signals_restore(const struct signal_state *state);     /* restores the inherited state, before an exec */

void signals_forward(struct signal_state *state, int filter_pipe); /* all pending; the pipe may be -1 */

/* Whether the host's signals caused the server's exit with the wait status `status`. */
bool signals_caused_exit(const struct signal_state *state, int status);

/* The signal `number` has stopped the server. If the host requested that, stops this process too. */
void signals_mirror_stop(struct signal_state *state, int number);

/* If the wait status `status` has a signal, raises that signal. Otherwise returns its exit status. */
int signals_mirror_exit(int status);

/* The filter's main function. It starts with all signals blocked, and ends at EOF on `filter_pipe`. */
void signals_run_filter(int filter_pipe, int server_pidfd, pid_t server_pid, bool is_shim_group_leader);
