/* The HTTP listener with clients of the modern era, whose requests are independent. */

#include <sys/socket.h>

#include "tests/support/http_client.h"

SANDBOX_SUITE(listener_modern);

static struct http_client start_mock(const char *pool) {
        config_write_mock(pool);
        return listener_start("");
}

static struct http_client start_handle_server(void) {
        config_write("'mock':{'command':'node','args':['%s']}",
                     get_source_path("tests/fixtures/handle_server.mjs"));
        return listener_start("");
}

static void assert_rejected(struct http_response *response, int status, int code) {
        ASSERT_EQUAL(http_response_get_status(response), status);
        ASSERT_ERROR(http_response_read_json(response), code);
        ASSERT_EQUAL(get_json_integer(http_response_read_json(response), "/id"), 1);
}

Test(listener_modern, private_requests_share_no_state_and_leak_no_process) {
        struct http_client client = start_mock("");

        for (int i = 0; i < 5; i++)
                ASSERT_EQUAL(get_response_number(modern_call(&client, "counter", "{}")), 1);
        WAIT_UNTIL(count_leases() == 0 && count_alive(mock_list_servers()) == 0);
        ASSERT_EQUAL(mock_log_count("started"), 5);
}

Test(listener_modern, reused_session_returns_to_pool_after_each_request) {
        struct http_client client = start_mock("'mode':'reuse','max':1");

        ASSERT_EQUAL(get_response_number(modern_call(&client, "counter", "{}")), 1);
        ASSERT_EQUAL(get_response_number(modern_call(&client, "counter", "{}")), 2);
        WAIT_UNTIL(count_leases() == 0 && count_sessions_in(SESSION_IDLE) == 1);
}

Test(listener_modern, equal_ids_and_progress_tokens_are_routed_per_client) {
        struct http_client client = start_mock("'mode':'shared'");
        struct http_response *calls[8];

        for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
                calls[i] = modern_start_call(&client, "progress",
                                             format_string("{'steps':%zu,'after':'go'}", i + 1));
        WAIT_UNTIL(mock_log_count("after") == ARRAY_SIZE(calls));
        file_touch("go");
        for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
                json_object *progress = http_response_read_event(calls[i]);

                ASSERT_EQUAL(get_json_integer(progress, "/params/total"), i + 1);
                ASSERT_EQUAL(get_json_integer(progress, "/params/progressToken"), 1);
                ASSERT_EQUAL(get_json_integer(http_response_read_final_message(calls[i]), "/id"), 1);
        }
        ASSERT_EQUAL(mock_log_count("started"), 1);
        WAIT_UNTIL(count_leases() == 0);
}

Test(listener_modern, disconnect_or_reset_cancels_only_its_call) {
        struct http_client client = start_mock("'mode':'shared'");
        struct http_response *closed = modern_start_call(&client, "get_pid", "{'after':'never'}");
        struct http_response *reset = modern_start_call(&client, "get_pid", "{'after':'never'}");
        struct http_response *connected = modern_start_call(&client, "echo", "{'text':'mine','after':'go'}");

        WAIT_UNTIL(mock_log_count("after") == 3);
        http_response_disconnect(closed);
        CHECK_SYSCALL(setsockopt(reset->fd, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 },
                                 sizeof(struct linger)) == 0);
        http_response_disconnect(reset);
        WAIT_UNTIL(mock_log_count("notifications/cancelled") == 2);
        file_touch("go");
        ASSERT_TEXT(get_response_text(http_response_read_final_message(connected)), "mine");
}

Test(listener_modern, listen_streams_until_client_disconnects) {
        struct http_client client = start_mock("'mode':'shared'");
        struct http_response *listen = modern_start_request(&client, "subscriptions/listen", nullptr,
                                                            "'notifications':{'toolsListChanged':true}");
        const char *id = "/params/_meta/io.modelcontextprotocol~1subscriptionId";

        ASSERT_EQUAL(get_json_integer(http_response_read_event(listen), id), 1);
        int upstream_id = (int)get_json_integer(mock_wait_for_message("subscriptions/listen"), "/id");
        modern_call(&client, "notify",
                    format_string("{'method':'notifications/tools/list_changed',"
                                  "'params':{'_meta':{'io.modelcontextprotocol/subscriptionId':%d}}}",
                                  upstream_id));
        ASSERT_TEXT(get_json_string(http_response_read_event(listen), "/method"),
                    "notifications/tools/list_changed");
        http_response_disconnect(listen);
        ASSERT_EQUAL(get_json_integer(mock_wait_for_message("notifications/cancelled"), "/params/requestId"),
                     upstream_id);
}

