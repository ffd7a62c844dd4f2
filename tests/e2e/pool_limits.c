/*
 * --max, waiting for a session, and limits on starting servers. An "install" is the first start of a command,
 * during which a launcher such as npx may install the server's package.
 */

#include <sys/file.h>
#include <sys/resource.h>

#include "common/keeper.h"
#include "common/proctree.h"
#include "tests/support/support.h"

constexpr uint64_t START_SLOT_TIMEOUT = 2 * SECOND; /* after it, a start that hangs no longer delays others */

SANDBOX_SUITE(pool_limits);

#define SINGLE_SESSION_OPTIONS "--mode reuse --max 1"

static pid_t start_call(const char *options, const char *tool, const char *server) {
        return process_start("exec mcpool call %s %s -- %s", options, tool, server);
}

static pid_t add_waiter(const char *options, const char *server) {
        int initial_count = count_waiters();
        pid_t waiter = start_call(options, "counter", server);

        WAIT_UNTIL(count_waiters() == initial_count + 1);
        return waiter;
}

static int wait_for_call_result(pid_t call) {
        ASSERT_EQUAL(process_wait(call), 0);
        return (int)strtol(get_json_string(parse_json(process_read_stdout(call)), "/content/0/text"), nullptr,
                           10);
}

Test(pool_limits, waiters_are_served_in_order) {
        struct host *lease_holder;
        pid_t waiters[8];

        daemon_start("%s", "");
        lease_holder = host_connect(SINGLE_SESSION_OPTIONS " -- mock_server");
        for (size_t i = 0; i < ARRAY_SIZE(waiters); i++)
                waiters[i] = add_waiter(SINGLE_SESSION_OPTIONS, "mock_server");
        ASSERT_EQUAL(host_finish(lease_holder), 0);
        for (size_t i = 0; i < ARRAY_SIZE(waiters); i++)
                ASSERT_EQUAL(wait_for_call_result(waiters[i]), i + 1);
}

Test(pool_limits, waiter_times_out_with_reason_and_can_retry) {
        struct host *lease_holder, *waiter;
        json_object *response;

        daemon_start("%s", "");
        lease_holder = host_connect(SINGLE_SESSION_OPTIONS " -- mock_server");
        waiter = host_start(SINGLE_SESSION_OPTIONS " --wait-timeout 200ms -- mock_server");
        response = host_initialize(waiter, "{}");
        ASSERT_ERROR(response, ERROR_WAIT_TIMEOUT);
        ASSERT_CONTAINS(get_error_message(response), "--max");
        ASSERT_EQUAL(mock_list_servers().count, 1);

        ASSERT_EQUAL(host_finish(lease_holder), 0);
        WAIT_UNTIL(count_sessions_in(SESSION_IDLE) == 1);
        get_json_value(host_initialize(waiter, "{}"), "/result");
        ASSERT_EQUAL(host_get_server_pid(waiter), mock_wait_for_server(1));
}

Test(pool_limits, killed_waiters_start_no_server) {
        struct host *lease_holder;
        pid_t killed_waiters[5], last;

        daemon_start("%s", "");
        lease_holder = host_connect("--max 1 -- mock_server");
        for (size_t i = 0; i < ARRAY_SIZE(killed_waiters); i++)
                killed_waiters[i] = add_waiter("--max 1", "mock_server");
        last = add_waiter("--max 1", "mock_server");
        for (size_t i = 0; i < ARRAY_SIZE(killed_waiters); i++)
                process_signal(killed_waiters[i], SIGKILL);
        WAIT_UNTIL(count_waiters() == 1 && count_leases() == 2 && count_clients() == 2);

        ASSERT_EQUAL(host_finish(lease_holder), 0);
        ASSERT_EQUAL(wait_for_call_result(last), 1);
        ASSERT_EQUAL(mock_list_servers().count, 2);
}

Test(pool_limits, waiter_with_different_capabilities_evicts_idle_session) {
        struct host *host;

        daemon_start("%s", "");
        host_call_once(SINGLE_SESSION_OPTIONS " -- mock_server", "counter");
        host = host_start(SINGLE_SESSION_OPTIONS " -- mock_server");
        get_json_value(host_initialize(host, "{'sampling':{}}"), "/result");
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
        ASSERT_EQUAL(count_alive(mock_list_servers()), 1);
}

