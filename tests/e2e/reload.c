/* The effect of a config reload on named servers, their pools and their connected clients. */

#include "tests/support/http_client.h"

SANDBOX_SUITE(reload);

#define ENTRY(name, pool, version)                                                                           \
        "'" name "':{'command':'mock_server','env':{'VERSION':'" version "'},'pool':{" pool "}}"
#define SERVER(name, version) ENTRY(name, "'mode':'shared'", version)
#define SERVER_WITH_POOL(pool, version) ENTRY("mock", pool, version)
#define SERIAL "'mode':'serial'"
#define VERSION_ARGUMENTS "{'name':'VERSION'}"

static const char *get_server_version(struct host *host) {
        return get_response_text(host_call(host, "env", VERSION_ARGUMENTS));
}

Test(reload, named_server_uses_config_and_broker_environment) {
        file_write("config.json", "// ours\n{\"mcpServers\": {\"mock\": {\n\"command\": \"mock_server\",\n"
                                  "\"env\": {\"VERSION\": \"${FROM_BROKER}\",},},},}\n");
        daemon_start_after("export FROM_BROKER=first", "--config config.json");
        struct host *host = host_connect_script("cd / && FROM_BROKER=client exec mcpool run --server mock");

        ASSERT_TEXT(get_server_version(host), "first");
        ASSERT_TEXT(get_response_text(host_call(host, "cwd", "{}")),
                    track_allocation(realpath(".", nullptr)));
}

Test(reload, unknown_server_name_is_rejected) {
        config_write(SERVER("mock", "1"));
        daemon_start("--config config.json");
        struct shell_result result = run_shell("mcpool tools --server absent");

        cr_assert_neq(result.status, 0);
        ASSERT_CONTAINS(result.err, "absent");
}

Test(reload, unchanged_pools_are_kept_and_changed_pools_drain) {
        config_write(SERVER("same", "1") "," SERVER("mock", "1"));
        daemon_start("--config config.json");
        pid_t unchanged = get_response_number(host_call_once("--server same", "get_pid"));
        struct host *old_entry_client = host_connect("--server mock");
        pid_t changed = host_get_server_pid(old_entry_client);
        int blocked_id = start_blocked_call(old_entry_client, "get_pid", "go");

        config_write(SERVER("same", "1") "," SERVER("mock", "2") "," SERVER("added", "3"));
        run_and_get_stdout("mcpool reload");
        ASSERT_TEXT(get_server_version(host_connect("--server mock")), "2");
        ASSERT_TEXT(get_server_version(host_connect("--server added")), "3");
        ASSERT_EQUAL(get_response_number(host_call_once("--server same", "get_pid")), unchanged);

        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(old_entry_client, blocked_id)), changed);
        ASSERT_TEXT(get_server_version(old_entry_client), "1");
        ASSERT_EQUAL(host_finish(old_entry_client), 0);
        WAIT_UNTIL_EXITED(changed);
}

Test(reload, invalid_file_is_rejected_with_line_and_old_config_is_kept) {
        config_write(SERVER("mock", "1"));
        pid_t daemon = daemon_start("--config config.json");

        file_write("config.json", "{\"mcpServers\": {\n\"mock\": {\n\"command\" \"mock_server\"}}}");
        struct shell_result result = run_shell("mcpool reload");
        cr_assert_neq(result.status, 0);
        ASSERT_CONTAINS(result.err, "config.json: line 3");

        process_signal(daemon, SIGHUP);
        WAIT_UNTIL(count_occurrences(daemon_read_log(), "config.json: line 3") == 2);
        ASSERT_TEXT(get_server_version(host_connect("--server mock")), "1");

        config_write(SERVER("mock", "2"));
        process_signal(daemon, SIGHUP);
        WAIT_UNTIL(strstr(daemon_read_log(), ": reloaded"));
        ASSERT_TEXT(get_server_version(host_connect("--server mock")), "2");
}

