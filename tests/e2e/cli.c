/* The commands of `mcpool`, and the shim's handling of its standard streams. */

#include <fcntl.h>
#include <pty.h>
#include <sys/file.h>
#include <sys/socket.h>

#include "common/deadline.h"
#include "common/endpoint.h"
#include "common/frame.h"
#include "tests/support/support.h"

#define HANDSHAKE_LINES INITIALIZE_LINE "\n" INITIALIZED_LINE "\n"
#define ECHO_LINE CALL_LINE("1", "echo", "{'text':'%s'}") "\n"

SANDBOX_SUITE(cli);
DAEMON_SUITE(shim);

static void assert_exits_with(const char *script, int status, const char *message) {
        struct shell_result result = run_shell("%s", script);

        cr_assert_eq(result.status, status, "%s: status %d: %s", script, result.status, result.err);
        ASSERT_CONTAINS(result.err, message);
        ASSERT_NOT_CONTAINS(result.err, "hunter2");
}

static const char *format_echo_requests(const char *text) {
        return replace_single_quotes(format_string(HANDSHAKE_LINES ECHO_LINE, text));
}

static const char *get_echoed_text(const char *output) {
        ASSERT_EQUAL(count_occurrences(output, "\n"), 2);
        return get_response_text(parse_json(strchr(output, '\n') + 1));
}

Test(cli, every_command_has_help_with_example) {
        const char *commands[] = { "run", "call", "tools", "end", "restart", "reload", "stop" };

        ASSERT_TEXT(run_and_get_stdout("mcpool --version"), "mcpool " MCPOOL_VERSION "\n");
        for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
                ASSERT_CONTAINS(run_and_get_stdout("mcpool --help"), format_string("\n  %s ", commands[i]));
                ASSERT_CONTAINS(run_and_get_stdout("mcpool help %s", commands[i]),
                                format_string("\n  mcpool %s", commands[i]));
        }
        for (int option = 0; option < OPTION_COUNT; option++)
                ASSERT_CONTAINS(run_and_get_stdout("mcpool run --help"),
                                format_string("--%s ", option_get_name(option)));
}

Test(cli, usage_error_is_reported_without_starting_broker) {
        file_touch("data");
        assert_exits_with("mcpool", 2, "Usage:");
        assert_exits_with("mcpool walk", 2, "unknown command 'walk'");
        assert_exits_with("mcpool run", 2, "give a TARGET");
        assert_exits_with("mcpool run mock_server hunter2", 2, "goes after \"--\"");
        assert_exits_with("mcpool run --key=hunter2 -- mock_server", 2, "unknown option '--key'");
        assert_exits_with("mcpool run --tenant -- mock_server", 2, "no value for '--tenant'");
        assert_exits_with("mcpool run --mode fast -- mock_server", 2, "private, reuse, shared");
        assert_exits_with("mcpool run --server a -- mock_server", 2, "only one TARGET");
        assert_exits_with("mcpool run --header 'A: hunter2' -- mock_server", 2, "for a URL");
        assert_exits_with("mcpool run --scope a --scope-owner 2147483647 -- mock_server", 2,
                          "no process 2147483647");
        assert_exits_with("mcpool run -- no-such-server", 127, "no-such-server: command not found");
        assert_exits_with("mcpool run -- ./data", 126, "Permission denied");
        assert_exits_with("mcpool call -- mock_server", 2, "TOOL");
        assert_exits_with("mcpool call echo '{text:1}' -- mock_server", 2, "at byte 1");
        assert_exits_with("mcpool end", 2, "what to end");
        assert_exits_with("mcpool reload", 69, "no broker is running");
        assert_exits_with("mcpool restart any", 69, "no broker is running");
        assert_exits_with("mcpool stop", 0, "no broker is running");
        cr_assert_not(file_exists("socket.lock"));
}

Test(cli, unknown_option_in_short_option_group_names_whole_argument) {
        assert_exits_with("mcpool logs -xf", 2, "unknown option '-xf'");
}

