/* Clients whose servers could differ have different pool keys, and a server gets its client's context. */

#include "tests/support/support.h"

DAEMON_SUITE(key);

#define REUSE "mcpool run --mode reuse"

/*
 * Connects with `script` and disconnects, which leaves an idle session of its key. Returns the server's pid.
 */
static pid_t create_idle_session(const char *script) {
        struct host *host = host_connect_script("%s", script);
        pid_t server = host_get_server_pid(host);

        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(get_session_state(server) == SESSION_IDLE);
        return server;
}

static void assert_different_keys(const char *script_a, const char *script_b) {
        pid_t a = create_idle_session(script_a), b = create_idle_session(script_b);

        cr_assert_neq(a, b, "the same process served `%s` and `%s`", script_a, script_b);
        ASSERT_EQUAL(create_idle_session(script_a), a);
        ASSERT_EQUAL(create_idle_session(script_b), b);
}

static const char *get_server_variable(struct host *host, const char *name) {
        return get_response_text(host_call(host, "env", "{'name':'%s'}", name));
}

Test(key, includes_each_environment_variable) {
        static const char *const pairs[][2] = {
                { "A=1", "A=2" },
                { "B=", "" },
                { "C=1 D=2", "C=2 D=1" },
                { "SSH_AUTH_SOCK=/a", "SSH_AUTH_SOCK=/b" },
                { "AWS_PROFILE=a", "AWS_PROFILE=b" },
                { "PATH=$PATH:/a", "PATH=$PATH:/b" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(pairs); i++)
                assert_different_keys(format_string("%s " REUSE " -- mock_server", pairs[i][0]),
                                      format_string("%s " REUSE " -- mock_server", pairs[i][1]));
}

Test(key, includes_working_directory) {
        run_and_get_stdout("mkdir a b");
        assert_different_keys("env -C a " REUSE " -- mock_server", "env -C b " REUSE " -- mock_server");
}

Test(key, distinguishes_recreated_directory) {
        pid_t old_server = create_idle_session("mkdir a && env -C a " REUSE " -- mock_server");

        cr_assert_neq(create_idle_session("rmdir a && mkdir a && env -C a " REUSE " -- mock_server"),
                      old_server);
}

Test(key, includes_tenant) {
        assert_different_keys(REUSE " --tenant a -- mock_server", REUSE " --tenant b -- mock_server");
        assert_different_keys(REUSE " --tenant a -- mock_server", REUSE " -- mock_server");
}

Test(key, includes_arguments_and_argument_boundaries) {
        assert_different_keys(REUSE " -- mock_server ab c", REUSE " -- mock_server a bc");
        assert_different_keys(REUSE " -- mock_server ''", REUSE " -- mock_server");
}

Test(key, includes_umask) {
        assert_different_keys("umask 022; " REUSE " -- mock_server", "umask 077; " REUSE " -- mock_server");
}

Test(key, includes_mode) {
        pid_t pooled = create_idle_session(REUSE " -- mock_server");

        cr_assert_neq(get_response_number(host_call_once("-- mock_server", "get_pid")), pooled);
        cr_assert_neq(get_response_number(host_call_once("--mode shared -- mock_server", "get_pid")), pooled);
}

Test(key, session_is_reused_only_for_equal_capabilities) {
        pid_t default_server = create_idle_session(REUSE " -- mock_server");
        struct host *host = host_start("--mode reuse -- mock_server");

        host_initialize(host, "{'sampling':{}}");
        cr_assert_neq(host_get_server_pid(host), default_server);
}

Test(key, ignores_environment_variable_order) {
        ASSERT_EQUAL(create_idle_session("env A=1 B=2 " REUSE " -- mock_server"),
                     create_idle_session("env B=2 A=1 " REUSE " -- mock_server"));
}

Test(key, volatile_variables_are_excluded_from_key_and_server) {
        pid_t first = create_idle_session("TMUX_PANE=%1 CLAUDE_CODE_SESSION_ID=a SHLVL=1 OLDPWD=/ " REUSE
                                          " -- mock_server");
        struct host *host = host_connect_script("TMUX_PANE=%%2 CLAUDE_CODE_SESSION_ID=b WINDOWID=7 " REUSE
                                                " -- mock_server");

        ASSERT_EQUAL(host_get_server_pid(host), first);
        ASSERT_TEXT(get_server_variable(host, "TMUX_PANE"), "(unset)");
        ASSERT_TEXT(get_server_variable(host, "CLAUDE_CODE_SESSION_ID"), "(unset)");
}

Test(key, keep_env_adds_volatile_variable_to_key_and_server) {
        const char *script = REUSE " --keep-env TMUX_PANE -- mock_server";

        assert_different_keys(format_string("TMUX_PANE=1 %s", script),
                              format_string("TMUX_PANE=2 %s", script));
        ASSERT_TEXT(get_server_variable(host_connect_script("TMUX_PANE=2 %s", script), "TMUX_PANE"), "2");
}

Test(key, dedicated_servers_keep_volatile_variables) {
        struct host *a = host_connect_script("TMUX_PANE=1 mcpool run -- mock_server");
        struct host *b = host_connect_script("TMUX_PANE=2 mcpool run -- mock_server");

        ASSERT_TEXT(get_server_variable(b, "TMUX_PANE"), "2");
        ASSERT_TEXT(get_server_variable(a, "TMUX_PANE"), "1");
}

Test(key, token_reaches_only_own_server_and_no_output) {
        static const char *const tokens[] = { "secret-of-alice", "secret-of-bob" };
        const char *output;

        for (size_t i = 0; i < ARRAY_SIZE(tokens); i++) {
                struct host *host = host_connect_script("TOKEN=%s " REUSE " -- mock_server", tokens[i]);

                ASSERT_TEXT(get_server_variable(host, "TOKEN"), tokens[i]);
                ASSERT_EQUAL(host_finish(host), 0);
                WAIT_UNTIL(count_sessions_in(SESSION_IDLE) == (int)i + 1);
        }
        output = run_and_get_stdout(
                "mcpool status && mcpool status --json && mcpool metrics && mcpool logs && cat socket.*");
        ASSERT_CONTAINS(output, "TOKEN");
        ASSERT_NOT_CONTAINS(output, "secret-of");
        cr_assert_null(
                memmem(daemon_get_segment(), sizeof(struct segment), "secret-of", strlen("secret-of")));
}

Test(key, umask_nice_value_and_limits_reach_server) {
        static const char *const commands[] = { "mcpool run --", REUSE " --", "mcpool run --spares 1 --" };
        const char *prelude = "umask 027; ulimit -Sn 100; ulimit -Hn 200; nice -n 3";
        const char *direct =
                get_response_text(host_call(host_connect_script("%s mock_server", prelude), "limits", "{}"));

        ASSERT_CONTAINS(direct, "umask=027");
        ASSERT_CONTAINS(direct, "files=100/200");
        for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
                struct host *host = host_connect_script("%s %s mock_server", prelude, commands[i]);

                ASSERT_TEXT(get_response_text(host_call(host, "limits", "{}")), direct);
        }
        ASSERT_EQUAL(COUNTER(checkout_count), ARRAY_SIZE(commands));
}

Test(key, server_inherits_no_descriptor_or_signal_state) {
        pid_t server = host_get_server_pid(host_connect("--mode reuse -- env -u MOCK_LOG mock_server"));
        const char *status = file_read(format_string("/proc/%d/status", server));
        const char *ignored = strstr(status, "SigIgn:");

        ASSERT_EQUAL(process_count_fds(server), 3);
        ASSERT_CONTAINS(status, "SigBlk:\t0000000000000000");
        CHECK_SYSCALL(ignored);
        /* glibc reserves the signals above 31. */
        ASSERT_EQUAL(strtoull(ignored + strlen("SigIgn:"), nullptr, 16) & 0x7fffffff, 0);
}
