/* Measures scaling with the number of clients, hosts, keys and threads. */

#include "bench/scenarios/scenarios.h"

constexpr uint64_t ROUND_TIME = 80 * MILLISECOND;

void scenario_clients(void) {
        struct broker broker = { .has_listener = true };

        broker_start(&broker);
        for (unsigned client_count = 1; client_count <= select_by_run_length(1000, 100); client_count *= 10) {
                struct group groups[] = {
                        { "direct", .client_count = client_count },
                        { "shim",
                          { TRANSPORT_SHIM, &broker, .mode = "shared" },
                          .client_count = client_count },
                        { "library",
                          { TRANSPORT_LIBRARY, &broker, .mode = "shared" },
                          .client_count = client_count },
                        { "HTTP listener",
                          { TRANSPORT_HTTP, &broker, .mode = "shared" },
                          .client_count = client_count },
                };

                groups_measure(groups, ARRAY_SIZE(groups), WORKLOAD_SMALL, ROUND_TIME);
                groups_report(format_count(client_count, "client"), groups, ARRAY_SIZE(groups), METRIC_RATE);
        }
        broker_stop(&broker);
}

/* The broker's resource use at one load level. */
struct step {
        const char *subject;
        unsigned load;
        double memory;
        double time_per_call;
};

static void report_growth(const struct step *step, const struct step *previous, const char *time_label,
                          double target) {
        struct measurement measurement = { .baseline_label = previous->subject, .target_ratio = target };

        measurement.label = format_string("%s, %s", step->subject, time_label);
        measurement.value = step->time_per_call;
        measurement.baseline = previous->time_per_call;
        report_measurement(measurement);

        measurement.label = format_string("%s, broker PSS", step->subject);
        measurement.unit = UNIT_BYTES;
        measurement.value = step->memory;
        measurement.baseline = previous->memory;
        report_measurement(measurement);
}

static struct step measure_hosts(unsigned host_count) {
        struct step step = { .subject = format_count(host_count, "host"), .load = host_count };
        struct broker broker = {};
        struct group groups[] = {
                { "direct", .client_count = host_count },
                { "shim", { TRANSPORT_SHIM, &broker, .mode = "shared" }, .client_count = host_count },
        };

        broker_start(&broker);
        groups_open(groups, ARRAY_SIZE(groups));
        groups_compare(groups, ARRAY_SIZE(groups), WORKLOAD_SMALL, 2 * ROUND_TIME);
        step.memory = process_get_memory(broker.pid);
        step.time_per_call = groups[1].medians[METRIC_BROKER_CPU];
        groups_report(step.subject, groups, ARRAY_SIZE(groups), METRIC_P50);
        groups_report(step.subject, groups, ARRAY_SIZE(groups), METRIC_RATE);
        groups_close(groups, ARRAY_SIZE(groups));
        broker_stop(&broker);
        return step;
}

void scenario_hosts(void) {
        struct step previous = {};

        for (unsigned client_count = 30; client_count <= select_by_run_length(3000, 300);
             client_count *= 10) {
                struct step step = measure_hosts(client_count);

                /* The target is to grow no faster than the load. */
                report_growth(&step, &previous, "broker CPU per call", previous.load ? 10 : NO_TARGET);
                previous = step;
        }
}

static double measure_first_call(const struct target *target) {
        struct client client;
        double time = client_measure_first_result(&client, target);

        client_close(&client);
        return time;
}

static struct target make_tenant_target(const struct broker *broker, unsigned tenant) {
        return (struct target){ TRANSPORT_LIBRARY, broker, .mode = "shared",
                                .tenant = format_string("tenant-%u", tenant) };
}

/* Each new key starts a server. Above the broker's session limit, it also evicts one. */
static void add_keys(const struct broker *broker, const struct step *step, unsigned first) {
        CLEANUP(samples_deinit) struct samples direct = {}, brokered = {};

        for (unsigned i = first; i < step->load; i++) {
                struct target target = make_tenant_target(broker, i);

                if (i % 20 == 0 || step->load <= 100) {
                        report_progress("%u of %s", i, step->subject);
                        samples_add(&direct, measure_first_call(
                                                     &(struct target){ .transport_type = TRANSPORT_DIRECT }));
                }
                samples_add(&brokered, measure_first_call(&target));
        }
        report_medians(format_string("%s, first result on a new key", step->subject), &brokered, &direct,
                       NO_TARGET);
}

static struct step measure_keys(const struct broker *broker, unsigned previous_key_count,
                                unsigned key_count) {
        CLEANUP(samples_deinit) struct samples call_times = {};
        struct step step = { .subject = format_count(key_count, "key"), .load = key_count };
        struct group groups[] = {
                { .label = "direct" },
                { .label = "library", .target = make_tenant_target(broker, key_count - 1) },
        };

        add_keys(broker, &step, previous_key_count);
        groups_measure(groups, ARRAY_SIZE(groups), WORKLOAD_SMALL, ROUND_TIME / 2);
        groups_report(format_string("%s, 100 B call", step.subject), groups, ARRAY_SIZE(groups), METRIC_P50);
        for (unsigned i = 0; i < select_by_run_length(501, 51); i++)
                samples_add(&call_times, measure_first_call(&groups[1].target));
        step.time_per_call = samples_get_median(&call_times);
        step.memory = process_get_memory(broker->pid);
        report_measurement((struct measurement){
                .label = format_string("%s, keys that the broker still holds", step.subject),
                .unit = UNIT_COUNT,
                .value = broker_count_records(broker).key_count,
        });
        return step;
}

void scenario_keys(void) {
        const unsigned counts[] = { 1, 100, select_by_run_length(10000, 500) };
        struct broker broker = {};
        struct step previous = {};

        broker_start(&broker);
        for (size_t i = 0; i < ARRAY_SIZE(counts); i++) {
                struct step step = measure_keys(&broker, previous.load, counts[i]);

                report_growth(&step, &previous, "first result on a warm key", NO_TARGET);
                previous = step;
        }
        broker_stop(&broker);
}

/* A key is assigned to one worker, so only several keys can use several threads. */
void scenario_threads(void) {
        enum {
                BROKER_COUNT = 3,
                CLIENT_COUNT = 64,
                TENANT_COUNT = 16
        };
        struct group groups[1 + BROKER_COUNT] = { { "direct", .client_count = CLIENT_COUNT } };
        struct broker brokers[BROKER_COUNT];

        for (unsigned i = 0; i < BROKER_COUNT; i++) {
                brokers[i] = (struct broker){ .thread_count = 1U << i };
                broker_start(&brokers[i]);
                groups[1 + i] = (struct group){
                        .label = format_string("--threads %u", brokers[i].thread_count),
                        .target = { TRANSPORT_SHIM, &brokers[i], .mode = "shared" },
                        .client_count = CLIENT_COUNT,
                        .tenant_count = TENANT_COUNT,
                };
        }
        groups_measure(groups, ARRAY_SIZE(groups), WORKLOAD_SMALL, 2 * ROUND_TIME);
        groups_report(format_string("%d shims on %d keys", CLIENT_COUNT, TENANT_COUNT), groups,
                      ARRAY_SIZE(groups), METRIC_RATE);
        for (unsigned i = 0; i < BROKER_COUNT; i++)
                broker_stop(&brokers[i]);
}
