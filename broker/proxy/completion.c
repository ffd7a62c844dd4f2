#include "broker/proxy/completion.h"

#include "broker/pool/dispatch.h"

static struct lease *detach_from_lease(struct request *request) {
        struct binding *binding = request->binding;
        struct lease *lease = lease_from_binding(binding);

        /* A draining lease waits for its last request, and queued requests may have waited for this one. */
        if (lease->state == LEASE_DRAINING || request->state == REQUEST_QUEUED ||
            (binding->requests.queued_count > 0 && !binding->lock_waiter.is_waiting))
                lease_schedule_update(lease);
        request_detach_from_binding(request);
        return lease;
}

static void finish_request(struct request *request) {
        detach_from_lease(request);
        dispatch_finish(request);
}

static void report_discarded(const struct request *request) {
        struct downstream *downstream = lease_from_binding(request->binding)->downstream;

        if (!request->is_notification)
                downstream->ops->on_request_discarded(downstream, request->context);
}

void request_discard(struct request *request) {
        report_discarded(request);
        finish_request(request);
}

void request_respond(struct request *request, struct splice *response) {
        struct lease *lease = lease_from_binding(request->binding);

        if (!response) {
                lease_send(lease, nullptr, nullptr);
                report_discarded(request);
        } else if (session_is_relaying(lease->binding.session, response->message)) {
                lease->downstream->ops->on_response_relayed(lease->downstream, request->context);
        } else {
                splice_replace(response, response->message->id, request->client_id);
                if (request->method == METHOD_LISTEN)
                        splice_replace(response, response->message->subscription_id, request->client_id);
                lease->downstream->ops->send_response(lease->downstream, response, request->context);
        }
        finish_request(request);
}

void request_respond_text(struct request *request, struct span response) {
        AUTO_MESSAGE(built);

        request_respond(request, message_wrap_text(&built, response));
}

void request_respond_empty(struct request *request) {
        request_respond_text(request, SPAN(JSONRPC_PREFIX "\"id\":0,\"result\":{}}"));
}

void request_respond_initialize(struct request *request, const struct session *session) {
        lease_mark_initialized(lease_from_binding(request->binding), session);
        request_respond_text(request, buffer_to_span(&session->handshake.response));
}

void request_respond_error(struct request *request, enum error_code code, const char *error_message) {
        AUTO_MESSAGE(error);

        if (request->is_notification) {
                finish_request(request);
                return;
        }
        counter_add(&request->binding->pool->worker->counters->error_count, 1);
        request_respond(request, message_format_error(&error, request->client_id, code, error_message));
}

static void cancel_at_server(struct request *request, const struct message *notification) {
        struct session *session = request->session;
        struct lease *lease = detach_from_lease(request);

        if (session)
                counter_add(&session->pool->worker->counters->cancel_count, 1);

        /* A relayed cancellation is already on its way, and any late response will be relayed too. */
        if (!session || (notification && session_is_relaying(session, notification))) {
                dispatch_finish(request);
                return;
        }
        if (request->runs_server_code)
                server_request_cancel_related(lease, request->entry.id);
        dispatch_cancel(request, notification);
}

void request_cancel(struct request *request, const struct message *notification) {
        report_discarded(request);
        cancel_at_server(request, notification);
}

void request_cancel_with_response(struct request *request, const struct splice *response) {
        struct lease *lease = lease_from_binding(request->binding);

        if (response) {
                lease->downstream->ops->send_response(lease->downstream, response, request->context);
        } else {
                lease_send(lease, nullptr, nullptr);
                report_discarded(request);
        }
        cancel_at_server(request, nullptr);
}

void request_cancel_with_error(struct request *request, enum error_code code, const char *error_message) {
        AUTO_MESSAGE(error);

        counter_add(&request->binding->pool->worker->counters->error_count, 1);
        request_cancel_with_response(request,
                                     message_format_error(&error, request->client_id, code, error_message));
}

void lease_fail_queued(struct lease *lease, enum error_code code, const char *error_message) {
        struct binding *binding = &lease->binding;

        if (binding_is_initializing(binding) && !lease->is_initialized)
                profile_set_era(&binding->profile, ERA_UNKNOWN);
        binding_set_needs_session(binding, false);
        FOREACH_SAFE(request, &binding->requests.queued, link)
                request_respond_error(request, code, error_message);

        /* At a stop, a suspended listen ends normally. */
        FOREACH_SAFE(listen, &binding->requests.suspended, link)
                if (code != ERROR_STOPPING)
                        request_respond_error(listen, code, error_message);

        binding_cancel_wait(binding);
        timer_disarm(&binding->wait_timer);
        lease_schedule_update(lease);
        if (code == ERROR_START_FAILED && lease->close_code == ERROR_NONE)
                lease_set_close_status(lease, code, error_message);
}
