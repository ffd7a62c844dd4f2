#pragma once

/* Runs a workload on groups of clients, and compares their metrics. */

#include "bench/load/client.h"

/* Times are nanoseconds; CPU time is per call. */
enum metric {
        METRIC_P50,
        METRIC_P99,
        METRIC_RATE,
        METRIC_BROKER_CPU,
        METRIC_TOTAL_CPU, /* of the load generator and its descendants; only if `counts_total_cpu` */
        METRIC_COUNT,
};

/* Clients of one target, each with one call in flight: one side of a comparison. */
struct group {
        const char *label;
        struct target target;
        unsigned client_count; /* 0 means 1 */
        unsigned tenant_count; /* clients are assigned to tenants round-robin; 0 for no tenant */
        bool counts_total_cpu;

        struct client *clients;
        double medians[METRIC_COUNT]; /* over the rounds of the last comparison */
};

/* Opening includes the handshake and a first call, so that every client has its session. */
void groups_open(struct group *groups, size_t group_count);
void groups_close(struct group *groups, size_t group_count);

/* Alternates between the groups in each round, so that a drift in the machine's speed affects all equally. */
void groups_compare(struct group *groups, size_t group_count, enum workload workload, uint64_t round_time);

/* Opens, compares and closes. */
void groups_measure(struct group *groups, size_t group_count, enum workload workload, uint64_t round_time);

/* Starts `echo` in HTTP mode, and returns its port. The server runs until the scenario ends. */
uint16_t start_http_echo_server(struct command echo);

/* Reports "SUBJECT, METRIC: GROUP" against the same metric of `baseline`. `target` limits their ratio. */
void group_report(const char *subject, const struct group *group, const struct group *baseline,
                  enum metric metric, double target);

/* Reports each group against groups[0], with no target. */
void groups_report(const char *subject, const struct group *groups, size_t group_count, enum metric metric);
