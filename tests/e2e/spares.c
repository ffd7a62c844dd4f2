/* Sessions that --spares starts before a client needs them. */

#include "tests/support/support.h"

DAEMON_SUITE(spares);

#define SERVER_WITH_SPARE "--spares 1 -- ./server"

static void write_server(const char *version) {
        script_write("server", "VERSION=%s exec mock_server", version);
}

static const char *get_server_version(struct host *host) {
        return get_response_text(host_call(host, "env", "{'name':'VERSION'}"));
}

static pid_t wait_for_spare(void) {
        pid_t spare = mock_wait_for_server(2);

        WAIT_UNTIL(count_sessions_in(SESSION_SPARE) == 1);
        return spare;
}

Test(spares, no_spare_starts_by_default) {
        host_call_once("-- mock_server", "get_pid");
        WAIT_UNTIL(count_sessions() == 0);
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(spares, spare_receives_next_client_handshake_and_is_replaced) {
        struct host *host;
        pid_t spare;

        write_server("first");
        host_call_once(SERVER_WITH_SPARE, "counter");
        spare = wait_for_spare();
        ASSERT_EQUAL(mock_log_count_for_server(spare, "received"), 0);

        host = host_start(SERVER_WITH_SPARE);
        host_initialize(host, "{'sampling':{}}");
        ASSERT_EQUAL(host_get_server_pid(host), spare);
        ASSERT_CONTAINS(get_response_text(host_call(host, "handshake", "{}")), "sampling");
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        WAIT_UNTIL(get_session_state(mock_wait_for_server(3)) == SESSION_SPARE);

        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL_EXITED(spare);
}

Test(spares, spare_count_matches_option) {
        host_call_once("--spares 3 -- mock_server", "get_pid");
        WAIT_UNTIL(count_sessions_in(SESSION_SPARE) == 3 && count_sessions() == 3);
        ASSERT_HOLDS_FOR(COUNTER(start_count) <= 4, 300 * MILLISECOND);
}

Test(spares, spares_count_towards_max) {
        host_get_server_pid(host_connect("--spares 2 --max 2 -- mock_server"));
        wait_for_spare();
        ASSERT_HOLDS_FOR(count_sessions() == 2, 300 * MILLISECOND);
}

Test(spares, spare_waits_at_max_for_closing_session) {
        struct host *host = host_connect("--spares 1 --max 1 -- mock_server --ignore-eof");
        pid_t keeper = keeper_suspend(host_get_server_pid(host));

        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(count_sessions_in(SESSION_CLOSING) == 1);
        ASSERT_HOLDS_FOR(COUNTER(start_count) == 1, SECOND);
        process_signal(keeper, SIGCONT);
        wait_for_spare();
        cr_assert_not(process_is_alive(mock_wait_for_server(1)));
}

Test(spares, spare_is_not_granted_to_other_key) {
        pid_t spare;

        host_call_once("--spares 1 --tenant a -- mock_server", "get_pid");
        spare = wait_for_spare();
        cr_assert_neq(get_response_number(host_call_once("--spares 1 --tenant b -- mock_server", "get_pid")),
                      spare);
}

Test(spares, executable_change_replaces_spares_and_keeps_leased_session) {
        struct host *host;
        pid_t stale;

        write_server("first");
        host = host_connect(SERVER_WITH_SPARE);
        stale = wait_for_spare();
        write_server("second");

        ASSERT_TEXT(get_server_version(host_connect(SERVER_WITH_SPARE)), "second");
        WAIT_UNTIL_EXITED(stale);
        ASSERT_TEXT(get_server_version(host), "first");
}

Test(spares, script_change_with_equal_size_replaces_spares) {
        write_server("one");
        host_call_once("--spares 1 -- sh server", "get_pid");
        wait_for_spare();
        write_server("two");
        ASSERT_TEXT(get_server_version(host_connect("--spares 1 -- sh server")), "two");
}

/* The keeper is suspended, so the checkout precedes its report of the spare's exit. */
Test(spares, dead_spare_is_not_granted) {
        pid_t spare, keeper;

        write_server("first");
        host_call_once(SERVER_WITH_SPARE, "get_pid");
        spare = wait_for_spare();
        keeper = keeper_suspend(spare);
        process_signal(spare, SIGKILL);
        WAIT_UNTIL_EXITED(spare);
        ASSERT_EQUAL(get_response_number(host_call_once(SERVER_WITH_SPARE, "counter")), 1);
        process_signal(keeper, SIGCONT);
}

Test(spares, spares_are_closed_after_idle_timeout_of_key) {
        struct host *host = host_connect("--spares 1 --idle-timeout 200ms -- mock_server");

        wait_for_spare();
        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(count_sessions() == 0 && count_pools() == 0);
        ASSERT_EQUAL(count_alive(mock_list_servers()), 0);
}
