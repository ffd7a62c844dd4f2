/* Answers server/discover from the pool's cache, and has the pool start a probe if that has no entry. */

#include "broker/proxy/filter.h"

static enum filter_result on_discover(struct lease *lease, struct request *request, struct splice *splice) {
        const struct message *message = splice->message;
        struct pool *pool = lease->binding.pool;

        request_set_needs_probe(request, false);
        if (lease->relay || lease->binding.session)
                return FILTER_CONTINUE;

        struct span cached =
                discover_cache_find(&pool->discover_cache, message->text, pool_get_fingerprint(pool));
        enum era required_era = probe_get_required_era(&lease->binding);

        if (!cached.size && required_era == ERA_MODERN)
                return FILTER_CONTINUE;
        if (!message->protocol_version.size || !message->client_capabilities.size) {
                request_respond_error(request, ERROR_INVALID_PARAMS,
                                      "params._meta lacks protocolVersion or clientCapabilities");
        } else if (required_era == ERA_LEGACY || required_era == ERA_BARE) {
                request_respond_text(request, SPAN(METHOD_NOT_FOUND_RESPONSE));
        } else if (cached.size) {
                request_respond_text(request, cached);
        } else {
                request_set_needs_probe(request, true);
                binding_wait_for_session(&lease->binding);
                return FILTER_BLOCKED;
        }
        return FILTER_HANDLED;
}

struct filter discover_filter = { .client_requests = BIT(METHOD_DISCOVER), .on_input = on_discover };
