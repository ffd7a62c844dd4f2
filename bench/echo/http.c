#include "bench/wire/http.h"

#include <sys/epoll.h>

#include "bench/echo/server.h"
#include "bench/wire/fail.h"

#define EMPTY_RESPONSE(status) SPAN("HTTP/1.1 " status "\r\nContent-Length: 0\r\n\r\n")
#define EVENT_START "data: "
#define EVENT_END "\n\n"

struct connection {
        struct responder responder;
        struct server *server;
        struct stream stream;
        struct http_message request;
        struct buffer headers;
        bool has_responded; /* to the current request */
        bool is_streaming;
};

static void begin_response(struct connection *connection, bool is_streaming, size_t size) {
        struct buffer *headers = &connection->headers;

        buffer_append(headers, SPAN("HTTP/1.1 200 OK\r\n"));
        if (!connection->server->is_modern && !connection->request.session[0])
                buffer_append(headers, SPAN("Mcp-Session-Id: echo\r\n"));
        if (is_streaming)
                buffer_append(headers,
                              SPAN("Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"));
        else
                buffer_printf(headers, "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n", size);
        connection->has_responded = true;
        connection->is_streaming = is_streaming;
}

/* Sends a response as application/json, unless a notification has already started an event stream. */
static void send_message(struct responder *responder, const struct span parts[MESSAGE_PART_COUNT],
                         bool is_response) {
        struct connection *connection = CONTAINER_OF(responder, struct connection, responder);
        size_t size = get_total_size(parts, MESSAGE_PART_COUNT);
        struct span end = SPAN_NONE;

        buffer_clear(&connection->headers);
        if (!connection->has_responded)
                begin_response(connection, !is_response, size);
        if (connection->is_streaming) {
                buffer_printf(&connection->headers, "%zx\r\n" EVENT_START,
                              size + strlen(EVENT_START EVENT_END));
                end = is_response ? SPAN(EVENT_END "\r\n0\r\n\r\n") : SPAN(EVENT_END "\r\n");
        }

        struct span bytes[] = {
                get_span_or_fail(&connection->headers), parts[0], parts[1], parts[2], parts[3], end
        };
        write_parts(connection->stream.fd, bytes, ARRAY_SIZE(bytes));
}

static void serve_request(struct connection *connection) {
        struct span start_line = span_from_string(connection->request.start_line);
        struct span fallback = EMPTY_RESPONSE("405 Method Not Allowed");

        connection->has_responded = false;
        if (span_starts_with(start_line, SPAN("POST "))) {
                server_handle_message(connection->server, connection->request.body, &connection->responder);
                fallback = EMPTY_RESPONSE("202 Accepted");
        } else if (span_starts_with(start_line, SPAN("DELETE "))) {
                fallback = EMPTY_RESPONSE("200 OK");
        }
        if (!connection->has_responded)
                write_parts(connection->stream.fd, &fallback, 1);
        connection->request.session[0] = '\0';
}

static void serve_connection(struct connection *connection) {
        if (stream_fill(&connection->stream)) {
                while (http_parse_message(&connection->request, &connection->stream))
                        serve_request(connection);
                return;
        }
        stream_deinit(&connection->stream);
        http_message_deinit(&connection->request);
        buffer_deinit(&connection->headers);
        free(connection);
}

static void watch_fd(int epoll_fd, int fd, struct connection *connection) {
        struct epoll_event event = { .events = EPOLLIN, .data.ptr = connection };

        CHECK_SYSCALL(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event));
}

static void accept_connection(struct server *server, int epoll_fd, int listener) {
        struct connection *connection = allocate_or_fail(1, sizeof(*connection));

        connection->responder.send = send_message;
        connection->server = server;
        connection->stream.fd = CHECK_SYSCALL(accept(listener, nullptr, nullptr));
        watch_fd(epoll_fd, connection->stream.fd, connection);
}

void serve_http(struct server *server, uint16_t port) {
        int epoll_fd = CHECK_SYSCALL(epoll_create1(0)), listener = loopback_listen(port);

        watch_fd(epoll_fd, listener, nullptr);
        for (;;) {
                struct epoll_event ready[64];
                int ready_count = CHECK_SYSCALL(epoll_wait(epoll_fd, ready, ARRAY_SIZE(ready), -1));

                for (int i = 0; i < ready_count; i++) {
                        if (ready[i].data.ptr)
                                serve_connection(ready[i].data.ptr);
                        else
                                accept_connection(server, epoll_fd, listener);
                }
        }
}
