#include "broker/upstream/http/response.h"

constexpr unsigned MAX_RESUME_FAILURES = 3;

/* The codes with which the official SDKs reject an unknown session id. */
constexpr int ERROR_TRANSPORT = -32000;
constexpr int ERROR_SESSION_NOT_FOUND = -32001;

/* Whether the error has the request's id, which shows that the server has parsed the request. */
static bool has_request_id(const struct exchange *exchange, const struct message *body) {
        return exchange->request_id && upstream_parse_request_id(body->id) == exchange->request_id;
}

/* The specification requires 404. Many servers use 400, and only the body tells that from a bad request. */
static bool indicates_expired_session(const struct exchange *exchange, const struct message *body) {
        const struct transfer *transfer = &exchange->transfer;
        int code = message_get_error_code(body->error);
        bool is_from_transport = !body->error.size || code == ERROR_TRANSPORT ||
                                 code == ERROR_SESSION_NOT_FOUND || code == ERROR_INVALID_REQUEST;

        /* A 404 for a stream that has never opened may only mean that the server does not support GET. */
        if (!exchange->has_session || (exchange->kind == EXCHANGE_STREAM && !exchange->has_streamed))
                return false;
        if (has_request_id(exchange, body)) /* an error from a tool may also contain "session" */
                return transfer_is_rejected(transfer) &&
                       transfer_body_contains(transfer, "No valid session ID");
        return transfer->status == HTTP_NOT_FOUND ||
               (transfer->status == HTTP_BAD_REQUEST && is_from_transport &&
                (transfer_body_contains(transfer, "session") ||
                 transfer_body_contains(transfer, "not initialized")));
}

static bool is_retryable(const struct transfer *transfer) {
        long status = transfer->status;

        return !status || status >= HTTP_SERVER_ERROR || status == HTTP_CONFLICT || status == HTTP_TIMEOUT ||
               status == HTTP_TOO_MANY_REQUESTS || (transfer_is_ok(transfer) && transfer->is_event_stream);
}

static enum response_action classify_expired(const struct exchange *exchange, const struct message *body) {
        if (has_request_id(exchange, body))
                return RESPONSE_FORWARD_ERROR; /* the request may have run, so it is never sent again */
        if (exchange->request_id && !exchange->has_streamed && exchange->method != METHOD_INITIALIZE)
                return RESPONSE_UNPROCESSED;
        return RESPONSE_FAIL;
}

static enum response_action classify_ended_stream(const struct exchange *exchange) {
        if (exchange->session->transport != TRANSPORT_STREAMABLE)
                return RESPONSE_FAIL;
        if (is_retryable(&exchange->transfer))
                return RESPONSE_RESUME;
        if (transfer_is_rejected(&exchange->transfer) && exchange->sse.last_id.size)
                return RESPONSE_REOPEN_STREAM;
        return RESPONSE_FAIL;
}

/* For a request whose POST returned 4xx or 5xx. */
static enum response_action classify_http_error(const struct exchange *exchange, const struct message *body) {
        long status = exchange->transfer.status;
        int code = message_get_error_code(body->error);
        bool is_rejected = transfer_is_rejected(&exchange->transfer);
        bool is_probe = exchange->method == METHOD_DISCOVER;

        if (exchange->method == METHOD_INITIALIZE && !exchange->has_session &&
            !has_request_id(exchange, body) && code != ERROR_BAD_VERSION &&
            (status == HTTP_BAD_REQUEST || status == HTTP_NOT_FOUND || status == HTTP_BAD_METHOD))
                return RESPONSE_FALL_BACK_TO_SSE;
        if (is_rejected && code == ERROR_HEADER_MISMATCH && exchange->tool_name.size &&
            exchange->schema_status != SCHEMA_REFETCHED)
                return RESPONSE_REFETCH_SCHEMA;
        if (is_probe ? is_rejected : body->error.size && (is_rejected || status >= HTTP_SERVER_ERROR))
                return RESPONSE_FORWARD_ERROR;
        return RESPONSE_FAIL;
}

static enum response_action classify_missing_response(const struct exchange *exchange) {
        const struct transfer *transfer = &exchange->transfer;
        bool responds_on_stream = exchange->session->transport == TRANSPORT_SSE ||
                                  (exchange->queue->stream && transfer->status == HTTP_ACCEPTED);

        if (exchange->sse.last_id.size && !exchange->modern_headers.size && is_retryable(transfer) &&
            exchange->failure_count < MAX_RESUME_FAILURES && exchange->session->state == REMOTE_OPEN)
                return RESPONSE_RESUME;
        return transfer_is_ok(transfer) && responds_on_stream ? RESPONSE_AWAIT_STREAM : RESPONSE_FAIL;
}

struct response_classification response_classify(const struct exchange *exchange,
                                                 const struct message *body) {
        /* The default error is forwarded for a rejected server/discover, which identifies a legacy server. */
        struct span error =
                body->error.size ? body->error : SPAN("{\"code\":-32601,\"message\":\"Method not found\"}");
        struct response_classification classification = { .action = RESPONSE_FAIL, .error = error };

        if (indicates_expired_session(exchange, body)) {
                classification.action = classify_expired(exchange, body);
                /* A session that expires during its handshake would be reopened indefinitely, so it fails. */
                classification.is_session_expired = exchange->method != METHOD_INITIALIZED;
        } else if (exchange->kind == EXCHANGE_STREAM) {
                classification.action = classify_ended_stream(exchange);
        } else if (exchange->kind == EXCHANGE_REQUEST) {
                classification.action =
                        exchange->transfer.status >= HTTP_BAD_REQUEST && !exchange->has_streamed
                                ? classify_http_error(exchange, body)
                                : classify_missing_response(exchange);
        }
        return classification;
}

void response_format_failure(const struct exchange *exchange, struct buffer *out) {
        const struct transfer *transfer = &exchange->transfer;
        bool is_truncated = transfer_is_ok(transfer) || !transfer->status || exchange->has_streamed;
        /* Text that goes only to the log omits the response body, which may quote the client's message. */
        bool is_only_logged = exchange_is_one_way(exchange) && exchange->method != METHOD_INITIALIZED;

        if (!transfer_is_ok(transfer) || transfer->error_message.size)
                transfer_format_error(transfer, !is_only_logged, out);
        else if (exchange->parse_error)
                buffer_printf(out, "the response body is not a JSON-RPC message: %s", exchange->parse_error);
        else if (exchange->request_id)
                buffer_printf(out, "the HTTP response ended without a JSON-RPC response");
        else
                buffer_printf(out, "the server closed the event stream");

        if (exchange->request_id && exchange->method != METHOD_INITIALIZE && is_truncated)
                buffer_printf(out, exchange_was_sent(exchange) ? "; the call may or may not have run"
                                                               : "; the request was not sent");
}
