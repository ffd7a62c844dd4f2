#pragma once

#include "common/util.h"

enum stderr_sink {
        STDERR_SINK_HOST,
        STDERR_SINK_LOG,
        STDERR_SINK_COUNT
};

constexpr size_t STDERR_RELAY_FD_COUNT = STDERR_SINK_COUNT + 1;

/* Copies a server's stderr to its host and to the broker's log. It never blocks, and drops nothing. */
struct stderr_relay {
        int source; /* -1 once the relay has ended */
        struct {
                int fd; /* -1 after a failure */
                bool is_socket;
                size_t offset; /* in the chunk */
        } sinks[STDERR_SINK_COUNT];
        uint64_t delivered_size; /* of all chunks before this one */
        size_t chunk_size;
        char chunk[PIPE_BUF];
};

/* Takes ownership of the non-blocking `source` and `log`, and duplicates stderr. `source` may be -1. */
void stderr_relay_init(struct stderr_relay *relay, int source, int log);

void stderr_relay_get_fds(const struct stderr_relay *relay, struct pollfd fds[STDERR_RELAY_FD_COUNT]);
void stderr_relay_transfer(struct stderr_relay *relay); /* after each poll() */

/* Returns how many bytes the server has written. They are delivered once `delivered_size` reaches that. */
uint64_t stderr_relay_get_written_size(const struct stderr_relay *relay);