Test(reload, http_sessions_keep_old_entry_and_new_requests_use_new_entry) {
        config_write(SERVER("mock", "1"));
        struct http_client modern = listener_start("");
        struct http_client old_entry_client = http_client_initialize(modern, "{}");
        struct http_response *listen = modern_start_request(&modern, "subscriptions/listen", nullptr,
                                                            "'notifications':{'toolsListChanged':true}");

        http_response_read_event(listen);
        ASSERT_TEXT(get_response_text(modern_call(&modern, "env", VERSION_ARGUMENTS)), "1");
        config_write(SERVER("mock", "2"));
        run_and_get_stdout("mcpool reload");
        cr_assert(has_json_value(http_response_read_final_message(listen), "/result"));
        ASSERT_TEXT(get_response_text(modern_call(&modern, "env", VERSION_ARGUMENTS)), "2");
        struct http_client new_entry_client = http_client_initialize(modern, "{}");
        ASSERT_TEXT(get_response_text(legacy_call(&new_entry_client, "env", VERSION_ARGUMENTS)), "2");

        config_write(SERVER("other", "3"));
        run_and_get_stdout("mcpool reload");
        WAIT_UNTIL(http_response_get_status(modern_start_call(&modern, "env", VERSION_ARGUMENTS)) == 404);
        ASSERT_TEXT(get_response_text(legacy_call(&old_entry_client, "env", VERSION_ARGUMENTS)), "1");
}

Test(reload, removed_token_and_its_sessions_are_revoked) {
        struct http_client alice = http_client_initialize(listener_start(""), "{}");
        struct http_client bob = alice;

        bob.token = BOB;
        bob = http_client_initialize(bob, "{}");
        ASSERT_EQUAL(get_response_number(legacy_call(&alice, "counter", "{}")), 1);
        pid_t server = get_response_number(legacy_call(&bob, "get_pid", "{}"));

        file_write("tokens", "'" ALICE "'");
        ASSERT_CONTAINS(run_shell("mcpool reload").err, "line 1");
        ASSERT_EQUAL(get_response_number(legacy_call(&bob, "get_pid", "{}")), server);

        file_write("tokens", ALICE " alice");
        run_and_get_stdout("mcpool reload");
        WAIT_UNTIL_EXITED(server);
        ASSERT_EQUAL(http_response_get_status(legacy_start_call(&bob, "get_pid", "{}")), 401);
        ASSERT_EQUAL(get_response_number(legacy_call(&alice, "counter", "{}")), 2);
}

Test(reload, modern_call_waiting_for_server_survives_reload) {
        config_write("'mock':{'command':'mock_server','args':['--start-after','go']}");
        struct http_client client = listener_start("");
        struct http_response *response = modern_start_call(&client, "counter", "{}");

        mock_wait_for_server(1);
        config_write(SERVER("mock", "2"));
        run_and_get_stdout("mcpool reload");
        WAIT_UNTIL(strcmp(get_response_text(modern_call(&client, "env", VERSION_ARGUMENTS)), "2") == 0);
        file_touch("go");
        ASSERT_EQUAL(get_response_number(http_response_read_final_message(response)), 1);
}

static void reload_config(const char *servers) {
        config_write("%s", servers);
        run_and_get_stdout("mcpool reload");
}

static void restart_servers(void) {
        run_and_get_stdout("mcpool restart mock");
        WAIT_UNTIL(count_sessions() == 0);
}

static json_object *call_counter_in_scope(const char *options) {
        return host_call_once(format_string("--scope run %s --server mock", options), "counter");
}

Test(reload, scope_keeps_session_and_reports_loss_across_entry_changes) {
        config_write(SERVER_WITH_POOL("", "1"));
        daemon_start("--config config.json");
        ASSERT_EQUAL(get_response_number(call_counter_in_scope("")), 1);
        reload_config(SERVER_WITH_POOL("", "2"));
        ASSERT_EQUAL(get_response_number(call_counter_in_scope("")), 2);
        reload_config(SERVER_WITH_POOL("'onStop':'true'", "3"));
        ASSERT_EQUAL(get_response_number(call_counter_in_scope("")), 3);
        ASSERT_EQUAL(get_response_number(call_counter_in_scope("--tenant other")), 1);
        ASSERT_EQUAL(get_response_number(call_counter_in_scope("--on-stop :")), 1);
        struct host *nested =
                host_connect_script("MCPOOL_SERVING='<a b>' exec mcpool run --scope run --server mock");
        ASSERT_EQUAL(get_response_number(host_call(nested, "counter", "{}")), 1);
        host_finish(nested);

        WAIT_UNTIL(count_leases() == 0);
        restart_servers();
        ASSERT_ERROR(call_counter_in_scope(""), ERROR_SCOPE_LOST);
        ASSERT_TEXT(get_server_version(host_connect("--scope run --server mock")), "3");
}

