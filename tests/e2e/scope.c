/* A scope keeps one session across connections, isolated from other scopes. */

#include <mcpool.h>

#include "tests/e2e/scripted_server.h"

DAEMON_SUITE(scope);

#define SCOPED_SERVER "--scope run -- mock_server"

static int call_counter(const char *arguments) {
        return get_response_number(host_call_once(arguments, "counter"));
}

static pid_t get_server_pid(const char *arguments) {
        return get_response_number(host_call_once(arguments, "get_pid"));
}

static void assert_loss_is_reported_once(const char *arguments, const char *expected_message) {
        struct host *host = host_connect("%s", arguments);
        json_object *response;

        get_json_value(host_request_and_wait(host, "ping", "{}"), "/result");
        get_json_value(host_request_and_wait(host, "tools/list", "{}"), "/result/tools");
        response = host_call(host, "counter", "{}");
        ASSERT_ERROR(response, ERROR_SCOPE_LOST);
        ASSERT_CONTAINS(get_error_message(response), expected_message);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
}

Test(scope, state_persists_across_connections_with_one_handshake) {
        for (int i = 1; i <= 5; i++)
                ASSERT_EQUAL(call_counter(SCOPED_SERVER), i);
        ASSERT_CONTAINS(run_and_get_stdout("mcpool call --scope run counter -- mock_server"), "6");
        ASSERT_EQUAL(mock_list_servers().count, 1);
        ASSERT_EQUAL(mock_log_count("\"initialize\""), 1);
        WAIT_UNTIL(count_sessions_in(SESSION_HELD) == 1);
}

Test(scope, session_is_isolated_from_other_scopes_keys_and_clients) {
        ASSERT_EQUAL(call_counter(SCOPED_SERVER), 1);
        ASSERT_EQUAL(call_counter("--scope other -- mock_server"), 1);
        ASSERT_EQUAL(call_counter("--tenant other " SCOPED_SERVER), 1);
        ASSERT_EQUAL(call_counter(SCOPED_SERVER " other"), 1);
        ASSERT_EQUAL(call_counter("-- mock_server"), 1);
        ASSERT_EQUAL(call_counter("--mode reuse -- mock_server"), 1);
        ASSERT_EQUAL(call_counter(SCOPED_SERVER), 2);
}

Test(scope, unscoped_connection_gets_new_session_closed_on_disconnect) {
        for (int i = 1; i <= 3; i++)
                ASSERT_EQUAL(call_counter("-- mock_server"), 1);
        WAIT_UNTIL(mock_log_count("exited") == 3 && count_sessions() == 0);
}

Test(scope, second_connection_waits_for_first_to_disconnect) {
        struct host *first = host_connect(SCOPED_SERVER), *second = host_start(SCOPED_SERVER);
        int id = host_start_initialize(second, "{}");

        WAIT_UNTIL(count_waiters() == 1);
        ASSERT_EQUAL(get_response_number(host_call(first, "counter", "{}")), 1);
        cr_assert_not(host_has_response(second, id));
        ASSERT_EQUAL(host_finish(first), 0);

        host_wait_for_response(second, id);
        host_send(second, INITIALIZED_LINE);
        ASSERT_EQUAL(get_response_number(host_call(second, "counter", "{}")), 2);
}

Test(scope, second_connection_fails_at_wait_timeout) {
        host_connect(SCOPED_SERVER);
        ASSERT_ERROR(host_initialize(host_start("--wait-timeout 100ms " SCOPED_SERVER), "{}"),
                     ERROR_WAIT_TIMEOUT);
        ASSERT_EQUAL(mock_list_servers().count, 1);
}

