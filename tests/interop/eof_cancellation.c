/* The Python SDK cancels a call by closing the server's stdin. It sends no notifications/cancelled. */

#include "tests/support/scenario.h"

DAEMON_SUITE(eof_cancellation);

static pid_t start_client(const char *launcher) {
        const char *python = require_tool("python");

        return process_start("exec '%s' '%s' %s '%s' '%s'", python,
                             get_source_path("tests/interop/clients/python_cancel.py"), launcher, python,
                             get_source_path("tests/interop/servers/python_write.py"));
}

SCENARIO_WITH_POOLING(eof_cancellation, cancelled_write_does_not_commit) {
        pid_t client = start_client(launcher);

        WAIT_UNTIL(file_exists("write.log") || !process_is_alive(client));
        cr_assert(process_is_alive(client), "%s", process_read_stderr(client));
        wait_for_sessions(launcher, 1);
        process_signal(client, SIGUSR1);
        cr_assert_eq(process_wait(client), 0, "%s", process_read_stderr(client));

        WAIT_UNTIL(count_occurrences(file_read("write.log"), "\n") == 2);
        ASSERT_TEXT(file_read("write.log"), "started\ncancelled\n");
}

/* Control case: with the same client and server, the write commits if it is not cancelled. */
Test(eof_cancellation, uncancelled_write_commits) {
        file_touch("release");
        ASSERT_EQUAL(process_wait(start_client(LAUNCHER_DEFAULT)), 0);
        ASSERT_TEXT(file_read("write.log"), "started\ncommitted\n");
}
