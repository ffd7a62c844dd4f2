#include "broker/upstream/http/exchange.h"

#include "broker/base/log.h"
#include "broker/mcp/header_lines.h"
#include "common/tools_list.h"

constexpr uint64_t ONE_WAY_TIMEOUT = 30 * SECOND;
constexpr uint64_t INTERNAL_REQUEST_TIMEOUT = 10 * SECOND; /* for a schema page, or the HTTP+SSE endpoint */
constexpr uint64_t LINGER_TIMEOUT = SECOND; /* for the end of a complete response, to reuse its connection */
constexpr uint64_t MIN_RECONNECT_DELAY = 50 * MILLISECOND;
constexpr uint64_t DEFAULT_RECONNECT_DELAY = 500 * MILLISECOND;
constexpr unsigned MAX_DOUBLINGS = 5;
constexpr unsigned MAX_SCHEMA_PAGES = 100;
constexpr size_t EVENT_FRAMING_BYTES = 64 * KIB;
constexpr size_t MAX_IDLE_BUFFER_BYTES = 256 * KIB;

static void enter_state(struct exchange *exchange, enum exchange_state state, bool is_at_front) {
        struct exchange_queue *queue = exchange->queue;

        exchange->state = state;
        if (is_at_front)
                TAILQ_INSERT_HEAD(&queue->states[state].exchanges, exchange, link);
        else
                TAILQ_INSERT_TAIL(&queue->states[state].exchanges, exchange, link);
        queue->states[state].count++;
        queue->states[state].byte_count += exchange->body.size;
        exchange_queue_schedule_update(queue);
}

static void leave_state(struct exchange *exchange) {
        struct exchange_queue *queue = exchange->queue;

        transfer_stop(&exchange->transfer);
        timer_disarm(&exchange->timer);
        if (queue->barrier == exchange)
                queue->barrier = nullptr;
        TAILQ_REMOVE(&queue->states[exchange->state].exchanges, exchange, link);
        queue->states[exchange->state].count--;
        queue->states[exchange->state].byte_count -= exchange->body.size;
}

static void set_state(struct exchange *exchange, enum exchange_state state) {
        leave_state(exchange);
        enter_state(exchange, state, state == EXCHANGE_QUEUED);
}

void exchange_requeue(struct exchange *exchange) {
        set_state(exchange, EXCHANGE_QUEUED);
}

void exchange_await_schema(struct exchange *exchange, enum schema_status status) {
        exchange->schema_status = status;
        set_state(exchange, EXCHANGE_AWAITING_SCHEMA);
}

void exchange_end(struct exchange *exchange) {
        if (exchange->queue->stream == exchange)
                exchange->queue->stream = nullptr;
        if (exchange->queue->schema_fetch == exchange)
                exchange->queue->schema_fetch = nullptr;
        set_state(exchange, EXCHANGE_ENDED);
}

void exchange_complete(struct exchange *exchange) {
        exchange->is_complete = true;
        if (exchange->transfer.is_done) {
                exchange_end(exchange);
                return;
        }
        if (exchange->queue->barrier == exchange)
                exchange->queue->barrier = nullptr;
        timer_arm(&exchange->timer, LINGER_TIMEOUT);
        exchange_queue_schedule_update(exchange->queue);
}

void exchange_fail(struct exchange *exchange, const char *error_message) {
        exchange_end(exchange);
        if (remote_session_delivers_events(exchange->session) && !exchange->is_complete)
                exchange->queue->events->on_failed(exchange, error_message);
}

void exchange_cancel(struct exchange *exchange, const struct splice *notification) {
        bool was_sent = exchange->state == EXCHANGE_ACTIVE && exchange_was_sent(exchange);

        exchange->is_cancelled = true;
        exchange_queue_schedule_update(exchange->queue);
        if (was_sent && !exchange->modern_headers.size)
                exchange_new(exchange->queue, EXCHANGE_PRIORITY, notification, 0);

        /* Without a session, only the connection identifies a request, so closing it is the cancellation. */
        if (!was_sent || !exchange->has_session) {
                exchange->is_failure_pending = true;
                exchange_end(exchange);
        }
}

static void apply_pause(struct exchange *exchange) {
        bool is_pausable = exchange->kind == EXCHANGE_REQUEST || exchange->kind == EXCHANGE_STREAM;

        transfer_pause(&exchange->transfer, is_pausable && exchange->queue->is_paused);
}

