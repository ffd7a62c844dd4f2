#pragma once

#include "broker/base/stream.h"
#include "broker/proxy/proxy.h"
#include "common/shim_link.h"

/*
 * Crash recovery data for a shim's next broker, in a file that the shim holds open: the bytes read from the
 * host, the ids of the unanswered requests, and the handshake. Stores are ordered so that the file is valid
 * after SIGKILL at any instruction. Zero is a valid ledger, which records nothing.
 */
struct ledger {
        struct ledger_header *header;
        struct ledger_block *blocks; /* an entry is the index of its first block; 0 is no entry */
        uint32_t capacity;
        uint32_t free_block;
        uint32_t entry_count;
        bool has_previous_state; /* an earlier broker has used the file */
};

/* Maps `fd`, and moves the line buffer of `stream` into it. Returns -EPROTO for another version's file. */
[[nodiscard]] int ledger_open(struct ledger *ledger, int fd, struct stream *stream);
void ledger_deinit(struct ledger *ledger);

/* Call before the request's line is consumed. Returns 0 or -ENOMEM. */
[[nodiscard]] int ledger_add(struct ledger *ledger, struct span id, bool is_stateful, uint32_t *entry);
void ledger_mark_answered(struct ledger *ledger, uint32_t entry); /* before its response is written */
void ledger_remove(struct ledger *ledger, uint32_t entry);        /* once its response has been written */
void ledger_trim(struct ledger *ledger);                          /* releases unused pages */

/* The handshake that is read points into the ledger. */
void ledger_read_state(const struct ledger *ledger, struct lease_recovery_state *state);
void ledger_write_state(struct ledger *ledger, const struct lease_recovery_state *state);

enum ledger_flag : uint32_t {
        LEDGER_HOLDS_STATE = 0x1,
        LEDGER_BUSY = SHIM_LEDGER_BUSY,
        LEDGER_OPAQUE = 0x4,
        LEDGER_INTERACTIVE = 0x8,
};

void ledger_set_flag(struct ledger *ledger, enum ledger_flag flag, bool is_set);
bool ledger_has_flag(const struct ledger *ledger, enum ledger_flag flag);

/* Whether an earlier broker served this dedicated lease, and exited without losing data. */
static inline bool ledger_is_intact(const struct ledger *ledger) {
        return ledger->has_previous_state && !ledger_has_flag(ledger, LEDGER_BUSY);
}

/* Call once. Iterates over an earlier broker's unanswered requests, and returns whether one is stateful. */
typedef void ledger_callback(void *context, uint32_t entry, struct span id, bool is_stateful);
bool ledger_iterate_requests(struct ledger *ledger, ledger_callback *callback, void *context);
