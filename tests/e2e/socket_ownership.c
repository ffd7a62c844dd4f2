/* Which broker serves a socket path: takeovers, and files removed under a running broker. */

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>

#include "common/endpoint.h"
#include "common/frame.h"
#include "tests/support/support.h"

#define AUTOSTART_FLAGS "--exit-when-idle 60s"
#define CONFIG_FLAGS "--config servers.json"
#define SOCKET_PATH "run/socket"

static void set_up_suite(void) {
        sandbox_open();
        CHECK_SYSCALL(setenv("MCPOOL_SOCKET", get_sandbox_path(SOCKET_PATH), true) == 0);
        file_write("servers.json", "{\"mcpServers\":{\"named\":{\"command\":\"mock_server\"}}}");
}

TestSuite(socket_ownership, .init = set_up_suite, .fini = sandbox_close);

static bool is_published(pid_t broker) {
        return strstr(file_read(SOCKET_PATH ENDPOINT_SEGMENT), format_string("/proc/%d/", broker));
}

static void assert_serves_socket(pid_t broker) {
        WAIT_UNTIL(is_published(broker) && file_exists(SOCKET_PATH));

        pid_t server = get_response_number(host_call_once("--mode reuse -- mock_server", "get_pid"));
        ASSERT_EQUAL(process_get_parent(process_get_parent(server)), broker);
        ASSERT_EQUAL(run_shell("flock --nonblock " SOCKET_PATH ENDPOINT_LOCK " true").status, 1);
}

/* Stops `broker`, so that a second one claims the path before the first can. */
static pid_t start_second_broker(pid_t broker, const char *flags) {
        process_stop(broker);
        run_and_get_stdout("rm -r run");
        return daemon_start("%s", flags);
}

Test(socket_ownership, restarted_configured_broker_takes_over_from_autostarted_broker) {
        pid_t killed = daemon_start(CONFIG_FLAGS);
        struct host *direct = host_connect_script("exec mock_server"), *host = host_connect("-- mock_server");

        host_wait_until_broker_buffers_are_empty(host);
        daemon_kill(killed);
        WAIT_UNTIL(!is_published(killed) && run_shell("mcpool status").status == 0 && count_leases() == 1);

        pid_t autostarted = daemon_get_pid(), restarted = daemon_start(CONFIG_FLAGS);
        WAIT_UNTIL_EXITED(autostarted);
        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'a'}")),
                    get_response_text(host_call(direct, "echo", "{'text':'a'}")));
        ASSERT_EQUAL(get_response_number(host_call_once("--server named", "counter")), 1);
        assert_serves_socket(restarted);
}

Test(socket_ownership, takeover_drains_requests_and_blocks_third_broker) {
        pid_t autostarted = daemon_start(AUTOSTART_FLAGS);
        struct host *host = host_connect("--mode reuse --drain-timeout 40s -- mock_server");
        int id = host_start_call(host, "echo", "{'text':'finished','after':'go'}");

        WAIT_UNTIL(mock_log_count("finished") == 1);
        pid_t configured = process_start("exec mcpoold --listen 127.0.0.1:%d --no-auth", reserve_free_port());
        WAIT_UNTIL(!file_exists(SOCKET_PATH));
        ASSERT_EQUAL(run_shell("flock --nonblock " SOCKET_PATH ENDPOINT_START " true").status, 1);

        file_touch("go");
        ASSERT_TEXT(get_response_text(host_wait_for_response(host, id)), "finished");
        ASSERT_EQUAL(daemon_wait(autostarted), 0);
        assert_serves_socket(configured);
}

