#pragma once

#include "broker/mcp/mcp_headers.h"

/*
 * A modern request repeats parts of its body in headers, by which proxies route and authorize, so the two
 * must match. A stdio server never sees the headers, so the listener validates them.
 *
 * A tool's schema says which arguments need an Mcp-Param-* header. The listener caches the schemas in each
 * tools/list response, and fetches them on the call's own lease if the cache has expired or rejects the call.
 */
struct http_transaction;
struct lease;

struct schema_cache {
        struct tool_schema_cache tools;
        uint64_t expires_at;
};

struct schema_fetch {
        enum {
                SCHEMA_FETCH_NONE,
                SCHEMA_FETCH_IN_FLIGHT, /* the transaction's next response is for handle_schema_response() */
                SCHEMA_FETCH_NEXT_PAGE, /* in these two, validate_param_headers() must run again, */
                SCHEMA_FETCH_DONE,      /* from the loop, unless the transaction has been rejected */
        } state;
        unsigned page_count;
        struct buffer cursor; /* of the next page, as JSON */
};

enum validation_result {
        VALIDATION_PASSED,
        VALIDATION_FETCHING_SCHEMA,
        VALIDATION_REJECTED,
};

/* Checks MCP-Protocol-Version, Mcp-Method and Mcp-Name. Appends a mismatch to `error_message`. */
[[nodiscard]] bool validate_envelope_headers(const struct http_transaction *transaction,
                                             struct buffer *error_message);
[[nodiscard]] enum validation_result validate_param_headers(struct http_transaction *transaction,
                                                            const struct schema_cache *cache,
                                                            struct lease *lease);
void handle_schema_response(struct http_transaction *transaction, struct schema_cache *cache,
                            const struct message *response);

void schema_cache_update(struct schema_cache *cache, const struct message *list_response);
void schema_cache_clear(struct schema_cache *cache);
