/* Measures the library's checkout and return of an idle session, against one socket round trip. */

#include <sys/socket.h>

#include "bench/scenarios/scenarios.h"

constexpr uint64_t ROUND_TIME = 50 * MILLISECOND;
constexpr int TIMEOUT_MS = 60000;

struct checkout_client {
        int socket; /* connected to a process that echoes each byte */
        struct mcpool *pool;
        struct mcpool_target *target;
};

static int start_socket_echo(void) {
        int fds[2];
        char byte;

        CHECK_SYSCALL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds));
        if (CHECK_SYSCALL(fork()) == 0) {
                close(fds[0]);
                while (read(fds[1], &byte, 1) == 1 && write(fds[1], &byte, 1) == 1)
                        continue;
                _exit(EXIT_SUCCESS);
        }
        close(fds[1]);
        return fds[0];
}

static void run_socket_round_trip(const struct checkout_client *client) {
        char byte = 0;

        if (write(client->socket, &byte, 1) != 1 || read(client->socket, &byte, 1) != 1)
                fail("the socket echo process has exited");
}

static void checkout_and_return(const struct checkout_client *client) {
        struct mcpool_lease *lease;

        check_status(mcpool_checkout(&lease, client->pool, client->target, nullptr, TIMEOUT_MS));
        if (!strstr(mcpool_server_info(lease), "\"echo\""))
                fail("unexpected server info after checkout: %s", mcpool_server_info(lease));
        mcpool_return(lease);
}

/* Modifying the target prevents channel reuse, and makes the broker look up the spec again. */
static void checkout_changed_target(const struct checkout_client *client) {
        check_status(mcpool_target_set(client->target, "wait-timeout", "30s"));
        checkout_and_return(client);
}

static double measure_median_time(const struct checkout_client *client,
                                  void (*operation)(const struct checkout_client *client)) {
        CLEANUP(samples_deinit) struct samples times = {};
        uint64_t start = get_monotonic_time(), end = start + ROUND_TIME;

        do {
                operation(client);
                samples_add_elapsed(&times, start);
        } while ((start = get_monotonic_time()) < end);
        return samples_get_median(&times);
}

static void measure_checkout(struct checkout_client *client, const char *mode, bool is_modern,
                             bool is_changed) {
        CLEANUP(samples_deinit) struct samples baseline = {}, brokered = {};

        client->target = target_create_for_library(&(struct target){ .mode = mode, .is_modern = is_modern });
        checkout_and_return(client);
        for (unsigned round = 0; round < select_by_run_length(9, 3); round++) {
                samples_add(&baseline, measure_median_time(client, run_socket_round_trip));
                samples_add(&brokered, measure_median_time(client, is_changed ? checkout_changed_target
                                                                              : checkout_and_return));
        }
        mcpool_target_free(client->target);
        report_measurement((struct measurement){
                .label = format_string("checkout and return, p50: %s, %s%s", mode,
                                       is_modern ? "modern" : "legacy",
                                       is_changed ? ", a new target each time" : ""),
                .value = samples_get_median(&brokered),
                .baseline = samples_get_median(&baseline),
                .baseline_label = "a bare socket round trip",
                .target_ratio = is_changed ? 0 : 3,
        });
}

void scenario_checkout(void) {
        struct checkout_client client = { .socket = start_socket_echo() };
        struct broker broker = {};

        broker_start(&broker);
        check_status(mcpool_connect(&client.pool, broker.socket));
        measure_checkout(&client, "reuse", false, false);
        measure_checkout(&client, "shared", false, false);
        measure_checkout(&client, "reuse", true, false);
        measure_checkout(&client, "reuse", false, true);
        mcpool_disconnect(client.pool);
        broker_stop(&broker);
}
