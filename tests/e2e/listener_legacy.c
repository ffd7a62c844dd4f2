/* The HTTP listener with clients of the legacy era, which have sessions. */

#include <sys/socket.h>

#include "tests/support/http_client.h"

SANDBOX_SUITE(listener_legacy);

#define PING_LINE "{'jsonrpc':'2.0','id':'p','method':'ping'}"

static struct http_client open_session(const char *pool, const char *capabilities) {
        config_write_mock(pool);
        return http_client_initialize(listener_start(""), capabilities);
}

static int get_ping_status(struct http_client client) {
        return http_response_get_status(http_client_post(&client, PING_LINE));
}

static struct http_response *open_stream(const struct http_client *client) {
        struct http_response *stream = http_client_send(client, "GET", "");

        ASSERT_EQUAL(http_response_get_status(stream), 200);
        return stream;
}

static void accept_elicitation(const struct http_client *client, json_object *server_request) {
        ASSERT_TEXT(get_json_string(server_request, "/method"), "elicitation/create");
        ASSERT_EQUAL(http_response_get_status(http_client_post(
                             client, "{'jsonrpc':'2.0','id':%s,'result':{'action':'accept'}}",
                             get_json_source(get_json_value(server_request, "/id")))),
                     202);
}

Test(listener_legacy, each_session_has_own_server_until_delete) {
        struct http_client first = open_session("", "{}");
        struct http_client second = http_client_initialize(first, "{}");
        pid_t server = get_response_number(legacy_call(&first, "get_pid", "{}"));
        struct http_response *stream = open_stream(&first);

        cr_assert_geq(strlen(first.session), 43);
        cr_assert_str_neq(first.session, second.session);
        ASSERT_EQUAL(get_response_number(legacy_call(&first, "counter", "{}")), 1);
        ASSERT_EQUAL(get_response_number(legacy_call(&second, "counter", "{}")), 1);
        ASSERT_EQUAL(http_response_get_status(http_client_send(&first, "DELETE", "")), 200);
        ASSERT_EQUAL(get_ping_status(first), 404);
        cr_assert_null(http_response_read_event(stream));
        WAIT_UNTIL_EXITED(server);
        ASSERT_EQUAL(get_response_number(legacy_call(&second, "counter", "{}")), 2);
}

Test(listener_legacy, session_id_is_bound_to_token_and_server) {
        config_write("'mock':{'command':'mock_server'},'other':{'command':'mock_server'}");
        file_write("tokens", ALICE " team\n" BOB " team\n");
        struct http_client owner = http_client_initialize(listener_start(""), "{}");
        struct http_client other = owner;

        other.token = BOB;
        ASSERT_EQUAL(get_ping_status(other), 404);
        ASSERT_EQUAL(http_response_get_status(http_client_send(&other, "GET", "")), 404);
        ASSERT_EQUAL(http_response_get_status(http_client_send(&other, "DELETE", "")), 404);
        other = owner;
        other.path = "/mcp/other";
        ASSERT_EQUAL(get_ping_status(other), 404);
        other = owner;
        other.session = nullptr;
        ASSERT_EQUAL(get_ping_status(other), 400);
        other = owner;
        other.extra_headers = "MCP-Protocol-Version: 1999-01-01\r\n";
        ASSERT_EQUAL(get_ping_status(other), 400);
        ASSERT_EQUAL(get_ping_status(owner), 200);
}

Test(listener_legacy, shared_server_is_shared_only_within_tenant) {
        struct http_client alice = open_session("'mode':'shared'", "{}");
        struct http_client second_client = http_client_initialize(alice, "{}");
        struct http_client bob = alice;

        bob.token = BOB;
        bob = http_client_initialize(bob, "{}");
        ASSERT_EQUAL(get_response_number(legacy_call(&alice, "counter", "{}")), 1);
        ASSERT_EQUAL(get_response_number(legacy_call(&second_client, "counter", "{}")), 2);
        ASSERT_EQUAL(get_response_number(legacy_call(&bob, "counter", "{}")), 1);
        ASSERT_EQUAL(get_response_number(host_call_once("--server mock --tenant alice", "counter")), 3);
}

