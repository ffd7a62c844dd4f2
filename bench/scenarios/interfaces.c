/* Measures each interface in each mode and era, and with large or escape-heavy messages. */

#include "bench/scenarios/scenarios.h"
#include "bench/wire/envelope.h"
#include "common/options.h"

#define CALL_TEXT "from the command line"

enum {
        DIRECT,
        PIPES,
        SOCKETS,
        LIBRARY,
        LISTENER,
        UPSTREAM,
        GROUP_COUNT
};

/* `base` has the broker, the server and the options. The HTTP upstream is on `port`. */
static void measure_interfaces(const char *subject, struct target base, uint16_t port, enum workload workload,
                               uint64_t round_time) {
        static const struct {
                const char *label;
                enum transport_type transport_type;
        } interfaces[GROUP_COUNT] = {
                [DIRECT] = { "direct", TRANSPORT_DIRECT },
                [PIPES] = { "shim on pipes", TRANSPORT_SHIM },
                [SOCKETS] = { "shim on sockets", TRANSPORT_SHIM },
                [LIBRARY] = { "library", TRANSPORT_LIBRARY },
                [LISTENER] = { "HTTP listener", TRANSPORT_HTTP },
                [UPSTREAM] = { "HTTP upstream", TRANSPORT_SHIM },
        };
        struct group groups[GROUP_COUNT];

        for (size_t i = 0; i < GROUP_COUNT; i++) {
                groups[i] = (struct group){ .label = interfaces[i].label, .target = base };
                groups[i].target.transport_type = interfaces[i].transport_type;
        }
        groups[DIRECT].target.broker = nullptr;
        groups[SOCKETS].target.uses_sockets = true;
        groups[UPSTREAM].target.port = port;

        groups_measure(groups, GROUP_COUNT, workload, round_time);
        for (size_t i = PIPES; i < GROUP_COUNT; i++)
                group_report(subject, &groups[i], &groups[DIRECT], METRIC_P50, NO_TARGET);
}

static void time_direct_call(const struct target *target, struct samples *times) {
        uint64_t start = get_monotonic_time();
        struct client client;

        client_measure_first_result(
                &client, &(struct target){ .server = target->server, .is_modern = target->is_modern });
        client_close(&client);
        samples_add_elapsed(times, start);
}

static void time_call_command(const struct command *command, struct samples *times) {
        CLEANUP(buffer_deinit) struct buffer output = {};
        uint64_t start = get_monotonic_time();
        struct span output_text = process_run_and_capture(command, &output);

        samples_add_elapsed(times, start);
        if (!find_text_after(output_text, SPAN(CALL_TEXT)).size)
                fail("`mcpool call` printed: %.*s", SPAN_ARGS(output_text));
}

/* Both the measurement and its baseline cover a process from start to exit. */
static void measure_call_command(const char *subject, const struct target *target) {
        struct command command = target_build_command(
                target, "call", COMMAND("echo", CONTENT_START CALL_TEXT "\"" CONTENT_END));
        CLEANUP(samples_deinit) struct samples direct = {}, brokered = {};

        for (unsigned i = 0; i < select_by_run_length(51, 5); i++) {
                time_direct_call(target, &direct);
                time_call_command(&command, &brokered);
        }
        report_medians(format_string("%s, p50: mcpool call", subject), &brokered, &direct, NO_TARGET);
}

static void measure_era(bool is_modern) {
        struct broker broker = { .has_listener = true, .server = get_echo_command(is_modern) };
        uint16_t port = start_http_echo_server(broker.server);

        broker_start(&broker);
        for (enum pool_mode mode = MODE_PRIVATE; mode <= MODE_SERIAL; mode++) {
                struct target target = { .broker = &broker,
                                         .is_modern = is_modern,
                                         .mode = mode_get_name(mode) };
                const char *subject = format_string("%s, %s", target.mode, is_modern ? "modern" : "legacy");

                measure_interfaces(subject, target, port, WORKLOAD_SMALL, 40 * MILLISECOND);
                measure_call_command(subject, &target);
        }
        broker_stop(&broker);
}

void scenario_interfaces(void) {
        measure_era(false);
        measure_era(true);
}

void scenario_payloads(void) {
        struct broker broker = { .has_listener = true, .server = get_echo_command(false) };

        command_append(&broker.server, COMMAND("--many-tools"));
        broker_start(&broker);

        struct target target = { .broker = &broker, .server = broker.server, .mode = "shared" };
        uint16_t port = start_http_echo_server(broker.server);
        for (enum workload workload = WORKLOAD_TEXT; workload <= WORKLOAD_PROGRESS; workload++)
                measure_interfaces(workload_get_label(workload), target, port, workload, 60 * MILLISECOND);
        broker_stop(&broker);
}
