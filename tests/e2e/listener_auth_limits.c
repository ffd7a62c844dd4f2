/* Authentication, request validation and resource limits of the HTTP listener. */

#include <sys/resource.h>
#include <sys/socket.h>

#include "tests/support/http_client.h"

SANDBOX_SUITE(listener_auth_limits);

static int get_status_with_headers(struct http_client client, const char *extra_headers) {
        client.extra_headers = extra_headers;
        return http_response_get_status(modern_start_request(&client, "tools/list", nullptr, ""));
}

static int get_status_with_token(struct http_client client, const char *token) {
        client.token = token;
        return get_status_with_headers(client, nullptr);
}

static const char *get_startup_error(const char *flags) {
        struct shell_result result = run_shell("mcpoold --socket \"$MCPOOL_SOCKET\" %s", flags);

        cr_assert_neq(result.status, 0);
        return result.err;
}

Test(listener_auth_limits, unsafe_or_ambiguous_options_are_rejected) {
        file_write("tokens", ALICE);
        ASSERT_CONTAINS(get_startup_error("--listen 127.0.0.1:0"), "--token-file");
        ASSERT_CONTAINS(get_startup_error("--listen 0.0.0.0:0 --no-auth"), "loopback only");
        ASSERT_CONTAINS(get_startup_error("--listen [::]:0 --no-auth"), "loopback only");
        ASSERT_CONTAINS(get_startup_error("--listen 127.0.0.1:0 --no-auth --token-file tokens"), "--no-auth");
        ASSERT_CONTAINS(get_startup_error("--listen 8080 --no-auth"), "127.0.0.1:8080");
        ASSERT_EQUAL(run_shell("mcpoold --listen 8080 --no-auth").status, 2);
        ASSERT_CONTAINS(get_startup_error("--listen 127.0.0.1:70000 --no-auth"), "127.0.0.1:70000");
        ASSERT_CONTAINS(get_startup_error("--listen 127.0.0.1:0 --no-auth --allow-origin example.com"),
                        "https://");
        ASSERT_CONTAINS(get_startup_error("--listen 127.0.0.1:0 --no-auth --allow-host '*'"),
                        "one host name");
}

Test(listener_auth_limits, port_in_use_is_reported) {
        int port = listener_start("").port;

        ASSERT_CONTAINS(get_startup_error(format_string(
                                "--socket \"$PWD/other\" --listen 127.0.0.1:%d --no-auth", port)),
                        format_string("127.0.0.1:%d: Address already in use", port));
}

Test(listener_auth_limits, invalid_token_file_error_names_line_and_omits_token) {
        static const char *const cases[][2] = {
                { "# nothing yet\\n\\n", "holds no token" },
                { "# first\\nTOKEN=" ALICE "\\n", "line 2" },
                { "\"" ALICE "\"\\n", "no quotes" },
                { ALICE "#x\\n", "line 1" },
                { ALICE " a\\n" BOB "\\n" ALICE " b\\n", "line 3: the same token as on line 1" },
                { "\\377\\376a\\000b\\000", "UTF-16" },
        };

        ASSERT_CONTAINS(get_startup_error("--listen 127.0.0.1:0 --token-file tokens"), "No such file");
        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                run_and_get_stdout("printf '%s' >tokens", cases[i][0]);
                const char *error_message = get_startup_error("--listen 127.0.0.1:0 --token-file tokens");
                ASSERT_CONTAINS(error_message, cases[i][1]);
                ASSERT_NOT_CONTAINS(error_message, ALICE);
        }
}

Test(listener_auth_limits, token_file_accepts_bom_crlf_and_comments) {
        file_write("tokens",
                   "\xef\xbb\xbf" ALICE "\r\n\r\n# bob's\r\n \tBearer " BOB "\t team b  # ours \r\nY2Fyb2w=");
        struct http_client client = listener_start("");

        ASSERT_EQUAL(get_status_with_token(client, ALICE), 200);
        ASSERT_EQUAL(get_status_with_token(client, BOB), 200);
        ASSERT_EQUAL(get_status_with_token(client, "Y2Fyb2w="), 200);
        ASSERT_EQUAL(get_status_with_token(client, "Bearer"), 401);
        ASSERT_EQUAL(get_status_with_token(client, "team"), 401);
        ASSERT_CONTAINS(daemon_read_log(), "line 5 of the token file is short");
        ASSERT_NOT_CONTAINS(daemon_read_log(), "Y2Fyb2w");
}

