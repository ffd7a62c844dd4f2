#include "broker/pool/probe.h"

#include "broker/pool/dispatch.h"
#include "broker/pool/scope.h"

/* No response may mean a slow start. So after PROBE_FALLBACK_DELAY the probe sends initialize, and the server
 * counts as legacy only if that succeeds and server/discover stays unanswered for PROBE_FINAL_TIMEOUT. */
constexpr uint64_t PROBE_FALLBACK_DELAY = SECOND;
constexpr uint64_t PROBE_FINAL_TIMEOUT = 250 * MILLISECOND;

#define FALLBACK_INITIALIZE                                                                                  \
        JSONRPC_PREFIX                                                                                       \
        "\"id\":0,\"method\":\"initialize\",\"params\":{\"protocolVersion\":\"2025-11-25\","                 \
        "\"capabilities\":{},\"clientInfo\":{\"name\":\"mcpool\",\"version\":\"" MCPOOL_VERSION "\"}}}"

enum era probe_get_required_era(const struct binding *binding) {
        const struct session *scope_session = binding->scope ? binding->scope->session : nullptr;

        if (scope_session && scope_session->state != PROTOCOL_NEW)
                return scope_session->profile.era;
        if (binding->policy->is_singleton)
                FOREACH_SESSION(session, binding->pool)
                        if (session->state != PROTOCOL_CLOSED && session->attached.count > 0)
                                return session->profile.era;
        return ERA_UNKNOWN;
}

bool probe_has_waiters(const struct pool *pool) {
        const struct binding *waiter;

        TAILQ_FOREACH(waiter, &pool->waiters.bindings, link)
                if (binding_needs_probe(waiter))
                        return true;
        return false;
}

static void complete_probe(struct probe *probe, struct span response) {
        bool is_stored = buffer_assign(&probe->response, response);

        session_fail(probe->session, CLOSE_PROBED, is_stored ? nullptr : NO_MEMORY_TEXT);
}

static void on_discover_response(struct session *session, const struct request *,
                                 const struct message *response) {
        if (response)
                complete_probe(&session->pool->probe, response->text);
}

static void on_fallback_response(struct session *session, const struct request *,
                                 const struct message *response) {
        struct probe *probe = &session->pool->probe;

        if (response && response->kind == MESSAGE_RESULT) {
                probe->state = PROBE_INITIALIZED;
                timer_arm(&probe->timer, PROBE_FINAL_TIMEOUT);
        }
}

static void on_probe_timeout(struct timer *timer) {
        struct probe *probe = CONTAINER_OF(timer, struct probe, timer);

        switch (probe->state) {
        case PROBE_AWAITING_DISCOVER:
                probe->state = PROBE_AWAITING_ANY;
                timer_arm(timer, probe->session->limits.wait_timeout);
                if (!probe->session->pool->key->spec->url)
                        dispatch_internal_request(probe->session, on_fallback_response, FALLBACK_INITIALIZE);
                break;
        case PROBE_AWAITING_ANY:
                session_fail(probe->session, CLOSE_PROBED, "the server did not respond to server/discover");
                break;
        case PROBE_INITIALIZED:
                complete_probe(probe, SPAN(METHOD_NOT_FOUND_RESPONSE));
        }
}

void probe_start(struct session *session, const struct binding *binding) {
        struct probe *probe = &session->pool->probe;
        struct span text = buffer_to_span(&binding_get_first_queued(binding)->text);

        *probe = (struct probe){ .session = session };
        session_set_state(session, PROTOCOL_PROBING);
        timer_init(&probe->timer, session->pool->worker->loop, on_probe_timeout);
        timer_arm(&probe->timer, PROBE_FALLBACK_DELAY);
        if (buffer_assign(&probe->request, text))
                dispatch_internal_request(session, on_discover_response, "%.*s", SPAN_ARGS(text));
        else
                session_send(session, nullptr);
}

void probe_on_closing(struct pool *pool, enum close_reason reason, const char *error_message) {
        struct probe *probe = &pool->probe;

        timer_disarm(&probe->timer);

        /* A server that exits counts as legacy. If it cannot start at all, initialize will report why. */
        if (!pool->key->spec->url && close_reason_is_failure(reason) && probe->session->shared->pid &&
            probe->request.size)
                buffer_append(&probe->response, SPAN(METHOD_NOT_FOUND_RESPONSE));
        if (probe->response.size)
                return;

        FOREACH_SAFE(waiter, &pool->waiters.bindings, link) {
                if (binding_needs_probe(waiter)) {
                        waiter->config.ops->on_request_failed(binding_get_first_queued(waiter),
                                                              ERROR_START_FAILED, error_message);
                        binding_cancel_wait(waiter);
                }
        }
}

void probe_on_exited(struct pool *pool) {
        struct probe *probe = &pool->probe;

        if (probe->response.size)
                discover_cache_add(&pool->discover_cache, buffer_to_span(&probe->request),
                                   buffer_to_span(&probe->response), probe->session->file_fingerprint);
        buffer_deinit(&probe->request);
        buffer_deinit(&probe->response);
        probe->session = nullptr;
}
