#pragma once

#include "broker/proxy/lease.h"

/*
 * Relays the bytes of a dedicated lease unchanged, and handles EOF, the server's exit and the handover.
 *
 * Each message still passes through the proxy, as the session's `relayed_message`, so that the proxy keeps
 * its records but sends nothing. A message is intercepted, and routed as in any other lease, only where the
 * broker responds in place of the server: while that is restarted or parked, or after a call timeout.
 */

/* Sets lease->relay. Returns 0 or -ENOMEM. */
[[nodiscard]] int relay_new(struct lease *lease, const struct lease_request *request);
void relay_free(struct lease *lease);

int relay_open_upstream(struct lease *lease, struct upstream **out, const struct upstream_request *request);
void relay_update(struct lease *lease);
void relay_on_releasing(struct lease *lease);
bool relay_can_restart(const struct lease *lease); /* whether another server could replace its own */
struct binding_status relay_get_status(const struct lease *lease);

/* At a stop. True if the lease will pass to the next broker once it is intact, and need not be stopped. */
bool relay_begin_handover(struct lease *lease, bool is_requested);
