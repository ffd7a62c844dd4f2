#include "broker/base/stream.h"

#include <sys/ioctl.h>
#include <sys/socket.h>

#include "broker/base/pages.h"

constexpr uint64_t IDLE_TIMEOUT = SECOND;
constexpr size_t DIRECT_WRITE_BYTES = 16 * KIB; /* from this size, a copy costs more than an extra write() */
constexpr int MAX_READS_PER_ITERATION = 8;
constexpr size_t OVERSIZE_SCAN_BYTES = 2 * LIMIT_ID_BYTES; /* searched for an id, at each end of the line */

/* Pipe capacity counts against a per-user quota (64 MiB by default), above which new pipes are minimal. */
constexpr size_t DEFAULT_PIPE_BYTES = 64 * KIB;
constexpr size_t LARGE_PIPE_BYTES = MIB;
constexpr unsigned MAX_LARGE_PIPES = 16;

static unsigned large_pipe_count; /* any worker */

static void grow_pipe(struct stream_end *end) {
        if (end->is_large_pipe || end->is_socket || ck_pr_load_uint(&large_pipe_count) >= MAX_LARGE_PIPES)
                return;
        end->is_large_pipe = fcntl(end->fd, F_SETPIPE_SZ, (int)LARGE_PIPE_BYTES) >= 0;
        if (end->is_large_pipe)
                ck_pr_inc_uint(&large_pipe_count);
}

static void shrink_pipe(struct stream_end *end) {
        if (!end->is_large_pipe)
                return;
        fcntl(end->fd, F_SETPIPE_SZ, (int)DEFAULT_PIPE_BYTES);
        end->is_large_pipe = false;
        ck_pr_dec_uint(&large_pipe_count);
}

static int set_watched(struct stream_end *end, bool is_watched) {
        if (end->fd < 0 || is_watched == end->is_watched)
                return 0;
        if ((is_watched ? event_add(&end->event, nullptr) : event_del(&end->event)) < 0)
                return get_errno_or_default(ENOMEM);
        end->is_watched = is_watched;
        return 0;
}

static ssize_t read_input(const struct stream_end *end, char *out, size_t size) {
        return end->is_socket ? recv(end->fd, out, size, MSG_DONTWAIT) : read(end->fd, out, size);
}

static void close_end(struct stream_end *end) {
        set_watched(end, false);
        shrink_pipe(end);
        end->fd = fd_close(end->fd);
}

static void on_idle_timer(struct timer *timer) {
        struct stream *stream = CONTAINER_OF(timer, struct stream, idle_timer);

        if (stream->has_activity) {
                stream->has_activity = false;
                timer_arm(timer, IDLE_TIMEOUT / 2);
                return;
        }
        line_buffer_trim(&stream->line_buffer);
        shrink_pipe(&stream->input);
        if (stream_get_backlog(stream) == 0) {
                pages_discard(stream->output_buffer.data, stream->output_buffer.capacity);
                buffer_deinit(&stream->output_buffer);
                shrink_pipe(&stream->output);
        }
        if (stream->events->on_idle)
                stream->events->on_idle(stream);
}

static void mark_used(struct stream *stream) {
        stream->has_activity = true;
        if (!stream->idle_timer.armed)
                timer_arm(&stream->idle_timer, IDLE_TIMEOUT / 2);
}

static struct span trim_line(struct span line) {
        return span_trim(span_skip_bom(line));
}

static void start_skipping(struct stream *stream, struct span line) {
        struct span prefix = { line.data, MIN(line.size, OVERSIZE_SCAN_BYTES) };
        struct message message;

        /* The prefix is truncated JSON, so the parser fails, but it recovers the id and the method. */
        (void)message_parse(&message, prefix, &(struct parse_error){});
        stream->is_skipping = true;
        stream->is_oversize_response =
                !message.method_name.size && !memmem(prefix.data, prefix.size, "\"params\"", 8);
        stream->is_oversize_reported = message.id.size > 0;
        if (stream->is_oversize_reported)
                stream->events->on_oversize(stream, message.id, stream->is_oversize_response);
}