static void start_transfer(struct exchange *exchange, enum http_verb verb) {
        const struct remote_session *session = exchange->session;
        bool is_sse = session->transport == TRANSPORT_SSE;
        struct span body = buffer_to_span(&exchange->body);
        struct buffer headers = {};

        if (verb == HTTP_POST)
                buffer_append(&headers, SPAN("Content-Type: application/json\0"
                                             "Accept: application/json, text/event-stream\0"));
        else
                buffer_append(&headers, SPAN("Accept: text/event-stream\0"));
        if (exchange->sse.last_id.size && verb == HTTP_GET)
                header_append(&headers, SPAN("Last-Event-ID"), buffer_to_span(&exchange->sse.last_id));
        session_headers_append(buffer_to_span(&session->header_values), &headers);
        buffer_append(&headers, buffer_to_span(&exchange->modern_headers));
        if (exchange->tool_name.size)
                tool_schema_cache_append_params(&session->tool_schemas, buffer_to_span(&exchange->tool_name),
                                                body, &headers);

        exchange->has_session = is_sse || remote_session_get_id(session).size;
        exchange->phase = PHASE_AWAITING_HEADERS;
        sse_restart(&exchange->sse);
        transfer_start(&exchange->transfer, verb, buffer_to_span(&session->endpoint), headers, body);
        apply_pause(exchange);
}

/* A request has no timeout at this layer: the owner of the upstream applies --call-timeout. */
static uint64_t get_timeout(const struct exchange *exchange) {
        if (exchange->kind == EXCHANGE_SCHEMA_FETCH ||
            (exchange->kind == EXCHANGE_STREAM && exchange->session->transport == TRANSPORT_SSE_FALLBACK))
                return INTERNAL_REQUEST_TIMEOUT;
        return exchange_is_one_way(exchange) ? ONE_WAY_TIMEOUT : TIMEOUT_INFINITE;
}

void exchange_start(struct exchange *exchange) {
        set_state(exchange, EXCHANGE_ACTIVE);
        if (exchange->kind == EXCHANGE_NOTIFICATION || exchange->method == METHOD_INITIALIZE)
                exchange->queue->barrier = exchange;
        timer_arm(&exchange->timer, get_timeout(exchange));
        start_transfer(exchange, exchange->kind == EXCHANGE_STREAM ? HTTP_GET : HTTP_POST);
}

void exchange_reconnect(struct exchange *exchange, bool should_resume) {
        uint64_t delay = MAX(exchange->sse.retry ?: DEFAULT_RECONNECT_DELAY, MIN_RECONNECT_DELAY);

        if (exchange->failure_count)
                delay = MAX(delay, DEFAULT_RECONNECT_DELAY << MIN(exchange->failure_count, MAX_DOUBLINGS));
        if (!should_resume)
                buffer_clear(&exchange->sse.last_id);
        transfer_stop(&exchange->transfer);
        exchange->phase = PHASE_AWAITING_RECONNECT;
        timer_arm(&exchange->timer, delay);
}

static void on_timer(struct timer *timer) {
        struct exchange *exchange = CONTAINER_OF(timer, struct exchange, timer);

        if (exchange->phase == PHASE_AWAITING_RECONNECT && !exchange->is_complete)
                start_transfer(exchange, HTTP_GET);
        else
                exchange_fail(exchange, "timed out waiting for the server's HTTP response");
}

/* Some servers open a session even for a request that they reject. Such a session is deleted. */
static void handle_session_id(struct exchange *exchange) {
        struct span id = span_from_string(transfer_get_header(&exchange->transfer, "Mcp-Session-Id"));
        struct span current_id = remote_session_get_id(exchange->session);
        bool is_served = transfer_is_ok(&exchange->transfer) && exchange->method != METHOD_DISCOVER;

        if (!id.size || (is_served && exchange->modern_headers.size) || span_equal(id, current_id))
                return;
        if (!is_served || current_id.size)
                remote_session_delete_unused(exchange->session->key, id);
        else if (!remote_session_set_id(exchange->session, id))
                exchange_fail(exchange, "the server's Mcp-Session-Id is not a valid header value");
}

static void handle_headers(struct exchange *exchange) {
        bool is_streaming = transfer_is_ok(&exchange->transfer) && exchange->transfer.is_event_stream;

        exchange->phase = PHASE_READING_BODY;
        exchange->has_streamed |= is_streaming;
        exchange->failure_count = is_streaming ? 0 : exchange->failure_count + 1;
        if (exchange->transfer.status && !exchange->has_session)
                handle_session_id(exchange);
}

/* Returns false once an event handler has ended the exchange or closed the session. */
static bool is_active(const struct exchange *exchange) {
        return exchange->state == EXCHANGE_ACTIVE && remote_session_delivers_events(exchange->session);
}

