#include "broker/mcp/framing.h"

#include "tests/support/assertions.h"

Test(framing, classifies_a_line_by_its_prefix) {
        static const struct {
                const char *bytes;
                enum line_kind kind;
        } cases[] = {
                { "{\"id\"", LINE_JSON },
                { "\xef\xbb\xbf { \"id\"", LINE_JSON },
                { "[{\"id\"", LINE_JSON },
                { "{\n  \"id\": 1", LINE_JSON },
                { " \r\n", LINE_JSON },
                { "\xef\xbb", LINE_UNDECIDED },
                { " ", LINE_UNDECIDED },
                { "[ {", LINE_UNDECIDED },
                { "{\n", LINE_UNDECIDED },
                { "{\n  debug: true", LINE_TEXT },
                { "[INFO] ready", LINE_TEXT },
                { "Listening", LINE_TEXT },
                { "content-length: 2\r\n", LINE_FOREIGN },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
                cr_assert_eq(framing_classify_line(span_from_string(cases[i].bytes)), cases[i].kind, "%s",
                             cases[i].bytes);
        ASSERT_EQUAL(framing_classify_line(SPAN("{\0\"\0")), LINE_FOREIGN);
        ASSERT_EQUAL(framing_classify_line(span_from_string(repeat_string(" ", 5000))), LINE_JSON);
}

Test(framing, log_line_is_neither_json_nor_jsonrpc) {
        cr_assert(framing_is_log_line(SPAN("Listening\n")));
        cr_assert_not(framing_is_log_line(SPAN("42\n")));
        cr_assert_not(framing_is_log_line(SPAN("\x1e{\"jsonrpc\":\"2.0\"}\n")));
}

Test(framing, infers_the_kind_of_invalid_jsonrpc_from_its_members) {
        struct message message;

        cr_assert(framing_parse_line(&message, SPAN("{\"jsonrpc\":\"2.0\",\"id\":1}\r\n")));
        ASSERT_EQUAL(message.kind, MESSAGE_RESULT);
        cr_assert(framing_parse_line(&message, SPAN("{\"level\":30,\"id\":1}\n")));
        ASSERT_EQUAL(message.kind, MESSAGE_NOTIFICATION);
        ASSERT_EQUAL(message.id.size, 0);
        cr_assert_not(framing_parse_line(&message, SPAN("{\"jsonrpc\":\"2.0\",\"id\":1,\n")));
}
