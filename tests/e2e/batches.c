/* JSON-RPC batches. Revision 2025-03-26 requires them, but no server SDK accepts them. */

#include "tests/e2e/scripted_server.h"

#define ECHO(id, arguments)                                                                                  \
        "{'jsonrpc':'2.0','id':" id ",'method':'tools/call','params':{'name':'echo','arguments':" arguments  \
        "}}"
#define NOTIFICATION "{'jsonrpc':'2.0','method':'notifications/x-custom'}"

static struct host *connect_in_mode(const char *mode) {
        struct host *host = host_start("--mode %s -- mock_server --cancel drop", mode);

        host_request_and_wait(
                host, "initialize",
                "{'protocolVersion':'2025-03-26','capabilities':{},'clientInfo':{'name':'t','version':'1'}}");
        send_notification(host, "initialized", "{}");
        return host;
}

static json_object *find_response_by_id(json_object *batch, const char *id) {
        for (size_t i = 0; i < get_array_length(batch, ""); i++)
                if (strcmp(get_message_id(json_object_array_get_idx(batch, i)), id) == 0)
                        return json_object_array_get_idx(batch, i);
        fail_test("no response with id %s in %s", id, get_json_source(batch));
}

SCRIPTED_SERVER_SUITE(batches);

Test(batches, batch_is_split_for_server_and_joined_for_client) {
        for (const char *const *mode = pooled_modes; *mode; mode++) {
                struct host *host = connect_in_mode(*mode);

                host_send(host, "[" ECHO("7", "{'text':'slow','delay':20}") ", " NOTIFICATION "," ECHO(
                                        "'7'", "{'text':'quick'}") "]");
                json_object *batch = host_read_message(host);
                ASSERT_EQUAL(get_array_length(batch, ""), 2);
                ASSERT_TEXT(get_response_text(find_response_by_id(batch, "7")), "slow");
                ASSERT_TEXT(get_response_text(find_response_by_id(batch, "\"7\"")), "quick");
        }
        ASSERT_EQUAL(mock_log_count("x-custom"), 4);
}

Test(batches, notification_only_batch_gets_no_response) {
        struct host *host = connect_in_mode("reuse");

        host_send(host, "[" NOTIFICATION "," NOTIFICATION "]");
        expect_response(host, host_start_call(host, "get_pid", "{}"));
        ASSERT_EQUAL(mock_log_count("x-custom"), 2);
}

Test(batches, empty_batch_is_rejected_and_invalid_element_fails_alone) {
        struct host *host = connect_in_mode("shared");

        host_send(host, "[]");
        ASSERT_ERROR(host_read_message(host), ERROR_INVALID_REQUEST);

        host_send(host,
                  "[{'jsonrpc':'2.0','id':8,'method':'ping','params':0}," ECHO("9", "{'text':'fine'}") "]");
        json_object *batch = host_read_message(host);
        ASSERT_ERROR(find_response_by_id(batch, "8"), ERROR_INVALID_REQUEST);
        ASSERT_TEXT(get_response_text(find_response_by_id(batch, "9")), "fine");
}

Test(batches, cancelled_element_is_omitted_from_batch_response) {
        struct host *host = connect_in_mode("shared");

        host_send(host, "[" ECHO("8", "{'after':'never'}") "," ECHO("9", "{'text':'fine'}") "]");
        mock_wait_for_message("fine");
        host_cancel(host, 8);
        json_object *batch = host_read_message(host);
        ASSERT_EQUAL(get_array_length(batch, ""), 1);
        ASSERT_TEXT(get_response_text(find_response_by_id(batch, "9")), "fine");
}

Test(batches, server_crash_fails_every_element) {
        struct host *host = connect_in_mode("reuse");

        host_send(host, "[" ECHO("8", "{'after':'never'}") "," ECHO("9", "{'after':'never'}") "]");
        WAIT_UNTIL(mock_log_count("never") == 2);
        process_signal(mock_wait_for_server(1), SIGKILL);
        json_object *batch = host_read_message(host);
        ASSERT_ERROR(find_response_by_id(batch, "8"), ERROR_SESSION_LOST);
        ASSERT_ERROR(find_response_by_id(batch, "9"), ERROR_SESSION_LOST);
}

Test(batches, server_batch_is_split_between_clients) {
        struct host *server = nullptr;
        struct host *alice = host_connect_scripted(&server, "{}", "--mode shared");
        struct host *bob = host_connect_scripted(&server, "{}", "--mode shared");

        host_start_call(alice, "t", "{}");
        const char *alice_id = get_message_id(expect_method(server, "tools/call"));
        host_start_call(bob, "t", "{}");
        const char *bob_id = get_message_id(expect_method(server, "tools/call"));

        host_send(server,
                  "[{'jsonrpc':'2.0','id':%s,'result':{'to':'bob'}},{'jsonrpc':'2.0','id':%s,'result':{}}]",
                  bob_id, alice_id);
        ASSERT_TEXT(get_json_string(expect_response(alice, alice->last_id), "/result"), "{}");
        ASSERT_TEXT(get_json_string(expect_response(bob, bob->last_id), "/result/to"), "bob");
}