Test(socket_ownership, takeover_requires_configured_new_and_autostarted_old_broker) {
        static const char *const pairs[][2] = {
                { CONFIG_FLAGS, CONFIG_FLAGS },
                { CONFIG_FLAGS, AUTOSTART_FLAGS },
                { CONFIG_FLAGS " " AUTOSTART_FLAGS, CONFIG_FLAGS },
                { "", CONFIG_FLAGS },
                { AUTOSTART_FLAGS, "" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
                pid_t first = daemon_start("%s", pairs[i][0]);
                struct shell_result second = run_shell("mcpoold %s", pairs[i][1]);

                ASSERT_EQUAL(second.status, 75);
                ASSERT_CONTAINS(second.err, "another broker is running");
                assert_serves_socket(first);
                ASSERT_EQUAL(daemon_stop(first), 0);
        }
}

Test(socket_ownership, broker_that_fails_to_start_does_not_take_over) {
        pid_t autostarted = daemon_start(AUTOSTART_FLAGS);
        int port = reserve_free_port();

        file_write("invalid.json", "{");
        daemon_start("--socket other --listen 127.0.0.1:%d --no-auth", port);
        ASSERT_CONTAINS(run_shell("mcpoold --config invalid.json").err, "invalid.json");
        ASSERT_CONTAINS(run_shell("mcpoold --listen 127.0.0.1:0 --token-file absent").err, "absent");
        ASSERT_CONTAINS(run_shell("mcpoold --listen 127.0.0.1:%d --no-auth", port).err, "already in use");
        assert_serves_socket(autostarted);
}

Test(socket_ownership, takeover_from_stalled_broker_times_out_and_is_not_executed_later) {
        pid_t stalled = daemon_start(AUTOSTART_FLAGS);

        process_stop(stalled);
        struct shell_result result = run_shell("mcpoold " CONFIG_FLAGS);
        ASSERT_EQUAL(result.status, 1);
        ASSERT_CONTAINS(result.err, format_string("(pid %d) did not respond", stalled));
        process_signal(stalled, SIGCONT);
        assert_serves_socket(stalled);
}

Test(socket_ownership, broker_that_rejects_takeover_frame_keeps_socket) {
        struct frame hello = { .type = FRAME_HELLO, .version = FRAME_VERSION };

        CHECK_SYSCALL(mkdir("run", 0700) == 0);

        int listener = bind_unix_socket(SOCKET_PATH, SOCK_STREAM);

        pid_t configured = process_start("exec mcpoold " CONFIG_FLAGS);
        WAIT_UNTIL(fd_is_ready(listener, POLLIN));
        int connection = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
        CHECK_SYSCALL(frame_send(connection, &hello, TIMEOUT_INFINITE) == 0);
        hello.code = ERROR_REFUSED;
        CHECK_SYSCALL(frame_send(connection, &hello, TIMEOUT_INFINITE) == 0);
        ASSERT_EQUAL(process_wait(configured), 75);
        cr_assert(file_exists(SOCKET_PATH));
}

Test(socket_ownership, shared_lock_of_client_is_not_mistaken_for_broker) {
        CHECK_SYSCALL(mkdir("run", 0700) == 0);
        int lock = open(SOCKET_PATH ENDPOINT_LOCK, O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
        CHECK_SYSCALL(lock >= 0 && flock(lock, LOCK_SH) == 0);

        pid_t broker = process_start("exec mcpoold");
        ASSERT_HOLDS_FOR(process_is_alive(broker), 300 * MILLISECOND);
        close(lock);
        assert_serves_socket(broker);
}

Test(socket_ownership, removed_files_are_recreated_and_sessions_continue) {
        static const char *const removals[] = {
                "rm -r run",         "rm run/socket",         "rm run/socket.lock",   "mv run moved",
                "rm run/socket.log", "rm run/socket.segment", "rm run/socket.scopes",
        };
        pid_t broker = daemon_start(AUTOSTART_FLAGS);
        struct host *host = host_connect("--scope job -- mock_server");

        for (size_t i = 0; i < ARRAY_SIZE(removals); i++) {
                run_and_get_stdout("%s", removals[i]);
                WAIT_UNTIL(
                        run_shell("cd run && ls socket socket.lock socket.log socket.segment socket.scopes")
                                .status == 0);
                assert_serves_socket(broker);
                ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), i + 1);
        }
        run_and_get_stdout("mcpool restart mock_server");
        WAIT_UNTIL(strstr(daemon_read_log(), "mock_server"));
}

Test(socket_ownership, recreated_scope_file_and_journal_keep_entries) {
        pid_t broker = daemon_start("%s", "");

        ASSERT_EQUAL(get_response_number(host_call_once("--scope job -- mock_server", "counter")), 1);
        host_call_once("--on-stop false -- mock_server", "get_pid");
        WAIT_UNTIL(file_exists(SOCKET_PATH ENDPOINT_JOURNAL));
        run_and_get_stdout("rm -r run");
        WAIT_UNTIL(file_exists(SOCKET_PATH) && file_exists(SOCKET_PATH ENDPOINT_JOURNAL));

        daemon_kill(broker);
        daemon_start("%s", "");
        ASSERT_ERROR(host_call_once("--scope job -- mock_server", "counter"), ERROR_SCOPE_LOST);
}

