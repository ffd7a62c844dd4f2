#include "broker/frontend/control/connection.h"

#include <sys/pidfd.h>
#include <sys/socket.h>

#include "broker/base/log.h"

constexpr size_t MAX_OUTPUT_BYTES = 16 * MIB;

static void remove_events(struct connection *connection) {
        event_del(&connection->readable);
        event_del(&connection->writable);
        if (connection->pidfd >= 0)
                event_del(&connection->exited);
}

static void on_disconnected(struct deferred *deferred) {
        struct connection *connection = CONTAINER_OF(deferred, struct connection, disconnect);

        remove_events(connection);
        connection->events->on_disconnected(connection);
}

static void disconnect_client(struct connection *connection) {
        if (!connection->is_disconnected)
                loop_defer(connection->loop, &connection->disconnect, on_disconnected);
        connection->is_disconnected = true;
}

static void flush_output(struct connection *connection) {
        struct buffer *output = &connection->output_buffer;
        ssize_t count = send(connection->fd, output->data, output->size, MSG_NOSIGNAL);

        if (count < 0 && errno != EAGAIN) {
                disconnect_client(connection);
                return;
        }
        buffer_drop(output, (size_t)MAX(count, 0));
        if (output->size == 0)
                buffer_deinit(output);
        else if (output->size > MAX_OUTPUT_BYTES || event_add(&connection->writable, nullptr) < 0)
                disconnect_client(connection);
}

static void on_writable(int, short, void *connection) {
        flush_output(connection);
}

void connection_send_frame(struct connection *connection, struct frame frame) {
        if (connection->is_disconnected)
                return;
        if (frame_encode(&frame, &connection->output_buffer) == 0)
                flush_output(connection);
        else
                disconnect_client(connection);
}

void connection_send_ended(struct connection *connection, uint64_t tag, enum error_code code,
                           const char *error_message) {
        struct frame frame = { .type = FRAME_ENDED, .tag = tag, .code = code };

        frame.text = span_from_string(error_message);
        connection_send_frame(connection, frame);
}

struct frame build_hello_frame(enum error_code code, const char *text) {
        return (struct frame){
                .type = FRAME_HELLO, .version = FRAME_VERSION, .code = code, .text = span_from_string(text)
        };
}

void connection_reject(struct connection *connection, enum error_code code, const char *error_message) {
        log_warning(nullptr, "dropped client %d: %s", connection->pid, error_message);
        connection_send_frame(connection, build_hello_frame(code, error_message));
        disconnect_client(connection);
}

static void on_client_exit(int, short, void *connection) {
        disconnect_client(connection);
}

int connection_watch_process(struct connection *connection) {
        connection->pidfd = pidfd_open(connection->pid, 0);
        if (connection->pidfd < 0)
                return -errno;
        event_assign(&connection->exited, loop_get_base(connection->loop), connection->pidfd, EV_READ,
                     on_client_exit, connection);
        return event_add(&connection->exited, nullptr) < 0 ? get_errno_or_default(ENOMEM) : 0;
}

/* Returns whether another frame may follow. */
static bool handle_next_frame(struct connection *connection) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct frame frame;
        int r = frame_reader_next(&connection->reader, &frame, &error_message);

        if (r == 0) {
                connection->events->on_frame(connection, &frame);
                frame_deinit(&frame);
        } else if (r == FRAME_E_BAD_SPEC) {
                connection_send_ended(connection, frame.tag, ERROR_REFUSED, buffer_to_string(&error_message));
        } else if (r != FRAME_E_INCOMPLETE) {
                connection_reject(connection, r < 0 ? ERROR_LIMIT : ERROR_REFUSED,
                                  r < 0 ? strerror(-r) : buffer_to_string(&error_message));
        }
        return r != FRAME_E_INCOMPLETE && !connection->is_disconnected;
}

static void on_readable(int fd, short, void *context) {
        struct connection *connection = context;
        ssize_t count = frame_reader_fill(&connection->reader, fd);

        if (count == -ENOMEM)
                connection_reject(connection, ERROR_LIMIT, NO_MEMORY_TEXT);
        else if (count <= 0 && count != -EAGAIN)
                disconnect_client(connection);
        while (count > 0 && handle_next_frame(connection))
                continue;
}

int connection_init(struct connection *connection, struct loop *loop, int fd, pid_t pid,
                    const struct connection_events *events) {
        struct event_base *base = loop_get_base(loop);

        *connection =
                (struct connection){ .loop = loop, .events = events, .pid = pid, .fd = fd, .pidfd = -1 };
        event_assign(&connection->readable, base, fd, EV_READ | EV_PERSIST, on_readable, connection);
        event_assign(&connection->writable, base, fd, EV_WRITE, on_writable, connection);
        return event_add(&connection->readable, nullptr) < 0 ? -ENOMEM : 0;
}

void connection_deinit(struct connection *connection) {
        loop_cancel_deferred(connection->loop, &connection->disconnect);
        remove_events(connection);
        fd_close(connection->pidfd);
        close(connection->fd);
        frame_reader_deinit(&connection->reader);
        buffer_deinit(&connection->output_buffer);
}
