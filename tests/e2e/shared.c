/* Shared mode: many clients use one process, and each receives only its own messages. */

#include "tests/e2e/scripted_server.h"

#define SHARED "--mode shared"
#define RESOURCE_PARAMS "{'uri':'test://note'}"

static struct host *server, *alice, *bob;

static void connect_both_clients(const char *capabilities) {
        alice = host_connect_scripted(&server, capabilities, SHARED);
        bob = host_connect_scripted(&server, capabilities, SHARED);
}

static void assert_no_messages_to_either_client(void) {
        assert_no_pending_messages(alice, server);
        assert_no_pending_messages(bob, server);
}

static json_object *call_with_id(struct host *host, const char *id) {
        host_send(host, "{'jsonrpc':'2.0', 'id' : %s ,'method':'tools/call','params':{'name':'t'}}", id);
        return expect_method(server, "tools/call");
}

static void set_level(struct host *host, const char *level, const char *upstream_level) {
        int id = host_request(host, "logging/setLevel", "{'level':'%s'}", level);

        ASSERT_TEXT(get_json_string(serve_request(server, "logging/setLevel", "{}"), "/params/level"),
                    upstream_level);
        get_json_value(expect_response(host, id), "/result");
}

SCRIPTED_SERVER_SUITE(shared);

