/* Deletion and expiry of the sessions of HTTP servers. */

#include "tests/support/http_mock.h"
#include "tests/support/support.h"

DAEMON_SUITE(remote_sessions);

static void call_once(const struct http_mock *mock, const char *options) {
        ASSERT_CONTAINS(
                run_and_get_stdout("mcpool call %s echo '{\"text\":\"hello\"}' --url %s", options, mock->url),
                "hello");
}

static int count_open_sessions(const struct http_mock *mock) {
        return http_mock_count(mock, "opened ") - http_mock_count(mock, "deleted ");
}

static bool is_journalled(const char *session) {
        return strstr(file_read("socket.journal"), session);
}

static void kill_and_restart_daemon(void) {
        daemon_kill(daemon_get_pid());
        daemon_start("%s", "");
}

Test(remote_sessions, client_kill_cancels_call_and_deletes_session) {
        struct http_mock mock = http_mock_start("");
        struct host *host = host_connect("--url %s", mock.url);

        host_start_call(host, "hold", "{}");
        WAIT_UNTIL(http_mock_count(&mock, "ran hold") == 1);
        host_kill(host);
        WAIT_UNTIL(count_open_sessions(&mock) == 0 && http_mock_count(&mock, "disconnected") == 1);
        ASSERT_EQUAL(http_mock_count(&mock, "got notifications.cancelled"), 1);
}

Test(remote_sessions, session_opened_after_client_death_is_deleted) {
        struct http_mock mock = http_mock_start("");
        struct host *host = host_start("--drain-timeout 1ms --url %s", mock.url);

        file_touch("hold.initialize");
        host_start_initialize(host, "{}");
        WAIT_UNTIL(http_mock_count(&mock, "got initialize") == 1);
        host_kill(host);
        WAIT_UNTIL(count_sessions_in(SESSION_CLOSING) == 1);
        CHECK_SYSCALL(unlink("hold.initialize") == 0);
        WAIT_UNTIL(http_mock_count(&mock, "deleted") == 1);
}

Test(remote_sessions, hung_delete_times_out_and_delays_no_call) {
        struct http_mock mock = http_mock_start("");

        file_touch("hold.DELETE");
        host_kill(host_connect("--url %s", mock.url));
        WAIT_UNTIL(http_mock_count(&mock, "got DELETE") == 1 && count_sessions() == 0);

        struct host *host = host_connect("--url %s", mock.url);
        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'live'}")), "live");
        WAIT_UNTIL(strstr(daemon_read_log(), "DELETE timed out") &&
                   http_mock_count(&mock, "got DELETE") == 2);
        CHECK_SYSCALL(unlink("hold.DELETE") == 0);
        WAIT_UNTIL(count_open_sessions(&mock) == 1 && daemon_get_segment()->pending_teardown_count == 0);
}

Test(remote_sessions, unsupported_delete_is_not_retried) {
        struct http_mock mock = http_mock_start("");

        http_mock_set_response(&mock, "DELETE", "{'status':405}");
        call_once(&mock, "");
        WAIT_UNTIL(daemon_get_segment()->completed_teardown_count == 1);
        ASSERT_EQUAL(daemon_get_segment()->teardown_failure_count, 0);
}

Test(remote_sessions, keep_remote_sessions_skips_delete) {
        struct http_mock mock = http_mock_start("");

        call_once(&mock, "--keep-remote-sessions");
        ASSERT_EQUAL(daemon_stop(daemon_get_pid()), 0);
        ASSERT_EQUAL(http_mock_count(&mock, "got DELETE"), 0);
        cr_assert(!file_exists("socket.journal"));
}

Test(remote_sessions, broker_stop_deletes_sessions) {
        struct http_mock mock = http_mock_start("");

        call_once(&mock, "--mode reuse");
        ASSERT_EQUAL(daemon_stop(daemon_get_pid()), 0);
        WAIT_UNTIL(count_open_sessions(&mock) == 0);
}

Test(remote_sessions, broker_stop_leaves_hung_delete_to_next_broker) {
        struct http_mock mock = http_mock_start("");

        file_touch("hold.DELETE");
        call_once(&mock, "");
        WAIT_UNTIL(http_mock_count(&mock, "got DELETE") == 1);
        ASSERT_EQUAL(daemon_stop(daemon_get_pid()), 0);
        cr_assert(is_journalled(format_string("%d-1", mock.pid)));

        daemon_start("%s", "");
        WAIT_UNTIL(http_mock_count(&mock, "got DELETE") >= 2);
}

Test(remote_sessions, pending_deletes_complete_after_outage_and_broker_kill) {
        struct http_mock mock = http_mock_start("");
        struct mcpool_target *target;

        http_mock_set_response(&mock, "DELETE", "{'status':503}");
        CHECK_SYSCALL(mcpool_target_url(&target, mock.url) == MCPOOL_OK);
        for (int i = 0; i < 200; i++)
                library_call_once(target, "session");
        mcpool_target_free(target);
        WAIT_UNTIL(daemon_get_segment()->pending_teardown_count == 200);

        size_t logged_count = strlen(daemon_read_log());
        kill_and_restart_daemon();
        WAIT_UNTIL(strstr(daemon_read_log() + logged_count, "200 jobs pending, next round in 1 s"));

        uint64_t attempt_count = daemon_get_segment()->teardown_failure_count;
        int warning_count = count_occurrences(daemon_read_log() + logged_count, "teardown");
        cr_assert(attempt_count < 16 * (uint64_t)warning_count &&
                  (uint64_t)warning_count <= attempt_count / 8 + 1);
        http_mock_set_response(&mock, "DELETE", nullptr);
        WAIT_UNTIL(http_mock_count(&mock, "deleted ") == 200);
}