Test(cli, call_prints_result_and_reports_failure_in_exit_status) {
        file_write("arguments", "\xef\xbb\xbf{\r\n  \"text\": \"hello\"\r\n}\r\n");

        ASSERT_TEXT(get_json_string(
                            parse_json(run_and_get_stdout("mcpool call echo - -- mock_server <arguments")),
                            "/content/0/text"),
                    "hello");
        ASSERT_CONTAINS(run_and_get_stdout("mcpool call get_pid -- mock_server --era modern"), "resultType");
        assert_exits_with("mcpool call --protocol 2025-11-25 get_pid -- mock_server --era modern", 1,
                          "error -32");
        assert_exits_with("mcpool call crash '{\"status\":9,\"text\":\"oh no\"}' -- mock_server", 1, "oh no");
        assert_exits_with("mcpool call get_pid -- mock_server >/dev/full", 1, "No space left");

        struct shell_result failed = run_shell("mcpool call fail -- mock_server");
        ASSERT_EQUAL(failed.status, 1);
        ASSERT_CONTAINS(failed.out, "isError");
}

Test(cli, tools_follows_cursors_and_escapes_control_characters) {
        file_write("pages.sed", "%s",
                   replace_single_quotes(format_string(
                           "%s",
                           "s/.*'id':([0-9]+),'method':'initialize'.*/\\1 "
                           "'protocolVersion':'2025-11-25','capabilities':{}/\n"
                           "s/.*'id':([0-9]+),.*'cursor':''.*/\\1 'tools':[{'name':'second'}]/\n"
                           "s/.*'id':([0-9]+),.*/\\1 "
                           "'nextCursor':'','tools':[{'name':'first','description':'a\\\\u001bb\\\\nc'}]/\n"
                           "s/^([0-9]+) (.*)/{'jsonrpc':'2.0','id':\\1,'result':{\\2}}/p\n")));

        ASSERT_TEXT(run_and_get_stdout("mcpool tools -- sed -unEf pages.sed | tr -s ' '"),
                    "first a\\x1bb\nsecond\n");
        ASSERT_TEXT(
                get_json_string(parse_json(run_and_get_stdout("mcpool tools --json -- sed -unEf pages.sed")),
                                "/tools/1/name"),
                "second");
}

Test(cli, call_reports_protocol_era_mismatch) {
        assert_exits_with("mcpool call --protocol 2026-07-28 get_pid -- mock_server --era legacy", 1,
                          "only revisions before 2026-07-28");
}

Test(cli, restart_selects_pool_by_id_among_equal_names) {
        run_and_get_stdout(
                "for t in a b; do mcpool call --mode reuse --tenant $t get_pid -- mock_server; done");
        run_and_get_stdout("mcpool restart 1");
        WAIT_UNTIL_EXITED(mock_wait_for_server(1));
        ASSERT_CONTAINS(run_and_get_stdout("mcpool call --mode reuse --tenant b get_pid -- mock_server"),
                        format_string("%d", mock_wait_for_server(2)));
}

Test(cli, second_serial_pool_of_same_command_logs_warning) {
        run_and_get_stdout("for v in a b; do V=$v mcpool call --mode serial get_pid -- mock_server; done");
        WAIT_UNTIL(strstr(daemon_read_log(), "earlier serial pool, whose key differs in: $V"));
}

Test(cli, stop_returns_after_broker_and_servers_exit) {
        run_and_get_stdout("mcpool call --mode reuse get_pid -- mock_server");
        pid_t broker = daemon_get_pid();

        assert_exits_with("mcpool restart other", 1, "no pool is called 'other'");
        ASSERT_TEXT(run_and_get_stdout("mcpool stop"), "");
        cr_assert_not(process_is_alive(broker));
        ASSERT_EQUAL(count_alive(mock_list_servers()), 0);
}

