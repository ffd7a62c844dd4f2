/* Measures one real server: its startup, its calls, and calls from a framework that starts it each time. */

#include "bench/scenarios/scenarios.h"

constexpr unsigned WARM_START_COUNT = 15; /* per cold start */
constexpr uint64_t MAX_DEDICATED_START_COST = 3 * MILLISECOND;
constexpr uint64_t ROUND_TIME = 100 * MILLISECOND;

static struct command get_everything_command(void) {
        return get_npm_command("mcp-server-everything");
}

/* First waits for idle CPUs, so that any spare has started and the previous server has exited. */
static void time_starts(const struct target *target, unsigned start_count, struct samples *times) {
        wait_until_cpu_idle();
        for (unsigned i = 0; i < start_count; i++) {
                struct client client;

                samples_add(times, client_measure_first_result(&client, target));
                client_close(&client);
        }
}

/* Uses the echo server, whose startup time is too short to mask the overhead. */
static void report_dedicated_start(const struct broker *broker) {
        struct samples direct = {}, dedicated = {};

        for (unsigned round = 0; round < select_by_run_length(7, 2); round++) {
                time_starts(&(struct target){ .transport_type = TRANSPORT_DIRECT }, WARM_START_COUNT,
                            &direct);
                time_starts(&(struct target){ .transport_type = TRANSPORT_SHIM, .broker = broker },
                            WARM_START_COUNT, &dedicated);
        }
        report_measurement((struct measurement){
                .label = "start to first result, time that a dedicated server adds",
                .value = samples_get_median(&dedicated) - samples_get_median(&direct),
                .has_limit = true,
                .limit = MAX_DEDICATED_START_COST,
        });
        samples_deinit(&direct);
        samples_deinit(&dedicated);
}

void scenario_startup(void) {
        struct broker broker = {};
        struct command server = get_everything_command();
        struct {
                const char *label;
                struct target target;
                unsigned start_count; /* in each round */
                double target_ratio;
                struct samples times;
        } variants[] = {
                { "direct", { TRANSPORT_DIRECT, nullptr, .server = server }, 1, .target_ratio = NO_TARGET },
                { "no options", { TRANSPORT_SHIM, &broker, .server = server }, 1, .target_ratio = NO_TARGET },
                { "--spares 1",
                  { TRANSPORT_SHIM, &broker, server, .spares = "1" },
                  1,
                  .target_ratio = 1.0 / 6 },
                { "--mode reuse",
                  { TRANSPORT_SHIM, &broker, server, .mode = "reuse" },
                  WARM_START_COUNT,
                  .target_ratio = 1.0 / 160 },
                { "--mode shared",
                  { TRANSPORT_SHIM, &broker, server, .mode = "shared" },
                  WARM_START_COUNT,
                  .target_ratio = 1.0 / 160 },
        };

        broker_start(&broker);
        for (unsigned round = 0; round <= select_by_run_length(5, 1); round++) {
                for (size_t i = 0; i < ARRAY_SIZE(variants); i++) {
                        report_progress("%s: round %u", variants[i].label, round);
                        time_starts(&variants[i].target, variants[i].start_count, &variants[i].times);
                        if (round == 0) /* round 0 only fills the pools */
                                samples_deinit(&variants[i].times);
                }
        }
        for (size_t i = 1; i < ARRAY_SIZE(variants); i++)
                report_medians(format_string("shim start to first result: %s", variants[i].label),
                               &variants[i].times, &variants[0].times, variants[i].target_ratio);
        report_dedicated_start(&broker);
        broker_stop(&broker);
}

void scenario_real(void) {
        struct broker broker = { .has_listener = true, .server = get_everything_command() };
        struct group groups[] = {
                { "direct", .target = { TRANSPORT_DIRECT, .server = broker.server } },
                { "shim", .target = { TRANSPORT_SHIM, &broker, .server = broker.server } },
                { "library", .target = { TRANSPORT_LIBRARY, &broker, .server = broker.server } },
                { "HTTP listener", .target = { TRANSPORT_HTTP, &broker, .mode = "private" } },
        };

        broker_start(&broker);
        groups_open(groups, ARRAY_SIZE(groups));
        /* The first pass warms up Node's JIT. */
        groups_compare(groups, ARRAY_SIZE(groups), WORKLOAD_SMALL, ROUND_TIME);
        groups_compare(groups, ARRAY_SIZE(groups), WORKLOAD_SMALL, ROUND_TIME);
        groups_report("100 B call", groups, ARRAY_SIZE(groups), METRIC_P50);
        groups_compare(groups, ARRAY_SIZE(groups), WORKLOAD_TEXT, ROUND_TIME / 2);
        groups_report("1 MB call", groups, ARRAY_SIZE(groups), METRIC_P50);
        groups_close(groups, ARRAY_SIZE(groups));
        broker_stop(&broker);
}

void scenario_adk(void) {
        CLEANUP(buffer_deinit) struct buffer output = {};
        struct command script = COMMAND("node", get_source_path("bench/adk.mjs"),
                                        format_string("%u", select_by_run_length(7, 2)));
        struct broker broker = {};
        char *remaining;

        broker_start(&broker);
        command_append(&script,
                       target_build_command(&(struct target){ TRANSPORT_SHIM, &broker,
                                                              get_everything_command(), .mode = "reuse" },
                                            "run", COMMAND(nullptr)));
        process_run_and_capture(&script, &output);

        double direct = strtod(buffer_to_string(&output), &remaining), brokered = strtod(remaining, nullptr);
        if (direct <= 0 || brokered <= 0)
                fail("adk.mjs printed: %s", buffer_to_string(&output));
        report_measurement((struct measurement){
                .label = "ADK tool call, p50: --mode reuse",
                .value = brokered,
                .baseline = direct,
                .target_ratio = 1.0 / 20,
        });
        broker_stop(&broker);
}
