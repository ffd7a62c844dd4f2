/* The findings and the exit status of `mcpool doctor`. */

#include "tests/support/support.h"

SANDBOX_SUITE(doctor);

static void assert_failure(struct shell_result result, const char *expected_message) {
        ASSERT_EQUAL(result.status, 1);
        ASSERT_CONTAINS(result.out, "FAIL");
        ASSERT_CONTAINS(result.out, expected_message);
}

Test(doctor, absent_broker_passes_and_creates_no_files) {
        const char *report = run_and_get_stdout("mcpool doctor --socket new/socket");

        ASSERT_CONTAINS(report, "the first client will start one");
        ASSERT_NOT_CONTAINS(report, "warn");
        cr_assert_not(file_exists("new"));
}

Test(doctor, healthy_broker_gives_no_warning) {
        pid_t broker = daemon_start("%s", "");

        host_get_server_pid(host_connect("-- mock_server"));
        const char *report = run_and_get_stdout("mcpool doctor");
        ASSERT_CONTAINS(report, format_string("pid %d responds", broker));
        ASSERT_NOT_CONTAINS(report, "warn");
}

Test(doctor, missing_broker_or_keeper_program_fails) {
        run_and_get_stdout("mkdir bin && cp '%s' bin", get_program_path("mcpool"));
        assert_failure(run_shell("PATH=/nowhere bin/mcpool doctor"), "mcpoold");

        run_and_get_stdout("cp '%s' bin", get_program_path("mcpoold"));
        assert_failure(run_shell("PATH=/nowhere bin/mcpool doctor"), "mcpool-keeper");

        run_and_get_stdout("cp '%s' bin && PATH=/nowhere bin/mcpool doctor",
                           get_program_path("mcpool-keeper"));
}

Test(doctor, draining_broker_without_socket_fails) {
        pid_t broker = daemon_start("%s", "");
        struct host *host = host_connect("--mode reuse --drain-timeout 40s -- mock_server");

        host_start_call(host, "get_pid", "{'after':'go'}");
        WAIT_UNTIL(mock_log_count("get_pid") == 1);
        process_signal(broker, SIGTERM);
        WAIT_UNTIL(!file_exists("socket"));
        assert_failure(run_shell("mcpool doctor"), format_string("'kill %d'", broker));
        file_touch("go");
        ASSERT_EQUAL(daemon_wait(broker), 0);
}

Test(doctor, confinement_mismatch_is_reported) {
        require(strstr(file_read("/proc/self/status"), "NoNewPrivs:\t0"),
                "a process that may gain privileges");
        daemon_start("%s", "");
        assert_failure(run_shell("setpriv --no-new-privs mcpool doctor"), "no_new_privs");
}

Test(doctor, world_writable_directory_gives_warning) {
        run_and_get_stdout("mkdir -m 777 open");
        ASSERT_CONTAINS(run_and_get_stdout("mcpool doctor --socket open/socket"), "other users can write");
}

Test(doctor, failed_starts_and_session_limit_give_warnings) {
        daemon_start("--max-sessions 1");
        cr_assert_neq(run_shell("mcpool call get_pid -- false").status, 0);
        WAIT_UNTIL(strstr(run_and_get_stdout("mcpool doctor"), "failed starts: "));

        host_get_server_pid(host_connect("-- mock_server"));
        ASSERT_CONTAINS(run_and_get_stdout("mcpool doctor"), "1 of at most 1; see mcpoold --max-sessions");
}

Test(doctor, replaced_broker_executable_gives_warning) {
        run_and_get_stdout("mkdir bin && cp '%s' '%s' bin", get_program_path("mcpoold"),
                           get_program_path("mcpool-keeper"));
        pid_t broker = process_start("exec bin/mcpoold");

        WAIT_UNTIL(run_shell("mcpool status").status == 0);
        ASSERT_NOT_CONTAINS(run_and_get_stdout("mcpool doctor"), "replaced");
        run_and_get_stdout("install '%s' bin", get_program_path("mcpoold"));
        ASSERT_CONTAINS(run_and_get_stdout("mcpool doctor"), "replaced");

        /* The broker still locates mcpool-keeper after its own executable was replaced. */
        run_and_get_stdout("mcpool call get_pid -- mock_server && mcpool stop");
        ASSERT_EQUAL(process_wait(broker), 0);
}
