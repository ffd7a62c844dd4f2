#pragma once

#include "broker/proxy/lease.h"

/* Takes a server's message through the filters to the clients that it is for. */
void server_input_handle(struct session *session, const struct message *message, struct request *related);
