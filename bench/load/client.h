#pragma once

/* The load generator's MCP client, and the targets that it connects to. */

#include <mcpool.h>

#include "bench/load/broker.h"
#include "bench/wire/http.h"
#include "bench/wire/workload.h"

enum transport_type {
        TRANSPORT_DIRECT, /* stdio, to a server that the client starts */
        TRANSPORT_SHIM,
        TRANSPORT_LIBRARY,
        TRANSPORT_HTTP,
};

/* A server, and the transport and options with which a client connects to it. */
struct target {
        enum transport_type transport_type;
        const struct broker *broker; /* nullptr for a connection without mcpool */
        struct command server;       /* defaults to the echo server */
        uint16_t port;               /* if nonzero, an HTTP server at /mcp replaces `server` */
        bool is_modern;
        bool uses_sockets; /* stdio uses socket pairs instead of pipes, as in Node */

        const char *mode; /* pool options, each nullptr unless given */
        const char *tenant;
        const char *spares;
        const char *park_after;
};

struct command target_get_server_command(const struct target *target);

/* Returns the `mcpool` command line for `target`. `operands` follow the options. */
struct command target_build_command(const struct target *target, const char *subcommand,
                                    struct command operands);

/* Converts `target` for libmcpool. The caller frees the result. */
struct mcpool_target *target_create_for_library(const struct target *target);
int check_status(int status); /* fails the scenario on a negative mcpool status */

/* One connection, with at most one request in flight. A wrong or missing response fails the scenario. */
struct client {
        struct target target;
        pid_t pid; /* of the shim or the direct server, else 0 */
        struct stream input;
        int output_fd;
        struct http_message response;
        struct mcpool *pool;
        struct mcpool_lease *lease;

        uint32_t number;        /* unique in the scenario */
        uint32_t request_count; /* also the last id, so ids collide between clients, as in real use */
        struct buffer prefix;   /* of the message being sent: HTTP headers, or JSON up to the params */
        struct buffer params;
        enum workload workload; /* for which `params` was built */
        char *marker_field;     /* in `params` */

        bool is_waiting;
        bool is_workload_request; /* the request in flight is for `workload` */
        unsigned progress_count;
        uint64_t sent_at;
        uint64_t responded_at; /* sampled before the response is verified */
};

void client_open(struct client *client, const struct target *target);
void client_close(struct client *client);   /* disconnects cleanly, and waits for the process */
void client_release(struct client *client); /* frees only descriptors and memory, after a kill */

/* The handshake has two steps, so that many clients can perform it concurrently. */
void client_begin_handshake(struct client *client);
void client_finish_handshake(struct client *client);
void client_connect(struct client *client,
                    const struct target *target); /* opens and performs the handshake */

/* Sends an arbitrary request, which must succeed. `members` is the JSON inside the braces of its params. */
void client_send(struct client *client, const char *method, const char *members);
void client_send_workload(struct client *client, enum workload workload);

int client_get_fd(const struct client *client); /* readable when client_receive() will not block */
bool client_receive(struct client *client);     /* reads once; returns true if the response is complete */
void client_wait_for_response(struct client *client);
double client_call(struct client *client, enum workload workload); /* returns the latency in ns */

/* Connects and makes one small call. Returns the total time in ns, and leaves the client open. */
double client_measure_first_result(struct client *client, const struct target *target);
