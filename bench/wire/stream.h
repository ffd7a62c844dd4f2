#pragma once

#include "common/buffer.h"

/* Buffered input from a blocking descriptor. Returned spans are valid until the next stream_fill(). */
struct stream {
        int fd;
        struct buffer bytes;
        size_t consumed_size;
        size_t searched_size; /* bytes after `consumed_size` that contain no newline */
};

void stream_deinit(struct stream *stream); /* closes the descriptor */
bool stream_fill(struct stream *stream);   /* reads once; returns false at EOF or on a disconnect */

/* These consume buffered input only, and return false if there is not enough. */
bool stream_read_line(struct stream *stream, struct span *line); /* without its LF or CRLF */
bool stream_read_bytes(struct stream *stream, size_t count, struct span *bytes);

constexpr size_t WRITE_MAX_PARTS = 8;

/* Writes all parts, with one system call if possible. Returns false if the peer has disconnected. */
bool write_parts(int fd, const struct span *parts, size_t part_count);
size_t get_total_size(const struct span *parts, size_t part_count);