Test(scope, connection_with_different_roots_is_rejected) {
        const char *uris[] = { "file:///a", "file:///b", "file:///a" };

        for (size_t i = 0; i < ARRAY_SIZE(uris); i++) {
                struct host *host = host_start_handshake("{'roots':{}}", "--scope run -- mock_server");
                int id = host_start_call(host, "roots", "{}");
                const char *roots = format_string("{'roots':[{'uri':'%s'}]}", uris[i]);
                json_object *message;

                while (!has_json_value(message = host_read_message(host), "/id") ||
                       has_json_value(message, "/method") || get_json_integer(message, "/id") != id)
                        if (has_json_value(message, "/method"))
                                host_respond(host, message, roots);
                if (i == 1)
                        ASSERT_ERROR(message, ERROR_REFUSED);
                else
                        ASSERT_CONTAINS(get_response_text(message), uris[i]);
                host_finish(host);
        }
}

Test(scope, concurrent_first_connections_start_one_process) {
        pid_t clients = process_start("for i in $(seq 12); do mcpool call counter " SCOPED_SERVER
                                      " --start-after go & done; wait");

        WAIT_UNTIL(count_leases() == 12);
        process_wait_until_quiescent();
        file_touch("go");
        ASSERT_EQUAL(process_wait(clients), 0);
        ASSERT_EQUAL(call_counter(SCOPED_SERVER " --start-after go"), 13);
        ASSERT_EQUAL(mock_list_servers().count, 1);
}

Test(scope, session_survives_client_kill_between_calls) {
        struct host *host = host_connect(SCOPED_SERVER);

        host_call(host, "counter", "{}");
        host_kill(host);
        ASSERT_EQUAL(call_counter(SCOPED_SERVER), 2);
}

Test(scope, session_survives_abandoned_call_that_completes) {
        struct host *host = host_connect("--drain-timeout 2m " SCOPED_SERVER);

        start_blocked_call(host, "counter", "go");
        host_kill(host);
        WAIT_UNTIL(count_sessions_in(SESSION_DRAINING) == 1);
        file_touch("go");
        ASSERT_EQUAL(call_counter(SCOPED_SERVER), 2);
}

Test(scope, session_is_lost_when_abandoned_call_times_out) {
        struct host *host = host_connect("--drain-timeout 100ms " SCOPED_SERVER);

        start_blocked_call(host, "counter", "never");
        host_kill(host);
        assert_loss_is_reported_once(SCOPED_SERVER, "call");
}

Test(scope, server_death_is_reported_once) {
        process_signal(get_server_pid(SCOPED_SERVER), SIGKILL);
        WAIT_UNTIL(count_sessions() == 0);
        assert_loss_is_reported_once(SCOPED_SERVER, "the server died");
}

/* The keeper is suspended, so the connection precedes its report of the server's exit. */
Test(scope, dead_server_is_not_granted_to_next_connection) {
        pid_t server = get_server_pid(SCOPED_SERVER);

        WAIT_UNTIL(get_session_state(server) == SESSION_HELD);
        pid_t keeper = keeper_suspend(server);
        process_signal(server, SIGKILL);
        WAIT_UNTIL_EXITED(server);
        assert_loss_is_reported_once(SCOPED_SERVER, "was not sent");
        process_signal(keeper, SIGCONT);
}

Test(scope, server_death_during_call_is_reported_only_on_that_call) {
        ASSERT_ERROR(host_call_once(SCOPED_SERVER, "crash"), ERROR_SCOPE_LOST);
        ASSERT_EQUAL(call_counter(SCOPED_SERVER), 1);
}

Test(scope, connection_without_call_does_not_consume_loss_report) {
        process_signal(get_server_pid(SCOPED_SERVER), SIGKILL);
        WAIT_UNTIL(count_sessions() == 0);
        run_and_get_stdout("mcpool tools " SCOPED_SERVER);
        assert_loss_is_reported_once(SCOPED_SERVER, "the server died");
}

