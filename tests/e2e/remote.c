/* Requests, responses and streams of servers that the broker reaches over HTTP. */

#include "tests/support/http_mock.h"
#include "tests/support/support.h"

#define SSE "'headers':{'content-type':'text/event-stream'}"
#define RESULT "{`jsonrpc`:`2.0`,`id`:$ID,`result`:{`content`:[{`text`:`ok`}]}}"
#define NOTIFICATION "{`jsonrpc`:`2.0`,`method`:`notifications/message`,`params`:{`level`:`error`,`data`:1}}"

DAEMON_SUITE(remote);

static struct http_mock mock;

static struct host *connect_legacy(const char *flags) {
        mock = http_mock_start(flags);
        return host_connect("--url %s", mock.url);
}

static struct host *connect_modern(const char *flags) {
        mock = http_mock_start(flags);

        struct host *host = host_start("--url %s", mock.url);
        host_use_modern_protocol(host, "{}");
        return host;
}

static void assert_echoes(struct host *host) {
        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'hello'}")), "hello");
}

static void assert_fails(json_object *response, const char *expected_message) {
        ASSERT_ERROR(response, ERROR_UPSTREAM);
        ASSERT_CONTAINS(get_error_message(response), expected_message);
}

Test(remote, session_id_and_version_headers_are_sent_on_each_request) {
        struct host *host = connect_legacy("");
        const char *session = get_response_text(host_call(host, "session", "{}"));

        ASSERT_CONTAINS(get_response_text(host_call(host, "header", "{'name':'mcp-protocol-version'}")),
                        "2025-");
        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(http_mock_count(&mock, format_string("deleted %s ", session)) == 1);
        ASSERT_CONTAINS(strstr(http_mock_read_log(&mock), "got DELETE"), "mcp-protocol-version");
}

Test(remote, calls_reuse_connections) {
        struct host *host = connect_legacy("");
        int highest = 0;

        for (int i = 0; i < 40; i++) {
                int number = get_response_number(host_call(host, "connection", "{}"));

                highest = MAX(highest, number);
        }
        cr_assert(highest < 10, "40 calls used %d connections", highest);
}

Test(remote, request_is_not_resent_when_reused_connection_fails) {
        struct host *host = connect_legacy("");

        assert_echoes(host);
        assert_fails(host_call(host, "drop", "{}"), "may or may not have run");
        assert_echoes(host);
        ASSERT_EQUAL(http_mock_count(&mock, "ran drop"), 1);
}

Test(remote, slow_call_does_not_block_other_calls) {
        struct host *host = connect_legacy("");
        int blocked_id = host_start_call(host, "hold", "{}");

        assert_echoes(host);
        file_touch("go");
        ASSERT_TEXT(get_response_text(host_wait_for_response(host, blocked_id)), "released");
}

Test(remote, requests_wait_for_handshake) {
        mock = http_mock_start("");
        file_touch("hold.initialize");
        file_touch("hold.notifications.initialized");

        struct host *host = host_start("--url %s", mock.url);
        host_start_initialize(host, "{}");
        host_send(host, "{'jsonrpc':'2.0','method':'notifications/initialized'}");

        int id = host_start_call(host, "echo", "{'text':'last'}");
        for (int sent_count = 1; sent_count <= 2; sent_count++) {
                WAIT_UNTIL(http_mock_count(&mock, "got ") >= sent_count);
                ASSERT_HOLDS_FOR(http_mock_count(&mock, "got ") == sent_count, 100 * MILLISECOND);
                CHECK_SYSCALL(
                        unlink(sent_count == 1 ? "hold.initialize" : "hold.notifications.initialized") == 0);
        }
        ASSERT_TEXT(get_response_text(host_wait_for_response(host, id)), "last");
}

