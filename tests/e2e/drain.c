/* A call that its client cancels or abandons keeps its session draining until the call completes. */

#include <mcpool.h>

#include "tests/e2e/scripted_server.h"

DAEMON_SUITE(drain);

#define LONG_DRAIN_OPTIONS "--mode reuse --drain-timeout 2m"
#define SHORT_DRAIN_OPTIONS "--mode reuse --drain-timeout 200ms"

enum cancel_method {
        CANCEL_BY_NOTIFICATION,
        CANCEL_BY_TIMEOUT,
        CANCEL_BY_CLOSING_OUTPUT,
        CANCEL_BY_KILL,
        CANCEL_METHOD_COUNT,
};

static struct host *connect_host(enum cancel_method method, const char *options, const char *server) {
        const char *target = format_string("%s --tenant %d -- %s", options, method, server);
        struct host *host =
                host_start("%s %s", method == CANCEL_BY_TIMEOUT ? "--call-timeout 2s" : "", target);

        get_json_value(host_initialize(host, "{'elicitation':{}}"), "/result");
        host->last_id = 1000; /* differs from every upstream id */
        return host;
}

/* Reads the pid from the mock log, since a call that requests it could exceed the call timeout. */
static pid_t get_newest_server(void) {
        return mock_wait_for_server(mock_list_servers().count);
}

static void cancel_call(struct host *host, int id, enum cancel_method method) {
        if (method == CANCEL_BY_NOTIFICATION)
                host_cancel(host, id);
        else if (method == CANCEL_BY_TIMEOUT)
                ASSERT_ERROR(host_wait_for_response(host, id), ERROR_CALL_TIMEOUT);
        else if (method == CANCEL_BY_CLOSING_OUTPUT)
                host_close_output(host);
        else
                host_kill(host);
}

static void disconnect_if_connected(struct host *host, enum cancel_method method) {
        if (method == CANCEL_BY_NOTIFICATION || method == CANCEL_BY_TIMEOUT)
                ASSERT_EQUAL(host_finish(host), 0);
}

/* Abandons a call that runs once `release_file` exists, and disconnects. Returns the server's pid. */
static pid_t abandon_call(enum cancel_method method, const char *options, const char *server,
                          const char *release_file) {
        struct host *host = connect_host(method, options, server);
        pid_t pid = get_newest_server();

        cancel_call(host, start_blocked_call(host, "counter", release_file), method);
        disconnect_if_connected(host, method);
        return pid;
}

static void wait_for_cancel(pid_t server, const char *release_file) {
        const char *cancel = format_string("\"requestId\":%s",
                                           get_json_string(mock_wait_for_message(release_file), "/id"));

        WAIT_UNTIL(mock_log_count_for_server(server, "notifications/cancelled") == 1);
        ASSERT_EQUAL(mock_log_count_for_server(server, cancel), 1);
}

Test(drain, cancellation_is_sent_with_upstream_id) {
        static const char *const modes[] = { "", LONG_DRAIN_OPTIONS, "--mode shared" };

        for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
                for (enum cancel_method method = 0; method < CANCEL_METHOD_COUNT; method++) {
                        const char *release_file = format_string("release-%zu-%d", i, method);

                        /* A dedicated server only gets EPIPE from a host that closes its output. */
                        if (i == 0 && method == CANCEL_BY_CLOSING_OUTPUT)
                                continue;
                        wait_for_cancel(
                                abandon_call(method, modes[i], "mock_server --cancel result", release_file),
                                release_file);
                }
        }
}

/* Returns the call's id once elicitation/create has arrived. Retries if the call times out first. */
static int start_eliciting_call(struct host *host) {
        for (;;) {
                int id = host_start_call(host, "elicit", "{}");
                json_object *first = host_read_message(host);

                if (has_json_value(first, "/method")) {
                        ASSERT_TEXT(get_json_string(first, "/method"), "elicitation/create");
                        return id;
                }
                ASSERT_ERROR(first, ERROR_CALL_TIMEOUT);
                host_respond(host, host_wait_for_method(host, "elicitation/create"), "{'action':'decline'}");
        }
}

Test(drain, pending_server_request_gets_error) {
        for (enum cancel_method method = 0; method < CANCEL_METHOD_COUNT; method++) {
                struct host *host = connect_host(method, LONG_DRAIN_OPTIONS, "mock_server");
                pid_t server = get_newest_server();

                cancel_call(host, start_eliciting_call(host), method);
                WAIT_UNTIL(mock_log_count_for_server(server, format_string("%d", ERROR_NO_CLIENT)) == 1);
        }
}

Test(drain, server_request_from_abandoned_call_gets_error) {
        struct host *host = connect_host(CANCEL_BY_KILL, LONG_DRAIN_OPTIONS, "mock_server");
        pid_t server = host_get_server_pid(host);

        cancel_call(host, start_blocked_call(host, "elicit", "go"), CANCEL_BY_KILL);
        WAIT_UNTIL(get_session_state(server) == SESSION_DRAINING);
        file_touch("go");
        ASSERT_EQUAL(get_json_integer(mock_wait_for_message("\"error\""), "/error/code"), ERROR_NO_CLIENT);
}

