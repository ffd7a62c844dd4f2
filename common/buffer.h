#pragma once

#include <stdarg.h>

#include "common/span.h"
#include "common/util.h"

/* A growable byte array. A zeroed struct is an empty buffer. An allocation failure sets `failed` and turns
 * later appends into no-ops, so a sequence of appends needs only one check at its end. */
struct buffer {
        char *data;
        size_t size;
        size_t capacity;
        bool failed;
};

void buffer_deinit(struct buffer *buffer);
void buffer_clear(struct buffer *buffer); /* keeps the allocation, and resets `failed` */

/* Returns at least `count` writable bytes at the end, or nullptr. The caller then adds to `size`. */
char *buffer_reserve(struct buffer *buffer, size_t count);
void buffer_append(struct buffer *buffer, struct span bytes);
bool buffer_assign(struct buffer *buffer, struct span bytes); /* false, and empty, on failure */
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);
[[gnu::nonnull, gnu::format(printf, 2, 0)]] void buffer_vprintf(struct buffer *buffer, const char *format,
                                                                va_list values);
void buffer_drop(struct buffer *buffer, size_t count); /* removes the first `count` bytes */

/* Appends the data of `fd` up to EOF. Returns 0, -ENOMEM, the negative errno of read(), or -EFBIG once the
 * buffer's size exceeds `max_size`. On failure, errno is set to the same error. */
[[nodiscard]] int buffer_read_fd(struct buffer *buffer, int fd, size_t max_size);

/* As buffer_read_fd(), for the file at `path`, which is relative to `directory_fd` or AT_FDCWD. */
[[nodiscard]] int buffer_read_file(struct buffer *buffer, int directory_fd, const char *path,
                                   size_t max_size);

/* Null-terminates the contents and returns them, or returns "out of memory" if `failed` is set. */
const char *buffer_to_string(struct buffer *buffer);

/* For logs and terminals: appends `text` with C0 and C1 controls and invalid UTF-8 escaped as \xNN. */
void buffer_append_printable(struct buffer *buffer, struct span text);

static inline struct span buffer_to_span(const struct buffer *buffer) {
        return buffer->data ? (struct span){ buffer->data, buffer->size } : SPAN_NONE;
}
