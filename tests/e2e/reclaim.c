/* However a client dies, its server's whole process tree is terminated. */

#include <fcntl.h>

#include "tests/support/support.h"

DAEMON_SUITE(reclaim);

static void wait_until_resources_are_freed(void) {
        WAIT_UNTIL(count_sessions() == 0 && count_leases() == 0 && count_clients() == 0);
        WAIT_UNTIL(process_list_descendants(daemon_get_pid()).count == 0 &&
                   count_alive(mock_list_servers()) == 0);
        /* A dedicated server's keeper and signal filter do not descend from the broker. */
        WAIT_UNTIL(process_count_by_name("mcpool-keeper") + process_count_by_name("mcpool-signals") == 0);
}

Test(reclaim, server_of_killed_client_gets_eof_first) {
        struct host *host = host_connect("-- mock_server");
        pid_t server = host_get_server_pid(host);

        host_kill(host);
        wait_until_resources_are_freed();
        ASSERT_EQUAL(mock_log_count_for_server(server, "exited"), 1);
        ASSERT_EQUAL(COUNTER(reclaimed_count), 1);
        ASSERT_EQUAL(COUNTER(close_count[CLOSE_CLIENT_DIED]), 1);
}

Test(reclaim, client_exit_after_lease_return_is_not_counted_as_death) {
        run_and_get_stdout("for i in $(seq 40); do mcpool call get_pid -- mock_server || exit; done");
        wait_until_resources_are_freed();
        ASSERT_EQUAL(COUNTER(reclaimed_count), 0);
        ASSERT_EQUAL(COUNTER(close_count[CLOSE_CLIENT_DIED]), 0);
}

Test(reclaim, call_command_exits_after_server_and_keeps_detached_job) {
        script_write("server",
                     "setsid sleep 600 & echo $! >job; "
                     "until [ $(ps -o sid= $!) = $! ]; do sleep 0.01; done; mock_server; touch saving; "
                     "until [ -e go ]; do sleep 0.01; done; touch saved");

        pid_t client = process_start("exec mcpool call get_pid -- ./server");
        WAIT_UNTIL(file_exists("saving"));
        ASSERT_HOLDS_FOR(process_is_alive(client), 200 * MILLISECOND);
        file_touch("go");
        ASSERT_EQUAL(process_wait(client), 0);
        cr_assert(file_exists("saved"));
        WAIT_UNTIL(count_sessions() == 0);

        pid_t job = file_wait_for_pid("job");
        cr_assert(process_is_alive(job));
        process_signal(job, SIGKILL);
}

Test(reclaim, detached_job_is_terminated_when_call_command_is_killed) {
        script_write("server", "setsid sleep 600 & echo $! >job; exec mock_server");
        pid_t client = process_start("exec mcpool call get_pid '{\"after\":\"never\"}' -- ./server");

        mock_wait_for_message("never");
        process_signal(client, SIGKILL);
        WAIT_UNTIL_EXITED(file_wait_for_pid("job"));
}

Test(reclaim, server_that_ignores_eof_gets_sigterm_before_sigkill) {
        struct host *host;

        script_write("server",
                     "trap 'touch terminated; exit' TERM; mock_server; while :; do sleep 600 & wait; done");
        host = host_connect("-- ./server");
        host_kill(host);
        wait_until_resources_are_freed();
        cr_assert(file_exists("terminated"));
}

Test(reclaim, wrapped_server_that_ignores_eof_and_sigterm_is_killed) {
        struct host *host = host_connect("-- sh -c 'mock_server --ignore-eof --ignore-term; true'");
        pid_t server = host_get_server_pid(host);

        host_kill(host);
        wait_until_resources_are_freed();
        cr_assert_not(process_is_alive(server));
}

Test(reclaim, detached_grandchild_is_terminated_when_client_dies) {
        struct host *host = host_connect("-- mock_server");
        pid_t grandchild = get_response_number(host_call(host, "grandchild", "{}"));

        WAIT_UNTIL(getsid(grandchild) == grandchild);
        host_kill(host);
        WAIT_UNTIL_EXITED(grandchild);
        wait_until_resources_are_freed();
}

Test(reclaim, detached_grandchild_is_terminated_when_server_dies) {
        struct host *host = host_connect("-- mock_server"), *other = host_connect("-- mock_server");
        pid_t grandchild = get_response_number(host_call(host, "grandchild", "{}"));
        pid_t other_grandchild = get_response_number(host_call(other, "grandchild", "{}"));

        WAIT_UNTIL(getsid(grandchild) == grandchild);
        process_signal(host_get_server_pid(host), SIGKILL);
        WAIT_UNTIL_EXITED(grandchild);
        cr_assert(process_is_alive(other_grandchild));
}

