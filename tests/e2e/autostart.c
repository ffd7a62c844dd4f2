/* Locating and starting the broker, and the fallback to a direct run when no broker is usable. */

#include <sys/socket.h>
#include <sys/stat.h>

#include "common/endpoint.h"
#include "common/frame.h"
#include "tests/support/support.h"

SANDBOX_SUITE(autostart);

constexpr int OTHER_USER_ID = 61234; /* a uid and gid that own no file */

/*
 * Asserts that the shim falls back to a direct run with `options`, and fails with options that require a
 * broker. Both must print `reason`. `prefix` is the command line up to `run`.
 */
static void assert_runs_directly(const char *prefix, const char *options, const char *reason) {
        struct host *host = host_connect_script("exec %s run %s -- mock_server", prefix, options);
        static const char *const broker_only_options[] = { "--mode reuse", "--mode serial", "--scope s",
                                                           "--on-stop true" };

        ASSERT_EQUAL(process_get_parent(process_get_parent(host_get_server_pid(host))), host->pid);
        ASSERT_CONTAINS(process_read_stderr(host->pid), reason);
        for (size_t i = 0; i < ARRAY_SIZE(broker_only_options); i++) {
                struct shell_result result =
                        run_shell("%s run %s -- mock_server", prefix, broker_only_options[i]);

                cr_assert_neq(result.status, 0);
                ASSERT_CONTAINS(result.err, reason);
        }
        ASSERT_EQUAL(mock_list_servers().count, 1);
}

/*
 * Asserts that a confined client gets no pooled server. A dedicated server inherits nothing from the broker,
 * so it still gets a session.
 */
static void assert_stays_confined(const char *prefix, const char *reason) {
        assert_runs_directly(prefix, "--spares 1", reason);

        struct host *host = host_connect_script("exec %s run -- mock_server", prefix);
        pid_t server = host_get_server_pid(host);

        ASSERT_EQUAL(process_get_parent(process_get_parent(server)), host->pid);
        WAIT_UNTIL(get_session_state(server) == SESSION_LEASED);
}

Test(autostart, concurrent_clients_start_one_broker) {
        struct host *hosts[20];

        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
                hosts[i] = host_start_script("read -r go; exec mcpool run -- mock_server");
        process_wait_until_quiescent();
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
                host_send(hosts[i], "go");
        for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
                host_initialize(hosts[i], "{}");
                ASSERT_EQUAL(get_response_number(host_call(hosts[i], "counter", "{}")), 1);
                ASSERT_TEXT(process_read_stderr(hosts[i]->pid), "");
        }
        ASSERT_EQUAL(count_clients(), ARRAY_SIZE(hosts));
        WAIT_UNTIL(process_count_by_name("mcpoold") == 1);
}

Test(autostart, broker_inherits_no_session_group_or_fd_from_first_client) {
        struct host *host = host_connect_script("exec mcpool run -- mock_server 9>inherited");
        pid_t broker = daemon_get_pid();

        cr_assert_neq(getsid(broker), getsid(host->pid));
        ASSERT_NOT_CONTAINS(run_and_get_stdout("ls -l /proc/%d/fd/ 2>&1 || true", broker), "inherited");
        CHECK_SYSCALL(killpg(host->pid, SIGKILL) == 0);
        cr_assert_null(host_read_message(host));
        host_call_once("-- mock_server", "get_pid");
        ASSERT_EQUAL(daemon_get_pid(), broker);
}

