/* subscriptions/listen: routes notifications to the listen that they name, and ends listens at a drain. */

#include "broker/proxy/filter.h"

static enum filter_result on_notification(struct session *session, const struct message *notification,
                                          struct request *) {
        bool is_cancellation = notification->method == METHOD_CANCELLED;
        bool is_acknowledgement = notification->method == METHOD_ACKNOWLEDGED;
        struct span id = is_cancellation ? notification->request_id : notification->subscription_id;
        struct splice splice = { .message = notification };

        if (!id.size || notification->method == METHOD_PROGRESS)
                return FILTER_CONTINUE;

        /* A listen that is sent again to a new session is acknowledged again, but its client has had that. */
        struct request *listen = request_table_find_json(&session->requests, id);
        if (!listen || !listen->binding || listen->method != METHOD_LISTEN ||
            (is_acknowledgement && listen->is_acknowledged))
                return FILTER_DROPPED;

        struct lease *lease = lease_from_binding(listen->binding);
        if (is_cancellation)
                splice_replace(&splice, notification->request_id, listen->client_id);
        splice_replace(&splice, notification->subscription_id, listen->client_id);
        lease_send(lease, &splice, listen->context);

        if (is_acknowledgement)
                request_mark_acknowledged(listen);
        if (is_cancellation)
                request_discard(listen);
        else if (lease->state == LEASE_DRAINING)
                lease_schedule_update(lease);
        return FILTER_HANDLED;
}

static void end_listens(struct request_list *listens) {
        FOREACH_SAFE(listen, listens, link) {
                AUTO_MESSAGE(built);

                buffer_printf(&built.text,
                              JSONRPC_PREFIX "\"id\":%.*s,\"result\":{\"resultType\":\"complete\","
                                             "\"_meta\":{\"" META_PREFIX "subscriptionId\":%.*s}}}",
                              SPAN_ARGS(listen->client_id), SPAN_ARGS(listen->client_id));
                request_cancel_with_response(listen, message_wrap_text(&built, buffer_to_span(&built.text)));
        }
}

/* Only listens are left in flight by now. */
static void on_drained(struct lease *lease) {
        end_listens(&lease->binding.requests.in_flight);
        end_listens(&lease->binding.requests.suspended);
}

struct filter listen_filter = { .on_notification = on_notification, .on_drained = on_drained };
