#pragma once

#include "tests/unit/worker/fixture.h"

/* A frontend that holds one real lease, and records what the lease sends it. */
struct fake_client {
        struct downstream downstream;
        struct lease *lease; /* nullptr once it has closed */
        struct client_id id;
        json_object *received; /* an array of the messages that no test has taken */
        unsigned discarded_count;
        bool is_drained;
        enum error_code close_code;
};

#define NO_CAPABILITIES "{}"
#define ROOTS_CAPABILITY "{'roots':{}}"
#define MODERN_META                                                                                          \
        "'_meta':{'" META_PREFIX "protocolVersion':'2026-07-28','" META_PREFIX "clientCapabilities':{}}"

struct fake_client *open_client(const char *options);
size_t client_count_received(const struct fake_client *client);
json_object *client_receive(struct fake_client *client);

/* Each of these then runs the pending work. */
void client_send(struct fake_client *client, const char *format, ...) PRINTF_LIKE(2);
void client_send_initialize(struct fake_client *client, const char *capabilities);

/* Opens a client and completes its handshake. If that starts a server, the server answers at once. */
struct fake_client *connect_client(const char *options, const char *capabilities);
void server_complete_handshake(struct fake_server *server); /* one that the broker has begun */