Test(autostart, pooled_server_inherits_no_context_from_first_client) {
        const char *direct = get_response_text(host_call(host_connect_script("mock_server"), "limits", "{}"));
        struct host *a, *b;

        run_and_get_stdout("mkdir a b");
        script_write("a/server", "PROJECT=a exec mock_server");
        script_write("b/server", "PROJECT=b exec mock_server");
        a = host_connect_script(
                "cd a; umask 077; ulimit -Sn 64; ONLY_A=1 mcpool run --mode reuse -- ./server");
        b = host_connect_script("cd b; ONLY_B=1 mcpool run --mode reuse -- ./server");

        ASSERT_TEXT(get_response_text(host_call(a, "env", "{'name':'PROJECT'}")), "a");
        ASSERT_TEXT(get_response_text(host_call(b, "env", "{'name':'PROJECT'}")), "b");
        ASSERT_TEXT(get_response_text(host_call(b, "env", "{'name':'ONLY_A'}")), "(unset)");
        ASSERT_TEXT(get_response_text(host_call(b, "env", "{'name':'ONLY_B'}")), "1");
        ASSERT_TEXT(get_response_text(host_call(b, "cwd", "{}")), get_sandbox_path("b"));
        ASSERT_TEXT(get_response_text(host_call(b, "limits", "{}")), direct);
}

Test(autostart, command_found_only_on_client_path_is_pooled) {
        pid_t server;

        daemon_start("%s", "");
        run_and_get_stdout("mkdir bin");
        script_write("bin/only-mine", "exec mock_server");
        server = host_get_server_pid(
                host_connect_script("PATH=$PWD/bin:$PATH mcpool run --mode reuse -- only-mine"));
        WAIT_UNTIL(get_session_state(server) == SESSION_LEASED);
}

Test(autostart, stale_socket_is_replaced) {
        pid_t dead = daemon_start("%s", "");

        daemon_kill(dead);
        cr_assert(file_exists("socket"));
        ASSERT_EQUAL(get_response_number(host_call_once("--mode reuse -- mock_server", "counter")), 1);
        cr_assert_neq(daemon_get_pid(), dead);
}

Test(autostart, regular_file_at_socket_path_is_preserved_and_reported) {
        file_write("socket", "user data");
        assert_runs_directly("mcpool", "", get_sandbox_path("socket"));
        ASSERT_TEXT(file_read("socket"), "user data");
}

Test(autostart, second_daemon_exits_without_affecting_first) {
        pid_t first = daemon_start("%s", "");

        ASSERT_EQUAL(run_shell("mcpoold --socket socket").status, 75);
        host_call_once("--mode reuse -- mock_server", "get_pid");
        ASSERT_EQUAL(daemon_get_pid(), first);
}

Test(autostart, broker_exits_after_idle_timeout_without_sessions) {
        pid_t broker = daemon_start("--exit-when-idle 3s");

        host_call_once("--mode reuse -- mock_server", "get_pid");
        ASSERT_HOLDS_FOR(process_is_alive(broker), 3500 * MILLISECOND);
        process_signal(mock_wait_for_server(1), SIGKILL);
        ASSERT_EQUAL(daemon_wait(broker), 0);
}

Test(autostart, missing_mcpoold_allows_only_dedicated_run) {
        run_and_get_stdout("mkdir bin && cp \"$(command -v mcpool)\" \"$(command -v mock_server)\" bin");
        assert_runs_directly("env PATH=$PWD/bin mcpool", "", "mcpoold");
}

Test(autostart, client_with_no_new_privs_stays_confined) {
        daemon_start("%s", "");
        assert_stays_confined("setpriv --no-new-privs mcpool", "no_new_privs");
}

Test(autostart, client_in_other_namespace_stays_confined) {
        require(run_shell("unshare --net true").status == 0, "permission to create a network namespace");
        daemon_start("%s", "");
        assert_stays_confined("unshare --net mcpool", "namespace");
}

Test(autostart, client_with_other_groups_stays_confined) {
        require(getuid() == 0, "root, to change groups");
        daemon_start("%s", "");
        assert_stays_confined(format_string("setpriv --groups %d mcpool", OTHER_USER_ID), "group");
}

/*
 * Connects as OTHER_USER_ID and sends the hello and stop frames. Returns the socket, or -1 if connect()
 * fails.
 */