Test(remote_sessions, open_session_is_deleted_by_next_broker) {
        struct http_mock mock = http_mock_start("");

        call_once(&mock, "--mode reuse");
        WAIT_UNTIL(is_journalled(format_string("%d-1", mock.pid)));
        ASSERT_EQUAL(count_open_sessions(&mock), 1);
        kill_and_restart_daemon();
        WAIT_UNTIL(count_open_sessions(&mock) == 0);
}

Test(remote_sessions, session_with_credential_is_deleted_at_next_checkout_of_key) {
        struct http_mock mock = http_mock_start("");
        const char *options = "--mode reuse --header 'Authorization: Bearer hunter2'";

        file_write("token", "hunter2");
        call_once(&mock, options);
        WAIT_UNTIL(is_journalled(format_string("%d-1", mock.pid)));
        ASSERT_NOT_CONTAINS(file_read("socket.journal"), "hunter2");
        kill_and_restart_daemon();
        ASSERT_HOLDS_FOR(http_mock_count(&mock, "got DELETE") == 0, 200 * MILLISECOND);
        call_once(&mock, options);
        WAIT_UNTIL(http_mock_count(&mock, format_string("deleted %d-1 ", mock.pid)) == 1);
}

Test(remote_sessions, server_restart_is_reported_once_to_private_client) {
        struct http_mock mock = http_mock_start("");
        struct host *host = host_connect("--url %s", mock.url);

        host_call(host, "session", "{}");
        http_mock_restart(&mock);
        ASSERT_ERROR(host_call(host, "echo", "{'text':'refused'}"), ERROR_SESSION_LOST);
        ASSERT_TEXT(get_response_text(host_call(host, "session", "{}")), format_string("%d-1", mock.pid));
        ASSERT_EQUAL(http_mock_count(&mock, "got initialize"), 2);
        ASSERT_EQUAL(http_mock_count(&mock, "ran echo"), 0);
}

Test(remote_sessions, only_rejected_request_is_resent_in_non_private_modes) {
        static const char *const modes[] = { "reuse", "shared", "serial" };
        struct http_mock mock = http_mock_start("");

        for (int i = 0; i < (int)ARRAY_SIZE(modes); i++) {
                struct host *host = host_connect("--mode %s --url %s", modes[i], mock.url);

                host_call(host, "expire", "{}");
                ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'again'}")), "again");
                ASSERT_EQUAL(http_mock_count(&mock, "ran echo"), i + 1);
                ASSERT_EQUAL(http_mock_count(&mock, "opened"), 2 * (i + 1));
        }
}

Test(remote_sessions, call_in_flight_at_session_expiry_is_not_resent) {
        struct http_mock mock = http_mock_start("");
        struct host *host = host_connect("--mode shared --url %s", mock.url);
        int blocked_id = host_start_call(host, "hold", "{}");

        WAIT_UNTIL(http_mock_count(&mock, "ran hold") == 1);
        host_call(host, "expire", "{}");
        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'again'}")), "again");
        ASSERT_CONTAINS(get_error_message(host_wait_for_response(host, blocked_id)),
                        "may or may not have run");
        ASSERT_EQUAL(http_mock_count(&mock, "ran hold"), 1);
}

Test(remote_sessions, invalid_params_error_mentioning_session_is_not_expiry) {
        struct http_mock mock = http_mock_start("");
        struct host *host = host_connect("--mode shared --url %s", mock.url);

        ASSERT_ERROR(host_call(host, "raw",
                               "{'status':400,'body':'{`jsonrpc`:`2.0`,`id`:$ID,"
                               "`error`:{`code`:-32602,`message`:`session_name is missing`}}'}"),
                     ERROR_INVALID_PARAMS);
        ASSERT_EQUAL(http_mock_count(&mock, "ran raw"), 1);
}

Test(remote_sessions, repeated_session_expiry_is_retried_at_most_once) {
        struct http_mock mock = http_mock_start("");
        struct host *host = host_connect("--mode shared --url %s", mock.url);

        http_mock_set_response(&mock, "tools.call", "{'status':404}");
        cr_assert(has_json_value(host_call(host, "session", "{}"), "/error"));
        cr_assert(http_mock_count(&mock, "got tools.call") <= 2);
}

Test(remote_sessions, call_with_matching_error_id_is_not_resent) {
        static const char format[] =
                "{'status':%d,'body':'{`jsonrpc`:`2.0`,`id`:$ID,`error`:{`code`:-32000,`message`:`%s`}}'}";
        struct http_mock mock = http_mock_start("");
        struct host *host = host_connect("--mode shared --url %s", mock.url);

        ASSERT_ERROR(host_call(host, "raw", format, 400, "the browser session crashed"), -32000);
        ASSERT_ERROR(host_call(host, "raw", format, 404, "Session not found"), -32000);
        ASSERT_EQUAL(http_mock_count(&mock, "opened"), 1);
        ASSERT_ERROR(host_call(host, "raw", format, 400, "No valid session ID provided"), -32000);
        ASSERT_TEXT(get_response_text(host_call(host, "session", "{}")), format_string("%d-2", mock.pid));
        ASSERT_EQUAL(http_mock_count(&mock, "ran raw"), 3);
}

Test(remote_sessions, delete_with_expired_credential_stops_after_three_attempts) {
        struct http_mock mock = http_mock_start("");

        http_mock_set_response(&mock, "DELETE", "{'status':401}");
        call_once(&mock, "--header 'Authorization: Bearer expired'");
        WAIT_UNTIL(strstr(daemon_read_log(), "dropped a teardown job"));
        ASSERT_EQUAL(http_mock_count(&mock, "got DELETE"), 3);
}
