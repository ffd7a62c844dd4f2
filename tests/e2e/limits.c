/* Each documented limit, tested against a broker with limited memory. */
#include <sys/resource.h>

#include "common/protocol.h"
#include "tests/e2e/scripted_server.h"

constexpr size_t MEMORY_LIMIT = 1024 * MIB;

static void set_up(void) {
        sandbox_open_with_daemon();
        /* RLIMIT_DATA would also count a sanitizer's shadow memory. */
        if (!strstr(file_read(format_string("/proc/%d/maps", daemon_get_pid())), "san.so"))
                CHECK_SYSCALL(prlimit(daemon_get_pid(), RLIMIT_DATA,
                                      &(struct rlimit){ MEMORY_LIMIT, RLIM_INFINITY }, nullptr) == 0);
}

TestSuite(limits, .init = set_up, .fini = sandbox_close);

static void assert_echoes(struct host *host) {
        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'fine'}")), "fine");
}

static void write_padded(struct host *host, const char *prefix, size_t size, const char *suffix) {
        const char *mebibyte = repeat_string("x", MIB);

        host_write(host, span_from_string(replace_single_quotes(format_string("%s", prefix))));
        for (size_t remaining = size - strlen(prefix) - strlen(suffix); remaining > 0;
             remaining -= MIN(remaining, MIB))
                host_write(host, (struct span){ mebibyte, MIN(remaining, MIB) });
        host_write(host, span_from_string(replace_single_quotes(format_string("%s\n", suffix))));
}

Test(limits, request_at_size_limit_passes_and_larger_is_rejected) {
        struct host *host = host_connect("--mode reuse -- mock_server");
        const char *prefix = "{'jsonrpc':'2.0','id':90,'method':'ping','params':{'pad':'";

        write_padded(host, prefix, LIMIT_MESSAGE_BYTES, "'}}");
        cr_assert(has_json_value(host_wait_for_response(host, 90), "/result"));
        write_padded(host, prefix, LIMIT_MESSAGE_BYTES + 1, "'}}");
        ASSERT_ERROR(host_wait_for_response(host, 90), ERROR_LIMIT);
        assert_echoes(host);
}

Test(limits, oversize_request_error_uses_trailing_id) {
        struct host *host = host_connect("--mode reuse -- mock_server");

        write_padded(host, "{'method':'ping','params':{'pad':'", 3 * LIMIT_MESSAGE_BYTES,
                     "','id':5},'jsonrpc':'2.0','id':91}");
        ASSERT_ERROR(host_wait_for_response(host, 91), ERROR_LIMIT);
        assert_echoes(host);
}

Test(limits, oversize_response_fails_only_its_call) {
        struct host *host = host_connect("--mode reuse -- mock_server");
        pid_t server = host_get_server_pid(host);

        ASSERT_CONTAINS(get_error_message(host_call(host, "echo", "{'text':'%s','times':66000}",
                                                    repeat_string("x", KIB))),
                        "64 MiB");
        ASSERT_EQUAL(host_get_server_pid(host), server);
}

Test(limits, deep_nesting_and_invalid_utf8_are_rejected) {
        struct host *host = host_connect("--mode shared -- mock_server");

        ASSERT_ERROR(host_call(host, "get_pid", "{'a':%s%s}", repeat_string("[", LIMIT_NESTING),
                               repeat_string("]", LIMIT_NESTING)),
                     ERROR_LIMIT);
        ASSERT_ERROR(host_call(host, "get_pid", "{'a':'\xc0\xaf'}"), ERROR_PARSE);
        assert_echoes(host);
        ASSERT_EQUAL(mock_log_count("get_pid"), 0);
}

Test(limits, oversize_id_error_states_limit) {
        struct host *host = host_connect("--mode reuse -- mock_server");

        host_send(host, CALL_LINE("'%s'", "get_pid", "{}"), repeat_string("i", LIMIT_ID_BYTES));
        ASSERT_CONTAINS(get_error_message(host_read_message(host)), "4096 bytes");
        assert_echoes(host);
}

/* A server that reads all input and never responds. */
#define SINK "-- sh -c 'cat >/dev/null'"

Test(limits, only_call_above_in_flight_limit_is_rejected) {
        struct host *host = host_start("--mode reuse " SINK),
                    *unaffected_host = host_connect("-- mock_server");

        for (int id = 1; id <= LIMIT_CALLS_IN_FLIGHT + 1; id++)
                host_send(host, CALL_LINE("%d", "any", "{}"), id);

        json_object *response = host_read_message(host);
        ASSERT_ERROR(response, ERROR_LIMIT);
        ASSERT_EQUAL(get_json_integer(response, "/id"), LIMIT_CALLS_IN_FLIGHT + 1);
        assert_echoes(unaffected_host);
}

