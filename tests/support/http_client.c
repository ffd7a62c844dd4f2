#include "tests/support/http_client.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>

#define MODERN_META                                                                                          \
        "'_meta':{'io.modelcontextprotocol/protocolVersion':'2026-07-28','progressToken':1,"                 \
        "'io.modelcontextprotocol/clientCapabilities':{'elicitation':{}}}"

void config_write(const char *servers, ...) {
        file_write("config.json", "{\"mcpServers\":{%s}}", replace_single_quotes(FORMAT_ARGUMENTS(servers)));
}

void config_write_mock(const char *pool) {
        config_write("'mock':{'command':'mock_server','pool':{%s}}", pool);
}

struct http_client listener_start_after(const char *prelude, const char *flags) {
        struct http_client client = { .port = reserve_free_port(), .path = "/mcp/mock", .token = ALICE };

        if (!file_exists("config.json"))
                config_write_mock("");
        if (!file_exists("tokens"))
                file_write("tokens", ALICE " alice\n" BOB " bob\n");
        CHECK_SYSCALL(chmod("tokens", 0600) == 0);
        daemon_start_after(prelude,
                           format_string("--config config.json --token-file tokens --listen 127.0.0.1:%d %s",
                                         client.port, flags));
        return client;
}

struct http_client listener_start(const char *flags) {
        return listener_start_after("", flags);
}

struct http_response *http_client_connect(int port) {
        struct sockaddr_in address = { AF_INET, htons((uint16_t)port), { htonl(INADDR_LOOPBACK) }, { 0 } };
        struct timeval timeout = { .tv_sec = WAIT_TIMEOUT / SECOND };
        struct http_response *response = track_allocation(calloc(1, sizeof(*response)));

        response->fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        CHECK_SYSCALL(response->fd >= 0);
        CHECK_SYSCALL(setsockopt(response->fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) == 0);
        CHECK_SYSCALL(connect(response->fd, (struct sockaddr *)&address, sizeof(address)) == 0);
        return response;
}

void http_client_write(struct http_response *response, struct span bytes) {
        CHECK_SYSCALL(send(response->fd, bytes.data, bytes.size, MSG_NOSIGNAL) == (ssize_t)bytes.size);
}

static const char *format_default_header(const struct http_client *client, const char *name,
                                         const char *value) {
        bool is_replaced = client->extra_headers && strstr(client->extra_headers, format_string("%s:", name));

        return value && !is_replaced ? format_string("%s: %s\r\n", name, value) : "";
}

const char *http_client_format_headers(const struct http_client *client, const char *method,
                                       size_t body_size) {
        return format_string(
                "%s %s HTTP/1.1\r\n%s%s%s%s%s%s%s\r\n", method, client->path,
                format_default_header(client, "Host", format_string("127.0.0.1:%d", client->port)),
                format_default_header(client, "Accept", "application/json, text/event-stream"),
                format_default_header(client, "Content-Type", "application/json"),
                format_default_header(client, "Content-Length",
                                      body_size ? format_string("%zu", body_size) : nullptr),
                format_default_header(client, "Authorization",
                                      client->token ? format_string("Bearer %s", client->token) : nullptr),
                format_default_header(client, "Mcp-Session-Id", client->session),
                client->extra_headers ? client->extra_headers : "");
}

struct http_response *http_client_send(const struct http_client *client, const char *method,
                                       const char *body) {
        struct http_response *response = http_client_connect(client->port);

        http_client_write(response,
                          span_from_string(format_string(
                                  "%s%s", http_client_format_headers(client, method, strlen(body)), body)));
        return response;
}

struct http_response *http_client_post(const struct http_client *client, const char *message, ...) {
        return http_client_send(client, "POST", replace_single_quotes(FORMAT_ARGUMENTS(message)));
}

struct http_client http_client_initialize(struct http_client client, const char *capabilities) {
        client.session = nullptr;

        struct http_response *response = http_client_post(
                &client,
                "{'jsonrpc':'2.0','id':0,'method':'initialize','params':{'protocolVersion':'2025-11-25',"
                "'capabilities':%s,'clientInfo':{'name':'test','version':'1'}}}",
                capabilities);
        ASSERT_TEXT(get_json_string(http_response_read_final_message(response), "/result/protocolVersion"),
                    "2025-11-25");
        client.session = http_response_get_header(response, "Mcp-Session-Id");

        response = http_client_post(&client, INITIALIZED_LINE);
        ASSERT_EQUAL(http_response_get_status(response), 202);
        ASSERT_TEXT(http_response_read_body(response), "");
        return client;
}

struct http_response *legacy_start_call(const struct http_client *client, const char *tool,
                                        const char *arguments) {
        static int last_id;

        return http_client_post(
                client,
                "{'jsonrpc':'2.0','id':%d,'method':'tools/call','params':{'name':'%s','arguments':%s,"
                "'_meta':{'progressToken':1}}}",
                ++last_id, tool, arguments);
}

json_object *legacy_call(const struct http_client *client, const char *tool, const char *arguments) {
        return http_response_read_final_message(legacy_start_call(client, tool, arguments));
}

