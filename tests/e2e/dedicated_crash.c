/*
 * The responses that the broker generates for a dedicated server: after a crash, a restart or a call timeout.
 */

#include "tests/e2e/scripted_server.h"

SCRIPTED_SERVER_SUITE(dedicated_crash);

#define ELICITATION "{'jsonrpc':'2.0','id':5,'method':'elicitation/create','params':{}}"

static void kill_scripted_server(struct host *server) {
        process_signal(server->pid, SIGKILL);
        WAIT_UNTIL(count_sessions() == 0);
}

/* Starts the next server with tools/list, which needs a server but is not a stateful request. */
static struct host *restart_scripted_server(struct host *host) {
        int id = host_request(host, "tools/list", "{}");
        struct host *server = scripted_server_accept();

        scripted_server_complete_handshake(server, SCRIPTED_SERVER_CAPABILITIES);
        ASSERT_EQUAL(get_json_integer(serve_request(server, "tools/list", "{'tools':[]}"), "/id"), id);
        expect_response(host, id);
        return server;
}

Test(dedicated_crash, restarted_server_receives_unmodified_bytes) {
        const char *request =
                " {'id':'a', 'id':'b','method':'x/y','params':{'text':'caf\xe9'},'jsonrpc':'2.0'}\r";
        struct host *server = nullptr, *host = host_connect_scripted(&server, "{}", "");

        kill_scripted_server(server);
        ASSERT_ERROR(host_call(host, "any", "{}"), ERROR_SESSION_LOST);
        server = restart_scripted_server(host);
        host_send(host, "%s", request);
        ASSERT_LINE(host_read_message(server), "%s", request);
}

Test(dedicated_crash, response_with_equivalent_id_completes_request) {
        struct host *server = nullptr, *host = host_connect_scripted(&server, "{}", "");
        int completed_id = host_start_call(host, "first", "{}"),
            pending_id = host_start_call(host, "second", "{}");

        expect_method(server, "tools/call");
        expect_method(server, "tools/call");
        host_send(server, "{'jsonrpc':'2.0','id':'%d','result':{}}", completed_id);
        ASSERT_LINE(host_read_message(host), "{'jsonrpc':'2.0','id':'%d','result':{}}", completed_id);
        kill_scripted_server(server);
        ASSERT_ERROR(expect_response(host, pending_id), ERROR_SESSION_LOST);
        restart_scripted_server(host);
}

Test(dedicated_crash, cancelled_request_gets_no_error) {
        struct host *server = nullptr, *host = host_connect_scripted(&server, "{}", "");

        host_cancel(host, host_start_call(host, "slow", "{}"));
        expect_method(server, "tools/call");
        expect_method(server, "notifications/cancelled");
        kill_scripted_server(server);
        restart_scripted_server(host);
}

Test(dedicated_crash, each_batch_request_gets_error) {
        struct host *server = nullptr, *host = host_connect_scripted(&server, "{}", "");

        host_send(host, "[" CALL_LINE("8", "a", "{}") "," CALL_LINE("9", "b", "{}") "]");
        ASSERT_EQUAL(get_array_length(host_read_message(server), ""), 2);
        kill_scripted_server(server);
        ASSERT_ERROR(expect_response(host, 8), ERROR_SESSION_LOST);
        ASSERT_ERROR(expect_response(host, 9), ERROR_SESSION_LOST);
}

Test(dedicated_crash, response_to_crashed_server_request_is_dropped) {
        struct host *server = nullptr, *host = host_connect_scripted(&server, "{'elicitation':{}}", "");

        host_send(server, ELICITATION);
        json_object *old_request = expect_method(host, "elicitation/create");
        kill_scripted_server(server);
        expect_method(host, "notifications/cancelled");
        ASSERT_ERROR(host_call(host, "any", "{}"), ERROR_SESSION_LOST);
        server = restart_scripted_server(host);

        host_send(server, ELICITATION);
        json_object *new_request = expect_method(host, "elicitation/create");
        host_respond(host, old_request, "{'action':'accept'}");
        host_respond(host, new_request, "{'action':'decline'}");
        ASSERT_TEXT(get_json_string(expect_response(server, 5), "/result/action"), "decline");
}