Test(remote, line_breaks_in_response_are_not_forwarded) {
        struct host *host = connect_legacy("");

        ASSERT_TEXT(get_response_text(host_call(host, "raw",
                                                "{'body':'\\ufeff{`jsonrpc`:`2.0`,\\r\\n`id`:$ID,\\n"
                                                "`result`:{`content`:[{`text`:`a\\\\nb`}]}}\\n'}")),
                    "a\nb");
        ASSERT_TEXT(get_response_text(host_call(host, "raw",
                                                "{" SSE ",'body':'data: {`jsonrpc`:`2.0`,`id`:$ID,\\n"
                                                "data: `result`:{`content`:[{`text`:`ok`}]}}\\n\\n'}")),
                    "ok");
        assert_fails(host_call(host, "raw", "{'body':'{`jsonrpc`:`2.0`,`id`:$ID,`result`:{`a`:`b\\nc`}}'}"),
                     "not a JSON-RPC message");
}

Test(remote, batch_response_is_split) {
        struct host *host = connect_legacy("");

        ASSERT_TEXT(get_response_text(host_call(host, "raw", "{'body':'[" NOTIFICATION "," RESULT "]'}")),
                    "ok");
        ASSERT_EQUAL(get_json_integer(host_wait_for_method(host, "notifications/message"), "/params/data"),
                     1);
}

Test(remote, error_with_null_or_unknown_id_completes_its_call) {
        static const char *const ids[] = { "`id`:null,", "`id`:`server-error`,", "`id`:987,", "" };
        static const int statuses[] = { 200, 400, 500 };
        struct host *host = connect_legacy("");

        for (size_t i = 0; i < ARRAY_SIZE(ids); i++)
                for (size_t j = 0; j < ARRAY_SIZE(statuses); j++)
                        ASSERT_ERROR(host_call(host, "raw",
                                               "{'status':%d,'body':'{`jsonrpc`:`2.0`,%s`error`:{`code`:7,`"
                                               "message`:`no`}}'}",
                                               statuses[j], ids[i]),
                                     7);
}

Test(remote, http_response_without_jsonrpc_response_fails_only_its_call) {
        struct host *host = connect_legacy("");

        assert_fails(host_call(host, "raw", "{'status':503,'body':'Back \\u001b[2Jsoon'}"),
                     "HTTP 503: Back \\x1b[2Jsoon");
        assert_fails(host_call(host, "raw", "{'body':'<html>'}"), "not a JSON-RPC message");
        assert_fails(host_call(host, "raw", "{" SSE ",'body':'data: " NOTIFICATION "\\n\\n'}"),
                     "without a JSON-RPC response");
        assert_fails(host_call(host, "raw", "{}"), "without a JSON-RPC response");
        assert_echoes(host);
        ASSERT_EQUAL(http_mock_count(&mock, "opened"), 1);
}

Test(remote, large_messages_pass_and_oversize_messages_fail) {
        struct host *host = connect_legacy("");
        const char *text = repeat_string("0123456789", 300000);

        ASSERT_EQUAL(strlen(get_response_text(host_call(host, "echo", "{'text':'%s','times':4}", text))),
                     12000000);
        assert_fails(host_call(host, "raw", "{'body':'0123456789','times':7000000}"), "64 MiB");
        assert_fails(host_call(host, "raw", "{" SSE ",'body':'0123456789','times':7000000}"), "64 MiB");
        assert_echoes(host);
}

Test(remote, stalled_host_applies_backpressure_to_server) {
        struct host *host = connect_legacy("");
        int id = host_start_call(host, "flood", "{'count':400}");

        WAIT_UNTIL(http_mock_count(&mock, "ran flood") == 1);
        assert_echoes(host_connect("--url %s", mock.url));
        process_wait_until_output_stalls(mock.pid);
        ASSERT_HOLDS_FOR(http_mock_count(&mock, "flooded") == 0, SECOND);
        ASSERT_TEXT(get_response_text(host_wait_for_response(host, id)), "done");
        ASSERT_EQUAL(host_count_unread(host), 400);
}

Test(remote, get_stream_resumes_from_last_event_id) {
        struct host *host = connect_legacy("");

        host_call(host, "push", "{'data':'one','closeStream':true}");
        ASSERT_TEXT(get_json_string(host_wait_for_method(host, "notifications/message"), "/params/data"),
                    "one");
        host_call(host, "push", "{'data':'two'}");
        ASSERT_TEXT(get_json_string(host_wait_for_method(host, "notifications/message"), "/params/data"),
                    "two");
        ASSERT_EQUAL(http_mock_count(&mock, "\"last-event-id\":\"push-one\""), 1);
}

