#include "client/cli/relay.h"

#include "common/deadline.h"

constexpr size_t READ_SIZE = 64 * KIB;

void relay_deinit(struct relay *relay) {
        buffer_deinit(&relay->bytes);
        relay->write_offset = 0;
}

void relay_stop(struct relay *relay) {
        relay->from = relay->to = -1;
        relay_deinit(relay);
}

void relay_enqueue(struct relay *relay, struct span data, size_t max_size) {
        if (relay->to >= 0 && relay->bytes.size < max_size)
                buffer_append(&relay->bytes, data);
}

struct pollfd relay_get_pollfd(const struct relay *relay) {
        if (relay->to < 0 || relay->bytes.size > 0)
                return (struct pollfd){ .fd = relay->to, .events = POLLOUT };
        return (struct pollfd){ .fd = relay->from, .events = POLLIN };
}

/* These two return 0 or an errno value. A read error counts as EOF. */
static int read_input(struct relay *relay) {
        char *free_space = buffer_reserve(&relay->bytes, READ_SIZE);

        if (!free_space)
                return ENOMEM;

        ssize_t size = read(relay->from, free_space, READ_SIZE);
        if (size > 0)
                relay->bytes.size = (size_t)size;
        else if (size == 0 || (errno != EAGAIN && errno != EINTR))
                relay->from = -1;
        return 0;
}

static int write_output(struct relay *relay) {
        struct span remaining = span_skip(buffer_to_span(&relay->bytes), relay->write_offset);
        ssize_t size = write(relay->to, remaining.data, MIN(remaining.size, relay->max_write_size));

        if (size < 0)
                return errno == EAGAIN || errno == EINTR ? 0 : errno;
        relay->write_offset += (size_t)size;
        if ((size_t)size == remaining.size)
                relay_deinit(relay);
        return 0;
}

void relay_transfer(struct relay *relay) {
        int error = relay->bytes.size > 0 ? write_output(relay) : read_input(relay);

        if (error) {
                relay->error = error;
                relay->to = -1;
                relay_deinit(relay);
        }
}

void relay_flush(struct relay *relay, uint64_t deadline) {
        for (struct pollfd watch = relay_get_pollfd(relay); watch.fd >= 0; watch = relay_get_pollfd(relay)) {
                if (deadline_poll(&watch, 1, watch.events == POLLIN ? 0 : deadline) < 0)
                        break;
                relay_transfer(relay);
        }
}

bool relay_has_data(const struct relay *relay) {
        return relay->to >= 0 && (relay->bytes.size > 0 || fd_is_ready(relay->from, POLLIN));
}
