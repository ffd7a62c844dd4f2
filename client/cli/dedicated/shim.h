#pragma once

#include "client/cli/shim.h"

/*
 * Starts the server as a descendant of this process, passes its pipes to the broker, and mirrors its exit.
 * With `can_run_standalone`, waits for a broker only up to MCPOOL_BROKER_TIMEOUT.
 *
 * Returns an enum mcpool_status: MCPOOL_OK if a broker accepted the checkout, and then `*exit_status` is set.
 * A failure leaves stdin unread and starts no server.
 */
int shim_run_dedicated(struct shim *shim, bool can_run_standalone, int *exit_status);

/* Runs without a broker: the shim relays the data, and the keeper cleans up. Returns the exit status. */
int shim_run_standalone(const struct spec *spec);
