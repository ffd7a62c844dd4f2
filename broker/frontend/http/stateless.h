#pragma once

#include "broker/frontend/http/http_lease.h"

/*
 * Streamable HTTP from 2026-07-28, in which a request names no session.
 *
 * Each request in flight has its own lease, so the proxy treats it as a separate client. The lease closes
 * after the response, with two exceptions. If it cannot pass state on, it waits briefly for the next request.
 * If the response has a handle (a requestState or a taskId), the lease is kept for the requests with that
 * handle, which another server process may not know.
 */
bool is_stateless_request(const struct http_transaction *transaction);
void stateless_handle_post(struct virtual_server *server, struct http_transaction *transaction);
void stateless_close_leases(struct virtual_server *server); /* its key has changed; also ends open listens */
