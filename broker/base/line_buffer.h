#pragma once

#include "common/protocol.h"
#include "common/span.h"

/*
 * Input that has been read but not consumed, split into lines. A zeroed struct is an empty heap buffer.
 *
 * A durable buffer is a mapping of a file that outlives the broker. read() and an update of a stored size
 * cannot be atomic, so no size is stored: all bytes after the data are NUL, which JSON text never contains.
 */
struct line_buffer {
        char *data;
        size_t capacity;
        size_t start;       /* offset of the first unconsumed line */
        size_t scan_offset; /* there is no newline between `start` and this offset */
        size_t end;
        uint64_t *cursor; /* if durable: wrap_count:32, start:32, which is unique for each line */
};

/* A line starts at an offset of at most its own size, and the capacity grows by doubling. */
constexpr size_t LINE_BUFFER_MAX_BYTES = 4 * LIMIT_MESSAGE_BYTES;

/* Maps `fd` at `offset`. If `has_previous_state`, recovers the previous broker's unconsumed input. */
[[nodiscard]] int line_buffer_init_durable(struct line_buffer *buffer, int fd, off_t offset, uint64_t *cursor,
                                           bool has_previous_state);
void line_buffer_deinit(struct line_buffer *buffer);

/* Ensures that there is free space between `end` and `capacity`. Invalidates all spans into the buffer. */
[[nodiscard]] int line_buffer_reserve(struct line_buffer *buffer);
[[nodiscard]] int line_buffer_assign(struct line_buffer *buffer, struct span bytes); /* not if durable */

bool line_buffer_find_line(struct line_buffer *buffer, struct span *line); /* `line` includes the newline */
void line_buffer_consume(struct line_buffer *buffer, const char *up_to);   /* idempotent */
void line_buffer_trim(struct line_buffer *buffer); /* releases the memory of an empty buffer */

/* Adds `size` bytes that the caller has written at `end`. */
static inline void line_buffer_commit(struct line_buffer *buffer, size_t size) {
        buffer->end += size;
}

static inline struct span line_buffer_get_remaining(const struct line_buffer *buffer) {
        return buffer->data ? (struct span){ buffer->data + buffer->start, buffer->end - buffer->start }
                            : SPAN_NONE;
}
