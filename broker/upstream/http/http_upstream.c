/* The HTTP transport: schedules the exchanges of one remote session, and handles its expiry and closing. */
#include "broker/base/log.h"
#include "broker/upstream/http/dispatch.h"
#include "broker/upstream/http/response.h"

constexpr size_t MAX_ACTIVE_EXCHANGES = 1024; /* each uses one connection */
constexpr size_t CONGESTED_BYTES = MIB;
constexpr uint64_t EXPIRY_TIMEOUT = 5 * SECOND; /* for the requests in flight when the session expires */
constexpr uint64_t CLOSE_TIMEOUT = SECOND;
constexpr uint64_t SESSION_ID_TIMEOUT = 30 * SECOND; /* if closed during `initialize`; DELETE needs the id */

#define EXPIRED_TEXT "the remote session has expired"

struct http_upstream {
        struct upstream upstream;
        struct remote_session session;
        struct exchange_queue queue;
        struct timer timeout; /* limits REMOTE_EXPIRED and REMOTE_CLOSING */
        bool has_started;
};

#define HTTP_FROM(pointer, member) CONTAINER_OF(pointer, struct http_upstream, member)

typedef bool (*exchange_predicate)(const struct exchange *exchange);

static struct exchange *get_first_exchange(struct http_upstream *http, enum exchange_state state) {
        return TAILQ_FIRST(&http->queue.states[state].exchanges);
}

static struct exchange *find_exchange(struct http_upstream *http, exchange_predicate matches) {
        struct exchange *exchange;

        for (enum exchange_state state = 0; state < EXCHANGE_ENDED; state++)
                TAILQ_FOREACH(exchange, &http->queue.states[state].exchanges, link)
                        if (matches(exchange))
                                return exchange;
        return nullptr;
}

/* `should_keep` may be nullptr, to end all exchanges. */
static void end_exchanges_except(struct http_upstream *http, exchange_predicate should_keep) {
        for (enum exchange_state state = 0; state < EXCHANGE_ENDED; state++)
                FOREACH_SAFE(exchange, &http->queue.states[state].exchanges, link)
                        if (!should_keep || !should_keep(exchange))
                                exchange_end(exchange);
}

static bool is_pending_request(const struct exchange *exchange) {
        return exchange->kind == EXCHANGE_REQUEST && !exchange->is_complete;
}

static bool is_unsent_or_cancelled(const struct exchange *exchange) {
        return is_pending_request(exchange) && (exchange->state != EXCHANGE_ACTIVE || exchange->is_cancelled);
}

static bool is_waiting_for_session_id(const struct exchange *exchange) {
        return exchange->method == METHOD_INITIALIZE && exchange->transfer.was_sent &&
               exchange->phase == PHASE_AWAITING_HEADERS &&
               exchange->session->transport == TRANSPORT_STREAMABLE;
}

static bool should_delay_close(const struct exchange *exchange) {
        return exchange_is_one_way(exchange) || is_waiting_for_session_id(exchange);
}

/* With HTTP+SSE, closing the stream ends the session, so it stays open until the last message is sent. */
static bool is_needed_for_delivery(const struct exchange *exchange) {
        return exchange_is_one_way(exchange) ||
               (exchange->kind == EXCHANGE_STREAM && exchange->session->transport == TRANSPORT_SSE);
}

static void fail_session(struct http_upstream *http, enum upstream_failure kind, const char *error_message) {
        if (!remote_session_delivers_events(&http->session))
                return;
        remote_session_set_state(&http->session, REMOTE_FAILED);
        timer_disarm(&http->timeout);
        end_exchanges_except(http, nullptr);
        http->upstream.events->on_failed(&http->upstream, kind, error_message);
}

static void expire_session(struct http_upstream *http) {
        if (http->session.state != REMOTE_OPEN)
                return;
        remote_session_set_state(&http->session, REMOTE_EXPIRED);
        timer_arm(&http->timeout, EXPIRY_TIMEOUT);
        end_exchanges_except(http, is_pending_request);
        exchange_queue_schedule_update(&http->queue);
}