Test(dedicated_crash, truncated_response_is_terminated_before_error) {
        script_write("server", "read -r line; printf '{\"jsonrpc\":\"2.0\",\"id\":1,\"result\":{'; exit 3");
        file_write("request", "%s\n", replace_single_quotes(format_string(CALL_LINE("1", "any", "{}"))));
        run_shell("{ cat request; until grep -qs error out; do sleep 0.01; done; } | mcpool run -- ./server "
                  ">out");

        const char *second_line = strchr(file_read("out"), '\n') + 1;
        ASSERT_EQUAL(second_line[-2], '{');
        ASSERT_ERROR(parse_json(second_line), ERROR_SESSION_LOST);
}

Test(dedicated_crash, failed_start_fails_handshake_and_propagates_exit_status) {
        struct host *host = host_start("-- sh -c 'read -r line; echo no API key >&2; exit 42'");
        json_object *response = host_initialize(host, "{}");

        ASSERT_ERROR(response, ERROR_START_FAILED);
        ASSERT_CONTAINS(get_error_message(response), "no API key");
        ASSERT_EQUAL(process_wait(host->pid), 42);
        ASSERT_TEXT(process_read_stderr(host->pid), "no API key\n");
}

Test(dedicated_crash, failed_start_ends_shim_without_host_input) {
        ASSERT_EQUAL(process_wait(host_start("-- sh -c 'exit 42'")->pid), 42);
}

Test(dedicated_crash, clean_exit_without_in_flight_request_is_not_crash) {
        struct host *host = host_start("-- sh -c 'head -n 1 | mock_server'");

        get_json_value(host_wait_for_response(host, host_start_initialize(host, "{}")), "/result");
        cr_assert_null(host_read_message(host));
        ASSERT_EQUAL(process_wait(host->pid), 0);
}

Test(dedicated_crash, server_that_exits_on_discover_restarts_for_handshake) {
        struct host *host = host_start_modern("-- mock_server --era legacy --discover exit");

        get_json_value(host_request_and_wait(host, "server/discover", "{}"), "/error");
        host->meta = nullptr;
        get_json_value(host_initialize(host, "{}"), "/result");
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
}

Test(dedicated_crash, raw_relay_ends_when_server_exits) {
        struct host *host = host_connect("-- mock_server");

        host_send(host, "not JSON");
        cr_assert_null(host_read_message(host));
        ASSERT_EQUAL(process_wait(host->pid), 65);
        WAIT_UNTIL(strstr(daemon_read_log(), "relaying bytes only"));
}

Test(dedicated_crash, late_response_to_timed_out_call_is_dropped) {
        struct host *server = nullptr, *host = host_connect_scripted(&server, "{}", "--call-timeout 2s");
        int id = host_start_call(host, "slow", "{}");
        json_object *request = expect_method(server, "tools/call");

        ASSERT_ERROR(expect_response(host, id), ERROR_CALL_TIMEOUT);
        ASSERT_EQUAL(get_json_integer(expect_method(server, "notifications/cancelled"), "/params/requestId"),
                     id);
        host_respond(server, request, NO_CONTENT);
        send_notification(server, "message", "{}");
        expect_method(host, "notifications/message");
}

Test(dedicated_crash, response_after_the_drain_timeout_is_dropped) {
        static const char *const methods[] = { "tools/list", "tools/call" };
        struct host *server = nullptr,
                    *host = host_connect_scripted(&server, "{}", "--call-timeout 2s --drain-timeout 0s");

        for (size_t i = 0; i < ARRAY_SIZE(methods); i++) {
                int id = host_request(host, methods[i], "{}");
                json_object *request = expect_method(server, methods[i]);

                ASSERT_ERROR(expect_response(host, id), ERROR_CALL_TIMEOUT);
                expect_method(server, "notifications/cancelled");
                host_respond(server, request, NO_CONTENT);
                send_notification(server, "message", "{}");
                expect_method(host, "notifications/message");
        }
}

