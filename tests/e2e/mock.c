/* The documented behaviour of mock_server, on which other tests rely, tested without a broker. */

#include "tests/support/support.h"

SANDBOX_SUITE(mock);

Test(mock, blocked_call_does_not_block_other_calls) {
        struct host *host = host_connect_script("exec mock_server");
        int blocked_id = host_start_call(host, "echo", "{'text':'ab','times':100000,'after':'go'}");

        ASSERT_EQUAL(host_get_server_pid(host), mock_wait_for_server(1));
        cr_assert_not(host_has_response(host, blocked_id));
        file_touch("go");
        ASSERT_TEXT(get_response_text(host_wait_for_response(host, blocked_id)), repeat_string("ab", 100000));
        ASSERT_EQUAL(host_finish(host), 0);
}

Test(mock, server_requests_work_in_both_eras) {
        struct host *legacy = host_connect_script("exec mock_server");
        struct host *modern = host_start_script("exec mock_server");
        int id = host_start_call(legacy, "roots", "{}");

        host_respond(legacy, host_wait_for_method(legacy, "roots/list"), "{'roots':[]}");
        ASSERT_TEXT(get_response_text(host_wait_for_response(legacy, id)), "{\"roots\":[]}");

        host_use_modern_protocol(modern, "{'roots':{}}");
        ASSERT_TEXT(
                get_json_string(host_request_and_wait(modern, "server/discover", "{}"), "/result/resultType"),
                "complete");
        ASSERT_TEXT(get_json_string(host_call(modern, "roots", "{}"), "/result/resultType"),
                    "input_required");
}

Test(mock, ignores_eof_and_sigterm_and_leaves_grandchild_running) {
        struct host *host = host_connect_script("exec mock_server --ignore-eof --ignore-term");
        pid_t grandchild = get_response_number(host_call(host, "grandchild", "{}"));

        WAIT_UNTIL(getsid(grandchild) == grandchild);
        host_close_input(host);
        process_signal(host->pid, SIGTERM);
        WAIT_UNTIL(mock_log_count("eof") == 1);
        ASSERT_HOLDS_FOR(process_is_alive(host->pid), 100 * MILLISECOND);
        host_kill(host);
        cr_assert(process_is_alive(grandchild));
}
