/* A pooled server gets its own client's process context, and none of the client that started the broker. */

#include <linux/capability.h>
#include <linux/keyctl.h>
#include <linux/landlock.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "client/lib/launch.h"
#include "tests/support/library.h"
#include "tests/support/support.h"

#define ALTERED_CONTEXT "choom -n 700 -- ionice -c 3 chrt --batch 0 setarch -R taskset -c $FIRST_CPU"
#define CALL_POOLED "mcpool call get_pid --mode reuse -- mock_server"
constexpr int KEY_POSSESSOR_ALL = 0x3f000000;

static const char *test_cgroup;

static void set_up_suite(void) {
        sandbox_open();
        CHECK_SYSCALL(setenv("FIRST_CPU", format_string("%d", sched_getcpu()), true) == 0);
        /*
         * Programs that root runs then have an unprivileged user's limits. For other users this fails
         * harmlessly.
         */
        prctl(PR_CAPBSET_DROP, CAP_SYS_RESOURCE);
        prctl(PR_CAPBSET_DROP, CAP_SYS_NICE);
}

static void tear_down_suite(void) {
        const char *remove_cgroups =
                test_cgroup ? format_string("find '%s' -depth -type d -delete", test_cgroup) : nullptr;

        sandbox_close();
        if (remove_cgroups)
                WAIT_UNTIL(run_shell("%s", remove_cgroups).status == 0);
}

TestSuite(pooled_context, .init = set_up_suite, .fini = tear_down_suite);

static const char *describe_settings(pid_t pid) {
        return run_and_get_stdout(
                "cd /proc/%d && grep Cpus_allowed_list status && cat oom_score_adj personality && "
                "ionice -p %d && chrt -p %d | cut -d: -f2",
                pid, pid, pid);
}

/* `prefix` is a command that runs its arguments in another context. */
static pid_t start_server(const char *prefix, const char *options) {
        return host_get_server_pid(
                host_connect_script("exec %s mcpool run %s -- mock_server", prefix, options));
}

static const char *describe_direct_server(const char *prefix) {
        return describe_settings(host_get_server_pid(host_connect_script("exec %s mock_server", prefix)));
}

/* Returns a prefix that runs a command in a new cgroup, below one that belongs to this test. */
static const char *create_cgroup_prefix(const char *name) {
        if (!test_cgroup) {
                struct shell_result created =
                        run_shell("printf %%s \"$(mktemp -d \"$(findmnt -fno TARGET -t cgroup2)/$(sed -n "
                                  "'s/^0:://p' /proc/self/cgroup)/mcpool-test-XXXXXX\")\"");

                require(created.out[0], "a writable cgroup2 hierarchy");
                test_cgroup = created.out;
        }
        run_and_get_stdout("mkdir '%s/%s'", test_cgroup, name);
        script_write(name, "echo 0 > '%s/%s/cgroup.procs' && exec \"$@\"", test_cgroup, name);
        return get_sandbox_path(name);
}

static void assert_rejected(const char *prefix, const char *difference) {
        struct shell_result result = run_shell("%s " CALL_POOLED, prefix);

        cr_assert_neq(result.status, 0);
        ASSERT_CONTAINS(result.err, difference);
        ASSERT_CONTAINS(result.err, "its own MCPOOL_SOCKET");
}

Test(pooled_context, each_server_has_settings_of_own_client) {
        const char *altered = describe_direct_server(ALTERED_CONTEXT),
                   *unaltered = describe_direct_server("");

        cr_assert_str_neq(altered, unaltered);
        ASSERT_TEXT(describe_settings(start_server(ALTERED_CONTEXT, "--mode shared")), altered);
        ASSERT_TEXT(describe_settings(start_server("", "--mode shared")), unaltered);
        ASSERT_TEXT(describe_settings(start_server("", "--mode reuse")), unaltered);
        ASSERT_CONTAINS(run_and_get_stdout("mcpool status"), "I/O priority");
        ASSERT_NOT_CONTAINS(describe_settings(daemon_get_pid()), "700");
        ASSERT_NOT_CONTAINS(describe_settings(daemon_get_pid()), "SCHED_BATCH");
}

Test(pooled_context, library_client_server_has_client_settings) {
        const char *arguments[] = { "mock_server", nullptr };
        struct mcpool_target *target = nullptr;

        start_server(ALTERED_CONTEXT, "--mode reuse");
        run_and_get_stdout("choom -n 600 -p %d", getpid());
        ASSERT_OK(mcpool_target_command(&target, arguments));
        ASSERT_OK(mcpool_target_set(target, "mode", "reuse"));
        library_call_once(target, "get_pid");
        ASSERT_TEXT(describe_settings(mock_wait_for_server(2)), describe_direct_server(""));
        mcpool_target_free(target);
}

Test(pooled_context, named_server_has_settings_of_local_client) {
        file_write("servers.json", "{\"mcpServers\":{\"named\":{\"command\":\"mock_server\"}}}");
        daemon_start("--config servers.json");

        struct host *host =
                host_connect_script("exec " ALTERED_CONTEXT " mcpool run --mode reuse --server named");
        ASSERT_TEXT(describe_settings(host_get_server_pid(host)), describe_direct_server(ALTERED_CONTEXT));
}