/* Some SDKs write the id last. An "id" key is top-level if "{" plus the text from that key is valid JSON. */
static void finish_skipping(struct stream *stream, struct span line) {
        CLEANUP(buffer_deinit) struct buffer object = {};
        struct span tail = span_get_suffix(line, OVERSIZE_SCAN_BYTES), id = SPAN_NONE;

        stream->is_skipping = false;
        if (stream->is_oversize_reported)
                return;
        for (const char *key; !id.size && (key = memmem(tail.data, tail.size, "\"id\"", 4));) {
                tail = span_skip(tail, (size_t)(key - tail.data));
                buffer_clear(&object);
                buffer_append(&object, SPAN("{"));
                buffer_append(&object, trim_line(tail));
                if (!json_validate(buffer_to_span(&object), nullptr))
                        id = json_get(buffer_to_span(&object), "id");
                tail = span_skip(tail, 1);
        }
        stream->events->on_oversize(stream, id, stream->is_oversize_response);
}

static void handle_line(struct stream *stream, struct span line) {
        struct span text = trim_line(line);

        stream_set_current_line(stream, line);
        if (!stream->is_skipping && text.size > LIMIT_MESSAGE_BYTES)
                start_skipping(stream, text);
        if (stream->is_skipping)
                finish_skipping(stream, line);
        else if (text.size)
                stream->events->on_line(stream, text);
        stream_consume_line(stream);
}

static void handle_lines(struct stream *stream) {
        struct span line;

        while (stream->input.fd >= 0 && line_buffer_find_line(&stream->line_buffer, &line))
                handle_line(stream, line);
        if (stream->input.fd < 0)
                return;

        struct span remaining = line_buffer_get_remaining(&stream->line_buffer);
        if (!stream->is_skipping && remaining.size > LIMIT_MESSAGE_BYTES + OVERSIZE_SCAN_BYTES)
                start_skipping(stream, trim_line(remaining));
        if (stream->is_skipping)
                line_buffer_consume(&stream->line_buffer,
                                    span_get_suffix(remaining, OVERSIZE_SCAN_BYTES).data);
}

static void handle_input_end(struct stream *stream, int error) {
        struct span unterminated = line_buffer_get_remaining(&stream->line_buffer);

        if (!error && unterminated.size && !stream->events->on_input)
                handle_line(stream, unterminated);
        if (stream->input.fd < 0)
                return;
        close_end(&stream->input);
        stream->events->on_input_ended(stream, error);
}

bool stream_read(struct stream *stream) {
        struct line_buffer *buffer = &stream->line_buffer;

        if (stream->input.fd < 0)
                return false;

        int r = line_buffer_reserve(buffer);
        if (r < 0) {
                handle_input_end(stream, -r);
                return false;
        }

        ssize_t count =
                read_input(&stream->input, buffer->data + buffer->end, buffer->capacity - buffer->end);
        int error = count < 0 ? errno : 0;

        line_buffer_commit(buffer, (size_t)MAX(count, 0));
        mark_used(stream);
        /* Also if nothing was read: a durable buffer may contain input from the previous broker. */
        (stream->events->on_input ?: handle_lines)(stream);
        if (stream->input.fd >= 0 && line_buffer_get_remaining(buffer).size >= DEFAULT_PIPE_BYTES)
                grow_pipe(&stream->input);
        if (count <= 0 && error != EAGAIN && error != EINTR)
                handle_input_end(stream, error == ECONNRESET ? 0 : error);
        return count > 0;
}

static void on_readable(int, short, void *context) {
        struct stream *stream = context;

        if (stream->events->can_read && !stream->events->can_read(stream)) {
                stream_pause(stream, true);
                return;
        }
        /* Read again only after a partial line. Otherwise the next read would usually return EAGAIN. */
        for (int i = 0; i < MAX_READS_PER_ITERATION; i++)
                if (!stream_read(stream) || !stream->input.is_watched ||
                    line_buffer_get_remaining(&stream->line_buffer).size == 0)
                        break;
        if (stream->input.fd >= 0)
                loop_record_activity(stream->loop, stream);
}

