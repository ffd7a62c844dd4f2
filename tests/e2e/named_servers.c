/* Servers that the broker's config file defines. */

#include "tests/support/support.h"

SANDBOX_SUITE(named_servers);

static void write_servers(const char *servers) {
        file_write("mcp.json", "{\"mcpServers\": {\n%s\n}}",
                   replace_single_quotes(format_string("%s", servers)));
}

static const char *get_greeting_variable(struct host *host) {
        return get_response_text(host_call(host, "env", "{'name':'GREETING'}"));
}

Test(named_servers, wrapped_host_file_is_accepted_as_config) {
        write_servers(
                "'s': {'command': 'mock_server', 'env': {'GREETING': 'hello'}, 'pool': {'mode': 'shared'}}");
        run_and_get_stdout("mcpool wrap mcp.json");
        daemon_start("--config mcp.json");

        struct host *host = host_connect_script("GREETING=mine exec mcpool run --server s");
        ASSERT_TEXT(get_greeting_variable(host), "hello");
        ASSERT_EQUAL(host_get_server_pid(host_connect("--server s")), host_get_server_pid(host));
        ASSERT_EQUAL(count_sessions(), 1);
}

Test(named_servers, reload_keeps_unchanged_pools_and_rejects_invalid_file) {
        const char *unchanged_entry = "'same': {'command': 'mock_server', 'pool': {'mode': 'shared'}}";
        const char *changed_entry =
                "'altered': {'command': 'mock_server', 'pool': {'mode': 'shared'}, 'env': {'GREETING':";

        write_servers(format_string("%s, %s 'old'}}", unchanged_entry, changed_entry));
        daemon_start("--config mcp.json");
        pid_t kept_server = host_get_server_pid(host_connect("--server same"));
        struct host *old_host = host_connect("--server altered");
        pid_t old_server = host_get_server_pid(old_host);
        ASSERT_EQUAL(host_finish(old_host), 0);

        write_servers("\n'same' {}");
        struct shell_result result = run_shell("mcpool reload");
        cr_assert_neq(result.status, 0);
        ASSERT_CONTAINS(result.err, "mcp.json: line 3: expected ':'");
        ASSERT_EQUAL(host_get_server_pid(host_connect("--server same")), kept_server);

        write_servers(format_string("%s, %s 'new'}}", unchanged_entry, changed_entry));
        run_and_get_stdout("mcpool reload");
        ASSERT_TEXT(get_greeting_variable(host_connect("--server altered")), "new");
        ASSERT_EQUAL(host_get_server_pid(host_connect("--server same")), kept_server);
        WAIT_UNTIL_EXITED(old_server);
}

Test(named_servers, config_with_recursive_shim_command_is_rejected) {
        write_servers("'s': {'command': 'mcpool', 'args': ['run', '--server', 's']}");
        struct shell_result result = run_shell("timeout 30 mcpoold --config mcp.json");

        cr_assert_neq(result.status, 0);
        ASSERT_CONTAINS(result.err,
                        "line 2: server \"s\": `mcpool run --server` would call this broker recursively");
}

Test(named_servers, script_that_checks_out_own_server_is_rejected) {
        script_write("loop", "exec mcpool run --server s");
        write_servers("'s': {'command': './loop'}");
        daemon_start("--config mcp.json");

        struct host *host = host_start("--server s");
        ASSERT_CONTAINS(get_error_message(host_wait_for_response(host, host_start_initialize(host, "{}"))),
                        "invokes itself");
}
