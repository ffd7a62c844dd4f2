/* Sends and receives frames on a socket: the length prefix and descriptor passing. */

#include "common/frame.h"

#include <endian.h>

#include "common/deadline.h"
#include "common/error.h"
#include "common/fd_passing.h"

constexpr size_t READ_BYTES = 16 * KIB;

void frame_deinit(struct frame *frame) {
        frame->spec = spec_free(frame->spec);
        if (frame->type == FRAME_CHECKOUT)
                fd_close_all(frame->fds, FRAME_FD_COUNT);
}

int frame_send(int socket, const struct frame *frame, uint64_t deadline) {
        CLEANUP(buffer_deinit) struct buffer bytes = {};
        int fds[FRAME_FD_COUNT];
        size_t fd_count = 0;
        int r = frame_encode(frame, &bytes);

        for (size_t i = 0; frame->type == FRAME_CHECKOUT && i < FRAME_FD_COUNT; i++)
                if (frame->fds[i] >= 0)
                        fds[fd_count++] = frame->fds[i];
        for (size_t sent = 0; r == 0 && sent < bytes.size;) {
                ssize_t size = send_with_fds(socket, span_skip(buffer_to_span(&bytes), sent), fds,
                                             sent ? 0 : fd_count);

                if (size >= 0)
                        sent += (size_t)size;
                else
                        r = size == -EAGAIN ? deadline_wait(socket, POLLOUT, deadline) : (int)size;
        }
        return r;
}

void frame_reader_deinit(struct frame_reader *reader) {
        for (size_t i = 0; i < reader->fd_group_count; i++)
                fd_close_all(reader->fd_groups[i], FRAME_FD_COUNT);
        buffer_deinit(&reader->bytes);
        *reader = (struct frame_reader){};
}

ssize_t frame_reader_fill(struct frame_reader *reader, int socket) {
        struct buffer *bytes = &reader->bytes;
        int fds[FRAME_FD_COUNT];
        bool is_truncated;

        buffer_drop(bytes, reader->consumed);
        reader->consumed = 0;
        if (!buffer_reserve(bytes, READ_BYTES))
                return -ENOMEM;

        ssize_t size = receive_with_fds(socket, bytes->data + bytes->size, bytes->capacity - bytes->size, fds,
                                        FRAME_FD_COUNT, &is_truncated);
        if (size <= 0 && bytes->size == 0)
                frame_reader_deinit(reader);
        if (size <= 0)
                return size;
        bytes->size += (size_t)size;
        if (fds[0] < 0 && !is_truncated)
                return size;

        /* recvmsg() stops after the bytes that carry descriptors, so one call yields at most one group. */
        bool is_full = reader->fd_group_count == ARRAY_SIZE(reader->fd_groups);
        if (is_truncated || is_full)
                fd_close_all(fds, FRAME_FD_COUNT);
        if (is_full)
                return -EPROTO;
        memcpy(reader->fd_groups[reader->fd_group_count++], fds, sizeof(fds));
        return size;
}

/* Replaces the positions in `frame->fds` with the descriptors of the oldest group. */
static bool assign_fds(struct frame_reader *reader, struct frame *frame) {
        const int *group = reader->fd_groups[0];
        size_t declared_count = frame_count_fds(frame->fds);

        if (declared_count == 0)
                return true;
        if (reader->fd_group_count == 0 || (group[0] >= 0 && frame_count_fds(group) != declared_count))
                return false;

        frame->fds_lost = group[0] < 0;
        for (size_t i = 0; i < FRAME_FD_COUNT; i++)
                frame->fds[i] = frame->fds[i] >= 0 ? group[frame->fds[i]] : -1;
        reader->fd_group_count--;
        memmove(reader->fd_groups, reader->fd_groups + 1,
                reader->fd_group_count * sizeof(*reader->fd_groups));
        return true;
}

static struct span get_unread_bytes(const struct frame_reader *reader) {
        return span_skip(buffer_to_span(&reader->bytes), reader->consumed);
}

/* Returns 0 until the whole length prefix has been received. */
static size_t peek_length(const struct frame_reader *reader) {
        uint32_t length = 0;

        if (get_unread_bytes(reader).size >= FRAME_LENGTH_BYTES)
                memcpy(&length, get_unread_bytes(reader).data, FRAME_LENGTH_BYTES);
        return be32toh(length);
}

bool frame_reader_has_frame(const struct frame_reader *reader) {
        return get_unread_bytes(reader).size >= FRAME_LENGTH_BYTES + peek_length(reader);
}

int frame_reader_next(struct frame_reader *reader, struct frame *out, struct buffer *error_message) {
        struct span unread = get_unread_bytes(reader);
        size_t size = peek_length(reader);

        *out = (struct frame){ .text = SPAN_NONE, .fds = FRAME_NO_FDS };
        if (size > LIMIT_FRAME_BYTES)
                return error_format(error_message, FRAME_E_MALFORMED,
                                    "a frame of %zu bytes exceeds the limit of %zu", size, LIMIT_FRAME_BYTES);
        if (unread.size == 0)
                frame_reader_deinit(reader);
        if (unread.size < FRAME_LENGTH_BYTES + size)
                return FRAME_E_INCOMPLETE;

        int r = frame_decode((struct span){ unread.data + FRAME_LENGTH_BYTES, size }, out, error_message);
        reader->consumed += FRAME_LENGTH_BYTES + size;
        if (r == FRAME_E_MALFORMED || !assign_fds(reader, out)) {
                memset(out->fds, -1, sizeof(out->fds));
                r = r
                            ?: error_format(error_message, FRAME_E_MALFORMED,
                                            "the descriptors of a checkout do not match its \"fds\"");
        }
        if (r != 0)
                frame_deinit(out);
        return r;
}