Test(remote, unsupported_get_stream_is_requested_once) {
        mock = http_mock_start("");
        http_mock_set_response(&mock, "GET", "{'status':404}");

        struct host *host = host_connect("--url %s", mock.url);
        WAIT_UNTIL(http_mock_count(&mock, "got GET") == 1);
        ASSERT_HOLDS_FOR(http_mock_count(&mock, "got GET") == 1, 1200 * MILLISECOND);
        assert_echoes(host);
        ASSERT_EQUAL(http_mock_count(&mock, "opened"), 1);
}

Test(remote, interrupted_call_stream_is_resumed_without_resending) {
        ASSERT_TEXT(get_response_text(host_call(connect_legacy(""), "poll", "{}")), "resumed");
        ASSERT_EQUAL(http_mock_count(&mock, "ran poll"), 1);
}

Test(remote, call_fails_when_stream_cannot_be_resumed) {
        struct host *host = connect_legacy("");

        http_mock_set_response(&mock, "GET", "{'status':503}");
        assert_fails(host_call(host, "poll", "{}"), "may or may not have run");
}

Test(remote, response_can_arrive_on_get_stream) {
        ASSERT_TEXT(get_response_text(host_call(connect_legacy(""), "respond_on_stream", "{}")),
                    "on the stream");
}

static void cancel_blocked_call(struct host *host) {
        int id = host_start_call(host, "hold", "{}");

        WAIT_UNTIL(http_mock_count(&mock, "ran hold") == 1);
        host_cancel(host, id);
        WAIT_UNTIL(http_mock_count(&mock, "disconnected") == 1);
        assert_echoes(host);
        cr_assert(!host_has_response(host, id));
}

Test(remote, legacy_cancellation_is_posted_and_stream_is_closed) {
        mock = http_mock_start("");
        cancel_blocked_call(host_connect("--drain-timeout 200ms --url %s", mock.url));
        WAIT_UNTIL(http_mock_count(&mock, "got notifications.cancelled") == 1);
}

Test(remote, sessionless_cancellation_closes_stream_immediately) {
        mock = http_mock_start("--sessionless");
        cancel_blocked_call(host_connect("--drain-timeout 1h --url %s", mock.url));
}

Test(remote, modern_cancellation_only_closes_stream) {
        cancel_blocked_call(connect_modern("--modern"));
        ASSERT_EQUAL(http_mock_count(&mock, "notifications.cancelled"), 0);
}

Test(remote, modern_call_sends_param_headers_from_tool_schema) {
        struct host *host = connect_modern("--modern");

        ASSERT_TEXT(get_response_text(host_call(host, "routed", "{'region':'é'}")), "=?base64?w6k=?=");
        ASSERT_TEXT(get_response_text(host_call(host, "routed", "{'region':''}")), "");
        assert_echoes(host);
        ASSERT_EQUAL(http_mock_count(&mock, "got tools.call"), 3);
        ASSERT_EQUAL(http_mock_count(&mock, "got tools.list"), 2); /* one request per page */
        ASSERT_EQUAL(http_mock_count(&mock, "got GET"), 0);
}

Test(remote, header_mismatch_refetches_tool_list_once) {
        struct host *host = connect_modern("--modern");

        assert_echoes(host);
        file_write("param", "zone");
        ASSERT_TEXT(get_response_text(host_call(host, "routed", "{'region':'north'}")), "north");
        ASSERT_ERROR(host_call(host, "routed", "{}"), ERROR_HEADER_MISMATCH);
        ASSERT_EQUAL(http_mock_count(&mock, "ran routed"), 1);
}

Test(remote, failed_tool_list_does_not_fail_call) {
        struct host *host = connect_modern("--modern");

        http_mock_set_response(&mock, "tools.list", "{'status':500}");
        assert_echoes(host);
}