Test(dedicated_crash, detached_descendants_are_terminated_unless_keep_detached) {
        static const char *const modes[] = { "private", "reuse" };

        for (size_t i = 0; i < 2 * ARRAY_SIZE(modes); i++) {
                bool is_kept = i % 2;
                struct host *host = host_connect("--mode %s %s -- mock_server", modes[i / 2],
                                                 is_kept ? "--keep-detached" : "");
                pid_t grandchild = get_response_number(host_call(host, "grandchild", "{}"));

                WAIT_UNTIL(getsid(grandchild) == grandchild);
                ASSERT_ERROR(host_call(host, "crash", "{}"), ERROR_SESSION_LOST);
                WAIT_UNTIL(count_sessions() == 0);
                ASSERT_EQUAL(process_is_alive(grandchild), is_kept);
                if (is_kept)
                        process_signal(grandchild, SIGKILL);
                else
                        WAIT_UNTIL(strstr(daemon_read_log(),
                                          format_string("terminated process %d,", grandchild)));
        }
}

Test(dedicated_crash, server_keeps_running_after_launcher_exits) {
        struct host *host = host_start("-- sh -c 'exec 3<&0; mock_server <&3 &'");

        ASSERT_EQUAL(process_wait(host->pid), 0);
        get_json_value(host_initialize(host, "{}"), "/result");
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(count_alive(mock_list_servers()) == 0 && count_sessions() == 0);
}

Test(dedicated_crash, launcher_child_receives_buffered_input) {
        script_write("launcher",
                     "exec 3<&0; setsid sh -c 'until [ -e read ]; do sleep 0.01; done; wc -c >count' <&3 &\n"
                     "until [ -e exit ]; do sleep 0.01; done");
        struct host *host = host_start("-- ./launcher");
        const char *padding = repeat_string("x", 150 * KIB);

        host_send(host, "'%s'", padding);
        host_wait_until_input_is_read(host);

        pid_t launcher = (pid_t)daemon_get_segment()->sessions[1].pid;
        file_touch("exit");
        WAIT_UNTIL_EXITED(launcher);
        file_touch("read");
        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(strchr(file_read("count"), '\n'));
        ASSERT_EQUAL(strtol(file_read("count"), nullptr, 10), strlen(padding) + 3);
}

Test(dedicated_crash, crash_after_ignored_signal_is_reported) {
        struct host *host = host_connect("-- sh -c \"trap '' USR1; exec mock_server\"");
        pid_t server = host_get_server_pid(host);

        process_signal(host->pid, SIGUSR1);
        int id = start_blocked_call(host, "counter", "never");
        process_signal(server, SIGKILL);
        ASSERT_ERROR(host_wait_for_response(host, id), ERROR_SESSION_LOST);
}

Test(dedicated_crash, partially_read_request_is_not_resent) {
        struct host *server = nullptr, *host = host_connect_scripted(&server, "{}", "");
        int earlier_id = host_start_call(host, "earlier", "{}");

        expect_method(server, "tools/call");
        host_write(host,
                   span_from_string(replace_single_quotes(format_string(CALL_LINE("77", "write", "{}")))));
        WAIT_UNTIL(fd_is_ready(server->output, POLLIN));
        kill_scripted_server(server);
        ASSERT_ERROR(expect_response(host, earlier_id), ERROR_SESSION_LOST);
        host_write(host, SPAN("\n"));
        ASSERT_CONTAINS(get_error_message(expect_response(host, 77)), "outcome of this request is unknown");
        restart_scripted_server(host);
}

Test(dedicated_crash, buffered_output_is_flushed_on_switch_to_raw_relay) {
        struct host *host = host_start("-- sh -c 'printf READY; touch prompted; cat >/dev/null'");

        WAIT_UNTIL(file_exists("prompted"));
        host_send(host, "not JSON");
        WAIT_UNTIL(fd_is_ready(host->output, POLLIN));
}
