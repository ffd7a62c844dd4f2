#pragma once

#include <ck_pr.h>

#include "common/segment.h"

/* The state machine of a session slot. Workers and the reclaimer change a slot's state only through it. */

enum slot_event : uint8_t {
        SLOT_GRANT,      /* to one client */
        SLOT_SHARE,      /* attach a client in a shared mode */
        SLOT_MARK_SPARE, /* started before any client needs it */
        SLOT_RELEASE,    /* its last client has returned it, or died */
        SLOT_MARK_IDLE,  /* drained, and available in its pool */
        SLOT_RESERVE,    /* drained, and reserved for its scope */
        SLOT_EVICT,      /* only if no client is using it */
        SLOT_CLOSE,
        SLOT_EVENT_COUNT,
};

/* SESSION_FREE marks an illegal transition. */
/* clang-format off */
static const enum session_state slot_next_state[SESSION_STATE_COUNT][SLOT_EVENT_COUNT] = {
        [SESSION_STARTING] = { [SLOT_GRANT] = SESSION_LEASED, [SLOT_SHARE] = SESSION_SHARED,
                               [SLOT_MARK_SPARE] = SESSION_SPARE, [SLOT_CLOSE] = SESSION_CLOSING },
        [SESSION_SPARE]    = { [SLOT_GRANT] = SESSION_LEASED, [SLOT_SHARE] = SESSION_SHARED,
                               [SLOT_EVICT] = SESSION_CLOSING, [SLOT_CLOSE] = SESSION_CLOSING },
        [SESSION_LEASED]   = { [SLOT_RELEASE] = SESSION_DRAINING, [SLOT_CLOSE] = SESSION_CLOSING },
        [SESSION_SHARED]   = { [SLOT_SHARE] = SESSION_SHARED, [SLOT_RELEASE] = SESSION_DRAINING,
                               [SLOT_CLOSE] = SESSION_CLOSING },
        [SESSION_DRAINING] = { [SLOT_SHARE] = SESSION_SHARED, [SLOT_MARK_IDLE] = SESSION_IDLE,
                               [SLOT_RESERVE] = SESSION_HELD, [SLOT_CLOSE] = SESSION_CLOSING },
        [SESSION_IDLE]     = { [SLOT_GRANT] = SESSION_LEASED, [SLOT_SHARE] = SESSION_SHARED,
                               [SLOT_EVICT] = SESSION_CLOSING, [SLOT_CLOSE] = SESSION_CLOSING },
        [SESSION_HELD]     = { [SLOT_GRANT] = SESSION_LEASED,
                               [SLOT_EVICT] = SESSION_CLOSING, [SLOT_CLOSE] = SESSION_CLOSING },
};
/* clang-format on */

static inline bool slot_is_event_allowed(uint64_t state_word, enum slot_event event) {
        return slot_next_state[state_word_get_state(state_word)][event] != SESSION_FREE;
}

/* Applies `event` and sets `owner`. Returns false if that is illegal, or the state word is not `expected`. */
static inline bool slot_compare_exchange(struct shared_session *slot, uint64_t expected,
                                         enum slot_event event, uint32_t owner) {
        enum session_state next = slot_next_state[state_word_get_state(expected)][event];

        return next != SESSION_FREE &&
               ck_pr_cas_64(&slot->record.state_word, expected,
                            state_word_make(state_word_get_generation(expected), owner, next));
}
