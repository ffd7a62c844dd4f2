#include "broker/upstream/http/response.h"
#include "tests/support/assertions.h"

constexpr uint64_t REQUEST_ID = 7;

static struct remote_session session;
static struct exchange_queue queue;

/* A request that was sent in a session, and whose transfer has ended with `status`. */
static struct exchange make_request(enum method method, long status) {
        return (struct exchange){ .queue = &queue,
                                  .session = &session,
                                  .kind = EXCHANGE_REQUEST,
                                  .request_id = REQUEST_ID,
                                  .method = method,
                                  .has_session = true,
                                  .transfer = { .status = status, .was_sent = true, .is_done = true } };
}

static struct exchange make_stream(long status) {
        struct exchange exchange = make_request(METHOD_OTHER, status);

        exchange.kind = EXCHANGE_STREAM;
        exchange.request_id = 0;
        return exchange;
}

static struct buffer get_text_view(const char *text) {
        return (struct buffer){ .data = (char *)text, .size = strlen(text) };
}

static const char *format_error_body(const char *id, int code, const char *text) {
        return format_string(JSONRPC_PREFIX "\"id\":%s,\"error\":{\"code\":%d,\"message\":\"%s\"}}", id, code,
                             text);
}

static struct response_classification classify_body(struct exchange exchange, const char *body) {
        struct parse_error error;
        struct message message;

        exchange.transfer.response = get_text_view(body);
        if (!message_parse_lenient(&message, span_from_string(body), &error))
                message = (struct message){};
        return response_classify(&exchange, &message);
}

#define ASSERT_VERDICT(exchange, body, expected_action, expected_expiry)                                     \
        do {                                                                                                 \
                struct response_classification classification = classify_body(exchange, body);               \
                ASSERT_EQUAL(classification.action, expected_action);                                        \
                ASSERT_EQUAL(classification.is_session_expired, expected_expiry);                            \
        } while (0)

Test(http_response, status_404_or_400_about_the_session_leaves_request_unprocessed) {
        ASSERT_VERDICT(make_request(METHOD_TOOLS_CALL, 404), "", RESPONSE_UNPROCESSED, true);
        ASSERT_VERDICT(make_request(METHOD_TOOLS_CALL, 400), "Unknown Session", RESPONSE_UNPROCESSED, true);
        ASSERT_VERDICT(make_request(METHOD_TOOLS_CALL, 400), "bad input", RESPONSE_FAIL, false);
}

Test(http_response, request_that_may_have_run_is_never_unprocessed) {
        struct exchange resumed = make_request(METHOD_TOOLS_CALL, 404);

        resumed.has_streamed = true;
        ASSERT_VERDICT(resumed, "", RESPONSE_FAIL, true);
        ASSERT_VERDICT(make_request(METHOD_TOOLS_CALL, 400),
                       format_error_body("7", -32000, "No valid session ID"), RESPONSE_FORWARD_ERROR, true);
        ASSERT_VERDICT(make_request(METHOD_TOOLS_CALL, 404),
                       format_error_body("7", -32000, "no such session"), RESPONSE_FORWARD_ERROR, false);
}

Test(http_response, expiry_during_the_handshake_fails_without_expiring_the_session) {
        struct exchange notification = make_request(METHOD_INITIALIZED, 404);

        notification.kind = EXCHANGE_NOTIFICATION;
        notification.request_id = 0;
        ASSERT_VERDICT(notification, "", RESPONSE_FAIL, false);
}

Test(http_response, rejected_initialize_falls_back_to_sse_unless_the_server_parsed_it) {
        struct exchange initialize = make_request(METHOD_INITIALIZE, 405);

        initialize.has_session = false;
        ASSERT_VERDICT(initialize, "", RESPONSE_FALL_BACK_TO_SSE, false);
        ASSERT_VERDICT(initialize, format_error_body("7", -32602, "bad params"), RESPONSE_FORWARD_ERROR,
                       false);
        ASSERT_VERDICT(initialize, format_error_body("null", ERROR_BAD_VERSION, "bad version"),
                       RESPONSE_FORWARD_ERROR, false);
}

Test(http_response, header_mismatch_refetches_schemas_once) {
        const char *body = format_error_body("7", ERROR_HEADER_MISMATCH, "header mismatch");
        struct exchange call = make_request(METHOD_TOOLS_CALL, 400);

        call.tool_name = get_text_view("search");
        ASSERT_VERDICT(call, body, RESPONSE_REFETCH_SCHEMA, false);
        call.schema_status = SCHEMA_REFETCHED;
        ASSERT_VERDICT(call, body, RESPONSE_FORWARD_ERROR, false);
}

Test(http_response, rejected_discover_gets_method_not_found) {
        struct exchange probe = make_request(METHOD_DISCOVER, 400);

        probe.has_session = false;
        ASSERT_VERDICT(probe, "", RESPONSE_FORWARD_ERROR, false);
        ASSERT_EQUAL(message_get_error_code(classify_body(probe, "").error), -32601);
        probe.transfer.status = 500;
        ASSERT_VERDICT(probe, format_error_body("7", -32603, "internal error"), RESPONSE_FAIL, false);
}

Test(http_response, interrupted_request_resumes_only_with_an_event_id_and_below_the_failure_limit) {
        struct exchange call = make_request(METHOD_TOOLS_CALL, 200);

        call.has_streamed = call.transfer.is_event_stream = true;
        ASSERT_VERDICT(call, "", RESPONSE_FAIL, false);
        call.sse.last_id = get_text_view("1");
        ASSERT_VERDICT(call, "", RESPONSE_RESUME, false);
        call.failure_count = 3;
        ASSERT_VERDICT(call, "", RESPONSE_FAIL, false);
}

Test(http_response, status_202_awaits_the_stream_only_if_one_is_open) {
        static struct exchange stream;

        ASSERT_VERDICT(make_request(METHOD_TOOLS_CALL, 202), "", RESPONSE_FAIL, false);
        queue.stream = &stream;
        ASSERT_VERDICT(make_request(METHOD_TOOLS_CALL, 202), "", RESPONSE_AWAIT_STREAM, false);
}

Test(http_response, stream_reconnects_after_transient_error_or_rejected_event_id) {
        struct exchange stream = make_stream(400);

        ASSERT_VERDICT(make_stream(503), "", RESPONSE_RESUME, false);
        ASSERT_VERDICT(make_stream(404), "", RESPONSE_FAIL, false);
        stream.sse.last_id = get_text_view("1");
        ASSERT_VERDICT(stream, "", RESPONSE_REOPEN_STREAM, false);
}
