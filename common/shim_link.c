#include "common/shim_link.h"

#include "common/fd_passing.h"

constexpr size_t PAYLOAD_SIZE = offsetof(struct shim_message, fds);

static bool has_descriptors(const struct shim_message *message) {
        return message->kind == SHIM_SERVER_STARTED && message->error == 0;
}

int shim_message_send(int socket, const struct shim_message *message) {
        struct span payload = { (const char *)message, PAYLOAD_SIZE };
        ssize_t size =
                send_with_fds(socket, payload, message->fds, has_descriptors(message) ? LAUNCH_FD_COUNT : 0);

        return (int)MIN(size, 0);
}

int shim_message_receive(int socket, struct shim_message *message) {
        bool is_truncated;
        ssize_t size;

        *message = (struct shim_message){};
        /* If the peer closed with unread messages, ECONNRESET is reported before the messages it sent. */
        do
                size = receive_with_fds(socket, message, PAYLOAD_SIZE, message->fds, LAUNCH_FD_COUNT,
                                        &is_truncated);
        while (size == -ECONNRESET);
        if (size < 0)
                return (int)size;

        if (has_descriptors(message) && message->fds[LAUNCH_FD_COUNT - 1] < 0)
                message->error = EMFILE;
        if (!has_descriptors(message) || size != PAYLOAD_SIZE)
                fd_close_all(message->fds, LAUNCH_FD_COUNT);
        return size == PAYLOAD_SIZE ? 0 : -EPIPE;
}
