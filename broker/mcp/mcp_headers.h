#pragma once

#include "common/message.h"

/* The modern era's Mcp-* HTTP headers, which repeat values of the body. `lines` is as in header_lines.h. */

/* The schemas of one server's tools that have x-mcp-header annotations. A zeroed struct is an empty cache. */
struct tool_schema_cache {
        struct tool_schema *tools;
        bool is_complete; /* all pages were read, so a tool that is not in `tools` has no annotation */
};

void tool_schema_cache_deinit(struct tool_schema_cache *cache);

static inline void tool_schema_cache_mark_complete(struct tool_schema_cache *cache) {
        cache->is_complete = true;
}

/* Stores the schemas of one tools/list page. If a tool has an invalid annotation, returns true and appends
 * the message without that tool to `filtered`. */
bool tool_schema_cache_update(struct tool_schema_cache *cache, const struct message *page,
                              struct buffer *filtered);

/* Returns whether the annotations of `tool` are known. Here and below, `tool` is a decoded name. */
bool tool_schema_cache_contains(const struct tool_schema_cache *cache, struct span tool);

/* Calls `visit` for each annotated parameter of `tool`; `argument` is empty if the tools/call text `request`
 * omits it. Returns false if `visit` does, or if an allocation fails. */
typedef bool (*tool_param_visitor)(void *context, const char *header, struct span argument);
bool tool_schema_cache_visit_params(const struct tool_schema_cache *cache, struct span tool,
                                    struct span request, tool_param_visitor visit, void *context);

/* Appends the Mcp-Param-* headers for the tools/call text `request`. */
void tool_schema_cache_append_params(const struct tool_schema_cache *cache, struct span tool,
                                     struct span request, struct buffer *lines);

struct span get_mcp_name(const struct message *message); /* the JSON value that Mcp-Name must match */

/* Returns whether a received header value encodes the JSON `value`. `header.data` is nullptr if absent. */
bool mcp_header_matches(struct span header, struct span value);

/* Appends Mcp-Method and Mcp-Name. */
void mcp_headers_append_routing(const struct message *message, struct buffer *lines);

/* Appends the header `name` if `value` is a JSON string, number or boolean. */
void mcp_headers_append_value(struct buffer *lines, struct span name, struct span value);
