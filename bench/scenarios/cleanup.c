/* Measures the latency of cleanup, and its effect on the calls of other clients. */

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "bench/scenarios/scenarios.h"

constexpr uint64_t DELAY_BEFORE_KILL = 2 * MILLISECOND; /* lets every process block first */
constexpr uint64_t OBSERVER_CALL_INTERVAL = MILLISECOND;
constexpr uint64_t MIN_OBSERVER_DURATION = 500 * MILLISECOND;

/* The command of an echo server, and the FIFO to which it writes its events. */
struct event_reader {
        struct command server;
        int fd;
};

static struct event_reader create_event_reader(const char *name) {
        struct event_reader reader = { .server = get_echo_command(false) };

        CHECK_SYSCALL(mkfifo(name, 0600));
        reader.fd = CHECK_SYSCALL(open(name, O_RDWR | O_CLOEXEC));
        command_append(&reader.server, COMMAND("--events", name));
        return reader;
}

/* Waits for `count` events of `kind`, and returns the timestamp of the last one. */
static uint64_t wait_for_event(const struct event_reader *reader, enum event_kind kind, unsigned count) {
        struct event event = {};

        while (count > 0) {
                CHECK_SYSCALL(read(reader->fd, &event, sizeof(event)));
                count -= event.kind == kind;
        }
        return event.time;
}

static void hold_call(struct client *client, const struct target *target, const struct event_reader *reader) {
        client_connect(client, target);
        client_send_workload(client, WORKLOAD_HOLD);
        wait_for_event(reader, EVENT_HELD, 1);
}

static double measure_kill_to_event(pid_t client_pid, const struct event_reader *reader,
                                    enum event_kind kind) {
        sleep_until(get_monotonic_time() + DELAY_BEFORE_KILL);

        uint64_t start = get_monotonic_time();
        CHECK_SYSCALL(kill(client_pid, SIGKILL));

        uint64_t event_time = wait_for_event(reader, kind, 1);
        CHECK_SYSCALL(waitpid(client_pid, nullptr, 0));
        if (event_time < start)
                fail("the server's event precedes the kill of its client");
        return (double)(event_time - start);
}

/* Without a broker, the server only sees EOF. An idle process inherits the client's pipes and is killed. */
static double measure_direct_kill(const struct event_reader *reader) {
        struct command holder_command = get_echo_command(false);
        struct client client;

        hold_call(&client, &(struct target){ TRANSPORT_DIRECT, .server = reader->server }, reader);

        pid_t client_pid = process_start(&holder_command, client.input.fd, client.output_fd);
        client_release(&client);

        double time = measure_kill_to_event(client_pid, reader, EVENT_EOF);
        process_wait(client.pid);
        return time;
}

static double measure_shim_kill(const struct target *target, const struct event_reader *reader) {
        struct client client;

        hold_call(&client, target, reader);

        double time = measure_kill_to_event(client.pid, reader, EVENT_CANCELLED);
        client_release(&client);
        return time;
}

void scenario_cancel(void) {
        static const char *const modes[] = { "private", "shared" };
        struct event_reader direct_reader = create_event_reader("direct-events"),
                            pooled_reader = create_event_reader("pooled-events");
        struct broker broker = {};

        broker_start(&broker);
        for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
                CLEANUP(samples_deinit) struct samples direct = {}, brokered = {};
                struct target target = { TRANSPORT_SHIM, &broker, pooled_reader.server, .mode = modes[i] };

                for (unsigned round = 0; round < select_by_run_length(101, 21); round++) {
                        samples_add(&direct, measure_direct_kill(&direct_reader));
                        samples_add(&brokered, measure_shim_kill(&target, &pooled_reader));
                }
                report_measurement((struct measurement){
                        .label = format_string("kill -9 to the cancel upstream, p50: %s", modes[i]),
                        .value = samples_get_median(&brokered),
                        .baseline = samples_get_median(&direct),
                        .baseline_label = "EOF at a direct server",
                        .has_limit = true,
                        .limit = MILLISECOND,
                });
        }
        broker_stop(&broker);
}

/* Processes to kill at once: shims with a call in flight or, as the baseline, unconnected processes. */
struct client_set {
        struct group group;
        const struct event_reader *reader; /* nullptr for unconnected processes */
        atomic_bool is_reclaimed;          /* set when kill_clients() finishes */

        struct samples reclaim_times;
        struct samples observer_p99;
};

