/* With no options, a host's server starts whatever the state of other hosts and of the broker. */

#include "tests/support/scenario.h"

constexpr int MAX_HOSTS = 40;

SANDBOX_SUITE(server_startup);

/* Whether `ancestor` is `pid` or one of its ancestors. */
static bool is_in_process_tree(pid_t pid, pid_t ancestor) {
        while (pid > 0 && pid != ancestor)
                pid = process_get_parent(pid);
        return pid == ancestor;
}

/* Each server starts while all earlier ones are still blocked, before they have read their first request. */
static void assert_servers_start_concurrently(const char *launcher, int host_count, bool is_modern) {
        struct host *hosts[MAX_HOSTS];

        daemon_start("%s", "");
        for (int i = 0; i < host_count; i++) {
                hosts[i] = host_start_script("exec %s mock_server --start-after go", launcher);
                if (is_modern) {
                        host_use_modern_protocol(hosts[i], "{}");
                        host_request(hosts[i], "server/discover", "{}");
                } else {
                        host_start_initialize(hosts[i], "{}");
                }
                cr_assert(is_in_process_tree(mock_wait_for_server((size_t)i + 1), hosts[i]->pid),
                          "server %d does not descend from its host's command", i);
        }
        wait_for_sessions(launcher, host_count);
        ASSERT_EQUAL(mock_log_count("received"), 0);

        file_touch("go");
        for (int i = 0; i < host_count; i++) {
                get_json_value(host_wait_for_response(hosts[i], hosts[i]->last_id), "/result");
                ASSERT_EQUAL(mock_log_count_for_server(mock_wait_for_server((size_t)i + 1),
                                                       is_modern ? "server/discover" : "\"initialize\""),
                             1);
        }
        ASSERT_EQUAL(mock_list_servers().count, host_count);
}

SCENARIO(server_startup, sixteen_slow_servers_start_concurrently) {
        assert_servers_start_concurrently(launcher, 16, false);
}

SCENARIO(server_startup, pending_discover_request_does_not_delay_other_host) {
        assert_servers_start_concurrently(launcher, 2, true);
}

static void connect_hosts(struct host **hosts, int host_count, const char *launcher) {
        for (int i = 0; i < host_count; i++)
                hosts[i] = host_start_script("exec %s mock_server", launcher);
        for (int i = 0; i < host_count; i++) {
                get_json_value(host_initialize(hosts[i], "{}"), "/result");
                ASSERT_EQUAL(get_response_number(host_call(hosts[i], "counter", "{}")), 1);
        }
}

/* Each host still has the server of its first call, and no other server was started. */
static void finish_hosts(struct host **hosts, int host_count) {
        for (int i = 0; i < host_count; i++) {
                ASSERT_EQUAL(get_response_number(host_call(hosts[i], "counter", "{}")), 2);
                ASSERT_EQUAL(host_finish(hosts[i]), 0);
        }
        ASSERT_EQUAL(mock_log_count("\"initialize\""), host_count);
        ASSERT_EQUAL(mock_list_servers().count, host_count);
}

SCENARIO(server_startup, each_host_gets_server_when_broker_is_out_of_descriptors) {
        struct host *hosts[MAX_HOSTS];

        sandbox_use_default_broker_timeout();
        daemon_start_after("ulimit -n 256", "");
        connect_hosts(hosts, MAX_HOSTS, launcher);
        finish_hosts(hosts, MAX_HOSTS);
}

SCENARIO(server_startup, each_host_gets_server_when_broker_is_at_max_sessions) {
        struct host *hosts[3];

        sandbox_use_default_broker_timeout();
        daemon_start("--max-sessions 1");
        connect_hosts(hosts, ARRAY_SIZE(hosts), launcher);
        finish_hosts(hosts, ARRAY_SIZE(hosts));
}

SCENARIO(server_startup, each_host_gets_server_when_broker_is_stopped) {
        struct host *hosts[3];
        pid_t broker = daemon_start("%s", "");

        sandbox_use_default_broker_timeout();
        process_stop(broker);
        connect_hosts(hosts, ARRAY_SIZE(hosts), launcher);
        process_signal(broker, SIGCONT);
        finish_hosts(hosts, ARRAY_SIZE(hosts));
        WAIT_UNTIL(count_sessions() == 0 && count_clients() == 0);
}

Test(server_startup, empty_broker_timeout_is_accepted) {
        pid_t broker = daemon_start("%s", "");

        process_stop(broker);
        struct host *host = host_connect_script("MCPOOL_BROKER_TIMEOUT= exec mcpool run -- mock_server");
        process_signal(broker, SIGCONT);
        ASSERT_CONTAINS(process_read_stderr(host->pid), "without the pool");
}

Test(server_startup, longer_broker_timeout_waits_for_stopped_broker) {
        pid_t broker = daemon_start("%s", "");

        process_stop(broker);
        struct host *host = host_start_script("MCPOOL_BROKER_TIMEOUT=20s exec mcpool run -- mock_server");
        ASSERT_HOLDS_FOR(mock_list_servers().count == 0, 2 * SECOND);
        process_signal(broker, SIGCONT);

        get_json_value(host_initialize(host, "{}"), "/result");
        pid_t server = host_get_server_pid(host);
        WAIT_UNTIL(get_session_state(server) == SESSION_LEASED);
        ASSERT_TEXT(process_read_stderr(host->pid), "");
}

Test(server_startup, invalid_broker_timeout_is_usage_error) {
        static const char *const values[] = { "soon", "-1s", "0", "20001ms", "none" };

        for (size_t i = 0; i < ARRAY_SIZE(values); i++) {
                struct shell_result result =
                        run_shell("MCPOOL_BROKER_TIMEOUT=%s mcpool run -- mock_server", values[i]);

                ASSERT_EQUAL(result.status, 2);
                ASSERT_TEXT(
                        result.err,
                        format_string(
                                "mcpool: MCPOOL_BROKER_TIMEOUT: \"%s\" is not a duration from 1ms to 20s\n",
                                values[i]));
        }
        ASSERT_EQUAL(mock_list_servers().count, 0);
}