Test(scope, expiry_is_reported_once) {
        pid_t server = get_server_pid("--idle-timeout 100ms " SCOPED_SERVER);

        WAIT_UNTIL_EXITED(server);
        /* The pending loss report must survive the removal of the pool. */
        ASSERT_HOLDS_FOR(count_sessions_in(SESSION_HELD) == 0, 500 * MILLISECOND);
        assert_loss_is_reported_once(SCOPED_SERVER, "idle");
}

Test(scope, broker_kill_is_reported_once) {
        get_server_pid(SCOPED_SERVER);
        daemon_kill(daemon_get_pid());
        daemon_start("%s", "");
        assert_loss_is_reported_once(SCOPED_SERVER, "broker");
}

Test(scope, broker_stop_is_reported_once_except_for_ended_scope) {
        get_server_pid(SCOPED_SERVER);
        get_server_pid("--scope ended -- mock_server");
        run_and_get_stdout("mcpool end ended");
        ASSERT_EQUAL(daemon_stop(daemon_get_pid()), 0);
        daemon_start("%s", "");
        assert_loss_is_reported_once(SCOPED_SERVER, "broker");
        ASSERT_EQUAL(call_counter("--scope ended -- mock_server"), 1);
}

Test(scope, session_does_not_expire_while_client_is_connected) {
        struct host *host = host_connect("--idle-timeout 100ms " SCOPED_SERVER);
        pid_t server = host_get_server_pid(host);

        WAIT_UNTIL(get_session_state(server) == SESSION_LEASED);
        ASSERT_HOLDS_FOR(get_session_state(server) == SESSION_LEASED, 1500 * MILLISECOND);
        ASSERT_EQUAL(host_get_server_pid(host), server);
}

Test(scope, max_lifetime_closes_session) {
        pid_t server = get_server_pid("--max-lifetime 200ms " SCOPED_SERVER);

        WAIT_UNTIL_EXITED(server);
        assert_loss_is_reported_once(SCOPED_SERVER, "lifetime");
}

Test(scope, end_closes_only_sessions_of_scope_under_every_key) {
        pid_t a = get_server_pid(SCOPED_SERVER), b = get_server_pid(SCOPED_SERVER " b"),
              other = get_server_pid("--scope run2 -- mock_server");

        run_and_get_stdout("mcpool end run");
        WAIT_UNTIL(!process_is_alive(a) && !process_is_alive(b));
        ASSERT_EQUAL(get_server_pid("--scope run2 -- mock_server"), other);
        ASSERT_EQUAL(call_counter(SCOPED_SERVER), 1);
}

Test(scope, name_is_reusable_immediately_after_end) {
        for (int i = 0; i < 10; i++) {
                ASSERT_EQUAL(call_counter(SCOPED_SERVER), 1);
                run_and_get_stdout("mcpool end run");
        }
}

Test(scope, end_fails_in_flight_call) {
        struct host *host = host_connect(SCOPED_SERVER);
        int id = start_blocked_call(host, "get_pid", "never");

        run_and_get_stdout("mcpool end run");
        ASSERT_ERROR(host_wait_for_response(host, id), ERROR_SCOPE_LOST);
        WAIT_UNTIL_EXITED(mock_wait_for_server(1));
}

Test(scope, library_ends_scope) {
        pid_t server = get_server_pid(SCOPED_SERVER);
        struct mcpool *pool;

        CHECK_SYSCALL(mcpool_connect(&pool, nullptr) == MCPOOL_OK);
        ASSERT_EQUAL(mcpool_end_scope(pool, "no-such-run", WAIT_TIMEOUT_MS), 0);
        ASSERT_EQUAL(mcpool_end_scope(pool, "run", WAIT_TIMEOUT_MS), 1);
        WAIT_UNTIL_EXITED(server);
        mcpool_disconnect(pool);
}

Test(scope, scope_ends_when_owner_exits) {
        pid_t owner = process_start("exec sleep 600");
        pid_t server = get_server_pid(format_string("--scope-owner %d " SCOPED_SERVER, owner));

        ASSERT_EQUAL(get_server_pid(SCOPED_SERVER), server);
        process_signal(owner, SIGKILL);
        WAIT_UNTIL_EXITED(server);
        WAIT_UNTIL(COUNTER(close_count[CLOSE_SCOPE_ENDED]) == 1);
}

