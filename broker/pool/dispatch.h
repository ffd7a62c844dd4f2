#pragma once

#include "broker/pool/session.h"

/* Sends requests to a session, and takes them out of it when they are answered, lost or cancelled. */

/* Adds the upstream id and progress token to the edits in `splice`. False if an allocation failed. */
[[nodiscard]] bool dispatch_request(struct request *request, struct session *session, struct splice *splice);

/* Sends a request of the broker's own, with any id. A failed allocation returns false and fails the session.
 * `handler` may be nullptr. */
bool dispatch_internal_request(struct session *session, response_handler handler, const char *format, ...)
        PRINTF_LIKE(3);
void dispatch_complete_internal(struct request *request, const struct message *response);

void dispatch_count_response(const struct request *request);
void dispatch_suspend(struct request *listen);
void dispatch_requeue(struct request *request, struct span text); /* which the server has not processed */
void dispatch_finish(struct request *request);                    /* frees it, whatever its state */

/*
 * Cancels a request in flight that has been detached from its binding. `notification` is the client's own
 * notifications/cancelled, or nullptr. MCP has no confirmation that a cancelled request has stopped, so one
 * that runs server code drains: it stays in the session until its response or the drain timeout.
 */
void dispatch_cancel(struct request *request, const struct message *notification);
void dispatch_complete_draining(struct request *request, const struct message *response);

/* Applies the drain timeout, which may close the session. Returns the next deadline. */
uint64_t dispatch_expire_draining(struct session *session);
