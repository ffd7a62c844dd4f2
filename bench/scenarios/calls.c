/* Measures the latency and throughput of calls through the shim, the library and the listener. */

#include "bench/scenarios/scenarios.h"

constexpr int CLIENT_COUNT = 16;
constexpr uint64_t ROUND_TIME = 200 * MILLISECOND;

enum {
        DIRECT,
        SHIM,
        LIBRARY,
        LISTENER,
        GROUP_COUNT
};

static void make_groups(struct group groups[GROUP_COUNT], const struct broker *broker, const char *mode,
                        unsigned client_count) {
        groups[DIRECT] = (struct group){ .label = "direct" };
        groups[SHIM] = (struct group){ .label = "shim", .target = { TRANSPORT_SHIM, broker, .mode = mode } };
        groups[LIBRARY] =
                (struct group){ .label = "library", .target = { TRANSPORT_LIBRARY, broker, .mode = mode } };
        groups[LISTENER] = (struct group){ .label = "HTTP listener",
                                           .target = { TRANSPORT_HTTP, broker, .mode = mode } };
        for (size_t i = 0; i < GROUP_COUNT; i++) {
                groups[i].client_count = client_count;
                groups[i].counts_total_cpu = client_count > 1;
        }
}

/* Returns the time of a direct round trip. */
static double measure_one_client(const struct broker *broker) {
        struct group groups[GROUP_COUNT];

        make_groups(groups, broker, "private", 1);
        groups_open(groups, GROUP_COUNT);
        groups_compare(groups, GROUP_COUNT, WORKLOAD_SMALL, ROUND_TIME);
        for (size_t i = SHIM; i < GROUP_COUNT; i++)
                group_report("100 B call", &groups[i], &groups[DIRECT], METRIC_P50, i == LISTENER ? 6 : 1.6);
        for (size_t i = SHIM; i < GROUP_COUNT; i++)
                group_report("100 B call", &groups[i], &groups[DIRECT], METRIC_P99,
                             i == LISTENER ? NO_TARGET : 1.35);

        double round_trip = groups[DIRECT].medians[METRIC_P50];
        groups_compare(groups, GROUP_COUNT, WORKLOAD_TEXT, ROUND_TIME / 2);
        group_report("1 MB call", &groups[SHIM], &groups[DIRECT], METRIC_P50, 2.2);
        group_report("1 MB call", &groups[LIBRARY], &groups[DIRECT], METRIC_P50, 1.8);
        group_report("1 MB call", &groups[LISTENER], &groups[DIRECT], METRIC_P50, NO_TARGET);
        groups_close(groups, GROUP_COUNT);
        return round_trip;
}

static double get_mean_memory(const struct group *group) {
        double sum = 0;

        for (unsigned i = 0; i < group->client_count; i++)
                sum += process_get_memory(group->clients[i].pid);
        return sum / group->client_count;
}

static void measure_many_clients(const struct broker *broker, double round_trip) {
        const char *subject = format_string("%d clients", CLIENT_COUNT);
        struct group groups[GROUP_COUNT];

        make_groups(groups, broker, "shared", CLIENT_COUNT);
        groups_open(groups, GROUP_COUNT);
        groups_compare(groups, GROUP_COUNT, WORKLOAD_SMALL, ROUND_TIME);
        for (size_t i = SHIM; i < GROUP_COUNT; i++)
                group_report(subject, &groups[i], &groups[DIRECT], METRIC_RATE, i == LISTENER ? 0.2 : 0.6);
        for (size_t i = SHIM; i < GROUP_COUNT; i++)
                report_measurement((struct measurement){
                        .label = format_string("%s, broker CPU per call: %s", subject, groups[i].label),
                        .value = groups[i].medians[METRIC_BROKER_CPU],
                        .baseline = round_trip,
                        .baseline_label = "a direct round trip",
                        .target_ratio = i == LISTENER ? NO_TARGET : 0.6,
                });
        for (size_t i = SHIM; i < GROUP_COUNT; i++)
                group_report(subject, &groups[i], &groups[DIRECT], METRIC_TOTAL_CPU, NO_TARGET);
        report_measurement((struct measurement){
                .label = format_string("%s, PSS of each shim", subject),
                .unit = UNIT_BYTES,
                .value = get_mean_memory(&groups[SHIM]),
                .baseline = get_mean_memory(&groups[DIRECT]),
                .baseline_label = "an echo server",
                .has_limit = true,
                .limit = 200e3,
        });
        groups_close(groups, GROUP_COUNT);
}

void scenario_calls(void) {
        struct broker broker = { .has_listener = true };

        broker_start(&broker);
        measure_many_clients(&broker, measure_one_client(&broker));
        broker_stop(&broker);
}