Test(limits, queued_requests_are_limited_in_bytes) {
        struct host *lease_holder = host_connect("--mode reuse --max 1 -- mock_server");
        struct host *host = host_start("--mode reuse --max 1 --wait-timeout 100 -- mock_server");

        for (int id = 1; id <= 3; id++)
                write_padded(host,
                             format_string("{'jsonrpc':'2.0','id':%d,'method':'any','params':{'pad':'", id),
                             50 * MIB, "'}}");
        ASSERT_ERROR(host_wait_for_response(host, 3), ERROR_LIMIT);
        assert_echoes(lease_holder);
}

Test(limits, only_stalled_shared_client_is_disconnected) {
        struct host *stalled = host_connect("--mode shared -- mock_server");
        struct host *unaffected_host = host_connect("--mode shared -- mock_server");

        for (int i = 0; i < 20; i++)
                host_start_call(stalled, "echo", "{'text':'%s','times':80000}", repeat_string("x", 100));
        assert_echoes(unaffected_host);
        cr_assert(process_wait(stalled->pid) != 0);
        ASSERT_CONTAINS(process_read_stderr(stalled->pid), "128 MiB");
        assert_echoes(unaffected_host);
}

static void assert_flood_gets_responses(const char *options) {
        script_write("flood",
                     "printf '%%s\\n' '%s'\nseq 40000 | sed "
                     "'s/.*/{\"jsonrpc\":\"2.0\",\"id\":&,\"method\":\"ping\"}/'",
                     replace_single_quotes(format_string(INITIALIZE_LINE)));
        ASSERT_TEXT(
                run_and_get_stdout("./flood | env -u MOCK_LOG mcpool run %s -- mock_server | grep -c result",
                                   options),
                "40001\n");
}

Test(limits, piped_request_flood_gets_all_responses_default) {
        assert_flood_gets_responses("");
}

Test(limits, piped_request_flood_gets_all_responses_reuse) {
        assert_flood_gets_responses("--mode reuse");
}

static void assert_notifications_get_backpressure(const char *options) {
        script_write("flood", "yes '{\"jsonrpc\":\"2.0\",\"method\":\"x\"}' | "
                              "sh -c 'echo $$ >writer.pid; exec head -n 200000'; touch sent");
        process_start("./flood | mcpool run %s -- mock_server --start-after go", options);
        mock_wait_for_server(1);
        process_wait_until_output_stalls(file_wait_for_pid("writer.pid"));
        ASSERT_HOLDS_FOR(!file_exists("sent"), SECOND);
}

Test(limits, notification_flood_gets_backpressure_default) {
        assert_notifications_get_backpressure("");
}

Test(limits, notification_flood_gets_backpressure_reuse) {
        assert_notifications_get_backpressure("--mode reuse");
}

SCRIPTED_SERVER_SUITE(table_limits);

Test(table_limits, only_subscription_above_limit_is_rejected) {
        struct host *server = nullptr, *host = host_connect_scripted(&server, "{}", "--mode shared");
        struct host *unaffected_host = host_connect_scripted(&server, "{}", "--mode shared");

        for (int i = 0; i < 4096; i++)
                exchange_request(host, server, "resources/subscribe", format_string("{'uri':'test://%d'}", i),
                                 "{}");
        ASSERT_ERROR(host_request_and_wait(host, "resources/subscribe", "{'uri':'test://more'}"),
                     ERROR_LIMIT);
        exchange_request(unaffected_host, server, "resources/subscribe", "{'uri':'test://more'}", "{}");
}

Test(table_limits, only_server_request_above_limit_is_rejected) {
        struct host *server = nullptr,
                    *host = host_connect_scripted(&server, "{'elicitation':{}}", "--mode reuse");
        json_object *last = nullptr;

        for (int i = 0; i < 1024; i++) {
                host_request(server, "elicitation/create", "{}");
                last = expect_method(host, "elicitation/create");
        }
        ASSERT_ERROR(host_request_and_wait(server, "elicitation/create", "{}"), ERROR_NO_CLIENT);
        host_respond(host, last, "{}");
        get_json_value(expect_response(server, (int)get_json_integer(last, "/id")), "/result");
        exchange_request(server, host, "elicitation/create", "{}", "{}");
}