Test(scope, waiting_connection_gets_loss_error_when_owner_exits) {
        pid_t owner = process_start("exec sleep 600");
        struct host *first = host_connect("--scope run --scope-owner %d -- mock_server", owner);
        pid_t server = host_get_server_pid(first);
        struct host *second =
                host_start_handshake("{}", "--scope run --scope-owner %d -- mock_server", owner);

        WAIT_UNTIL(count_waiters() == 1);
        process_signal(owner, SIGKILL);
        WAIT_UNTIL_EXITED(server);
        host_finish(first);
        ASSERT_ERROR(host_call(second, "counter", "{}"), ERROR_SCOPE_LOST);
        server = host_get_server_pid(second);
        host_finish(second);
        WAIT_UNTIL_EXITED(server);
}

Test(scope, exited_owner_is_rejected) {
        struct shell_result result =
                run_shell("mcpool call --scope run --scope-owner $(sh -c 'echo $$') get_pid -- mock_server");

        cr_assert_neq(result.status, 0);
        ASSERT_CONTAINS(result.err, "owner");
        ASSERT_EQUAL(mock_list_servers().count, 0);
}

/* Opens the scope with an idle timeout of 2 s and ends it. Returns false if the timeout expired first. */
static bool try_end_before_idle_timeout(pid_t owner) {
        uint64_t timeout_count = COUNTER(close_count[CLOSE_IDLE_TIMEOUT]);

        get_server_pid(format_string("--scope-owner %d --idle-timeout 2s " SCOPED_SERVER, owner));
        run_and_get_stdout("mcpool end run");
        return COUNTER(close_count[CLOSE_IDLE_TIMEOUT]) == timeout_count;
}

Test(scope, timer_and_owner_of_ended_scope_do_not_end_successor) {
        pid_t owner = process_start("exec sleep 600"), successor;

        WAIT_UNTIL(try_end_before_idle_timeout(owner));
        successor = get_server_pid("--idle-timeout 5m " SCOPED_SERVER);
        process_signal(owner, SIGKILL);
        ASSERT_HOLDS_FOR(process_is_alive(successor), 3 * SECOND);
}

/* Opens five scopes, and ends each in a different way. */
static void close_scopes_for_every_reason(int round) {
        pid_t owner = process_start("exec sleep 600");
        const char *options = format_string("--tenant %d --scope-owner %d", round, getpid());

        get_server_pid(format_string("%s --scope ended -- mock_server", options));
        get_server_pid(format_string(
                "%s --scope failing --on-stop 'rm ok || ! touch ok' -- mock_server --ignore-eof", options));
        get_server_pid(format_string("%s --scope expired --idle-timeout 50ms -- mock_server", options));
        process_signal(get_server_pid(format_string("%s --scope crashed -- mock_server", options)), SIGKILL);
        get_server_pid(
                format_string("--tenant %d --scope-owner %d --scope orphaned -- mock_server", round, owner));
        process_signal(owner, SIGKILL);
        run_and_get_stdout("mcpool end ended && mcpool end failing");
        WAIT_UNTIL(count_sessions() == 0 && count_clients() == 0);
        /* --on-stop succeeds at its second attempt. */
        WAIT_UNTIL(daemon_get_segment()->completed_teardown_count == (uint64_t)round + 1);
}

Test(scope, every_close_reason_frees_descriptors) {
        int fd_count;

        close_scopes_for_every_reason(0);
        fd_count = process_count_fds(daemon_get_pid());
        for (int round = 1; round <= 3; round++)
                close_scopes_for_every_reason(round);
        WAIT_UNTIL(process_count_fds(daemon_get_pid()) <= fd_count);
}