Test(listener_legacy, response_is_json_unless_preceded_by_server_message) {
        struct http_client client = open_session("", "{}");
        struct http_response *response = legacy_start_call(&client, "progress", "{'steps':2}");

        ASSERT_EQUAL(get_json_integer(http_response_read_event(response), "/params/progress"), 1);
        ASSERT_EQUAL(get_json_integer(http_response_read_event(response), "/params/progress"), 2);
        ASSERT_TEXT(get_response_text(http_response_read_event(response)), "done");
        cr_assert_null(http_response_read_event(response));
        ASSERT_TEXT(http_response_get_header(response, "X-Accel-Buffering"), "no");
        ASSERT_CONTAINS(http_response_read_body(
                                http_client_post(&client, CALL_LINE("9007199254740993", "counter", "{}"))),
                        "\"id\":9007199254740993,");
        ASSERT_EQUAL(
                get_response_number(http_response_read_json(legacy_start_call(&client, "counter", "{}"))), 2);
}

Test(listener_legacy, line_breaks_are_replaced_in_both_directions) {
        struct http_client client = open_session("", "{}");
        const char *line = get_response_text(http_response_read_json(
                http_client_post(&client, "\xef\xbb\xbf{\r\n'jsonrpc':'2.0',\n'id':1,'method':'"
                                          "tools/call',\n'params':{'name':'echo_request'}}\n")));

        ASSERT_CONTAINS(line, "{  \"jsonrpc\":\"2.0\", \"id\"");

        struct http_response *response = legacy_start_call(
                &client, "stdout",
                "{'text':'{\\'jsonrpc\\':\\'2.0\\',\\r\\'method\\':\\'notifications/message\\',"
                "\\'params\\':{\\'level\\':\\'info\\',\\'data\\':7}}'}");
        ASSERT_EQUAL(get_json_integer(http_response_read_event(response), "/params/data"), 7);
}

Test(listener_legacy, large_messages_pass_in_both_directions) {
        struct http_client client = open_session("", "{}");
        const char *text = repeat_string("0123456789", 300 * 1000);

        cr_assert_str_eq(
                get_response_text(legacy_call(&client, "echo", format_string("{'text':'%s'}", text))), text);

        struct http_response *response =
                legacy_start_call(&client, "log", format_string("{'text':'%s'}", text));
        cr_assert_str_eq(get_json_string(http_response_read_event(response), "/params/data"), text);
        ASSERT_TEXT(get_response_text(http_response_read_event(response)), "done");
}

Test(listener_legacy, one_connection_carries_pipelined_requests) {
        struct http_client client = open_session("", "{}");
        const char *call = replace_single_quotes(format_string(CALL_LINE("1", "counter", "{}")));
        const char *request =
                format_string("%s%s", http_client_format_headers(&client, "POST", strlen(call)), call);
        struct http_response *response = http_client_connect(client.port);

        http_client_write(response, span_from_string(repeat_string(request, 5)));
        WAIT_UNTIL(mock_log_count("counter") == 5);
        ASSERT_EQUAL(get_response_number(http_response_read_json(response)), 1);
}

Test(listener_legacy, batch_gets_single_http_response) {
        struct http_client client = open_session("", "{}");
        json_object *responses = http_response_read_json(http_client_post(
                &client, "[" CALL_LINE("1", "counter", "{}") ",7," INITIALIZE_LINE "," PING_LINE "]"));

        ASSERT_EQUAL(get_array_length(responses, ""), 4);
        ASSERT_EQUAL(count_occurrences(get_json_source(responses), "-32600"), 2);
        ASSERT_EQUAL(http_response_get_status(
                             http_client_post(&client, "[{'jsonrpc':'2.0','method':'notifications/x'}]")),
                     202);
        ASSERT_EQUAL(http_response_get_status(http_client_post(&client, "[]")), 400);

        struct http_response *response =
                http_client_post(&client, "[" CALL_LINE("2", "log", "{'text':'x'}") "," PING_LINE "]");
        ASSERT_TEXT(get_json_string(http_response_read_event(response), "/method"), "notifications/message");
        cr_assert(has_json_value(http_response_read_event(response), "/result") &&
                  has_json_value(http_response_read_event(response), "/result"));
        cr_assert_null(http_response_read_event(response));
}