static void *kill_clients(void *context) {
        struct client_set *set = context;
        const struct group *group = &set->group;
        uint64_t start = get_monotonic_time();

        for (unsigned i = 0; i < group->client_count; i++)
                CHECK_SYSCALL(kill(group->clients[i].pid, SIGKILL));
        for (unsigned i = 0; i < group->client_count; i++)
                CHECK_SYSCALL(waitpid(group->clients[i].pid, nullptr, 0));
        if (set->reader) {
                wait_for_event(set->reader, EVENT_CANCELLED, group->client_count);
                WAIT_UNTIL(broker_count_records(group->target.broker).lease_count == 1); /* the observer's */
        }
        samples_add_elapsed(&set->reclaim_times, start);
        set->is_reclaimed = true;
        return nullptr;
}

static void start_clients(struct client_set *set) {
        struct group *group = &set->group;

        groups_open(group, 1);
        for (unsigned i = 0; set->reader && i < group->client_count; i++) {
                client_send_workload(&group->clients[i], WORKLOAD_HOLD);
                wait_for_event(set->reader, EVENT_HELD, 1);
        }
        set->is_reclaimed = false;
        wait_until_cpu_idle();
}

/* The observer is rate-limited. Otherwise its delayed calls would be under 1% of all, and not show in p99. */
static void measure_mass_kill(struct client_set *set, struct client *observer) {
        CLEANUP(samples_deinit) struct samples times = {};
        pthread_t kill_thread;

        start_clients(set);
        if (pthread_create(&kill_thread, nullptr, kill_clients, set) != 0)
                fail("cannot start a thread");
        for (uint64_t end = get_monotonic_time() + MIN_OBSERVER_DURATION;
             get_monotonic_time() < end || !set->is_reclaimed;) {
                samples_add(&times, client_call(observer, WORKLOAD_SMALL));
                sleep_until(observer->sent_at + OBSERVER_CALL_INTERVAL);
        }
        pthread_join(kill_thread, nullptr);
        samples_add(&set->observer_p99, samples_get_percentile(&times, 99));
        for (unsigned i = 0; i < set->group.client_count; i++)
                client_release(&set->group.clients[i]);
        free(set->group.clients);
}

static void report_mass_kill(const char *label, struct samples *clients, struct samples *unconnected,
                             double target) {
        report_measurement((struct measurement){
                .label = label,
                .value = samples_get_median(clients),
                .baseline = samples_get_median(unconnected),
                .baseline_label = "killing unconnected processes",
                .target_ratio = target,
        });
}

void scenario_reclaim(void) {
        struct event_reader reader = create_event_reader("events");
        struct broker broker = {};
        struct target target = { TRANSPORT_SHIM, &broker, reader.server, .mode = "shared" };
        unsigned client_count = select_by_run_length(1000, 200);
        struct client_set unconnected = { .group = { "unconnected", .client_count = client_count } };
        struct client_set clients = { .group = { "shim", target, .client_count = client_count },
                                      .reader = &reader };
        struct client observer;

        broker_start(&broker);
        client_measure_first_result(&observer, &target);
        for (unsigned round = 0; round < select_by_run_length(15, 1); round++) {
                measure_mass_kill(&unconnected, &observer);
                measure_mass_kill(&clients, &observer);
        }
        report_mass_kill(
                format_string("%s killed, an unaffected client's p99", format_count(client_count, "client")),
                &clients.observer_p99, &unconnected.observer_p99, 2);
        report_mass_kill(format_string("%s killed, time until all are reclaimed",
                                       format_count(client_count, "client")),
                         &clients.reclaim_times, &unconnected.reclaim_times, NO_TARGET);
        client_close(&observer);
        broker_stop(&broker);
}

void scenario_teardown(void) {
        CLEANUP(buffer_deinit) struct buffer output = {};
        char *remaining;

        CHECK_SYSCALL(mkdir("queue", 0700));
        process_run_and_capture(&COMMAND(get_build_path("bench/teardown"), "queue"), &output);

        const char *subject =
                format_count((unsigned)strtoul(buffer_to_string(&output), &remaining, 10), "queued teardown");
        double memory = strtod(remaining, &remaining), time = strtod(remaining, nullptr);
        if (time <= 0)
                fail("the teardown program printed: %s", buffer_to_string(&output));
        report_measurement((struct measurement){
                .label = format_string("%s, memory beyond the ids", subject),
                .unit = UNIT_BYTES,
                .value = memory,
                .has_limit = true,
                .limit = 2.5e6,
        });
        report_measurement(
                (struct measurement){ .label = format_string("%s, time to drain", subject), .value = time });
}
