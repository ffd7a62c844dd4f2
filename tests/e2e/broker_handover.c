/* A dedicated server keeps running when its broker exits, and its shim's wait for a broker is bounded. */

#include "common/keeper.h"
#include "tests/e2e/scripted_server.h"

#define ON_STOP_OPTION "--on-stop 'echo $MCPOOL_SERVER_PID >>stopped'"

SANDBOX_SUITE(broker_handover);

static bool is_adopted_by_new_broker(pid_t old_broker, pid_t server) {
        const char *path = file_read("socket.segment");

        return strchr(path, '\n') && !strstr(path, format_string("/%d/fd", old_broker)) &&
               get_session_state(server) == SESSION_LEASED;
}

/* The long wait timeout keeps the shim from falling back to a direct relay on a slow machine. */
static struct host *connect_host(const char *options) {
        return host_connect("--wait-timeout 1m %s -- mock_server", options);
}

Test(broker_handover, broker_kill_preserves_state_and_in_flight_call) {
        pid_t broker = daemon_start("%s", "");
        struct host *host = connect_host("");
        pid_t server = host_get_server_pid(host);

        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        int id = start_blocked_call(host, "counter", "go");
        host_wait_until_broker_buffers_are_empty(host);
        daemon_kill(broker);
        WAIT_UNTIL(is_adopted_by_new_broker(broker, server));
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(host, id)), 2);
        ASSERT_EQUAL(mock_log_count("\"initialize\""), 1);
        ASSERT_EQUAL(host_finish(host), 0);
        ASSERT_EQUAL(host_count_unread(host), 0);
}

Test(broker_handover, next_broker_reports_server_crash_and_replays_handshake) {
        pid_t broker = daemon_start("%s", "");
        struct host *host = connect_host("");
        pid_t server = host_get_server_pid(host);
        int id = start_blocked_call(host, "counter", "never");

        host_wait_until_broker_buffers_are_empty(host);
        daemon_kill(broker);
        WAIT_UNTIL(is_adopted_by_new_broker(broker, server));
        process_signal(server, SIGKILL);
        ASSERT_ERROR(host_wait_for_response(host, id), ERROR_SESSION_LOST);
        ASSERT_CONTAINS(get_response_text(host_call(host, "handshake", "{}")), "\"test\"");
}

Test(broker_handover, configured_broker_adopts_running_server) {
        struct host *host = connect_host("");
        pid_t server = host_get_server_pid(host), broker = daemon_get_pid();
        int id = start_blocked_call(host, "counter", "go");

        file_write("servers.json", "{\"mcpServers\":{}}");
        daemon_start("--config servers.json");
        WAIT_UNTIL(is_adopted_by_new_broker(broker, server));
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(host, id)), 1);
        ASSERT_EQUAL(host_get_server_pid(host), server);
}

Test(broker_handover, shim_relays_directly_when_no_broker_can_start) {
        pid_t broker = daemon_start("%s", "");

        run_and_get_stdout("mkdir bin && cp \"$(command -v mcpool)\" \"$(command -v mock_server)\" bin");
        struct host *host =
                host_connect_script("PATH=$PWD/bin exec mcpool run --wait-timeout 1m -- mock_server");
        const char *text = repeat_string("0123456789", 100000);

        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        host_wait_until_broker_buffers_are_empty(host);
        daemon_kill(broker);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 2);
        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'%s'}", text)), text);
        ASSERT_CONTAINS(process_read_stderr(host->pid), "without the pool");
        ASSERT_EQUAL(host_finish(host), 0);
        ASSERT_EQUAL(mock_log_count("exited"), 1);
}

Test(broker_handover, broker_kill_with_buffered_bytes_reports_loss_and_restarts_server) {
        pid_t broker = daemon_start("%s", "");
        struct host *host = connect_host("");
        pid_t server = host_get_server_pid(host);
        int id = start_blocked_call(host, "counter", "never");

        host_write(host, SPAN("{\"jsonrpc\":\"2.0\",\"id\":77,"));
        host_wait_until_input_is_read(host);
        daemon_kill(broker);
        ASSERT_ERROR(host_wait_for_response(host, id), ERROR_BROKER_LOST);
        host_send(host, "'method':'tools/call','params':{'name':'counter'}}");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(host, 77)), 1);
        WAIT_UNTIL_EXITED(server);
}

