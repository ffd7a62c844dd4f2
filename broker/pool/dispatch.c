#include "broker/pool/dispatch.h"

#include "broker/mcp/message_builder.h"

#define INTERNAL_CANCELLATION                                                                                \
        JSONRPC_PREFIX "\"method\":\"notifications/cancelled\","                                             \
                       "\"params\":{\"requestId\":0,\"reason\":\"cancelled by the client\"}}"

bool dispatch_request(struct request *request, struct session *session, struct splice *splice) {
        const struct message *message = splice->message;
        struct id_text id_text;

        if (!request_enter_session(request, session, session_is_relaying(session, message)))
                return false;
        if (request->entry.is_relayed)
                return true;

        struct span id = request_table_format_id(&session->requests, request, &id_text);
        splice_replace(splice, message->id, id);
        if (request->binding && !request->binding->policy->is_single_use)
                splice_replace(splice, message->progress_token, id);
        session->upstream->ops->send(session->upstream, splice, request->entry.id);
        return true;
}

bool dispatch_internal_request(struct session *session, response_handler handler, const char *format, ...) {
        AUTO_MESSAGE(built);
        struct splice *splice = MESSAGE_FORMAT_ARGUMENTS(&built, format);
        struct request *request = splice ? request_new_internal(splice->message, handler) : nullptr;

        if (request && dispatch_request(request, session, splice))
                return true;
        if (request)
                dispatch_finish(request);
        session_send(session, nullptr);
        return false;
}

/* Changes to a state without a session, and tells the session's waiters. */
static void leave_session(struct request *request, enum request_state state) {
        struct session *session = request->session;
        bool was_draining = request->state == REQUEST_DRAINING;

        request_set_state(request, state);
        if (session && session->lock.is_enabled)
                execution_lock_release(session);
        if (session && (session->disposition.is_close_pending || was_draining))
                session_schedule_update(session);
}

void dispatch_finish(struct request *request) {
        leave_session(request, REQUEST_DONE);
        request_free(request);
}

/* The handler may close the session, so the request leaves it first. */
void dispatch_complete_internal(struct request *request, const struct message *response) {
        struct session *session = request->session;

        leave_session(request, REQUEST_DONE);
        if (request->on_response)
                request->on_response(session, request, response);
        request_free(request);
}

void dispatch_count_response(const struct request *request) {
        struct session *session = request->session;
        struct shared_counters *counters = session->pool->worker->counters;
        uint64_t now = session_get_time(session), latency = now - request->sent_at;
        uint64_t microseconds = (latency + MICROSECOND - 1) / MICROSECOND;
        int bucket = microseconds <= 1 ? 0 : 64 - __builtin_clzll(microseconds - 1);

        /* A client that only pings is not using its server. */
        if (request->method != METHOD_PING)
                ck_pr_store_64(&session->shared->idle_started_at, now);
        counter_add(&session->shared->call_count, 1);
        counter_add(&session->pool->shared->call_count, 1);
        counter_add(&counters->call_count, 1);
        counter_add(&counters->latency_sum, latency);
        counter_add(&counters->latency[MIN(bucket, SEGMENT_LATENCY_BUCKETS - 1)], 1);
}

void dispatch_suspend(struct request *listen) {
        leave_session(listen, REQUEST_SUSPENDED);
}

void dispatch_requeue(struct request *request, struct span text) {
        struct binding *binding = request->binding;

        if (request->is_requeued || !buffer_assign(&request->text, text)) {
                binding->config.ops->on_request_failed(
                        request, ERROR_UPSTREAM,
                        "the server rejected 2 consecutive sessions; the request was not executed");
                return;
        }

        /* If this was the client's only stateful request, the session holds nothing of that client. */
        if (request->is_first_stateful && TAILQ_FIRST(&binding->requests.in_flight) == request &&
            !binding->scope)
                binding_set_stateful(binding, false);
        leave_session(request, REQUEST_QUEUED);
}

static void send_cancellation(const struct request *request, const struct splice *notification) {
        struct upstream *upstream = request->session->upstream;

        if (notification)
                upstream->ops->cancel(upstream, notification, request->entry.id);
        else
                session_send(request->session, nullptr);
}

/* Stops waiting for the response. */
static void drop_request(struct request *request) {
        struct upstream *upstream = request->session->upstream;

        if (upstream->ops->discard_request)
                upstream->ops->discard_request(upstream, request->entry.id);
        request_table_mark_dropped(&request->session->requests);
        dispatch_finish(request);
}

void dispatch_cancel(struct request *request, const struct message *notification) {
        AUTO_MESSAGE(cancellation);
        struct session *session = request->session;
        struct splice *splice = &cancellation.splice;
        struct id_text id_text;

        if (notification)
                splice_init(splice, notification);
        else
                splice = message_wrap_text(&cancellation, SPAN(INTERNAL_CANCELLATION));
        splice_replace(splice, splice->message->request_id,
                       request_table_format_id(&session->requests, request, &id_text));

        /* Left alone, a short request finishes, and its response proves that the next will not overlap it. */
        if (request->runs_server_code && session->pool->policy->defers_cancellation)
                splice_append(splice, &request->deferred_cancellation);
        if (!request->deferred_cancellation.size || request->deferred_cancellation.failed) {
                buffer_deinit(&request->deferred_cancellation);
                send_cancellation(request, splice);
        }

        if (request->runs_server_code) {
                request_set_state(request, REQUEST_DRAINING);
                session_schedule_update(session);
        } else {
                drop_request(request);
        }
}

void dispatch_complete_draining(struct request *request, const struct message *response) {
        /* Some servers respond to a cancellation with an error at once, while the handler still runs. */
        bool is_finished = response->kind == MESSAGE_RESULT || request->deferred_cancellation.size > 0;

        if (is_finished || !request->session->pool->policy->is_exclusive)
                dispatch_finish(request);
}

static void on_drain_timeout(struct request *request) {
        AUTO_MESSAGE(cancellation);
        struct session *session = request->session;
        const struct pool_policy *policy = session->pool->policy;
        struct span deferred = buffer_to_span(&request->deferred_cancellation);

        if (deferred.size)
                send_cancellation(request, message_wrap_text(&cancellation, deferred));
        drop_request(request);

        /* The request may still be executing, so no other client may get exclusive use of the session. */
        if (session->lock.is_enabled || (policy->is_exclusive && !policy->is_private))
                session_mark_tainted(session);
        if (session->lock.is_enabled)
                session_close_when_idle(session, CLOSE_ABANDONED_CALL);
        else if (policy->is_exclusive && session->attached.count == 0)
                session_close(session, CLOSE_ABANDONED_CALL);
}

uint64_t dispatch_expire_draining(struct session *session) {
        uint64_t now = session_get_time(session), next_deadline = TIMEOUT_INFINITE;

        if (session->requests.draining_count == 0)
                return TIMEOUT_INFINITE;
        FOREACH_SAFE(request, &session->requests.all, entry.link) {
                uint64_t deadline = time_add_saturating(request->sent_at, session->limits.drain_timeout);

                if (request->state == REQUEST_DRAINING && deadline <= now)
                        on_drain_timeout(request);
                else if (request->state == REQUEST_DRAINING)
                        next_deadline = MIN(next_deadline, deadline);
                if (session->state == PROTOCOL_CLOSED)
                        break;
        }
        return next_deadline;
}
