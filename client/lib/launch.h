#pragma once

#include "common/endpoint.h"
#include "common/spec.h"

/* Broker autostart. Functions that return int return 0, or -errno with text appended to `error_message`. */

/* Builds a command for the mcpoold beside this executable, or else on PATH. Free `*out` even on failure. */
[[nodiscard]] int launch_find_broker(struct spec **out, const struct endpoint *endpoint,
                                     struct buffer *error_message);

/* Whether a broker holds the endpoint's lock, which it does while it starts, serves and exits. */
bool launch_is_running(const struct endpoint *endpoint);

/* Starts a broker, through the systemd user manager if possible, and waits until it accepts connections.
 * Returns -EBUSY if a broker runs or another client is starting one. After -ETIMEDOUT, startup continues. */
[[nodiscard]] int launch_broker(const struct endpoint *endpoint, uint64_t deadline,
                                struct buffer *error_message);
