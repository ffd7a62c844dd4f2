#pragma once

#include "common/buffer.h"

/* An in-place parser of server-sent events. No I/O. A zeroed parser is valid. */

enum sse_type {
        SSE_MESSAGE,
        SSE_ENDPOINT,
        SSE_OTHER,
};

struct sse_event {
        enum sse_type type;
        char *data; /* points into the input, and is writable until the next call; never empty */
        size_t size;
};

struct sse_parser {
        struct buffer last_id; /* of the last complete event that had one; empty if invalid in a header */
        uint64_t retry;        /* the reconnect delay that the server requested, or 0 */

        struct buffer id; /* of the event that is being parsed */
        struct sse_position {
                size_t line_start; /* this and the next three are offsets into the input */
                size_t scan_end;   /* there is no line end between `line_start` and this */
                size_t data_start;
                size_t data_end;
                enum sse_type type;
                bool has_data;
                bool has_id;
                bool is_after_cr;
                bool is_after_first_line;
        } position;
};

void sse_deinit(struct sse_parser *parser);
void sse_restart(struct sse_parser *parser); /* for a new connection; keeps `last_id` and `retry` */

/* Returns false if it needs more input, after dropping the consumed bytes. Only append to `input`. */
[[nodiscard]] bool sse_next_event(struct sse_parser *parser, struct buffer *input, struct sse_event *event);