Test(pool_limits, max_counts_starting_sessions) {
        const char *options = "--max 2", *server = "mock_server --start-after go";
        pid_t calls[3];

        daemon_start("%s", "");
        file_touch("go");
        /* A command's first start runs exclusively. */
        wait_for_call_result(start_call(options, "counter", server));
        CHECK_SYSCALL(unlink("go") == 0);
        for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
                calls[i] = start_call(options, "counter", server);
        WAIT_UNTIL(mock_list_servers().count == 3 && count_leases() == 3);
        ASSERT_HOLDS_FOR(mock_list_servers().count == 3, 300 * MILLISECOND);
        file_touch("go");
        for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
                ASSERT_EQUAL(wait_for_call_result(calls[i]), 1);
}

/* The first server ignores EOF and its keeper is suspended, so its session closes only after SIGCONT. */
static void assert_next_client_waits_for_close(const char *arguments, pid_t keeper) {
        WAIT_UNTIL(count_sessions_in(SESSION_CLOSING) == 1);

        struct host *host = host_start("%s", arguments);
        int id = host_start_initialize(host, "{}");
        WAIT_UNTIL(count_waiters() == 1);
        ASSERT_EQUAL(mock_list_servers().count, 1);
        process_signal(keeper, SIGCONT);
        get_json_value(host_wait_for_response(host, id), "/result");
        cr_assert_not(process_is_alive(mock_wait_for_server(1)));
}

Test(pool_limits, max_counts_closing_sessions) {
        const char *arguments = "--max 1 -- mock_server --ignore-eof";

        daemon_start("%s", "");

        struct host *first = host_connect("%s", arguments);
        pid_t keeper = keeper_suspend(mock_wait_for_server(1));
        host_kill(first);
        assert_next_client_waits_for_close(arguments, keeper);
}

Test(pool_limits, max_counts_closing_shared_sessions) {
        const char *arguments = "--mode shared --idle-timeout 100ms -- mock_server --ignore-eof";

        daemon_start("%s", "");

        /* The blocked call keeps the first session open until its keeper is suspended. */
        struct host *first = host_start("%s", arguments);
        host_send(first,
                  INITIALIZE_LINE "\n" INITIALIZED_LINE "\n" CALL_LINE("1", "get_pid", "{'after':'go'}"));
        pid_t keeper = keeper_suspend(mock_wait_for_server(1));
        file_touch("go");
        get_response_number(host_wait_for_response(first, 1));
        ASSERT_EQUAL(host_finish(first), 0);
        WAIT_UNTIL(COUNTER(close_count[CLOSE_IDLE_TIMEOUT]) > 0);
        assert_next_client_waits_for_close(arguments, keeper);
}

Test(pool_limits, max_and_isolation_hold_while_half_of_clients_die) {
        pid_t calls[50];

        daemon_start("%s", "");
        for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
                calls[i] = start_call("--max 3", "counter", "mock_server --start-delay 50 --start-after go");
        WAIT_UNTIL(count_leases() == ARRAY_SIZE(calls));
        file_touch("go");
        for (size_t i = 0; i < ARRAY_SIZE(calls); i += 2) {
                kill(calls[i], SIGKILL);
                sleep_before_deadline(TIMEOUT_INFINITE); /* spreads the kills over several starts */
        }

        /*
         * A process that is in the mock log and then found alive was alive when the last listed one started.
         */
        for (struct pids all = { calls, ARRAY_SIZE(calls) };
             count_alive(all) > 0 && sleep_before_deadline(TIMEOUT_INFINITE);)
                cr_assert_leq(count_alive(mock_list_servers()), 3);
        for (size_t i = 1; i < ARRAY_SIZE(calls); i += 2)
                ASSERT_EQUAL(wait_for_call_result(calls[i]), 1);
        WAIT_UNTIL(count_sessions() == 0 && count_leases() == 0);
}

/* Starts `count` calls with different keys, like hosts in different projects. */
static void start_call_burst(pid_t *calls, size_t count) {
        for (size_t i = 0; i < count; i++)
                calls[i] = start_call(format_string("--tenant %zu", i), "counter",
                                      "mock_server --start-after go");
        WAIT_UNTIL(count_leases() == (int)count);
}

static void release_call_burst(const pid_t *calls, size_t count) {
        file_touch("go");
        for (size_t i = 0; i < count; i++)
                ASSERT_EQUAL(wait_for_call_result(calls[i]), 1);
}

Test(pool_limits, first_start_of_command_runs_exclusively) {
        pid_t calls[20];

        daemon_start("%s", "");
        start_call_burst(calls, ARRAY_SIZE(calls));
        mock_wait_for_server(1);
        ASSERT_HOLDS_FOR(mock_list_servers().count == 1, 300 * MILLISECOND);
        ASSERT_EQUAL(
                get_response_number(host_call_once("--mode reuse -- mock_server another-command", "counter")),
                1);
        ASSERT_EQUAL(mock_list_servers().count, 2);
        release_call_burst(calls, ARRAY_SIZE(calls));
}

