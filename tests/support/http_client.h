#pragma once

#include "tests/support/support.h"

/*
 * A client of the HTTP listener on a raw socket, so that a test controls every byte and when to disconnect.
 * Each request has its own connection. In JSON arguments, each ' is replaced by ".
 */

#define ALICE "alice-0123456789abcdef"
#define BOB "bob-0123456789abcdef"

/* Writes `servers`, the members of mcpServers, to config.json. */
void config_write(const char *servers, ...) PRINTF_LIKE(1);

/* The same for one server, "mock": a mock_server with these members in its `pool`. */
void config_write_mock(const char *pool);

struct http_client {
        int port;
        const char *path;
        const char *token;   /* or nullptr */
        const char *session; /* or nullptr */
        /* Whole header lines, or nullptr. Each replaces the default header of the same name. */
        const char *extra_headers;
};

/*
 * Starts a daemon with config.json and the file `tokens`, in which ALICE and BOB are different tenants.
 * Returns a client with ALICE's token.
 */
struct http_client listener_start(const char *flags);
struct http_client listener_start_after(const char *prelude, const char *flags);

struct http_response {
        int fd;
        int status;          /* 0 until the headers are read */
        const char *headers; /* nullptr until then */
        struct buffer unread;
        struct buffer body;
        size_t event_offset; /* in `body`, of the next event */
        bool is_complete;
};

struct http_response *http_client_connect(int port);
void http_client_write(struct http_response *response, struct span bytes);
const char *http_client_format_headers(const struct http_client *client, const char *method,
                                       size_t body_size);

/* These return once the request is sent. */
struct http_response *http_client_send(const struct http_client *client, const char *method,
                                       const char *body);
struct http_response *http_client_post(const struct http_client *client, const char *message, ...)
        PRINTF_LIKE(2);

/* The legacy era. */
struct http_client http_client_initialize(struct http_client client,
                                          const char *capabilities); /* returns a client with a new session */
struct http_response *legacy_start_call(const struct http_client *client, const char *tool,
                                        const char *arguments);
json_object *legacy_call(const struct http_client *client, const char *tool, const char *arguments);

/* The modern era. `params` are members, without braces. `name` is for Mcp-Name, or nullptr. */
struct http_response *modern_start_request(const struct http_client *client, const char *method,
                                           const char *name, const char *params);
struct http_response *modern_start_call(const struct http_client *client, const char *tool,
                                        const char *arguments);
json_object *modern_call(const struct http_client *client, const char *tool, const char *arguments);

/* These block until they have read the part of the response that they return. */
int http_response_get_status(struct http_response *response);
const char *http_response_get_header(struct http_response *response,
                                     const char *name);              /* "" if there is none */
const char *http_response_read_body(struct http_response *response); /* reads all of it, and disconnects */
json_object *http_response_read_json(struct http_response *response);
json_object *http_response_read_event(struct http_response *response); /* nullptr at the end of the stream */
/* The JSON body, or a stream's last event. */
json_object *http_response_read_final_message(struct http_response *response);

bool http_response_is_disconnected(struct http_response *response); /* does not block */
void http_response_disconnect(struct http_response *response);
