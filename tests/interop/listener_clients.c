/* The official SDKs as clients of the HTTP listener. */

#include "tests/support/http_client.h"

SANDBOX_SUITE(listener_clients);

static const char *format_client_command(const struct http_client *http_client, const char *scenario,
                                         const char *client) {
        return format_string("env TOKEN=" ALICE " node %s %s %s http://127.0.0.1:%d%s",
                             get_source_path("tests/fixtures/http_client.mjs"), scenario, client,
                             http_client->port, http_client->path);
}

static void run_sdk_scenario(const char *client, const char *expected_has_session) {
        struct http_client http_client = listener_start("");
        pid_t pid = process_start("exec %s", format_client_command(&http_client, "features", client));

        mock_wait_for_message("never");
        file_touch("cancel");
        mock_wait_for_message("notifications/cancelled");
        file_touch("disconnect");
        ASSERT_EQUAL(process_wait(pid), 0);

        json_object *report = parse_json(process_read_stdout(pid));
        ASSERT_TEXT(get_json_string(report, "/hasSession"), expected_has_session);
        ASSERT_TEXT(get_json_string(report, "/firstTool"), "get_pid");
        ASSERT_TEXT(get_json_string(report, "/echo"), "é\n");
        ASSERT_CONTAINS(get_json_string(report, "/elicited"), "accept");
        ASSERT_EQUAL(get_array_length(report, "/progress"), 2);
        ASSERT_TEXT(get_json_string(report, "/blocked"), "cancelled");
        WAIT_UNTIL(count_leases() == 0 && count_alive(mock_list_servers()) == 0);
}

Test(listener_clients, sdk_1_completes_scenario) {
        run_sdk_scenario("sdk1", "true");
}

Test(listener_clients, sdk_2_completes_scenario_in_legacy_era) {
        run_sdk_scenario("sdk2-legacy", "true");
}

Test(listener_clients, sdk_2_completes_scenario_in_modern_era) {
        run_sdk_scenario("sdk2-modern", "false");
}

static const char *call_once(const struct http_client *http_client, const char *tool, const char *arguments) {
        return get_json_string(
                parse_json(run_and_get_stdout("TOOL=%s ARGUMENTS='%s' %s", tool, arguments,
                                              format_client_command(http_client, "once", "sdk2-modern"))),
                "");
}

Test(listener_clients, modern_client_falls_back_for_legacy_server) {
        config_write("'mock':{'command':'mcp-server-everything'}");
        struct http_client http_client = listener_start("");

        ASSERT_TEXT(call_once(&http_client, "echo", "{\"message\":\"hi\"}"), "Echo: hi");
}

Test(listener_clients, header_arguments_pass_from_sdk_client_to_sdk_server) {
        int port = reserve_free_port();

        process_start("exec node %s %d", get_source_path("tests/fixtures/sdk_http_server.mjs"), port);
        WAIT_UNTIL(port_is_open(port));
        config_write("'mock':{'url':'http://127.0.0.1:%d/mcp'}", port);
        struct http_client http_client = listener_start("");

        ASSERT_TEXT(call_once(&http_client, "routed", "{\"region\":\" é\",\"shard\":7}"), " é 7");
}
