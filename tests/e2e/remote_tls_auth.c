/* TLS, redirects, proxies and credentials for HTTP servers. */

#include "tests/support/http_mock.h"
#include "tests/support/support.h"

/* Prints the token that the server expects, and appends a line to the file "runs". */
#define HEADER_COMMAND "--header-command 'echo run >>runs; cat token'"

SANDBOX_SUITE(remote_tls_auth);

static struct http_mock start_daemon_and_mock(const char *flags) {
        daemon_start("%s", "");
        return http_mock_start(flags);
}

static const char *get_received_header(struct host *host, const char *name) {
        return get_response_text(host_call(host, "header", "{'name':'%s'}", name));
}

static const char *get_start_error(const char *options, const char *url) {
        struct host *host = host_start("%s --url '%s'", options, url);
        json_object *response = host_wait_for_response(host, host_start_initialize(host, "{}"));

        ASSERT_ERROR(response, ERROR_START_FAILED);
        return get_error_message(response);
}

static int count_command_runs(void) {
        return count_occurrences(file_read("runs"), "run");
}

Test(remote_tls_auth, each_client_sends_own_headers) {
        struct http_mock mock = start_daemon_and_mock("");
        struct host *a = host_connect(
                "--mode shared --header 'X-Who: a' --header 'X-Empty:' --header 'content-length: 3' --url %s",
                mock.url);
        struct host *b =
                host_connect("--mode shared --header 'X-Who: b' --header 'Accept: none' --url %s", mock.url);

        ASSERT_TEXT(get_received_header(a, "x-who"), "a");
        ASSERT_TEXT(get_received_header(b, "x-who"), "b");
        ASSERT_TEXT(get_received_header(a, "x-empty"), "");
        ASSERT_TEXT(get_received_header(b, "accept"), "application/json, text/event-stream");
        ASSERT_EQUAL(http_mock_count(&mock, "opened"), 2);
}

Test(remote_tls_auth, certificate_and_host_name_are_verified) {
        require_command("openssl");
        run_and_get_stdout(
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test "
                "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem");

        struct http_mock mock = start_daemon_and_mock("--tls");
        ASSERT_TEXT(get_received_header(host_connect("--ca-file cert.pem --url %s", mock.url), "x-none"),
                    "(none)");

        /* These must be verified separately, and not reuse the first client's connection. */
        ASSERT_CONTAINS(get_start_error("", mock.url), "certificate");
        ASSERT_CONTAINS(
                get_start_error("--ca-file cert.pem", format_string("https://localhost:%d/mcp", mock.port)),
                "name");
        ASSERT_EQUAL(http_mock_count(&mock, "got initialize"), 1);
}

Test(remote_tls_auth, same_origin_redirect_keeps_body_and_headers) {
        struct http_mock mock = start_daemon_and_mock("");

        http_mock_set_response(&mock, "tools.call", "{'status':307,'headers':{'location':'/mcp/'}}");
        http_mock_set_response(&mock, "DELETE", "{'status':308,'headers':{'location':'mcp/'}}");

        struct host *host = host_connect("--header 'X-Who: a' --url %s", mock.url);
        ASSERT_TEXT(get_received_header(host, "x-who"), "a");
        host_finish(host);
        WAIT_UNTIL(http_mock_count(&mock, "deleted") == 1);
}

Test(remote_tls_auth, cross_origin_redirect_is_not_followed) {
        struct http_mock mock = start_daemon_and_mock(""), other = http_mock_start("");

        http_mock_set_response(&mock, "initialize",
                               format_string("{'status':307,'headers':{'location':'%s'}}", other.url));
        ASSERT_CONTAINS(get_start_error("--header 'X-Key: hunter2'", mock.url), "another origin");

        http_mock_set_response(&mock, "initialize", "{'status':405}");
        http_mock_set_response(&mock, "GET",
                               format_string("{'headers':{'content-type':'text/event-stream'},'body':'event: "
                                             "endpoint\\ndata: %s\\n\\n'}",
                                             other.url));
        ASSERT_CONTAINS(get_start_error("--header 'X-Key: hunter3'", mock.url), "another origin");
        ASSERT_EQUAL(http_mock_count(&other, "got "), 0);
}

Test(remote_tls_auth, redirect_loop_fails) {
        struct http_mock mock = start_daemon_and_mock("");

        http_mock_set_response(&mock, "initialize", "{'status':307,'headers':{'location':'/mcp'}}");
        ASSERT_CONTAINS(get_start_error("", mock.url), "too many redirects");
}

Test(remote_tls_auth, proxy_settings_come_from_client_and_not_from_broker) {
        struct http_mock mock = http_mock_start(""), proxy = http_mock_start("");
        const char *variables = format_string("export http_proxy=http://127.0.0.1:%d no_proxy=", proxy.port);

        daemon_start_after(variables, "");
        get_received_header(host_connect("--url %s", mock.url), "host");
        ASSERT_EQUAL(http_mock_count(&proxy, "got "), 0);
        get_received_header(host_connect_script("%s; exec mcpool run --url %s", variables, mock.url), "host");
        ASSERT_EQUAL(http_mock_count(&proxy, format_string("got tools.call %s ", mock.url)), 1);
}

