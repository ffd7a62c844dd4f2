/*
 * The input is three lines: a tools/list page, a request and a received header value. For any input, the
 * generated Mcp-* headers are safe to send, and match the arguments that they encode.
 */

#include "broker/mcp/mcp_headers.h"
#include "broker/mcp/header_lines.h"
#include "tests/fuzz/fuzz.h"

static bool header_name_is_token(struct span name) {
        for (size_t i = 0; i < name.size; i++)
                if (!name.data[i] ||
                    (!isalnum((unsigned char)name.data[i]) && !strchr("!#$%&'*+-.^_`|~", name.data[i])))
                        return false;
        return name.size > 0;
}

static void check_lines(struct buffer *lines) {
        const char *text = buffer_to_string(lines);

        for (const char *line = text; line < text + lines->size; line += strlen(line) + 1) {
                struct span name = { line, strcspn(line, ":") };

                INVARIANT(span_starts_with(name, SPAN("Mcp-")) && header_name_is_token(name));
                INVARIANT(header_value_is_safe(span_from_string(line)));
        }
}

static bool check_argument(void *received, const char *header, struct span argument) {
        SCRATCH line = {};

        mcp_headers_append_value(&line, span_from_string(header), argument);
        if (line.size)
                INVARIANT(mcp_header_matches(span_from_string(line.data + strlen(header) + strlen(": ")),
                                             argument));
        mcp_header_matches(*(struct span *)received, argument);
        return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
        CLEANUP(tool_schema_cache_deinit) struct tool_schema_cache tool_schemas = {};
        struct span remaining = make_input_span(data, size);
        struct message page, call;
        struct parse_error error;
        SCRATCH filtered = {};
        SCRATCH tool = {};
        SCRATCH lines = {};

        if (message_parse_lenient(&page, span_split(&remaining, '\n'), &error) &&
            tool_schema_cache_update(&tool_schemas, &page, &filtered))
                INVARIANT(message_parse_lenient(&page, buffer_to_span(&filtered), &error));
        if (!message_parse(&call, span_split(&remaining, '\n'), &error) || call.kind != MESSAGE_REQUEST)
                return 0;

        struct span received = span_split(&remaining, '\n');
        json_decode_string(&tool, call.name);
        mcp_headers_append_routing(&call, &lines);
        tool_schema_cache_append_params(&tool_schemas, buffer_to_span(&tool), call.text, &lines);
        check_lines(&lines);
        INVARIANT(tool_schema_cache_visit_params(&tool_schemas, buffer_to_span(&tool), call.text,
                                                 check_argument, &received));
        return 0;
}
