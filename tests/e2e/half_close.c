/* `mcpool run` in a shell pipeline: EOF on its input is a half-close. */

#include <fcntl.h>

#include "tests/support/support.h"

DAEMON_SUITE(half_close);

#define REQUESTS                                                                                             \
        INITIALIZE_LINE "\n" INITIALIZED_LINE                                                                \
                        "\n" CALL_LINE("1", "counter", "{}") "\n" CALL_LINE("2", "counter", "{}") "\n"

static void write_requests(const char *text) {
        file_write("requests", "%s", replace_single_quotes(format_string("%s", text)));
}

static void assert_matches_direct_run(const char *script) {
        const char *direct = run_and_get_stdout("mock_server <requests");

        ASSERT_EQUAL(count_occurrences(direct, "\"result\""), 3);
        ASSERT_TEXT(run_and_get_stdout("%s", script), direct);
}

Test(half_close, piped_requests_get_responses_in_every_mode) {
        static const char *const options[] = { "",          "--mode reuse", "--mode shared", "--mode serial",
                                               "--scope s", "--spares 1" };

        write_requests(REQUESTS);
        for (size_t i = 0; i < ARRAY_SIZE(options); i++)
                assert_matches_direct_run(format_string(
                        "printf '%%s\\n' \"$(cat requests)\" | mcpool run %s -- mock_server | cat",
                        options[i]));
        ASSERT_EQUAL(COUNTER(checkout_count), ARRAY_SIZE(options));
}

Test(half_close, regular_files_work_as_stdin_and_stdout) {
        write_requests(REQUESTS);
        assert_matches_direct_run("mcpool run -- mock_server <requests >replies && cat replies");
}

Test(half_close, last_line_without_newline_gets_response) {
        write_requests(REQUESTS);
        assert_matches_direct_run("printf %s \"$(cat requests)\" | mcpool run --mode reuse -- mock_server");
}

Test(half_close, bom_crlf_and_blank_lines_are_accepted) {
        write_requests(REQUESTS);
        assert_matches_direct_run(
                "{ printf '\\357\\273\\277'; sed 's/$/\\r\\n\\r\\n /' requests; } | mcpool run "
                "--mode reuse -- "
                "mock_server");
}

Test(half_close, single_byte_writes_are_accepted) {
        write_requests(REQUESTS);
        assert_matches_direct_run("dd bs=1 status=none <requests | mcpool run -- mock_server");
        assert_matches_direct_run("dd bs=1 status=none <requests | mcpool run --mode reuse -- mock_server");
}

Test(half_close, pipelined_requests_get_responses_in_order) {
        const char *responses;

        write_requests(INITIALIZE_LINE "\n" INITIALIZED_LINE "\n");
        run_and_get_stdout("seq -f '%s' 5000 >>requests",
                           replace_single_quotes(format_string(CALL_LINE("%%g", "counter", "{}"))));
        responses = run_and_get_stdout("cat requests | mcpool run -- mock_server | cat");
        ASSERT_EQUAL(count_occurrences(responses, "\n"), 5001);
        ASSERT_TEXT(responses, run_and_get_stdout("mock_server <requests"));
}

Test(half_close, eof_waits_for_call_pipelined_with_handshake) {
        struct host *host = host_start("--mode reuse -- mock_server");

        host_send(host,
                  INITIALIZE_LINE "\n" INITIALIZED_LINE "\n" CALL_LINE("7", "counter", "{'after':'go'}"));
        mock_wait_for_message("go");
        host_close_input(host);
        ASSERT_HOLDS_FOR(mock_log_count("cancelled") == 0 && process_is_alive(host->pid), 300 * MILLISECOND);
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(host, 7)), 1);
        ASSERT_EQUAL(host_finish(host), 0);
}

/* The response to initialize is in the pipe before the next write, but the host has not read it. */
Test(half_close, eof_waits_for_call_when_host_read_no_response) {
        struct host *host = host_start("--mode reuse -- mock_server");

        host_send(host, INITIALIZE_LINE);
        WAIT_UNTIL(fd_is_ready(host->output, POLLIN));
        CHECK_SYSCALL(dprintf(host->input, "%s\n",
                              replace_single_quotes(
                                      format_string(CALL_LINE("7", "counter", "{'after':'go'}")))) > 0);
        mock_wait_for_message("go");
        host_close_input(host);
        ASSERT_HOLDS_FOR(mock_log_count("cancelled") == 0, 200 * MILLISECOND);
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(host, 7)), 1);
}