Test(drain, session_drains_until_response_and_returns_to_pool) {
        for (enum cancel_method method = 0; method < CANCEL_METHOD_COUNT; method++) {
                const char *release_file = format_string("release-%d", method);
                pid_t server =
                        abandon_call(method, LONG_DRAIN_OPTIONS " --max 1", "mock_server", release_file);
                struct host *next;
                int id;

                WAIT_UNTIL(get_session_state(server) == SESSION_DRAINING);
                next = host_start(LONG_DRAIN_OPTIONS " --max 1 --tenant %d -- mock_server", method);
                id = host_start_initialize(next, "{'elicitation':{}}");
                WAIT_UNTIL(count_waiters() == 1);
                cr_assert_not(host_has_response(next, id));

                file_touch(release_file);
                host_wait_for_response(next, id);
                host_send(next, INITIALIZED_LINE);
                ASSERT_EQUAL(get_response_number(host_call(next, "counter", "{}")), 2);
                ASSERT_EQUAL(host_count_unread(next), 0);
        }
}

Test(drain, next_client_gets_other_process_during_drain) {
        for (enum cancel_method method = 0; method < CANCEL_METHOD_COUNT; method++) {
                pid_t server = abandon_call(method, LONG_DRAIN_OPTIONS, "mock_server", "go");

                WAIT_UNTIL(get_session_state(server) == SESSION_DRAINING);
                struct host *next = connect_host(method, LONG_DRAIN_OPTIONS, "mock_server");
                json_object *reply;

                WAIT_UNTIL(has_json_value(reply = host_call(next, "get_pid", "{}"), "/result"));
                cr_assert_neq(get_response_number(reply), server);
        }
        file_touch("go");
}

Test(drain, session_is_closed_at_drain_timeout) {
        for (enum cancel_method method = 0; method < CANCEL_METHOD_COUNT; method++) {
                pid_t server =
                        abandon_call(method, SHORT_DRAIN_OPTIONS, "mock_server --cancel drop", "never");

                WAIT_UNTIL_EXITED(server);
        }
        WAIT_UNTIL(COUNTER(close_count[CLOSE_ABANDONED_CALL]) == CANCEL_METHOD_COUNT);
}

Test(drain, error_response_does_not_complete_drain) {
        pid_t server = abandon_call(CANCEL_BY_NOTIFICATION, SHORT_DRAIN_OPTIONS, "mock_server --cancel error",
                                    "never");

        cr_assert_neq(host_get_server_pid(connect_host(CANCEL_BY_NOTIFICATION, SHORT_DRAIN_OPTIONS,
                                                       "mock_server --cancel error")),
                      server);
        WAIT_UNTIL_EXITED(server);
}

Test(drain, idle_timeout_does_not_fire_during_drain) {
        pid_t server =
                abandon_call(CANCEL_BY_KILL, LONG_DRAIN_OPTIONS " --idle-timeout 100ms", "mock_server", "go");

        WAIT_UNTIL(get_session_state(server) == SESSION_DRAINING);
        ASSERT_HOLDS_FOR(get_session_state(server) == SESSION_DRAINING, 1500 * MILLISECOND);
        file_touch("go");
        WAIT_UNTIL(COUNTER(close_count[CLOSE_IDLE_TIMEOUT]) == 1);
}

Test(drain, idle_timeout_does_not_close_draining_shared_session) {
        struct host *host =
                host_start("--mode shared --drain-timeout 2m --idle-timeout 100ms -- mock_server");

        host_use_modern_protocol(host, "{}");
        host_cancel(host, start_blocked_call(host, "counter", "go"));
        wait_for_cancel(mock_wait_for_server(1), "after");
        ASSERT_HOLDS_FOR(COUNTER(close_count[CLOSE_IDLE_TIMEOUT]) == 0, 1500 * MILLISECOND);
        file_touch("go");
        WAIT_UNTIL(COUNTER(close_count[CLOSE_IDLE_TIMEOUT]) == 1);
}

Test(drain, late_progress_and_responses_are_dropped) {
        static const char *const modes[] = { "--scope run", LONG_DRAIN_OPTIONS, "--mode shared" };

        for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
                for (enum cancel_method method = CANCEL_BY_NOTIFICATION; method <= CANCEL_BY_TIMEOUT;
                     method++) {
                        struct host *host = connect_host(method, modes[i], "mock_server");
                        const char *release_file = format_string("release-%zu-%d", i, method);
                        pid_t server = get_newest_server();
                        int id = host_request(
                                host, "tools/call",
                                "{'name':'progress','arguments':{'after':'%s'},'_meta':{'progressToken':7}}",
                                release_file);

                        mock_wait_for_message(release_file);
                        cancel_call(host, id, method);
                        wait_for_cancel(server, release_file);
                        file_touch(release_file);
                        /*
                         * Its response follows that of the blocked call. It is retried if it times out too.
                         */
                        WAIT_UNTIL(has_json_value(host_call(host, "get_pid", "{'delay':20}"), "/result"));
                        ASSERT_EQUAL(host_count_unread(host), 0);
                }
        }
}