Test(pooled_context, settings_do_not_split_scope_or_serial_server) {
        pid_t serial_server = start_server(ALTERED_CONTEXT, "--mode serial");

        ASSERT_EQUAL(start_server("", "--mode serial"), serial_server);
        ASSERT_CONTAINS(run_and_get_stdout(ALTERED_CONTEXT " mcpool call counter --scope job -- mock_server"),
                        "\"1\"");
        ASSERT_CONTAINS(run_and_get_stdout("mcpool call counter --scope job -- mock_server"), "\"2\"");
}

/* The key is listed in /proc/keys only for a process that possesses it. */
static bool can_read_key(const char *command_prefix) {
        host_get_server_pid(host_connect_script("exec %s sh -c 'cat /proc/keys > keys; exec mock_server'",
                                                command_prefix));
        return strstr(file_read("keys"), "first-client-key");
}

Test(pooled_context, server_cannot_read_session_keyring_of_first_client) {
        require(syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, nullptr) >= 0, "kernel keyrings");
        long key = syscall(SYS_add_key, "user", "first-client-key", "x", 1L, KEY_SPEC_SESSION_KEYRING);
        CHECK_SYSCALL(key >= 0 && syscall(SYS_keyctl, KEYCTL_SETPERM, key, KEY_POSSESSOR_ALL) == 0);
        cr_assert(can_read_key(""));
        start_server("", "--mode reuse");

        CHECK_SYSCALL(syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, nullptr) >= 0);
        cr_assert_not(can_read_key(""));
        cr_assert_not(can_read_key("mcpool run --mode reuse --"));
}

Test(pooled_context, hard_limit_above_broker_limit_is_rejected) {
        run_and_get_stdout("prlimit --nofile=512 " CALL_POOLED);
        assert_rejected("prlimit --nofile=513", "hard RLIMIT_NOFILE of 512");
        run_and_get_stdout("prlimit --nofile=256 " CALL_POOLED);
}

Test(pooled_context, dedicated_server_is_not_relayed_under_cpu_limit_of_other_client) {
        run_and_get_stdout("prlimit --cpu=100 " CALL_POOLED);

        struct host *host = host_connect("-- mock_server");
        host_get_server_pid(host);
        ASSERT_CONTAINS(process_read_stderr(host->pid), "hard RLIMIT_CPU of 100");
}

Test(pooled_context, unreachable_scheduling_policy_is_rejected) {
        CHECK_SYSCALL(setrlimit(RLIMIT_NICE, &(struct rlimit){ 0, 0 }) == 0);
        run_and_get_stdout("chrt --idle 0 " CALL_POOLED);
        assert_rejected("", "scheduling policy");
}

Test(pooled_context, manually_started_broker_rejects_no_limit) {
        daemon_start_after("ulimit -n 512", "");
        run_and_get_stdout("prlimit --nofile=513 " CALL_POOLED);
}

Test(pooled_context, client_in_other_cgroup_is_rejected) {
        const char *first = create_cgroup_prefix("first"), *second = create_cgroup_prefix("second");

        run_and_get_stdout("%s " CALL_POOLED, first);
        assert_rejected(second, "/first, not ");
        /* The broker runs no process for a URL, so only the connection fails. */
        ASSERT_NOT_CONTAINS(
                run_shell("%s mcpool call get_pid --url http://127.0.0.1:%d/mcp", second, reserve_free_port())
                        .err,
                "cgroup");
}

Test(pooled_context, client_outside_broker_landlock_domain_is_rejected) {
        const struct landlock_ruleset_attr attributes = { .handled_access_fs = LANDLOCK_ACCESS_FS_MAKE_FIFO };
        long ruleset = syscall(SYS_landlock_create_ruleset, &attributes, sizeof(attributes), 0);
        int status = -1;

        require(ruleset >= 0, "Landlock");
        CHECK_SYSCALL(prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) == 0);
        pid_t sandboxed_client = fork();
        if (sandboxed_client == 0) {
                if (syscall(SYS_landlock_restrict_self, ruleset, 0) == 0)
                        execl("/bin/sh", "sh", "-c", CALL_POOLED " > /dev/null", nullptr);
                _exit(EXIT_FAILURE);
        }
        CHECK_SYSCALL(waitpid(sandboxed_client, &status, 0) == sandboxed_client);
        ASSERT_EQUAL(status, 0);
        assert_rejected("", "Landlock");
}

Test(pooled_context, inheritable_capability_of_broker_is_accepted) {
        require(getuid() == 0, "root, to set an inheritable capability");
        run_and_get_stdout("setpriv --inh-caps +wake_alarm " CALL_POOLED);
        ASSERT_NOT_CONTAINS(file_read(format_string("/proc/%d/status", daemon_get_pid())),
                            "CapInh:\t0000000000000000");
        run_and_get_stdout(CALL_POOLED);
        ASSERT_EQUAL(mock_list_servers().count, 1);
}