Test(cli, client_waits_for_exiting_broker_to_release_lock) {
        int lock = open("socket" ENDPOINT_LOCK, O_RDWR | O_CREAT | O_CLOEXEC, 0600);

        CHECK_SYSCALL(lock >= 0 && flock(lock, LOCK_EX) == 0);
        pid_t client = process_start("mcpool call counter -- mock_server");
        WAIT_UNTIL(file_exists("socket" ENDPOINT_START));
        close(lock);
        ASSERT_EQUAL(process_wait(client), 0);
}

/* Listens on the broker's socket path, so that the test can act as the broker. */
static int listen_as_broker(void) {
        return bind_unix_socket(getenv("MCPOOL_SOCKET"), SOCK_STREAM);
}

static int accept_client(int listener) {
        CHECK_SYSCALL(deadline_wait(listener, POLLIN, get_monotonic_time() + WAIT_TIMEOUT) == 0);
        return accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
}

Test(cli, broker_that_disconnects_before_hello_is_replaced) {
        int listener = listen_as_broker();
        struct host *host = host_start("--mode reuse -- mock_server");
        int client = accept_client(listener);

        close(listener);
        close(client);
        host_initialize(host, "{}");
        ASSERT_EQUAL(count_sessions(), 1);
}

Test(cli, broker_version_mismatch_is_reported_and_shim_falls_back) {
        struct frame hello = { .type = FRAME_HELLO, .version = FRAME_VERSION + 1, .text = SPAN("9.9.9") };
        const char *options[] = { "--mode shared", "--spares 1" };
        int listener = listen_as_broker();

        file_write("requests", "%s", format_echo_requests("direct"));
        for (size_t falls_back = 0; falls_back < ARRAY_SIZE(options); falls_back++) {
                pid_t shim =
                        process_start("exec mcpool run %s -- mock_server <requests", options[falls_back]);

                CHECK_SYSCALL(frame_send(accept_client(listener), &hello, TIMEOUT_INFINITE) == 0);
                ASSERT_EQUAL(process_wait(shim), falls_back ? 0 : 69);
                ASSERT_CONTAINS(process_read_stderr(shim), "9.9.9");
                ASSERT_CONTAINS(process_read_stderr(shim), format_string("kill %d", getpid()));
                ASSERT_EQUAL(count_occurrences(process_read_stdout(shim), "direct"), falls_back);
        }
}

Test(cli, unresponsive_broker_is_bypassed_and_reads_no_input_on_resume) {
        pid_t broker = daemon_start("%s", "");

        sandbox_use_default_broker_timeout();
        process_stop(broker);
        struct host *host = host_start("-- mock_server");
        pid_t server = mock_wait_for_server(1);
        process_signal(broker, SIGCONT);

        ASSERT_CONTAINS(process_read_stderr(host->pid), "does not respond");
        run_and_get_stdout("mcpool end nothing");
        host_initialize(host, "{}");
        ASSERT_EQUAL(host_get_server_pid(host), server);
        ASSERT_EQUAL(COUNTER(checkout_count), 0);
}

Test(cli, recursive_invocation_is_rejected) {
        script_write("direct", "exec mcpool run -- ./direct");
        assert_exits_with("MCPOOL_SOCKET=/dev/null/socket ./direct", 1, "invokes itself");

        script_write("named", "exec mcpool run --server named");
        file_write("config.json", "{\"mcpServers\":{\"named\":{\"command\":\"%s\"}}}",
                   get_sandbox_path("named"));
        daemon_start("--config config.json");
        assert_exits_with("mcpool call get_pid --server named", 1, "invokes itself");
        assert_exits_with("mcpool call get_pid -- ./direct", 1, "invokes itself");
}

Test(shim, runs_as_server_of_another_shim) {
        struct host *host = host_connect("-- mcpool run -- mock_server");

        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'nested'}")), "nested");
        ASSERT_EQUAL(count_sessions(), 2);
        ASSERT_TEXT(get_response_text(
                            host_call(host_connect("-- mock_server"), "env", "{'name':'MCPOOL_NESTED'}")),
                    "(unset)");
}

