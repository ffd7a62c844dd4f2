#include "bench/load/transport.h"
#include "bench/wire/envelope.h"

static uint16_t get_port(const struct target *target) {
        return target->broker ? target->broker->port : target->port;
}

static void http_open(struct client *client) {
        client->input.fd = loopback_connect(get_port(&client->target));
        if (client->input.fd < 0)
                fail("connection to port %u refused", get_port(&client->target));
}

static void append_header(struct buffer *out, struct span name, const char *value) {
        if (!value || !value[0])
                return;
        buffer_append(out, name);
        buffer_append(out, span_from_string(value));
        buffer_append(out, SPAN("\r\n"));
}

static struct buffer *begin_request(struct client *client, const char *http_method, size_t body_size) {
        const struct target *target = &client->target;
        struct buffer *headers = &client->prefix;
        char start[160];

        snprintf(start, sizeof(start),
                 "%s /mcp%s%s HTTP/1.1\r\nHost: 127.0.0.1:%u\r\nContent-Length: %zu\r\n", http_method,
                 target->broker ? "/" : "", target->broker ? target->mode : "", get_port(target), body_size);
        buffer_assign(headers, span_from_string(start));
        buffer_append(headers,
                      SPAN("Authorization: Bearer " BROKER_TOKEN "\r\nContent-Type: application/json\r\n"
                           "Accept: application/json, text/event-stream\r\n"));
        append_header(headers, SPAN("MCP-Protocol-Version: "),
                      target->is_modern ? MODERN_PROTOCOL_VERSION : LEGACY_PROTOCOL_VERSION);
        append_header(headers, SPAN("Mcp-Session-Id: "), client->response.session);
        return headers;
}

static void write_request(const struct client *client, const struct span *parts, size_t part_count) {
        if (!write_parts(client->input.fd, parts, part_count))
                fail("the HTTP server closed the connection of client %u", client->number);
}

/* Reads once. Returns true if that completed a response. */
static bool read_response(struct client *client) {
        struct http_message *response = &client->response;

        if (!stream_fill(&client->input))
                fail("the HTTP server closed the connection of client %u", client->number);
        if (!http_parse_message(response, &client->input))
                return false;
        if (!span_starts_with(span_from_string(response->start_line), SPAN("HTTP/1.1 2")))
                fail("client %u got %s: %.*s", client->number, response->start_line,
                     SPAN_ARGS(response->body));
        return true;
}

static void wait_for_response(struct client *client) {
        while (!read_response(client))
                continue;
}

static void http_send(struct client *client, const struct outgoing_message *message) {
        CLEANUP(buffer_deinit) struct buffer start = {};

        client_write_prefix(client, message, &start);

        struct buffer *headers = begin_request(client, "POST", start.size + message->params.size + 1);
        if (client->target.is_modern) {
                append_header(headers, SPAN("Mcp-Method: "), message->method);
                append_header(headers, SPAN("Mcp-Name: "), message->tool);
        }

        struct span parts[] = { get_span_or_fail(headers), SPAN("\r\n"), get_span_or_fail(&start),
                                message->params, SPAN("}") };
        write_request(client, parts, ARRAY_SIZE(parts));
        if (!message->is_request)
                wait_for_response(client);
}

static void handle_events(struct client *client, struct span events) {
        const struct span data = SPAN("data: ");
        struct stream lines = { .bytes = { .data = (char *)events.data, .size = events.size } };
        struct span line;

        while (stream_read_line(&lines, &line))
                if (line.size > data.size && span_starts_with(line, data))
                        client_handle_message(client, span_skip(line, data.size));
}

static void http_receive(struct client *client) {
        if (!read_response(client))
                return;
        if (client->response.is_event_stream)
                handle_events(client, client->response.body);
        else
                client_handle_message(client, client->response.body);
        if (client->is_waiting)
                fail("client %u got an HTTP response without a JSON-RPC response", client->number);
}

static void http_close(struct client *client) {
        if (!client->response.session[0])
                return;

        struct span parts[] = { get_span_or_fail(begin_request(client, "DELETE", 0)), SPAN("\r\n") };
        write_request(client, parts, ARRAY_SIZE(parts));
        wait_for_response(client);
}

const struct transport http_transport = {
        .open = http_open,
        .send = http_send,
        .receive = http_receive,
        .close = http_close,
};
