#include "broker/frontend/http/header_validation.h"

#include "broker/frontend/http/http_transaction.h"
#include "broker/mcp/message_builder.h"
#include "broker/proxy/proxy.h"
#include "common/error.h"
#include "common/tools_list.h"

constexpr uint64_t SCHEMA_CACHE_LIFETIME = 60 * SECOND;
constexpr unsigned MAX_PAGE_COUNT = 1000;

struct header_check {
        const struct http_transaction *transaction;
        struct buffer *error_message;
};

static bool check_header(void *context, const char *name, struct span expected) {
        const struct header_check *check = context;
        struct span header = http_transaction_get_header(check->transaction, name);

        /* A proxy might use a different occurrence than the one that is checked. */
        if (http_transaction_repeats_header(check->transaction, name))
                return error_format(check->error_message, false, "the %s header is given twice", name);
        if (!mcp_header_matches(header, expected))
                return error_format(check->error_message, false, "the %s header %s", name,
                                    header.data ? "differs from the body" : "is missing");
        return true;
}

bool validate_envelope_headers(const struct http_transaction *transaction, struct buffer *error_message) {
        struct header_check check = { transaction, error_message };
        struct span name = get_mcp_name(&transaction->request);

        return check_header(&check, "MCP-Protocol-Version", transaction->request.protocol_version) &&
               check_header(&check, "Mcp-Method", transaction->request.method_name) &&
               (name.size == 0 || check_header(&check, "Mcp-Name", name));
}

static bool check_param_headers(struct header_check *check, const struct tool_schema_cache *schemas) {
        CLEANUP(buffer_deinit) struct buffer tool = {};
        const struct message *call = &check->transaction->request;

        if (!schemas->tools)
                return true;
        json_decode_string(&tool, call->name);
        return !tool.failed && tool_schema_cache_visit_params(schemas, buffer_to_span(&tool), call->text,
                                                              check_header, check);
}

void schema_cache_update(struct schema_cache *cache, const struct message *list_response) {
        CLEANUP(buffer_deinit) struct buffer filtered = {}; /* unused: the client drops invalid tools */

        if (list_response->kind == MESSAGE_RESULT)
                tool_schema_cache_update(&cache->tools, list_response, &filtered);
}

void schema_cache_clear(struct schema_cache *cache) {
        tool_schema_cache_deinit(&cache->tools);
        cache->expires_at = 0;
}

void handle_schema_response(struct http_transaction *transaction, struct schema_cache *cache,
                            const struct message *response) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct schema_fetch *fetch = &transaction->schema_fetch;
        struct span cursor = tools_list_get_next_cursor(response->result);
        int code = message_get_error_code(response->error);

        schema_cache_update(cache, response);
        fetch->state = SCHEMA_FETCH_DONE;
        if (code <= ERROR_START_FAILED && code >= ERROR_NO_CLIENT) {
                /* The broker's own error, which the call would only get again after another wait. */
                json_decode_string(&error_message, json_get(response->error, "message"));
                http_transaction_reject(transaction, MHD_HTTP_OK, code, buffer_to_string(&error_message));
        } else if (cursor.size && fetch->page_count < MAX_PAGE_COUNT) {
                (void)buffer_assign(&fetch->cursor, cursor);
                fetch->state = SCHEMA_FETCH_NEXT_PAGE;
        } else if (response->kind == MESSAGE_RESULT || code == ERROR_METHOD_NOT_FOUND) {
                cache->expires_at = get_monotonic_time() + SCHEMA_CACHE_LIFETIME;
        }
}

static enum validation_result fetch_schema_page(struct http_transaction *transaction, struct lease *lease) {
        CLEANUP(buffer_deinit) struct buffer meta = {};
        AUTO_MESSAGE(request);
        struct schema_fetch *fetch = &transaction->schema_fetch;

        buffer_printf(&meta,
                      "{\"" META_PREFIX "protocolVersion\":%.*s,\"" META_PREFIX "clientCapabilities\":%.*s}",
                      SPAN_ARGS(transaction->request.protocol_version),
                      SPAN_ARGS(transaction->request.client_capabilities));
        tools_list_append_request(&request.text, SPAN("0"), buffer_to_span(&meta),
                                  buffer_to_span(&fetch->cursor));
        if (fetch->cursor.failed || meta.failed ||
            !message_wrap_text(&request, buffer_to_span(&request.text))) {
                http_transaction_reject(transaction, MHD_HTTP_SERVICE_UNAVAILABLE, ERROR_LIMIT,
                                        NO_MEMORY_TEXT);
                return VALIDATION_REJECTED;
        }
        fetch->state = SCHEMA_FETCH_IN_FLIGHT;
        fetch->page_count++;
        lease_submit(lease, &request.message, transaction);
        return VALIDATION_FETCHING_SCHEMA;
}

enum validation_result validate_param_headers(struct http_transaction *transaction,
                                              const struct schema_cache *cache, struct lease *lease) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct schema_fetch *fetch = &transaction->schema_fetch;
        bool has_fetched = fetch->state == SCHEMA_FETCH_DONE;

        if (transaction->request.method != METHOD_TOOLS_CALL)
                return VALIDATION_PASSED;
        if (fetch->state == SCHEMA_FETCH_NEXT_PAGE ||
            (!has_fetched && get_monotonic_time() >= cache->expires_at))
                return fetch_schema_page(transaction, lease);

        fetch->state = SCHEMA_FETCH_NONE;
        if (check_param_headers(&(struct header_check){ transaction, &error_message }, &cache->tools))
                return VALIDATION_PASSED;
        if (!has_fetched)
                return fetch_schema_page(transaction, lease);
        error_message.failed |= error_message.size == 0; /* only an allocation fails without a message */
        http_transaction_reject(transaction, MHD_HTTP_BAD_REQUEST, ERROR_HEADER_MISMATCH,
                                buffer_to_string(&error_message));
        return VALIDATION_REJECTED;
}
