#include "client/cli/dedicated/stderr_relay.h"

#include <sys/ioctl.h>
#include <sys/socket.h>

constexpr int MAX_CHUNKS_PER_TRANSFER = 64;

static int open_host_sink(void) {
        struct stat status;
        int fd = fstat(STDERR_FILENO, &status) == 0 && S_ISFIFO(status.st_mode)
                         ? fd_reopen_nonblocking(STDERR_FILENO, O_WRONLY)
                         : -1;

        return fd >= 0 ? fd : fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

static void end_relay(struct stderr_relay *relay) {
        relay->source = fd_close(relay->source);
        for (size_t i = 0; i < STDERR_SINK_COUNT; i++)
                relay->sinks[i].fd = fd_close(relay->sinks[i].fd);
        relay->delivered_size = UINT64_MAX;
}

void stderr_relay_init(struct stderr_relay *relay, int source, int log) {
        int host = source >= 0 ? open_host_sink() : -1;

        *relay = (struct stderr_relay){
                .source = source,
                .sinks = { [STDERR_SINK_HOST] = { host, host >= 0 && fd_is_socket(host), 0 },
                           [STDERR_SINK_LOG] = { log, false, 0 } },
        };
        if (source < 0)
                end_relay(relay);
}

static bool has_unwritten_data(const struct stderr_relay *relay, enum stderr_sink sink) {
        return relay->sinks[sink].fd >= 0 && relay->sinks[sink].offset < relay->chunk_size;
}

static bool is_chunk_delivered(const struct stderr_relay *relay) {
        return !has_unwritten_data(relay, STDERR_SINK_HOST) && !has_unwritten_data(relay, STDERR_SINK_LOG);
}

void stderr_relay_get_fds(const struct stderr_relay *relay, struct pollfd fds[STDERR_RELAY_FD_COUNT]) {
        for (size_t i = 0; i < STDERR_SINK_COUNT; i++)
                fds[i] = (struct pollfd){ .fd = relay->sinks[i].fd,
                                          .events = has_unwritten_data(relay, i) ? POLLOUT : 0 };
        fds[STDERR_SINK_COUNT] =
                (struct pollfd){ .fd = is_chunk_delivered(relay) ? relay->source : -1, .events = POLLIN };
}

static void write_chunk(struct stderr_relay *relay, enum stderr_sink index) {
        typeof(relay->sinks[0]) *sink = &relay->sinks[index];
        const char *data = relay->chunk + sink->offset;
        size_t size = relay->chunk_size - sink->offset;
        ssize_t count =
                sink->is_socket ? send(sink->fd, data, size, MSG_DONTWAIT) : write(sink->fd, data, size);

        if (count >= 0)
                sink->offset += (size_t)count;
        else if (errno != EAGAIN)
                sink->offset = relay->chunk_size;
}

static void read_chunk(struct stderr_relay *relay) {
        ssize_t count = read(relay->source, relay->chunk, sizeof(relay->chunk));

        relay->chunk_size = (size_t)MAX(count, 0);
        for (size_t i = 0; i < STDERR_SINK_COUNT; i++)
                relay->sinks[i].offset = 0;
        if (count == 0 || (count < 0 && errno != EAGAIN))
                end_relay(relay);
}

void stderr_relay_transfer(struct stderr_relay *relay) {
        int *log = &relay->sinks[STDERR_SINK_LOG].fd;

        /* If the host has closed its end, the server gets EPIPE, as it would without mcpool. */
        if (fd_is_ready(relay->sinks[STDERR_SINK_HOST].fd, POLLERR | POLLHUP))
                end_relay(relay);
        if (fd_is_ready(*log, POLLERR))
                *log = fd_close(*log);
        for (int i = 0; i < MAX_CHUNKS_PER_TRANSFER && relay->source >= 0; i++) {
                if (relay->chunk_size == 0)
                        read_chunk(relay);
                for (size_t sink = 0; sink < STDERR_SINK_COUNT; sink++)
                        if (has_unwritten_data(relay, sink))
                                write_chunk(relay, sink);
                if (relay->chunk_size == 0 || !is_chunk_delivered(relay))
                        return;
                relay->delivered_size += relay->chunk_size;
                relay->chunk_size = 0;
        }
}

uint64_t stderr_relay_get_written_size(const struct stderr_relay *relay) {
        int unread_size = 0;

        if (relay->source < 0 || ioctl(relay->source, FIONREAD, &unread_size) < 0)
                return 0;
        return relay->delivered_size + relay->chunk_size + (uint64_t)unread_size;
}
