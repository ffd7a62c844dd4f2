#pragma once

#include "common/buffer.h"

/* Copies bytes from one descriptor to another. Either may be a blocking descriptor shared with the host, so
 * each read or write happens only after poll() has reported readiness. */
struct relay {
        int from; /* -1 if absent or at EOF */
        int to;   /* -1 if absent or after a write error */
        size_t max_write_size;
        struct buffer bytes;
        size_t write_offset;
        int error; /* the errno of that write error */
};

#define RELAY_INIT(from_fd, to_fd, max_size)                                                                 \
        ((struct relay){ .from = (from_fd), .to = (to_fd), .max_write_size = (max_size) })
#define RELAY_NONE RELAY_INIT(-1, -1, 0)

void relay_deinit(struct relay *relay);
void relay_stop(struct relay *relay); /* discards buffered data; closes no descriptor */

/* Queues `data` for writing, unless `max_size` bytes are already buffered. */
void relay_enqueue(struct relay *relay, struct span data, size_t max_size);

/* Returns what the next relay_transfer() waits for. The descriptor is -1 if there is nothing to do. */
struct pollfd relay_get_pollfd(const struct relay *relay);
void relay_transfer(struct relay *relay); /* one write if data is buffered, otherwise one read */

/* Transfers until no input is available and all data is written, or until `deadline`. */
void relay_flush(struct relay *relay, uint64_t deadline);

bool relay_has_data(const struct relay *relay); /* buffered, or available to read */
