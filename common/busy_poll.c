#include "common/busy_poll.h"

#include <sched.h>

/* A longer sched_yield() means CPU contention, and suspends polling for BACKOFF_FACTOR times as long. */
constexpr uint64_t CONTENTION_THRESHOLD = 500 * MICROSECOND;
constexpr int BACKOFF_FACTOR = 50;
constexpr uint64_t MAX_BACKOFF = SECOND;

static bool is_polling_enabled(const struct busy_poll *state, uint64_t now) {
        return now - state->last_message_at < BUSY_POLL_WINDOW && now >= state->backoff_ends_at;
}

bool busy_poll_on_message(struct busy_poll *state) {
        uint64_t now = get_monotonic_time();
        bool was_enabled = is_polling_enabled(state, now);

        state->last_message_at = now;
        return was_enabled;
}

bool busy_poll_on_empty(struct busy_poll *state, uint64_t spin_time) {
        uint64_t now = get_monotonic_time();

        if (!is_polling_enabled(state, now))
                return false;
        if (now - state->last_message_at < spin_time)
                return true;
        sched_yield();

        uint64_t yield_time = get_monotonic_time() - now;
        if (yield_time > CONTENTION_THRESHOLD)
                state->backoff_ends_at = now + MIN(yield_time * BACKOFF_FACTOR, MAX_BACKOFF);
        return true;
}
