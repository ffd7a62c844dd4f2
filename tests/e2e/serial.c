/* Serial mode: one process for the key, and one call on it at a time. */

#include "tests/e2e/scripted_server.h"

#define SERIAL "--mode serial"

static struct host *server;

static json_object *expect_tool(const char *name) {
        json_object *call = expect_method(server, "tools/call");

        ASSERT_TEXT(get_json_string(call, "/params/name"), name);
        return call;
}

/*
 * The broker reads a client's lines in order, so the parse error for the next line proves that it has queued
 * the call.
 */
static int queue_call(struct host *host, const char *tool) {
        int id = host_start_call(host, tool, "{}");

        host_send(host, "barrier");
        ASSERT_ERROR(host_read_message(host), ERROR_PARSE);
        return id;
}

static void assert_processes_never_overlapped(void) {
        const char *first_exit = strstr(read_mock_log(), " exited");

        ASSERT_EQUAL(mock_list_servers().count, 2);
        cr_assert(first_exit && strstr(first_exit, " started"), "%s", read_mock_log());
}

SCRIPTED_SERVER_SUITE(serial);

Test(serial, call_waits_for_previous_call_of_any_client) {
        struct host *alice = host_connect_scripted(&server, "{}", SERIAL),
                    *bob = host_connect_scripted(&server, "{}", SERIAL);

        queue_call(alice, "first");
        queue_call(bob, "second");
        queue_call(alice, "third");
        for (const char *const *name = (const char *[]){ "first", "second", "third", nullptr }; *name;
             name++) {
                json_object *call = expect_tool(*name);

                ASSERT_NO_MESSAGE(server);
                host_respond(server, call, NO_CONTENT);
        }
}

Test(serial, queued_calls_are_scheduled_round_robin_between_clients) {
        struct host *alice = host_connect_scripted(&server, "{}", SERIAL),
                    *bob = host_connect_scripted(&server, "{}", SERIAL);
        struct buffer order = {};

        for (int i = 0; i < 8; i++)
                queue_call(alice, "a");
        for (int i = 0; i < 3; i++)
                queue_call(bob, "b");
        for (int i = 0; i < 11; i++)
                buffer_printf(
                        &order, "%s",
                        get_json_string(serve_request(server, "tools/call", NO_CONTENT), "/params/name"));
        ASSERT_CONTAINS(buffer_to_string(&order), "bababaaaa");
        buffer_deinit(&order);
}

Test(serial, call_timeout_bounds_wait_for_execution_lock) {
        struct host *first = host_connect("--mode serial -- mock_server");
        struct host *second = host_connect("--mode serial --call-timeout 100ms -- mock_server");

        start_blocked_call(first, "get_pid", "never");
        ASSERT_ERROR(host_call(second, "counter", "{}"), ERROR_WAIT_TIMEOUT);
        ASSERT_EQUAL(mock_log_count("counter"), 0);
}

Test(serial, hosts_with_different_handshakes_share_process) {
        host_connect_scripted(&server, "{}", SERIAL);
        host_connect_scripted(&server, "{'sampling':{}}", SERIAL);

        struct host *older = host_start(SERIAL " -- " SCRIPTED_SERVER);
        get_json_value(host_request_and_wait(older, "initialize",
                                             "{'protocolVersion':'2025-06-18','capabilities':{},"
                                             "'clientInfo':{'name':'another host','version':'9'}}"),
                       "/result");
        send_notification(older, "initialized", "{}");
        assert_no_pending_messages(older, server);
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(serial, client_with_different_roots_waits_for_process_exit) {
        struct host *alice = host_start(SERIAL " -- mock_server");
        struct host *bob = host_start(SERIAL " -- mock_server");

        host_initialize_with_root(alice, "file:///a");
        ASSERT_CONTAINS(get_response_text(host_call(alice, "roots", "{}")), "file:///a");
        host_initialize_with_root(bob, "file:///b");
        int running = host_start_call(alice, "get_pid", "{'after':'go'}");
        mock_wait_for_message("\"go\"");

        int waiting = host_start_call(bob, "roots", "{}");
        ASSERT_HOLDS_FOR(!host_has_response(bob, waiting) && mock_list_servers().count == 1,
                         NEGATIVE_CHECK_DURATION);
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(alice, running)), mock_wait_for_server(1));
        ASSERT_EQUAL(host_finish(alice), 0);
        ASSERT_CONTAINS(get_response_text(host_wait_for_response(bob, waiting)), "file:///b");
        assert_processes_never_overlapped();
}

