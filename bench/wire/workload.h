#pragma once

#include <stdint.h>

#include "common/span.h"

/* The requests to the echo server. Client and server generate the same payloads, to verify every byte. */
enum workload {
        WORKLOAD_SMALL,
        WORKLOAD_TEXT,
        WORKLOAD_ESCAPES,
        WORKLOAD_UNICODE,
        WORKLOAD_ROWS,
        WORKLOAD_FILE,
        WORKLOAD_LIST,
        WORKLOAD_PROGRESS,
        WORKLOAD_HOLD, /* gets no response */
        WORKLOAD_COUNT,
};

constexpr unsigned WORKLOAD_PROGRESS_STEPS = 1000;

const char *workload_get_label(enum workload workload);
const char *workload_get_tool(enum workload workload); /* nullptr for WORKLOAD_LIST */

/* Returns the bytes between the stamp and CONTENT_END or, for WORKLOAD_LIST, the array of tools. */
struct span workload_get_payload(enum workload workload);

/* The echo server's --events file is a sequence of these. */
enum event_kind {
        EVENT_HELD,      /* a call of the hold tool has arrived */
        EVENT_CANCELLED, /* a cancellation with the id of such a call has arrived */
        EVENT_EOF,       /* on stdin */
};

struct event {
        uint64_t kind;
        uint64_t time; /* get_monotonic_time() */
};
