/* Nonstandard and malformed messages from an HTTP server. */

#include "tests/support/http_mock.h"
#include "tests/support/support.h"

/* In a scripted body, each backtick becomes a double quote. */
#define RESPONSE(id, members) "{`jsonrpc`:`2.0`,`id`:" id ",`result`:{" members "}}"
#define CONTENT(text) "`content`:[{`text`:`" text "`}]"
#define JSON_BODY(body) "{'encoding':'latin1','body':'" body "'}"
#define SSE_BODY(body)                                                                                       \
        "{'encoding':'latin1','headers':{'content-type':'text/event-stream'},'body':'" body "'}"
#define SSE_EVENT(data) "data: " data "\\n\\n"
#define PRIVATE_TEXT "private-text"

DAEMON_SUITE(remote_tolerance);

Test(remote_tolerance, forwards_responses_accepted_by_sdks) {
        static const char *const responses[] = {
                JSON_BODY(RESPONSE("$ID", CONTENT("caf\\u00e9"))),
                JSON_BODY("[" RESPONSE("$ID", CONTENT("caf\\u00e9")) "]"),
                SSE_BODY(SSE_EVENT(RESPONSE("$ID", CONTENT("caf\\u00e9")))),
                JSON_BODY(RESPONSE("0,`result`:{},`id`:$ID", CONTENT("caf\\u00e9"))),
                JSON_BODY(RESPONSE("$ID,`error`:false", CONTENT("caf\\u00e9"))),
        };
        struct host *host = host_connect("--url %s", http_mock_start("").url);

        for (size_t i = 0; i < ARRAY_SIZE(responses); i++)
                ASSERT_TEXT(get_response_text(host_call(host, "raw", "%s", responses[i])), "caf\xe9");
        ASSERT_NOT_CONTAINS(daemon_read_log(), "dropped");
}

Test(remote_tolerance, matches_response_id_sent_as_string) {
        struct host *host = host_connect("--url %s", http_mock_start("").url);

        ASSERT_TEXT(get_response_text(host_call(host, "raw", JSON_BODY(RESPONSE("`$ID`", CONTENT("ok"))))),
                    "ok");
}

Test(remote_tolerance, call_prints_nonstandard_result_unchanged) {
        struct http_mock mock = http_mock_start("");

        http_mock_set_response(&mock, "tools.call",
                               JSON_BODY(RESPONSE("$ID", "`a`:[NaN,-Infinity,`\\u00e9`],`isError`:true")));

        struct shell_result call = run_shell("mcpool call any --url %s", mock.url);
        ASSERT_TEXT(call.out, "{\"a\":[NaN,-Infinity,\"\xe9\"],\"isError\":true}\n");
        ASSERT_EQUAL(call.status, 1);
}

Test(remote_tolerance, tools_sends_cursor_with_invalid_utf8_as_valid_json) {
        struct http_mock mock = http_mock_start("");

        http_mock_set_response(&mock, "tools.list",
                               JSON_BODY(RESPONSE("$ID", "`tools`:[],`nextCursor`:`\\u00e9`")));

        pid_t command = process_start("exec mcpool tools --url %s", mock.url);
        WAIT_UNTIL(http_mock_count(&mock, "\"cursor\":\"\xef\xbf\xbd\"") > 0);
        http_mock_set_response(&mock, "tools.list", JSON_BODY(RESPONSE("$ID", "`tools`:[{`name`:`last`}]")));
        ASSERT_EQUAL(process_wait(command), 0);
        ASSERT_TEXT(process_read_stdout(command), "last\n");
}

Test(remote_tolerance, logs_each_dropped_message_without_content) {
        struct host *host = host_connect("--url %s", http_mock_start("").url);
        const char *events = SSE_BODY(SSE_EVENT(PRIVATE_TEXT) SSE_EVENT(
                "[[`" PRIVATE_TEXT "`],{`a`:`" PRIVATE_TEXT "`}]") SSE_EVENT(RESPONSE("$ID", CONTENT("ok"))));

        ASSERT_TEXT(get_response_text(host_call(host, "raw", "%s", events)), "ok");
        ASSERT_ERROR(host_call(host, "raw", JSON_BODY(RESPONSE("$ID", CONTENT(PRIVATE_TEXT) ","))),
                     ERROR_UPSTREAM);
        WAIT_UNTIL(count_occurrences(daemon_read_log(), "dropped a message of") == 4);
        ASSERT_NOT_CONTAINS(daemon_read_log(), PRIVATE_TEXT);
}

Test(remote_tolerance, does_not_log_body_of_rejected_notification) {
        struct http_mock mock = http_mock_start("");
        struct host *host = host_connect("--url %s", mock.url);

        get_response_text(host_call(host, "session", "{}"));
        http_mock_set_response(&mock, "notifications.custom",
                               "{'status':422,'body':'invalid input: " PRIVATE_TEXT "'}");
        host_send(host,
                  "{'jsonrpc':'2.0','method':'notifications/custom','params':{'a':'" PRIVATE_TEXT "'}}");
        WAIT_UNTIL(strstr(daemon_read_log(), "HTTP 422"));
        ASSERT_NOT_CONTAINS(daemon_read_log(), PRIVATE_TEXT);
}
