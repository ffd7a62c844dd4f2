#pragma once

#include "broker/mcp/splice.h"

/* Collects the responses to a JSON-RPC batch into one array. Zero is a valid initial value. */
struct batch {
        struct buffer responses;
        size_t pending_count; /* unanswered requests, plus one while the batch is being submitted */
};

static inline void batch_add_pending(struct batch *batch) {
        batch->pending_count++;
}

/* Appends a separator, and returns the buffer to which the caller appends one response. */
static inline struct buffer *batch_append_response(struct batch *batch) {
        buffer_append(&batch->responses, batch->responses.size ? SPAN(",") : SPAN("["));
        return &batch->responses;
}

static inline bool batch_is_oversize(const struct batch *batch) {
        return batch->responses.size > LIMIT_QUEUED_BYTES;
}

static inline void batch_fail(struct batch *batch) {
        batch->responses.failed = true;
}

/* Decrements `pending_count`. Returns true at 0; `responses` is then a complete array, or empty. */
static inline bool batch_complete_one(struct batch *batch) {
        if (--batch->pending_count > 0)
                return false;
        if (batch->responses.size)
                buffer_append(&batch->responses, SPAN("]"));
        return true;
}