Test(reload, scope_loss_is_reported_by_broker_with_changed_entry) {
        config_write(SERVER_WITH_POOL("", "1"));
        pid_t daemon = daemon_start("--config config.json");

        ASSERT_EQUAL(get_response_number(call_counter_in_scope("")), 1);
        daemon_kill(daemon);
        config_write(SERVER_WITH_POOL("", "2"));
        daemon_start("--config config.json");
        ASSERT_ERROR(call_counter_in_scope(""), ERROR_SCOPE_LOST);
}

Test(reload, serial_server_never_has_two_processes) {
        config_write(SERVER_WITH_POOL(SERIAL, "1"));
        daemon_start("--config config.json");
        struct host *old_entry_client = host_connect("--server mock");
        pid_t first = host_get_server_pid(old_entry_client);
        int blocked_id = start_blocked_call(old_entry_client, "get_pid", "go");

        reload_config(SERVER_WITH_POOL(SERIAL, "2"));
        struct host *new_entry_client = host_start("--server mock");
        int initialize_id = host_start_initialize(new_entry_client, "{}");
        WAIT_UNTIL(count_waiters() == 1);
        ASSERT_HOLDS_FOR(mock_list_servers().count == 1, 200 * MILLISECOND);
        file_touch("go");
        ASSERT_EQUAL(get_response_number(host_wait_for_response(old_entry_client, blocked_id)), first);

        get_json_value(host_wait_for_response(new_entry_client, initialize_id), "/result");
        cr_assert_not(process_is_alive(first));
        ASSERT_TEXT(get_server_version(old_entry_client), "2");
        ASSERT_EQUAL(host_get_server_pid(old_entry_client), host_get_server_pid(new_entry_client));
}

Test(reload, serial_client_with_different_limits_waits_for_process_exit) {
        config_write(SERVER_WITH_POOL(SERIAL, "1"));
        daemon_start("--config config.json");
        struct host *first = host_connect("--server mock");
        struct host *short_timeout_host =
                host_start_script("exec nice mcpool run --wait-timeout 100ms --server mock");

        ASSERT_CONTAINS(get_error_message(host_initialize(short_timeout_host, "{}")),
                        "in use with other settings");
        host_get_server_pid(host_connect("--tenant other --server mock"));

        struct host *no_timeout_host =
                host_start_script("exec nice mcpool run --wait-timeout none --server mock");
        int initialize_id = host_start_initialize(no_timeout_host, "{}");
        WAIT_UNTIL(count_waiters() == 1);
        host_finish(first);
        get_json_value(host_wait_for_response(no_timeout_host, initialize_id), "/result");
        cr_assert_not(process_is_alive(mock_wait_for_server(1)));
}

Test(reload, parked_host_unparks_with_current_entry) {
        config_write(SERVER_WITH_POOL("'parkAfter':'100ms'", "1"));
        daemon_start("--config config.json");
        struct host *early = host_connect("--server mock"), *late = host_connect("--server mock");

        WAIT_UNTIL(count_sessions() == 0);
        reload_config(SERVER_WITH_POOL("'mode':'shared'", "2"));
        ASSERT_TEXT(get_server_version(early), "2");
        ASSERT_EQUAL(host_get_server_pid(early), host_get_server_pid(host_connect("--server mock")));

        reload_config(SERVER("other", "3"));
        json_object *response = host_call(late, "get_pid", "{}");
        ASSERT_ERROR(response, ERROR_START_FAILED);
        ASSERT_CONTAINS(get_error_message(response), "no server is named");
        reload_config(SERVER_WITH_POOL("'parkAfter':'100ms'", "1"));
        ASSERT_TEXT(get_server_version(late), "1");
}