Test(shim, relays_files_and_named_fifos) {
        const char *text = repeat_string("0123456789abcdef", 100000);

        file_write("requests", "%s", format_echo_requests(text));
        cr_assert(!strcmp(get_echoed_text(run_and_get_stdout(
                                  "mcpool run -- mock_server <requests >replies && cat replies")),
                          text));
        cr_assert(!strcmp(
                get_echoed_text(run_and_get_stdout(
                        "mkfifo in out; cat requests >in & mcpool run -- mock_server <in >out & cat out")),
                text));
        assert_exits_with("mcpool run -- mock_server <requests >/dev/full", 1, "No space left");
        assert_exits_with("mcpool run -- mock_server <&- 2>&-", 0, "");
}

Test(shim, relays_terminal_until_eof) {
        CLEANUP(buffer_deinit) struct buffer screen = {};
        const char *input = format_string("%s\4", format_echo_requests("typed"));
        struct termios modes;
        int master = -1, terminal = -1;
        char bytes[512];

        CHECK_SYSCALL(openpty(&master, &terminal, nullptr, nullptr, nullptr) == 0 &&
                      tcgetattr(terminal, &modes) == 0);
        modes.c_lflag &= ~(tcflag_t)ECHO;
        modes.c_oflag &= ~(tcflag_t)OPOST;
        CHECK_SYSCALL(tcsetattr(terminal, TCSANOW, &modes) == 0);
        pid_t shim = process_start_on(terminal, terminal, "exec mcpool run -- mock_server");
        CHECK_SYSCALL(write(master, input, strlen(input)) == (ssize_t)strlen(input));

        ASSERT_EQUAL(process_wait(shim), 0);
        ASSERT_EQUAL(fcntl(terminal, F_GETFL) & O_NONBLOCK, 0);
        close(terminal);
        for (ssize_t n; (n = read(master, bytes, sizeof(bytes))) > 0;)
                buffer_append(&screen, (struct span){ bytes, (size_t)n });
        ASSERT_TEXT(get_echoed_text(buffer_to_string(&screen)), "typed");
}

Test(shim, does_not_relay_pipes_or_sockets) {
        struct host *hosts[] = { host_start("-- mock_server"),
                                 host_start_on_sockets("exec mcpool run -- mock_server") };

        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                host_initialize(hosts[i], "{}");
                process_stop(hosts[i]->pid);
                ASSERT_TEXT(get_response_text(host_call(hosts[i], "echo", "{'text':'past'}")), "past");
                process_signal(hosts[i]->pid, SIGCONT);
                ASSERT_EQUAL(host_finish(hosts[i]), 0);
        }
}

Test(shim, survives_broker_kill_with_unread_stderr) {
        struct host *host =
                host_connect_script("mkfifo errors; exec mcpool run --spares 1 -- mock_server 2<>errors");

        host_call(host, "stderr", "{'text':'%s','times':2000}", repeat_string("x", 100));
        /* The ping ensures that the broker has finished writing the call's response before it is killed. */
        host_request_and_wait(host, "ping", "{}");
        daemon_kill(daemon_get_pid());
        ASSERT_ERROR(host_call(host, "counter", "{}"), ERROR_SESSION_LOST);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        ASSERT_EQUAL(host_finish(host), 0);
}

Test(shim, restarts_stopped_broker_only_on_next_message) {
        struct host *active_host = host_connect("-- mock_server"),
                    *exiting_host = host_connect("-- mock_server");

        run_and_get_stdout("mcpool stop");
        ASSERT_EQUAL(host_finish(exiting_host), 0);
        ASSERT_HOLDS_FOR(!file_exists("socket" ENDPOINT_START), 200 * MILLISECOND);
        ASSERT_ERROR(host_call(active_host, "counter", "{}"), ERROR_SESSION_LOST);
        ASSERT_EQUAL(get_response_number(host_call(active_host, "counter", "{}")), 1);
}

Test(cli, call_with_timeouts_fails_when_handshake_hangs) {
        ASSERT_CONTAINS(
                run_shell("mcpool call --call-timeout 100ms --wait-timeout 100ms get_pid -- mock_server "
                          "--start-after never")
                        .err,
                "did not respond to initialize");
}
