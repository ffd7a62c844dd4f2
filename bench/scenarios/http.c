/* Measures the HTTP listener against the equivalent npm bridges, and the HTTP upstream. */

#include "bench/scenarios/scenarios.h"

constexpr uint64_t ROUND_TIME = 100 * MILLISECOND;

static uint16_t start_mcp_proxy(void) {
        uint16_t port = loopback_find_free_port();
        struct command command = get_npm_command("mcp-proxy");

        command_append(&command, COMMAND("--host", "127.0.0.1", "--port", format_string("%u", port),
                                         "--server", "stream", "--"));
        command_append(&command, get_echo_command(false));
        process_start_listening(&command, port);
        return port;
}

static uint16_t start_supergateway(void) {
        uint16_t port = loopback_find_free_port();
        struct command command = get_npm_command("supergateway");

        command_append(&command,
                       COMMAND("--stdio", format_string("'%s'", get_echo_command(false).arguments[0]),
                               "--host", "127.0.0.1", "--port", format_string("%u", port),
                               "--outputTransport", "streamableHttp", "--stateful", "--logLevel", "none"));
        process_start_listening(&command, port);
        return port;
}

/* The first group is the baseline. Only the first `large_count` groups run the 1 MB workload. */
static void measure_groups(struct group *groups, size_t group_count, size_t large_count) {
        groups_open(groups, group_count);
        groups_compare(groups, group_count, WORKLOAD_SMALL, ROUND_TIME); /* warms up Node's JIT */
        groups_compare(groups, group_count, WORKLOAD_SMALL, ROUND_TIME);
        groups_report("100 B call", groups, group_count, METRIC_P50);
        groups_compare(groups, large_count, WORKLOAD_TEXT, ROUND_TIME / 2);
        groups_report("1 MB call", groups, large_count, METRIC_P50);
        groups_close(groups, group_count);

        for (size_t i = 0; i < group_count; i++)
                groups[i].client_count = 16;
        groups_measure(groups, group_count, WORKLOAD_SMALL, ROUND_TIME);
        groups_report("16 clients", groups, group_count, METRIC_RATE);
}

static void measure_listeners(const struct broker *broker) {
        struct group groups[4] = {
                { .label = "direct" },
                { .label = "HTTP listener", .target = { TRANSPORT_HTTP, broker, .mode = "shared" } },
                { .label = "mcp-proxy", .target = { TRANSPORT_HTTP, .port = start_mcp_proxy() } },
        };
        size_t group_count = 3;

        if (settings.includes_peers)
                groups[group_count++] = (struct group){
                        .label = "supergateway",
                        .target = { TRANSPORT_HTTP, .port = start_supergateway() },
                };
        measure_groups(groups, group_count, 3); /* supergateway rejects 1 MB */
}

static void measure_upstream(const struct broker *broker) {
        uint16_t port = start_http_echo_server(get_echo_command(false));
        struct group groups[] = {
                { .label = "direct HTTP", .target = { TRANSPORT_HTTP, .port = port } },
                { .label = "HTTP upstream", .target = { TRANSPORT_SHIM, broker, .port = port } },
        };

        measure_groups(groups, ARRAY_SIZE(groups), ARRAY_SIZE(groups));
}

void scenario_http(void) {
        struct broker broker = { .has_listener = true };

        broker_start(&broker);
        measure_listeners(&broker);
        measure_upstream(&broker);
        broker_stop(&broker);
}