Test(reload, restart_applies_new_entry_to_connected_clients) {
        config_write(SERVER("mock", "1"));
        struct http_client client = http_client_initialize(listener_start(""), "{}");
        struct host *shared_host = host_connect("--server mock");
        struct host *owner = host_connect("--mode private --server mock");

        ASSERT_TEXT(get_server_version(owner), "1");
        reload_config(SERVER("mock", "2"));
        restart_servers();
        ASSERT_TEXT(get_server_version(shared_host), "2");
        ASSERT_TEXT(get_response_text(legacy_call(&client, "env", VERSION_ARGUMENTS)), "2");
        ASSERT_ERROR(host_call(owner, "get_pid", "{}"), ERROR_SESSION_LOST);
        ASSERT_TEXT(get_server_version(owner), "2");
        WAIT_UNTIL(count_pools() == 3);
}

Test(reload, broker_without_config_reports_error) {
        daemon_start("%s", "");
        struct shell_result result = run_shell("mcpool reload");

        ASSERT_EQUAL(result.status, 1);
        ASSERT_CONTAINS(result.err, "without --config");
}

Test(reload, scope_belongs_to_tenant_from_entry_or_option) {
        config_write(SERVER_WITH_POOL("'tenant':'a'", "1"));
        daemon_start("--config config.json");
        ASSERT_EQUAL(get_response_number(call_counter_in_scope("")), 1);
        reload_config(SERVER_WITH_POOL("'tenant':'b'", "2"));
        ASSERT_EQUAL(get_response_number(call_counter_in_scope("")), 1);
        ASSERT_EQUAL(get_response_number(call_counter_in_scope("--tenant a")), 2);

        WAIT_UNTIL(count_leases() == 0);
        restart_servers();
        ASSERT_ERROR(call_counter_in_scope("--tenant b"), ERROR_SCOPE_LOST);
}

Test(reload, scope_from_entry_survives_reloads_for_http_clients) {
        config_write(SERVER_WITH_POOL("'scope':'run'", "1"));
        struct http_client client = listener_start("");

        ASSERT_EQUAL(get_response_number(modern_call(&client, "counter", "{}")), 1);
        for (int i = 2; i < 100; i++) {
                config_write(SERVER_WITH_POOL("'scope':'run'", "%d"), i);
                process_signal(daemon_get_pid(), SIGHUP);
                ASSERT_EQUAL(get_response_number(modern_call(&client, "counter", "{}")), i);
        }
}

Test(reload, next_scope_session_uses_new_entry_with_same_owner_and_queue) {
        config_write(SERVER_WITH_POOL("", "1"));
        daemon_start("--config config.json");
        pid_t owner = process_start("exec sleep 300");
        struct host *lease_holder = host_connect("--scope run --scope-owner %d --server mock", owner);

        ASSERT_TEXT(get_server_version(lease_holder), "1");
        struct host *next = host_start("--scope run --wait-timeout none --server mock");
        int initialize_id = host_start_initialize(next, "{}");
        WAIT_UNTIL(count_waiters() == 1);
        reload_config(SERVER_WITH_POOL("", "2"));
        restart_servers();
        ASSERT_ERROR(host_call(lease_holder, "counter", "{}"), ERROR_SCOPE_LOST);
        ASSERT_TEXT(get_server_version(lease_holder), "2");
        cr_assert_not(host_has_response(next, initialize_id));

        pid_t server = host_get_server_pid(lease_holder);
        host_finish(lease_holder);
        get_json_value(host_wait_for_response(next, initialize_id), "/result");
        ASSERT_EQUAL(host_get_server_pid(next), server);
        process_signal(owner, SIGKILL);
        WAIT_UNTIL_EXITED(server);
}

Test(reload, server_changed_to_serial_has_one_process) {
        config_write(SERVER("mock", "1"));
        daemon_start("--config config.json");
        struct host *old_entry_client = host_connect("--server mock");
        pid_t first = host_get_server_pid(old_entry_client);

        reload_config(SERVER_WITH_POOL(SERIAL, "1"));
        pid_t second = host_get_server_pid(host_connect("--server mock"));
        cr_assert_not(process_is_alive(first));
        ASSERT_EQUAL(host_get_server_pid(old_entry_client), second);
}

