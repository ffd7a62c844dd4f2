/* A server has one set of resource subscriptions, so the filter keeps each client's, and sets their union. */

#include "broker/proxy/filter.h"

constexpr size_t MAX_SUBSCRIPTIONS = 4096;

struct subscriptions_lease {
        struct string_list uris; /* decoded; always empty for a private lease, which gets every update */
};

static bool has_other_subscriber(const struct lease *lease, struct span uri) {
        FOREACH_LEASE(other, &lease->binding.session->attached)
                if (other != lease && other->binding.state == BINDING_BOUND &&
                    string_list_contains(&LEASE_STATE(subscriptions, other)->uris, uri))
                        return true;
        return false;
}

static void send_for_each_subscription(struct lease *lease, enum method method) {
        const struct string_list *uris = &LEASE_STATE(subscriptions, lease)->uris;

        for (size_t i = 0; i < uris->count; i++) {
                CLEANUP(buffer_deinit) struct buffer json = {};

                if (has_other_subscriber(lease, span_from_string(uris->items[i])))
                        continue;

                /* If this fails, the request is not valid JSON, which counts as a failed allocation. */
                json_encode_string(&json, span_from_string(uris->items[i]));
                dispatch_internal_request(
                        lease->binding.session, nullptr,
                        JSONRPC_PREFIX "\"id\":0,\"method\":\"%s\",\"params\":{\"uri\":%s}}",
                        method_table[method].name.data, json.failed ? "" : buffer_to_string(&json));
        }
}

static enum filter_result on_send(struct lease *lease, struct request *request, struct splice *splice) {
        CLEANUP(buffer_deinit) struct buffer uri = {};
        struct string_list *uris = &LEASE_STATE(subscriptions, lease)->uris;

        json_decode_string(&uri, splice->message->uri);
        if (request->method == METHOD_UNSUBSCRIBE) {
                string_list_remove(uris, buffer_to_span(&uri));
                if (!has_other_subscriber(lease, buffer_to_span(&uri)))
                        return FILTER_CONTINUE;
                request_respond_empty(request);
                return FILTER_HANDLED;
        }

        if (lease_is_private(lease) || string_list_contains(uris, buffer_to_span(&uri)))
                return FILTER_CONTINUE;
        if (uri.failed || uris->count >= MAX_SUBSCRIPTIONS ||
            string_list_add(uris, buffer_to_span(&uri)) < 0) {
                request_respond_error(request, ERROR_LIMIT,
                                      "this client has too many resource subscriptions");
                return FILTER_HANDLED;
        }
        lease_persist_state(lease);
        return FILTER_CONTINUE;
}

static void on_response(struct lease *lease, struct request *request, struct splice *response) {
        CLEANUP(buffer_deinit) struct buffer uri = {};

        if (request->method != METHOD_SUBSCRIBE || response->message->kind != MESSAGE_ERROR)
                return;
        json_decode_string(&uri, json_get(request_get_params(request), "uri"));
        string_list_remove(&LEASE_STATE(subscriptions, lease)->uris, buffer_to_span(&uri));
}

/* An update may name a part of the resource that was subscribed to. */
static bool uri_has_prefix(struct span uri, struct span prefix) {
        if (!span_starts_with(uri, prefix) || prefix.size == 0)
                return false;
        return uri.size == prefix.size || prefix.data[prefix.size - 1] == '/' ||
               strchr("/?#", uri.data[prefix.size]);
}

static bool accepts_notification(struct lease *lease, const struct message *update) {
        CLEANUP(buffer_deinit) struct buffer uri = {};
        const struct string_list *uris = &LEASE_STATE(subscriptions, lease)->uris;

        if (update->method != METHOD_RESOURCE_UPDATED)
                return true;
        if (uris->count > 0)
                json_decode_string(&uri, update->uri);
        for (size_t i = 0; i < uris->count; i++)
                if (uri_has_prefix(buffer_to_span(&uri), span_from_string(uris->items[i])))
                        return true;
        return false;
}

static void on_restore(struct lease *lease) {
        send_for_each_subscription(lease, METHOD_SUBSCRIBE);
}

static void on_releasing(struct lease *lease) {
        if (lease->binding.state == BINDING_BOUND)
                send_for_each_subscription(lease, METHOD_UNSUBSCRIBE);
}

static void get_status(struct lease *lease, struct binding_status *status) {
        status->has_subscriptions = LEASE_STATE(subscriptions, lease)->uris.count > 0;
}

static void save_state(struct lease *lease, struct lease_recovery_state *state) {
        state->is_stateful |= LEASE_STATE(subscriptions, lease)->uris.count > 0;
}

static void clear_subscriptions(struct lease *lease) {
        string_list_deinit(&LEASE_STATE(subscriptions, lease)->uris);
}

struct filter subscriptions_filter = {
        .lease_state_size = sizeof(struct subscriptions_lease),
        .client_requests = BIT(METHOD_SUBSCRIBE) | BIT(METHOD_UNSUBSCRIBE),
        .on_send = on_send,
        .on_response = on_response,
        .accepts_notification = accepts_notification,
        .on_restore = on_restore,
        .on_releasing = on_releasing,
        .get_status = get_status,
        .save_state = save_state,
        .clear_state = clear_subscriptions,
};