Test(remote, tool_with_invalid_header_annotation_is_omitted) {
        json_object *list = host_request_and_wait(connect_modern("--modern"), "tools/list", "{}");

        ASSERT_EQUAL(get_array_length(list, "/result/tools"), 1);
        ASSERT_TEXT(get_json_string(list, "/result/tools/0/name"), "echo");
}

Test(remote, legacy_server_rejects_probe_and_accepts_initialize) {
        struct host *host = connect_modern("");

        http_mock_set_response(&mock, "server.discover",
                               "{'status':400,'headers':{'mcp-session-id':'stray'},'body':'No'}");
        ASSERT_ERROR(host_request_and_wait(host, "server/discover", "{}"), ERROR_METHOD_NOT_FOUND);
        host->meta = nullptr;
        host_initialize(host, "{}");
        assert_echoes(host);
        WAIT_UNTIL(http_mock_count(&mock, "\"mcp-session-id\":\"stray\"") == 1);
}

Test(remote, probe_failure_with_503_does_not_cache_era) {
        struct host *host = connect_modern("--modern");

        http_mock_set_response(&mock, "server.discover", "{'status':503}");
        ASSERT_CONTAINS(get_error_message(host_request_and_wait(host, "server/discover", "{}")), "HTTP 503");
        http_mock_set_response(&mock, "server.discover", nullptr);
        ASSERT_TEXT(get_json_string(host_request_and_wait(host, "server/discover", "{}"),
                                    "/result/supportedVersions/0"),
                    "2026-07-28");
}

Test(remote, unreachable_server_is_start_failure) {
        mock = http_mock_start("");
        http_mock_set_response(&mock, "initialize", "{'status':404,'body':'No such page'}");

        struct host *wrong_port = host_start("--url http://127.0.0.1:%d/mcp", reserve_free_port());
        struct host *wrong_path = host_start("--url %s", mock.url);
        json_object *response = host_wait_for_response(wrong_port, host_start_initialize(wrong_port, "{}"));
        ASSERT_ERROR(response, ERROR_START_FAILED);
        ASSERT_CONTAINS(get_error_message(response), "connect");
        ASSERT_CONTAINS(get_error_message(
                                host_wait_for_response(wrong_path, host_start_initialize(wrong_path, "{}"))),
                        "HTTP 404: No such page");
}

Test(remote, calls_above_connection_limit_are_queued) {
        struct host *host = connect_legacy("");
        const char *text = repeat_string("x", 1000);
        int first = host->last_id + 1;

        for (int i = 0; i < 1500; i++)
                host_start_call(host, "echo", "{'text':'%d%s'}", i, text);
        for (int i = 0; i < 1500; i++)
                ASSERT_TEXT(get_response_text(host_wait_for_response(host, first + i)),
                            format_string("%d%s", i, text));
}

Test(remote, call_cancelled_while_queued_is_not_sent) {
        struct host *host = connect_legacy("");

        file_touch("hold.notifications.slow");
        host_send(host, "{'jsonrpc':'2.0','method':'notifications/slow'}");
        WAIT_UNTIL(http_mock_count(&mock, "got notifications.slow") == 1);
        host_cancel(host, host_start_call(host, "hold", "{}"));
        WAIT_UNTIL(COUNTER(cancel_count) == 1);
        CHECK_SYSCALL(unlink("hold.notifications.slow") == 0);
        assert_echoes(host);
        ASSERT_EQUAL(http_mock_count(&mock, "got tools.call"), 1);
}

Test(remote, large_responses_reach_host_that_reads_late) {
        struct host *host = connect_legacy("");
        int first = host->last_id + 1;

        for (int i = 0; i < 12; i++) {
                host_start_call(host, "echo", "{'text':'x','times':%d}", i % 2 ? 3000000 : 1);
                WAIT_UNTIL(http_mock_count(&mock, "ran echo") == i + 1);
        }
        for (int i = 0; i < 12; i++)
                ASSERT_EQUAL(strlen(get_response_text(host_wait_for_response(host, first + i))),
                             i % 2 ? 3000000 : 1);
}
