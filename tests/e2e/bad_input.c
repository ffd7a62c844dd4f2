/* Invalid input gets an error that states its cause, and affects no other client. */

#include <poll.h>
#include <sys/socket.h>

#include "common/endpoint.h"
#include "common/frame.h"
#include "tests/support/support.h"

static struct host *unaffected_host;

static void set_up(void) {
        sandbox_open_with_daemon();
        unaffected_host = host_connect("-- mock_server unaffected");
        host_call(unaffected_host, "counter", "{}");
}

static void assert_other_clients_are_unaffected(void) {
        ASSERT_EQUAL(get_response_number(host_call(unaffected_host, "counter", "{}")), 2);
        ASSERT_EQUAL(get_response_number(host_call_once("-- mock_server new", "counter")), 1);
}

TestSuite(bad_input, .init = set_up, .fini = sandbox_close);

static void assert_fails_with(const char *script, const char *expected_message) {
        struct shell_result result = run_shell("%s", script);

        cr_assert_neq(result.status, 0, "%s", script);
        ASSERT_CONTAINS(result.err, expected_message);
        ASSERT_TEXT(result.out, "");
}

static const char *get_start_error(const char *arguments) {
        struct host *host = host_start("%s", arguments);
        json_object *response = host_initialize(host, "{}");

        ASSERT_ERROR(response, ERROR_START_FAILED);
        cr_assert_neq(host_finish(host), 0);
        return get_error_message(response);
}

Test(bad_input, missing_command_is_reported) {
        assert_fails_with("mcpool run -- no-such-server", "no-such-server");
        assert_fails_with("mcpool run --mode reuse -- ./no/such/server", "no/such/server");
        assert_fails_with("mcpool call get_pid -- no-such-server", "no-such-server");
        assert_fails_with("mcpool tools -- no-such-server", "no-such-server");
        assert_other_clients_are_unaffected();
}

Test(bad_input, non_executable_command_is_reported) {
        file_write("plain-file", "#!/bin/sh\n");
        assert_fails_with("mcpool run -- ./plain-file", "plain-file");
        assert_other_clients_are_unaffected();
}

Test(bad_input, missing_script_interpreter_is_reported) {
        run_and_get_stdout("echo '#!/no/such/interpreter' >server && chmod +x server");
        ASSERT_CONTAINS(get_start_error("-- ./server"), "No such file");
        assert_other_clients_are_unaffected();
}

Test(bad_input, server_exit_at_startup_reports_status_and_stderr_tail) {
        const char *message;

        script_write("server", "seq -f 'line %%g' 5000 >&2; printf 'no API key' >&2; exit 42");
        message = get_start_error("-- ./server");
        ASSERT_CONTAINS(message, "42");
        ASSERT_CONTAINS(message, "line 5000");
        ASSERT_CONTAINS(message, "no API key");
        ASSERT_NOT_CONTAINS(message, "line 1\n");
        assert_fails_with("mcpool call --mode reuse get_pid -- ./server", "no API key");
        assert_other_clients_are_unaffected();
}

Test(bad_input, server_killed_at_startup_reports_signal) {
        script_write("server", "kill -KILL $$");
        ASSERT_CONTAINS(get_start_error("-- ./server"), "signal");
        assert_other_clients_are_unaffected();
}

Test(bad_input, binary_stderr_is_escaped_in_error_and_log) {
        const char *message;

        script_write("server", "printf 'before \\377\\033[2J\\0\"\\\\ after' >&2; exit 1");
        message = get_start_error("-- ./server");
        ASSERT_CONTAINS(message, "before");
        ASSERT_CONTAINS(message, "after");
        ASSERT_NOT_CONTAINS(message, "\377");
        ASSERT_NOT_CONTAINS(daemon_read_log(), "\033");
}

Test(bad_input, malformed_line_is_not_sent_to_pooled_server) {
        static const struct {
                const char *line;
                int code;
        } cases[] = {
                { "hello", ERROR_PARSE },
                { "{'jsonrpc':'2.0','id':1,'method':'ping'", ERROR_PARSE },
                { "{'jsonrpc':'2.0','id':1,'method':'ping'} trailing", ERROR_PARSE },
                { "{'jsonrpc':'2.0','id':1,'method':'ping','params':{'a':'\377'}}", ERROR_PARSE },
                { "{'jsonrpc':'2.0','id':1,'method':'ping','params':{'a':1,}}", ERROR_PARSE },
                { "42", ERROR_INVALID_REQUEST },
                { "{}", ERROR_INVALID_REQUEST },
                { "[]", ERROR_INVALID_REQUEST },
                { "{'jsonrpc':'2.0','id':1,'method':7}", ERROR_INVALID_REQUEST },
                { "{'jsonrpc':'2.0','id':{},'method':'ping'}", ERROR_INVALID_REQUEST },
                { "{'jsonrpc':'2.0','id':1,'id':2,'method':'ping'}", ERROR_INVALID_REQUEST },
        };
        struct host *host = host_connect("--mode reuse -- mock_server");
        pid_t server = host_get_server_pid(host);
        int received_count = mock_log_count_for_server(server, "received");

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                host_send(host, "%s", cases[i].line);
                ASSERT_ERROR(host_read_message(host), cases[i].code);
        }
        ASSERT_EQUAL(host_get_server_pid(host), server);
        ASSERT_EQUAL(mock_log_count_for_server(server, "received"), received_count + 1);
        assert_other_clients_are_unaffected();
}

