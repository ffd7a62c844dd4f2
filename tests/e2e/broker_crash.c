/* What hosts observe, and which processes remain, when the broker is killed or stopped. */

#include <fcntl.h>
#include <sys/ioctl.h>

#include "common/protocol.h"
#include "tests/support/support.h"

DAEMON_SUITE(broker_crash);

/* A pooled server exits with its broker. broker_handover.c tests dedicated servers, which keep running. */
#define POOLED "--mode reuse -- mock_server"

static int get_unread_size(int fd) {
        int count = 0;

        CHECK_SYSCALL(ioctl(fd, FIONREAD, &count) == 0);
        return count;
}

Test(broker_crash, in_flight_call_fails_once_and_host_reconnects) {
        struct host *host = host_connect(POOLED);
        pid_t server = host_get_server_pid(host);
        int id = start_blocked_call(host, "counter", "never");

        daemon_kill(daemon_get_pid());
        ASSERT_ERROR(host_wait_for_response(host, id), ERROR_BROKER_LOST);
        WAIT_UNTIL_EXITED(server);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        ASSERT_EQUAL(mock_log_count("never"), 1);
        ASSERT_CONTAINS(get_response_text(host_call(host, "handshake", "{}")), "\"test\"");
        ASSERT_EQUAL(host_finish(host), 0);
        ASSERT_EQUAL(host_count_unread(host), 0);
}

Test(broker_crash, state_loss_is_reported_on_next_stateful_request) {
        struct host *host = host_connect(POOLED);

        host_call(host, "counter", "{}");

        daemon_kill(daemon_get_pid());
        cr_assert(has_json_value(host_request_and_wait(host, "tools/list", "{}"), "/result/tools"));
        ASSERT_ERROR(host_call(host, "counter", "{}"), ERROR_SESSION_LOST);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
}

Test(broker_crash, host_without_state_gets_no_error) {
        struct host *host = host_connect(POOLED);

        host_request_and_wait(host, "tools/list", "{}");
        daemon_kill(daemon_get_pid());
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
}

Test(broker_crash, partial_request_is_completed_on_next_broker) {
        struct host *host = host_connect(POOLED);
        const char *line =
                replace_single_quotes(format_string(CALL_LINE("77", "echo", "{'text':'whole'}") "\n"));

        host_write(host, (struct span){ line, 40 });
        host_wait_until_input_is_read(host);
        daemon_kill(daemon_get_pid());
        host_write(host, span_from_string(line + 40));
        ASSERT_TEXT(get_response_text(host_wait_for_response(host, 77)), "whole");
}

Test(broker_crash, long_request_id_is_preserved_in_error_response) {
        struct host *host = host_connect(POOLED);
        const char *id = repeat_string("0123456789", 100);

        host_send(host, CALL_LINE("'%s'", "get_pid", "{'after':'never'}"), id);
        mock_wait_for_message("never");
        daemon_kill(daemon_get_pid());

        json_object *response = host_read_message(host);
        ASSERT_ERROR(response, ERROR_BROKER_LOST);
        ASSERT_TEXT(get_json_string(response, "/id"), id);
}

Test(broker_crash, truncated_response_is_terminated_and_followed_by_error) {
        struct host *host = host_connect("-- mock_server");
        CLEANUP(buffer_deinit) struct buffer output = {};
        int id = host_start_call(host, "echo", "{'text':'0123456789','times':400000}");

        WAIT_UNTIL(get_unread_size(host->output) > 0);
        daemon_kill(daemon_get_pid());
        host_close_input(host);
        CHECK_SYSCALL(fcntl(host->output, F_SETFL, 0) == 0);
        for (ssize_t count; (count = read(host->output, buffer_reserve(&output, MIB), MIB)) > 0;)
                output.size += (size_t)count;

        const char *text = buffer_to_string(&output), *newline = strchr(text, '\n');
        cr_assert(newline && newline - text < 4000000);
        cr_assert_null(json_tokener_parse(format_string("%.*s", (int)(newline - text), text)));
        ASSERT_ERROR(parse_json(newline + 1), ERROR_BROKER_LOST);
        ASSERT_EQUAL(get_json_integer(parse_json(newline + 1), "/id"), id);
}

