/* With no options, a server has its own host's context, although another host started the broker. */

#include <sched.h>
#include <sys/stat.h>

#include "tests/support/scenario.h"

static const char *cgroup_directory;

static void close_sandbox_and_cgroup(void) {
        sandbox_close();
        if (cgroup_directory)
                rmdir(cgroup_directory);
}

TestSuite(host_context, .init = sandbox_open, .fini = close_sandbox_and_cgroup);

/* `prefix` is shell text that ends with `exec`, or with a command that executes its arguments. */
static struct host *connect_with_prefix(const char *prefix, const char *launcher, const char *command) {
        return host_connect_script("%s %s %s", prefix, launcher, command);
}

static const char *read_proc_file(pid_t pid, const char *name) {
        return file_read(format_string("/proc/%d/%s", pid, name));
}

SCENARIO(host_context, server_has_keyring_of_own_host) {
        static const char *const keys[] = { "first", "second" };

        require(run_shell("keyring create key true").status == 0, "the keyctl system call");
        script_write(
                "server",
                "for key in first second; do keyring search $key && echo $key; done >keys\nexec mock_server");
        for (int i = 0; i < 2; i++) {
                host_get_server_pid(connect_with_prefix(format_string("exec keyring create %s", keys[i]),
                                                        launcher, "./server"));
                ASSERT_TEXT(file_read("keys"), format_string("%s\n", keys[i]));
                wait_for_sessions(launcher, i + 1);
        }
}

SCENARIO(host_context, server_has_affinity_and_oom_score_of_own_host) {
        static const int oom_scores[] = { 1000, 900 };
        cpu_set_t expected[2], actual;
        int cpu = sched_getcpu();

        CPU_ZERO(&expected[0]);
        CPU_SET(cpu, &expected[0]);
        CHECK_SYSCALL(sched_getaffinity(0, sizeof(expected[1]), &expected[1]) == 0);
        for (int i = 0; i < 2; i++) {
                const char *prefix =
                        format_string("exec %s choom -n %d --",
                                      i == 0 ? format_string("taskset -c %d", cpu) : "", oom_scores[i]);
                pid_t server = host_get_server_pid(connect_with_prefix(prefix, launcher, "mock_server"));

                CHECK_SYSCALL(sched_getaffinity(server, sizeof(actual), &actual) == 0);
                cr_assert(CPU_EQUAL(&actual, &expected[i]),
                          "server %d has another CPU affinity than its host", i);
                ASSERT_TEXT(read_proc_file(server, "oom_score_adj"), format_string("%d\n", oom_scores[i]));
                wait_for_sessions(launcher, i + 1);
        }
}

/* Creates a child of this process's cgroup in the v2 hierarchy. */
static void create_cgroup(void) {
        const char *parent = run_shell("printf %%s \"$(findmnt -nft cgroup2 -o TARGET)\"; sed -n 's/^0:://p' "
                                       "/proc/self/cgroup | tr -d '\\n'")
                                     .out;

        require(file_exists(format_string("%s/cgroup.procs", parent)), "a cgroup v2 hierarchy");
        cgroup_directory = mkdtemp(format_string("%s/mcpool-test-XXXXXX", parent));
        require(cgroup_directory, "permission to create a cgroup");
}

/* Sends SIGKILL to each process in the cgroup. Returns false if there was none. */
static bool kill_cgroup_processes(void) {
        char *pid_list = (char *)file_read(format_string("%s/cgroup.procs", cgroup_directory));
        bool has_processes = pid_list[0] != '\0';

        for (pid_t pid; (pid = (pid_t)strtol(pid_list, &pid_list, 10)) > 0;)
                kill(pid, SIGKILL);
        return has_processes;
}

SCENARIO(host_context, server_survives_kill_of_other_host_cgroup) {
        create_cgroup();

        const char *prefix = format_string("echo $$ >%s/cgroup.procs && exec", cgroup_directory);
        pid_t first_server = host_get_server_pid(connect_with_prefix(prefix, launcher, "mock_server"));
        struct host *second_host = connect_with_prefix("exec", launcher, "mock_server");
        pid_t second_server = host_get_server_pid(second_host);

        ASSERT_EQUAL(get_response_number(host_call(second_host, "counter", "{}")), 1);
        wait_for_sessions(launcher, 2);
        ASSERT_CONTAINS(read_proc_file(first_server, "cgroup"), strrchr(cgroup_directory, '/'));
        ASSERT_TEXT(read_proc_file(second_server, "cgroup"), read_proc_file(getpid(), "cgroup"));

        /* The broker is killed whether or not it has left the first host's cgroup. */
        if (launcher_uses_broker(launcher)) {
                host_wait_until_broker_buffers_are_empty(second_host);
                daemon_kill(daemon_get_pid());
        }
        WAIT_UNTIL(!kill_cgroup_processes());
        cr_assert_not(process_is_alive(first_server));
        ASSERT_EQUAL(get_response_number(host_call(second_host, "counter", "{}")), 2);
        ASSERT_EQUAL(host_get_server_pid(second_host), second_server);
        ASSERT_EQUAL(host_finish(second_host), 0);
}
