#include "bench/wire/http.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <strings.h>

#include "bench/wire/fail.h"

constexpr size_t CRLF_SIZE = 2;

static void copy_text(char *destination, size_t capacity, struct span text) {
        size_t size = MIN(text.size, capacity - 1);

        memcpy(destination, text.data, size);
        destination[size] = '\0';
}

static bool header_has_prefix(struct span line, struct span prefix) {
        return line.size >= prefix.size && strncasecmp(line.data, prefix.data, prefix.size) == 0;
}

static void parse_start_line(struct http_message *message, struct span line) {
        copy_text(message->start_line, sizeof(message->start_line), line);
        message->is_event_stream = false;
        message->is_chunked = false;
        message->expected_size = 0;
        buffer_clear(&message->chunks);
        message->state = HTTP_HEADERS;
}

/* strtoul() can read from the span, because the line terminator follows it in the stream's buffer. */
static void parse_header(struct http_message *message, struct span line) {
        const struct span length = SPAN("Content-Length: "), session = SPAN("Mcp-Session-Id: ");

        if (line.size == 0)
                message->state = message->is_chunked ? HTTP_CHUNK_SIZE : HTTP_BODY;
        else if (header_has_prefix(line, length))
                message->expected_size = strtoul(line.data + length.size, nullptr, 10);
        else if (header_has_prefix(line, session))
                copy_text(message->session, sizeof(message->session), span_skip(line, session.size));
        else if (header_has_prefix(line, SPAN("Transfer-Encoding: chunked")))
                message->is_chunked = true;
        else if (header_has_prefix(line, SPAN("Content-Type: text/event-stream")))
                message->is_event_stream = true;
}

static void parse_chunk_size(struct http_message *message, struct span line) {
        message->expected_size = strtoul(line.data, nullptr, 16) + CRLF_SIZE;
        message->state = HTTP_CHUNK;
}

static void parse_chunk(struct http_message *message, struct span chunk) {
        chunk.size -= CRLF_SIZE;
        buffer_append(&message->chunks, chunk);
        message->body = get_span_or_fail(&message->chunks);
        message->state = chunk.size ? HTTP_CHUNK_SIZE : HTTP_START_LINE;
}

static void parse_body(struct http_message *message, struct span body) {
        message->body = body;
        message->state = HTTP_START_LINE;
}

void http_message_deinit(struct http_message *message) {
        buffer_deinit(&message->chunks);
}

bool http_parse_message(struct http_message *message, struct stream *stream) {
        static const struct {
                bool is_line;
                void (*parse)(struct http_message *message, struct span token);
        } steps[] = {
                [HTTP_START_LINE] = { true, parse_start_line },
                [HTTP_HEADERS] = { true, parse_header },
                [HTTP_BODY] = { false, parse_body },
                [HTTP_CHUNK_SIZE] = { true, parse_chunk_size },
                [HTTP_CHUNK] = { false, parse_chunk },
        };
        struct span token;

        while (steps[message->state].is_line ? stream_read_line(stream, &token)
                                             : stream_read_bytes(stream, message->expected_size, &token)) {
                steps[message->state].parse(message, token);
                if (message->state == HTTP_START_LINE)
                        return true;
        }
        return false;
}

static int create_loopback_socket(uint16_t port, struct sockaddr_in *address) {
        int fd = CHECK_SYSCALL(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)), on = 1;

        CHECK_SYSCALL(
                setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on))); /* accepted sockets inherit it */
        *address = (struct sockaddr_in){
                .sin_family = AF_INET,
                .sin_port = htons(port),
                .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
        };
        return fd;
}

int loopback_listen(uint16_t port) {
        struct sockaddr_in address;
        int fd = create_loopback_socket(port, &address);

        CHECK_SYSCALL(bind(fd, (struct sockaddr *)&address, sizeof(address)));
        CHECK_SYSCALL(listen(fd, SOMAXCONN));
        return fd;
}

int loopback_connect(uint16_t port) {
        struct sockaddr_in address;
        int fd = create_loopback_socket(port, &address);
        int result = connect(fd, (struct sockaddr *)&address, sizeof(address));

        if (result < 0 && errno == ECONNREFUSED)
                return fd_close(fd);
        check_syscall_result(result, "connect");
        return fd;
}

uint16_t loopback_find_free_port(void) {
        CLEANUP(fd_closep) int fd = loopback_listen(0);
        struct sockaddr_in address = {};
        socklen_t size = sizeof(address);

        CHECK_SYSCALL(getsockname(fd, (struct sockaddr *)&address, &size));
        return ntohs(address.sin_port);
}