static void on_exchange_failed(struct exchange *exchange, const char *error_message) {
        struct http_upstream *http = HTTP_FROM(exchange->queue, queue);

        if (exchange->method == METHOD_INITIALIZE || exchange->method == METHOD_INITIALIZED)
                fail_session(http, UPSTREAM_NEVER_STARTED, error_message);
        else if (exchange->kind == EXCHANGE_REQUEST)
                http->upstream.events->on_request_failed(&http->upstream, exchange->request_id,
                                                         error_message);
        else if (exchange->kind == EXCHANGE_SCHEMA_FETCH)
                exchange_queue_finish_schema_fetch(&http->queue);
        else if (exchange->kind != EXCHANGE_STREAM)
                log_warning(http->session.key->name, "cannot deliver a message: %s", error_message);
        else if (http->session.transport == TRANSPORT_SSE_FALLBACK)
                fail_session(http, UPSTREAM_NEVER_STARTED, buffer_to_string(&http->session.fallback_error));
        else if (http->session.transport == TRANSPORT_SSE)
                fail_session(http, UPSTREAM_CONNECTION_FAILED, error_message);
}

static void on_sse_endpoint(struct exchange *exchange, struct span reference) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct http_upstream *http = HTTP_FROM(exchange->queue, queue);

        if (!remote_session_set_endpoint(&http->session, transfer_get_url(&exchange->transfer), reference,
                                         &error_message)) {
                fail_session(http, UPSTREAM_NEVER_STARTED, buffer_to_string(&error_message));
                return;
        }
        http->upstream.has_request_correlation = false;
        exchange_queue_schedule_update(&http->queue);
}

static void on_transfer_ended(struct exchange *exchange) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct http_upstream *http = HTTP_FROM(exchange->queue, queue);
        struct transfer *transfer = &exchange->transfer;
        struct parse_error error;
        struct message body;

        if (transfer->status < HTTP_BAD_REQUEST || !transfer->response.size ||
            !dispatch_parse(&body, transfer->response.data, transfer->response.size, &error) ||
            body.kind != MESSAGE_ERROR)
                body = (struct message){};

        struct response_classification classification = response_classify(exchange, &body);
        if (classification.is_session_expired)
                expire_session(http);
        switch (classification.action) {
        case RESPONSE_FAIL:
                response_format_failure(exchange, &error_message);
                if (exchange->state == EXCHANGE_ACTIVE) /* or expire_session() has ended it */
                        exchange_fail(exchange, buffer_to_string(&error_message));
                break;
        case RESPONSE_FORWARD_ERROR:
                dispatch_error(exchange, classification.error);
                break;
        case RESPONSE_AWAIT_STREAM:
                transfer_stop(transfer);
                break;
        case RESPONSE_RESUME:
        case RESPONSE_REOPEN_STREAM:
                exchange_reconnect(exchange, classification.action == RESPONSE_RESUME);
                break;
        case RESPONSE_UNPROCESSED:
                exchange_requeue(exchange); /* drain_expired_session() reports it */
                break;
        case RESPONSE_REFETCH_SCHEMA:
                exchange_await_schema(exchange, SCHEMA_REFETCHED);
                break;
        case RESPONSE_FALL_BACK_TO_SSE:
                transfer_format_error(transfer, true, &error_message);
                remote_session_begin_sse_fallback(&http->session, buffer_to_span(&error_message));
                exchange_requeue(exchange);
                exchange_queue_open_stream(&http->queue);
                break;
        }
}

static bool can_start_queued(const struct http_upstream *http) {
        return !http->queue.barrier && http->session.transport != TRANSPORT_SSE_FALLBACK &&
               http->queue.states[EXCHANGE_ACTIVE].count < MAX_ACTIVE_EXCHANGES &&
               http->queue.states[EXCHANGE_ACTIVE].byte_count < LIMIT_QUEUED_BYTES;
}

