#pragma once

#include "broker/frontend/http/http_lease.h"

/* Streamable HTTP up to 2025-11-25, in which each session is one lease. Handles GET, DELETE, and a POST whose
 * body has been parsed. Responds to `transaction`, now or later. */
void stateful_handle_request(struct virtual_server *server, struct http_transaction *transaction);
