/* Both protocol eras: discovery, listens, multi round-trip results, and unknown methods and fields. */

#include "tests/e2e/scripted_server.h"

#define DISCOVER_LINE                                                                                        \
        "{'jsonrpc':'2.0','id':70,'method':'server/discover','params':{'_meta':{'io.modelcontextprotocol/"   \
        "protocolVersion':'2026-07-28','io.modelcontextprotocol/clientCapabilities':{}}}}"
#define CANCEL_LINE "{'jsonrpc':'2.0','method':'notifications/cancelled','params':{'requestId':70}}"

static json_object *send_discover(const char *arguments) {
        struct host *host = host_start_modern("%s", arguments);
        json_object *response = host_request_and_wait(host, "server/discover", "{}");

        ASSERT_EQUAL(host_finish(host), 0);
        return response;
}

static void assert_legacy_server_is_usable_after_probe(const char *behavior) {
        const char *arguments =
                format_string("--spares 1 -- mock_server --era legacy --discover %s", behavior);

        host_connect("%s", arguments);
        pid_t spare = mock_wait_for_server(2);
        struct host *host = host_start_modern("%s", arguments);

        ASSERT_ERROR(host_request_and_wait(host, "server/discover", "{}"), ERROR_METHOD_NOT_FOUND);
        ASSERT_ERROR(send_discover(arguments), ERROR_METHOD_NOT_FOUND);
        ASSERT_EQUAL(mock_list_servers().count, 3);
        ASSERT_EQUAL(mock_log_count_for_server(mock_wait_for_server(3), "server/discover"), 1);

        host->meta = nullptr;
        get_json_value(host_initialize(host, "{}"), "/result");
        ASSERT_EQUAL(host_get_server_pid(host), spare);
}

static json_object *open_listen(struct host *host, struct host **server, const char *id) {
        host_send(host,
                  "{'jsonrpc':'2.0','id':%s,'method':'subscriptions/listen',"
                  "'params':{'_meta':{%s},'notifications':{'toolsListChanged':true}}}",
                  id, host->meta);
        if (!*server)
                *server = scripted_server_accept();

        json_object *listen = expect_method(*server, "subscriptions/listen");
        send_notification(*server, "subscriptions/acknowledged", "{" SUBSCRIPTION_META "}",
                          get_message_id(listen));
        ASSERT_LINE(host_read_message(host),
                    "{'jsonrpc':'2.0','method':'notifications/subscriptions/"
                    "acknowledged','params':{" SUBSCRIPTION_META "}}",
                    id);
        return listen;
}

SCRIPTED_SERVER_SUITE(protocol_versions);

Test(protocol_versions, legacy_server_that_exits_on_probe_is_usable) {
        assert_legacy_server_is_usable_after_probe("exit");
}

Test(protocol_versions, legacy_server_that_ignores_probe_is_usable) {
        assert_legacy_server_is_usable_after_probe("ignore");
}

Test(protocol_versions, legacy_server_that_rejects_probe_is_usable) {
        assert_legacy_server_is_usable_after_probe("reject");
}

Test(protocol_versions, discover_response_is_cached_after_one_probe) {
        for (const char *const *mode = pooled_modes; *mode; mode++) {
                const char *arguments = format_string("--mode %s -- mock_server", *mode);
                uint64_t start_count = COUNTER(start_count);
                json_object *first = send_discover(arguments);

                ASSERT_TEXT(get_json_string(first, "/result/supportedVersions/0"), "2026-07-28");
                ASSERT_TEXT(get_json_source(send_discover(arguments)), get_json_source(first));
                ASSERT_EQUAL(COUNTER(start_count), start_count + 1);
                ASSERT_EQUAL(count_alive(mock_list_servers()), 0);
        }
}

