/* Client kills and cancellations, with the official servers. */

#include "tests/support/support.h"

DAEMON_SUITE(lifecycle);

/* The logging timer keeps this server running after EOF. */
static void assert_tree_exits_after_client_kill(const char *script, size_t process_count) {
        struct host *host = host_connect_script("%s", script);
        struct pids tree;

        get_response_text(host_call(host, "toggle-simulated-logging", "{}"));
        tree = process_list_descendants(host->pid);
        cr_assert_geq(tree.count, 2 + process_count); /* 2: the keeper and its signal filter */
        host_kill(host);
        WAIT_UNTIL(count_alive(tree) == 0 && count_sessions() == 0);
}

Test(lifecycle, client_kill_terminates_server) {
        assert_tree_exits_after_client_kill("exec mcpool run -- mcp-server-everything", 1);
}

Test(lifecycle, client_kill_terminates_server_and_npx) {
        assert_tree_exits_after_client_kill(
                format_string("cd '%s' && npm_config_offline=true npm_config_update_notifier=false "
                              "exec mcpool run -- npx -y @modelcontextprotocol/server-everything",
                              get_source_path("tests")),
                2);
}

/* Waits for a progress notification first, which shows that the call is running. */
static void cancel_sleep_call(struct host *host) {
        int id = host_request(host, "tools/call",
                              "{'name':'sleep','arguments':{},'_meta':{'progressToken':1}}");

        host_wait_for_method(host, "notifications/progress");
        host_cancel(host, id);
        ASSERT_TEXT(get_response_text(host_call(host, "hello", "{}")), "hello");
}

Test(lifecycle, python_sdk_response_to_cancelled_call_is_discarded) {
        const char *server = format_string("'%s' '%s'", require_tool("python"),
                                           get_source_path("tests/fixtures/cancellable_server.py"));
        struct host *direct = host_connect_script("%s", server),
                    *pooled = host_connect("--mode reuse -- %s", server);

        cancel_sleep_call(direct);
        ASSERT_ERROR(host_read_message(direct), 0);
        cancel_sleep_call(pooled);
        ASSERT_EQUAL(host_finish(pooled), 0);
        cr_assert_null(host_read_message(pooled));
}
