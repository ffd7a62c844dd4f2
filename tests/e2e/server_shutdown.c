/* With no options, signals, EOF, the exit status and detached processes behave as on a direct connection. */

#include "tests/support/scenario.h"

/* Longer than the delay between EOF and SIGTERM when a dead client's processes are terminated. */
constexpr uint64_t TERMINATION_WINDOW = 2500 * MILLISECOND;

DAEMON_SUITE(server_shutdown);

static struct host *connect_and_add_item(const char *launcher, int item) {
        struct host *host =
                host_connect_script("exec %s", format_server_command(launcher, "--store items.json"));

        get_response_text(host_call(host, "add", "{'item':%d}", item));
        wait_for_sessions(launcher, 1);
        return host;
}

static void assert_saves_on_signal(const char *launcher, int signal, bool is_sent_to_group) {
        struct host *host = connect_and_add_item(launcher, signal);

        CHECK_SYSCALL(kill(is_sent_to_group ? -host->pid : host->pid, signal) == 0);
        ASSERT_EQUAL(process_wait(host->pid), 0);
        ASSERT_TEXT(process_read_stderr(host->pid), format_string("saved on SIG%s\n", sigabbrev_np(signal)));
        ASSERT_TEXT(file_read("items.json"), format_string("[%d]", signal));
        CHECK_SYSCALL(unlink("items.json") == 0);
}

SCENARIO(server_shutdown, signal_to_process_runs_server_handler) {
        assert_saves_on_signal(launcher, SIGINT, false);
        assert_saves_on_signal(launcher, SIGTERM, false);
}

SCENARIO(server_shutdown, signal_to_process_group_runs_server_handler) {
        assert_saves_on_signal(launcher, SIGINT, true);
        assert_saves_on_signal(launcher, SIGTERM, true);
}

SCENARIO(server_shutdown, command_exits_after_server_has_saved) {
        for (int item = 0; item < 5; item++) {
                struct host *host = connect_and_add_item(launcher, item);

                host_close_input(host);
                WAIT_UNTIL(file_exists("saving"));
                ASSERT_HOLDS_FOR(process_is_alive(host->pid), 300 * MILLISECOND);
                CHECK_SYSCALL(unlink("saving") == 0);
                ASSERT_EQUAL(host_finish(host), 0);
        }
        ASSERT_TEXT(file_read("items.json"), "[0,1,2,3,4]");
}

SCENARIO(server_shutdown, failure_after_eof_reaches_host) {
        script_write("server", "mock_server\necho 'disk full' >&2\nexit 1");

        struct host *host = host_connect_script("exec %s ./server", launcher);
        host_get_server_pid(host);
        wait_for_sessions(launcher, 1);
        ASSERT_EQUAL(host_finish(host), 1);
        ASSERT_TEXT(process_read_stderr(host->pid), "disk full\n");
}

/* Runs `command`, which starts ./job in the background, and ends cleanly. Returns the job's pid. */
static pid_t start_job_and_disconnect(const char *launcher, const char *command) {
        struct host *host = host_connect_script("exec %s", format_server_command(launcher, ""));

        script_write("job", "echo $$ >job.pid\nuntil [ -e go ]; do sleep 0.05; done\necho finishing >&2 && "
                            "touch finished");
        get_response_text(host_call(host, "shell", "{'command':'%s'}", command));
        WAIT_UNTIL(strchr(file_read("job.pid"), '\n'));
        wait_for_sessions(launcher, 1);

        pid_t job = file_wait_for_pid("job.pid");
        host_close_input(host);
        ASSERT_EQUAL(process_wait(host->pid), 0);
        host_close_output(host);
        wait_for_sessions(launcher, 0);
        return job;
}

static void assert_detached_job_finishes(const char *launcher, const char *redirections) {
        pid_t job =
                start_job_and_disconnect(launcher, format_string("setsid nohup ./job %s &", redirections));

        ASSERT_HOLDS_FOR(process_is_alive(job), TERMINATION_WINDOW);
        file_touch("go");
        WAIT_UNTIL_EXITED(job);
        cr_assert(file_exists("finished"), "the job exited before its last command");
}

SCENARIO(server_shutdown, detached_job_outlives_clean_exit) {
        assert_detached_job_finishes(launcher, ">/dev/null 2>&1");
}

SCENARIO(server_shutdown, detached_job_with_server_stdout_and_stderr_outlives_clean_exit) {
        assert_detached_job_finishes(launcher, "");
}

Test(server_shutdown, job_in_server_session_is_terminated_and_logged_after_clean_exit) {
        pid_t job = start_job_and_disconnect(LAUNCHER_DEFAULT, "nohup ./job >/dev/null 2>&1 &");

        WAIT_UNTIL_EXITED(job);
        WAIT_UNTIL(strstr(daemon_read_log(), format_string("terminated process %d,", job)));
        ASSERT_CONTAINS(daemon_read_log(), "setsid");
}

Test(server_shutdown, daemon_without_session_leader_is_logged_when_terminated) {
        struct host *host = host_connect_script("exec %s", format_server_command(LAUNCHER_DEFAULT, ""));

        script_write("daemon", "sleep 600 & echo $! >daemon.pid");
        get_response_text(host_call(host, "shell", "{'command':'setsid --wait ./daemon'}"));

        pid_t daemon = file_wait_for_pid("daemon.pid");
        host_kill(host);
        WAIT_UNTIL_EXITED(daemon);
        WAIT_UNTIL(strstr(daemon_read_log(), format_string("terminated process %d, a detached", daemon)));
}

Test(server_shutdown, no_termination_is_logged_for_server_without_descendants) {
        struct host *host = host_connect("--keep-detached -- mock_server");

        wait_for_sessions(LAUNCHER_DEFAULT, 1);
        host_close_output(host);
        host_close_input(host);
        wait_for_sessions(LAUNCHER_DEFAULT, 0);
        ASSERT_EQUAL(daemon_stop(daemon_get_pid()), 0);
        ASSERT_NOT_CONTAINS(daemon_read_log(), "terminated process");
}

static void assert_connection_outlives_parent(const char *launcher, bool exits_before_handshake) {
        struct host *host = host_start_script(
                "exec 3<&0; %s mock_server <&3 & until [ -e go ]; do sleep 0.01; done", launcher);

        if (exits_before_handshake) {
                file_touch("go");
                process_wait(host->pid);
        }
        host_initialize(host, "{}");

        pid_t server = host_get_server_pid(host);
        wait_for_sessions(launcher, 1);
        file_touch("go");
        ASSERT_EQUAL(process_wait(host->pid), 0);
        ASSERT_HOLDS_FOR(process_is_alive(server), SECOND);
        ASSERT_EQUAL(host_get_server_pid(host), server);
        host_finish(host);
        WAIT_UNTIL_EXITED(server);
}

SCENARIO(server_shutdown, connection_outlives_parent_that_exits_before_handshake) {
        assert_connection_outlives_parent(launcher, true);
}

SCENARIO(server_shutdown, connection_outlives_parent_that_exits_after_handshake) {
        assert_connection_outlives_parent(launcher, false);
}
