/* `mcpool status`, `metrics` and `restart`. */

#include "tests/support/support.h"

DAEMON_SUITE(status);

static json_object *get_status_json(void) {
        return parse_json(run_and_get_stdout("mcpool status --json"));
}

static int64_t get_total(const char *name) {
        return get_json_integer(get_status_json(), format_string("/totals/%s", name));
}

/* A server can respond before its keeper has reported its pid to the broker. */
static pid_t wait_for_listed_server(struct host *host) {
        pid_t server = host_get_server_pid(host);

        WAIT_UNTIL(get_session_state(server) != SESSION_FREE);
        return server;
}

/* Collapses runs of spaces, so that the tests do not depend on column widths. */
static const char *get_status_text(void) {
        return run_and_get_stdout("mcpool status >status.txt && tr -s ' ' <status.txt");
}

Test(status, empty_broker_shows_summary_without_tables) {
        ASSERT_CONTAINS(get_status_text(), format_string("Broker pid %d, up ", daemon_get_pid()));
        ASSERT_NOT_CONTAINS(get_status_text(), "POOL");
        ASSERT_EQUAL(get_array_length(get_status_json(), "/pools"), 0);
        ASSERT_EQUAL(get_array_length(get_status_json(), "/sessions"), 0);
}

Test(status, session_shows_server_owner_host_and_memory) {
        struct host *host = host_connect("-- mock_server");
        pid_t server = wait_for_listed_server(host);
        json_object *session = get_json_value(get_status_json(), "/sessions/0");

        ASSERT_TEXT(get_json_string(session, "/name"), "mock_server");
        ASSERT_TEXT(get_json_string(session, "/state"), "leased");
        ASSERT_EQUAL(get_json_integer(session, "/pid"), server);
        ASSERT_EQUAL(get_json_integer(session, "/keeper_pid"), process_get_parent(server));
        ASSERT_EQUAL(get_json_integer(session, "/owner_pid"), host->pid);
        ASSERT_EQUAL(get_json_integer(session, "/host_pid"), getpid());
        ASSERT_TEXT(format_string("%s\n", get_json_string(session, "/host")), file_read("/proc/self/comm"));
        cr_assert_gt(get_json_integer(session, "/memory_bytes"), 0);
        ASSERT_CONTAINS(get_status_text(), format_string("leased %d %d %s[%d] 0 ", server, host->pid,
                                                         get_json_string(session, "/host"), getpid()));
}

Test(status, session_is_idle_only_between_calls) {
        struct host *host = host_connect("-- mock_server");
        int call = host_start_call(host, "get_pid", "{'after':'go'}");

        WAIT_UNTIL(get_total("in_flight") == 1);
        ASSERT_TEXT(get_json_string(get_status_json(), "/sessions/0/idle_seconds"), "null");
        file_touch("go");
        host_wait_for_response(host, call);
        WAIT_UNTIL(get_total("in_flight") == 0);
        cr_assert(json_object_is_type(get_json_value(get_status_json(), "/sessions/0/idle_seconds"),
                                      json_type_double));
}

Test(status, memory_includes_whole_process_tree) {
        script_write("wrapper",
                     "(padding=$(head -c 20000000 /dev/zero | tr '\\0' x); touch ready; sleep 600; "
                     "echo \"$padding\") >/dev/null &\nexec mock_server");
        wait_for_listed_server(host_connect("-- ./wrapper"));
        WAIT_UNTIL(file_exists("ready"));
        cr_assert_geq(get_json_integer(get_status_json(), "/sessions/0/memory_bytes"), 20000000);
}

Test(status, commands_work_while_broker_is_stopped) {
        pid_t server = wait_for_listed_server(host_connect("-- mock_server"));
        pid_t broker = daemon_get_pid();

        process_signal(broker, SIGSTOP);
        WAIT_UNTIL(strcmp(get_json_string(get_status_json(), "/broker/stopped"), "true") == 0);
        ASSERT_EQUAL(get_json_integer(get_status_json(), "/sessions/0/pid"), server);
        ASSERT_CONTAINS(get_status_text(), "STOPPED");
        ASSERT_CONTAINS(run_and_get_stdout("mcpool metrics"), "mcpool_sessions{state=\"leased\"} 1\n");
        run_and_get_stdout("mcpool logs");

        struct shell_result doctor = run_shell("mcpool doctor");
        ASSERT_EQUAL(doctor.status, 1);
        ASSERT_CONTAINS(doctor.out, format_string("kill -CONT %d", broker));
        process_signal(broker, SIGCONT);
}