Test(shared, server_gets_one_handshake_and_every_client_gets_response) {
        struct host *first = host_start_handshake("{}", SHARED " -- " SCRIPTED_SERVER);
        struct host *second = host_start_handshake("{}", SHARED " -- " SCRIPTED_SERVER);

        WAIT_UNTIL(count_leases() == 2);
        host_wait_until_input_is_read(first);
        host_wait_until_input_is_read(second);
        server = scripted_server_accept();
        scripted_server_complete_handshake(server, "{'x-unknown': [1.0, {}]}");

        const char *response = get_json_source(expect_response(first, 1));
        ASSERT_CONTAINS(response, "{\"x-unknown\": [1.0, {}]}");
        ASSERT_TEXT(get_json_source(expect_response(second, 1)), response);
        ASSERT_TEXT(get_json_source(
                            expect_response(host_start_handshake("{}", SHARED " -- " SCRIPTED_SERVER), 1)),
                    response);
        assert_no_pending_messages(first, server);
        assert_no_pending_messages(second, server);
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(shared, equal_ids_return_to_own_clients_byte_for_byte) {
        static const char *const ids[] = { "1",  "0",  "'1'",          "9007199254740993",
                                           "-7", "''", "'\\u0041\\n'", "123456789012345678901234567890" };

        connect_both_clients("{}");
        for (size_t i = 0; i < ARRAY_SIZE(ids); i++) {
                json_object *alice_request = call_with_id(alice, ids[i]),
                            *bob_request = call_with_id(bob, ids[i]);

                cr_assert_str_neq(get_message_id(alice_request), get_message_id(bob_request));
                host_respond(server, bob_request, "{'to':'bob'}");
                host_respond(server, alice_request, "{'to':'alice'}");
                ASSERT_LINE(host_read_message(bob), "{'jsonrpc':'2.0','id':%s,'result':{'to':'bob'}}",
                            ids[i]);
                ASSERT_LINE(host_read_message(alice), "{'jsonrpc':'2.0','id':%s,'result':{'to':'alice'}}",
                            ids[i]);
        }
}

Test(shared, numeric_and_string_ids_are_distinct) {
        connect_both_clients("{}");
        json_object *number = call_with_id(alice, "7"), *string = call_with_id(alice, "'7'");

        send_notification(alice, "cancelled", "{'requestId':'7'}");
        ASSERT_TEXT(get_json_string(expect_method(server, "notifications/cancelled"), "/params/requestId"),
                    get_message_id(string));
        host_respond(server, number, NO_CONTENT);
        expect_response(alice, 7);
}

Test(shared, progress_reaches_caller_with_original_token) {
        static const char *const tokens[] = { "1", "'1'", "'\\u0041'", "9007199254740993" };

        connect_both_clients("{}");
        for (size_t i = 0; i < ARRAY_SIZE(tokens); i++) {
                struct host *hosts[] = { alice, bob };
                json_object *calls[2];

                for (int j = 0; j < 2; j++) {
                        host_request(hosts[j], "tools/call", "{'_meta':{'progressToken':%s}}", tokens[i]);
                        calls[j] = expect_method(server, "tools/call");
                }
                for (int j = 1; j >= 0; j--) {
                        const char *token =
                                get_json_source(get_json_value(calls[j], "/params/_meta/progressToken"));

                        send_notification(server, "progress", "{'progressToken':%s,'progress':%d}", token, j);
                        host_respond(server, calls[j], NO_CONTENT);
                        send_notification(server, "progress", "{'progressToken':%s,'message':'too late'}",
                                          token);
                        ASSERT_LINE(host_read_message(hosts[j]),
                                    "{'jsonrpc':'2.0','method':'notifications/progress',"
                                    "'params':{'progressToken':%s,'progress':%d}}",
                                    tokens[i], j);
                        expect_response(hosts[j], hosts[j]->last_id);
                }
        }
        assert_no_messages_to_either_client();
}

Test(shared, cancellation_affects_only_call_of_sender) {
        connect_both_clients("{}");
        json_object *alice_request = call_with_id(alice, "50"), *bob_request = call_with_id(bob, "50");

        send_notification(bob, "cancelled", "{'requestId':50,'reason':'obsolete'}");
        ASSERT_LINE(host_read_message(server),
                    "{'jsonrpc':'2.0','method':'notifications/cancelled',"
                    "'params':{'requestId':%s,'reason':'obsolete'}}",
                    get_message_id(bob_request));
        send_notification(bob, "cancelled", "{'requestId':%s}", get_message_id(alice_request));
        assert_no_pending_messages(bob, server);

        host_respond(server, bob_request, NO_CONTENT);
        host_respond(server, alice_request, NO_CONTENT);
        expect_response(alice, 50);
        assert_no_messages_to_either_client();
}

Test(shared, abandoned_call_does_not_close_session_of_other_clients) {
        alice = host_connect_scripted(&server, "{}", SHARED " --drain-timeout 20ms");
        bob = host_connect_scripted(&server, "{}", SHARED " --drain-timeout 20ms");
        json_object *alice_request = call_with_id(alice, "50"), *bob_request = call_with_id(bob, "50");

        host_kill(alice);
        ASSERT_TEXT(get_json_string(expect_method(server, "notifications/cancelled"), "/params/requestId"),
                    get_message_id(alice_request));
        ASSERT_HOLDS_FOR(process_is_alive(server->pid), NEGATIVE_CHECK_DURATION);
        host_respond(server, bob_request, NO_CONTENT);
        get_json_value(expect_response(bob, 50), "/result");
        assert_no_pending_messages(bob, server);
}

Test(shared, crash_is_reported_only_to_in_flight_calls) {
        connect_both_clients("{}");
        call_with_id(alice, "50");
        process_signal(server->pid, SIGKILL);
        ASSERT_ERROR(expect_response(alice, 50), ERROR_SESSION_LOST);

        int id = host_start_call(bob, "t", "{}");
        server = scripted_server_accept();
        scripted_server_complete_handshake(server, SCRIPTED_SERVER_CAPABILITIES);
        serve_request(server, "tools/call", NO_CONTENT);
        get_json_value(expect_response(bob, id), "/result");
        assert_no_messages_to_either_client();
}

Test(shared, unsubscribe_is_sent_once_after_last_subscriber_disconnects) {
        struct host *unaffected_host = host_connect_scripted(&server, "{}", SHARED);

        connect_both_clients("{}");
        exchange_request(alice, server, "resources/subscribe", RESOURCE_PARAMS, "{}");
        exchange_request(bob, server, "resources/subscribe", RESOURCE_PARAMS, "{}");
        send_notification(server, "resources/updated", RESOURCE_PARAMS);
        expect_method(alice, "notifications/resources/updated");
        expect_method(bob, "notifications/resources/updated");

        get_json_value(host_request_and_wait(bob, "resources/unsubscribe", RESOURCE_PARAMS), "/result");
        send_notification(server, "resources/updated", RESOURCE_PARAMS);
        expect_method(alice, "notifications/resources/updated");
        assert_no_messages_to_either_client();

        host_kill(alice);
        ASSERT_TEXT(get_json_string(serve_request(server, "resources/unsubscribe", "{}"), "/params/uri"),
                    "test://note");
        ASSERT_EQUAL(host_finish(bob), 0);
        assert_no_pending_messages(unaffected_host, server);
}

Test(shared, rejected_subscription_is_not_recorded) {
        connect_both_clients("{}");
        int id = host_request(alice, "resources/subscribe", RESOURCE_PARAMS);

        host_send(server, "{'jsonrpc':'2.0','id':%s,'error':{'code':-32002,'message':'not yet'}}",
                  get_message_id(expect_method(server, "resources/subscribe")));
        ASSERT_ERROR(expect_response(alice, id), -32002);
        exchange_request(bob, server, "resources/subscribe", RESOURCE_PARAMS, "{}");
        send_notification(server, "resources/updated", RESOURCE_PARAMS);
        expect_method(bob, "notifications/resources/updated");
        exchange_request(bob, server, "resources/unsubscribe", RESOURCE_PARAMS, "{}");
        assert_no_messages_to_either_client();
}

Test(shared, subscriptions_are_replayed_on_new_process) {
        alice = host_connect_scripted(&server, "{}", SHARED);
        exchange_request(alice, server, "resources/subscribe", RESOURCE_PARAMS, "{}");
        process_signal(server->pid, SIGKILL);
        WAIT_UNTIL(COUNTER(close_count[CLOSE_SERVER_LOST]) == 1);

        host_start_call(alice, "t", "{}");
        server = scripted_server_accept();
        scripted_server_complete_handshake(server, SCRIPTED_SERVER_CAPABILITIES);
        ASSERT_TEXT(get_json_string(serve_request(server, "resources/subscribe", "{}"), "/params/uri"),
                    "test://note");
        send_notification(server, "resources/updated", RESOURCE_PARAMS);
        expect_method(alice, "notifications/resources/updated");
}

Test(shared, server_uses_lowest_log_level_and_logs_are_filtered_per_client) {
        connect_both_clients("{}");
        set_level(alice, "warning", "debug"); /* bob has set no level, so he receives all logs */
        set_level(bob, "error", "warning");
        set_level(bob, "debug", "debug");

        send_notification(server, "message", "{'level':'info','data':'minor'}");
        send_notification(server, "message", "{'level':'error','data':'major'}");
        ASSERT_TEXT(get_json_string(expect_method(bob, "notifications/message"), "/params/data"), "minor");
        ASSERT_TEXT(get_json_string(expect_method(bob, "notifications/message"), "/params/data"), "major");
        ASSERT_TEXT(get_json_string(expect_method(alice, "notifications/message"), "/params/data"), "major");
        assert_no_messages_to_either_client();
}

Test(shared, server_log_level_rises_when_most_verbose_client_disconnects) {
        connect_both_clients("{}");
        set_level(alice, "debug", "debug");
        set_level(bob, "error", "debug");
        host_kill(alice);
        ASSERT_TEXT(get_json_string(serve_request(server, "logging/setLevel", "{}"), "/params/level"),
                    "error");
}

Test(shared, list_changes_reach_every_client) {
        static const char *const lists[] = { "tools", "prompts", "resources" };

        connect_both_clients("{}");
        for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
                send_notification(server, format_string("%s/list_changed", lists[i]), "{}");
                expect_method(alice, format_string("notifications/%s/list_changed", lists[i]));
                expect_method(bob, format_string("notifications/%s/list_changed", lists[i]));
        }
        assert_no_messages_to_either_client();
}

