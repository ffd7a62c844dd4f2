#include "broker/mcp/mcp_headers.h"
#include "broker/upstream/http/credentials.h"
#include "broker/upstream/http/url.h"
#include "tests/support/assertions.h"

/* Returns `lines` with "|" instead of each NUL, and frees the buffer. */
static const char *join_lines(struct buffer *lines) {
        for (size_t i = 0; i < lines->size; i++)
                if (!lines->data[i])
                        lines->data[i] = '|';

        const char *text = format_string("%s", buffer_to_string(lines));
        buffer_deinit(lines);
        return text;
}

static struct message parse_message(const char *text) {
        struct message message;
        struct parse_error error;

        CHECK_SYSCALL(message_parse(
                &message,
                span_from_string(replace_single_quotes(format_string("{'jsonrpc':'2.0','id':1,%s}", text))),
                &error));
        return message;
}

static const char *get_routing_headers(const char *method, const char *params) {
        struct message message = parse_message(format_string("'method':'%s','params':%s", method, params));
        struct buffer lines = {};

        mcp_headers_append_routing(&message, &lines);
        return join_lines(&lines);
}

Test(http_headers, routing_headers_contain_method_and_name) {
        ASSERT_TEXT(get_routing_headers("tools/call", "{'name':'a b'}"),
                    "Mcp-Method: tools/call|Mcp-Name: a b|");
        ASSERT_TEXT(get_routing_headers("resources/read", "{'uri':'a:\\/b'}"),
                    "Mcp-Method: resources/read|Mcp-Name: a:/b|");
        ASSERT_TEXT(get_routing_headers("tasks/get", "{'taskId':'t'}"), "Mcp-Method: tasks/get|Mcp-Name: t|");
        ASSERT_TEXT(get_routing_headers("tools/list", "{'name':'a'}"), "Mcp-Method: tools/list|");
}

Test(http_headers, unsafe_value_is_base64_encoded) {
        static const char *const cases[][2] = {
                { "é", "w6k=" },  { "a\\r\\nB: c", "YQ0KQjogYw==" },      { " a", "IGE=" },
                { "a ", "YSA=" }, { "=?base64?\?=", "PT9iYXNlNjQ/Pz0=" }, { "\\u0000", "AA==" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
                ASSERT_CONTAINS(
                        get_routing_headers("prompts/get", format_string("{'name':'%s'}", cases[i][0])),
                        format_string("|Mcp-Name: =?base64?%s?=|", cases[i][1]));
}

/* Returns nullptr if the tool is dropped. */
static const char *get_param_headers(const char *schema, const char *arguments) {
        CLEANUP(tool_schema_cache_deinit) struct tool_schema_cache tool_schemas = {};
        struct message page = parse_message(
                format_string("'result':{'tools':[{'name':'t','inputSchema':%s},{'name':'u'}]}", schema));
        struct message call =
                parse_message(format_string("'method':'tools/call','params':{'arguments':%s}", arguments));
        struct buffer out = {};

        if (tool_schema_cache_update(&tool_schemas, &page, &out)) {
                ASSERT_TEXT(get_json_string(parse_json(join_lines(&out)), "/result/tools/0/name"), "u");
                return nullptr;
        }
        tool_schema_cache_append_params(&tool_schemas, SPAN("t"), call.text, &out);
        return join_lines(&out);
}

Test(http_headers, annotated_arguments_become_param_headers) {
        const char *schema = "{'properties':{'s':{'type':'string','x-mcp-header':'S'},"
                             "'b':{'type':['boolean','null'],'x-mcp-header':'B'},"
                             "'o':{'default':{'x-mcp-header':1},'properties':{'n':{'type':'integer','x-mcp-"
                             "header':'N'}}}}}";

        ASSERT_TEXT(get_param_headers(schema, "{'s':'','b':false,'o':{'n':-7},'n':1}"),
                    "Mcp-Param-S: |Mcp-Param-B: false|Mcp-Param-N: -7|");
        ASSERT_TEXT(get_param_headers(schema, "{'b':null,'o':3}"), "");
}

Test(http_headers, tool_with_an_invalid_annotation_is_dropped) {
        static const char *const properties[] = {
                "'a':{'type':'string','x-mcp-header':''}",
                "'a':{'type':'string','x-mcp-header':'A: b'}",
                "'a':{'type':'string','x-mcp-header':7}",
                "'a':{'type':'number','x-mcp-header':'A'}",
                "'a':{'x-mcp-header':'A'}",
                "'a':{'items':{'type':'string','x-mcp-header':'A'}}",
                "'a':{'oneOf':[{'properties':{'b':{'type':'string','x-mcp-header':'A'}}}]}",
                "'a':{'type':'string','x-mcp-header':'A'},'b':{'type':'string','x-mcp-header':'a'}",
        };

        for (size_t i = 0; i < ARRAY_SIZE(properties); i++)
                cr_assert(!get_param_headers(format_string("{'properties':{%s}}", properties[i]), "{}"), "%s",
                          properties[i]);
        cr_assert(get_param_headers("{'properties':{'x-mcp-header':{'type':'string'}}}", "{}"));
}

static const char *parse_command_output(const char *output) {
        struct buffer lines = {};
        const char *error = credentials_parse(span_from_string(output), &lines);
        const char *text = join_lines(&lines);

        return error ? nullptr : text;
}

Test(http_headers, header_command_may_print_lines_an_object_or_a_token) {
        ASSERT_TEXT(parse_command_output("\xef\xbb\xbf"
                                         "A: b: c \r\n\r\nD:e\r\n"),
                    "A: b: c|D: e|");
        ASSERT_TEXT(parse_command_output("{\n\"A\": \"b\\/c\"\n}\n"), "A: b/c|");
        ASSERT_TEXT(parse_command_output("a.b-c\n"), "Authorization: Bearer a.b-c|");
        ASSERT_TEXT(parse_command_output("Bearer abc\n"), "Authorization: Bearer abc|");
}

Test(http_headers, invalid_header_command_output_is_rejected) {
        static const char *const outputs[] = { "\n",     "Please log in", "a\nb",      "A: b\nc",
                                               "A b: c", "A: b\rC: d",    "{\"A\":1}", "{\"A\":\"b\\nC: d\"}",
                                               "{\"A\":" };

        for (size_t i = 0; i < ARRAY_SIZE(outputs); i++)
                cr_assert(!parse_command_output(outputs[i]), "%s", outputs[i]);
}

static const char *follow_url(const char *reference) {
        CLEANUP(buffer_deinit) struct buffer url = {}, error_message = {};

        return url_resolve_same_origin(&url, "https://u:p@example.com/a/b?k=1", reference, &error_message)
                       ? format_string("%s", url.data)
                       : nullptr;
}

Test(http_headers, url_reference_is_followed_only_within_the_origin) {
        ASSERT_TEXT(follow_url("c?s=2"), "https://u:p@example.com/a/c?s=2");
        ASSERT_TEXT(follow_url("https://example.com/d"), "https://u:p@example.com/d");
        cr_assert(follow_url("https://EXAMPLE.com:443/d"));
        cr_assert(!follow_url("http://example.com/a/b"));
        cr_assert(!follow_url("https://example.com:444/a/b"));
        cr_assert(!follow_url("//example.org/a/b"));
        cr_assert(!follow_url("https://example.com@example.org/"));
}