static json_object *retry_with_state(const struct http_client *client, const char *state) {
        return http_response_read_final_message(
                modern_start_request(client, "tools/call", "get_pid",
                                     format_string("'name':'get_pid','requestState':'%s'", state)));
}

Test(listener_modern, retry_reaches_process_that_requested_input) {
        struct http_client alice = start_mock("");
        struct http_client bob = alice;
        const char *first = get_json_string(modern_call(&alice, "elicit", "{}"), "/result/requestState");
        const char *second = get_json_string(modern_call(&alice, "elicit", "{}"), "/result/requestState");

        bob.token = BOB;
        cr_assert_str_neq(first, second);
        cr_assert_str_neq(get_response_text(retry_with_state(&bob, first)), first);
        cr_assert_str_neq(get_response_text(modern_call(&alice, "get_pid", "{}")), first);
        ASSERT_TEXT(get_response_text(retry_with_state(&alice, first)), first);
        ASSERT_TEXT(get_response_text(retry_with_state(&alice, second)), second);
        WAIT_UNTIL(count_alive(mock_list_servers()) == 0);
}

Test(listener_modern, process_waiting_for_retry_is_closed_at_idle_timeout) {
        struct http_client client = start_mock("'idleTimeout':'200ms'");

        cr_assert(has_json_value(modern_call(&client, "elicit", "{}"), "/result/requestState"));
        WAIT_UNTIL(count_leases() == 0 && count_alive(mock_list_servers()) == 0);
}

static json_object *get_task(const struct http_client *client, const char *id) {
        return http_response_read_final_message(
                modern_start_request(client, "tasks/get", id, format_string("'taskId':'%s'", id)));
}

Test(listener_modern, task_is_routed_by_id_unless_id_is_ambiguous) {
        struct http_client client = start_handle_server();
        pid_t first = get_response_number(modern_call(&client, "task", "{'id':'a'}"));
        pid_t second = get_response_number(modern_call(&client, "task", "{'id':'b'}"));

        ASSERT_EQUAL(get_response_number(get_task(&client, "a")), first);
        ASSERT_EQUAL(get_response_number(get_task(&client, "b")), second);
        ASSERT_EQUAL(get_response_number(get_task(&client, "a")), first);

        modern_call(&client, "task", "{'id':'b'}");
        ASSERT_ERROR(get_task(&client, "b"), ERROR_INVALID_PARAMS);
}

static struct http_response *start_call_with_headers(struct http_client client, const char *extra_headers,
                                                     const char *tool, const char *arguments) {
        client.extra_headers = extra_headers;
        return modern_start_call(&client, tool, arguments);
}

Test(listener_modern, mcp_headers_must_match_body) {
        static const char *const mismatches[] = {
                "MCP-Protocol-Version: 2027-01-01\r\n",
                "Mcp-Method: tools/list\r\n",
                "Mcp-Name: echo\r\n",
                "Mcp-Name: counter\r\nmcp-name: echo\r\n",
                "Mcp-Name: =?base64?Y291bnRlcg?=\r\n",
        };
        struct http_client client = start_mock("");

        for (size_t i = 0; i < ARRAY_SIZE(mismatches); i++)
                assert_rejected(start_call_with_headers(client, mismatches[i], "counter", "{}"), 400,
                                ERROR_HEADER_MISMATCH);
        assert_rejected(modern_start_request(&client, "tools/call", nullptr, "'name':'counter'"), 400,
                        ERROR_HEADER_MISMATCH);
        ASSERT_EQUAL(mock_log_count("started"), 0);
        ASSERT_EQUAL(http_response_get_status(start_call_with_headers(
                             client, "Mcp-Name: =?base64?Y291bnRlcg==?=\r\n", "counter", "{}")),
                     200);
}