Test(listener_legacy, server_request_reaches_client_without_get_stream) {
        struct http_client client = open_session("", "{'elicitation':{}}");
        struct http_response *call = legacy_start_call(&client, "elicit", "{}");

        accept_elicitation(&client, http_response_read_event(call));
        ASSERT_CONTAINS(get_response_text(http_response_read_event(call)), "accept");
}

Test(listener_legacy, server_request_is_queued_until_next_stream) {
        config_write("'mock':{'command':'mock_server','args':['--request-roots'],'pool':{'eager':true}}");
        struct http_client by_get = http_client_initialize(listener_start(""), "{'roots':{}}");
        struct http_client by_post = http_client_initialize(by_get, "{'roots':{}}");

        WAIT_UNTIL(mock_log_count("notifications/initialized") == 2);
        ASSERT_TEXT(get_json_string(http_response_read_event(open_stream(&by_get)), "/method"), "roots/list");
        ASSERT_TEXT(get_json_string(http_response_read_event(legacy_start_call(&by_post, "counter", "{}")),
                                    "/method"),
                    "roots/list");
}

Test(listener_legacy, notifications_go_to_single_get_stream) {
        const char *change = "{'method':'notifications/tools/list_changed'}";
        struct http_client client = open_session("", "{}");

        ASSERT_CONTAINS(http_response_read_body(legacy_start_call(&client, "notify", change)),
                        "list_changed");
        struct http_response *stream = open_stream(&client);
        ASSERT_EQUAL(http_response_get_status(http_client_send(&client, "GET", "")), 409);

        http_response_disconnect(stream);
        WAIT_UNTIL(http_response_get_status(stream = http_client_send(&client, "GET", "")) == 200);
        http_response_read_json(legacy_start_call(&client, "notify", change));
        ASSERT_TEXT(get_json_string(http_response_read_event(stream), "/method"),
                    "notifications/tools/list_changed");
}

Test(listener_legacy, notification_is_queued_until_next_stream) {
        struct http_client client = open_session("", "{}");
        struct http_response *disconnected = legacy_start_call(
                &client, "notify", "{'method':'notifications/tools/list_changed','after':'go'}");

        mock_wait_for_message("after");
        uint64_t call_count = COUNTER(call_count);
        CHECK_SYSCALL(shutdown(disconnected->fd, SHUT_WR) == 0);
        WAIT_UNTIL(http_response_is_disconnected(disconnected));
        file_touch("go");
        WAIT_UNTIL(COUNTER(call_count) > call_count);
        ASSERT_TEXT(get_json_string(http_response_read_event(open_stream(&client)), "/method"),
                    "notifications/tools/list_changed");
}

Test(listener_legacy, total_size_of_unread_responses_is_limited) {
        struct http_client client = open_session("", "{}");
        const char *large = format_string("{'text':'%s','times':60}", repeat_string("x", MIB));

        for (int i = 0; i < 8; i++)
                ASSERT_EQUAL(http_response_get_status(legacy_start_call(&client, "echo", large)), 200);

        struct http_response *over_limit = legacy_start_call(&client, "echo", large);
        WAIT_UNTIL(http_response_is_disconnected(over_limit));
        ASSERT_EQUAL(get_response_number(legacy_call(&client, "counter", "{}")), 1);
}

Test(listener_legacy, call_is_cancelled_by_notification_and_not_by_disconnect) {
        struct http_client client = open_session("", "{}");
        struct http_response *disconnected = legacy_start_call(&client, "counter", "{'after':'go'}");
        struct http_response *cancelled =
                http_client_post(&client, CALL_LINE("'c'", "get_pid", "{'after':'never'}"));

        WAIT_UNTIL(mock_log_count("after") == 2);
        http_response_disconnect(disconnected);
        http_response_read_body(http_client_post(
                &client, "{'jsonrpc':'2.0','method':'notifications/cancelled','params':{'requestId':'c'}}"));
        cr_assert_null(http_response_read_event(cancelled));
        file_touch("go");
        ASSERT_EQUAL(get_response_number(legacy_call(&client, "counter", "{'after':'go','delay':20}")), 2);
        ASSERT_EQUAL(mock_log_count("notifications/cancelled"), 1);
}

