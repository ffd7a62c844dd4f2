#pragma once

#include "broker/base/line_buffer.h"
#include "broker/base/loop.h"
#include "broker/mcp/splice.h"

/* Line-oriented I/O over two pipes or sockets. Output is buffered, and flushed once per loop iteration. */
struct stream;

/* Never called from stream_write(). A callback may call stream_close(), but must not free the stream. */
struct stream_events {
        /* If set, replaces the next two: the callback consumes the input from `line_buffer`. */
        void (*on_input)(struct stream *stream);
        void (*on_line)(struct stream *stream, struct span line); /* trimmed, and never empty */
        /* A line above LIMIT_MESSAGE_BYTES is skipped. The arguments come from its first and last bytes. */
        void (*on_oversize)(struct stream *stream, struct span id, bool is_response);
        void (*on_input_ended)(struct stream *stream, int error); /* `error` is 0 at EOF */
        void (*on_flushed)(struct stream *stream);                /* `written_count` may have increased */
        void (*on_output_failed)(struct stream *stream, int error);
        void (*on_idle)(struct stream *stream);  /* optional: the owner should release cached memory */
        bool (*can_read)(struct stream *stream); /* optional: false pauses the input */
};

struct stream_end {
        struct event event;
        int fd;
        bool is_socket; /* may be in blocking mode, because other processes share its flags */
        bool is_watched;
        bool is_large_pipe;
};

struct stream {
        struct loop *loop;
        const struct stream_events *events;
        struct timer idle_timer;
        bool has_activity; /* since `idle_timer` last fired */

        struct stream_end input;
        struct line_buffer line_buffer;
        const char *line_end;      /* of the current line */
        bool is_skipping;          /* the current line is oversize */
        bool is_oversize_reported; /* its callback has run */
        bool is_oversize_response;

        struct stream_end output;
        struct buffer output_buffer;
        size_t output_offset;    /* of the first unwritten byte in `output_buffer` */
        bool is_mid_line;        /* stream_write_bytes() has left a line unterminated */
        struct buffer postponed; /* complete lines to write once that line is terminated */
        struct deferred flush;
        uint64_t queued_count, written_count; /* total bytes since stream_init() */
        uint32_t *has_partial_write; /* optional: nonzero whenever SIGKILL could truncate an output line */
        int output_error;
};

/* Output is buffered until stream_attach(). */
void stream_init(struct stream *stream, struct loop *loop, const struct stream_events *events);

/* Takes ownership of the descriptors, even on failure. Pipes must be non-blocking. */
int stream_attach(struct stream *stream, int input, bool input_is_socket, int output, bool output_is_socket);
void stream_close_input(struct stream *stream);
void stream_close_output(struct stream *stream); /* makes one last attempt to flush */
void stream_close(struct stream *stream);        /* no callback runs afterwards */
void stream_deinit(struct stream *stream);

void stream_write(struct stream *stream, const struct splice *splice); /* appends a newline */
void stream_write_text(struct stream *stream, struct span text);       /* appends a newline */
void stream_write_bytes(struct stream *stream, struct span bytes);
void stream_pause(struct stream *stream, bool paused);
bool stream_read(struct stream *stream); /* reads once, even if paused; true if it read any data */

/* Discards all received input, and substitutes `bytes` for the next read. Not for a durable line buffer. */
int stream_replace_input(struct stream *stream, struct span bytes);

static inline void stream_set_events(struct stream *stream, const struct stream_events *events) {
        stream->events = events;
}

static inline void stream_set_partial_write_flag(struct stream *stream, uint32_t *has_partial_write) {
        stream->has_partial_write = has_partial_write;
}

/* For a raw input callback: sets the line, within `line_buffer`, that the next two functions refer to. */
static inline void stream_set_current_line(struct stream *stream, struct span line) {
        stream->line_end = line.data + line.size;
}

/* Consumes the current line immediately, instead of when its callback returns. */
static inline void stream_consume_line(struct stream *stream) {
        line_buffer_consume(&stream->line_buffer, stream->line_end);
}

/* Returns false if the current line ends at EOF, without a newline. */
static inline bool stream_is_line_terminated(const struct stream *stream) {
        return stream->line_end[-1] == '\n';
}

static inline bool stream_is_open_both_ways(const struct stream *stream) {
        return stream->input.fd >= 0 && !stream->output_error;
}

static inline size_t stream_get_backlog(const struct stream *stream) {
        return stream->queued_count - stream->written_count;
}

/* Returns whether all input is consumed and all output is written. */
static inline bool stream_is_idle(const struct stream *stream) {
        return line_buffer_get_remaining(&stream->line_buffer).size == 0 && stream_get_backlog(stream) == 0 &&
               stream->postponed.size == 0;
}
