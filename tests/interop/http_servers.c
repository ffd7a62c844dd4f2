/* Servers built on the official SDKs, as HTTP upstreams. */

#include "tests/support/support.h"

DAEMON_SUITE(http_servers);

static int port;

static pid_t start_server(const char *command) {
        if (!port)
                port = reserve_free_port();

        pid_t pid = process_start("export PORT=%d; exec %s", port, command);
        WAIT_UNTIL(port_is_open(port));
        return pid;
}

static pid_t start_everything_server(const char *transport) {
        return start_server(
                format_string("node --require %s %s %s", get_source_path("tests/fixtures/loopback.cjs"),
                              get_source_path("tests/node_modules/.bin/mcp-server-everything"), transport));
}

static pid_t start_python_server(const char *transport) {
        return start_server(format_string("%s %s $PORT %s", require_tool("python"),
                                          get_source_path("tests/fixtures/http_server.py"), transport));
}

static struct host *start_host_on_sdk_2_server(void) {
        start_server(format_string("node %s $PORT", get_source_path("tests/fixtures/sdk_http_server.mjs")));
        return host_start("--url http://127.0.0.1:%d/mcp", port);
}

static void assert_echoes(struct host *host) {
        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'message':'é\\n'}")), "Echo: é\n");
}

static void kill_server(pid_t server) {
        process_signal(server, SIGKILL);
        process_wait(server);
}

/* Checks a call, a progress notification, and a server request during a call. */
static void exercise_everything(struct host *host) {
        host_initialize(host, "{'elicitation':{}}");
        assert_echoes(host);

        int id = host_request(
                host, "tools/call",
                "{'name':'trigger-long-running-operation','arguments':{'duration':0.1,'steps':2},"
                "'_meta':{'progressToken':'p'}}");
        ASSERT_TEXT(get_json_string(host_wait_for_method(host, "notifications/progress"),
                                    "/params/progressToken"),
                    "p");
        ASSERT_CONTAINS(get_response_text(host_wait_for_response(host, id)), "completed");

        id = host_start_call(host, "trigger-elicitation-request", "{}");
        host_respond(host, host_wait_for_method(host, "elicitation/create"), "{'action':'decline'}");
        ASSERT_CONTAINS(get_response_text(host_wait_for_response(host, id)), "declined");
}

Test(http_servers, everything_server_works_and_session_is_deleted) {
        pid_t server = start_everything_server("streamableHttp");
        struct host *host = host_start("--url http://127.0.0.1:%d/mcp", port);

        exercise_everything(host);
        host_call(host, "toggle-simulated-logging", "{}");
        host_wait_for_method(host, "notifications/message"); /* on the GET stream */
        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(strstr(process_read_stdout(server), "Transport closed for session"));
}

Test(http_servers, everything_server_works_over_sse_transport) {
        pid_t server = start_everything_server("sse");
        struct host *host = host_start("--url http://127.0.0.1:%d/sse", port);

        exercise_everything(host);
        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(strstr(process_read_stderr(server), "Client Disconnected"));
}

static void check_restart(const char *transport, const char *path) {
        pid_t server = start_everything_server(transport);
        struct host *private = host_connect("--url http://127.0.0.1:%d%s", port, path);
        struct host *shared = host_connect("--mode shared --url http://127.0.0.1:%d%s", port, path);

        assert_echoes(private);
        assert_echoes(shared);
        kill_server(server);
        start_everything_server(transport);
        assert_echoes(shared);
        ASSERT_ERROR(host_call(private, "echo", "{'message':'lost'}"), ERROR_SESSION_LOST);
        assert_echoes(private);
}

Test(http_servers, restarted_server_is_reinitialized_after_status_400) {
        check_restart("streamableHttp", "/mcp");
}

Test(http_servers, sse_stream_eof_closes_session) {
        check_restart("sse", "/sse");
}

static void discover_then_initialize(const char *path) {
        struct host *host = host_start("--url http://127.0.0.1:%d%s", port, path);

        host_use_modern_protocol(host, "{}");
        cr_assert(has_json_value(host_request_and_wait(host, "server/discover", "{}"), "/error"));
        host->meta = nullptr;
        host_initialize(host, "{}");
        assert_echoes(host);
        ASSERT_EQUAL(host_finish(host), 0);
}

Test(http_servers, python_server_sessions_of_probe_and_client_are_deleted) {
        pid_t server = start_python_server("streamable-http");

        discover_then_initialize("/mcp");
        WAIT_UNTIL(count_occurrences(process_read_stderr(server), "Terminating session") ==
                   count_occurrences(process_read_stderr(server), "Created new"));
        ASSERT_CONTAINS(process_read_stderr(server), "Terminating session");
}

Test(http_servers, python_server_works_over_sse_transport) {
        start_python_server("sse");
        discover_then_initialize("/sse");
}

static void exercise_sdk_2(struct host *host) {
        ASSERT_TEXT(get_response_text(host_call(host, "routed", "{'region':' é ','shard':7}")), " é  7");
        ASSERT_TEXT(get_response_text(host_call(host, "routed", "{'region':'north'}")), "north undefined");
        ASSERT_ERROR(host_request_and_wait(host, "no/such", "{}"), ERROR_METHOD_NOT_FOUND);

        host->meta = format_string("'progressToken':'hold'%s%s", host->meta ? "," : "",
                                   host->meta ? host->meta : "");

        int id = host_start_call(host, "hold", "{}");
        host_wait_for_method(host, "notifications/progress");
        host_cancel(host, id);
        WAIT_UNTIL(file_exists("aborted"));
}

Test(http_servers, sdk_2_server_serves_modern_client) {
        struct host *host = start_host_on_sdk_2_server();

        host_use_modern_protocol(host, "{}");
        ASSERT_CONTAINS(get_json_string(host_request_and_wait(host, "server/discover", "{}"),
                                        "/result/supportedVersions"),
                        "2026-07-28");
        exercise_sdk_2(host);

        int id = host_request(host, "subscriptions/listen", "{'notifications':{'toolsListChanged':true}}");
        ASSERT_EQUAL(get_json_integer(host_wait_for_method(host, "notifications/subscriptions/acknowledged"),
                                      "/params/_meta/io.modelcontextprotocol~1subscriptionId"),
                     id);
        ASSERT_EQUAL(host_finish(host), 0);
}

Test(http_servers, sdk_2_server_serves_legacy_client) {
        struct host *host = start_host_on_sdk_2_server();

        host_initialize(host, "{}");
        exercise_sdk_2(host);
}