static int send_stop_as_other_user(void) {
        struct sockaddr_un address = { .sun_family = AF_UNIX, .sun_path = "socket" };
        struct frame hello = { .type = FRAME_HELLO, .version = FRAME_VERSION }, stop = { .type = FRAME_STOP };
        CLEANUP(buffer_deinit) struct buffer bytes = {};
        int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), result;

        CHECK_SYSCALL(frame_encode(&hello, &bytes) == 0 && frame_encode(&stop, &bytes) == 0);
        CHECK_SYSCALL(fd >= 0 && seteuid(OTHER_USER_ID) == 0);
        result = connect(fd, (struct sockaddr *)&address, sizeof(address));
        CHECK_SYSCALL(seteuid(0) == 0);
        if (result < 0)
                return fd_close(fd);
        send(fd, bytes.data, bytes.size, MSG_NOSIGNAL); /* the broker may have closed it already */
        return fd;
}

Test(autostart, other_uid_is_rejected_despite_permissive_file_modes) {
        pid_t broker;
        char discarded_bytes[1024];
        int fd;

        require(getuid() == 0, "root, to act as a second user");
        broker = daemon_start("%s", "");
        CHECK_SYSCALL(chmod(".", 0755) == 0);
        ASSERT_EQUAL(send_stop_as_other_user(), -1);

        CHECK_SYSCALL(chmod("socket", 0777) == 0);
        fd = send_stop_as_other_user();
        CHECK_SYSCALL(fd >= 0);
        while (read(fd, discarded_bytes, sizeof(discarded_bytes)) > 0)
                continue;
        host_call_once("--mode reuse -- mock_server", "get_pid");
        ASSERT_EQUAL(daemon_get_pid(), broker);
}

/* Runs with a private /tmp, so that it cannot connect to the user's real broker. */
Test(autostart, default_socket_path_depends_only_on_uid) {
        const char *unshare = "unshare --map-root-user --mount";
        struct stat directory;

        require(run_shell("%s true", unshare).status == 0, "user and mount namespaces");
        run_and_get_stdout(
                "mkdir -p tmp/bin tmp/run && for program in mcpool mcpoold mcpool-keeper mock_server; do "
                "cp \"$(command -v $program)\" tmp/bin; done");
        script_write(
                "hosts",
                "set -e; mount --bind tmp /tmp; cd /tmp; PATH=/tmp/bin:/usr/bin:/bin; unset MCPOOL_SOCKET\n"
                "XDG_RUNTIME_DIR=/tmp/run TMPDIR=/tmp/run mcpool call get_pid -- mock_server >&2\n"
                "env -i HOME=/ LOGNAME=x PATH=$PATH SHELL=sh TERM=dumb USER=x mcpool call get_pid -- "
                "mock_server >&2\n"
                "mcpool status --json");

        ASSERT_EQUAL(
                get_json_integer(parse_json(run_and_get_stdout("%s ./hosts", unshare)), "/totals/checkouts"),
                2);
        ASSERT_EQUAL(process_count_by_name("mcpoold"), 1);
        CHECK_SYSCALL(stat("tmp/mcpool-0", &directory) == 0);
        ASSERT_EQUAL(directory.st_mode & 0777, 0700);
}

Test(autostart, named_server_checkout_waits_for_configured_broker) {
        file_write("servers.json", "{\"mcpServers\":{\"s\":{\"command\":\"mock_server\"}}}");
        pid_t client = process_start("exec mcpool call counter --server s");

        ASSERT_HOLDS_FOR(!file_exists(format_string("%s.segment", getenv("MCPOOL_SOCKET"))),
                         200 * MILLISECOND);
        daemon_start("--config servers.json");
        ASSERT_EQUAL(process_wait(client), 0);
}

Test(autostart, on_stop_option_prevents_direct_fallback) {
        struct shell_result result =
                run_shell("mcpool run --socket /proc/none/socket --on-stop true -- mock_server");

        cr_assert(result.status != 0);
        ASSERT_EQUAL(mock_log_count("started"), 0);
}
