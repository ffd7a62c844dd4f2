#include "bench/echo/server.h"

#include "bench/wire/envelope.h"
#include "bench/wire/fail.h"
#include "bench/wire/workload.h"

#define SERVER_INFO "{\"name\":\"echo\",\"version\":\"1\"}"
#define CAPABILITIES "\"capabilities\":{\"tools\":{}}"
#define TOOL(name) "{\"name\":\"" name "\",\"inputSchema\":{\"type\":\"object\"}}"
#define TOOLS "[" TOOL("echo") "," TOOL("read") "," TOOL("count") "," TOOL("hold") "]"
#define CALL_RESULT "\"content\":[],\"structuredContent\":"
#define NOT_CACHED "\"ttlMs\":0,\"cacheScope\":\"private\","

struct request {
        struct server *server;
        struct responder *responder;
        struct envelope envelope;
        struct span id;
};

static struct buffer *begin_response(const struct request *request) {
        struct buffer *prefix = &request->server->prefix;

        buffer_assign(prefix, SPAN(JSONRPC_PREFIX "\"id\":"));
        buffer_append(prefix, request->id);
        return prefix;
}

/* The members of the result are the concatenation of `start`, `bulk` and `end`. `bulk` is not copied. */
static void send_result(const struct request *request, struct span start, struct span bulk, struct span end) {
        struct buffer *prefix = begin_response(request);

        buffer_append(prefix, SPAN(",\"result\":{"));
        if (request->server->is_modern)
                buffer_append(prefix, SPAN("\"resultType\":\"complete\","));
        buffer_append(prefix, start);
        request->responder->send(request->responder,
                                 (struct span[]){ get_span_or_fail(prefix), bulk, end, SPAN("}}") }, true);
}

static void send_method_not_found(const struct request *request) {
        struct span error = SPAN(",\"error\":{\"code\":-32601,\"message\":\"unknown method or tool\"}}");
        struct span prefix = get_span_or_fail(begin_response(request));

        request->responder->send(request->responder, (struct span[]){ prefix, error, SPAN_NONE, SPAN_NONE },
                                 true);
}

static void send_progress(const struct request *request) {
        struct span token = ENVELOPE_GET(&request->envelope, "progressToken");
        struct buffer *text = &request->server->prefix;

        for (unsigned step = 1; token.size && step <= WORKLOAD_PROGRESS_STEPS; step++) {
                buffer_clear(text);
                buffer_printf(text,
                              JSONRPC_PREFIX "\"method\":\"notifications/progress\",\"params\":{"
                                             "\"progressToken\":%.*s,\"progress\":%u,\"total\":%u}}",
                              SPAN_ARGS(token), step, WORKLOAD_PROGRESS_STEPS);
                request->responder->send(
                        request->responder,
                        (struct span[]){ get_span_or_fail(text), SPAN_NONE, SPAN_NONE, SPAN_NONE }, false);
        }
}

static void send_file(const struct request *request) {
        char start[sizeof(CALL_RESULT CONTENT_START) + STAMP_SIZE];

        snprintf(start, sizeof(start), CALL_RESULT "%.*s", SPAN_ARGS(request->envelope.content));
        send_result(request, span_from_string(start), workload_get_payload(WORKLOAD_FILE), SPAN(CONTENT_END));
}

static void send_list(const struct request *request) {
        const struct server *server = request->server;

        send_result(request, server->is_modern ? SPAN(NOT_CACHED "\"tools\":") : SPAN("\"tools\":"),
                    server->lists_many_tools ? workload_get_payload(WORKLOAD_LIST) : SPAN(TOOLS), SPAN_NONE);
}

static void hold_call(struct server *server, struct span id) {
        buffer_printf(&server->held_ids, "\n%.*s\n", SPAN_ARGS(id));
        server_record_event(server, EVENT_HELD);
}

static void cancel_call(struct server *server, struct span id) {
        struct span held_ids = get_span_or_fail(&server->held_ids);

        buffer_clear(&server->prefix);
        buffer_printf(&server->prefix, "\n%.*s\n", SPAN_ARGS(id));

        struct span delimited_id = get_span_or_fail(&server->prefix);
        if (memmem(held_ids.data, held_ids.size, delimited_id.data, delimited_id.size))
                server_record_event(server, EVENT_CANCELLED);
}

/* Matches key and value together: in a modern request, the "name" of the client may come first. */
#define IS_CALL_OF_TOOL(request, tool)                                                                       \
        span_equal(envelope_find_value(&(request)->envelope, SPAN("\"name\":\"" tool)), SPAN("\""))

static void call_tool(const struct request *request) {
        struct span content = request->envelope.content;

        if (content.size && IS_CALL_OF_TOOL(request, "echo")) {
                send_result(request, SPAN(CALL_RESULT), content, SPAN_NONE);
        } else if (content.size && IS_CALL_OF_TOOL(request, "count")) {
                send_progress(request);
                send_result(request, SPAN(CALL_RESULT), content, SPAN_NONE);
        } else if (content.size && IS_CALL_OF_TOOL(request, "read")) {
                send_file(request);
        } else if (IS_CALL_OF_TOOL(request, "hold")) {
                hold_call(request->server, request->id);
        } else {
                send_method_not_found(request);
        }
}

static void dispatch_request(const struct request *request, struct span method) {
        bool is_modern = request->server->is_modern;

        if (span_equal(method, SPAN("\"tools/call\"")))
                call_tool(request);
        else if (span_equal(method, SPAN("\"tools/list\"")))
                send_list(request);
        else if (!is_modern && span_equal(method, SPAN("\"ping\"")))
                send_result(request, SPAN_NONE, SPAN_NONE, SPAN_NONE);
        else if (!is_modern && span_equal(method, SPAN("\"initialize\"")))
                send_result(request,
                            SPAN("\"protocolVersion\":\"" LEGACY_PROTOCOL_VERSION "\"," CAPABILITIES),
                            SPAN(",\"serverInfo\":" SERVER_INFO), SPAN_NONE);
        else if (is_modern && span_equal(method, SPAN("\"server/discover\"")))
                send_result(request,
                            SPAN(NOT_CACHED "\"supportedVersions\":[\"" MODERN_PROTOCOL_VERSION
                                            "\"]," CAPABILITIES),
                            SPAN(",\"_meta\":{\"io.modelcontextprotocol/serverInfo\":" SERVER_INFO "}"),
                            SPAN_NONE);
        else
                send_method_not_found(request);
}

void server_handle_message(struct server *server, struct span message, struct responder *responder) {
        struct request request = { server, responder, envelope_parse(message), SPAN_NONE };
        struct span method = ENVELOPE_GET(&request.envelope, "method");

        request.id = ENVELOPE_GET(&request.envelope, "id");
        if (request.id.size)
                dispatch_request(&request, method);
        else if (span_equal(method, SPAN("\"notifications/cancelled\"")))
                cancel_call(server, ENVELOPE_GET(&request.envelope, "requestId"));
}

void server_record_event(const struct server *server, uint64_t event_kind) {
        struct event event = { event_kind, get_monotonic_time() };

        if (server->events_fd >= 0)
                CHECK_SYSCALL(write(server->events_fd, &event, sizeof(event)));
}
