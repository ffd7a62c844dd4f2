/* --on-stop releases what a server started outside its process tree, such as a container. */

#include "tests/support/support.h"

DAEMON_SUITE(on_stop);

static pid_t container;

/* As with `docker run`, the container is not a descendant of the server. Here it is the test's child. */
static struct host *connect_to_container(const char *options) {
        struct host *host;

        container = process_start("exec sleep 600");
        host = host_connect("%s --on-stop 'echo $MCPOOL_SERVER_PID >>stopped; kill %d' -- mock_server",
                            options, container);
        host_get_server_pid(host);
        cr_assert_not(file_exists("stopped"));
        return host;
}

static void assert_container_is_stopped_once(void) {
        ASSERT_EQUAL(process_wait(container), 128 + SIGTERM);
        ASSERT_HOLDS_FOR(count_occurrences(file_read("stopped"), "\n") == 1, 200 * MILLISECOND);
        ASSERT_TEXT(file_read("stopped"), format_string("%d\n", mock_wait_for_server(1)));
}

Test(on_stop, runs_when_client_disconnects) {
        host_finish(connect_to_container(""));
        assert_container_is_stopped_once();
}

Test(on_stop, runs_when_client_is_killed) {
        host_kill(connect_to_container(""));
        assert_container_is_stopped_once();
}

Test(on_stop, runs_when_server_crashes) {
        host_call(connect_to_container(""), "crash", "{}");
        assert_container_is_stopped_once();
}

Test(on_stop, runs_when_session_times_out) {
        host_finish(connect_to_container("--mode reuse --idle-timeout 100ms"));
        assert_container_is_stopped_once();
}

Test(on_stop, runs_only_when_scope_ends) {
        host_finish(connect_to_container("--scope run"));
        ASSERT_HOLDS_FOR(!file_exists("stopped"), 200 * MILLISECOND);
        run_and_get_stdout("mcpool end run");
        assert_container_is_stopped_once();
}

Test(on_stop, runs_when_broker_stops) {
        host_finish(connect_to_container("--mode reuse"));
        ASSERT_EQUAL(daemon_stop(daemon_get_pid()), 0);
        assert_container_is_stopped_once();
}

Test(on_stop, runs_when_broker_is_killed) {
        host_finish(connect_to_container("--mode reuse"));
        daemon_kill(daemon_get_pid());
        assert_container_is_stopped_once();
}

Test(on_stop, runs_when_keeper_is_killed) {
        pid_t server = host_get_server_pid(connect_to_container(""));

        WAIT_UNTIL(get_session_state(server) == SESSION_LEASED); /* the keeper has reported the start */
        process_signal(process_get_parent(server), SIGKILL);
        assert_container_is_stopped_once();
}

Test(on_stop, runs_in_server_directory_and_environment) {
        host_finish(
                host_connect_script("mkdir project; cd project; "
                                    "NAME=box mcpool run --on-stop 'echo $NAME >stopped' -- mock_server"));
        WAIT_UNTIL(strcmp(file_read("project/stopped"), "box\n") == 0);
}

Test(on_stop, hung_command_is_killed_with_children_and_delays_no_call) {
        const char *arguments = "--max 1 --on-stop ./hook -- mock_server";
        pid_t child;

        script_write("hook", "mkdir once || exit 0; trap '' TERM; setsid sleep 600 & echo $! >child; wait");
        host_call_once(arguments, "get_pid");
        child = file_wait_for_pid("child");

        ASSERT_EQUAL(get_response_number(host_call_once(arguments, "counter")), 1);
        cr_assert(process_is_alive(child));
        WAIT_UNTIL_EXITED(child);
        WAIT_UNTIL(daemon_get_segment()->teardown_failure_count == 1);
}

Test(on_stop, hung_command_is_killed_after_broker_dies) {
        pid_t child;

        script_write("hook", "trap '' TERM; setsid sleep 600 & echo $! >child; wait");
        host_call_once("--mode reuse --on-stop ./hook -- mock_server", "get_pid");
        daemon_kill(daemon_get_pid());
        child = file_wait_for_pid("child");
        WAIT_UNTIL_EXITED(child);
}

Test(on_stop, repeatedly_failing_command_fails_no_call) {
        const char *arguments = "--max 1 --on-stop false -- mock_server";
        struct host *steady_host = host_connect("--tenant steady %s", arguments);

        for (int call = 1; call <= 3; call++) {
                ASSERT_EQUAL(get_response_number(host_call_once(arguments, "counter")), 1);
                WAIT_UNTIL(daemon_get_segment()->teardown_failure_count >= (uint64_t)call);
                ASSERT_EQUAL(get_response_number(host_call(steady_host, "counter", "{}")), call);
        }
}

Test(on_stop, failed_command_is_retried) {
        script_write("hook", "mkdir once && exit 1; touch stopped");
        host_call_once("--on-stop ./hook -- mock_server", "get_pid");
        WAIT_UNTIL(file_exists("stopped"));
        WAIT_UNTIL(daemon_get_segment()->completed_teardown_count == 1);
}
