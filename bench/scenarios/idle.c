/* Measures the broker's memory and wake-ups for idle hosts. */

#include "bench/scenarios/scenarios.h"

constexpr double MAX_BYTES_PER_HOST = 16e3;
constexpr int WAKE_UP_SAMPLE_SECONDS = 3;
constexpr uint64_t HEAP_TRIM_DELAY =
        4 * SECOND; /* the broker frees idle buffers after 1 s, and trims its heap 2 s later */

static void connect_and_call(struct client *host, const struct broker *broker, enum workload workload) {
        client_connect(host, &(struct target){ TRANSPORT_SHIM, broker, .mode = "shared" });
        client_call(host, workload);
}

static void call_small(struct client *host, const struct broker *broker) {
        connect_and_call(host, broker, WORKLOAD_SMALL);
}

static void call_large(struct client *host, const struct broker *broker) {
        connect_and_call(host, broker, WORKLOAD_TEXT);
}

static void call_dedicated(struct client *host, const struct broker *broker) {
        client_connect(host, &(struct target){ .transport_type = TRANSPORT_SHIM, .broker = broker });
        client_call(host, WORKLOAD_SMALL);
}

static void list_and_park(struct client *host, const struct broker *broker) {
        client_connect(host, &(struct target){ TRANSPORT_SHIM, broker, .park_after = "500ms" });
        client_send(host, "tools/list", "");
        client_wait_for_response(host);
}

struct idle_case {
        const char *label;
        void (*run_setup)(struct client *host, const struct broker *broker);
        int session_count; /* expected once all hosts are idle; -1 for one per host */
        bool counts_wake_ups;
};

static void count_wake_ups(const struct broker *broker, const char *label) {
        double before = process_count_wake_ups(broker->pid);
        sleep_until(get_monotonic_time() + WAKE_UP_SAMPLE_SECONDS * SECOND);
        report_measurement((struct measurement){
                .label = format_string("broker wake-ups in %d s: %s", WAKE_UP_SAMPLE_SECONDS, label),
                .unit = UNIT_COUNT,
                .value = process_count_wake_ups(broker->pid) - before,
                .has_limit = true,
        });
}

static void measure_idle_case(const struct idle_case *idle_case) {
        unsigned host_count = select_by_run_length(300, 100);
        CLEANUP(freep) struct client *hosts = allocate_or_fail(host_count, sizeof(*hosts));
        struct broker broker = { .has_listener = true };

        report_progress("%s", idle_case->label);
        broker_start(&broker);

        double initial_memory = broker_get_data_memory(&broker);
        for (unsigned i = 0; i < host_count; i++)
                idle_case->run_setup(&hosts[i], &broker);
        WAIT_UNTIL(broker_count_records(&broker).session_count ==
                   (idle_case->session_count < 0 ? host_count : (unsigned)idle_case->session_count));
        sleep_until(get_monotonic_time() + HEAP_TRIM_DELAY);
        report_measurement((struct measurement){
                .label = format_string("broker memory for each idle host: %s", idle_case->label),
                .unit = UNIT_BYTES,
                .value = (broker_get_data_memory(&broker) - initial_memory) / host_count,
                .has_limit = true,
                .limit = MAX_BYTES_PER_HOST,
        });
        if (idle_case->counts_wake_ups)
                count_wake_ups(&broker, idle_case->label);
        for (unsigned i = 0; i < host_count; i++)
                client_close(&hosts[i]);
        broker_stop(&broker);
}

void scenario_idle(void) {
        static const struct idle_case idle_cases[] = {
                { "dedicated, after a 100 B call", call_dedicated, -1, true },
                { "private, parked", list_and_park, 0, true },
                { "shared, after a 1 MB call", call_large, 1, false },
                { "shared, after a 100 B call", call_small, 1, true },
        };

        for (size_t i = 0; i < ARRAY_SIZE(idle_cases); i++)
                measure_idle_case(&idle_cases[i]);
}