Test(shared, broker_responds_to_server_ping) {
        connect_both_clients("{}");
        ASSERT_TEXT(get_json_string(host_request_and_wait(server, "ping", "{}"), "/result"), "{}");
        assert_no_messages_to_either_client();
}

Test(shared, clients_share_process_only_with_equal_roots) {
        static const char *const roots[] = { "file:///a", "file:///b", "file:///a" };
        pid_t servers[ARRAY_SIZE(roots)];

        for (size_t i = 0; i < ARRAY_SIZE(roots); i++) {
                struct host *host = host_start(SHARED " -- mock_server");

                host_initialize_with_root(host, roots[i]);
                ASSERT_CONTAINS(get_response_text(host_call(host, "roots", "{}")), roots[i]);
                servers[i] = host_get_server_pid(host);
        }
        cr_assert_neq(servers[0], servers[1]);
        ASSERT_EQUAL(servers[2], servers[0]);
}

Test(shared, roots_change_of_one_client_does_not_affect_others) {
        alice = host_start(SHARED " -- mock_server");
        bob = host_start(SHARED " -- mock_server");
        host_initialize_with_root(alice, "file:///a");
        host_initialize_with_root(bob, "file:///a");
        ASSERT_EQUAL(host_get_server_pid(alice), host_get_server_pid(bob));

        send_notification(bob, "roots/list_changed", "{}");
        serve_request(bob, "roots/list", "{'roots':[{'uri':'file:///b'}]}");
        ASSERT_CONTAINS(get_response_text(host_call(bob, "roots", "{}")), "file:///b");
        ASSERT_CONTAINS(get_response_text(host_call(alice, "roots", "{}")), "file:///a");
        cr_assert_neq(host_get_server_pid(alice), host_get_server_pid(bob));
}