Test(broker_handover, on_stop_command_runs_once_after_handover) {
        pid_t broker = daemon_start("%s", "");
        struct host *host = connect_host(ON_STOP_OPTION);
        pid_t server = host_get_server_pid(host);

        host_wait_until_broker_buffers_are_empty(host);
        daemon_kill(broker);
        WAIT_UNTIL(is_adopted_by_new_broker(broker, server));
        cr_assert_not(file_exists("stopped"));
        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(count_sessions() == 0 && file_read("stopped")[0]);
        ASSERT_TEXT(file_read("stopped"), format_string("%d\n", server));
}

Test(broker_handover, keeper_runs_on_stop_command_after_shim_and_broker_die) {
        pid_t broker = daemon_start("%s", "");
        struct host *host = connect_host(ON_STOP_OPTION);
        pid_t server = host_get_server_pid(host);

        process_stop(broker);
        host_kill(host);
        daemon_kill(broker);
        WAIT_UNTIL(strcmp(file_read("stopped"), format_string("%d\n", server)) == 0);
}

Test(broker_handover, direct_fallback_at_max_sessions_leaks_no_process) {
        daemon_start("--max-sessions 1");
        connect_host("");
        sandbox_use_default_broker_timeout();

        struct host *host = host_connect("-- sh -c 'setsid sleep 600 & echo $! >job.pid; exec mock_server'");
        pid_t server = host_get_server_pid(host);
        ASSERT_CONTAINS(process_read_stderr(host->pid), "--max-sessions");
        WAIT_UNTIL(count_leases() == 1);
        host_kill(host);
        WAIT_UNTIL_EXITED(server);
        WAIT_UNTIL_EXITED(file_wait_for_pid("job.pid"));
}

static void assert_server_finishes_after_eof(const char *command) {
        script_write("server", "mock_server\ntouch saving\nuntil [ -e go ]; do sleep 0.01; done\nexit 3");

        struct host *host = host_connect("-- ./server");
        host_get_server_pid(host);
        host_close_input(host);
        WAIT_UNTIL(file_exists("saving"));
        run_and_get_stdout("%s", command);
        ASSERT_HOLDS_FOR(process_is_alive(host->pid), KEEPER_GRACE_PERIOD + 500 * MILLISECOND);
        file_touch("go");
        ASSERT_EQUAL(process_wait(host->pid), 3);
}

Test(broker_handover, stop_waits_for_server_that_received_eof) {
        assert_server_finishes_after_eof("mcpool stop");
}

Test(broker_handover, restart_waits_for_server_that_received_eof) {
        assert_server_finishes_after_eof("mcpool restart server");
}

Test(broker_handover, server_exit_status_after_stop_reaches_host) {
        struct host *host = host_connect("-- sh -c 'mock_server; exit 3'");

        host_get_server_pid(host);
        run_and_get_stdout("mcpool stop");
        ASSERT_EQUAL(host_finish(host), 3);
}

Test(broker_handover, stop_is_reported_to_host_without_prior_call) {
        struct host *host = connect_host("");

        run_and_get_stdout("mcpool stop");
        ASSERT_ERROR(host_call(host, "counter", "{}"), ERROR_SESSION_LOST);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
}

Test(broker_handover, crashed_server_restarts_when_broker_is_at_max_sessions) {
        daemon_start("--max-sessions 1");
        struct host *host = connect_host("");

        ASSERT_ERROR(host_call(host, "crash", "{}"), ERROR_SESSION_LOST);
        host_get_server_pid(connect_host(""));
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
}

Test(broker_handover, sigterm_to_autostarted_broker_preserves_dedicated_server) {
        struct host *host = connect_host("");
        pid_t server = host_get_server_pid(host), broker = daemon_get_pid();

        process_signal(broker, SIGTERM);
        WAIT_UNTIL(is_adopted_by_new_broker(broker, server));
        ASSERT_EQUAL(host_get_server_pid(host), server);
}

Test(broker_handover, suspended_host_does_not_delay_stop) {
        pid_t broker = daemon_start("%s", "");
        struct host *host = connect_host("");

        process_stop(host->pid);
        ASSERT_EQUAL(daemon_stop(broker), 0);
}

Test(broker_handover, stop_fails_shim_in_raw_relay_mode) {
        pid_t broker = daemon_start("%s", "");
        struct host *host = host_start("--wait-timeout 1m -- sh -c 'cat >/dev/null'");

        host_send(host, "not JSON");
        WAIT_UNTIL(strstr(daemon_read_log(), "relaying bytes only"));
        ASSERT_EQUAL(daemon_stop(broker), 0);
        ASSERT_EQUAL(process_wait(host->pid), 1);
        ASSERT_CONTAINS(process_read_stderr(host->pid), "the broker was stopped");
}
