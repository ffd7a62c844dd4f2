#pragma once

#include "broker/proxy/lease.h"

/* The ways in which a client's request ends. Each gives the frontend one response or none, and frees it. */

void request_respond(struct request *request, struct splice *response);   /* nullptr: an allocation failed */
void request_respond_text(struct request *request, struct span response); /* with any id */
void request_respond_empty(struct request *request);

/* These also accept a notification. */
void request_respond_error(struct request *request, enum error_code code, const char *error_message);
void request_discard(struct request *request);

/* These also cancel the request at its server. `notification` is the client's, or nullptr. */
void request_cancel(struct request *request, const struct message *notification);
void request_cancel_with_response(struct request *request, const struct splice *response);
void request_cancel_with_error(struct request *request, enum error_code code, const char *error_message);

/* Fails all that wait for a session, and ends the wait. */
void lease_fail_queued(struct lease *lease, enum error_code code, const char *error_message);

/* Answers the initialize request with the response that `session` has stored. */
void request_respond_initialize(struct request *request, const struct session *session);