static void report_text(struct exchange *exchange, char *data, size_t size) {
        exchange->parse_error =
                exchange->queue->events->on_text(exchange, data, size) ?: exchange->parse_error;
}

static void read_events(struct exchange *exchange) {
        const struct exchange_events *events = exchange->queue->events;
        const struct remote_session *session = exchange->session;
        struct buffer *input = &exchange->transfer.response;
        struct sse_event event;

        /* Events that are buffered behind the response that completed the exchange are still delivered. */
        while ((is_active(exchange) || (exchange->is_complete && remote_session_delivers_events(session))) &&
               sse_next_event(&exchange->sse, input, &event)) {
                bool needs_endpoint = session->transport == TRANSPORT_SSE_FALLBACK;

                if (!needs_endpoint && event.type == SSE_MESSAGE) {
                        report_text(exchange, event.data, event.size);
                } else if (needs_endpoint && event.type == SSE_ENDPOINT) {
                        timer_disarm(&exchange->timer);
                        events->on_sse_endpoint(exchange, (struct span){ event.data, event.size });
                }
        }
        if (is_active(exchange) && input->size > LIMIT_MESSAGE_BYTES + EVENT_FRAMING_BYTES) {
                log_warning(session->key->name, DROPPED_MESSAGE_FORMAT, input->size, MESSAGE_TOO_LARGE_TEXT);
                exchange_fail(exchange, MESSAGE_TOO_LARGE_TEXT);
        } else if (is_active(exchange) && !input->size && input->capacity > MAX_IDLE_BUFFER_BYTES) {
                buffer_deinit(input);
        }
}

/* Handles new data of a 2xx response. */
static void read_body(struct exchange *exchange) {
        struct transfer *transfer = &exchange->transfer;

        if (exchange_is_one_way(exchange)) {
                if (exchange->is_complete)
                        return;
                exchange_complete(exchange);
                /* The stream reuses this connection, so that it is open before a request can need it. */
                if (exchange->method == METHOD_INITIALIZED && exchange->session->has_handshake)
                        exchange_queue_open_stream(exchange->queue);
        } else if (transfer->is_event_stream) {
                read_events(exchange);
        } else if (transfer->is_done && !transfer->error_message.size && transfer->response.size &&
                   transfer->status != HTTP_ACCEPTED && exchange->kind != EXCHANGE_STREAM &&
                   exchange->session->transport == TRANSPORT_STREAMABLE) {
                report_text(exchange, transfer->response.data, transfer->response.size);
        }
}

static void on_transfer_progress(struct transfer *transfer) {
        struct exchange *exchange = CONTAINER_OF(transfer, struct exchange, transfer);

        if (exchange->phase == PHASE_AWAITING_HEADERS)
                handle_headers(exchange);
        if (!is_active(exchange)) {
                if (transfer->is_done || exchange->kind != EXCHANGE_STREAM)
                        exchange_end(exchange);
                return;
        }
        if (transfer_is_ok(transfer))
                read_body(exchange);
        if (!transfer->is_done || !is_active(exchange))
                return;
        if (exchange->is_complete)
                exchange_end(exchange);
        else
                exchange->queue->events->on_transfer_ended(exchange);
}

/* Copies the message and builds its modern headers. Returns false if out of memory. */
static bool load_message(struct exchange *exchange, const struct splice *splice) {
        const struct message *message = splice->message;

        if (exchange->request_id && !remote_session_infer_era(exchange->session, message))
                return false;
        exchange->method = message->method;
        if (message->method == METHOD_TOOLS_LIST)
                exchange->is_first_page = !json_get(message->params, "cursor").size;
        splice_append(splice, &exchange->body);

        struct span version = buffer_to_span(&exchange->session->modern_version);
        if (version.size) {
                mcp_headers_append_value(&exchange->modern_headers, SPAN("MCP-Protocol-Version"), version);
                mcp_headers_append_routing(message, &exchange->modern_headers);
                if (message->method == METHOD_TOOLS_CALL)
                        json_decode_string(&exchange->tool_name, message->name);
        }
        return !exchange->body.failed && !exchange->modern_headers.failed && !exchange->tool_name.failed;
}