static void start_eligible_exchanges(struct http_upstream *http) {
        struct exchange *exchange;

        while ((exchange = get_first_exchange(http, EXCHANGE_QUEUED_PRIORITY)))
                exchange_start(exchange);
        while (can_start_queued(http) && (exchange = get_first_exchange(http, EXCHANGE_QUEUED))) {
                if (exchange->tool_name.size && exchange->schema_status == SCHEMA_NOT_FETCHED &&
                    !tool_schema_cache_contains(&http->session.tool_schemas,
                                                buffer_to_span(&exchange->tool_name)))
                        exchange_await_schema(exchange, SCHEMA_FETCHED);
                else
                        exchange_start(exchange);
        }
        exchange = get_first_exchange(http, EXCHANGE_AWAITING_SCHEMA);
        if (exchange && !http->queue.schema_fetch)
                exchange_fetch_schemas(exchange, SPAN_NONE);
}

static size_t get_backlog(const struct exchange_queue *queue) {
        return queue->states[EXCHANGE_QUEUED].byte_count + queue->states[EXCHANGE_AWAITING_SCHEMA].byte_count;
}

static void free_ended_exchanges(struct http_upstream *http) {
        for (struct exchange *exchange; (exchange = get_first_exchange(http, EXCHANGE_ENDED));) {
                uint64_t failed_id = exchange->is_failure_pending ? exchange->request_id : 0;

                exchange_free(exchange);
                if (failed_id && remote_session_delivers_events(&http->session))
                        http->upstream.events->on_request_failed(&http->upstream, failed_id,
                                                                 "the call was cancelled");
        }
}

static void finish_closing(struct http_upstream *http) {
        end_exchanges_except(http, nullptr);
        free_ended_exchanges(http);
        timer_disarm(&http->timeout);
        loop_cancel_deferred(http->session.loop, &http->queue.update);
        remote_session_deinit(&http->session);
        http->upstream.events->on_closed(&http->upstream);
        free(http);
}

/* Reports the unsent and cancelled requests, and fails the session once no request is in flight. */
static void drain_expired_session(struct http_upstream *http) {
        struct exchange *exchange;

        while (http->session.state == REMOTE_EXPIRED &&
               (exchange = find_exchange(http, is_unsent_or_cancelled))) {
                if (exchange->is_cancelled) {
                        exchange_fail(exchange, EXPIRED_TEXT);
                        continue;
                }
                exchange_end(exchange);
                http->upstream.events->on_request_unprocessed(&http->upstream, exchange->request_id,
                                                              buffer_to_span(&exchange->body));
        }
        if (!find_exchange(http, is_pending_request))
                fail_session(http, UPSTREAM_EXPIRED, EXPIRED_TEXT);
}

static void on_timeout(struct timer *timer) {
        struct http_upstream *http = HTTP_FROM(timer, timeout);
        struct exchange *exchange;

        if (http->session.state == REMOTE_CLOSING) {
                finish_closing(http);
                return;
        }
        while (http->session.state == REMOTE_EXPIRED && (exchange = find_exchange(http, is_pending_request)))
                exchange_fail(exchange, EXPIRED_TEXT "; the call may or may not have run");
}

static void on_update(struct deferred *update) {
        struct http_upstream *http = HTTP_FROM(update, queue.update);
        const struct remote_session *session = &http->session;
        struct upstream *upstream = &http->upstream;

        if (!http->has_started && remote_session_delivers_events(session)) {
                http->has_started = true;
                upstream->events->on_started(upstream, 0, 0);
        }
        if (http->queue.is_out_of_memory)
                fail_session(http, UPSTREAM_CONNECTION_FAILED, "the broker ran out of memory");
        free_ended_exchanges(http);
        if (session->state == REMOTE_EXPIRED)
                drain_expired_session(http);
        else
                start_eligible_exchanges(http);
        if (upstream->is_congested && get_backlog(&http->queue) <= CONGESTED_BYTES &&
            remote_session_delivers_events(session)) {
                upstream->is_congested = false;
                upstream->events->on_drained(upstream);
        }
        if (session->state == REMOTE_CLOSING && !find_exchange(http, should_delay_close))
                finish_closing(http);
}