Test(protocol_versions, concurrent_discover_requests_share_one_probe) {
        struct host *hosts[5];

        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                hosts[i] = host_start_modern("--mode reuse -- mock_server --start-after go");
                host_request(hosts[i], "server/discover", "{}");
                host_wait_until_input_is_read(hosts[i]);
        }
        WAIT_UNTIL(count_leases() == ARRAY_SIZE(hosts));
        file_touch("go");
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
                get_json_value(expect_response(hosts[i], 1), "/result/supportedVersions");
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(protocol_versions, immediately_cancelled_discover_starts_no_probe) {
        struct host *host = host_start("--mode reuse -- mock_server");

        host_send(host, DISCOVER_LINE "\n" CANCEL_LINE);
        get_json_value(host_initialize(host, "{}"), "/result");
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(protocol_versions, probe_without_waiting_client_is_closed) {
        struct host *host = host_start(
                "--mode reuse --wait-timeout 10m --drain-timeout 100ms -- mock_server --start-after never");

        host_send(host, DISCOVER_LINE);
        pid_t probe = mock_wait_for_server(1);
        host_kill(host);
        WAIT_UNTIL_EXITED(probe);
}

Test(protocol_versions, client_specific_discover_error_is_not_cached) {
        struct host *first = host_start_modern("--mode reuse -- " SCRIPTED_SERVER),
                    *second = host_start("--mode reuse -- " SCRIPTED_SERVER);

        host_send(second, "{'jsonrpc':'2.0','id':70,'method':'server/"
                          "discover','params':{'_meta':{'io.modelcontextprotocol/"
                          "protocolVersion':'2026-07-28','io.modelcontextprotocol/clientCapabilities':7}}}");
        struct host *probe = scripted_server_accept();
        host_send(probe, "{'jsonrpc':'2.0','id':%s,'error':{'code':-32602,'message':'no'}}",
                  get_message_id(expect_method(probe, "server/discover")));
        ASSERT_ERROR(host_wait_for_response(second, 70), ERROR_INVALID_PARAMS);

        int id = host_request(first, "server/discover", "{}");
        serve_request(scripted_server_accept(), "server/discover", "{'supportedVersions':[]}");
        get_json_value(host_wait_for_response(first, id), "/result");
}

Test(protocol_versions, discover_uses_era_of_scope_session_without_second_process) {
        ASSERT_EQUAL(get_response_number(host_call_once("--scope run -- mock_server", "counter")), 1);

        struct host *host = host_start("--scope run -- mock_server");
        host_send(host, DISCOVER_LINE);
        ASSERT_ERROR(host_wait_for_response(host, 70), ERROR_METHOD_NOT_FOUND);
        host_initialize(host, "{}");
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 2);
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(protocol_versions, initialize_rejected_by_modern_only_server_starts_one_process) {
        run_and_get_stdout(
                "for i in 1 2 3; do mcpool call --mode reuse get_pid -- mock_server --era modern; done");
        ASSERT_EQUAL(COUNTER(start_count), 3); /* the rejected initialize, the probe and the session */
}

Test(protocol_versions, edited_server_is_probed_again) {
        script_write("server", "exec mock_server --era legacy");
        ASSERT_ERROR(send_discover("--mode reuse -- ./server"), ERROR_METHOD_NOT_FOUND);
        script_write("server", "exec mock_server");
        get_json_value(send_discover("--mode reuse -- ./server"), "/result/supportedVersions");
}

Test(protocol_versions, start_failure_is_not_cached_as_legacy_era) {
        file_touch("broken");
        struct host *host = host_start_modern("--mode reuse -- mock_server --fail-while broken");

        get_json_value(host_request_and_wait(host, "server/discover", "{}"), "/error");
        host->meta = nullptr;
        ASSERT_ERROR(host_initialize(host, "{}"), ERROR_START_FAILED);
        CHECK_SYSCALL(unlink("broken") == 0);
        get_json_value(send_discover("--mode reuse -- mock_server --fail-while broken"),
                       "/result/supportedVersions");
}

Test(protocol_versions, host_can_initialize_after_modern_discover_response) {
        struct host *host = host_start_modern("--mode reuse -- mock_server");

        get_json_value(host_request_and_wait(host, "server/discover", "{}"), "/result");
        host->meta = nullptr;
        get_json_value(host_initialize(host, "{}"), "/result");
        ASSERT_EQUAL(mock_log_count_for_server(host_get_server_pid(host), "server/discover"), 0);
}

Test(protocol_versions, process_serves_only_one_era) {
        for (const char *const *mode = all_modes; *mode; mode++) {
                pid_t servers[2];

                for (int is_modern = 0; is_modern < 2; is_modern++) {
                        struct host *host = (is_modern ? host_start_modern
                                                       : host_connect)("--mode %s -- mock_server", *mode);

                        servers[is_modern] = host_get_server_pid(host);
                        ASSERT_EQUAL(host_finish(host), 0);
                }
                cr_assert_neq(servers[0], servers[1], "%s", *mode);
                ASSERT_EQUAL(mock_log_count_for_server(servers[1], "initialize"), 0);
        }
}

Test(protocol_versions, listen_uses_client_id_and_does_not_block_calls) {
        for (const char *const *mode = pooled_modes; *mode; mode++) {
                struct host *host = host_start_modern("--mode %s -- " SCRIPTED_SERVER, *mode),
                            *server = nullptr;
                json_object *listen = open_listen(host, &server, "'\\u0041'");

                assert_no_pending_messages(host, server);
                send_notification(server, "tools/list_changed", "{" SUBSCRIPTION_META "}",
                                  get_message_id(listen));
                ASSERT_CONTAINS(get_json_source(expect_method(host, "notifications/tools/list_changed")),
                                ":\"\\u0041\"}");
                host_respond(server, listen,
                             format_string("{" SUBSCRIPTION_META "}", get_message_id(listen)));
                ASSERT_LINE(host_read_message(host),
                            "{'jsonrpc':'2.0','id':'\\u0041','result':{" SUBSCRIPTION_META "}}", "'\\u0041'");
        }
}

Test(protocol_versions, listens_with_equal_ids_are_isolated_on_shared_process) {
        struct host *alice = host_start_modern("--mode shared -- " SCRIPTED_SERVER), *server = nullptr;
        struct host *bob = host_start_modern("--mode shared -- " SCRIPTED_SERVER);
        json_object *alice_request = open_listen(alice, &server, "70"),
                    *bob_request = open_listen(bob, &server, "70");

        send_notification(server, "tools/list_changed", "{" SUBSCRIPTION_META "}",
                          get_message_id(bob_request));
        ASSERT_EQUAL(get_json_integer(expect_method(bob, "notifications/tools/list_changed"),
                                      "/params" SUBSCRIPTION_ID_POINTER),
                     70);

        host_cancel(bob, 70);
        ASSERT_TEXT(get_json_string(expect_method(server, "notifications/cancelled"), "/params/requestId"),
                    get_message_id(bob_request));
        send_notification(server, "tools/list_changed", "{" SUBSCRIPTION_META "}",
                          get_message_id(bob_request));
        assert_no_pending_messages(alice, server);
        assert_no_pending_messages(bob, server);

        host_kill(alice);
        ASSERT_TEXT(get_json_string(expect_method(server, "notifications/cancelled"), "/params/requestId"),
                    get_message_id(alice_request));
}

Test(protocol_versions, server_can_end_listen_with_cancellation) {
        for (const char *const *mode = all_modes; *mode; mode++) {
                struct host *host = host_start_modern("--mode %s -- " SCRIPTED_SERVER, *mode),
                            *server = nullptr;
                json_object *listen = open_listen(host, &server, "70");

                send_notification(server, "cancelled", "{'requestId':%s}", get_message_id(listen));
                ASSERT_EQUAL(
                        get_json_integer(expect_method(host, "notifications/cancelled"), "/params/requestId"),
                        70);
                ASSERT_EQUAL(host_finish(host), 0);
                cr_assert_null(host_read_message(host),
                               "the host received a second message that ends the listen");
        }
}

Test(protocol_versions, eof_ends_open_listen) {
        for (const char *const *mode = pooled_modes; *mode; mode++) {
                struct host *host = host_start_modern("--mode %s -- " SCRIPTED_SERVER, *mode),
                            *server = nullptr;

                open_listen(host, &server, "70");
                ASSERT_EQUAL(host_finish(host), 0);
                ASSERT_EQUAL(get_json_integer(expect_response(host, 70), "/result" SUBSCRIPTION_ID_POINTER),
                             70);
        }
}

Test(protocol_versions, second_round_trip_reaches_process_that_requested_input) {
        for (const char *const *mode = all_modes; *mode; mode++) {
                const char *max = strcmp(*mode, "shared") == 0 ? "--max 2" : "";
                struct host *hosts[2];
                int states[2];

                for (int i = 0; i < 2; i++) {
                        hosts[i] = host_start_modern("--mode %s %s -- mock_server", *mode, max);
                        states[i] = (int)strtol(
                                get_json_string(host_call(hosts[i], "elicit", "{}"), "/result/requestState"),
                                nullptr, 10);
                }
                for (int i = 1; i >= 0; i--) {
                        const char *action = format_string("%s-%d", *mode, i);
                        json_object *response =
                                host_request_and_wait(hosts[i], "tools/call",
                                                      "{'name':'elicit','requestState':'%d',"
                                                      "'inputResponses':{'question':{'action':'%s'}}}",
                                                      states[i], action);

                        ASSERT_CONTAINS(get_response_text(response), action);
                        ASSERT_EQUAL(mock_log_count_for_server(states[i], action), 1);
                }
        }
}

Test(protocol_versions, modern_calls_overlap_on_shared_process_despite_different_capabilities) {
        struct host *alice = host_start_modern("--mode shared -- mock_server");
        struct host *bob = host_start_modern("--mode shared -- mock_server");

        host_use_modern_protocol(bob, "{'sampling':{}}");
        int id = host_start_call(alice, "get_pid", "{'after':'go'}");
        mock_wait_for_message("\"go\"");
        ASSERT_EQUAL(host_get_server_pid(bob), mock_wait_for_server(1));
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(alice, id)), mock_wait_for_server(1));
}

