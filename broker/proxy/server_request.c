#include "broker/proxy/server_request.h"

#include <inttypes.h>

#include "broker/base/log.h"
#include "broker/proxy/filter.h"

constexpr unsigned MAX_REQUESTS = 1024; /* of one lease */
constexpr size_t INTERNAL_ID_SIZE = 32;

struct server_request {
        TAILQ_ENTRY(server_request) link;
        enum method method;
        client_response_handler on_response; /* set if the request is the broker's own */
        uint64_t related_id; /* of the request that caused it, if the transport tells; else 0 */
        struct span server_id;
        struct span client_id;
        char storage[];
};

void server_request_list_init(struct server_request_list *list, uint64_t first_id, bool must_remap_ids) {
        *list = (struct server_request_list){ .last_id = first_id, .must_remap_ids = must_remap_ids };
        TAILQ_INIT(&list->requests);
}

static void remove_request(struct server_request_list *list, struct server_request *request) {
        TAILQ_REMOVE(&list->requests, request, link);
        list->count--;
        free(request);
}

void server_request_list_clear(struct server_request_list *list) {
        FOREACH_SAFE(request, &list->requests, link)
                remove_request(list, request);
}

/* Like the SDKs, it accepts "7" for 7 if no id matches exactly. */
static struct server_request *find_request(const struct lease *lease, struct span client_id) {
        struct server_request *request, *equivalent = nullptr;
        int64_t number, other_number;
        bool is_number = json_to_id_number(client_id, &number);

        TAILQ_FOREACH(request, &lease->server_requests.requests, link) {
                if (json_scalars_equal(request->client_id, client_id))
                        return request;
                if (is_number && json_to_id_number(request->client_id, &other_number) &&
                    number == other_number)
                        equivalent = request;
        }
        return equivalent;
}

/* The client sees the server's own id, unless that could be confused with the id of another request. */
static struct server_request *add_request(struct lease *lease, struct span server_id, enum method method) {
        struct server_request_list *list = &lease->server_requests;
        struct server_request *request = malloc(sizeof(*request) + server_id.size + INTERNAL_ID_SIZE);

        if (!request)
                return nullptr;
        *request = (struct server_request){ .method = method };
        memcpy(request->storage, server_id.data, server_id.size);
        request->server_id = request->client_id = (struct span){ request->storage, server_id.size };
        if (!server_id.size || list->must_remap_ids || find_request(lease, server_id)) {
                char *internal_id = request->storage + server_id.size;

                snprintf(internal_id, INTERNAL_ID_SIZE, "\"mcpool-%" PRIu64 "\"", ++list->last_id);
                request->client_id = span_from_string(internal_id);
        }
        TAILQ_INSERT_TAIL(&list->requests, request, link);
        list->count++;
        lease_update_pause(lease);
        return request;
}

void server_request_send_internal(struct lease *lease, enum method method,
                                  client_response_handler on_response) {
        struct server_request *request = add_request(lease, SPAN_NONE, method);
        const struct request *waiting = binding_get_first_queued(&lease->binding);

        if (!request) {
                lease_send(lease, nullptr, nullptr);
                return;
        }
        request->on_response = on_response;
        while (waiting && waiting->is_notification)
                waiting = TAILQ_NEXT(waiting, link);
        lease_send_format(lease, waiting ? waiting->context : nullptr,
                          JSONRPC_PREFIX "\"id\":%.*s,\"method\":\"%s\"}", SPAN_ARGS(request->client_id),
                          method_table[method].name.data);
}

static void reject_request(struct session *session, struct span id, const char *error_message) {
        AUTO_MESSAGE(error);

        session_send(session, message_format_error(&error, id, ERROR_NO_CLIENT, error_message));
}

static bool has_executing_request(const struct binding *binding) {
        const struct request *request;

        TAILQ_FOREACH(request, &binding->requests.in_flight, link)
                if (request->runs_server_code)
                        return true;
        return false;
}

/* Returns the lease that has caused `message`, or nullptr if that is not certain. */
static struct lease *find_target_lease(struct session *session, const struct message *message,
                                       const struct request *related) {
        if (related && (related->binding || related->state == REQUEST_DRAINING))
                return lease_from_binding(related->binding);
        if (session->pool->policy->is_exclusive)
                return session_get_lease(session);
        if (message->related_task.size)
                FOREACH_FILTER(filter, find_task_owner)
                        return filter->find_task_owner(session, json_get(message->related_task, "taskId"));

        /* The transport has failed to attribute this request, so clients are serialized from now on. */
        if (session->profile.accepts_server_requests && !method_table[message->method].is_client_independent)
                execution_lock_enable(session);

        struct binding *holder = session->lock.holder;
        return holder && has_executing_request(holder) ? lease_from_binding(holder) : nullptr;
}