static const struct exchange_events exchange_events = {
        .on_update = on_update,
        .on_text = dispatch_text,
        .on_sse_endpoint = on_sse_endpoint,
        .on_transfer_ended = on_transfer_ended,
        .on_failed = on_exchange_failed,
};

static void send_message(struct upstream *upstream, const struct splice *splice, uint64_t request_id) {
        struct http_upstream *http = HTTP_FROM(upstream, upstream);
        bool is_notification = splice->message->kind == MESSAGE_NOTIFICATION;
        enum exchange_kind one_way_kind = is_notification ? EXCHANGE_NOTIFICATION : EXCHANGE_PRIORITY;

        if (!remote_session_delivers_events(&http->session))
                return;
        exchange_new(&http->queue, request_id ? EXCHANGE_REQUEST : one_way_kind, splice, request_id);
        upstream->is_congested |= get_backlog(&http->queue) > CONGESTED_BYTES;
}

static void cancel_request(struct upstream *upstream, const struct splice *notification, uint64_t id) {
        struct exchange *exchange = exchange_queue_find(&HTTP_FROM(upstream, upstream)->queue, id);

        if (exchange && exchange->method != METHOD_INITIALIZE)
                exchange_cancel(exchange, notification);
}

static void discard_request(struct upstream *upstream, uint64_t id) {
        struct exchange *exchange = exchange_queue_find(&HTTP_FROM(upstream, upstream)->queue, id);

        if (exchange && exchange->method != METHOD_INITIALIZE)
                exchange_end(exchange);
}

static void pause_upstream(struct upstream *upstream, bool is_paused) {
        exchange_queue_pause(&HTTP_FROM(upstream, upstream)->queue, is_paused);
}

static void close_upstream(struct upstream *upstream, enum upstream_close_mode mode) {
        struct http_upstream *http = HTTP_FROM(upstream, upstream);
        struct remote_session *session = &http->session;
        bool needs_session_id = find_exchange(http, is_waiting_for_session_id);
        bool is_initializing = needs_session_id || session->transport == TRANSPORT_SSE_FALLBACK ||
                               (session->has_handshake && !session->header_values.size);
        bool should_deliver =
                mode != UPSTREAM_CLOSE_IMMEDIATE && session->state == REMOTE_OPEN && !is_initializing;

        remote_session_set_state(session, REMOTE_CLOSING);
        end_exchanges_except(http, should_deliver ? is_needed_for_delivery : is_waiting_for_session_id);
        timer_arm(&http->timeout,
                  needs_session_id && mode != UPSTREAM_CLOSE_SHUTDOWN ? SESSION_ID_TIMEOUT : CLOSE_TIMEOUT);
        exchange_queue_schedule_update(&http->queue);
}

static const struct upstream_ops ops = {
        .send = send_message,
        .cancel = cancel_request,
        .discard_request = discard_request,
        .pause = pause_upstream,
        .close = close_upstream,
};

int http_upstream_open(struct upstream **out, const struct upstream_request *request) {
        struct http_upstream *http = calloc(1, sizeof(*http));

        if (!http)
                return -ENOMEM;
        http->upstream = (struct upstream){ .ops = &ops, .events = request->events, .owner = request->owner };
        http->upstream.has_request_correlation = true;
        http->session = (struct remote_session){ .upstream = &http->upstream,
                                                 .loop = request->loop,
                                                 .key = key_ref(request->key) };
        exchange_queue_init(&http->queue, &http->session, &exchange_events);
        timer_init(&http->timeout, request->loop, on_timeout);
        *out = &http->upstream;
        return 0;
}
