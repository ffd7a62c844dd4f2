#pragma once

#include "broker/upstream/upstream.h"

/* The dedicated stdio transport: the client's shim starts the server, and its bytes are relayed unmodified.
 * The relay events replace `on_message` and `on_failed`, and the functions below extend `upstream_ops`. */

struct shim_connection;

enum relay_direction {
        RELAY_TO_SERVER,
        RELAY_TO_HOST,
};

struct server_exit {
        bool is_success;     /* exit status 0 */
        bool was_signaled;   /* by its host */
        bool is_output_open; /* a descendant still has its stdout open */
        const char *description;
};

struct relay_events {
        void (*on_activity)(struct upstream *upstream); /* before each read, and after each write */
        bool (*accepts_partial_line)(struct upstream *upstream);

        /* `message` is the parsed line that ends with `bytes`; nullptr if it is incomplete or unparsed. */
        void (*on_output)(struct upstream *upstream, const struct message *message, struct span bytes);

        /* The output is not one JSON value per line. The handler may make the upstream opaque. */
        void (*on_unobservable)(struct upstream *upstream, const char *reason);

        /* The server has closed its end of `direction`, and has not exited. */
        void (*on_half_closed)(struct upstream *upstream, enum relay_direction direction);
        void (*on_exited)(struct upstream *upstream, const struct server_exit *exit);
};

[[nodiscard]] int dedicated_upstream_open(struct upstream **out, const struct upstream_request *request,
                                          struct shim_connection *shim, const struct relay_events *events);

void dedicated_upstream_write(struct upstream *upstream, struct span bytes);
void dedicated_upstream_set_opaque(struct upstream *upstream); /* further output is relayed unparsed */

/* Idempotent. For RELAY_TO_SERVER, the server gets EOF after the bytes that are already buffered. */
void dedicated_upstream_close_direction(struct upstream *upstream, enum relay_direction direction);

/* Closes the server's stdin and terminates it, as after an I/O error. The exit event follows. */
void dedicated_upstream_stop_server(struct upstream *upstream);
bool dedicated_upstream_is_idle(const struct upstream *upstream); /* running, and no byte is buffered */