Test(shared, client_without_roots_response_does_not_block_other_clients) {
        host_initialize(host_start("--mode shared -- mock_server"), "{'roots':{}}");

        struct host *host = host_start("--mode shared -- mock_server");
        host_initialize_with_root(host, "file:///b");
        ASSERT_CONTAINS(get_response_text(host_call(host, "roots", "{}")), "file:///b");
}

Test(shared, clients_are_balanced_over_max_processes_with_affinity) {
        struct host *hosts[6];
        pid_t servers[ARRAY_SIZE(hosts)];

        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                hosts[i] = host_connect(SHARED " --max 3 -- mock_server");
                servers[i] = host_get_server_pid(hosts[i]);
        }
        ASSERT_EQUAL(mock_list_servers().count, 3);
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                ASSERT_EQUAL(mock_log_count_for_server(servers[i], "get_pid"), 2);
        }
        for (size_t i = ARRAY_SIZE(hosts); i-- > 0;)
                ASSERT_EQUAL(host_get_server_pid(hosts[i]), servers[i]);
}

/*
 * Each call is released only after the broker has read the next one, so the session is never without a call.
 */
Test(shared, restart_closes_session_with_continuously_overlapping_calls) {
        struct host *host = host_connect("--mode shared -- mock_server");
        pid_t old_server = host_get_server_pid(host), responder = old_server;
        int id = start_blocked_call(host, "get_pid", format_string("go-%d", host->last_id + 1));

        run_and_get_stdout("mcpool restart mock_server");
        for (; responder == old_server; id++) {
                host_start_call(host, "get_pid", "{'delay':50,'after':'go-%d'}", id + 1);
                host_wait_until_input_is_read(host);
                file_touch(format_string("go-%d", id));
                responder = get_response_number(host_wait_for_response(host, id));
        }
        file_touch(format_string("go-%d", id));
}

/*
 * Makes the server send `count` responses of 1 MiB to alice, who reads none, and asserts that bob is served.
 */
static void flood_stalled_client(int count) {
        alice = host_connect(SHARED " -- mock_server");
        bob = host_connect(SHARED " -- mock_server");
        for (int i = 0; i < count; i++)
                host_start_call(alice, "echo", "{'text':'%s','times':16384,'after':'go'}",
                                repeat_string("x", 64));
        WAIT_UNTIL(mock_log_count("\"echo\"") == count);
        file_touch("go");
        ASSERT_EQUAL(host_get_server_pid(bob), mock_wait_for_server(1));
}

Test(shared, stalled_client_buffers_max_message_size_and_blocks_no_other_client) {
        int count = (int)(LIMIT_MESSAGE_BYTES / MIB);

        flood_stalled_client(count);
        for (int i = 0; i < count; i++)
                ASSERT_EQUAL(strlen(get_response_text(host_read_message(alice))), MIB);
}

Test(shared, stalled_client_above_queue_limit_is_disconnected) {
        flood_stalled_client((int)(LIMIT_QUEUED_BYTES / MIB) + 8);
        cr_assert_neq(process_wait(alice->pid), 0);
        ASSERT_CONTAINS(process_read_stderr(alice->pid), "read");
        ASSERT_EQUAL(host_get_server_pid(bob), mock_wait_for_server(1));
}
