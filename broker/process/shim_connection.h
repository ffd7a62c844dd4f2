#pragma once

#include "broker/process/spawner.h"
#include "common/shim_link.h"

/* The broker's end of the socket to a shim, on one worker. A channel owns it; processes hold references. */
struct shim_connection;

/* The shim's first message raises `on_committed`, or `on_failed` if its descriptors were lost. */
struct shim_connection_events {
        void (*on_committed)(void *owner); /* the shim has committed to this broker */
        void (*on_failed)(void *owner, int error);
        void (*on_host_output_closed)(void *owner); /* the host has closed its end of the shim's stdout */
};

/* A pending request to start a server. `on_launched` runs exactly once, from the loop. */
struct shim_start {
        STAILQ_ENTRY(shim_start) link;
        launch_callback on_launched;
        void *context;
};

/* Takes `fd`, also on failure. Returns 0 or -errno. */
[[nodiscard]] int shim_connection_new(struct shim_connection **out, struct loop *loop, int fd,
                                      const struct shim_connection_events *events, void *owner);
struct shim_connection *shim_connection_ref(struct shim_connection *connection);
struct shim_connection *shim_connection_unref(struct shim_connection *connection); /* accepts nullptr */

/* Drops the owner's reference, and stops all events. Accepts and returns nullptr. */
struct shim_connection *shim_connection_disown(struct shim_connection *connection);

void shim_connection_send(struct shim_connection *connection, enum shim_message_kind kind);
void shim_connection_start_server(struct shim_connection *connection, struct shim_start *start);
