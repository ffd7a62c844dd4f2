#pragma once

#include "broker/pool/request.h"

struct lease;

/* The requests that a client has been sent and has not answered: a server's, and the broker's own. */
struct server_request_list {
        TAILQ_HEAD(, server_request) requests;
        unsigned count;
        uint64_t last_id;    /* of the ids that the broker has given out */
        bool must_remap_ids; /* the client may still answer requests of a session that has closed */
};

typedef void (*client_response_handler)(struct lease *lease, const struct message *response);

/* `first_id` is above any that an earlier broker has given this client. */
void server_request_list_init(struct server_request_list *list, uint64_t first_id, bool must_remap_ids);
void server_request_list_clear(struct server_request_list *list); /* sends nothing */

void server_request_route(struct session *session, const struct message *message,
                          const struct request *related);
void server_request_route_response(struct lease *lease, const struct message *response);

/* False if `notification` cancels no server request. */
bool server_request_route_cancellation(struct session *session, const struct message *notification);

void server_request_send_internal(struct lease *lease, enum method method,
                                  client_response_handler on_response);

/* These send the client a cancellation and the server an error. `request_id` has been cancelled. */
void server_request_cancel_related(struct lease *lease, uint64_t request_id);
void server_request_cancel_all(struct lease *lease);

/* For a closed session: sends the client cancellations, and drops any response that still comes. */
void server_request_discard_all(struct lease *lease, bool must_remap_ids);