Test(protocol_versions, modern_log_reaches_only_call_with_log_level) {
        struct host *alice = host_start_modern("--mode shared -- mock_server");
        struct host *bob = host_start_modern("--mode shared -- mock_server");

        host_get_server_pid(bob);
        alice->meta = format_string("%s,'io.modelcontextprotocol/logLevel':'info'", alice->meta);
        host_call(alice, "log", "{'text':'for alice'}");
        ASSERT_TEXT(get_json_string(expect_method(alice, "notifications/message"), "/params/data"),
                    "for alice");
        expect_response(bob, host_start_call(bob, "get_pid", "{}"));
}

Test(protocol_versions, unknown_methods_and_fields_pass_unmodified) {
        static const char request[] = "{ 'x-first':1e400, 'id':%s, 'jsonrpc':'2.0', 'method':'x/unknown', "
                                      "'params':{'id':3, '_meta':{'traceparent':'00-1-2-01'}, 'n':1.10} }";
        static const char response[] =
                "{'result':{'s':'\\ud800\\/', 'id':4},\t'x-last':[], 'jsonrpc':'2.0', 'id':%s}";
        static const char notification[] =
                "{'jsonrpc':'2.0', 'method':'notifications/x-unknown', 'params':[-0.0]}";

        for (const char *const *mode = all_modes; *mode; mode++) {
                struct host *server = nullptr,
                            *host = host_connect_scripted(&server, "{}", format_string("--mode %s", *mode));

                host_send(host, request, "'mine'");
                json_object *received = host_read_message(server);
                ASSERT_LINE(received, request, get_message_id(received));
                host_send(server, notification);
                host_send(server, response, get_message_id(received));
                ASSERT_LINE(host_read_message(host), notification);
                ASSERT_LINE(host_read_message(host), response, "'mine'");
                host_send(host, notification);
                ASSERT_LINE(host_read_message(server), notification);
        }
}
