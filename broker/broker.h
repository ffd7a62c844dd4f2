#pragma once

#include "broker/settings.h"

/* Starts the components of the daemon, reports readiness, and runs until a shutdown has drained all sessions.
 * Returns 0, or -errno with text appended to `error_message`: -EBUSY if another broker has the endpoint. */
[[nodiscard]] int broker_run(const struct settings *settings, struct buffer *error_message);