Test(status, pool_difference_shows_variable_name_without_value) {
        wait_for_listed_server(
                host_connect_script("REGION=north-7 exec mcpool run --mode reuse -- mock_server"));
        wait_for_listed_server(
                host_connect_script("REGION=south-9 exec mcpool run --mode reuse -- mock_server"));
        wait_for_listed_server(host_connect_script(
                "REGION=south-9 exec mcpool run --mode reuse --tenant acme -- mock_server"));

        const char *text = get_status_text();
        ASSERT_CONTAINS(text, "(mock_server) differs from an earlier one in: $REGION\n");
        ASSERT_CONTAINS(text, "(mock_server) differs from an earlier one in: tenant\n");
        ASSERT_CONTAINS(get_json_source(get_status_json()), "\"differs\":\"$REGION\"");
        ASSERT_NOT_CONTAINS(format_string("%s%s", text, get_json_source(get_status_json())), "th-");
}

Test(status, starts_avoided_by_reuse_are_counted) {
        for (int i = 0; i < 3; i++) {
                struct host *host = host_connect("--mode reuse -- mock_server");
                pid_t server = wait_for_listed_server(host);

                host_finish(host);
                WAIT_UNTIL(get_session_state(server) == SESSION_IDLE);
        }
        ASSERT_CONTAINS(get_status_text(), "Starts 1 made, 2 saved");
        ASSERT_EQUAL(get_json_integer(get_status_json(), "/pools/0/starts_saved"), 2);

        /* An idle session uses memory and saves none. */
        json_object *totals = get_json_value(get_status_json(), "/totals");
        ASSERT_EQUAL(get_json_integer(totals, "/memory_unleased_bytes"),
                     get_json_integer(totals, "/memory_bytes"));
        ASSERT_EQUAL(get_json_integer(totals, "/memory_saved_bytes"), 0);
}

Test(status, each_additional_shared_client_adds_server_size_to_saved_memory) {
        for (int i = 0; i < 3; i++)
                wait_for_listed_server(host_connect("--mode shared -- mock_server"));

        json_object *report = get_status_json();
        cr_assert_gt(get_json_integer(report, "/sessions/0/memory_bytes"), 0);
        ASSERT_EQUAL(get_json_integer(report, "/sessions/0/leases"), 3);
        ASSERT_EQUAL(get_json_integer(report, "/totals/memory_saved_bytes"),
                     2 * get_json_integer(report, "/sessions/0/memory_bytes"));
        ASSERT_EQUAL(count_occurrences(get_status_text(), " sharing "), 3);
}

Test(status, parked_host_is_listed_and_counted_in_saved_memory) {
        struct host *host = host_start("--park-after 100ms -- mock_server --start-after go");
        int id = host_start_initialize(host, "{}");

        /* So its memory can be sampled. */
        WAIT_UNTIL(get_session_state(mock_wait_for_server(1)) == SESSION_LEASED);
        file_touch("go");
        host_wait_for_response(host, id);
        host_send(host, INITIALIZED_LINE);
        WAIT_UNTIL(get_total("parked") == 1 && get_total("sessions") == 0);
        ASSERT_CONTAINS(get_status_text(), format_string("parked - %d ", host->pid));
        ASSERT_EQUAL(get_total("memory_bytes"), 0);
        cr_assert_gt(get_total("memory_saved_bytes"), 0);

        wait_for_listed_server(host);
        ASSERT_EQUAL(get_total("parked"), 0);
        ASSERT_EQUAL(get_total("memory_saved_bytes"), 0);
}

Test(status, client_waiting_for_full_pool_is_listed) {
        wait_for_listed_server(host_connect("--mode reuse --max 1 -- mock_server"));
        struct host *waiter = host_start("--mode reuse --max 1 --wait-timeout 5m -- mock_server");

        host_start_initialize(waiter, "{}");
        WAIT_UNTIL(get_total("waiting") == 1);
        ASSERT_CONTAINS(get_status_text(), format_string("waiting - %d ", waiter->pid));
        ASSERT_CONTAINS(run_and_get_stdout("mcpool doctor"), "1 waiting for a session of mock_server");
}