Test(half_close, eof_waits_for_call_of_slow_writer_in_shell_pipeline) {
        write_requests(INITIALIZE_LINE "\n");
        file_write("call", "%s\n",
                   replace_single_quotes(format_string(CALL_LINE("7", "counter", "{'after':'go'}"))));

        pid_t pipeline =
                process_start("{ cat requests; until grep -qs result out; do sleep 0.01; done; cat call; } | "
                              "mcpool run --mode reuse -- mock_server | cat >out");
        mock_wait_for_message("after");
        ASSERT_HOLDS_FOR(mock_log_count("cancelled") == 0, 100 * MILLISECOND);
        file_touch("go");
        ASSERT_EQUAL(process_wait(pipeline), 0);
        ASSERT_CONTAINS(file_read("out"), "\"id\":7,\"result\"");
}

Test(half_close, eof_from_interactive_host_cancels_calls) {
        static const char *const options[] = { "--mode reuse", "--mode shared", "--scope s", "--spares 1" };

        for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
                struct host *host = host_connect("%s -- mock_server --cancel drop", options[i]);
                pid_t server = host_get_server_pid(host);
                int id = start_blocked_call(host, "counter", format_string("never-%zu", i));

                ASSERT_EQUAL(host_finish(host), 0);
                cr_assert_not(host_has_response(host, id));
                WAIT_UNTIL(mock_log_count_for_server(server, "notifications/cancelled") == 1);
        }
}

Test(half_close, eof_cancels_calls_through_wrapper_pipeline) {
        struct host *host = host_connect_script("cat | mcpool run --mode reuse -- mock_server --cancel drop");

        start_blocked_call(host, "counter", "never");
        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL(mock_log_count("notifications/cancelled") == 1);
}

Test(half_close, background_pipeline_outlives_parent_shell) {
        file_write("in", "%s",
                   replace_single_quotes(format_string(
                           INITIALIZE_LINE "\n" CALL_LINE("1", "counter", "{'after':'go'}") "\n")));
        run_and_get_stdout(
                "cat in | mcpool run --mode reuse -- mock_server | cat > out & until grep -qs counter %s; "
                "do sleep "
                "0.01; done",
                MOCK_LOG_FILE);
        file_touch("go");
        WAIT_UNTIL(strstr(file_read("out"), "content"));
}

Test(half_close, server_request_after_eof_gets_error) {
        struct host *host = host_start("--mode reuse -- mock_server --start-after go");

        host_start_initialize(host, "{'elicitation':{}}");
        int id = host_start_call(host, "elicit", "{}");
        host_close_input(host);
        file_touch("go");
        ASSERT_EQUAL(
                get_json_integer(parse_json(get_response_text(host_wait_for_response(host, id))), "/code"),
                ERROR_NO_CLIENT);
        ASSERT_EQUAL(host_finish(host), 0);
}

static void finish_with_open_listen(const char *options) {
        struct host *host = host_start("%s -- mock_server", options);

        host_use_modern_protocol(host, "{}");
        host_request(host, "subscriptions/listen", "{'notifications':{'toolsListChanged':true}}");
        host_wait_for_method(host, "notifications/subscriptions/acknowledged");
        ASSERT_EQUAL(host_finish(host), 0);
}

Test(half_close, eof_ends_open_listen_default) {
        finish_with_open_listen("");
        WAIT_UNTIL(count_sessions() == 0);
}

Test(half_close, eof_ends_open_listen_reuse) {
        finish_with_open_listen("--mode reuse");
        WAIT_UNTIL(count_leases() == 0);
}

Test(half_close, empty_input_starts_no_pooled_server) {
        ASSERT_TEXT(run_and_get_stdout("mcpool run --mode reuse -- mock_server"), "");
        ASSERT_EQUAL(COUNTER(start_count), 0);
}

Test(half_close, sockets_work_as_stdin_and_stdout) {
        struct host *host = host_start_on_sockets("exec mcpool run -- mock_server");
        const char *text = repeat_string("0123456789", 200000);

        host_initialize(host, "{}");
        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'%s'}", text)), text);
        ASSERT_EQUAL(host_finish(host), 0);
}

static long get_fd_flags(pid_t pid, int fd) {
        const char *line = strstr(file_read(format_string("/proc/%d/fdinfo/%d", pid, fd)), "flags:");

        CHECK_SYSCALL(line);
        return strtol(line + strlen("flags:"), nullptr, 8);
}

Test(half_close, host_descriptors_stay_blocking) {
        const char *script = "exec 7<&0 8>&1; exec mcpool run -- mock_server";
        struct host *hosts[] = { host_start_script("%s", script), host_start_on_sockets(script) };

        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                host_initialize(hosts[i], "{}");
                host_get_server_pid(hosts[i]);
                ASSERT_EQUAL(get_fd_flags(hosts[i]->pid, 7) & O_NONBLOCK, 0);
                ASSERT_EQUAL(get_fd_flags(hosts[i]->pid, 8) & O_NONBLOCK, 0);
        }
}