Test(bad_input, response_with_unknown_id_is_dropped) {
        struct host *host = host_connect("--mode reuse -- mock_server");
        pid_t server = host_get_server_pid(host);

        host_send(host, "{'jsonrpc':'2.0','id':999,'result':{'unsolicited':true}}");
        host_call(host, "stdout", "{'text':'{\\'jsonrpc\\':\\'2.0\\',\\'id\\':998,\\'result\\':{}}'}");
        ASSERT_EQUAL(host_get_server_pid(host), server);
        ASSERT_EQUAL(mock_log_count("unsolicited"), 0);
        ASSERT_EQUAL(host_count_unread(host), 0);
}

Test(bad_input, non_json_server_stdout_is_logged) {
        struct host *host;

        script_write("server", "echo 'Listening on stdio'; exec mock_server");
        host = host_connect("-- ./server");
        ASSERT_TEXT(get_response_text(host_call(host, "stdout", "{'text':'{ debug: true }'}")), "done");
        ASSERT_EQUAL(host_count_unread(host), 0);
        WAIT_UNTIL(strstr(daemon_read_log(), "Listening on stdio") &&
                   strstr(daemon_read_log(), "{ debug: true }"));
        assert_other_clients_are_unaffected();
}

Test(bad_input, stderr_flood_is_drained_when_host_does_not_read) {
        const char *flood = format_string("{'text':'%s','times':20000}", repeat_string("x", 200));
        struct host *pooled = host_connect("--mode reuse -- mock_server");
        struct host *non_reading_host =
                host_connect_script("mkfifo unread; exec mcpool run --scope run -- mock_server 2<>unread");

        ASSERT_TEXT(get_response_text(host_call(pooled, "stderr", "%s", flood)), "done");
        ASSERT_TEXT(get_response_text(host_call(non_reading_host, "stderr", "%s", flood)), "done");
        assert_other_clients_are_unaffected();
}

static int connect_to_broker(void) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        struct endpoint endpoint;

        CHECK_SYSCALL(fd >= 0 && endpoint_init(&endpoint, nullptr, &error_message) == 0);
        CHECK_SYSCALL(connect(fd, (struct sockaddr *)&endpoint.address, sizeof(endpoint.address)) == 0);
        return fd;
}

/* Sends `bytes` to the broker's socket and reads to EOF. Returns the text of the last error frame. */
static const char *send_and_get_error(struct span bytes) {
        CLEANUP(frame_reader_deinit) struct frame_reader reader = {};
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        CLEANUP(fd_closep) int fd = connect_to_broker();
        struct pollfd readable = { .fd = fd, .events = POLLIN };
        const char *text = "";

        CHECK_SYSCALL(send(fd, bytes.data, bytes.size, MSG_NOSIGNAL) == (ssize_t)bytes.size);
        for (;;) {
                CHECK_SYSCALL(poll(&readable, 1, WAIT_TIMEOUT_MS) == 1);
                if (frame_reader_fill(&reader, fd) <= 0)
                        return text;
                for (struct frame frame; frame_reader_next(&reader, &frame, &error_message) == 0;
                     frame_deinit(&frame))
                        if (frame.code != ERROR_NONE)
                                text = format_string("%.*s", SPAN_ARGS(frame.text));
        }
}

Test(bad_input, malformed_frame_closes_only_its_connection) {
        const struct span frames[] = {
                SPAN("GET / HTTP/1.1\r\n\r\n"),
                SPAN("\xff\xff\xff\xff"),
                SPAN("\0\0\0\1\xc1"),                 /* an invalid msgpack type */
                SPAN("\0\0\0\1\x07"),                 /* a value that is not a map */
                SPAN("\0\0\0\5\xdd\xff\xff\xff\xff"), /* an array of 2^32 - 1 elements */
        };

        for (size_t i = 0; i < ARRAY_SIZE(frames); i++)
                ASSERT_CONTAINS(send_and_get_error(frames[i]), "frame");
        assert_other_clients_are_unaffected();
}

Test(bad_input, client_version_mismatch_is_reported) {
        CLEANUP(buffer_deinit) struct buffer bytes = {};
        struct frame hello = { .type = FRAME_HELLO, .version = FRAME_VERSION + 1, .text = SPAN("99.0") };

        CHECK_SYSCALL(frame_encode(&hello, &bytes) == 0);
        ASSERT_CONTAINS(send_and_get_error(buffer_to_span(&bytes)),
                        format_string("kill %d", daemon_get_pid()));
        assert_other_clients_are_unaffected();
}

Test(bad_input, partial_frame_does_not_block_other_clients) {
        CLEANUP(fd_closep) int fd = connect_to_broker();

        CHECK_SYSCALL(write(fd, "\0\0\1\0\x81", 5) == 5);
        assert_other_clients_are_unaffected();
}