Test(status, dead_broker_is_neither_reported_nor_restarted) {
        static const char *const commands[] = { "status", "status --json", "metrics" };

        daemon_kill(daemon_get_pid());
        for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
                struct shell_result result = run_shell("mcpool %s", commands[i]);

                ASSERT_EQUAL(result.status, 69);
                ASSERT_TEXT(result.out, "");
                ASSERT_CONTAINS(result.err, "no broker is running");
        }
}

Test(status, stale_segment_path_to_other_file_means_no_broker) {
        static const char *const contents[] = { "/proc/self/fd/7", "/proc/self/fd/8", "/proc/self/fd/0",
                                                "junk", "" };

        file_write("plain", "not a segment, though long enough for a header");
        run_and_get_stdout("mkfifo fifo");
        for (size_t i = 0; i < ARRAY_SIZE(contents); i++) {
                file_write("other.segment", "%s\n", contents[i]);
                ASSERT_EQUAL(run_shell("mcpool status --socket other 7<plain 8<>fifo").status, 69);
        }
}

Test(status, segment_of_other_release_is_rejected) {
        run_and_get_stdout("printf '\\000mcpool1\\377\\000\\000\\000\\001\\000\\000\\000' >head");
        file_write("other.segment", "/proc/self/fd/7\n");

        struct shell_result result = run_shell("mcpool status --socket other 7<head");
        ASSERT_EQUAL(result.status, 1);
        ASSERT_CONTAINS(result.err, "another release");
}

Test(status, metrics_pass_promtool_and_count_calls_and_closes) {
        struct host *host = host_connect("-- mock_server");

        host_call(host, "get_pid", "{'delay':40}");
        host_finish(host);
        WAIT_UNTIL(strstr(run_and_get_stdout("mcpool metrics"),
                          "mcpool_sessions_closed_total{reason=\"released\"} 1\n"));

        const char *metrics = run_and_get_stdout("mcpool metrics");
        ASSERT_EQUAL(count_occurrences(metrics, "mcpool_sessions_closed_total{"), CLOSE_REASON_COUNT);
        ASSERT_CONTAINS(metrics, format_string("_bucket{le=\"+Inf\"} %d\n", (int)COUNTER(call_count)));
        cr_assert_geq(strtod(strstr(metrics, "_seconds_sum ") + strlen("_seconds_sum "), nullptr), 0.04);
        require_command("promtool");
        run_and_get_stdout("mcpool metrics | promtool check metrics");
}

Test(status, invalid_command_line_is_reported_with_status_2) {
        static const char *const cases[][2] = {
                { "status --jsno", "--jsno" }, { "status --socket", "--socket" },
                { "metrics extra", "extra" },  { "logs one two", "two" },
                { "logs -x", "-x" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                struct shell_result result = run_shell("mcpool %s", cases[i][0]);

                ASSERT_EQUAL(result.status, 2);
                ASSERT_CONTAINS(result.err, cases[i][1]);
        }
}

Test(status, output_write_error_exits_with_failure) {
        struct shell_result result = run_shell("mcpool status >/dev/full");

        ASSERT_EQUAL(result.status, 1);
        ASSERT_CONTAINS(result.err, "No space left");
}

Test(status, restart_replaces_only_servers_with_given_name) {
        script_write("other", "exec mock_server");
        struct host *host = host_connect("--mode shared -- mock_server");
        struct host *unaffected_host = host_connect("--mode shared -- ./other");
        pid_t old = wait_for_listed_server(host);
        pid_t unaffected_server = wait_for_listed_server(unaffected_host);

        run_and_get_stdout("mcpool restart mock_server");
        WAIT_UNTIL_EXITED(old);
        cr_assert_neq(wait_for_listed_server(host), old);
        ASSERT_EQUAL(wait_for_listed_server(unaffected_host), unaffected_server);
        ASSERT_EQUAL(get_total("closes/restarted"), 1);

        struct shell_result unknown = run_shell("mcpool restart no-such-server");
        cr_assert_neq(unknown.status, 0);
        ASSERT_CONTAINS(unknown.err, "no-such-server");
}
