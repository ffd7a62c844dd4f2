/* Answers a legacy client's ping while it has no ready session, so that a ping starts no server. */

#include "broker/proxy/filter.h"

static enum filter_result on_ping(struct lease *lease, struct request *request, struct splice *splice) {
        if (lease_is_ready(lease) || splice->message->protocol_version.size)
                return FILTER_CONTINUE;
        request_respond_empty(request);
        return FILTER_HANDLED;
}

struct filter ping_filter = { .client_requests = BIT(METHOD_PING), .on_input = on_ping };
