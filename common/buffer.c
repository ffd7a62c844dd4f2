#include "common/buffer.h"

#include "common/utf8.h"

constexpr size_t MIN_READ_BYTES = 4 * KIB;
constexpr size_t MAX_READ_BYTES = 64 * KIB;

void buffer_deinit(struct buffer *buffer) {
        free(buffer->data);
        *buffer = (struct buffer){};
}

void buffer_clear(struct buffer *buffer) {
        buffer->size = 0;
        buffer->failed = false;
}

char *buffer_reserve(struct buffer *buffer, size_t count) {
        size_t required_size;

        if (buffer->failed)
                return nullptr;
        if (buffer->data && count <= buffer->capacity - buffer->size)
                return buffer->data + buffer->size;

        bool overflows = ckd_add(&required_size, buffer->size, count);
        size_t capacity = MAX(MAX(required_size, 2 * buffer->capacity), 64);
        char *data = overflows ? nullptr : realloc(buffer->data, capacity);
        buffer->failed = !data;
        if (!data)
                return nullptr;
        buffer->data = data;
        buffer->capacity = capacity;
        return data + buffer->size;
}

void buffer_append(struct buffer *buffer, struct span bytes) {
        char *destination = bytes.size ? buffer_reserve(buffer, bytes.size) : nullptr;

        if (destination) {
                memcpy(destination, bytes.data, bytes.size);
                buffer->size += bytes.size;
        }
}

bool buffer_assign(struct buffer *buffer, struct span bytes) {
        buffer_clear(buffer);
        buffer_append(buffer, bytes);
        return !buffer->failed;
}

void buffer_vprintf(struct buffer *buffer, const char *format, va_list values) {
        va_list values_copy;

        va_copy(values_copy, values);
        int length = vsnprintf(nullptr, 0, format, values_copy);
        va_end(values_copy);

        size_t size = (size_t)MAX(length, 0);
        char *destination = buffer_reserve(buffer, size + 1);
        if (destination) {
                vsnprintf(destination, size + 1, format, values);
                buffer->size += size;
        }
}

void buffer_printf(struct buffer *buffer, const char *format, ...) {
        va_list arguments;

        va_start(arguments, format);
        buffer_vprintf(buffer, format, arguments);
        va_end(arguments);
}

void buffer_drop(struct buffer *buffer, size_t count) {
        buffer->size -= count;
        if (buffer->size && count)
                memmove(buffer->data, buffer->data + count, buffer->size);
}

int buffer_read_fd(struct buffer *buffer, int fd, size_t max_size) {
        while (buffer->size <= max_size) {
                char *destination = buffer_reserve(buffer, MIN_READ_BYTES);
                if (!destination)
                        return -(errno = ENOMEM);

                size_t free_space = MIN(buffer->capacity - buffer->size, MAX_READ_BYTES);
                ssize_t size = TEMP_FAILURE_RETRY(read(fd, destination, free_space));
                if (size <= 0)
                        return size < 0 ? -errno : 0;
                buffer->size += (size_t)size;
        }
        return -(errno = EFBIG);
}

int buffer_read_file(struct buffer *buffer, int directory_fd, const char *path, size_t max_size) {
        CLEANUP(fd_closep) int fd = openat(directory_fd, path, O_RDONLY | O_CLOEXEC | O_NOCTTY);

        return fd < 0 ? -errno : buffer_read_fd(buffer, fd, max_size);
}

const char *buffer_to_string(struct buffer *buffer) {
        char *end = buffer_reserve(buffer, 1);

        if (!end)
                return "out of memory";
        *end = '\0';
        return buffer->data;
}

void buffer_append_printable(struct buffer *buffer, struct span text) {
        while (text.size) {
                const uint8_t *bytes = (const uint8_t *)text.data;
                size_t size = utf8_sequence_size(bytes, text.size);
                bool is_control = bytes[0] < 0x20 || bytes[0] == 0x7f ||
                                  (size == 2 && bytes[0] == 0xc2 && bytes[1] < 0xa0);

                if (size == 0 || is_control) {
                        buffer_printf(buffer, "\\x%02x", bytes[0]);
                        size = 1;
                } else {
                        buffer_append(buffer, (struct span){ text.data, size });
                }
                text = span_skip(text, size);
        }
}
