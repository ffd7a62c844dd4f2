#include "bench/load/group.h"

#include <sys/epoll.h>

#include "bench/load/report.h"
#include "bench/load/samples.h"
#include "bench/load/settings.h"

/* Clients connect in batches, to stay within the broker's listen backlog and timeouts. */
constexpr unsigned OPEN_BATCH_SIZE = 64;

static void open_client_batch(struct group *group, unsigned first, unsigned end) {
        for (unsigned i = first; i < end; i++) {
                struct target target = group->target;

                if (group->tenant_count)
                        target.tenant = format_string("tenant-%u", i % group->tenant_count);
                client_open(&group->clients[i], &target);
                client_begin_handshake(&group->clients[i]);
        }
        for (unsigned i = first; i < end; i++) {
                client_finish_handshake(&group->clients[i]);
                client_send_workload(&group->clients[i], WORKLOAD_SMALL);
        }
        for (unsigned i = first; i < end; i++)
                client_wait_for_response(&group->clients[i]);
}

void groups_open(struct group *groups, size_t group_count) {
        for (struct group *group = groups; group < groups + group_count; group++) {
                group->client_count = MAX(group->client_count, 1);
                group->clients = allocate_or_fail(group->client_count, sizeof(*group->clients));
                for (unsigned first = 0; first < group->client_count; first += OPEN_BATCH_SIZE) {
                        report_progress("%s: %u of %u connected", group->label, first, group->client_count);
                        open_client_batch(group, first, MIN(first + OPEN_BATCH_SIZE, group->client_count));
                }
        }
}

void groups_close(struct group *groups, size_t group_count) {
        for (struct group *group = groups; group < groups + group_count; group++) {
                report_progress("%s: closing", group->label);
                for (unsigned i = 0; i < group->client_count; i++) /* so that their processes exit together */
                        group->clients[i].output_fd = fd_close(group->clients[i].output_fd);
                for (unsigned i = 0; i < group->client_count; i++)
                        client_close(&group->clients[i]);
                free(group->clients);
                group->clients = nullptr;
        }
}

/* A single client blocks in read(), as a simple host does. */
static void run_single_client(struct client *client, enum workload workload, uint64_t end,
                              struct samples *times) {
        do
                samples_add(times, client_call(client, workload));
        while (client->responded_at < end);
}

static int watch_clients(const struct group *group) {
        int epoll_fd = CHECK_SYSCALL(epoll_create1(EPOLL_CLOEXEC));

        for (unsigned i = 0; i < group->client_count; i++) {
                struct epoll_event event = { .events = EPOLLIN, .data.ptr = &group->clients[i] };

                CHECK_SYSCALL(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, client_get_fd(&group->clients[i]), &event));
        }
        return epoll_fd;
}

static void run_concurrent_clients(struct group *group, int epoll_fd, enum workload workload, uint64_t end,
                                   struct samples *times) {
        for (unsigned i = 0; i < group->client_count; i++)
                client_send_workload(&group->clients[i], workload);

        for (unsigned active_count = group->client_count; active_count > 0;) {
                struct epoll_event ready[256];
                int ready_count = CHECK_SYSCALL(epoll_wait(epoll_fd, ready, ARRAY_SIZE(ready), -1));

                for (int i = 0; i < ready_count; i++) {
                        struct client *client = ready[i].data.ptr;

                        if (!client_receive(client))
                                continue;
                        samples_add(times, (double)(client->responded_at - client->sent_at));
                        if (client->responded_at < end)
                                client_send_workload(client, workload);
                        else
                                active_count--;
                }
        }
}

static double get_broker_cpu_time(const struct group *group) {
        return group->target.broker ? process_get_cpu_time(group->target.broker->pid) : 0;
}

static double get_total_cpu_time(const struct group *group) {
        return group->counts_total_cpu ? get_descendants_cpu_time(getpid()) + process_get_cpu_time(getpid())
                                       : 0;
}

static void run_round(struct group *group, enum workload workload, uint64_t duration,
                      double metrics[METRIC_COUNT]) {
        CLEANUP(samples_deinit) struct samples times = {};
        CLEANUP(fd_closep) int epoll_fd = group->client_count > 1 ? watch_clients(group) : -1;
        double total_cpu = get_total_cpu_time(group), broker_cpu = get_broker_cpu_time(group);
        uint64_t start = get_monotonic_time();

        if (group->client_count > 1)
                run_concurrent_clients(group, epoll_fd, workload, start + duration, &times);
        else
                run_single_client(group->clients, workload, start + duration, &times);

        double call_count = (double)samples_get_count(&times);
        metrics[METRIC_RATE] = call_count * SECOND / (double)(get_monotonic_time() - start);
        metrics[METRIC_BROKER_CPU] = (get_broker_cpu_time(group) - broker_cpu) / call_count;
        metrics[METRIC_TOTAL_CPU] = (get_total_cpu_time(group) - total_cpu) / call_count;
        metrics[METRIC_P50] = samples_get_median(&times);
        metrics[METRIC_P99] = samples_get_percentile(&times, 99);
}

void groups_compare(struct group *groups, size_t group_count, enum workload workload, uint64_t round_time) {
        struct samples(*rounds)[METRIC_COUNT] = allocate_or_fail(group_count, sizeof(*rounds));
        unsigned round_count = select_by_run_length(7, 3);

        /* Round 0 only warms up. */
        for (unsigned round = 0; round <= round_count; round++) {
                for (size_t i = 0; i < group_count; i++) {
                        double metrics[METRIC_COUNT];

                        report_progress("%s, %s: round %u of %u", groups[i].label,
                                        workload_get_label(workload), round, round_count);
                        run_round(&groups[i], workload, round_time / select_by_run_length(1, 3), metrics);
                        for (size_t metric = 0; round > 0 && metric < METRIC_COUNT; metric++)
                                samples_add(&rounds[i][metric], metrics[metric]);
                }
        }
        for (size_t i = 0; i < group_count; i++) {
                for (size_t metric = 0; metric < METRIC_COUNT; metric++) {
                        groups[i].medians[metric] = samples_get_median(&rounds[i][metric]);
                        samples_deinit(&rounds[i][metric]);
                }
        }
        free(rounds);
}

void groups_measure(struct group *groups, size_t group_count, enum workload workload, uint64_t round_time) {
        groups_open(groups, group_count);
        groups_compare(groups, group_count, workload, round_time);
        groups_close(groups, group_count);
}

uint16_t start_http_echo_server(struct command echo) {
        uint16_t port = loopback_find_free_port();

        command_append(&echo, COMMAND("--http", format_string("%u", port)));
        process_start_listening(&echo, port);
        return port;
}

void group_report(const char *subject, const struct group *group, const struct group *baseline,
                  enum metric metric, double target) {
        static const char *const names[METRIC_COUNT] = {
                [METRIC_P50] = "p50",
                [METRIC_P99] = "p99",
                [METRIC_RATE] = "calls/s",
                [METRIC_BROKER_CPU] = "broker CPU per call",
                [METRIC_TOTAL_CPU] = "all CPU per call",
        };

        report_measurement((struct measurement){
                .label = format_string("%s, %s: %s", subject, names[metric], group->label),
                .unit = metric == METRIC_RATE ? UNIT_RATE : UNIT_TIME,
                .value = group->medians[metric],
                .baseline = baseline->medians[metric],
                .baseline_label = baseline->label,
                .target_ratio = target,
        });
}

void groups_report(const char *subject, const struct group *groups, size_t group_count, enum metric metric) {
        for (size_t i = 1; i < group_count; i++)
                group_report(subject, &groups[i], &groups[0], metric, NO_TARGET);
}
