#pragma once

#include "broker/pool/pool.h"

/* Opens sessions, handles their upstreams' events, grants them to bindings, and applies their timeouts. */

struct session_deadlines {
        struct timer timer;       /* for the earliest deadline */
        bool is_admission_paused; /* new requests wait, so that a pending close can happen */
        uint64_t admission_toggle_at;
        uint64_t first_start_check_at; /* 0 until an unused first start has been sampled */
};

/* Starts a session for `binding`, or a spare for nullptr. Returns 0, SLOT_E_FULL or -errno. */
[[nodiscard]] int open_session(struct session **out, struct pool *pool, struct binding *binding,
                               enum upstream_purpose purpose);

/* Attaches a waiting binding. Returns 0, SLOT_E_CONFLICT or SLOT_E_CLIENT_DEAD. */
int grant_session(struct session *session, struct binding *binding);

enum release_reason : uint8_t {
        RELEASE_RETURNED,
        RELEASE_CLIENT_DIED,
        RELEASE_PARKED,
};

void release_session(struct binding *binding, enum release_reason reason); /* with no request in flight */

/* Records that the session holds state of this client. True if the binding has just become stateful. */
bool mark_session_stateful(struct binding *binding);

/* The upstream events, for a relay that takes the place of the upstream in raising them. */
void session_handle_message(struct upstream *upstream, const struct message *message, uint64_t request_id);
void session_handle_failure(struct upstream *upstream, enum upstream_failure failure,
                            const char *error_message);