Test(serial, client_of_other_era_waits_for_process_exit) {
        struct host *legacy = host_connect(SERIAL " -- mock_server --stop-after stop");
        struct host *modern = host_start_modern(SERIAL " -- mock_server --stop-after stop");

        pid_t keeper = process_get_parent(host_get_server_pid(legacy));
        int id = host_start_call(modern, "get_pid", "{}");
        process_stop(keeper); /* else it terminates the server 2 s after EOF */
        ASSERT_EQUAL(host_finish(legacy), 0);
        WAIT_UNTIL(mock_log_count("eof") == 1);
        ASSERT_NO_MESSAGE(modern);
        file_touch("stop");
        WAIT_UNTIL(mock_log_count("exited") == 1);
        process_signal(keeper, SIGCONT);
        ASSERT_TEXT(get_json_string(host_wait_for_response(modern, id), "/result/resultType"), "complete");
        assert_processes_never_overlapped();
}

Test(serial, discover_uses_running_era_without_second_process) {
        struct host *legacy = host_connect(SERIAL " -- mock_server");
        struct host *modern_host = host_start_modern(SERIAL " -- mock_server");

        host_get_server_pid(legacy);
        ASSERT_ERROR(host_request_and_wait(modern_host, "server/discover", "{}"), ERROR_METHOD_NOT_FOUND);
        ASSERT_EQUAL(mock_list_servers().count, 1);
}

Test(serial, spares_and_max_above_one_are_rejected) {
        ASSERT_CONTAINS(run_shell("mcpool run " SERIAL " --spares 1 -- mock_server").err, "spare");
        ASSERT_CONTAINS(run_shell("mcpool run " SERIAL " --max 2 -- mock_server").err, "max");
        ASSERT_EQUAL(COUNTER(start_count), 0);
}

Test(serial, cancellation_is_deferred_until_short_call_completes) {
        struct host *alice = host_connect_scripted(&server, "{}", SERIAL " --drain-timeout 1m");
        struct host *bob = host_connect_scripted(&server, "{}", SERIAL " --drain-timeout 1m");
        int cancelled = queue_call(alice, "write");
        json_object *call = expect_tool("write");

        host_cancel(alice, cancelled);
        int next = queue_call(bob, "next");
        ASSERT_NO_MESSAGE(server);
        host_respond(server, call, NO_CONTENT);
        host_respond(server, expect_tool("next"), NO_CONTENT);
        expect_response(bob, next);
        assert_no_pending_messages(alice, server);
}

Test(serial, drain_timeout_restarts_process_and_keeps_queued_call) {
        struct host *alice = host_connect(SERIAL " --drain-timeout 50ms -- mock_server --ignore-term");
        struct host *bob = host_connect(SERIAL " --drain-timeout 50ms -- mock_server --ignore-term");

        host_start_call(alice, "get_pid", "{'after':'never'}");
        mock_wait_for_message("never");
        int id = queue_call(bob, "get_pid");
        host_kill(alice);
        ASSERT_EQUAL(get_response_number(host_wait_for_response(bob, id)), mock_wait_for_server(2));
        ASSERT_EQUAL(mock_log_count("notifications/cancelled"), 1);
        assert_processes_never_overlapped();
}

Test(serial, cancelled_or_orphaned_queued_call_is_not_sent) {
        struct host *alice = host_connect_scripted(&server, "{}", SERIAL),
                    *bob = host_connect_scripted(&server, "{}", SERIAL);
        int running = queue_call(alice, "running");
        json_object *call = expect_tool("running");

        host_cancel(alice, queue_call(alice, "cancelled"));
        queue_call(bob, "orphaned");
        host_kill(bob);
        WAIT_UNTIL(count_leases() == 1);
        int last = queue_call(alice, "last");

        host_respond(server, call, NO_CONTENT);
        host_respond(server, expect_tool("last"), NO_CONTENT);
        expect_response(alice, running);
        expect_response(alice, last);
}

Test(serial, ping_does_not_wait_for_call_of_other_client) {
        struct host *alice = host_connect(SERIAL " -- mock_server");
        struct host *bob = host_connect(SERIAL " -- mock_server");

        host_start_call(alice, "get_pid", "{'after':'never'}");
        mock_wait_for_message("never");
        get_json_value(host_request_and_wait(bob, "ping", "{}"), "/result");
        file_touch("never");
}