Test(socket_ownership, exiting_broker_keeps_files_of_successor) {
        pid_t first = daemon_start("%s", "");

        host_call_once("--on-stop false -- mock_server", "get_pid");
        WAIT_UNTIL(file_exists(SOCKET_PATH ENDPOINT_JOURNAL));

        pid_t second = start_second_broker(first, "");
        process_signal(first, SIGTERM);
        process_signal(first, SIGCONT);
        ASSERT_EQUAL(daemon_wait(first), 0);
        cr_assert(is_published(second) && file_exists(SOCKET_PATH));
        cr_assert_not(file_exists(SOCKET_PATH ENDPOINT_JOURNAL));
        ASSERT_NOT_CONTAINS(daemon_read_log(), "stopping");
        ASSERT_NOT_CONTAINS(daemon_read_log(), "reclaimed");
        assert_serves_socket(second);
}

Test(socket_ownership, displaced_broker_exits_and_hosts_reconnect) {
        pid_t first = daemon_start(AUTOSTART_FLAGS);
        struct host *host = host_connect("-- mock_server");
        pid_t second = start_second_broker(first, AUTOSTART_FLAGS);

        process_signal(first, SIGCONT);
        ASSERT_EQUAL(daemon_wait(first), 0);
        ASSERT_TEXT(get_response_text(host_call(host, "echo", "{'text':'a'}")), "a");
        assert_serves_socket(second);
}

Test(socket_ownership, configured_broker_reclaims_path_from_autostarted_broker) {
        pid_t configured = daemon_start(CONFIG_FLAGS);
        pid_t autostarted = start_second_broker(configured, AUTOSTART_FLAGS);

        process_signal(configured, SIGCONT);
        ASSERT_EQUAL(daemon_wait(autostarted), 0);
        assert_serves_socket(configured);
}

Test(socket_ownership, removed_lock_does_not_let_second_broker_replace_live_socket) {
        pid_t first = daemon_start("%s", "");

        process_stop(first);
        run_and_get_stdout("rm " SOCKET_PATH ENDPOINT_LOCK);
        ASSERT_EQUAL(run_shell("mcpoold").status, 75);
        process_signal(first, SIGCONT);
        WAIT_UNTIL(strstr(daemon_read_log(), "reclaimed"));
        assert_serves_socket(first);
}

Test(socket_ownership, unused_autostarted_broker_exits_when_directory_is_removed) {
        pid_t broker = daemon_start("--exit-when-idle 1h");

        run_and_get_stdout("rm -r run");
        ASSERT_EQUAL(daemon_wait(broker), 0);
        cr_assert_not(file_exists("run"));
}

Test(socket_ownership, broker_exits_when_directory_cannot_be_recreated) {
        pid_t broker = daemon_start(CONFIG_FLAGS);

        process_stop(broker);
        run_and_get_stdout("rm -r run && touch run");
        process_signal(broker, SIGCONT);
        ASSERT_EQUAL(daemon_wait(broker), 0);
        ASSERT_CONTAINS(process_read_stderr(broker), "is not a directory");
}

Test(socket_ownership, activated_broker_replaces_autostarted_broker_and_rebinds_removed_socket) {
        require_command("systemd-socket-activate");

        pid_t autostarted = daemon_start(AUTOSTART_FLAGS);
        process_stop(autostarted);
        run_and_get_stdout("rm " SOCKET_PATH);

        pid_t activated =
                process_start("exec systemd-socket-activate -l \"$MCPOOL_SOCKET\" -E MCPOOL_SOCKET mcpoold");
        WAIT_UNTIL(strstr(process_read_stderr(activated), "Listening"));
        pid_t client = process_start("exec mcpool call get_pid --mode reuse -- mock_server");
        process_signal(autostarted, SIGCONT);
        ASSERT_EQUAL(daemon_wait(autostarted), 0);
        ASSERT_EQUAL(process_wait(client), 0);
        assert_serves_socket(activated);

        run_and_get_stdout("rm -r run");
        assert_serves_socket(activated);
}
