/* With no options, a host observes the same as on a direct connection to its own server. */

#include "tests/support/support.h"

DAEMON_SUITE(default_mode);

Test(default_mode, each_client_has_own_server_until_disconnect) {
        struct host *a = host_connect("-- mock_server"), *b = host_connect("-- mock_server");
        pid_t server_a = host_get_server_pid(a), server_b = host_get_server_pid(b);

        cr_assert_neq(server_a, server_b);
        WAIT_UNTIL(get_session_state(server_a) == SESSION_LEASED);
        ASSERT_EQUAL(host_finish(a), 0);
        WAIT_UNTIL_EXITED(server_a);
        ASSERT_EQUAL(host_get_server_pid(b), server_b);
}

Test(default_mode, server_receives_host_initialize_params) {
        struct host *host = host_start("-- mock_server");
        json_object *params;

        host_initialize(host, "{'sampling':{},'unknown':{'x':1}}");
        params = parse_json(get_response_text(host_call(host, "handshake", "{}")));
        ASSERT_TEXT(get_json_string(params, "/capabilities"), "{\"sampling\":{},\"unknown\":{\"x\":1}}");
        ASSERT_TEXT(get_json_string(params, "/clientInfo/name"), "test");
        ASSERT_EQUAL(mock_log_count("notifications/initialized"), 1);
}

Test(default_mode, request_is_forwarded_byte_for_byte) {
        const char *request_suffix = replace_single_quotes(
                format_string(" , 'method':'tools/call','x':[ 1.0, 1e400, -0 ],'params':"
                              "{'name':'echo_request','b':'\\u00e9\\/é','a':18446744073709551617} }"));
        struct host *host = host_connect("-- mock_server");

        host_send(host, "{'jsonrpc':'2.0','id':77%s", request_suffix);
        ASSERT_CONTAINS(get_response_text(host_wait_for_response(host, 77)),
                        format_string("\"id\":77%s", request_suffix));
}

Test(default_mode, pooled_response_preserves_id_bytes) {
        static const char *const ids[] = { "0", "-1", "9007199254740993", "\"1\"", "\"\"", "\"\\u0041\"" };
        struct host *host = host_connect("--mode reuse -- mock_server");

        for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
                host_send(host, CALL_LINE("%s", "counter", "{}"), ids[i]);
                ASSERT_CONTAINS(get_json_source(host_read_message(host)),
                                format_string("\"id\":%s,\"result\"", ids[i]));
        }
}

Test(default_mode, responses_can_arrive_out_of_order) {
        struct host *host = host_connect("-- mock_server");
        int slow_id = start_blocked_call(host, "counter", "go");

        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(host, slow_id)), 2);
}

Test(default_mode, large_messages_pass_in_both_directions) {
        struct host *host = host_connect("-- mock_server");
        const char *text = repeat_string("größer ", 1400000);

        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'%s'}", text)), text);
}

Test(default_mode, progress_and_logs_arrive_before_response) {
        struct host *host = host_connect("-- mock_server");

        host_request(host, "tools/call",
                     "{'name':'progress','arguments':{'steps':3},'_meta':{'progressToken':'t'}}");
        for (int step = 1; step <= 3; step++)
                ASSERT_TEXT(get_json_string(host_read_message(host), "/params"),
                            format_string("{\"progressToken\":\"t\",\"progress\":%d,\"total\":3}", step));
        ASSERT_TEXT(get_response_text(host_read_message(host)), "done");

        host_start_call(host, "log", "{'text':'hello'}");
        ASSERT_TEXT(get_json_string(host_read_message(host), "/params/data"), "hello");
        ASSERT_TEXT(get_response_text(host_read_message(host)), "done");
}

Test(default_mode, server_requests_reach_host) {
        static const char *const server_requests[][2] = { { "elicit", "elicitation/create" },
                                                          { "sample", "sampling/createMessage" },
                                                          { "roots", "roots/list" } };
        struct host *host = host_start("-- mock_server");

        host_initialize(host, "{'elicitation':{},'sampling':{},'roots':{}}");
        for (size_t i = 0; i < ARRAY_SIZE(server_requests); i++) {
                int id = host_start_call(host, server_requests[i][0], "{}");

                host_respond(host, host_wait_for_method(host, server_requests[i][1]),
                             format_string("{'roots':[],'n':%zu}", i));
                ASSERT_EQUAL(get_json_integer(parse_json(get_response_text(host_wait_for_response(host, id))),
                                              "/n"),
                             i);
        }
}

Test(default_mode, unknown_methods_pass_in_both_directions) {
        struct host *host = host_connect("-- mock_server");

        ASSERT_ERROR(host_request_and_wait(host, "vendor/request", "{}"), ERROR_METHOD_NOT_FOUND);
        mock_wait_for_message("vendor/request");
        host_send(host, "{'jsonrpc':'2.0','method':'vendor/up','params':{'n':1}}");
        ASSERT_EQUAL(get_json_integer(mock_wait_for_message("vendor/up"), "/params/n"), 1);
        host_call(host, "notify", "{'method':'vendor/down','params':{'n':2}}");
        ASSERT_EQUAL(get_json_integer(host_wait_for_method(host, "vendor/down"), "/params/n"), 2);
}

Test(default_mode, modern_call_supports_multiple_round_trips) {
        struct host *host = host_start("-- mock_server --era modern");
        json_object *first, *second;

        host_use_modern_protocol(host, "{'elicitation':{}}");
        first = host_call(host, "elicit", "{}");
        ASSERT_TEXT(get_json_string(first, "/result/inputRequests/question/method"), "elicitation/create");
        second = host_request_and_wait(
                host, "tools/call",
                "{'name':'elicit','requestState':'%s','inputResponses':{'question':{'action':'accept'}}}",
                get_json_string(first, "/result/requestState"));
        ASSERT_TEXT(get_response_text(second), "{\"action\":\"accept\"}");
        ASSERT_EQUAL(mock_list_servers().count, 1);
}

Test(default_mode, server_stderr_reaches_only_own_host) {
        struct host *host = host_connect("-- mock_server"), *other = host_connect("-- mock_server");

        host_get_server_pid(other);
        host_call(host, "stderr", "{'text':'a word of warning'}");
        WAIT_UNTIL(strstr(process_read_stderr(host->pid), "a word of warning\n"));
        ASSERT_EQUAL(host_finish(other), 0);
        ASSERT_TEXT(process_read_stderr(other->pid), "");
}

Test(default_mode, stalled_host_does_not_block_other_host) {
        struct host *stalled = host_connect("-- mock_server"), *other = host_connect("-- mock_server");
        int id = host_start_call(stalled, "echo", "{'text':'x','times':4000000}");

        mock_wait_for_message("4000000");
        for (int i = 1; i <= 100; i++)
                ASSERT_EQUAL(get_response_number(host_call(other, "counter", "{}")), i);
        ASSERT_EQUAL(strlen(get_response_text(host_wait_for_response(stalled, id))), 4000000);
}