Test(reclaim, signal_to_host_process_group_frees_all_resources) {
        static const int signals[] = { SIGINT, SIGTERM, SIGHUP };

        for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
                struct host *host = host_connect("-- mock_server");

                start_blocked_call(host, "get_pid", "never");
                CHECK_SYSCALL(killpg(host->pid, signals[i]) == 0);
                WAIT_UNTIL_EXITED(host->pid);
                wait_until_resources_are_freed();
        }
}

Test(reclaim, host_closing_both_pipes_frees_session) {
        struct host *host = host_connect("-- mock_server --ignore-eof");

        start_blocked_call(host, "get_pid", "never");
        host_close_output(host);
        host_close_input(host);
        ASSERT_EQUAL(process_wait(host->pid), 128 + SIGTERM);
        ASSERT_EQUAL(mock_log_count("notifications/cancelled"), 1);
        wait_until_resources_are_freed();
}

Test(reclaim, host_closing_output_frees_pooled_session) {
        struct host *host = host_connect("--mode reuse --drain-timeout 100ms -- mock_server");

        start_blocked_call(host, "get_pid", "never");
        host_close_output(host);
        WAIT_UNTIL_EXITED(host->pid);
        wait_until_resources_are_freed();
}

/*
 * The shell is the host, since it holds the write end of stdin. The test holds it too, as a host's child
 * might.
 */
Test(reclaim, shim_exits_when_host_dies_with_pipes_open) {
        static const char *const options[] = { "", "--spares 1 --idle-timeout 100ms" };

        run_and_get_stdout("mkfifo requests");
        int writer = open("requests", O_RDWR | O_CLOEXEC);
        for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
                struct host *host = host_start_script("exec 3>requests; sh -c 'mcpool run %s -- mock_server "
                                                      "--ignore-eof; true' <requests 3>&- & wait",
                                                      options[i]);

                host->input = writer;
                host_initialize(host, "{}");
                host_get_server_pid(host);
                struct pids tree = process_list_descendants(host->pid);
                host_kill(host);
                WAIT_UNTIL(count_alive(tree) == 0);
                wait_until_resources_are_freed();
        }
}

Test(reclaim, client_death_during_server_start_frees_all_resources) {
        struct host *host = host_start("--drain-timeout 100ms -- mock_server --start-after never");

        host_start_initialize(host, "{}");
        mock_wait_for_server(1);
        host_kill(host);
        wait_until_resources_are_freed();
}

Test(reclaim, session_of_dead_client_without_calls_returns_to_pool) {
        struct host *host = host_connect("--mode reuse -- mock_server");
        pid_t server = host_get_server_pid(host);

        host_kill(host);
        WAIT_UNTIL(get_session_state(server) == SESSION_IDLE);
        ASSERT_EQUAL(get_response_number(host_call_once("--mode reuse -- mock_server", "get_pid")), server);
}

Test(reclaim, killing_many_clients_leaks_no_process_or_descriptor) {
        struct host *hosts[40];
        int fd_count;

        host_call_once("-- mock_server", "get_pid");
        wait_until_resources_are_freed();
        fd_count = process_count_fds(daemon_get_pid());

        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                hosts[i] = host_connect("-- mock_server");
                host_start_call(hosts[i], "get_pid", "{'after':'never'}");
        }
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
                process_signal(hosts[i]->pid, SIGKILL);
        wait_until_resources_are_freed();
        WAIT_UNTIL(process_count_fds(daemon_get_pid()) <= fd_count);
        ASSERT_EQUAL(count_alive(mock_list_servers()), 0);
}

static void run_pid_recycling_scenario(const char *role) {
        const char *unshare = "unshare --map-root-user --pid --fork --kill-child --mount-proc";

        require(run_shell("%s true", unshare).status == 0, "user and pid namespaces");
        run_and_get_stdout("MCPOOL_SOCKET=$PWD/inner %s sh '%s' %s", unshare,
                           get_source_path("tests/fixtures/recycle_pid.sh"), role);
}

Test(reclaim, recycled_pid_does_not_keep_client_alive) {
        run_pid_recycling_scenario("client");
}

Test(reclaim, recycled_pid_does_not_keep_scope_alive) {
        run_pid_recycling_scenario("owner");
}

Test(reclaim, process_with_recycled_server_pid_is_not_signalled) {
        run_pid_recycling_scenario("server");
}
