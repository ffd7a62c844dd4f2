#pragma once

#include "client/cli/dedicated/signals.h"
#include "common/keeper.h"
#include "common/spec.h"

/* The keeper of a dedicated server is a fork of the shim, so the server inherits the host's whole context.
 * Besides its link to the broker it has a socket to the shim, on which it reports the start and the exit. */

/* Sent by the shim, one byte each. EOF counts as SHIM_COMMAND_CONFIRM and SHIM_COMMAND_STOP. */
enum shim_command : char {
        /* The keeper reports the exit to the broker only after a command, which may precede the exit. */
        SHIM_COMMAND_CONFIRM = 'c',
        SHIM_COMMAND_CONFIRM_SIGNALED = 'S', /* the host signaled the server, so its exit is not a crash */
        SHIM_COMMAND_STOP = 's',             /* as KEEPER_STOP */
        SHIM_COMMAND_END_CLEANLY = 'e',      /* after the exit: do not terminate detached descendants */
};

/* The keeper's descriptors. The first three are indexed by the server's descriptor numbers. */
enum keeper_fd {
        KEEPER_FD_SERVER_STDIN,
        KEEPER_FD_SERVER_STDOUT,
        KEEPER_FD_SERVER_STDERR, /* this and the next are -1 if the server inherits stderr */
        KEEPER_FD_STDERR_SOURCE,
        KEEPER_FD_LOG,
        KEEPER_FD_LINK,
        KEEPER_FD_SHIM,
        KEEPER_FD_FILTER_PIPE,
        KEEPER_FD_COUNT
};

struct keeper_setup {
        const struct spec *spec;
        const struct signal_state *signals;
        int fds[KEEPER_FD_COUNT];
};

/* The keeper's main function. Called in the forked child, with all signals blocked. */
[[noreturn]] void dedicated_keeper_run(const struct keeper_setup *setup);