Test(broker_crash, scope_loss_is_reported_by_next_broker) {
        ASSERT_EQUAL(get_response_number(host_call_once("--scope run -- mock_server", "counter")), 1);
        daemon_kill(daemon_get_pid());
        ASSERT_ERROR(host_call_once("--scope run -- mock_server", "counter"), ERROR_SCOPE_LOST);
        ASSERT_EQUAL(get_response_number(host_call_once("--scope run -- mock_server", "counter")), 1);
}

Test(broker_crash, hosts_reconnect_to_one_new_broker_without_orphans) {
        struct host *hosts[20];
        pid_t old_broker = daemon_get_pid();

        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                hosts[i] = host_connect(POOLED " --ignore-eof --ignore-term");
                host_call(hosts[i], "grandchild", "{}");
        }

        struct pids tree = process_list_descendants(old_broker);
        ASSERT_EQUAL(tree.count, 3 * ARRAY_SIZE(hosts));
        daemon_kill(old_broker);
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                cr_assert(get_error_code(host_call(hosts[i], "get_pid", "{}")) != 0);
                ASSERT_EQUAL(process_get_parent(process_get_parent(host_get_server_pid(hosts[i]))),
                             daemon_get_pid());
        }
        ASSERT_EQUAL(count_clients(), ARRAY_SIZE(hosts));
        WAIT_UNTIL(count_alive(tree) == 0);
}

Test(broker_crash, keeper_runs_on_stop_command_after_broker_kill) {
        pid_t server =
                host_get_server_pid(host_connect("--on-stop 'echo $MCPOOL_SERVER_PID >> stopped' " POOLED));

        daemon_kill(daemon_get_pid());
        WAIT_UNTIL(strcmp(file_read("stopped"), format_string("%d\n", server)) == 0);
}

Test(broker_crash, killed_keeper_leaves_no_processes) {
        static const char *const modes[] = { "private", "reuse" };

        for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
                struct host *host =
                        host_connect("--mode %s -- mock_server --ignore-eof --ignore-term", modes[i]);
                struct host *unaffected_host = host_connect("--mode %s -- mock_server", modes[i]);
                pid_t server = host_get_server_pid(host), other_server = host_get_server_pid(unaffected_host);
                pid_t grandchild = get_response_number(host_call(host, "grandchild", "{}"));
                int id = start_blocked_call(host, "get_pid", format_string("never-%zu", i));

                process_signal(process_get_parent(server), SIGKILL);
                ASSERT_ERROR(host_wait_for_response(host, id), ERROR_SESSION_LOST);
                WAIT_UNTIL_EXITED(server);
                WAIT_UNTIL_EXITED(grandchild);
                ASSERT_EQUAL(host_get_server_pid(unaffected_host), other_server);
                cr_assert_neq(host_get_server_pid(host), server);
        }
}

Test(broker_crash, stop_drains_calls_and_rejects_new_calls) {
        struct host *host = host_connect("--drain-timeout 60 -- mock_server");
        pid_t broker = daemon_get_pid();
        int id = start_blocked_call(host, "counter", "go");

        process_signal(broker, SIGTERM);
        WAIT_UNTIL(has_json_value(host_call(host, "get_pid", "{}"), "/error"));
        ASSERT_ERROR(host_call(host, "get_pid", "{}"), ERROR_STOPPING);
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(host, id)), 1);
        ASSERT_EQUAL(daemon_wait(broker), 0);
        ASSERT_ERROR(host_call(host, "counter", "{}"), ERROR_SESSION_LOST);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
}

Test(broker_crash, stop_fails_call_that_exceeds_drain_timeout) {
        struct host *host = host_connect("--drain-timeout 100ms -- mock_server");
        int id = start_blocked_call(host, "counter", "never");

        ASSERT_EQUAL(daemon_stop(daemon_get_pid()), 0);
        ASSERT_ERROR(host_wait_for_response(host, id), ERROR_STOPPING);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
}

Test(broker_crash, idle_keeper_sleeps_with_five_descriptors) {
        pid_t keeper = process_get_parent(host_get_server_pid(host_connect(POOLED)));

        WAIT_UNTIL(strstr(file_read(format_string("/proc/%d/status", keeper)), "sleeping") &&
                   process_count_fds(keeper) == 5);
}
