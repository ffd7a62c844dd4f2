/* The broker's log files and `mcpool logs`. */

#include "tests/support/support.h"

SANDBOX_SUITE(logs);

#define TIMESTAMP "2027-01-02T15:00:00.123Z "

static void wait_for_output(pid_t follower, const char *text) {
        WAIT_UNTIL(strstr(process_read_stdout(follower), text));
}

Test(logs, server_stderr_reaches_log_and_host) {
        daemon_start("%s", "");
        struct host *host = host_connect("-- mock_server");
        pid_t follower = process_start("exec mcpool logs -f mock_server");

        host_call(host, "stderr", "{'text':'disk nearly full'}");
        wait_for_output(follower, "server mock_server: disk nearly full\n");
        WAIT_UNTIL(strstr(process_read_stderr(host->pid), "disk nearly full\n"));
        ASSERT_NOT_CONTAINS(process_read_stdout(follower), " mcpoold: ");
        ASSERT_CONTAINS(run_and_get_stdout("mcpool logs"), "info mcpoold: ");
}

Test(logs, log_is_readable_after_broker_exits) {
        daemon_stop(daemon_start("%s", ""));
        ASSERT_CONTAINS(run_and_get_stdout("mcpool logs mcpoold"), "info mcpoold: ");
}

Test(logs, log_size_is_limited_to_two_files_of_4_mib) {
        daemon_start("%s", "");
        struct host *host = host_connect("--mode reuse -- mock_server");
        const char *line = repeat_string("x", 2000);

        for (int i = 0; i < 12; i++) {
                host_call(host, "stderr", "{'text':'%s','times':500}", line);
                host_call(host, "stderr", "{'text':'mark %d.'}", i);
                WAIT_UNTIL(run_shell("mcpool logs | grep -qF 'mark %d.'", i).status == 0);
        }
        long size = strtol(run_and_get_stdout("mcpool logs | wc -c"), nullptr, 10);
        cr_assert(size > 4 * (long)MIB && size <= 8 * (long)MIB, "%ld bytes", size);
}

Test(logs, name_filter_matches_whole_source_name_only) {
        file_write("s.log.1", TIMESTAMP "info git: old\n");
        file_write("s.log", TIMESTAMP "info github: no\n" TIMESTAMP "server notes: git: no\n" TIMESTAMP
                                      "warning git: new\n");
        ASSERT_TEXT(run_and_get_stdout("mcpool logs --socket s git"),
                    TIMESTAMP "info git: old\n" TIMESTAMP "warning git: new\n");

        struct shell_result unknown = run_shell("mcpool logs --socket s gi");
        ASSERT_EQUAL(unknown.status, 1);
        ASSERT_CONTAINS(unknown.err, "no line from 'gi'");
}

Test(logs, name_filter_does_not_match_host_with_port) {
        file_write("s.log", TIMESTAMP "info localhost:8080: no\n" TIMESTAMP "info localhost: yes\n");
        ASSERT_TEXT(run_and_get_stdout("mcpool logs --socket s localhost"),
                    TIMESTAMP "info localhost: yes\n");
}

Test(logs, missing_log_is_reported) {
        struct shell_result result = run_shell("mcpool logs");

        ASSERT_EQUAL(result.status, 69);
        ASSERT_CONTAINS(result.err, "no broker has run");
}

Test(logs, follow_prints_each_line_once_across_rotations) {
        pid_t follower = process_start("exec mcpool logs --follow --socket s");

        run_and_get_stdout("printf 'one\\ntw' >s.log");
        wait_for_output(follower, "one\n");
        run_and_get_stdout("echo o >>s.log && mv s.log s.log.1 && echo three >s.log");
        wait_for_output(follower, "three\n");

        /* Two rotations occur between two polls. */
        process_stop(follower);
        run_and_get_stdout(
                "echo four >>s.log && mv s.log s.log.1 && echo five >s.log && mv s.log s.log.1 && echo six "
                ">s.log");
        process_signal(follower, SIGCONT);
        wait_for_output(follower, "six\n");

        run_and_get_stdout("echo 7 >s.log");
        wait_for_output(follower, "7\n");
        ASSERT_TEXT(process_read_stdout(follower), "one\ntwo\nthree\nfour\nfive\nsix\n7\n");
}

Test(logs, follow_exits_when_reader_closes_pipe) {
        file_write("s.log", "only\n");
        ASSERT_TEXT(run_and_get_stdout("mcpool logs -f --socket s | head -n 1"), "only\n");
}