/*
 * Requests `limit` + 8 sessions of a known command, each with a new key, and asserts that `limit` servers
 * start. Returns false, without that assertion, if START_SLOT_TIMEOUT may have expired before they were
 * counted.
 */
static bool try_start_limit_check(size_t limit) {
        size_t host_count = limit + 8, expected_count = mock_list_servers().count + limit;
        struct host **hosts = track_allocation(calloc(host_count, sizeof(struct host *)));

        CHECK_SYSCALL(unlink("go") == 0);
        for (size_t i = 0; i < host_count; i++)
                hosts[i] = host_start("--mode reuse --tenant %zu-%zu -- mock_server --start-after go",
                                      expected_count, i);
        WAIT_UNTIL(count_leases() == (int)host_count);

        uint64_t slots_expire_at = get_monotonic_time() + START_SLOT_TIMEOUT;
        for (size_t i = 0; i < host_count; i++)
                host_start_initialize(hosts[i], "{}");
        mock_wait_for_server(expected_count);
        ASSERT_HOLDS_FOR(mock_list_servers().count == expected_count ||
                                 get_monotonic_time() >= slots_expire_at,
                         300 * MILLISECOND);
        bool is_conclusive = get_monotonic_time() < slots_expire_at;

        file_touch("go");
        for (size_t i = 0; i < host_count; i++) {
                get_json_value(host_wait_for_response(hosts[i], 1), "/result");
                host_send(hosts[i], INITIALIZED_LINE);
                ASSERT_EQUAL(get_response_number(host_call(hosts[i], "counter", "{}")), 1);
                ASSERT_EQUAL(host_finish(hosts[i]), 0);
        }
        WAIT_UNTIL(count_leases() == 0);
        return is_conclusive;
}

Test(pool_limits, concurrent_later_starts_are_limited) {
        size_t limit = MAX(4, 2 * (size_t)sysconf(_SC_NPROCESSORS_ONLN));

        daemon_start("%s", "");
        file_touch("go");
        host_call_once("--mode reuse -- mock_server --start-after go", "get_pid");
        WAIT_UNTIL(count_leases() == 0);
        WAIT_UNTIL(try_start_limit_check(limit));
}

/* Starts a new command that runs `work` in a loop until the file "go" exists, and kills its client. */
static void start_orphaned_install(const char *options, const char *work) {
        static int install_count;

        install_count++;
        script_write("server",
                     "touch begun.$1; until [ -e go ]; do %s; done; touch installed; exec mock_server", work);

        pid_t client = start_call(options, "get_pid", format_string("./server %d", install_count));
        WAIT_UNTIL(file_exists(format_string("begun.%d", install_count)));
        process_signal(client, SIGKILL);
        WAIT_UNTIL(count_leases() == 0);
}

static bool is_installing(void) {
        return count_sessions_in(SESSION_CLOSING) == 0 && count_sessions() == 1;
}

static void finish_install(void) {
        file_touch("go");
        WAIT_UNTIL(file_exists("installed") && count_sessions() == 0);
}

Test(pool_limits, install_outlives_client_for_drain_timeout) {
        daemon_start("%s", "");
        start_orphaned_install("--drain-timeout 30s", "sleep 0.1");
        ASSERT_HOLDS_FOR(is_installing(), 3500 * MILLISECOND);
        finish_install();
}

/*
 * The broker keeps an install that uses at least 20 ms of CPU time per drain timeout (1 s). Returns true if
 * it kept a busy loop for 3.5 s. If it closed the session, the test fails, unless the machine may have given
 * the loop less CPU time than that: the result is then false.
 */
static bool try_busy_install_check(void) {
        uint64_t cpu_time = 0, progress_at = get_monotonic_time();
        bool was_starved = false;

        start_orphaned_install("--drain-timeout 1s", ":");
        for (uint64_t deadline = get_monotonic_time() + 3500 * MILLISECOND;
             sleep_before_next_check(&deadline);) {
                bool was_installing = is_installing();
                uint64_t new_cpu_time = proctree_get_cpu_time(daemon_get_pid()), now = get_monotonic_time();

                was_starved |= now - progress_at >= 500 * MILLISECOND;
                if (!was_installing) {
                        cr_assert(was_starved,
                                  "the broker closed an install that used 30 ms of CPU per 500 ms");
                        WAIT_UNTIL(count_sessions() == 0);
                        return false;
                }
                if (new_cpu_time >= cpu_time + 30 * MILLISECOND) {
                        cpu_time = new_cpu_time;
                        progress_at = now;
                }
        }
        return true;
}