struct exchange *exchange_new(struct exchange_queue *queue, enum exchange_kind kind,
                              const struct splice *splice, uint64_t request_id) {
        struct remote_session *session = queue->session;
        struct exchange *exchange = malloc(sizeof(*exchange));

        if (exchange) {
                *exchange = (struct exchange){
                        .queue = queue, .session = session, .kind = kind, .request_id = request_id
                };
                transfer_init(&exchange->transfer, session->loop, session->key, on_transfer_progress);
                timer_init(&exchange->timer, session->loop, on_timer);

                bool is_loaded = !splice || load_message(exchange, splice);
                enter_state(exchange, kind == EXCHANGE_PRIORITY ? EXCHANGE_QUEUED_PRIORITY : EXCHANGE_QUEUED,
                            false);
                if (is_loaded)
                        return exchange;
                exchange_end(exchange);
        }
        queue->is_out_of_memory = true;
        exchange_queue_schedule_update(queue);
        return nullptr;
}

void exchange_free(struct exchange *exchange) {
        leave_state(exchange);
        transfer_deinit(&exchange->transfer);
        sse_deinit(&exchange->sse);
        buffer_deinit(&exchange->body);
        buffer_deinit(&exchange->modern_headers);
        buffer_deinit(&exchange->tool_name);
        free(exchange);
}

/* The list of tools may depend on the client's capabilities, so they are copied from `origin`. */
void exchange_fetch_schemas(struct exchange *origin, struct span cursor) {
        CLEANUP(buffer_deinit) struct buffer meta = {}, text = {};
        struct exchange_queue *queue = origin->queue;
        struct parse_error error;
        struct message message;

        queue->schema_page_count = cursor.size ? queue->schema_page_count + 1 : 1;
        if (queue->schema_page_count <= MAX_SCHEMA_PAGES &&
            message_parse_lenient(&message, buffer_to_span(&origin->body), &error))
                buffer_printf(&meta,
                              "{\"" META_PREFIX "protocolVersion\":%.*s,\"" META_PREFIX
                              "clientCapabilities\":%.*s}",
                              SPAN_ARGS(message.protocol_version), SPAN_ARGS(message.client_capabilities));
        tools_list_append_request(&text, SPAN("\"mcpool-tools\""), buffer_to_span(&meta), cursor);
        if (!meta.size || meta.failed || !message_parse_lenient(&message, buffer_to_span(&text), &error)) {
                exchange_queue_finish_schema_fetch(queue);
                return;
        }
        queue->schema_fetch =
                exchange_new(queue, EXCHANGE_SCHEMA_FETCH, &(struct splice){ .message = &message }, 0);
        if (queue->schema_fetch)
                exchange_start(queue->schema_fetch);
}

void exchange_queue_finish_schema_fetch(struct exchange_queue *queue) {
        struct exchange *exchange;

        /* Also after a failed fetch: if a header is then missing, ERROR_HEADER_MISMATCH causes a refetch. */
        tool_schema_cache_mark_complete(&queue->session->tool_schemas);
        queue->schema_fetch = nullptr;
        while ((exchange = TAILQ_LAST(&queue->states[EXCHANGE_AWAITING_SCHEMA].exchanges, exchange_list)))
                exchange_requeue(exchange);
}

void exchange_queue_init(struct exchange_queue *queue, struct remote_session *session,
                         const struct exchange_events *events) {
        *queue = (struct exchange_queue){ .session = session, .events = events };
        for (enum exchange_state state = 0; state < EXCHANGE_STATE_COUNT; state++)
                TAILQ_INIT(&queue->states[state].exchanges);
        exchange_queue_schedule_update(queue);
}

void exchange_queue_schedule_update(struct exchange_queue *queue) {
        loop_defer(queue->session->loop, &queue->update, queue->events->on_update);
}

void exchange_queue_pause(struct exchange_queue *queue, bool is_paused) {
        struct exchange *exchange;

        queue->is_paused = is_paused;
        TAILQ_FOREACH(exchange, &queue->states[EXCHANGE_ACTIVE].exchanges, link)
                apply_pause(exchange);
}

void exchange_queue_open_stream(struct exchange_queue *queue) {
        if (queue->stream || queue->session->state != REMOTE_OPEN)
                return;
        queue->stream = exchange_new(queue, EXCHANGE_STREAM, nullptr, 0);
        if (queue->stream)
                exchange_start(queue->stream);
}

struct exchange *exchange_queue_find(struct exchange_queue *queue, uint64_t request_id) {
        struct exchange *exchange;

        /* EXCHANGE_ACTIVE is searched first, since most lookups are for a response. */
        for (int state = EXCHANGE_ACTIVE; request_id && state >= 0; state--)
                TAILQ_FOREACH(exchange, &queue->states[state].exchanges, link)
                        if (exchange->request_id == request_id && !exchange->is_complete)
                                return exchange;
        return nullptr;
}
