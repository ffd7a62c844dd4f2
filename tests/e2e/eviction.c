/* When timeouts and --max-sessions close a session, and when they must not. */

#include "tests/e2e/scripted_server.h"

SANDBOX_SUITE(eviction);

#define REUSE "--mode reuse -- mock_server"
constexpr uint64_t SEVERAL_TIMEOUTS = 1500 * MILLISECOND;

static pid_t create_idle_session(const char *arguments) {
        pid_t server = get_response_number(host_call_once(arguments, "get_pid"));

        WAIT_UNTIL(get_session_state(server) == SESSION_IDLE);
        return server;
}

Test(eviction, idle_timeout_closes_session_and_frees_pool) {
        daemon_start("%s", "");
        host_call_once("--idle-timeout 200ms " REUSE, "get_pid");
        WAIT_UNTIL(count_sessions() == 0 && count_pools() == 0);
        ASSERT_EQUAL(COUNTER(close_count[CLOSE_IDLE_TIMEOUT]), 1);
        ASSERT_EQUAL(mock_log_count("exited"), 1);
}

/*
 * Uses a session twice. Returns false if it timed out between the uses, so that the second had a new session.
 */
static bool try_idle_timeout_check(void) {
        size_t server_count = mock_list_servers().count;
        struct host *host = host_start("--idle-timeout 2s " REUSE);

        WAIT_UNTIL(count_leases() == 1);
        host_call_once("--idle-timeout 2s " REUSE, "get_pid");
        WAIT_UNTIL(count_leases() == 1);
        get_json_value(host_initialize(host, "{}"), "/result");
        host_call(host, "get_pid", "{'delay':1500}");

        uint64_t released_at = get_monotonic_time();
        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(count_sessions() == 0);
        cr_assert_geq(get_monotonic_time() - released_at, 1900 * MILLISECOND);
        return mock_list_servers().count == server_count + 1;
}

Test(eviction, idle_timeout_counts_from_last_use) {
        daemon_start("%s", "");
        WAIT_UNTIL(try_idle_timeout_check());
}

Test(eviction, timeouts_do_not_close_session_of_connected_exclusive_client) {
        const char *timeouts = "--idle-timeout 100ms --max-lifetime 100ms --park-after 100ms";
        struct host *hosts[2];

        daemon_start("%s", "");
        hosts[0] = host_connect("%s -- mock_server", timeouts);
        hosts[1] = host_connect("%s " REUSE, timeouts);
        for (int call = 1; call <= 2; call++) {
                for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
                        ASSERT_EQUAL(get_response_number(host_call(hosts[i], "counter", "{}")), call);
                if (call == 1)
                        ASSERT_HOLDS_FOR(count_sessions_in(SESSION_LEASED) == 2, SEVERAL_TIMEOUTS);
        }
}

Test(eviction, shared_session_times_out_only_without_in_flight_calls) {
        struct host *host;
        pid_t server;
        int id;

        daemon_start("%s", "");
        host = host_connect("--mode shared --idle-timeout 100ms --max-lifetime 500ms -- mock_server");
        id = start_blocked_call(host, "get_pid", "go");
        ASSERT_HOLDS_FOR(!host_has_response(host, id), SEVERAL_TIMEOUTS);
        file_touch("go");
        server = get_response_number(host_wait_for_response(host, id));
        WAIT_UNTIL_EXITED(server);
        cr_assert_neq(host_get_server_pid(host), server);
}

Test(eviction, idle_timeout_does_not_close_session_with_queued_call) {
        daemon_start("%s", "");

        struct host *host = host_start("--mode shared --idle-timeout 1ms -- mock_server --request-roots");

        host_initialize_with_root(host, "file:///a");
        cr_assert(host_get_server_pid(host) > 0);
}

Test(eviction, idle_session_is_closed_at_max_lifetime) {
        daemon_start("%s", "");
        host_call_once("--max-lifetime 500ms " REUSE, "get_pid");
        WAIT_UNTIL(count_sessions() == 0);
        ASSERT_EQUAL(COUNTER(close_count[CLOSE_LIFETIME]), 1);
}

