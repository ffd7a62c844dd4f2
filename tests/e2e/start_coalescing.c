/*
 * With --park-after, private hosts that start concurrently get their handshake and lists from one process,
 * and still share no state.
 */

#include "tests/e2e/scripted_server.h"

constexpr int HOST_COUNT = 5;
constexpr uint64_t COALESCE_WINDOW = 2 * SECOND;

#define PARK_OPTIONS "--park-after 10m"
/* So that no test passes because of the wait timeout. */
#define LONG_TIMEOUT_OPTIONS "--wait-timeout 10m " PARK_OPTIONS

/*
 * Writes a server that responds to every request after initialize with a list of one tool. The tool's name
 * shows whether READONLY is set.
 */
static void write_server(const char *tool) {
        script_write(
                "server",
                "while read -r line; do\n"
                "  id=${line#*\\\"id\\\":}; id=${id%%%%[,\\}]*}\n"
                "  case $line in\n"
                "    *'\"initialize\"'*) result='\"protocolVersion\":\"2025-11-25\",\"capabilities\":{}' ;;\n"
                "    *'\"id\"'*) result='\"tools\":[{\"name\":\"%s'${READONLY:+-readonly}'\"}]' ;;\n"
                "    *) continue ;;\n"
                "  esac\n"
                "  echo '{\"jsonrpc\":\"2.0\",\"id\":'$id',\"result\":{'$result'}}'\n"
                "done",
                tool);
}

static const char *get_first_tool_name(struct host *host) {
        return get_json_string(host_request_and_wait(host, "tools/list", "{}"), "/result/tools/0/name");
}

/*
 * A lease is coalesced only if it was created less than COALESCE_WINDOW after the first host's, or before it.
 * This returns a host that has its lease and has sent nothing, so it is within the window of any host that
 * starts later.
 */
static struct host *start_idle_host(const char *arguments) {
        int lease_count = count_leases();
        struct host *host = host_start("%s", arguments);

        WAIT_UNTIL(count_leases() > lease_count);
        return host;
}

static struct host *complete_handshake(struct host *host) {
        get_json_value(host_initialize(host, "{}"), "/result");
        return host;
}

/* All hosts send initialize before the first server, which is that of hosts[0], reads any input. */
static void start_all_hosts(struct host *hosts[HOST_COUNT], const char *options) {
        for (int i = 0; i < HOST_COUNT; i++) {
                hosts[i] = host_start_script(
                        "TMUX_PANE=%d exec mcpool run %s -- mock_server --start-after go", i, options);
        }
        WAIT_UNTIL(count_leases() == HOST_COUNT);
        for (int i = 0; i < HOST_COUNT; i++) {
                host_start_initialize(hosts[i], "{}");
                host_wait_until_input_is_read(hosts[i]);
                mock_wait_for_server(1);
        }
        file_touch("go");
        for (int i = 0; i < HOST_COUNT; i++) {
                expect_response(hosts[i], 1);
                send_notification(hosts[i], "initialized", "{}");
                ASSERT_TEXT(get_first_tool_name(hosts[i]), "get_pid");
        }
}

SCRIPTED_SERVER_SUITE(start_coalescing);

Test(start_coalescing, one_process_serves_all_lists_and_each_caller_gets_own_process) {
        struct host *hosts[HOST_COUNT];

        start_all_hosts(hosts, PARK_OPTIONS);
        ASSERT_EQUAL(COUNTER(start_count), 1);
        for (int i = HOST_COUNT - 1; i >= 0; i--) {
                ASSERT_EQUAL(get_response_number(host_call(hosts[i], "counter", "{}")), 1);
                ASSERT_TEXT(get_response_text(host_call(hosts[i], "env", "{'name':'TMUX_PANE'}")), "(unset)");
                ASSERT_EQUAL(process_get_parent(process_get_parent(host_get_server_pid(hosts[i]))),
                             hosts[i]->pid);
        }
}

Test(start_coalescing, hosts_without_options_each_start_process) {
        struct host *hosts[HOST_COUNT];

        start_all_hosts(hosts, "");
        ASSERT_EQUAL(COUNTER(start_count), HOST_COUNT);
        for (int i = 0; i < HOST_COUNT; i++)
                ASSERT_EQUAL(get_response_number(host_call(hosts[i], "env", "{'name':'TMUX_PANE'}")), i);
}

Test(start_coalescing, eager_hosts_each_start_process) {
        struct host *hosts[HOST_COUNT];

        start_all_hosts(hosts, PARK_OPTIONS " --eager");
        ASSERT_EQUAL(COUNTER(start_count), HOST_COUNT);
}