Test(listener_auth_limits, unauthenticated_request_starts_no_server) {
        struct http_client client = listener_start("");
        struct http_client unauthenticated_client = { .port = client.port, .path = "/mcp/absent" };
        struct http_response *response = http_client_post(&unauthenticated_client, INITIALIZE_LINE);

        ASSERT_EQUAL(http_response_get_status(response), 401);
        ASSERT_CONTAINS(http_response_get_header(response, "WWW-Authenticate"), "Bearer");
        WAIT_UNTIL(http_response_is_disconnected(response));
        ASSERT_EQUAL(get_status_with_token(client, ALICE "x"), 401);
        ASSERT_EQUAL(get_status_with_token(client, "alice"), 401);
        ASSERT_EQUAL(get_status_with_token(client, ""), 401);
        ASSERT_EQUAL(get_status_with_headers(client, "Authorization: Basic " ALICE "\r\n"), 401);
        ASSERT_EQUAL(mock_log_count("started"), 0);
        ASSERT_EQUAL(get_status_with_headers(client, "Authorization: bearer  " ALICE " \r\n"), 200);
}

Test(listener_auth_limits, no_auth_is_allowed_on_loopback) {
        struct http_client client = { .port = reserve_free_port(), .path = "/mcp/mock/" };

        config_write_mock("");
        daemon_start("--config config.json --listen localhost:%d --no-auth", client.port);
        ASSERT_TEXT(get_response_text(modern_call(&client, "echo", "{'text':'hi'}")), "hi");
        ASSERT_EQUAL(get_status_with_headers(client, "Host: rebound.example\r\n"), 403);
}

Test(listener_auth_limits, healthz_is_public_and_metrics_require_token) {
        struct http_client client = listener_start("");
        struct http_client probe = { .port = client.port,
                                     .path = "/healthz",
                                     .extra_headers = "Host: node.example\r\n" };

        ASSERT_TEXT(http_response_read_body(http_client_send(&probe, "GET", "")), "ok\n");
        probe = (struct http_client){ .port = client.port, .path = "/metrics" };
        ASSERT_EQUAL(http_response_get_status(http_client_send(&probe, "GET", "")), 401);
        probe.token = BOB;
        ASSERT_CONTAINS(http_response_read_body(http_client_send(&probe, "GET", "")), "# TYPE mcpool_");
        ASSERT_EQUAL(http_response_get_status(http_client_send(&probe, "POST", "{}")), 405);
}

Test(listener_auth_limits, host_and_origin_headers_are_validated) {
        struct http_client client =
                listener_start("--allow-host mcp.example --allow-origin https://app.example/");

        ASSERT_EQUAL(get_status_with_headers(client, "Host: MCP.example:443\r\n"), 200);
        ASSERT_EQUAL(get_status_with_headers(client, "Host: [::1]:80\r\n"), 200);
        ASSERT_EQUAL(get_status_with_headers(client, "Host: mcp.example.evil.example\r\n"), 403);
        ASSERT_EQUAL(get_status_with_headers(client, "Host: 127.0.0.1.evil.example\r\n"), 403);
        ASSERT_EQUAL(get_status_with_headers(client, "Origin: https://app.example\r\n"), 200);
        ASSERT_EQUAL(get_status_with_headers(client, "Origin: http://localhost:6274\r\n"), 200);
        ASSERT_EQUAL(get_status_with_headers(client, "Origin: http://app.example\r\n"), 403);
        ASSERT_EQUAL(get_status_with_headers(client, "Origin: http://localhost.evil.example\r\n"), 403);
        ASSERT_EQUAL(get_status_with_headers(client, "Origin: null\r\n"), 403);
}

