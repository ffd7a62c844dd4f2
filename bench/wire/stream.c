#include "bench/wire/stream.h"

#include <errno.h>
#include <sys/uio.h>

#include "bench/wire/fail.h"

constexpr size_t MIN_READ_SIZE = 64 * KIB;

static bool is_disconnect_error(ssize_t result) {
        return result < 0 && (errno == EPIPE || errno == ECONNRESET);
}

static struct span stream_get_unread(const struct stream *stream) {
        return span_skip(buffer_to_span(&stream->bytes), stream->consumed_size);
}

void stream_deinit(struct stream *stream) {
        stream->fd = fd_close(stream->fd);
        buffer_deinit(&stream->bytes);
}

bool stream_fill(struct stream *stream) {
        struct buffer *bytes = &stream->bytes;

        buffer_drop(bytes, stream->consumed_size);
        stream->consumed_size = 0;

        char *destination = buffer_reserve(bytes, MIN_READ_SIZE);
        if (!destination)
                fail("out of memory");

        ssize_t read_size = read(stream->fd, destination, bytes->capacity - bytes->size);
        if (is_disconnect_error(read_size))
                return false;
        bytes->size += (size_t)check_syscall_result(read_size, "read");
        return read_size > 0;
}

bool stream_read_line(struct stream *stream, struct span *line) {
        struct span unread = stream_get_unread(stream);
        const char *end =
                memchr(unread.data + stream->searched_size, '\n', unread.size - stream->searched_size);

        if (!end) {
                stream->searched_size = unread.size;
                return false;
        }
        *line = (struct span){ unread.data, (size_t)(end - unread.data) };
        stream->consumed_size += line->size + 1;
        stream->searched_size = 0;
        if (line->size && end[-1] == '\r')
                line->size--;
        return true;
}

bool stream_read_bytes(struct stream *stream, size_t count, struct span *bytes) {
        struct span unread = stream_get_unread(stream);

        if (unread.size < count)
                return false;
        *bytes = (struct span){ unread.data, count };
        stream->consumed_size += count;
        return true;
}

bool write_parts(int fd, const struct span *parts, size_t part_count) {
        struct iovec vector[WRITE_MAX_PARTS];

        INVARIANT(part_count <= WRITE_MAX_PARTS);
        for (size_t i = 0; i < part_count; i++)
                vector[i] = (struct iovec){ (void *)parts[i].data, parts[i].size };

        for (size_t remaining_size = get_total_size(parts, part_count); remaining_size > 0;) {
                ssize_t result = writev(fd, vector, (int)part_count);
                if (is_disconnect_error(result))
                        return false;

                size_t written_size = (size_t)check_syscall_result(result, "writev");
                remaining_size -= written_size;
                for (size_t i = 0; i < part_count; i++) {
                        size_t skipped_size = MIN(written_size, vector[i].iov_len);

                        vector[i].iov_base = (char *)vector[i].iov_base + skipped_size;
                        vector[i].iov_len -= skipped_size;
                        written_size -= skipped_size;
                }
        }
        return true;
}

size_t get_total_size(const struct span *parts, size_t part_count) {
        size_t size = 0;

        for (size_t i = 0; i < part_count; i++)
                size += parts[i].size;
        return size;
}
