#pragma once

#include "common/spec.h"

/* A broker that a client spawned inherits that client's process context. The broker resets what it can, and
 * rejects each client whose context it then cannot reproduce for a server. */

/* Call it before any thread starts. Unless it has been called, the checks below always pass. */
void inherited_context_reset(void);

/* Main thread only. These return 0, or -errno with the difference and its remedy in `error_message`. */
[[nodiscard]] int inherited_context_check_peer(pid_t peer_pid, struct buffer *error_message);
[[nodiscard]] int inherited_context_check_spec(const struct spec *spec, struct buffer *error_message);

/* For a session that the broker only relays: checks the limits that could kill the broker mid-message. */
[[nodiscard]] int inherited_context_check_relay(const struct spec *spec, struct buffer *error_message);