Test(pool_limits, install_outlives_drain_timeout_while_using_cpu) {
        daemon_start("%s", "");
        WAIT_UNTIL(try_busy_install_check());
        finish_install();
}

static struct host *start_modern_call(const char *arguments) {
        struct host *host = host_start("%s", arguments);

        host_use_modern_protocol(host, "{}");
        host_start_call(host, "get_pid", "{'after':'never'}");
        return host;
}

static struct host *start_modern_list(const char *arguments) {
        struct host *host = host_start("%s", arguments);

        host_use_modern_protocol(host, "{}");
        host_request(host, "tools/list", "{}");
        return host;
}

static void kill_after_server_starts(struct host *host, size_t server_count) {
        mock_wait_for_server(server_count);
        host_kill(host);
        WAIT_UNTIL(count_leases() == 0);
}

Test(pool_limits, install_started_by_call_runs_exclusively_and_outlives_client) {
        const char *arguments = "--mode reuse --drain-timeout 30s -- mock_server --start-after go";
        struct host *first;
        pid_t server;

        daemon_start("%s", "");
        first = start_modern_call(arguments);
        server = mock_wait_for_server(1);
        start_modern_call(arguments);
        WAIT_UNTIL(count_sessions() == 2);
        host_kill(first);
        ASSERT_HOLDS_FOR(process_is_alive(server) && mock_list_servers().count == 1, 3 * SECOND);
}

Test(pool_limits, orphaned_install_is_closed_when_ready) {
        const char *arguments =
                "--spares 1 --idle-timeout 1ms --drain-timeout none -- mock_server --start-after go";

        daemon_start("%s", "");
        kill_after_server_starts(start_modern_call(arguments), 1);
        kill_after_server_starts(start_modern_list(format_string("%s another-command", arguments)), 2);
        ASSERT_HOLDS_FOR(count_alive(mock_list_servers()) == 2, 200 * MILLISECOND);
        file_touch("go");
        WAIT_UNTIL(count_sessions() == 0);
}

Test(pool_limits, hung_shared_install_is_closed_despite_reconnecting_clients) {
        const char *arguments = "--mode shared --drain-timeout 1s -- mock_server --start-after never";

        daemon_start("%s", "");
        for (int i = 0; i < 2; i++) {
                struct host *host = start_modern_list(arguments);

                WAIT_UNTIL(count_sessions_in(SESSION_SHARED) == 1);
                kill_after_server_starts(host, 1);
                /* Lets the broker take a CPU sample. */
                ASSERT_HOLDS_FOR(count_leases() == 0, 100 * MILLISECOND);
        }
        WAIT_UNTIL(count_sessions() == 0);
}

Test(pool_limits, slow_first_call_is_not_treated_as_install) {
        const char *arguments = "--spares 1 --drain-timeout 10m -- mock_server";
        struct host *first;

        daemon_start("%s", "");
        first = start_modern_call(arguments);
        WAIT_UNTIL(mock_log_count("never") == 1);
        start_modern_call(arguments);
        WAIT_UNTIL(mock_log_count("never") == 2);
        host_kill(first);
        WAIT_UNTIL_EXITED(mock_wait_for_server(1));
}

/*
 * Each client has a new command, and is killed 40 us later in its server's start than the one before. The
 * last is killed once its install has begun. Every install blocks on a lock until all clients are dead.
 */
Test(pool_limits, started_install_completes_regardless_of_client_kill_time) {
        constexpr int CLIENT_COUNT = 41;
        int lock_fd = open("install.lock", O_RDWR | O_CREAT | O_CLOEXEC, 0600);

        CHECK_SYSCALL(lock_fd >= 0 && flock(lock_fd, LOCK_EX) == 0);
        daemon_start("%s", "");
        script_write("server", "touch begun.$1; flock -s install.lock touch installed.$1; exec mock_server");
        for (int i = 0; i < CLIENT_COUNT; i++) {
                struct host *host =
                        host_start("--mode reuse --idle-timeout 1ms --drain-timeout 10m -- ./server %d", i);

                WAIT_UNTIL(count_leases() == 1);
                host_start_initialize(host, "{}");
                usleep((useconds_t)i * 40);
                if (i == CLIENT_COUNT - 1)
                        WAIT_UNTIL(file_exists(format_string("begun.%d", i)));
                process_signal(host->pid, SIGKILL);
                WAIT_UNTIL(count_leases() == 0);
        }
        ASSERT_HOLDS_FOR(count_sessions() > 0, KEEPER_GRACE_PERIOD + SECOND);
        close(lock_fd);
        WAIT_UNTIL(count_sessions() == 0);
        for (int i = 0; i < CLIENT_COUNT; i++)
                ASSERT_EQUAL(file_exists(format_string("installed.%d", i)),
                             file_exists(format_string("begun.%d", i)));
}

