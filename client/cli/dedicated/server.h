#pragma once

#include "client/cli/dedicated/keeper.h"

/* The shim's handle on its most recent server, which it controls through that server's keeper. */
struct server {
        const struct spec *spec;
        struct signal_state signals;

        int fds[LAUNCH_FD_COUNT]; /* copies of the descriptors that the broker gets; -1 once closed */
        int keeper_socket;
        int filter_pipe;
        pid_t keeper_pid;
        pid_t pid;

        bool is_running;
        bool is_in_use;         /* started, and not released */
        bool was_signaled;      /* the host's signals caused its exit */
        bool is_stopping;       /* the host has disconnected */
        bool is_status_ignored; /* it was parked */
        int status;             /* the wait status that the shim mirrors */
};

[[nodiscard]] int server_init(struct server *server, const struct spec *spec); /* 0 or -errno */

/* Starts a keeper and its server, unless one is in use. 0 or -errno. An exec failure counts as an exit. */
[[nodiscard]] int server_start(struct server *server);

void server_close_fd(struct server *server, enum launch_fd index);
void server_close_output(struct server *server); /* its next write gets EPIPE, unless a broker still reads */
void server_release(struct server *server);      /* closes `fds` and terminates the process tree */
void server_stop(struct server *server); /* terminates the tree, but keeps `fds` and the exit status */

/* If the exit was clean, tells the keeper to keep the detached descendants and returns true. */
bool server_end_cleanly(struct server *server);

/* To be called when `signals.fd` or `keeper_socket`, respectively, is readable. */
void server_handle_signals(struct server *server);
void server_handle_report(struct server *server);
