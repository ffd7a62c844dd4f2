#pragma once

#include "common/buffer.h"
#include "common/busy_poll.h"

/* The pipe pair that carries a lease's messages, one on each line. Functions return 0 or -errno. */
struct channel {
        int to_broker;
        int sigpipe_guard_fd; /* the read end of that pipe; while it is open, no write raises SIGPIPE */
        int from_broker;      /* read only when it is readable, or by a caller that intends to block */
        struct busy_poll busy_poll;
        bool is_blocking;
        bool has_stale_input; /* the lines before the next empty line belong to the previous lease */

        struct buffer output; /* unwritten from `output_offset` on */
        size_t output_offset;

        struct buffer input;
        size_t line_offset; /* where the next line starts */
        size_t scan_offset; /* where the search for its newline resumes */
};

/* A line in three parts, so that a large body is written from the caller's memory without a copy. */
struct line {
        struct span prefix, body, suffix;
};

#define CHANNEL_CLOSED ((struct channel){ .to_broker = -1, .sigpipe_guard_fd = -1, .from_broker = -1 })

/* The broker's ends are `sigpipe_guard_fd` and `*broker_output`. The caller passes and closes the latter. */
[[nodiscard]] int channel_open(struct channel *channel, int *broker_output);
void channel_close(struct channel *channel); /* extracted lines stay valid */
void channel_deinit(struct channel *channel);

/* Whether no data is pending in either direction, and the broker has not closed the channel. */
bool channel_is_idle(const struct channel *channel);

/* Moves an idle channel's pipes to a channel for the next lease. Extracted lines stay valid. */
struct channel channel_move_pipes(struct channel *channel);

/* Writes until `deadline` passes or input arrives, and queues the remainder. */
[[nodiscard]] int channel_write(struct channel *channel, struct line line, uint64_t deadline);
[[nodiscard]] int channel_flush(struct channel *channel); /* writes the queued output once */

static inline bool channel_has_output(const struct channel *channel) {
        return channel->output.size > 0;
}

/* Makes channel_read() block, which saves one poll() in each call. */
[[nodiscard]] int channel_set_blocking(struct channel *channel);

bool channel_busy_poll(struct channel *channel); /* returns true if input is available */

/* Reads once, which invalidates the extracted lines. Returns -EPIPE at EOF. */
[[nodiscard]] int channel_read(struct channel *channel);

/* Extracts the next complete line, without its newline. The caller may modify it. */
bool channel_extract_line(struct channel *channel, struct span *out);

void line_append(struct buffer *out, struct line line);