#define SHARED "--mode shared -- mock_server"

Test(pool_limits, repeated_checkouts_leak_no_descriptor) {
        pid_t broker = daemon_start_after("ulimit -n 256", "--threads 2");
        struct mcpool_target *target;
        int fd_count;

        CHECK_SYSCALL(mcpool_target_command(&target, (const char *[]){ "mock_server", nullptr }) ==
                      MCPOOL_OK);
        CHECK_SYSCALL(mcpool_target_set(target, "mode", "shared") == MCPOOL_OK);
        library_call_once(target, "counter");
        host_call_once(SHARED, "get_pid");
        WAIT_UNTIL(count_clients() == 0 && count_leases() == 0);
        fd_count = process_count_fds(broker);

        for (int i = 1; i <= 1000; i++) {
                ASSERT_TEXT(get_json_string(library_call_once(target, "counter"), "/content/0/text"),
                            format_string("%d", i + 1));
                if (i % 50 == 0)
                        host_call_once(SHARED, "get_pid");
        }
        mcpool_target_free(target);
        WAIT_UNTIL(process_count_fds(broker) <= fd_count);
}

/* Sends initialize. Returns nullptr on success, else the error message or the shim's stderr. */
static const char *try_to_connect(struct host *host) {
        json_object *response;

        host_start_initialize(host, "{}");
        response = host_read_message(host);
        if (!response)
                return process_wait(host->pid) != 0 ? process_read_stderr(host->pid) : "";
        return has_json_value(response, "/error") ? get_error_message(response) : nullptr;
}

Test(pool_limits, only_new_client_is_rejected_at_descriptor_limit) {
        struct host *hosts[256];
        const char *error_message = nullptr;
        size_t count = 0;

        daemon_start_after("ulimit -n 256", "--threads 2");
        while (!error_message && count < ARRAY_SIZE(hosts)) {
                hosts[count] = host_start(SHARED);
                error_message = try_to_connect(hosts[count++]);
        }
        CHECK_SYSCALL(error_message && count > 20);
        cr_assert(strstr(error_message, "descriptor") || strstr(error_message, "open files"), "%s",
                  error_message);

        host_send(hosts[0], INITIALIZED_LINE);
        ASSERT_EQUAL(get_response_number(host_call(hosts[0], "counter", "{}")), 1);
        for (size_t i = 1; i < count; i++)
                host_finish(hosts[i]);
        WAIT_UNTIL(count_clients() == 1);
        ASSERT_EQUAL(get_response_number(host_call_once(SHARED, "counter")), 2);
}

/* RLIMIT_NOFILE rises by one for each client, so each step of a checkout fails in turn. */
Test(pool_limits, descriptor_exhaustion_is_reported_at_every_checkout_step) {
        pid_t broker = daemon_start("%s", "");
        struct host *steady_host = host_connect("--eager -- mock_server"); /* fills gaps in the fd table */
        struct rlimit limit;

        CHECK_SYSCALL(prlimit(broker, RLIMIT_NOFILE, nullptr, &limit) == 0);
        for (limit.rlim_cur = 0; file_exists(format_string("/proc/%d/fd/%d", broker, (int)limit.rlim_cur));)
                limit.rlim_cur++;
        for (;; limit.rlim_cur++) {
                struct host *host;
                const char *error_message;

                CHECK_SYSCALL(prlimit(broker, RLIMIT_NOFILE, &limit, nullptr) == 0);
                host = host_start("--tenant %d " SHARED, (int)limit.rlim_cur); /* a new key has no backoff */
                error_message = try_to_connect(host);
                if (!error_message)
                        break;
                cr_assert(strstr(error_message, "out of file descriptors") ||
                                  strstr(error_message, "open files"),
                          "%s", error_message);
                host_finish(host);
                WAIT_UNTIL(count_clients() == 1 && count_sessions() == 1);
        }
        ASSERT_EQUAL(get_response_number(host_call(steady_host, "counter", "{}")), 1);
}