Test(drain, late_error_is_dropped_and_id_is_reusable) {
        struct host *host = host_connect("--mode reuse -- mock_server --cancel error");
        int id = start_blocked_call(host, "get_pid", "never");

        host_cancel(host, id);
        host_send(host, CALL_LINE("%d", "counter", "{}"), id);
        ASSERT_EQUAL(get_response_number(host_read_message(host)), 1);
}

Test(drain, connected_client_keeps_session_after_drain_timeout) {
        struct host *host = host_connect(SHORT_DRAIN_OPTIONS " -- mock_server --cancel drop");
        pid_t server = host_get_server_pid(host);

        WAIT_UNTIL(get_session_state(server) == SESSION_LEASED);
        host_cancel(host, start_blocked_call(host, "get_pid", "never"));
        ASSERT_HOLDS_FOR(get_session_state(server) == SESSION_LEASED, 600 * MILLISECOND);
        ASSERT_EQUAL(host_get_server_pid(host), server);
        ASSERT_EQUAL(host_finish(host), 0);
        WAIT_UNTIL_EXITED(server);
}

Test(drain, drain_timeout_does_not_fail_other_call_of_same_client) {
        struct host *host = host_start("--mode shared --drain-timeout 50ms -- mock_server");

        host_initialize(host, ELICITATION_CAPABILITY);
        pid_t server = host_get_server_pid(host);
        int cancelled = start_blocked_call(host, "get_pid", "never"),
            other = start_blocked_call(host, "get_pid", "go");
        host_cancel(host, cancelled);
        ASSERT_HOLDS_FOR(!host_has_response(host, other), NEGATIVE_CHECK_DURATION);
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(host, other)), server);
        WAIT_UNTIL_EXITED(server);
}

Test(drain, cancellation_with_unknown_id_cancels_no_call) {
        struct host *host =
                connect_host(CANCEL_BY_NOTIFICATION, LONG_DRAIN_OPTIONS, "mock_server --cancel error");
        int id = start_blocked_call(host, "counter", "go");

        host_cancel(host, (int)get_json_integer(mock_wait_for_message("counter"), "/id"));
        host_get_server_pid(host);
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(host, id)), 1);
}

Test(drain, call_cancelled_while_queued_is_not_sent) {
        struct host *lease_holder = host_start("--mode reuse --max 1 -- mock_server");
        struct host *waiter = host_start("--mode reuse --max 1 -- mock_server");

        host_use_modern_protocol(lease_holder, "{}");
        host_use_modern_protocol(waiter, "{}");
        host_get_server_pid(lease_holder);
        host_start_call(waiter, "counter", "{}");
        WAIT_UNTIL(count_waiters() == 1);
        host_cancel(waiter, waiter->last_id);
        host_send(waiter, "not JSON: its error proves that the cancellation was read");
        ASSERT_ERROR(host_read_message(waiter), ERROR_PARSE);
        ASSERT_EQUAL(host_finish(lease_holder), 0);
        ASSERT_EQUAL(get_response_number(host_call(waiter, "counter", "{}")), 1);
        ASSERT_EQUAL(host_count_unread(waiter), 0);
}

static void fail_on_response(struct mcpool_lease *, int status, const struct mcpool_reply *, void *) {
        fail_test("a returned lease received a response with status %d", status);
}

Test(drain, lease_returned_with_in_flight_call_drains) {
        struct mcpool_target *target;
        struct mcpool_lease *lease;
        struct mcpool *pool;
        pid_t server;

        CHECK_SYSCALL(mcpool_connect(&pool, nullptr) == MCPOOL_OK);
        CHECK_SYSCALL(mcpool_target_command(&target, (const char *[]){ "mock_server", nullptr }) ==
                      MCPOOL_OK);
        CHECK_SYSCALL(mcpool_target_set(target, "mode", "reuse") == MCPOOL_OK);
        CHECK_SYSCALL(mcpool_target_set(target, "drain-timeout", "2m") == MCPOOL_OK);
        CHECK_SYSCALL(mcpool_checkout(&lease, pool, target, nullptr, WAIT_TIMEOUT_MS) == MCPOOL_OK);
        CHECK_SYSCALL(mcpool_send(lease, "tools/call",
                                  "{\"name\":\"counter\",\"arguments\":{\"after\":\"release\"}}",
                                  fail_on_response, nullptr, nullptr) == MCPOOL_OK);
        WAIT_UNTIL(mcpool_dispatch(pool, 0) >= 0 && mock_log_count("release") == 1);

        mcpool_return(lease);
        server = mock_wait_for_server(1);
        wait_for_cancel(server, "release");
        WAIT_UNTIL(get_session_state(server) == SESSION_DRAINING);
        file_touch("release");
        WAIT_UNTIL(get_session_state(server) == SESSION_IDLE);
        mcpool_target_free(target);
        mcpool_disconnect(pool);
}