struct http_response *modern_start_request(const struct http_client *client, const char *method,
                                           const char *name, const char *params) {
        struct http_client modern_client = *client;

        modern_client.extra_headers =
                format_string("%s%s%s%s", format_default_header(client, "MCP-Protocol-Version", "2026-07-28"),
                              format_default_header(client, "Mcp-Method", method),
                              format_default_header(client, "Mcp-Name", name),
                              client->extra_headers ? client->extra_headers : "");
        return http_client_post(&modern_client,
                                "{'jsonrpc':'2.0','id':1,'method':'%s','params':{%s%s" MODERN_META "}}",
                                method, params, params[0] ? "," : "");
}

struct http_response *modern_start_call(const struct http_client *client, const char *tool,
                                        const char *arguments) {
        return modern_start_request(client, "tools/call", tool,
                                    format_string("'name':'%s','arguments':%s", tool, arguments));
}

json_object *modern_call(const struct http_client *client, const char *tool, const char *arguments) {
        return http_response_read_final_message(modern_start_call(client, tool, arguments));
}

static void receive_bytes(struct http_response *response) {
        char *free_space = buffer_reserve(&response->unread, 64 * KIB);
        ssize_t size = free_space ? recv(response->fd, free_space, 64 * KIB, 0) : -1;

        if (size <= 0)
                fail_test("the HTTP response was truncated (%s) after: %s%.300s",
                          size < 0 ? strerror(errno) : "EOF", response->headers ? response->headers : "",
                          buffer_to_string(&response->unread));
        response->unread.size += (size_t)size;
}

static const char *read_through_delimiter(struct http_response *response, const char *delimiter) {
        const char *found;

        while (!(found = strstr(buffer_to_string(&response->unread), delimiter)))
                receive_bytes(response);

        size_t size = (size_t)(found - response->unread.data) + strlen(delimiter);
        const char *text = format_string("%.*s", (int)size, response->unread.data);
        buffer_drop(&response->unread, size);
        return text;
}

int http_response_get_status(struct http_response *response) {
        if (!response->headers) {
                response->headers = read_through_delimiter(response, "\r\n\r\n");
                response->status = (int)strtol(response->headers + strlen("HTTP/1.1"), nullptr, 10);
        }
        return response->status;
}

const char *http_response_get_header(struct http_response *response, const char *name) {
        http_response_get_status(response);

        const char *line = strcasestr(response->headers, format_string("\r\n%s: ", name));
        if (!line)
                return "";
        line += strlen(name) + strlen("\r\n: ");
        return format_string("%.*s", (int)strcspn(line, "\r"), line);
}

/* Reads the next chunk of a chunked body, or all of a body that has a Content-Length. */
static void read_body_part(struct http_response *response) {
        bool is_chunked = http_response_get_header(response, "Transfer-Encoding")[0];
        size_t size = is_chunked ? strtoul(read_through_delimiter(response, "\r\n"), nullptr, 16)
                                 : strtoul(http_response_get_header(response, "Content-Length"), nullptr, 10);

        while (response->unread.size < size)
                receive_bytes(response);
        buffer_append(&response->body, (struct span){ response->unread.data, size });
        buffer_drop(&response->unread, size);
        if (is_chunked)
                ASSERT_TEXT(read_through_delimiter(response, "\r\n"), "\r\n");
        response->is_complete = !is_chunked || size == 0;
}

const char *http_response_read_body(struct http_response *response) {
        while (!response->is_complete)
                read_body_part(response);
        http_response_disconnect(response);
        return buffer_to_string(&response->body);
}

json_object *http_response_read_json(struct http_response *response) {
        ASSERT_TEXT(http_response_get_header(response, "Content-Type"), "application/json");
        return parse_json(http_response_read_body(response));
}

json_object *http_response_read_event(struct http_response *response) {
        ASSERT_TEXT(http_response_get_header(response, "Content-Type"), "text/event-stream");
        for (;;) {
                const char *line = buffer_to_string(&response->body) + response->event_offset;
                size_t size = strcspn(line, "\r\n");

                if (!line[size] && response->is_complete)
                        return nullptr;
                if (!line[size]) {
                        read_body_part(response);
                        continue;
                }
                response->event_offset += size + 1;
                if (strncmp(line, "data: ", 6) == 0)
                        return parse_json(format_string("%.*s", (int)size - 6, line + 6));
        }
}

json_object *http_response_read_final_message(struct http_response *response) {
        json_object *last = nullptr;

        if (strcmp(http_response_get_header(response, "Content-Type"), "text/event-stream") != 0)
                return http_response_read_json(response);
        for (json_object *event; (event = http_response_read_event(response));)
                last = event;
        http_response_disconnect(response);
        CHECK_SYSCALL(last);
        return last;
}

bool http_response_is_disconnected(struct http_response *response) {
        return fd_is_ready(response->fd, POLLRDHUP);
}

void http_response_disconnect(struct http_response *response) {
        response->fd = fd_close(response->fd);
}