int stream_replace_input(struct stream *stream, struct span bytes) {
        char discarded[16 * KIB];
        int unread_size;

        /* The size is queried once, so that a continuous writer cannot prolong the loop below. */
        if (ioctl(stream->input.fd, FIONREAD, &unread_size) < 0)
                return -errno;
        for (ssize_t count = 1; unread_size > 0 && count > 0; unread_size -= (int)count)
                count = read_input(&stream->input, discarded, sizeof(discarded));
        stream->is_skipping = false;
        return line_buffer_assign(&stream->line_buffer, bytes);
}

/* Makes one system call, and returns the number of bytes written. The last part must not be empty. */
static size_t write_parts(struct stream *stream, struct iovec *parts, size_t part_count, size_t size) {
        struct msghdr header = { .msg_iov = parts, .msg_iovlen = part_count };
        uint32_t was_partial = stream->has_partial_write ? *stream->has_partial_write : 0;
        const struct iovec *last = &parts[part_count - 1];
        bool ends_line = ((const char *)last->iov_base)[last->iov_len - 1] == '\n';
        int fd = stream->output.fd;

        /* A write of at most PIPE_BUF bytes is atomic. */
        if (stream->has_partial_write && (size > PIPE_BUF || !ends_line))
                ck_pr_store_32(stream->has_partial_write, 1);

        ssize_t count = stream->output.is_socket ? sendmsg(fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL)
                        : part_count == 1        ? write(fd, parts->iov_base, size)
                                                 : writev(fd, parts, (int)part_count);
        if (count < 0 && errno != EAGAIN && errno != EINTR)
                stream->output_error = errno;

        size_t written_count = (size_t)MAX(count, 0);
        if (stream->has_partial_write)
                ck_pr_store_32(stream->has_partial_write,
                               written_count ? written_count < size || !ends_line : was_partial);
        stream->written_count += written_count;
        return written_count;
}

static void write_output_buffer(struct stream *stream) {
        struct span remaining = span_skip(buffer_to_span(&stream->output_buffer), stream->output_offset);

        if (remaining.size == 0 || stream->output_error)
                return;
        stream->output_offset += write_parts(
                stream, &(struct iovec){ (void *)remaining.data, remaining.size }, 1, remaining.size);
        if (stream->output_offset >= stream->output_buffer.size - stream->output_offset) {
                buffer_drop(&stream->output_buffer, stream->output_offset);
                stream->output_offset = 0;
        }
}

static void flush_output(struct stream *stream) {
        if (stream->output.fd < 0)
                return;
        write_output_buffer(stream);
        mark_used(stream);
        if (!stream->output_error)
                stream->output_error = -set_watched(&stream->output, stream_get_backlog(stream) > 0);
        if (stream->output_error) {
                close_end(&stream->output);
                stream->events->on_output_failed(stream, stream->output_error);
        } else {
                stream->events->on_flushed(stream);
        }
}

static void on_deferred_flush(struct deferred *deferred) {
        flush_output(CONTAINER_OF(deferred, struct stream, flush));
}

void stream_pause(struct stream *stream, bool paused) {
        int r = set_watched(&stream->input, !paused);

        if (r == 0)
                return;
        stream->output_error = -r;
        loop_defer(stream->loop, &stream->flush, on_deferred_flush);
}

static void on_writable(int, short, void *context) {
        flush_output(context);
}