Test(remote_tls_auth, error_message_omits_credentials) {
        struct http_mock mock = start_daemon_and_mock("");

        http_mock_set_response(&mock, "initialize",
                               "{'status':500,'body':'bad keys: hunter2222 hunter3333'}");

        const char *message = get_start_error("--header 'Authorization: Bearer hunter2222'",
                                              format_string("%s?key=hunter3333", mock.url));
        ASSERT_CONTAINS(message, "HTTP 500: bad keys");
        ASSERT_NOT_CONTAINS(message, "hunter");
        file_write("secret", "hunter2222");
        ASSERT_NOT_CONTAINS(get_start_error("--header-command 'cat secret'", mock.url), "hunter");
        ASSERT_NOT_CONTAINS(daemon_read_log(), "hunter");
}

Test(remote_tls_auth, concurrent_clients_share_one_header_command_run) {
        struct http_mock mock = start_daemon_and_mock("");
        struct host *hosts[5];
        int ids[ARRAY_SIZE(hosts)];

        file_write("token", "first");
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                hosts[i] = host_start("--eager --header-command 'echo run >>runs; "
                                      "until [ -e go ]; do sleep 0.01; done; cat token' --url %s",
                                      mock.url);
                ids[i] = host_start_initialize(hosts[i], "{}");
                host_wait_until_input_is_read(hosts[i]);
        }
        WAIT_UNTIL(count_leases() == ARRAY_SIZE(hosts) && count_command_runs() > 0);
        file_touch("go");
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                cr_assert(has_json_value(host_wait_for_response(hosts[i], ids[i]), "/result"));
                host_finish(hosts[i]);
        }
        WAIT_UNTIL(http_mock_count(&mock, "deleted") == ARRAY_SIZE(hosts));
        ASSERT_EQUAL(count_command_runs(), 1);
}

Test(remote_tls_auth, token_rotation_reruns_header_command_once) {
        struct http_mock mock = start_daemon_and_mock("");
        struct host *hosts[5];
        int ids[ARRAY_SIZE(hosts)];

        file_write("token", "first");
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
                hosts[i] = host_connect("--eager " HEADER_COMMAND " --url %s", mock.url);
        file_touch("hold.tools.call");
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
                ids[i] = host_start_call(hosts[i], "header", "{'name':'authorization'}");
        WAIT_UNTIL(http_mock_count(&mock, "got tools.call") == ARRAY_SIZE(hosts));
        file_write("next", "second");
        CHECK_SYSCALL(rename("next", "token") == 0 && unlink("hold.tools.call") == 0);
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
                ASSERT_TEXT(get_response_text(host_wait_for_response(hosts[i], ids[i])), "Bearer second");
        ASSERT_EQUAL(count_command_runs(), 2);
        ASSERT_EQUAL(http_mock_count(&mock, "ran header"), ARRAY_SIZE(hosts));
}

Test(remote_tls_auth, rejected_client_does_not_use_token_of_other_client) {
        struct http_mock mock = start_daemon_and_mock("");

        file_write("token", "good");
        ASSERT_TEXT(get_received_header(host_connect("--header-command 'cat token' --url %s", mock.url),
                                        "authorization"),
                    "Bearer good");
        ASSERT_CONTAINS(get_start_error("--header-command 'echo run >>runs; echo stale'", mock.url),
                        "HTTP 401");
        ASSERT_EQUAL(count_command_runs(), 2);
        ASSERT_EQUAL(http_mock_count(&mock, "opened"), 1);
}

Test(remote_tls_auth, header_command_failure_is_reported) {
        struct http_mock mock = start_daemon_and_mock("");

        ASSERT_CONTAINS(get_start_error("--header-command 'exit 7'", mock.url),
                        "header command failed: exited with status 7");
        ASSERT_CONTAINS(get_start_error("--header-command 'echo Please log in'", mock.url), "must print");
        ASSERT_EQUAL(http_mock_count(&mock, "got "), 0);
}

Test(remote_tls_auth, hung_header_command_does_not_outlive_broker) {
        struct http_mock mock = start_daemon_and_mock("");
        struct host *host = host_start(
                "--drain-timeout 1ms --header-command 'echo $$ >pid; exec sleep 100' --url %s", mock.url);

        host_start_initialize(host, "{}");
        WAIT_UNTIL(strchr(file_read("pid"), '\n'));
        host_kill(host);
        ASSERT_EQUAL(daemon_stop(daemon_get_pid()), 0);
        WAIT_UNTIL_EXITED(file_wait_for_pid("pid"));
}
