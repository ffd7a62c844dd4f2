#include "broker/takeover.h"

#include <sys/file.h>
#include <sys/socket.h>

#include "common/error.h"

constexpr uint64_t RESPONSE_TIMEOUT = 5 * SECOND;
constexpr uint64_t EXIT_TIMEOUT = 60 * SECOND; /* exceeds a drain, but not systemd's start timeout */

static void close_connection(struct takeover *takeover) {
        takeover->socket = fd_close(takeover->socket);
        frame_reader_deinit(&takeover->reader);
}

void takeover_cancel(struct takeover *takeover) {
        if (!takeover->deadline)
                return;
        close_connection(takeover);
        fd_close(takeover->start_lock_fd);
        takeover->deadline = 0;
}

static bool acquire_start_lock(struct takeover *takeover) {
        if (takeover->start_lock_fd < 0)
                takeover->start_lock_fd =
                        endpoint_open(&takeover->instance->endpoint, ENDPOINT_START, O_RDWR | O_CREAT);
        return takeover->start_lock_fd >= 0 && flock(takeover->start_lock_fd, LOCK_EX | LOCK_NB) == 0;
}

/* A broker that is starting or draining accepts no connection, so a failure is retried. */
static void send_request(struct takeover *takeover) {
        const struct sockaddr_un *address = &takeover->instance->endpoint.address;
        struct frame hello = { .type = FRAME_HELLO, .version = FRAME_VERSION, .text = SPAN(MCPOOL_VERSION) };

        takeover->response_deadline = get_monotonic_time() + RESPONSE_TIMEOUT;
        takeover->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        if (takeover->socket < 0 ||
            connect(takeover->socket, (const struct sockaddr *)address, sizeof(*address)) < 0 ||
            frame_send(takeover->socket, &hello, 0) < 0) {
                close_connection(takeover);
                return;
        }
        /* If the broker has rejected the hello and closed the connection, its response is still readable. */
        frame_send(takeover->socket, &(struct frame){ .type = FRAME_TAKE_OVER }, 0);
}

/* Returns true for a rejection. A version without FRAME_TAKE_OVER sends a hello frame with an error code. */
static bool read_rejection(struct takeover *takeover) {
        CLEANUP(buffer_deinit) struct buffer decode_error = {};
        ssize_t byte_count = frame_reader_fill(&takeover->reader, takeover->socket);
        bool is_finished = byte_count <= 0 && byte_count != -EAGAIN;
        struct frame frame;
        int r = 0;

        while ((r = frame_reader_next(&takeover->reader, &frame, &decode_error)) == 0) {
                frame_deinit(&frame);
                if (frame.code != ERROR_NONE)
                        return true;
                is_finished |= frame.type == FRAME_DONE;
        }
        if (is_finished || r < 0)
                close_connection(takeover);
        return r > FRAME_E_INCOMPLETE;
}

/* Returns -EBUSY, with no text, if the running broker rejects the request. */
static int request_exit(struct takeover *takeover, struct buffer *error_message) {
        struct ucred peer = {};

        if (takeover->socket < 0 && acquire_start_lock(takeover))
                send_request(takeover);
        if (takeover->socket >= 0 && read_rejection(takeover))
                return -EBUSY;
        if (takeover->socket < 0 || get_monotonic_time() < takeover->response_deadline)
                return -EAGAIN;
        getsockopt(takeover->socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) });
        return error_format(error_message, -ETIMEDOUT,
                            "the broker on %s (pid %d) did not respond to the takeover request within %u s; "
                            "resume or kill that process",
                            takeover->instance->endpoint.address.sun_path, peer.pid,
                            (unsigned)(RESPONSE_TIMEOUT / SECOND));
}

int takeover_poll(struct takeover *takeover, struct buffer *error_message) {
        const char *path = takeover->instance->endpoint.address.sun_path;
        int r = instance_lock(takeover->instance, error_message);

        if (!takeover->deadline) {
                takeover->deadline = get_monotonic_time() + EXIT_TIMEOUT;
                takeover->start_lock_fd = takeover->socket = -1;
        }
        if (r == -EBUSY && takeover->can_displace)
                r = request_exit(takeover, error_message);
        if (r == -EAGAIN && get_monotonic_time() < takeover->deadline)
                return r;
        takeover_cancel(takeover);
        if (r == -EBUSY)
                buffer_printf(error_message, "another broker is running on %s; `mcpool stop` stops it", path);
        if (r != -EAGAIN)
                return r;
        return error_format(error_message, -ETIMEDOUT,
                            "another process did not release %s" ENDPOINT_LOCK " or %s" ENDPOINT_START
                            " within %u s",
                            path, path, (unsigned)(EXIT_TIMEOUT / SECOND));
}
