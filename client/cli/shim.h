#pragma once

#include "client/cli/host_streams.h"
#include "client/lib/control_socket.h"
#include "client/lib/target.h"

/* The process that a host runs as its server. It passes its stdin and stdout to each broker in turn. */
struct shim {
        struct host_streams streams;
        struct connect_options options;
        struct control_socket control;
        struct frame checkout; /* holds the descriptors that are passed to each broker */
        uint64_t attached_at;
        unsigned fast_reconnect_count;
};

/* Finds or starts a broker and checks out. Returns an enum mcpool_status; a failure leaves stdin unread. */
typedef int (*shim_attach_function)(void *context);

/* Returns an enum mcpool_status. The shim needs shim_deinit() even on failure. */
[[nodiscard]] int shim_init(struct shim *shim, const struct mcpool_target *target, const char *socket_path);
void shim_deinit(struct shim *shim);

/* Calls `attach` after the loss of a broker. Returns false, after printing an error, if that fails. */
bool shim_reattach(struct shim *shim, shim_attach_function attach, void *context);

/* Serves a pooled, remote or named server until the lease ends or the host disconnects. Returns an enum
 * mcpool_status: MCPOOL_OK if it attached to a broker, and then `*exit_status` is set. */
int shim_run_pooled(struct shim *shim, int *exit_status);