static void queue_parts(struct stream *stream, struct iovec *parts, size_t part_count) {
        size_t size = 0, written_size = 0;

        if (stream->output_error)
                return;
        for (size_t i = 0; i < part_count; i++)
                size += parts[i].iov_len;
        if (size > DEFAULT_PIPE_BYTES)
                grow_pipe(&stream->output);
        if (size >= DIRECT_WRITE_BYTES && stream->output.fd >= 0 && stream_get_backlog(stream) == 0)
                written_size = write_parts(stream, parts, part_count, size);
        stream->queued_count += size;

        if (written_size < size && !buffer_reserve(&stream->output_buffer, size - written_size))
                stream->output_error = ENOMEM;
        for (size_t i = 0; i < part_count; i++) {
                size_t skipped_size = MIN(written_size, parts[i].iov_len);

                buffer_append(&stream->output_buffer,
                              span_skip((struct span){ parts[i].iov_base, parts[i].iov_len }, skipped_size));
                written_size -= skipped_size;
        }
        if (!stream->output.is_watched || stream->output_error)
                loop_defer(stream->loop, &stream->flush, on_deferred_flush);
}

/* `parts` must have capacity for `part_count` + 1 elements. */
static void write_line(struct stream *stream, struct iovec *parts, size_t part_count) {
        parts[part_count++] = (struct iovec){ (void *)"\n", 1 };
        if (!stream->is_mid_line) {
                queue_parts(stream, parts, part_count);
                return;
        }
        for (size_t i = 0; i < part_count; i++)
                buffer_append(&stream->postponed, (struct span){ parts[i].iov_base, parts[i].iov_len });
}

void stream_write_bytes(struct stream *stream, struct span bytes) {
        if (bytes.size == 0)
                return;
        queue_parts(stream, &(struct iovec){ (void *)bytes.data, bytes.size }, 1);
        stream->is_mid_line = bytes.data[bytes.size - 1] != '\n';
        if (stream->is_mid_line || (stream->postponed.size == 0 && !stream->postponed.failed))
                return;
        if (stream->postponed.failed)
                stream->output_error = ENOMEM;
        queue_parts(stream, &(struct iovec){ stream->postponed.data, stream->postponed.size }, 1);
        buffer_deinit(&stream->postponed);
}

void stream_write(struct stream *stream, const struct splice *splice) {
        struct iovec parts[SPLICE_MAX_PARTS + 1];

        write_line(stream, parts, splice_get_parts(splice, parts));
}

void stream_write_text(struct stream *stream, struct span text) {
        struct iovec parts[2] = { { (void *)text.data, text.size } };

        write_line(stream, parts, 1);
}

void stream_init(struct stream *stream, struct loop *loop, const struct stream_events *events) {
        *stream = (struct stream){ .loop = loop, .events = events, .input.fd = -1, .output.fd = -1 };
        timer_init(&stream->idle_timer, loop, on_idle_timer);
}

int stream_attach(struct stream *stream, int input, bool input_is_socket, int output, bool output_is_socket) {
        struct event_base *base = loop_get_base(stream->loop);

        stream->input = (struct stream_end){ .fd = input, .is_socket = input_is_socket };
        stream->output = (struct stream_end){ .fd = output, .is_socket = output_is_socket };
        event_assign(&stream->input.event, base, input, EV_READ | EV_PERSIST, on_readable, stream);
        event_assign(&stream->output.event, base, output, EV_WRITE | EV_PERSIST, on_writable, stream);
        loop_defer(stream->loop, &stream->flush, on_deferred_flush);
        return set_watched(&stream->input, true);
}

void stream_close_input(struct stream *stream) {
        close_end(&stream->input);
}

void stream_close_output(struct stream *stream) {
        if (stream->output.fd >= 0)
                write_output_buffer(stream);
        if (!stream->output_error)
                stream->output_error = EPIPE;
        close_end(&stream->output);
        loop_cancel_deferred(stream->loop, &stream->flush);
}

void stream_close(struct stream *stream) {
        stream_close_output(stream);
        close_end(&stream->input);
        timer_disarm(&stream->idle_timer);
}

void stream_deinit(struct stream *stream) {
        stream_close(stream);
        line_buffer_deinit(&stream->line_buffer);
        buffer_deinit(&stream->postponed);
        buffer_deinit(&stream->output_buffer);
}
