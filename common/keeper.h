#pragma once

#include <signal.h>

#include "common/util.h"

/*
 * A keeper is the parent process of one server. It is a subreaper, so it adopts the server's orphans, and it
 * terminates the whole process tree. The broker executes the keeper of a pooled server, and a shim forks the
 * keeper of a dedicated one. This module is the code that both share.
 */

#define KEEPER_PROGRAM "mcpool-keeper"
constexpr uint64_t KEEPER_GRACE_PERIOD = 2 * SECOND; /* from EOF to TERM, and from TERM to KILL */
constexpr uint64_t KEEPER_ON_STOP_TIMEOUT = 10 * SECOND;
#define KEEPER_PID_VARIABLE "MCPOOL_SERVER_PID"

/* The broker's descriptors for one server. */
enum launch_fd {
        LAUNCH_STDIN,
        LAUNCH_STDOUT,
        LAUNCH_STDERR,
        LAUNCH_CONTROL,
        LAUNCH_FD_COUNT,
};

/* One-byte commands from the broker, on a SOCK_SEQPACKET control socket. EOF counts as KEEPER_STOP. */
enum keeper_command : char {
        KEEPER_START = 'g', /* to a pooled keeper; any other first command cancels the start */
        KEEPER_KEEP_DETACHED = 'D',
        KEEPER_STOP = 's', /* the server's stdin has been closed */
        KEEPER_TERMINATE = 't',
        KEEPER_KILL = 'k',
        KEEPER_SKIP_ON_STOP = 'd', /* after KEEPER_DONE: the broker runs the on-stop command */
};

/* Each comment gives the meaning of `keeper_status.value`. */
enum keeper_status_kind : uint32_t {
        KEEPER_STARTED,             /* the server's pid */
        KEEPER_NO_PROCESS,          /* errno */
        KEEPER_BAD_DIRECTORY,       /* errno */
        KEEPER_BAD_PROGRAM,         /* errno */
        KEEPER_EXITED,              /* the server's wait status */
        KEEPER_EXITED_AFTER_SIGNAL, /* the same, for a dedicated server that its host had signaled */
        KEEPER_STOPPED,             /* to the shim only: the signal that has stopped the server */
        KEEPER_TERMINATED_DETACHED, /* the pid of a descendant that had left the server's process session */
        KEEPER_TERMINATED_ORPHAN,   /* the pid of one that had not, and had outlived the server */
        KEEPER_DONE,                /* all descendants have exited, except detached ones that are kept */
};

struct keeper_status {
        enum keeper_status_kind kind;
        int value;
};

struct keeper {
        int control_fd; /* the control socket; -1 after its EOF */
        int signal_fd;
        pid_t server_pid;
        pid_t server_session;
        bool keeps_detached;
        bool has_server_exited;
        int server_status;
        uint64_t term_at;
        uint64_t kill_at;
};

/* Runs in the forked child. Returns only if exec fails, with the error. */
typedef struct keeper_status (*keeper_exec_function)(const void *context);

/* Makes the calling process a keeper. 0 or -errno. */
[[nodiscard]] int keeper_init(struct keeper *keeper, int control_fd);

/* Forks, and waits until the child has called exec. Returns KEEPER_STARTED or the error. */
struct keeper_status keeper_spawn(keeper_exec_function exec_program, const void *context);

/* Records the spawned process. A descendant outside the process session `session` counts as detached. */
void keeper_set_server(struct keeper *keeper, pid_t pid, pid_t session);
void keeper_keep_detached(struct keeper *keeper); /* exempts detached descendants from termination */
void keeper_close_control_socket(struct keeper *keeper);
void keeper_schedule_kill(struct keeper *keeper); /* makes SIGKILL due now */

void keeper_send_status(int control_fd, struct keeper_status status); /* accepts -1 */

/* Schedules SIGTERM after `delay`, and SIGKILL KEEPER_GRACE_PERIOD later, unless one is due earlier. */
void keeper_schedule_termination(struct keeper *keeper, uint64_t delay);

/* The steps of a keeper's loop. None blocks. */
void keeper_read_commands(struct keeper *keeper);
bool keeper_read_signals(const struct keeper *keeper); /* true if one other than SIGCHLD was pending */
bool keeper_reap_children(struct keeper *keeper);      /* true while a child that is not kept remains */
void keeper_send_due_signals(struct keeper *keeper);

static inline uint64_t keeper_get_deadline(const struct keeper *keeper) {
        return MIN(keeper->term_at, keeper->kill_at);
}

/* Runs those steps until the tree has exited. The server's exit is reported, and terminates the rest. */
void keeper_supervise_tree(struct keeper *keeper);

/* Call after KEEPER_DONE. Runs the on-stop command, unless the broker sends KEEPER_SKIP_ON_STOP. */
void keeper_run_on_stop(struct keeper *keeper, keeper_exec_function exec_command, const void *context);
