#pragma once

#include "broker/proxy/lease.h"

/* Sends one error to a client whose stateful session has closed, so that it never gets a new one silently. */

bool session_loss_is_pending(struct lease *lease); /* its next stateful request will get that error */
void session_loss_fail_interrupted(struct request *request); /* which a lost server has read in part */
