#pragma once

#include "bench/load/client.h"

/* The interface between client.c and its transports. */

struct outgoing_message {
        const char *method;
        const char *tool; /* or nullptr */
        struct span params;
        bool is_request;
        bool can_block; /* until the response arrives */
};

struct transport {
        bool performs_handshake; /* as part of `open` */
        void (*open)(struct client *client);
        void (*send)(struct client *client, const struct outgoing_message *message);
        void (*receive)(struct client *client); /* blocks for one read at most */
        void (*close)(struct client *client);
        int (*get_fd)(const struct client *client); /* if nullptr, input.fd is used */
};

extern const struct transport stdio_transport, http_transport, library_transport;

/* Appends the JSON of `message` up to its params. The caller appends the params and one closing brace. */
void client_write_prefix(const struct client *client, const struct outgoing_message *message,
                         struct buffer *out);

void client_handle_message(struct client *client, struct span message);

/* For a transport that has matched ids and tokens itself. */
void client_handle_result(struct client *client, struct span result);
void client_handle_notification(struct client *client, struct span params);