Test(listener_auth_limits, preflight_passes_only_for_allowed_origin) {
        struct http_client browser = listener_start("--allow-origin https://app.example");

        browser.token = nullptr;
        browser.extra_headers = "Origin: https://app.example\r\n";
        struct http_response *response = http_client_send(&browser, "OPTIONS", "");
        ASSERT_EQUAL(http_response_get_status(response), 204);
        ASSERT_TEXT(http_response_get_header(response, "Access-Control-Allow-Origin"), "https://app.example");

        browser.extra_headers = "Origin: http://localhost:3000\r\n";
        ASSERT_TEXT(http_response_get_header(http_client_send(&browser, "OPTIONS", ""),
                                             "Access-Control-Allow-Origin"),
                    "");
}

Test(listener_auth_limits, invalid_requests_get_matching_http_status) {
        struct http_client client = listener_start("");
        struct http_client wrong_path_client = client;

        ASSERT_EQUAL(get_status_with_headers(client, "Accept: application/json\r\n"), 406);
        ASSERT_EQUAL(get_status_with_headers(client, "Content-Type: text/plain\r\n"), 415);
        ASSERT_EQUAL(http_response_get_status(http_client_send(&client, "PUT", "{}")), 405);
        ASSERT_EQUAL(http_response_get_status(http_client_send(&client, "GET", "")), 405);
        ASSERT_ERROR(http_response_read_json(http_client_post(&client, "{'jsonrpc':")), ERROR_PARSE);
        ASSERT_EQUAL(http_response_get_status(http_client_send(&client, "POST", "")), 400);
        wrong_path_client.path = "/mcp/absent";
        ASSERT_EQUAL(get_status_with_headers(wrong_path_client, nullptr), 404);
        ASSERT_CONTAINS(get_error_message(http_response_read_json(
                                http_client_post(&wrong_path_client, INITIALIZE_LINE))),
                        "absent");
        wrong_path_client.path = "/";
        ASSERT_EQUAL(get_status_with_headers(wrong_path_client, nullptr), 404);
        ASSERT_EQUAL(mock_log_count("started"), 0);
        ASSERT_EQUAL(get_status_with_headers(
                             client, "Accept: */*\r\nContent-Type: Application/JSON; charset=utf-8\r\n"),
                     200);
}

Test(listener_auth_limits, oversize_body_is_rejected_from_headers) {
        struct http_client client = listener_start("");
        struct http_response *response = http_client_connect(client.port);

        http_client_write(response, span_from_string(http_client_format_headers(&client, "POST",
                                                                                LIMIT_MESSAGE_BYTES + 1)));
        ASSERT_EQUAL(http_response_get_status(response), 413);

        client.token = nullptr;
        response = http_client_connect(client.port);
        http_client_write(response, span_from_string(http_client_format_headers(&client, "POST", MIB)));
        ASSERT_EQUAL(http_response_get_status(response), 401);
}

Test(listener_auth_limits, chunked_body_is_accepted_up_to_limit) {
        struct http_client client = listener_start("");
        const char *chunk = format_string("100000\r\n%s\r\n", repeat_string(" ", MIB));
        const char *last = replace_single_quotes(
                format_string("%zx\r\n%s\r\n0\r\n\r\n", strlen(INITIALIZE_LINE), INITIALIZE_LINE));

        client.extra_headers = "Transfer-Encoding: chunked\r\n";
        for (size_t chunk_count = 2; chunk_count <= 64; chunk_count += 62) {
                struct http_response *response = http_client_connect(client.port);

                http_client_write(response, span_from_string(http_client_format_headers(&client, "POST", 0)));
                for (size_t i = 0; i < chunk_count; i++)
                        http_client_write(response, span_from_string(chunk));
                http_client_write(response, span_from_string(last));
                ASSERT_EQUAL(http_response_get_status(response),
                             chunk_count * MIB < LIMIT_MESSAGE_BYTES ? 200 : 413);
        }
}