/* Starts `systemd --user` in private namespaces, with no units. Returns a prefix that enters them. */
static const char *start_user_manager(pid_t *manager) {
        require(getuid() == 0 && run_shell("unshare --mount --cgroup true").status == 0,
                "root, for namespaces");
        require_command("/usr/lib/systemd/systemd");

        const char *cgroup_prefix = create_cgroup_prefix("manager");
        run_and_get_stdout("mkdir units no-generators");
        file_write("units/default.target", "[Unit]\nDefaultDependencies=no\n");
        file_write("units/basic.target", "[Unit]\nDefaultDependencies=no\n");
        script_write("run-manager",
                     "set -e; mount -t tmpfs none /run; mount -t cgroup2 none /sys/fs/cgroup\n"
                     "mkdir -p /run/systemd/system /run/user/0\n"
                     "exec env -i HOME=$PWD XDG_RUNTIME_DIR=/run/user/0 SYSTEMD_UNIT_PATH=$PWD/units "
                     "SYSTEMD_GENERATOR_PATH=$PWD/no-generators "
                     "SYSTEMD_ENVIRONMENT_GENERATOR_PATH=$PWD/no-generators /usr/lib/systemd/systemd --user");
        *manager = process_start("exec %s unshare --mount --cgroup ./run-manager", cgroup_prefix);
        WAIT_UNTIL(strcmp(file_read(format_string("/proc/%d/comm", *manager)), "systemd\n") == 0 &&
                   file_exists(format_string("/proc/%d/root/run/user/0/systemd/private", *manager)));
        return format_string("nsenter --target %d --mount --cgroup --wd env -u XDG_RUNTIME_DIR", *manager);
}

Test(pooled_context, broker_started_by_user_manager_outlives_first_client_cgroup) {
        pid_t manager = 0;
        const char *enter = start_user_manager(&manager);

        CHECK_SYSCALL(setenv("MCPOOL_SOCKET", get_sandbox_path("a %u ${HOME} $$ \"b\" ;"), true) == 0);
        start_server(format_string("%s %s " ALTERED_CONTEXT, create_cgroup_prefix("first"), enter),
                     "--mode reuse");
        pid_t broker = daemon_get_pid();
        ASSERT_EQUAL(process_get_parent(broker), manager);

        pid_t server =
                start_server(format_string("%s %s", create_cgroup_prefix("second"), enter), "--mode reuse");
        ASSERT_TEXT(describe_settings(server), describe_direct_server(""));
        ASSERT_CONTAINS(file_read(format_string("/proc/%d/cgroup", server)), "/mcpool-broker-");

        pid_t first_client =
                (pid_t)strtol(file_read(format_string("%s/first/cgroup.procs", test_cgroup)), nullptr, 10);
        ASSERT_TEXT(file_read(format_string("%s/first/cgroup.procs", test_cgroup)),
                    format_string("%d\n", first_client));
        process_signal(first_client, SIGKILL);
        WAIT_UNTIL(count_live_clients() == 1);
        cr_assert(process_is_alive(broker) && process_is_alive(server));
}

Test(pooled_context, sandboxed_client_starts_broker_inside_sandbox) {
        static const char *const sandboxes[] = { "setpriv --no-new-privs", "unshare --net" };
        pid_t manager = 0;
        const char *enter = start_user_manager(&manager);

        for (size_t i = 0; i < ARRAY_SIZE(sandboxes); i++) {
                CHECK_SYSCALL(
                        setenv("MCPOOL_SOCKET", get_sandbox_path(format_string("socket%zu", i)), true) == 0);
                run_and_get_stdout("%s %s " CALL_POOLED, enter, sandboxes[i]);
                ASSERT_EQUAL(process_get_parent(daemon_get_pid()), getpid());
        }
}

/* Makes clients find a user manager, and run `script` as systemd-run. */
static void mock_user_manager(const char *script) {
        run_and_get_stdout("mkdir systemd bin");
        bind_unix_socket("systemd/private", SOCK_STREAM);
        script_write("bin/systemd-run", "cd '%s'; touch invoked\n%s", get_sandbox_path(""), script);
        CHECK_SYSCALL(setenv("PATH", format_string("%s:%s", get_sandbox_path("bin"), getenv("PATH")), true) ==
                      0);
}

Test(pooled_context, broker_is_spawned_directly_if_systemd_run_fails) {
        mock_user_manager("exit 1");
        run_and_get_stdout(CALL_POOLED);
        cr_assert(file_exists("invoked"));
}

Test(pooled_context, broker_start_continues_after_client_deadline) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct endpoint endpoint;

        mock_user_manager("until [ -e go ]; do sleep 0.01; done; until [ \"$1\" = -- ]; do shift; done\n"
                          "shift; exec \"$@\"");
        CHECK_SYSCALL(endpoint_init(&endpoint, nullptr, &error_message) == 0);
        ASSERT_EQUAL(launch_broker(&endpoint, get_monotonic_time() + 100 * MILLISECOND, &error_message),
                     -ETIMEDOUT);
        cr_assert_not(launch_is_running(&endpoint));
        file_touch("go");
        WAIT_UNTIL(run_shell("mcpool status").status == 0);
}
