#include "client/lib/channel.h"

#include <sys/uio.h>

#include "common/deadline.h"

constexpr size_t MIN_READ_SIZE = 4 * KIB;
constexpr size_t MAX_RETAINED_CAPACITY = 4 * MIB; /* a larger buffer is freed once it is empty */

int channel_open(struct channel *channel, int *broker_output) {
        int pipe_fds[2];

        *channel = CHANNEL_CLOSED;
        if (pipe2(pipe_fds, O_CLOEXEC | O_NONBLOCK) < 0)
                return -errno;
        channel->sigpipe_guard_fd = pipe_fds[0];
        channel->to_broker = pipe_fds[1];
        if (pipe2(pipe_fds, O_CLOEXEC | O_NONBLOCK) < 0)
                return -errno;
        channel->from_broker = pipe_fds[0];
        *broker_output = pipe_fds[1];
        return 0;
}

void channel_close(struct channel *channel) {
        channel->to_broker = fd_close(channel->to_broker);
        channel->sigpipe_guard_fd = fd_close(channel->sigpipe_guard_fd);
        channel->from_broker = fd_close(channel->from_broker);
        buffer_deinit(&channel->output);
        channel->output_offset = 0;
}

void channel_deinit(struct channel *channel) {
        channel_close(channel);
        buffer_deinit(&channel->input);
}

bool channel_is_idle(const struct channel *channel) {
        return !channel_has_output(channel) && channel->line_offset == channel->input.size &&
               !fd_is_ready(channel->from_broker, POLLIN | POLLHUP);
}

struct channel channel_move_pipes(struct channel *channel) {
        struct channel moved = {
                .to_broker = channel->to_broker,
                .sigpipe_guard_fd = channel->sigpipe_guard_fd,
                .from_broker = channel->from_broker,
                .is_blocking = channel->is_blocking,
                .has_stale_input = true,
        };

        channel->to_broker = channel->sigpipe_guard_fd = channel->from_broker = -1;
        return moved;
}

void line_append(struct buffer *out, struct line line) {
        buffer_append(out, line.prefix);
        buffer_append(out, line.body);
        buffer_append(out, line.suffix);
}

static size_t get_line_size(const struct line *line) {
        return line->prefix.size + line->body.size + line->suffix.size;
}

/* Writes once, and removes the written bytes from the start of `line`. */
static int write_available(int fd, struct line *line) {
        struct span *parts[] = { &line->prefix, &line->body, &line->suffix };
        struct iovec iovecs[ARRAY_SIZE(parts)];

        for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
                iovecs[i] = (struct iovec){ (void *)parts[i]->data, parts[i]->size };

        ssize_t size = writev(fd, iovecs, ARRAY_SIZE(iovecs));
        if (size < 0)
                return errno == EAGAIN ? 0 : -errno;
        for (size_t i = 0, remaining_size = (size_t)size; i < ARRAY_SIZE(parts); i++) {
                size_t part_size = MIN(remaining_size, parts[i]->size);

                *parts[i] = span_skip(*parts[i], part_size);
                remaining_size -= part_size;
        }
        return 0;
}

/* Also ends if input arrives or the broker exits, because the pipe may then never become writable. */
static bool wait_writable(const struct channel *channel, uint64_t deadline) {
        struct pollfd fds[] = { { channel->to_broker, POLLOUT, 0 }, { channel->from_broker, POLLIN, 0 } };

        return deadline != 0 && deadline_poll(fds, ARRAY_SIZE(fds), deadline) == 0 && fds[0].revents;
}

int channel_write(struct channel *channel, struct line line, uint64_t deadline) {
        int r = 0;

        if (!channel_has_output(channel)) {
                do
                        r = write_available(channel->to_broker, &line);
                while (r == 0 && get_line_size(&line) > 0 && wait_writable(channel, deadline));
        }
        if (r < 0)
                return r;
        line_append(&channel->output, line);
        return channel->output.failed ? -ENOMEM : 0;
}

int channel_flush(struct channel *channel) {
        struct buffer *output = &channel->output;
        struct line remaining = { span_skip(buffer_to_span(output), channel->output_offset), SPAN_NONE,
                                  SPAN_NONE };
        int r = write_available(channel->to_broker, &remaining);

        channel->output_offset = output->size - remaining.prefix.size;
        if (channel->output_offset >= remaining.prefix.size) {
                buffer_drop(output, channel->output_offset);
                channel->output_offset = 0;
        }
        if (output->size == 0 && output->capacity > MAX_RETAINED_CAPACITY)
                buffer_deinit(output);
        return r;
}

int channel_set_blocking(struct channel *channel) {
        if (!channel->is_blocking && fcntl(channel->from_broker, F_SETFL, 0) < 0)
                return -errno;
        channel->is_blocking = true;
        return 0;
}

/* busy_poll_on_empty() yields between polls, because the server may need this CPU. */
bool channel_busy_poll(struct channel *channel) {
        for (bool is_polling = busy_poll_on_message(&channel->busy_poll); is_polling;
             is_polling = busy_poll_on_empty(&channel->busy_poll, 0))
                if (fd_is_ready(channel->from_broker, POLLIN))
                        return true;
        return false;
}

int channel_read(struct channel *channel) {
        struct buffer *input = &channel->input;

        if (channel->line_offset == input->size && input->capacity > MAX_RETAINED_CAPACITY &&
            input->size < input->capacity / 8) {
                buffer_deinit(input);
                channel->line_offset = channel->scan_offset = 0;
        }
        buffer_drop(input, channel->line_offset);
        channel->scan_offset -= channel->line_offset;
        channel->line_offset = 0;

        char *free_space = buffer_reserve(input, MIN_READ_SIZE);
        if (!free_space)
                return -ENOMEM;

        ssize_t size = read(channel->from_broker, free_space, input->capacity - input->size);
        if (size < 0)
                return errno == EAGAIN || errno == EINTR ? 0 : -errno;
        input->size += (size_t)size;
        return size > 0 ? 0 : -EPIPE;
}

static bool extract_line(struct channel *channel, struct span *out) {
        struct span input = buffer_to_span(&channel->input);
        const char *end = memchr(input.data + channel->scan_offset, '\n', input.size - channel->scan_offset);

        if (!end) {
                channel->scan_offset = input.size;
                return false;
        }
        *out = span_from_range(input.data + channel->line_offset, end);
        channel->line_offset = channel->scan_offset = (size_t)(end + 1 - input.data);
        return true;
}

bool channel_extract_line(struct channel *channel, struct span *out) {
        while (channel->has_stale_input && extract_line(channel, out))
                channel->has_stale_input = out->size > 0;
        return extract_line(channel, out);
}
