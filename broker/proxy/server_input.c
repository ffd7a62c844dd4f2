#include "broker/proxy/server_input.h"

#include "broker/base/log.h"
#include "broker/proxy/filter.h"

/* Leaves out the content, which may be another client's or a secret. */
static void log_dropped(const struct session *session, const struct message *message, const char *reason) {
        struct span name = message->method == METHOD_OTHER ? SPAN("a message") : message->method_name;

        if (!session_is_relaying(session, message) && !log_is_congested())
                log_info(session->pool->key->name,
                         "session %u: dropped %.*s of %zu bytes from the server: %s",
                         session->record_ref.index, SPAN_ARGS(name), message->text.size, reason);
}

static void complete_client_request(struct request *request, const struct message *response) {
        struct splice splice;

        splice_init(&splice, response);
        dispatch_count_response(request);
        FOREACH_FILTER(filter, on_response)
                if (filter_matches(filter, request))
                        filter->on_response(lease_from_binding(request->binding), request, &splice);
        request_respond(request, &splice);
}

static void handle_response(struct session *session, const struct message *response) {
        struct request *request = request_table_find_json(&session->requests, response->id);

        if (!request) {
                /* An error without an id is about a line that the server could not parse. */
                if (!json_is_empty(response->id) ||
                    !lease_deliver(session_get_lease(session), response, nullptr))
                        log_dropped(session, response, "no request in flight has its id");
        } else if (request->binding) {
                complete_client_request(request, response);
        } else if (request->state == REQUEST_DRAINING) {
                log_dropped(session, response, "its request was cancelled");
                CALL_FILTERS(on_late_response, session, response);
                dispatch_complete_draining(request, response);
        } else {
                dispatch_complete_internal(request, response);
        }
}

static bool deliver_if_accepted(struct lease *lease, const struct message *notification,
                                const struct request *related) {
        FOREACH_FILTER(filter, accepts_notification)
                if (!lease || !filter->accepts_notification(lease, notification))
                        return false;
        return lease_deliver(lease, notification, related);
}

/* Returns false if the notification is for no connected client. */
static bool route_notification(struct session *session, const struct message *notification,
                               struct request *related) {
        const struct method_info *method = &method_table[notification->method];
        bool is_delivered = false;

        if (notification->method == METHOD_CANCELLED &&
            server_request_route_cancellation(session, notification))
                return true;

        enum filter_result result = RUN_FILTERS(nullptr, on_notification, session, notification, related);
        if (result != FILTER_CONTINUE)
                return result == FILTER_HANDLED;
        if (method->is_addressed || notification->subscription_id.size)
                return false;

        if (session->pool->policy->is_private)
                return lease_deliver(session_get_lease(session), notification, related);
        if (related && !method->is_broadcast)
                return deliver_if_accepted(lease_from_binding(related->binding), notification, related);
        FOREACH_LEASE(lease, &session->attached)
                if (!binding_is_initializing(&lease->binding))
                        is_delivered |= deliver_if_accepted(lease, notification, related);
        return is_delivered;
}

void server_input_handle(struct session *session, const struct message *message, struct request *related) {
        if (message->kind == MESSAGE_REQUEST)
                server_request_route(session, message, related);
        else if (message->kind != MESSAGE_NOTIFICATION)
                handle_response(session, message);
        else if (!route_notification(session, message, related))
                log_dropped(session, message, "it is for no connected client");
}
