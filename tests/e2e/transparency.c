/*
 * Each seed generates a host context, byte streams and signals (tests/fixtures/probe). The scenario runs once
 * directly and once through `mcpool run`, and host and server must observe the same, except for the
 * differences in transparency/permitted.c.
 *
 * Each test runs TRANSPARENCY_SEED_COUNT seeds, starting at TRANSPARENCY_SEED. With KEEP_SANDBOXES=1, the
 * files of a failed seed stay in the sandbox.
 */

#include "tests/e2e/transparency/permitted.h"
#include "tests/fixtures/probe/report.h"
#include "tests/support/support.h"

constexpr int DEFAULT_SEED_COUNT = 20;

SANDBOX_SUITE(transparency);

static struct scenario scenario;

static unsigned get_setting(const char *variable, unsigned default_value) {
        const char *text = getenv(variable);

        return text ? (unsigned)strtoul(text, nullptr, 10) : default_value;
}

[[noreturn]] static void fail_scenario(const char *format, ...) PRINTF_LIKE(1);
[[noreturn]] static void fail_scenario(const char *format, ...) {
        fail_test("TRANSPARENCY_SEED=%u (end condition %d): %s", scenario.seed, scenario.end_condition,
                  FORMAT_ARGUMENTS(format));
}

/* Each run uses the same directory path, since the server observes it, and is then renamed to `name`. */
static struct observation run_scenario(const char *name, const char *mcpool_path) {
        struct shell_result result =
                run_shell("rm -rf %s && mkdir run && " SCENARIO_VARIABLE "='%d %u' " OUTPUT_DIRECTORY_VARIABLE
                          "=\"$PWD/run\" exec probe_host %s",
                          name, scenario.end_condition, scenario.seed,
                          mcpool_path ? format_string("'%s'", mcpool_path) : "");

        CHECK_SYSCALL(rename("run", name) == 0);
        struct observation observation = observation_load(name);
        if (result.status != 0 && !observation_get_error(&observation))
                fail_scenario("probe_host exited with status %d: %s", result.status, result.err);
        return observation;
}

static struct observation run_directly(const char *name) {
        struct observation observation = run_scenario(name, nullptr);

        if (observation_get_error(&observation))
                fail_scenario("the direct run failed: %s", observation_get_error(&observation));
        return observation;
}

static struct observation run_through_broker(void) {
        uint64_t start_count = COUNTER(start_count);
        struct observation observation = run_scenario("brokered", get_program_path("mcpool"));

        if (COUNTER(start_count) == start_count)
                fail_scenario("the broker started no session; error: %s; stderr: %s",
                              observation_get_error(&observation) ?: "none",
                              observation_format_excerpt(observation.files[FILE_HOST_ERROR_OUTPUT], 0));
        return observation;
}

static void assert_equal_observations(const struct observation *expected, const struct observation *actual) {
        const char *difference = observation_find_difference(expected, actual);

        if (difference)
                fail_scenario("%s\nerror: %s", difference, observation_get_error(actual) ?: "none");
}

static void compare_with_direct_run(enum end_condition end_condition) {
        unsigned first_seed = get_setting("TRANSPARENCY_SEED", 1);

        daemon_start_after("cd / && umask 077 && ulimit -S -n 999 && export BROKER_ONLY=1", "");
        for (unsigned i = 0; i < get_setting("TRANSPARENCY_SEED_COUNT", DEFAULT_SEED_COUNT); i++) {
                scenario_generate(&scenario, end_condition, first_seed + i);

                struct observation direct = run_directly("direct");
                struct observation brokered = run_through_broker();
                struct observation expected = permitted_apply_differences(&scenario, direct, &brokered);

                assert_equal_observations(&expected, &brokered);
                permitted_wait_for_logged_lines(&scenario);
        }
}

Test(transparency, two_direct_runs_are_identical) {
        unsigned first_seed = get_setting("TRANSPARENCY_SEED", 1);

        for (unsigned i = 0; i < get_setting("TRANSPARENCY_SEED_COUNT", DEFAULT_SEED_COUNT); i++) {
                scenario_generate(&scenario, (first_seed + i) % END_COUNT, first_seed + i);

                struct observation first = run_directly("first");
                struct observation second = run_directly("second");

                assert_equal_observations(&first, &second);
        }
}

Test(transparency, host_closes_stdin) {
        compare_with_direct_run(END_EOF);
}

Test(transparency, host_sends_fatal_signal) {
        compare_with_direct_run(END_FATAL_SIGNAL);
}

Test(transparency, host_sends_handled_signal) {
        compare_with_direct_run(END_HANDLED_SIGNAL);
}

Test(transparency, host_sends_sigkill) {
        compare_with_direct_run(END_SIGKILL);
}

Test(transparency, host_closes_stdout) {
        compare_with_direct_run(END_HOST_CLOSES_STDOUT);
}

Test(transparency, server_closes_stdout) {
        compare_with_direct_run(END_SERVER_CLOSES_STDOUT);
}

Test(transparency, server_exits) {
        compare_with_direct_run(END_SERVER_EXITS);
}

Test(transparency, server_crashes) {
        compare_with_direct_run(END_CRASH);
}

Test(transparency, server_crashes_in_handshake) {
        compare_with_direct_run(END_CRASH_IN_HANDSHAKE);
}
