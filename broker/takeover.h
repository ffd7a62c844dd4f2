#pragma once

#include "broker/instance.h"
#include "common/frame.h"

/* Claims the endpoint, which may mean waiting for another broker to exit. Initialize the first two fields. */
struct takeover {
        struct instance *instance;
        bool can_displace; /* a running broker that a client started is asked to exit */
        uint64_t deadline; /* 0 unless an attempt is in progress; the fields below are valid only then */

        int start_lock_fd; /* ENDPOINT_START, held so that no client starts a third broker */
        int socket;        /* to the running broker, while its response is pending */
        struct frame_reader reader;
        uint64_t response_deadline;
};

constexpr uint64_t TAKEOVER_POLL_INTERVAL = 5 * MILLISECOND;

/*
 * Never blocks. Returns 0 once instance_lock() has succeeded, or -EAGAIN if it must be called again after
 * TAKEOVER_POLL_INTERVAL. Any other -errno has its text in `error_message`: -EBUSY if another broker keeps
 * the endpoint, -ETIMEDOUT if that broker is stalled.
 */
[[nodiscard]] int takeover_poll(struct takeover *takeover, struct buffer *error_message);
void takeover_cancel(struct takeover *takeover); /* ends the attempt that is in progress, if any */