Test(listener_legacy, session_times_out_after_client_disconnects) {
        struct http_client client = open_session("'idleTimeout':'2s'", "{}");
        struct http_response *stream = open_stream(&client);
        pid_t server = get_response_number(legacy_call(&client, "get_pid", "{}"));

        ASSERT_HOLDS_FOR(process_is_alive(server), 2500 * MILLISECOND);
        http_response_disconnect(stream);
        WAIT_UNTIL_EXITED(server);
        ASSERT_EQUAL(get_ping_status(client), 404);
        ASSERT_EQUAL(count_leases(), 0);
}

Test(listener_legacy, failed_or_abandoned_handshake_leaves_no_session) {
        config_write("'mock':{'command':'mock_server','args':['--fail-while','broken']},"
                     "'slow':{'command':'mock_server','args':['--start-after','never']}");
        file_touch("broken");
        struct http_client client = listener_start("");
        struct http_response *response = http_client_post(&client, INITIALIZE_LINE);

        ASSERT_ERROR(http_response_read_final_message(response), ERROR_START_FAILED);
        ASSERT_TEXT(http_response_get_header(response, "Mcp-Session-Id"), "");
        WAIT_UNTIL(count_leases() == 0);

        client.path = "/mcp/slow";
        response = http_client_post(&client, INITIALIZE_LINE);
        WAIT_UNTIL(count_leases() == 1);
        http_response_disconnect(response);
        WAIT_UNTIL(count_leases() == 0);
}

Test(listener_legacy, session_per_call_leaks_no_lease_or_descriptor) {
        config_write_mock("'mode':'reuse'");
        struct http_client client = listener_start("");
        int fd_count = 0;

        for (int i = 1; i <= 100; i++) {
                client = http_client_initialize(client, "{}");
                ASSERT_EQUAL(get_response_number(legacy_call(&client, "counter", "{}")), i);
                http_response_read_body(http_client_send(&client, "DELETE", ""));
                fd_count = i == 1 ? process_count_fds(daemon_get_pid()) : fd_count;
        }
        WAIT_UNTIL(count_leases() == 0 && process_count_fds(daemon_get_pid()) <= fd_count);
}

Test(listener_legacy, session_count_is_limited_per_token) {
        config_write_mock("'mode':'shared'");
        struct http_client client = listener_start("");

        for (int i = 0; i < 4096; i++)
                ASSERT_CONTAINS(http_response_read_body(http_client_post(&client, INITIALIZE_LINE)),
                                "protocolVersion");
        ASSERT_EQUAL(http_response_get_status(http_client_post(&client, INITIALIZE_LINE)), 503);
        client.token = BOB;
        http_client_initialize(client, "{}");
}

Test(listener_legacy, slow_reader_blocks_only_own_server) {
        struct http_client slow = open_session("'eager':true", "{}");
        struct http_client other = http_client_initialize(slow, "{}");
        const char *line = format_string("{\\'jsonrpc\\':\\'2.0\\',\\'method\\':\\'notifications/message\\',"
                                         "\\'params\\':{\\'level\\':\\'info\\',\\'data\\':\\'%s\\'}}",
                                         repeat_string("x", 32 * KIB));
        struct http_response *flood =
                legacy_start_call(&slow, "stdout", format_string("{'text':'%s','times':1000}", line));

        ASSERT_EQUAL(http_response_get_status(flood), 200);
        uint64_t call_count = COUNTER(call_count);
        process_wait_until_output_stalls(mock_wait_for_server(1));
        ASSERT_HOLDS_FOR(COUNTER(call_count) == call_count, SECOND);
        ASSERT_EQUAL(get_response_number(legacy_call(&other, "counter", "{}")), 1);
        ASSERT_EQUAL(count_occurrences(http_response_read_body(flood), "event: message"), 1001);
}

Test(listener_legacy, stop_drains_calls_and_ends_streams) {
        struct http_client client = open_session("'drainTimeout':'60s'", "{}");
        struct http_response *stream = open_stream(&client);
        struct http_response *call = legacy_start_call(&client, "counter", "{'after':'go'}");
        pid_t daemon = daemon_get_pid();

        mock_wait_for_message("after");
        process_signal(daemon, SIGTERM);
        WAIT_UNTIL(!port_is_open(client.port));
        file_touch("go");
        ASSERT_EQUAL(get_response_number(http_response_read_final_message(call)), 1);
        cr_assert_null(http_response_read_event(stream));
        ASSERT_EQUAL(daemon_wait(daemon), 0);
}