Test(listener_modern, param_headers_must_match_arguments_without_prior_list) {
        static const struct {
                const char *headers;
                const char *arguments;
                int status;
        } cases[] = {
                { "Mcp-Param-Region: eu\r\n", "{'region':'us'}", 400 },
                { "", "{'region':'us'}", 400 },
                { "Mcp-Param-Region: eu\r\n", "{}", 400 },
                { "Mcp-Param-Region: 7.0\r\n", "{'region':'7'}", 400 },
                { "Mcp-Param-Shard: 8\r\n", "{'shard':7}", 400 },
                { "Mcp-Param-Shard: 7\r\n", "{'shard':7.0,'region':null}", 200 },
                { "mcp-param-region: =?base64?w6k=?=\r\n", "{'region':'\\u00e9'}", 200 },
        };
        struct http_client client = start_handle_server();

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
                cr_assert_eq(http_response_get_status(start_call_with_headers(client, cases[i].headers,
                                                                              "routed", cases[i].arguments)),
                             cases[i].status, "%s with %s", cases[i].arguments, cases[i].headers);

        /* The listener fetches the schema again before it rejects a call because of a cached one. */
        file_write("param", "Zone");
        ASSERT_EQUAL(http_response_get_status(start_call_with_headers(client, "Mcp-Param-Zone: eu\r\n",
                                                                      "routed", "{'region':'eu'}")),
                     200);
}

Test(listener_modern, errors_use_specified_http_statuses) {
        struct http_client client = start_mock("'mode':'shared'");

        assert_rejected(modern_start_request(&client, "no/such", nullptr, ""), 404, ERROR_METHOD_NOT_FOUND);
        assert_rejected(modern_start_request(&client, "ping", nullptr, ""), 404, ERROR_METHOD_NOT_FOUND);
        assert_rejected(modern_start_request(&client, "initialize", nullptr, ""), 404,
                        ERROR_METHOD_NOT_FOUND);
        assert_rejected(modern_start_call(&client, "absent", "{}"), 200, ERROR_INVALID_PARAMS);

        client.extra_headers = "MCP-Protocol-Version: 2099-01-01\r\nMcp-Method: tools/list\r\n";
        struct http_response *response =
                http_client_post(&client, "{'jsonrpc':'2.0','id':1,'method':'tools/list','params':{'_meta':{"
                                          "'io.modelcontextprotocol/protocolVersion':'2099-01-01',"
                                          "'io.modelcontextprotocol/clientCapabilities':{}}}}");
        assert_rejected(response, 400, ERROR_BAD_VERSION);
        ASSERT_TEXT(get_json_string(http_response_read_json(response), "/error/data/supported/0"),
                    "2026-07-28");

        client.extra_headers = "MCP-Protocol-Version: 2026-07-28\r\nMcp-Method: tools/list\r\n";
        assert_rejected(http_client_post(&client, "{'jsonrpc':'2.0','id':1,'method':'tools/list'}"), 400,
                        ERROR_INVALID_PARAMS);
        ASSERT_EQUAL(http_response_get_status(http_client_post(&client, INITIALIZED_LINE)), 202);
        ASSERT_EQUAL(http_response_get_status(http_client_post(&client, "[" INITIALIZED_LINE "]")), 400);
        ASSERT_EQUAL(http_response_get_status(http_client_send(&client, "DELETE", "")), 405);
}

Test(listener_modern, start_failure_is_reported_with_request_id) {
        config_write("'mock':{'command':'mock_server','args':['--fail-while','broken']}");
        file_touch("broken");
        struct http_client client = listener_start("");
        struct http_response *response = modern_start_call(&client, "counter", "{}");

        assert_rejected(response, 200, ERROR_START_FAILED);
        ASSERT_CONTAINS(http_response_read_body(response), "simulated start failure");
        ASSERT_EQUAL(mock_log_count("started"), 1);
}