void server_request_route(struct session *session, const struct message *message,
                          const struct request *related) {
        struct lease *lease = find_target_lease(session, message, related);
        bool can_respond = lease && !lease->has_input_ended && lease->server_requests.count < MAX_REQUESTS;

        if (session_is_relaying(session, message) && (!can_respond || find_request(lease, message->id)))
                return;
        if (message->method == METHOD_PING && !(can_respond && lease_is_private(lease))) {
                session_send_format(session, JSONRPC_PREFIX "\"id\":%.*s,\"result\":{}}",
                                    SPAN_ARGS(message->id));
                return;
        }

        enum filter_result result = RUN_FILTERS(nullptr, on_server_request, session, message);
        if (result == FILTER_HANDLED)
                return;

        struct server_request *request =
                can_respond ? add_request(lease, message->id, message->method) : nullptr;
        if (!request) {
                reject_request(session, message->id,
                               lease ? "the client is unavailable"
                                     : "the request cannot be attributed to a client");
                return;
        }
        request->related_id = related ? related->entry.id : 0;

        /* The server may keep the client's response, even if no request of the client has led to it. */
        if (!method_table[message->method].is_client_independent && !session->shared->is_stateful) {
                parking_on_background_activity(session);
                lease_mark_stateful(lease);
        }
        CALL_FILTERS(on_server_request_sent, lease, message);

        lease_send_replacing(lease, message, message->id, request->client_id,
                             lease_get_request_context(lease, related));
        if (lease->binding.lock_waiter.is_waiting)
                lease_schedule_update(lease);
}

void server_request_route_response(struct lease *lease, const struct message *response) {
        struct server_request *request = response->id.size ? find_request(lease, response->id) : nullptr;
        struct splice splice = { .message = response };

        if (!request) {
                if (!session_is_relaying(lease->binding.session, response))
                        log_info(lease->binding.pool->key->name,
                                 "dropped a client's response: no request has its id");
                return;
        }

        client_response_handler on_response = request->on_response;
        if (!on_response) {
                splice_replace(&splice, response->id, request->server_id);
                lease_forward(lease, &splice);
                CALL_FILTERS(on_server_request_done, lease, request->method, response);
        }
        remove_request(&lease->server_requests, request);
        if (on_response)
                on_response(lease, response);
}

bool server_request_route_cancellation(struct session *session, const struct message *notification) {
        struct span id = notification->request_id;

        FOREACH_LEASE(lease, &session->attached) {
                FOREACH_SAFE(request, &lease->server_requests.requests, link) {
                        if (request->on_response || !json_scalars_equal(request->server_id, id))
                                continue;
                        lease_send_replacing(lease, notification, id, request->client_id,
                                             lease_get_request_context(lease, nullptr));
                        CALL_FILTERS(on_server_request_done, lease, request->method, nullptr);
                        remove_request(&lease->server_requests, request);
                        return true;
                }
        }
        return false;
}

static void cancel_toward_client(struct lease *lease, struct server_request *request) {
        if (lease->state < LEASE_CLOSING && !lease->has_input_ended)
                lease_send_format(lease, nullptr,
                                  JSONRPC_PREFIX
                                  "\"method\":\"notifications/cancelled\",\"params\":{\"requestId\":%.*s}}",
                                  SPAN_ARGS(request->client_id));
        remove_request(&lease->server_requests, request);
}

static void cancel_request(struct lease *lease, struct server_request *request) {
        reject_request(lease->binding.session, request->server_id, "the related request was cancelled");
        CALL_FILTERS(on_server_request_done, lease, request->method, nullptr);
        cancel_toward_client(lease, request);
}

void server_request_cancel_related(struct lease *lease, uint64_t request_id) {
        bool was_last = lease->server_requests.count > 0 && !has_executing_request(&lease->binding);

        FOREACH_SAFE(request, &lease->server_requests.requests, link)
                if (!method_table[request->method].is_client_independent && !request->on_response &&
                    (request->related_id ? request->related_id == request_id : was_last))
                        cancel_request(lease, request);
}

void server_request_cancel_all(struct lease *lease) {
        FOREACH_SAFE(request, &lease->server_requests.requests, link)
                if (!request->on_response)
                        cancel_request(lease, request);
}

void server_request_discard_all(struct lease *lease, bool must_remap_ids) {
        lease->server_requests.must_remap_ids |= must_remap_ids;
        FOREACH_SAFE(request, &lease->server_requests.requests, link) {
                if (!request->on_response) {
                        lease->server_requests.must_remap_ids = true;
                        cancel_toward_client(lease, request);
                }
        }
}
