/* With no options, a server's state is neither discarded nor shown to another host. */

#include "tests/support/scenario.h"

constexpr uint64_t IDLE_DURATION = 35 * SECOND;

DAEMON_SUITE(server_state);

/* One test for both launchers, so that they share IDLE_DURATION. */
Test(server_state, idle_server_keeps_state_after_list_only) {
        static const char *const launchers[] = { LAUNCHER_DIRECT, LAUNCHER_DEFAULT };
        struct host *hosts[ARRAY_SIZE(launchers)];
        pid_t servers[ARRAY_SIZE(launchers)];

        script_write("record_pid", "echo $$ >server.pid\nexec \"$@\"");
        for (size_t i = 0; i < ARRAY_SIZE(launchers); i++) {
                const char *launcher = format_string("%s ./record_pid", launchers[i]);

                file_write(format_string("queue%zu", i), "1\n2\n");
                hosts[i] = host_connect_script(
                        "exec %s", format_server_command(launcher, format_string("--queue queue%zu", i)));
                get_json_value(host_request_and_wait(hosts[i], "tools/list", "{}"), "/result/tools/0");
                servers[i] = file_wait_for_pid("server.pid");
        }
        wait_for_sessions(LAUNCHER_DEFAULT, 1);
        ASSERT_HOLDS_FOR(count_alive((struct pids){ servers, ARRAY_SIZE(servers) }) == ARRAY_SIZE(servers),
                         IDLE_DURATION);
        for (size_t i = 0; i < ARRAY_SIZE(launchers); i++) {
                file_write(format_string("queue%zu", i), "3\n4\n");
                ASSERT_TEXT(get_response_text(host_call(hosts[i], "items", "{}")), "[1,2,3,4]");
                ASSERT_EQUAL(host_get_server_pid(hosts[i]), servers[i]);
        }
}

SCENARIO(server_state, each_host_gets_own_instructions_and_resources) {
        for (int i = 1; i <= 2; i++) {
                struct host *host = host_start_script("CLAUDE_CODE_SESSION_ID=id-%d exec %s", i,
                                                      format_server_command(launcher, ""));

                ASSERT_TEXT(get_json_string(host_initialize(host, "{}"), "/result/instructions"),
                            format_string("session id-%d", i));
                ASSERT_TEXT(get_json_string(host_request_and_wait(host, "resources/list", "{}"),
                                            "/result/resources/0/uri"),
                            format_string("session://id-%d/notes", i));
                wait_for_sessions(launcher, i);
        }
}
