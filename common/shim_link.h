#pragma once

#include "common/keeper.h"

/* The SOCK_SEQPACKET socket between the shim of a dedicated lease and that lease's worker. The shim starts
 * the server, and keeps a copy of each descriptor that it passes, so the server can outlive a broker. */

enum shim_message_kind {
        /* From the broker. */
        SHIM_LEASE_OPENED,
        SHIM_START_SERVER,        /* the response is SHIM_SERVER_STARTED, also for a running server */
        SHIM_RELEASE_SERVER,      /* the session is closing: close the copies */
        SHIM_CLOSE_SERVER_INPUT,  /* the host's EOF has been delivered */
        SHIM_CLOSE_SERVER_OUTPUT, /* a write to the host has failed */
        SHIM_CLOSE_HOST_INPUT,    /* the server has closed its stdin */
        SHIM_CLOSE_HOST_OUTPUT,   /* the server has closed its stdout */

        /* From the shim. Before SHIM_BEGIN it may still abort, so the broker reads no input. */
        SHIM_BEGIN,
        SHIM_SERVER_STARTED,
        SHIM_HOST_OUTPUT_CLOSED,
};

struct shim_message {
        enum shim_message_kind kind;

        /* Of SHIM_SERVER_STARTED. */
        int error; /* errno */
        pid_t keeper_pid;
        pid_t server_pid;
        int fds[LAUNCH_FD_COUNT]; /* valid if `error` is 0; the receiver owns its copies */
};

/* A flag in a uint32_t of the ledger. While it is clear, the broker has no buffered bytes or protocol state
 * for the lease. If the broker exits then, the next broker or the shim can continue with the same server. */
constexpr int SHIM_LEDGER_FLAGS_OFFSET = 24;
constexpr uint32_t SHIM_LEDGER_BUSY = 0x2U;

/* Non-blocking. These return 0 or -errno, with -EPIPE at EOF. Lost descriptors set `error` to EMFILE. */
int shim_message_send(int socket, const struct shim_message *message);
[[nodiscard]] int shim_message_receive(int socket, struct shim_message *message);
