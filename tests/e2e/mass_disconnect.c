/*
 * After a burst of disconnects, the broker marks the clients as dead and reclaims their leases up to 1 s
 * later. These tests act within that interval. On a slow machine they may act after it, and then pass.
 */

#include <fcntl.h>

#include "tests/support/support.h"

constexpr int CLIENT_COUNT = 40;

DAEMON_SUITE(mass_disconnect);

static struct host *hosts[CLIENT_COUNT];

static void kill_all_clients(void) {
        int other_count = count_live_clients() - CLIENT_COUNT;

        process_stop(daemon_get_pid());
        for (int i = 0; i < CLIENT_COUNT; i++)
                process_signal(hosts[i]->pid, SIGKILL);
        for (int i = 0; i < CLIENT_COUNT; i++)
                process_wait(hosts[i]->pid);
        process_signal(daemon_get_pid(), SIGCONT);
        WAIT_UNTIL(count_live_clients() == other_count);
}

Test(mass_disconnect, scope_loss_is_not_reported_to_dead_client) {
        pid_t servers[CLIENT_COUNT];

        for (int i = 0; i < CLIENT_COUNT; i++) {
                hosts[i] = host_connect("--scope run%d --drain-timeout 10m -- mock_server", i);
                servers[i] = host_get_server_pid(hosts[i]);
                start_blocked_call(hosts[i], "get_pid", format_string("never-%d-", i));
        }
        kill_all_clients();
        for (int i = 0; i < CLIENT_COUNT; i++)
                process_signal(servers[i], SIGKILL);
        WAIT_UNTIL(count_sessions() == 0 && count_leases() == 0);
        for (int i = 0; i < CLIENT_COUNT; i++)
                ASSERT_ERROR(host_call_once(format_string("--scope run%d -- mock_server", i), "counter"),
                             ERROR_SCOPE_LOST);
}

Test(mass_disconnect, queued_calls_of_dead_clients_are_not_sent) {
        struct host *unaffected_host = host_connect("--mode serial -- mock_server");
        int id = start_blocked_call(unaffected_host, "get_pid", "go");

        for (int i = 0; i < CLIENT_COUNT; i++) {
                hosts[i] = host_connect("--mode serial -- mock_server");
                host_start_call(hosts[i], "counter", "{}");
                host_request_and_wait(hosts[i], "ping", "{}"); /* ensures that the call has been read */
        }
        kill_all_clients();
        file_touch("go");
        host_wait_for_response(unaffected_host, id);
        ASSERT_EQUAL(get_response_number(host_call(unaffected_host, "counter", "{}")), 1);
}

Test(mass_disconnect, input_of_dead_client_stays_unread_for_next_shim) {
        int readers[CLIENT_COUNT];

        for (int i = 0; i < CLIENT_COUNT; i++) {
                hosts[i] = host_connect("--mode shared -- mock_server");
                host_get_server_pid(hosts[i]);
                readers[i] = open(format_string("/proc/self/fd/%d", hosts[i]->input), O_RDONLY | O_CLOEXEC);
                CHECK_SYSCALL(readers[i] >= 0);
        }
        kill_all_clients();
        for (int i = 0; i < CLIENT_COUNT; i++)
                host_send(hosts[i], INITIALIZE_LINE);
        WAIT_UNTIL(count_leases() == 0);
        for (int i = 0; i < CLIENT_COUNT; i++)
                cr_assert(fd_is_ready(readers[i], POLLIN));
}