/*
 * The clients are modern, so the waiter's first message is a call, which would be sent as soon as the expired
 * session were granted.
 */
Test(eviction, expired_session_is_not_granted_to_waiter) {
        const char *arguments = "--max 1 --max-lifetime 100ms " REUSE;
        struct host *lease_holder, *waiter;
        int id;

        daemon_start("%s", "");
        lease_holder = host_start("%s", arguments);
        waiter = host_start("%s", arguments);
        host_use_modern_protocol(lease_holder, "{}");
        host_use_modern_protocol(waiter, "{}");
        host_call(lease_holder, "counter", "{'delay':200}");
        id = host_start_call(waiter, "counter", "{}");
        WAIT_UNTIL(count_waiters() == 1);
        ASSERT_EQUAL(host_finish(lease_holder), 0);
        ASSERT_EQUAL(get_response_number(host_wait_for_response(waiter, id)), 1);
        ASSERT_EQUAL(get_response_number(host_call(waiter, "counter", "{}")), 2);
}

Test(eviction, session_pending_close_is_not_granted_to_waiter) {
        daemon_start("%s", "");
        scripted_server_listen();

        const char *options = "--mode reuse --max 1 --max-lifetime 1ms";
        struct host *server = nullptr, *first = host_connect_scripted(&server, "{}", options);

        exchange_request(first, server, "resources/subscribe", "{'uri':'a'}", "{}");
        struct host *second = host_start_handshake("{}", "%s -- " SCRIPTED_SERVER, options);
        WAIT_UNTIL(count_waiters() == 1);
        host_finish(first);
        scripted_server_complete_handshake(scripted_server_accept(), SCRIPTED_SERVER_CAPABILITIES);
        get_json_value(expect_response(second, 1), "/result");
}

Test(eviction, max_sessions_evicts_least_recently_used_key) {
        pid_t first, second, third;

        daemon_start("--max-sessions 3 --threads 2");
        first = create_idle_session("--tenant 1 " REUSE);
        second = create_idle_session("--tenant 2 " REUSE);
        third = create_idle_session("--tenant 3 " REUSE);
        ASSERT_EQUAL(create_idle_session("--tenant 1 " REUSE), first);

        create_idle_session("--tenant 4 " REUSE);
        cr_assert_not(process_is_alive(second));
        cr_assert(process_is_alive(first) && process_is_alive(third));
        ASSERT_EQUAL(COUNTER(close_count[CLOSE_EVICTED]), 1);
}

Test(eviction, max_sessions_evicts_spares_and_idle_sessions_before_scopes) {
        pid_t scoped;

        daemon_start("--max-sessions 3");
        scoped = get_response_number(host_call_once("--scope run -- mock_server", "get_pid"));
        host_call_once("--spares 1 " REUSE, "get_pid");
        WAIT_UNTIL(count_sessions_in(SESSION_SPARE) == 1 && count_sessions_in(SESSION_IDLE) == 1);

        host_get_server_pid(host_connect("-- mock_server"));
        host_get_server_pid(host_connect("-- mock_server"));
        ASSERT_EQUAL(get_session_state(scoped), SESSION_HELD);
        ASSERT_EQUAL(count_sessions(), 3);
}

Test(eviction, max_sessions_evicts_no_leased_or_draining_session) {
        struct host *dedicated_host, *reuse_host, *killed_host;

        daemon_start("--max-sessions 3");
        dedicated_host = host_connect("-- mock_server");
        host_call(dedicated_host, "counter", "{}");
        reuse_host = host_connect(REUSE);
        host_call(reuse_host, "counter", "{}");
        killed_host = host_connect("--drain-timeout 2m " REUSE);
        start_blocked_call(killed_host, "counter", "go");
        host_kill(killed_host);
        WAIT_UNTIL(count_sessions_in(SESSION_DRAINING) == 1);

        ASSERT_ERROR(host_initialize(host_start("--wait-timeout 300ms --tenant late " REUSE), "{}"),
                     ERROR_WAIT_TIMEOUT);
        ASSERT_EQUAL(count_sessions_in(SESSION_DRAINING), 1);
        ASSERT_EQUAL(get_response_number(host_call(dedicated_host, "counter", "{}")), 2);
        ASSERT_EQUAL(get_response_number(host_call(reuse_host, "counter", "{}")), 2);
        file_touch("go");
}

