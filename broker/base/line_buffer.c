#include "broker/base/line_buffer.h"

#include <ck_pr.h>

#include "broker/base/pages.h"

constexpr size_t INITIAL_HEAP_BYTES = KIB;
constexpr size_t INITIAL_MAPPED_BYTES = 64 * KIB;

static int resize_buffer(struct line_buffer *buffer, size_t capacity) {
        if (capacity > LINE_BUFFER_MAX_BYTES)
                return -EMSGSIZE;

        char *data = buffer->cursor ? mremap(buffer->data, buffer->capacity, capacity, MREMAP_MAYMOVE)
                                    : realloc(buffer->data, capacity);
        if (data == (buffer->cursor ? MAP_FAILED : nullptr))
                return -ENOMEM;
        buffer->data = data;
        buffer->capacity = capacity;
        return 0;
}

/* The order of the stores matters only if this process is killed, so compiler barriers suffice. */
static void publish_cursor(struct line_buffer *buffer, uint64_t wrap_count) {
        ck_pr_barrier();
        ck_pr_store_64(buffer->cursor, ((*buffer->cursor >> 32) + wrap_count) << 32 | buffer->start);
        ck_pr_barrier();
}

/* Advances `end` to the first NUL byte, and grows the mapping as needed. */
static int find_end(struct line_buffer *buffer) {
        int r = 0;

        while (r == 0 && (buffer->end >= buffer->capacity || buffer->data[buffer->end] != '\0'))
                if (buffer->end < buffer->capacity)
                        buffer->end += strnlen(buffer->data + buffer->end, buffer->capacity - buffer->end);
                else
                        r = resize_buffer(buffer, 2 * buffer->capacity);
        return r;
}

int line_buffer_init_durable(struct line_buffer *buffer, int fd, off_t offset, uint64_t *cursor,
                             bool has_previous_state) {
        char *data = mmap(nullptr, INITIAL_MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);

        if (data == MAP_FAILED)
                return -errno;
        size_t start = (uint32_t)*cursor;
        *buffer = (struct line_buffer){ data, INITIAL_MAPPED_BYTES, start, start, start, cursor };
        if (!has_previous_state)
                return 0;

        /* A broker that was killed in compact_buffer() may have left stale bytes after `end`. */
        int r = find_end(buffer);
        if (r == 0 && fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset + (off_t)buffer->end,
                                (off_t)(LINE_BUFFER_MAX_BYTES - buffer->end)) < 0)
                r = -errno;
        if (r < 0)
                line_buffer_deinit(buffer);
        return r;
}

void line_buffer_deinit(struct line_buffer *buffer) {
        if (buffer->cursor)
                munmap(buffer->data, buffer->capacity);
        else
                free(buffer->data);
        *buffer = (struct line_buffer){};
}

/* Moves the unconsumed data to offset 0. The two ranges do not overlap, so one copy is always intact. */
static void compact_buffer(struct line_buffer *buffer) {
        size_t old_start = buffer->start, size = buffer->end - old_start;

        memcpy(buffer->data, buffer->data + old_start, size);
        buffer->start = 0;
        buffer->scan_offset -= old_start;
        buffer->end = size;
        if (buffer->cursor) {
                buffer->data[size] = '\0';
                publish_cursor(buffer, 1);
                memset(buffer->data + size, 0, old_start);
        }
}

int line_buffer_reserve(struct line_buffer *buffer) {
        bool was_full = buffer->end == buffer->capacity;

        if (buffer->end - buffer->start < buffer->start)
                compact_buffer(buffer);
        /* A small buffer that the last read filled grows even after compaction, to allow larger reads. */
        if (buffer->end == buffer->capacity || (was_full && buffer->capacity < INITIAL_MAPPED_BYTES))
                return resize_buffer(buffer, MAX(2 * buffer->capacity, INITIAL_HEAP_BYTES));
        return 0;
}

int line_buffer_assign(struct line_buffer *buffer, struct span bytes) {
        int r = buffer->capacity <= bytes.size ? resize_buffer(buffer, bytes.size + INITIAL_HEAP_BYTES) : 0;

        if (r < 0)
                return r;
        memcpy(buffer->data, bytes.data, bytes.size);
        buffer->start = buffer->scan_offset = 0;
        buffer->end = bytes.size;
        return 0;
}

bool line_buffer_find_line(struct line_buffer *buffer, struct span *line) {
        if (buffer->scan_offset == buffer->end)
                return false;

        const char *newline =
                memchr(buffer->data + buffer->scan_offset, '\n', buffer->end - buffer->scan_offset);
        buffer->scan_offset = newline ? (size_t)(newline - buffer->data) : buffer->end;
        *line = (struct span){ buffer->data + buffer->start, buffer->scan_offset + 1 - buffer->start };
        return newline;
}

void line_buffer_consume(struct line_buffer *buffer, const char *up_to) {
        buffer->start = (size_t)(up_to - buffer->data);
        buffer->scan_offset = MAX(buffer->scan_offset, buffer->start);
        if (buffer->cursor)
                publish_cursor(buffer, 0);
}

void line_buffer_trim(struct line_buffer *buffer) {
        if (buffer->start < buffer->end)
                return;
        if (!buffer->cursor) {
                pages_discard(buffer->data, buffer->capacity);
                line_buffer_deinit(buffer);
        } else if (madvise(buffer->data, buffer->capacity, MADV_REMOVE) == 0) {
                buffer->start = buffer->scan_offset = buffer->end = 0;
                publish_cursor(buffer, 1);
                resize_buffer(buffer, INITIAL_MAPPED_BYTES);
        }
}