/* The control for the tests that use start_idle_host() to show that a start is not coalesced. */
Test(start_coalescing, earlier_lease_is_coalesced_after_window_has_passed) {
        struct host *second = start_idle_host(PARK_OPTIONS " -- mock_server");

        get_first_tool_name(host_connect(PARK_OPTIONS " -- mock_server"));
        ASSERT_HOLDS_FOR(COUNTER(start_count) == 1, COALESCE_WINDOW);
        ASSERT_TEXT(get_first_tool_name(complete_handshake(second)), "get_pid");
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(start_coalescing, different_handshake_is_not_coalesced) {
        struct host *second = start_idle_host(PARK_OPTIONS " -- mock_server");

        host_connect(PARK_OPTIONS " -- mock_server");
        host_initialize(second, "{'sampling':{}}");
        ASSERT_EQUAL(mock_log_count("sampling"), 1);
}

Test(start_coalescing, list_fetched_after_call_is_not_shared) {
        struct host *second = start_idle_host(PARK_OPTIONS " -- mock_server");
        struct host *first = host_connect(PARK_OPTIONS " -- mock_server");

        host_get_server_pid(first);
        get_first_tool_name(first);
        get_first_tool_name(complete_handshake(second));
        ASSERT_EQUAL(mock_log_count_for_server(mock_wait_for_server(2), "tools/list"), 1);
}

/* The first host makes no call, which would prevent coalescing by itself. */
Test(start_coalescing, elicitation_at_startup_prevents_coalescing) {
        struct host *second = start_idle_host(PARK_OPTIONS " -- " SCRIPTED_SERVER);
        struct host *first =
                host_start_handshake(ELICITATION_CAPABILITY, PARK_OPTIONS " -- " SCRIPTED_SERVER);
        struct host *server = scripted_server_accept();

        scripted_server_complete_handshake(server, SCRIPTED_SERVER_CAPABILITIES);
        get_json_value(expect_response(first, 1), "/result/serverInfo");

        int id = host_request(server, "elicitation/create", "{}");
        serve_request(first, "elicitation/create", "{'account':'alice'}");
        expect_response(server, id);

        host_start_initialize(second, ELICITATION_CAPABILITY);
        host_send(second, INITIALIZED_LINE);
        scripted_server_complete_handshake(scripted_server_accept(), SCRIPTED_SERVER_CAPABILITIES);
        ASSERT_EQUAL(COUNTER(start_count), 2);
}

Test(start_coalescing, failed_list_response_is_not_shared_with_other_host) {
        struct host *alice = host_start_handshake("{}", PARK_OPTIONS " -- " SCRIPTED_SERVER),
                    *server = scripted_server_accept();
        struct host *bob = host_start_handshake("{}", PARK_OPTIONS " -- " SCRIPTED_SERVER);

        host_wait_until_input_is_read(bob);
        scripted_server_complete_handshake(server, SCRIPTED_SERVER_CAPABILITIES);
        expect_response(alice, 1);
        expect_response(bob, 1);
        ASSERT_EQUAL(COUNTER(start_count), 1);
        host_request(alice, "tools/list", "{}");
        host_send(server, "{'jsonrpc':'2.0','id':%s,'error':{'code':-32603,'message':'not yet'}}",
                  get_message_id(expect_method(server, "tools/list")));
        ASSERT_ERROR(expect_response(alice, alice->last_id), -32603);

        int id = host_request(bob, "tools/list", "{}");
        serve_request(server, "tools/list", "{'tools':[]}");
        get_json_value(host_wait_for_response(bob, id), "/result/tools");
}

Test(start_coalescing, other_hosts_are_served_if_first_host_dies_during_handshake) {
        struct host *first = host_start_handshake("{}", PARK_OPTIONS " -- mock_server --start-after go");

        mock_wait_for_server(1);
        struct host *second = host_start_handshake("{}", PARK_OPTIONS " -- mock_server --start-after go");
        WAIT_UNTIL(count_leases() == 2);
        host_wait_until_input_is_read(second);
        host_kill(first);
        file_touch("go");
        get_json_value(expect_response(second, 1), "/result");
        ASSERT_TEXT(get_first_tool_name(second), "get_pid");
}

Test(start_coalescing, coalesced_list_gets_full_wait_timeout_after_first_host_dies) {
        struct host *first_host = host_start(PARK_OPTIONS " -- " SCRIPTED_SERVER);

        host_start_initialize(first_host, "{}");
        struct host *server = scripted_server_accept(),
                    *coalesced_host = host_start_handshake("{}", PARK_OPTIONS " -- " SCRIPTED_SERVER);
        host_wait_until_input_is_read(coalesced_host);
        serve_request(server, "initialize", "{'capabilities':{}}");
        expect_response(coalesced_host, 1);

        /*
         * The list waits up to 1 s for the first host to finish its handshake. That timer must not apply to
         * the coalesced host's own server, which takes longer to start.
         */
        int list = host_request(coalesced_host, "tools/list", "{}");
        ASSERT_NO_MESSAGE(coalesced_host);
        host_kill(first_host);
        server = scripted_server_accept();
        ASSERT_HOLDS_FOR(!host_has_response(coalesced_host, list), 1200 * MILLISECOND);
        scripted_server_complete_handshake(server, "{}");
        serve_request(server, "tools/list", "{'tools':[]}");
        get_json_value(host_wait_for_response(coalesced_host, list), "/result");
}

Test(start_coalescing, host_stalled_in_handshake_blocks_no_other_host) {
        struct host *host = start_idle_host(LONG_TIMEOUT_OPTIONS " -- mock_server");
        struct host *stalled = host_start(LONG_TIMEOUT_OPTIONS " -- mock_server");

        host_wait_for_response(stalled, host_start_initialize(stalled, "{}"));
        ASSERT_TEXT(get_first_tool_name(complete_handshake(host)), "get_pid");
}

Test(start_coalescing, host_without_roots_response_blocks_no_other_host) {
        struct host *host = start_idle_host(LONG_TIMEOUT_OPTIONS " -- mock_server --request-roots");
        struct host *stalled =
                host_start_handshake("{'roots':{}}", LONG_TIMEOUT_OPTIONS " -- mock_server --request-roots");

        host_wait_for_method(stalled, "roots/list");
        host_start_initialize(host, "{'roots':{}}");
        host_send(host, INITIALIZED_LINE);

        int id = host_request(host, "tools/list", "{}");

        host_respond(host, host_wait_for_method(host, "roots/list"), "{'roots':[]}");
        get_json_value(host_wait_for_response(host, id), "/result/tools");
}

Test(start_coalescing, different_roots_get_separate_list) {
        struct host *second = start_idle_host(PARK_OPTIONS " -- mock_server --request-roots");

        for (int i = 1; i <= 2; i++) {
                struct host *host =
                        i == 1 ? host_start(PARK_OPTIONS " -- mock_server --request-roots") : second;

                host_start_initialize(host, "{'roots':{}}");
                host_send(host, INITIALIZED_LINE);
                if (i == 2)
                        host_request(host, "tools/list", "{}");
                host_respond(host, host_wait_for_method(host, "roots/list"),
                             format_string("{'roots':[{'uri':'file:///%d'}]}", i));
                get_first_tool_name(host);
                cr_assert_geq(mock_log_count_for_server(mock_wait_for_server((size_t)i), "tools/list"), 1);
        }
}

Test(start_coalescing, server_with_background_activity_is_not_coalesced) {
        host_start_handshake("{}", PARK_OPTIONS " -- " SCRIPTED_SERVER);
        struct host *first = scripted_server_accept();

        host_wait_until_input_is_read(host_start_handshake("{}", PARK_OPTIONS " -- " SCRIPTED_SERVER));
        WAIT_UNTIL(count_leases() == 2);
        scripted_server_complete_handshake(first, "{'experimental':{'x/channel':{}}}");
        scripted_server_complete_handshake(scripted_server_accept(), "{'experimental':{'x/channel':{}}}");
}

Test(start_coalescing, different_environment_gets_separate_list) {
        write_server("edit");

        struct host *read_only = host_start_script("READONLY=1 exec mcpool run " PARK_OPTIONS " -- ./server");
        WAIT_UNTIL(count_leases() == 1);
        ASSERT_TEXT(get_first_tool_name(host_connect(PARK_OPTIONS " -- ./server")), "edit");
        ASSERT_TEXT(get_first_tool_name(complete_handshake(read_only)), "edit-readonly");
}

/* The second host must connect after the edit. Returns whether it did so within COALESCE_WINDOW. */
static bool try_script_edit_check(void) {
        uint64_t started_at = get_monotonic_time();
        const char *arguments =
                format_string(PARK_OPTIONS " --tenant %ju -- sh server", (uintmax_t)started_at);

        write_server("old");
        ASSERT_TEXT(get_first_tool_name(host_connect("%s", arguments)), "old");
        write_server("newer");

        struct host *second = start_idle_host(arguments);
        bool is_within_window = get_monotonic_time() - started_at < COALESCE_WINDOW;
        ASSERT_TEXT(get_first_tool_name(complete_handshake(second)), "newer");
        return is_within_window;
}

Test(start_coalescing, host_connecting_after_script_edit_gets_new_tools) {
        WAIT_UNTIL(try_script_edit_check());
}

Test(start_coalescing, edit_of_indirectly_executed_file_is_visible_after_reconnect) {
        script_write("launcher", "exec ./server");
        write_server("old");
        struct host *host = host_connect(PARK_OPTIONS " -- ./launcher");

        ASSERT_TEXT(get_first_tool_name(host), "old");
        ASSERT_EQUAL(host_finish(host), 0);
        write_server("newer");
        ASSERT_TEXT(get_first_tool_name(host_connect(PARK_OPTIONS " -- ./launcher")), "newer");
}

Test(start_coalescing, upgrade_gives_new_host_new_tools_and_notifies_parked_host) {
        write_server("old");
        struct host *parked = host_connect("--park-after 100ms -- ./server");

        ASSERT_TEXT(get_first_tool_name(parked), "old");
        WAIT_UNTIL(count_sessions() == 0);
        write_server("newer");
        ASSERT_TEXT(get_first_tool_name(host_connect("--park-after 100ms -- ./server")), "newer");

        get_json_value(host_call(parked, "old", "{}"), "/result");
        host_wait_for_method(parked, "notifications/tools/list_changed");
        ASSERT_TEXT(get_first_tool_name(parked), "newer");
}