Test(eviction, waiter_at_max_sessions_is_served_when_other_key_becomes_idle) {
        struct host *lease_holder;
        pid_t waiter;

        daemon_start("--max-sessions 1 --threads 4");
        for (int tenant = 0; tenant < 6; tenant++) {
                lease_holder = host_connect("--tenant holder-%d " REUSE, tenant);
                waiter = process_start("exec mcpool call --tenant %d --mode reuse get_pid -- mock_server",
                                       tenant);
                WAIT_UNTIL(count_waiters() == 1);
                ASSERT_EQUAL(host_finish(lease_holder), 0);
                ASSERT_EQUAL(process_wait(waiter), 0);
        }
}

/* The environment variable TENANTS sets the number of tenants. */
Test(eviction, tenant_churn_stays_within_max_sessions) {
        const char *count_text = getenv("TENANTS");
        int tenant_count = count_text ? (int)strtol(count_text, nullptr, 10) : 400;
        struct host *steady_host;
        pid_t tenant_clients;

        alarm((unsigned)(300 + tenant_count / 10));
        daemon_start("--max-sessions 8");
        steady_host = host_connect(REUSE);
        tenant_clients = process_start(
                "seq %d | xargs -P 4 -I {} mcpool call --mode reuse --spares 1 --tenant {} get_pid "
                "-- env -u MOCK_LOG mock_server",
                tenant_count);
        for (int call = 1; process_is_alive(tenant_clients); call++) {
                ASSERT_EQUAL(get_response_number(host_call(steady_host, "counter", "{'delay':10}")), call);
                cr_assert_leq(__atomic_load_n(&daemon_get_segment()->session_count, __ATOMIC_RELAXED), 8);
        }
        ASSERT_EQUAL(process_wait(tenant_clients), 0);
        cr_assert_geq(COUNTER(close_count[CLOSE_EVICTED]), (uint64_t)tenant_count - 8);
        WAIT_UNTIL(process_list_descendants(daemon_get_pid()).count <=
                   (size_t)2 * 8); /* two processes per session */
}

Test(eviction, tool_error_or_unknown_tool_does_not_evict_session) {
        pid_t server;

        daemon_start("%s", "");
        server = create_idle_session(REUSE);
        ASSERT_TEXT(get_json_string(host_call_once(REUSE, "fail"), "/result/isError"), "true");
        WAIT_UNTIL(get_session_state(server) == SESSION_IDLE);
        ASSERT_ERROR(host_call_once(REUSE, "no_such_tool"), ERROR_INVALID_PARAMS);
        WAIT_UNTIL(get_session_state(server) == SESSION_IDLE);
        ASSERT_EQUAL(create_idle_session(REUSE), server);
}

/* The keeper is suspended, so the checkout precedes its report of the server's exit. */
static void assert_dead_session_is_skipped(const char *arguments) {
        pid_t server, keeper;

        daemon_start("%s", "");
        server = create_idle_session(arguments);
        keeper = keeper_suspend(server);
        process_signal(server, SIGKILL);
        WAIT_UNTIL_EXITED(server);
        ASSERT_EQUAL(get_response_number(host_call_once(arguments, "counter")), 1);
        process_signal(keeper, SIGCONT);
}

Test(eviction, dead_idle_session_is_not_granted) {
        assert_dead_session_is_skipped(REUSE);
}

/* Until its keeper reports the exit, the dead session counts towards --max. */
Test(eviction, dead_idle_shared_session_is_not_granted) {
        assert_dead_session_is_skipped("--mode shared --max 2 -- mock_server");
}
