#pragma once

#include "common/util.h"

/* Adaptive busy polling: decides whether to poll for the next message or to block. It polls only while
 * messages arrive back to back and the CPU is uncontended. A zeroed struct is the initial state. */
struct busy_poll {
        uint64_t last_message_at;
        uint64_t backoff_ends_at;
};

/* The maximum gap between messages: enough for a fast Node.js server to respond, plus two wake-ups. */
constexpr uint64_t BUSY_POLL_WINDOW = 120 * MICROSECOND;

/* Records a received or sent message. Returns whether to poll for the next one. */
bool busy_poll_on_message(struct busy_poll *state);

/* Returns whether to repeat an empty poll. Yields the CPU once `spin_time` has passed without a message. */
bool busy_poll_on_empty(struct busy_poll *state, uint64_t spin_time);
