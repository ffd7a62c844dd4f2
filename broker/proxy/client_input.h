#pragma once

#include "broker/proxy/lease.h"

/*
 * Takes a client's messages through the filters to its session. One that cannot be sent yet is queued, with
 * all that follow it, and is tried again at each update of the lease. Responses and cancellations are never
 * queued.
 */

#define NOT_SENT_STOPPING_TEXT "the broker is stopping; the request was not sent"

void client_input_process_queue(struct lease *lease);
void client_input_on_call_timer(struct timer *call_timer);

/* Returns the error message if `message` would exceed a limit of the lease, else nullptr. */
const char *client_input_check_limits(const struct lease *lease, const struct message *message);
