/* Nonstandard output of a stdio server reaches the host, and private output stays out of the log. */

#include "tests/support/scenario.h"

#define PRIVATE_TEXT "private-text"

DAEMON_SUITE(server_output);

/* Stopping the broker flushes its log. */
static const char *read_final_log(void) {
        ASSERT_EQUAL(daemon_stop(daemon_get_pid()), 0);
        return daemon_read_log();
}

SCENARIO_WITH_POOLING(server_output, result_with_invalid_utf8_reaches_host) {
        struct host *host = host_connect_script("exec %s", format_server_command(launcher, ""));

        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'caf\\u00e9'}")), "caf\xe9");
        wait_for_sessions(launcher, 1);
}

/* A pooled session restores the host's own id. Otherwise the host gets the server's bytes. */
static json_object *read_response(struct host *host, const char *launcher, int id) {
        json_object *response = host_read_message(host);

        cr_assert_not_null(response, "EOF before the response to request %d", id);
        ASSERT_CONTAINS(get_json_source(response),
                        format_string(launcher_uses_pooling(launcher) ? "\"id\":%d," : "\"id\":\"%d\",", id));
        return response;
}

SCENARIO_WITH_POOLING(server_output, response_with_id_as_string_reaches_host) {
        struct host *host = host_start_script("exec %s", format_server_command(launcher, "--string-ids"));

        get_json_value(read_response(host, launcher, host_start_initialize(host, "{}")),
                       "/result/serverInfo");
        host_send(host, INITIALIZED_LINE);
        ASSERT_TEXT(get_response_text(
                            read_response(host, launcher, host_start_call(host, "echo", "{'text':'hello'}"))),
                    "hello");
        wait_for_sessions(launcher, 1);
        ASSERT_EQUAL(host_finish(host), 0);
        cr_assert_null(host_read_message(host));
}

SCENARIO_WITH_POOLING(server_output, short_password_on_stderr_is_not_logged) {
        script_write(
                "server",
                "userinfo=${DATABASE_URL%%@*}\necho \"login failed: ${userinfo##*:}\" >&2\nexec mock_server");

        struct host *host =
                host_connect_script("DATABASE_URL=postgres://app:hunter2@db/x exec %s ./server", launcher);
        host_get_server_pid(host);
        if (!launcher_uses_pooling(launcher))
                WAIT_UNTIL(strstr(process_read_stderr(host->pid), "login failed: hunter2\n"));
        if (launcher_uses_broker(launcher))
                WAIT_UNTIL(strstr(daemon_read_log(), "login failed: "));
        ASSERT_EQUAL(host_finish(host), 0);
        ASSERT_NOT_CONTAINS(read_final_log(), "hunter2");
}

SCENARIO_WITH_POOLING(server_output, malformed_result_is_not_logged) {
        /* Its output goes to a file, since struct host accepts only JSON. */
        struct host *host = host_start_script("%s | cat >output", format_server_command(launcher, ""));

        host_send(host, INITIALIZE_LINE);
        WAIT_UNTIL(count_occurrences(file_read("output"), "\n") == 1);
        host_send(host, INITIALIZED_LINE "\n" CALL_LINE("1", "malformed", "{'text':'" PRIVATE_TEXT "'}"));
        WAIT_UNTIL(count_occurrences(file_read("output"), "\n") == 2);
        wait_for_sessions(launcher, 1);

        const char *response = strchr(file_read("output"), '\n') + 1;
        if (launcher_uses_pooling(launcher)) {
                ASSERT_ERROR(parse_json(response), ERROR_UPSTREAM);
                WAIT_UNTIL(strstr(daemon_read_log(), "dropped"));
        } else {
                ASSERT_CONTAINS(response, PRIVATE_TEXT "\"}]},}\n");
        }
        host_finish(host);
        ASSERT_NOT_CONTAINS(read_final_log(), PRIVATE_TEXT);
}

SCENARIO_WITH_POOLING(server_output, result_in_non_json_notation_is_not_logged) {
        file_write("dump", "banner\n{'jsonrpc': '2.0', 'id': 9,\n 'result': '" PRIVATE_TEXT "'}\n");
        script_write("server", "cat dump\nexec mock_server");

        struct host *host = host_start_script("%s ./server | cat >output", launcher);
        host_send(host, INITIALIZE_LINE);
        WAIT_UNTIL(strstr(file_read("output"), "serverInfo"));
        if (launcher_uses_broker(launcher))
                WAIT_UNTIL(strstr(daemon_read_log(), "banner"));
        host_finish(host);
        ASSERT_NOT_CONTAINS(read_final_log(), PRIVATE_TEXT);
}