Test(listener_auth_limits, total_size_of_pending_bodies_is_limited) {
        struct http_client client = listener_start("");
        struct http_response *pending_requests[8];

        client.extra_headers = "Expect: 100-continue\r\n";
        for (size_t i = 0; i < ARRAY_SIZE(pending_requests); i++) {
                pending_requests[i] = http_client_connect(client.port);
                http_client_write(pending_requests[i], span_from_string(http_client_format_headers(
                                                               &client, "POST", LIMIT_MESSAGE_BYTES)));
                ASSERT_EQUAL(http_response_get_status(pending_requests[i]), 100);
        }
        ASSERT_EQUAL(get_status_with_headers(client, nullptr), 503);
        http_response_disconnect(pending_requests[0]);
        WAIT_UNTIL(get_status_with_headers(client, nullptr) == 200);
}

static bool send_byte_and_check_closed(struct http_response *response) {
        send(response->fd, "a", 1, MSG_NOSIGNAL);
        return http_response_is_disconnected(response);
}

Test(listener_auth_limits, slow_senders_are_disconnected_and_slow_calls_continue) {
        struct http_client client = listener_start("");
        struct http_response *call = modern_start_call(&client, "echo", "{'text':'late','after':'go'}");
        struct http_response *silent = http_client_connect(client.port);
        struct http_response *slow_headers = http_client_connect(client.port);
        struct http_response *slow_body = http_client_connect(client.port);

        http_client_write(slow_headers, SPAN("POST /mcp/mock HTTP/1.1\r\nX-Slow: "));
        http_client_write(slow_body, span_from_string(http_client_format_headers(&client, "POST", MIB)));
        WAIT_UNTIL(send_byte_and_check_closed(slow_headers) + send_byte_and_check_closed(slow_body) +
                           http_response_is_disconnected(silent) ==
                   3);

        /* The response to a long call becomes an event stream, so that no proxy times it out. */
        ASSERT_TEXT(http_response_get_header(call, "Content-Type"), "text/event-stream");
        file_touch("go");
        ASSERT_TEXT(get_response_text(http_response_read_final_message(call)), "late");
}

Test(listener_auth_limits, connection_limit_reserves_descriptors_for_local_clients) {
        struct http_client client = listener_start_after("ulimit -n 128", "--threads 1");
        struct http_response *idle[64];

        for (size_t i = 0; i < ARRAY_SIZE(idle); i++)
                idle[i] = http_client_connect(client.port);
        ASSERT_EQUAL(http_response_get_status(http_client_connect(client.port)), 503);
        ASSERT_EQUAL(get_response_number(host_call_once("--server mock", "counter")), 1);
        for (size_t i = 0; i < ARRAY_SIZE(idle); i++)
                http_response_disconnect(idle[i]);
        WAIT_UNTIL(process_count_fds(daemon_get_pid()) < 64);
        ASSERT_EQUAL(get_status_with_headers(client, nullptr), 200);
}

static uint64_t get_cpu_time(pid_t pid) {
        struct timespec cpu_time;
        clockid_t clock;

        CHECK_SYSCALL(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &cpu_time) == 0);
        return (uint64_t)cpu_time.tv_sec * SECOND + (uint64_t)cpu_time.tv_nsec;
}

Test(listener_auth_limits, accept_without_free_descriptor_does_not_spin) {
        struct http_client client = listener_start("");
        pid_t daemon = daemon_get_pid();
        struct rlimit old_limit;

        CHECK_SYSCALL(prlimit(daemon, RLIMIT_NOFILE, nullptr, &old_limit) == 0);
        CHECK_SYSCALL(prlimit(daemon, RLIMIT_NOFILE, &(struct rlimit){ 3, old_limit.rlim_max }, nullptr) ==
                      0);
        struct http_response *response = modern_start_call(&client, "counter", "{}");
        WAIT_UNTIL(strstr(daemon_read_log(), "Too many open files"));

        uint64_t start = get_cpu_time(daemon);
        ASSERT_HOLDS_FOR(get_cpu_time(daemon) - start < 200 * MILLISECOND, SECOND);
        CHECK_SYSCALL(prlimit(daemon, RLIMIT_NOFILE, &old_limit, nullptr) == 0);
        ASSERT_EQUAL(get_response_number(http_response_read_final_message(response)), 1);
        ASSERT_EQUAL(count_occurrences(daemon_read_log(), "Too many open files"), 1);
}
