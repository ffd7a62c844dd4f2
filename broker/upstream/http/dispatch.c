#include "broker/upstream/http/dispatch.h"

#include <inttypes.h>

#include "broker/base/log.h"
#include "common/message_batch.h"
#include "common/tools_list.h"

/* `reason` must not quote the message, which may contain a client's data. */
static void log_dropped_message(const struct exchange *exchange, size_t size, const char *reason) {
        log_warning(exchange->session->key->name, DROPPED_MESSAGE_FORMAT, size, reason);
}

static void deliver_message(const struct exchange *source, const struct message *message) {
        struct upstream *upstream = source->session->upstream;

        upstream->events->on_message(upstream, message, source->request_id);
}

/* Completes `request` with a response that the broker has built. */
static void deliver_built_response(struct exchange *request, const struct buffer *text) {
        struct parse_error error;
        struct message message;

        if (text->failed || !message_parse_lenient(&message, buffer_to_span(text), &error)) {
                exchange_fail(request, "the broker ran out of memory");
                return;
        }
        exchange_complete(request);
        deliver_message(request, &message);
}

void dispatch_error(struct exchange *exchange, struct span error) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        buffer_printf(&text, JSONRPC_PREFIX "\"id\":%" PRIu64 ",\"error\":%.*s}", exchange->request_id,
                      SPAN_ARGS(error));
        deliver_built_response(exchange, &text);
}

static void handle_schema_page(struct exchange *exchange, const struct message *page) {
        CLEANUP(buffer_deinit) struct buffer filtered = {};
        struct span cursor = tools_list_get_next_cursor(page->result);

        exchange_complete(exchange);
        tool_schema_cache_update(&exchange->session->tool_schemas, page, &filtered);
        if (cursor.size)
                exchange_fetch_schemas(exchange, cursor);
        else
                exchange_queue_finish_schema_fetch(exchange->queue);
}

/* `source` received the response. It differs from `request` if, for example, it is the GET stream. */
static void handle_response(struct exchange *source, struct exchange *request,
                            const struct message *response) {
        CLEANUP(buffer_deinit) struct buffer version = {}, filtered = {};
        struct remote_session *session = request->session;
        bool is_result = response->kind == MESSAGE_RESULT;

        if (is_result && request->method == METHOD_INITIALIZE) {
                json_decode_string(&version, json_get(response->result, "protocolVersion"));
                if (!remote_session_set_version(session, buffer_to_span(&version))) {
                        exchange_fail(request, "the server's protocolVersion is not a valid header value");
                        return;
                }
        } else if (is_result && request->method == METHOD_TOOLS_LIST && request->modern_headers.size) {
                if (request->is_first_page && !tools_list_get_next_cursor(response->result).size)
                        tool_schema_cache_mark_complete(&session->tool_schemas);
                if (tool_schema_cache_update(&session->tool_schemas, response, &filtered)) {
                        log_warning(session->key->name, "omitted a tool with an invalid x-mcp-header");
                        deliver_built_response(request, &filtered);
                        return;
                }
        }
        exchange_complete(request);
        deliver_message(source, response);
}

/* Returns the exchange that is waiting for the response with `id`, or nullptr. */
static struct exchange *find_request(struct exchange *source, struct span id) {
        uint64_t request_id = upstream_parse_request_id(id);

        if (request_id && request_id == source->request_id && !source->is_complete)
                return source;

        struct exchange *request = exchange_queue_find(source->queue, request_id);
        return request && request->state == EXCHANGE_ACTIVE ? request : nullptr;
}

static void handle_message(struct exchange *source, const struct message *message) {
        bool is_response = message->kind == MESSAGE_RESULT || message->kind == MESSAGE_ERROR;
        struct exchange *request = is_response ? find_request(source, message->id) : nullptr;

        if (message->method == METHOD_TOOLS_CHANGED)
                tool_schema_cache_deinit(&source->session->tool_schemas);

        if (source->kind == EXCHANGE_SCHEMA_FETCH && is_response && !source->is_complete)
                handle_schema_page(source, message);
        else if (source->kind == EXCHANGE_SCHEMA_FETCH)
                log_dropped_message(source, message->text.size,
                                    "it was sent on the stream of the broker's own tools/list request");
        else if (request)
                handle_response(source, request, message);
        else if (message->kind == MESSAGE_ERROR && source->request_id && !source->is_complete)
                dispatch_error(source, message->error); /* its id is missing or wrong */
        else
                deliver_message(source, message);
}

/* Fails the request that the recovered id of `partial` refers to, if any. Returns `reason`. */
static const char *reject_message(struct exchange *source, const struct message *partial, size_t size,
                                  const char *reason) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct exchange *request = partial->method_name.size ? nullptr : find_request(source, partial->id);

        log_dropped_message(source, size, reason);
        buffer_printf(&error_message, "the server's response is not a JSON-RPC message: %s", reason);
        if (request)
                exchange_fail(request, buffer_to_string(&error_message));
        return reason;
}

bool dispatch_parse(struct message *message, char *data, size_t size, struct parse_error *error) {
        if (size > LIMIT_MESSAGE_BYTES) {
                *message = (struct message){};
                *error = (struct parse_error){ .code = ERROR_LIMIT, .description = MESSAGE_TOO_LARGE_TEXT };
                return false;
        }
        if (!message_parse_lenient(message, span_skip_bom((struct span){ data, size }), error))
                return false;
        json_replace_newlines(data, size);
        return true;
}

const char *dispatch_text(struct exchange *exchange, char *data, size_t size) {
        const char *last_error = nullptr;
        struct parse_error error;
        struct message message;
        struct span element;

        if (!dispatch_parse(&message, data, size, &error))
                return reject_message(exchange, &message, size, error.description);
        if (message.kind != MESSAGE_BATCH) {
                handle_message(exchange, &message);
                return nullptr;
        }
        for (struct json_cursor cursor = json_enter(message.text);
             remote_session_delivers_events(exchange->session) && json_next_element(&cursor, &element);) {
                if (message_parse_batch_element(&message, element, BATCH_LENIENT, &error))
                        handle_message(exchange, &message);
                else
                        last_error = reject_message(exchange, &message, element.size, error.description);
        }
        return last_error;
}
