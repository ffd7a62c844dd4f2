#pragma once

#include <netinet/in.h>

#include "bench/wire/stream.h"

/*
 * A minimal HTTP/1.1 parser for trusted peers on loopback. A general library would take longer for a small
 * call than the broker does, and so dominate the measurement.
 */

enum http_state {
        HTTP_START_LINE,
        HTTP_HEADERS,
        HTTP_BODY,
        HTTP_CHUNK_SIZE,
        HTTP_CHUNK,
};

/* A request or a response. Zero-initialize it, and reuse it for all messages of a connection. */
struct http_message {
        char start_line[64]; /* truncated to fit */
        char session[128];   /* the last Mcp-Session-Id on this connection */
        bool is_event_stream;
        struct span body;

        enum http_state state;
        bool is_chunked;
        size_t expected_size; /* of the body or the chunk */
        struct buffer chunks;
};

void http_message_deinit(struct http_message *message);

/* Parses the input of `stream`. Returns true once `message` is complete; it is valid until the next read. */
bool http_parse_message(struct http_message *message, struct stream *stream);

/* Sockets on 127.0.0.1, blocking and with TCP_NODELAY. */
int loopback_listen(uint16_t port);
int loopback_connect(uint16_t port); /* returns -1 if the connection is refused */
uint16_t loopback_find_free_port(void);
