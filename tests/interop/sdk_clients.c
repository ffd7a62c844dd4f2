/* Unmodified SDKs and agent frameworks as clients. The scripts in clients/ contain the assertions. */

#include "tests/support/support.h"

/* A script starts many processes, so on a busy machine it may take longer than WAIT_TIMEOUT. */
static void run_client(const char *interpreter, const char *script) {
        pid_t client = process_start("MCPOOL='%s' BROKER_PID=%d exec '%s' '%s'/%s",
                                     get_program_path("mcpool"), daemon_get_pid(), interpreter,
                                     get_source_path("tests/interop/clients"), script);

        for (uint64_t deadline = get_monotonic_time() + 2 * WAIT_TIMEOUT;
             process_is_alive(client) && sleep_before_deadline(deadline);)
                continue;
        cr_assert_eq(process_wait(client), 0, "%.4000s", process_read_stderr(client));
}

DAEMON_SUITE(sdk_clients);

Test(sdk_clients, typescript_transcript_of_everything_server_matches_direct) {
        run_client("node", "legacy_sdk.js everything");
}

Test(sdk_clients, typescript_transcript_of_filesystem_server_matches_direct) {
        run_client("node", "legacy_sdk.js filesystem");
}

Test(sdk_clients, typescript_transcript_of_memory_server_matches_direct) {
        run_client("node", "legacy_sdk.js memory");
}

Test(sdk_clients, typescript_transcript_of_modern_server_matches_direct) {
        run_client("node", "modern_sdk.js");
}

Test(sdk_clients, python_transcript_of_python_server_matches_direct) {
        run_client(require_tool("python"), "python_sdk.py");
        cr_assert_geq(COUNTER(start_count), 4);
}

Test(sdk_clients, openai_agents_runs_twice_on_one_process_in_either_era) {
        run_client("node", "openai_agents.js");
}

Test(sdk_clients, google_adk_makes_twenty_calls_on_one_reused_process) {
        run_client("node", "google_adk.js reuse");
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(sdk_clients, google_adk_makes_each_of_twenty_calls_on_a_spare) {
        run_client("node", "google_adk.js spares");
}