Test(reload, superseded_shared_process_exits_if_serial_process_is_running) {
        config_write(SERVER("mock", "1"));
        daemon_start("--config config.json");
        pid_t shared = host_get_server_pid(host_connect("--server mock"));

        host_get_server_pid(host_connect("--mode serial --server mock"));
        reload_config(SERVER_WITH_POOL(SERIAL, "1"));
        WAIT_UNTIL_EXITED(shared);
}

Test(reload, serial_clients_with_different_limits_are_served_in_order) {
        config_write("'mock':{'command':'mock_server','args':['--stop-after','go'],'pool':{" SERIAL
                     ",'waitTimeout':'none'}}");
        daemon_start("--config config.json");
        pid_t keeper = keeper_suspend(get_response_number(host_call_once("--server mock", "get_pid")));

        struct host *early = host_start_script("exec nice mcpool run --server mock");
        int initialize_id = host_start_initialize(early, "{}");
        WAIT_UNTIL(mock_log_count("eof") == 1);
        struct host *late = host_start("--server mock");
        int late_initialize_id = host_start_initialize(late, "{}");
        WAIT_UNTIL(count_waiters() == 2);
        file_touch("go");
        process_signal(keeper, SIGCONT);
        get_json_value(host_wait_for_response(early, initialize_id), "/result");
        cr_assert_not(host_has_response(late, late_initialize_id));
        host_finish(early);
        get_json_value(host_wait_for_response(late, late_initialize_id), "/result");
}

Test(reload, migrated_client_gets_list_changed_for_supported_lists) {
        config_write(SERVER("mock", "1"));
        daemon_start("--config config.json");
        struct host *host = host_connect("--server mock");

        reload_config(SERVER("mock", "2"));
        restart_servers();
        ASSERT_TEXT(get_server_version(host), "2");
        host_wait_for_method(host, "notifications/tools/list_changed");
        ASSERT_EQUAL(host_count_unread(host), 0);
}

Test(reload, slow_reader_migrated_to_shared_server_blocks_no_other_client) {
        config_write(SERVER_WITH_POOL("", "1"));
        daemon_start("--config config.json");
        struct host *slow = host_connect("--server mock");

        host_start_call(slow, "echo", "{'text':'%s','times':80000}", repeat_string("x", 100));
        WAIT_UNTIL(fd_is_ready(slow->output, POLLIN));
        reload_config(SERVER("mock", "2"));
        restart_servers();
        struct host *unaffected_host = host_connect("--server mock");
        host_start_call(slow, "get_pid", "{}"); /* receives the session loss error */
        host_start_call(slow, "counter", "{}");
        mock_wait_for_message("counter");
        ASSERT_TEXT(get_server_version(unaffected_host), "2");
}

Test(reload, parked_host_unparks_with_new_options) {
        config_write(SERVER_WITH_POOL("'parkAfter':'100ms'", "1"));
        daemon_start("--config config.json");
        struct host *host = host_connect("--server mock");

        WAIT_UNTIL(count_sessions() == 0);
        reload_config(SERVER_WITH_POOL("'callTimeout':'100ms'", "1"));
        ASSERT_ERROR(host_call(host, "get_pid", "{'after':'never'}"), ERROR_CALL_TIMEOUT);
}

Test(reload, subscriber_migrated_to_private_server_is_not_parked) {
        const char *response =
                "{'jsonrpc':'2.0','id':\\1,'result':{'capabilities':{'resources':{'subscribe':true}}}}";

        script_write("server", "tee -a received | sed -unE 's/.*\"id\":([0-9]+).*/%s/p'",
                     replace_single_quotes(format_string("%s", response)));
        config_write("'mock':{'command':'./server','pool':{'mode':'shared'}}");
        daemon_start("--config config.json");
        get_json_value(host_request_and_wait(host_connect("--server mock"), "resources/subscribe",
                                             "{'uri':'test://a'}"),
                       "/result");

        reload_config("'mock':{'command':'./server','pool':{'parkAfter':'100ms'}}");
        run_and_get_stdout("mcpool restart mock");
        WAIT_UNTIL(count_occurrences(file_read("received"), "resources/subscribe") == 2);
        ASSERT_HOLDS_FOR(COUNTER(close_count[CLOSE_PARKED]) == 0, SECOND);
}
