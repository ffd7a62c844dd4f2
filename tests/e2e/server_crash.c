/* A server crash gives its client one error, and no call runs twice. */

#include "tests/support/support.h"

DAEMON_SUITE(server_crash);

static const char *const modes[] = { "private", "reuse", "shared", "serial" };

Test(server_crash, call_fails_with_exit_status_and_stderr_and_next_call_succeeds) {
        for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
                struct host *host = host_connect("--mode %s -- mock_server", modes[i]);
                json_object *response = host_call(host, "crash", "{'status':42,'text':'out of memory'}");

                ASSERT_ERROR(response, ERROR_SESSION_LOST);
                ASSERT_CONTAINS(get_error_message(response), "42");
                ASSERT_CONTAINS(get_error_message(response), "out of memory");
                ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
                ASSERT_EQUAL(host_finish(host), 0);
        }
}

Test(server_crash, handshake_is_replayed_without_second_response_to_host) {
        struct host *host = host_start("-- mock_server");
        const char *first_params;

        host_initialize(host, "{'sampling':{}}");
        first_params = get_response_text(host_call(host, "handshake", "{}"));
        ASSERT_ERROR(host_call(host, "crash", "{}"), ERROR_SESSION_LOST);
        ASSERT_TEXT(get_response_text(host_call(host, "handshake", "{}")), first_params);
        ASSERT_EQUAL(mock_log_count_for_server(mock_wait_for_server(2), "notifications/initialized"), 1);
        while (host_count_unread(host) > 0)
                get_json_value(host_read_message(host), "/method");
}

Test(server_crash, each_in_flight_call_fails_once) {
        struct host *host = host_connect("-- mock_server");
        int ids[] = { start_blocked_call(host, "counter", "never"),
                      start_blocked_call(host, "counter", "never") };

        process_signal(host_get_server_pid(host), SIGKILL);
        for (size_t i = 0; i < ARRAY_SIZE(ids); i++)
                ASSERT_ERROR(host_wait_for_response(host, ids[i]), ERROR_SESSION_LOST);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        cr_assert_not(host_has_response(host, ids[0]) || host_has_response(host, ids[1]));
}

Test(server_crash, call_with_unknown_outcome_is_not_resent) {
        for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
                struct host *host = host_connect("--mode %s -- mock_server", modes[i]);
                json_object *response = host_call(host, "commit_then_crash", "{}");

                ASSERT_ERROR(response, ERROR_SESSION_LOST);
                ASSERT_CONTAINS(get_error_message(response), "outcome of this request is unknown");
                host_get_server_pid(host);
                ASSERT_EQUAL(mock_log_count("committed"), i + 1);
        }
}

Test(server_crash, crash_between_calls_is_reported_on_next_stateful_request) {
        for (size_t i = 0; i < 2; i++) {
                struct host *host = host_connect("--mode %s -- mock_server", modes[i]);
                pid_t server = host_get_server_pid(host);

                WAIT_UNTIL(get_session_state(server) == SESSION_LEASED);
                process_signal(server, SIGKILL);
                WAIT_UNTIL(get_session_state(server) == SESSION_FREE);
                get_json_value(host_request_and_wait(host, "ping", "{}"), "/result");
                get_json_value(host_request_and_wait(host, "tools/list", "{}"), "/result/tools");
                ASSERT_ERROR(host_call(host, "counter", "{}"), ERROR_SESSION_LOST);
                ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        }
}

Test(server_crash, crash_is_not_reported_to_client_without_state) {
        static const char *const options[] = { "--mode reuse", "--park-after 10m" };

        for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
                struct host *host = host_connect("%s -- mock_server", options[i]);
                pid_t server = mock_wait_for_server(mock_list_servers().count);

                host_request_and_wait(host, "tools/list", "{}");
                WAIT_UNTIL(get_session_state(server) == SESSION_LEASED);
                process_signal(server, SIGKILL);
                WAIT_UNTIL(get_session_state(server) == SESSION_FREE);
                ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        }
}

Test(server_crash, crash_of_dedicated_server_is_reported_after_list_only) {
        struct host *host = host_connect("-- mock_server");

        host_request_and_wait(host, "tools/list", "{}");
        process_signal(mock_wait_for_server(1), SIGKILL);
        WAIT_UNTIL(count_sessions() == 0);
        ASSERT_ERROR(host_call(host, "counter", "{}"), ERROR_SESSION_LOST);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
}

Test(server_crash, server_that_closes_stdout_is_reported_lost_and_terminated) {
        struct host *host = host_connect("-- mock_server --ignore-eof");
        pid_t server = host_get_server_pid(host);

        ASSERT_ERROR(host_call(host, "close_stdout", "{}"), ERROR_SESSION_LOST);
        cr_assert_neq(host_get_server_pid(host), server);
        WAIT_UNTIL_EXITED(server);
}

Test(server_crash, crash_is_detected_while_child_keeps_stdout_open) {
        struct host *host = host_connect("-- sh -c 'sleep 600 & exec mock_server'");

        ASSERT_ERROR(host_call(host, "crash", "{}"), ERROR_SESSION_LOST);
}

Test(server_crash, response_written_before_crash_is_delivered) {
        struct host *host = host_connect("-- mock_server");
        int last = host_start_call(host, "echo", "{'text':'x','times':300000}");

        host_start_call(host, "crash", "{}");
        ASSERT_EQUAL(strlen(get_response_text(host_wait_for_response(host, last))), 300000);
}

Test(server_crash, server_exit_during_response_reports_session_loss) {
        script_write("server", "read -r line; printf '{\"jsonrpc\":\"2.0\",\"id\":1,\"result\":{'; exit 3");

        json_object *response = host_call(host_start("--mode reuse -- ./server"), "any", "{}");
        ASSERT_ERROR(response, ERROR_SESSION_LOST);
        ASSERT_CONTAINS(get_error_message(response), "status 3");
}

/* Asserts only a lower bound on the elapsed time, so a slow machine cannot cause a failure. */
static void assert_crash_loop_backs_off(const char *options) {
        struct host *host = host_connect("%s -- mock_server --fail-while broken", options);
        uint64_t start = get_monotonic_time();

        file_touch("broken");
        ASSERT_ERROR(host_call(host, "crash", "{}"), ERROR_SESSION_LOST);
        for (int attempt = 0; attempt < 3; attempt++) {
                json_object *response = host_call(host, "counter", "{}");

                ASSERT_ERROR(response, ERROR_START_FAILED);
                ASSERT_CONTAINS(get_error_message(response), "simulated start failure");
        }
        CHECK_SYSCALL(unlink("broken") == 0);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        cr_assert_geq(get_monotonic_time() - start, (200 + 400 + 800) * MILLISECOND);
        ASSERT_EQUAL(mock_list_servers().count, 5);
}

Test(server_crash, crash_loop_backs_off_and_queues_call_default) {
        assert_crash_loop_backs_off("");
}

Test(server_crash, crash_loop_backs_off_and_queues_call_reuse) {
        assert_crash_loop_backs_off("--mode reuse");
}

Test(server_crash, failing_spares_are_restarted_with_backoff) {
        uint64_t start = get_monotonic_time();

        file_touch("broken");
        ASSERT_ERROR(host_initialize(host_start("--spares 2 -- mock_server --fail-while broken"), "{}"),
                     ERROR_START_FAILED);
        ASSERT_HOLDS_FOR(COUNTER(start_count) <= 3 + 3 * (get_monotonic_time() - start) / (200 * MILLISECOND),
                         SECOND);
}
