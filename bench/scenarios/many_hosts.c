/* Measures startup time and memory of many hosts with three real servers each. One host makes calls. */

#include "bench/scenarios/scenarios.h"

constexpr unsigned SERVER_COUNT = 3;
#define PARK_AFTER "1s" /* a longer delay gives the same final state */
constexpr uint64_t PARKING_TIMEOUT = 10 * SECOND;

static const struct {
        const char *program;
        const char *argument;
        const char *call;
} servers[SERVER_COUNT] = {
        { "mcp-server-everything", nullptr, "\"name\":\"echo\",\"arguments\":{\"message\":\"hello\"}" },
        { "mcp-server-filesystem", ".", "\"name\":\"list_allowed_directories\",\"arguments\":{}" },
        { "mcp-server-memory", nullptr, "\"name\":\"read_graph\",\"arguments\":{}" },
};

struct host_samples {
        struct samples time_to_list;
        struct samples memory;
};

static void open_and_list(struct client *clients, unsigned client_count, const struct broker *broker,
                          const char *park_after) {
        for (unsigned i = 0; i < client_count; i++) {
                struct target target = {
                        .transport_type = broker ? TRANSPORT_SHIM : TRANSPORT_DIRECT,
                        .broker = broker,
                        .server = get_npm_command(servers[i % SERVER_COUNT].program),
                        .park_after = park_after,
                };

                command_append(&target.server, COMMAND(servers[i % SERVER_COUNT].argument));
                client_open(&clients[i], &target);
                client_begin_handshake(&clients[i]);
        }
        for (unsigned i = 0; i < client_count; i++) {
                client_finish_handshake(&clients[i]);
                client_send(&clients[i], "tools/list", "");
        }
        for (unsigned i = 0; i < client_count; i++)
                client_wait_for_response(&clients[i]);
}

/* If `broker` is not nullptr, the samples include its startup time and its memory. */
static void run_hosts(unsigned host_count, struct broker *broker, const char *park_after,
                      struct host_samples *samples) {
        unsigned client_count = host_count * SERVER_COUNT;
        CLEANUP(freep) struct client *clients = allocate_or_fail(client_count, sizeof(*clients));
        uint64_t start = get_monotonic_time();

        if (broker)
                broker_start(broker);
        open_and_list(clients, client_count, broker, park_after);
        samples_add_elapsed(&samples->time_to_list, start);

        for (unsigned i = 0; i < SERVER_COUNT; i++) {
                client_send(&clients[i], "tools/call", servers[i].call);
                client_wait_for_response(&clients[i]);
        }

        /* Servers that have not parked by the deadline count towards the memory sample. */
        uint64_t deadline = get_monotonic_time() + PARKING_TIMEOUT;
        WAIT_UNTIL(!park_after || broker_count_records(broker).session_count <= SERVER_COUNT ||
                   get_monotonic_time() > deadline);
        wait_until_cpu_idle();
        samples_add(&samples->memory, get_descendants_memory(getpid()));

        for (unsigned i = 0; i < client_count; i++)
                client_close(&clients[i]);
        if (broker)
                broker_stop(broker);
}

static void report_hosts(const char *label, struct host_samples *samples, struct host_samples *direct,
                         double time_target, double memory_target) {
        report_medians(format_string("%s, time until all have listed", label), &samples->time_to_list,
                       &direct->time_to_list, time_target);
        report_measurement((struct measurement){
                .label = format_string("%s, PSS with one host in use", label),
                .unit = UNIT_BYTES,
                .value = samples_get_median(&samples->memory),
                .baseline = samples_get_median(&direct->memory),
                .target_ratio = memory_target,
        });
}

void scenario_many_hosts(void) {
        struct host_samples direct = {}, dedicated = {}, parked = {};
        unsigned host_count = select_by_run_length(16, 4);
        bool has_targets = !settings.is_quick; /* the targets do not apply to fewer hosts */

        for (unsigned round = 1; round <= select_by_run_length(3, 1); round++) {
                report_progress("direct: round %u", round);
                run_hosts(host_count, nullptr, nullptr, &direct);
                report_progress("no options: round %u", round);
                run_hosts(host_count, &(struct broker){}, nullptr, &dedicated);
                report_progress("--park-after: round %u", round);
                run_hosts(host_count, &(struct broker){}, PARK_AFTER, &parked);
        }
        report_hosts(format_string("%u hosts with 3 servers, no options", host_count), &dedicated, &direct,
                     NO_TARGET, NO_TARGET);
        report_hosts(format_string("%u hosts with 3 servers, --park-after", host_count), &parked, &direct,
                     has_targets ? 1.0 / 4 : NO_TARGET, has_targets ? 1.0 / 8 : NO_TARGET);
}
