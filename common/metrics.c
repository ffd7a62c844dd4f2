#include "common/metrics.h"

#include <inttypes.h>

#include "common/snapshot.h"

enum pool_gauge {
        POOL_KEYS,
        POOL_SESSIONS,
        POOL_CALLS_IN_FLIGHT,
        POOL_WAITING,
        POOL_PARKED,
        POOL_GAUGE_COUNT,
};

struct pool_series_set {
        struct {
                const char *name;
                uint64_t gauges[POOL_GAUGE_COUNT];
        } series[METRICS_MAX_POOL_NAMES + 1];
        size_t count;
};

static void write_header(struct buffer *out, const char *name, const char *type, const char *help) {
        buffer_printf(out, "# HELP mcpool_%s %s\n# TYPE mcpool_%s %s\n", name, help, name, type);
}

/* Writes a metric without labels. By Prometheus convention, the names of counters end in "_total". */
static void write_metric(struct buffer *out, const char *name, uint64_t value, const char *help) {
        write_header(out, name, strstr(name, "_total") ? "counter" : "gauge", help);
        buffer_printf(out, "mcpool_%s %" PRIu64 "\n", name, value);
}

static void write_sample(struct buffer *out, const char *name, const char *label, const char *text,
                         uint64_t value) {
        CLEANUP(buffer_deinit) struct buffer printable = {};

        buffer_append_printable(&printable, span_from_string(text));
        out->failed |= printable.failed;
        buffer_printf(out, "mcpool_%s{%s=\"", name, label);
        for (size_t i = 0; i < printable.size; i++) {
                if (printable.data[i] == '\\' || printable.data[i] == '"')
                        buffer_append(out, SPAN("\\"));
                buffer_append(out, (struct span){ &printable.data[i], 1 });
        }
        buffer_printf(out, "\"} %" PRIu64 "\n", value);
}

static void write_broker(struct buffer *out, const struct snapshot *snapshot) {
        write_header(out, "build_info", "gauge", "The version of mcpool that wrote these metrics.");
        write_sample(out, "build_info", "version", MCPOOL_VERSION, 1);
        write_header(out, "uptime_seconds", "gauge", "Time since the broker started.");
        buffer_printf(out, "mcpool_uptime_seconds %.3f\n",
                      (double)(snapshot->taken_at - snapshot->created_at) / SECOND);
        write_metric(out, "workers", snapshot->worker_count, "Worker threads.");
        write_metric(out, "clients", snapshot_count_clients(snapshot), "Connected clients.");
        write_metric(out, "max_sessions", snapshot->max_sessions, "The broker-wide session limit.");
        write_metric(out, "teardowns_waiting", snapshot->pending_teardown_count,
                     "Pending remote DELETEs and --on-stop commands.");
        write_metric(out, "teardowns_total", snapshot->completed_teardown_count, "Completed teardowns.");
        write_metric(out, "teardown_failures_total", snapshot->teardown_failure_count, "Failed teardowns.");
        write_metric(out, "log_lines_dropped_total", snapshot->dropped_log_line_count,
                     "Log lines dropped by the rate limit.");
}

static void write_counters(struct buffer *out, const struct shared_counters *counters) {
        write_metric(out, "checkouts_total", counters->checkout_count, "Leases created.");
        write_metric(out, "calls_total", counters->call_count, "Responses received from servers.");
        write_metric(out, "call_errors_total", counters->error_count, "Requests that the broker failed.");
        write_metric(out, "cancels_total", counters->cancel_count, "Requests cancelled.");
        write_metric(out, "starts_total", counters->start_count, "Sessions started.");
        write_metric(out, "starts_saved_total", counters->avoided_start_count,
                     "Leases served without starting a session.");
        write_metric(out, "wakes_total", counters->unpark_count, "Leases unparked by a request.");
        write_metric(out, "leases_reclaimed_total", counters->reclaimed_count,
                     "Open leases reclaimed from dead clients.");

        write_header(out, "sessions_closed_total", "counter", "Sessions closed, by reason.");
        for (unsigned reason = 0; reason < CLOSE_REASON_COUNT; reason++)
                write_sample(out, "sessions_closed_total", "reason", close_reason_get_name(reason),
                             counters->close_count[reason]);
}

static void write_latency(struct buffer *out, const struct shared_counters *counters) {
        uint64_t call_count = 0;

        write_header(out, "call_duration_seconds", "histogram", "Server response time.");
        for (unsigned bucket = 0; bucket < SEGMENT_LATENCY_BUCKETS; bucket++) {
                char bound[32] = "+Inf";

                if (latency_get_bound(bucket) != TIMEOUT_INFINITE)
                        snprintf(bound, sizeof(bound), "%.6f", (double)latency_get_bound(bucket) / SECOND);
                call_count += counters->latency[bucket];
                write_sample(out, "call_duration_seconds_bucket", "le", bound, call_count);
        }
        buffer_printf(out, "mcpool_call_duration_seconds_sum %.6f\n", (double)counters->latency_sum / SECOND);
        buffer_printf(out, "mcpool_call_duration_seconds_count %" PRIu64 "\n", call_count);
}

static void write_states(struct buffer *out, const struct snapshot *snapshot) {
        write_header(out, "sessions", "gauge", "Sessions, by state.");
        for (unsigned state = SESSION_FREE + 1; state < SESSION_STATE_COUNT; state++) {
                uint64_t count = 0;

                for (uint32_t i = 1; i < snapshot->sessions_end; i++)
                        count += state_word_get_state(snapshot->sessions[i].record.state_word) == state;
                write_sample(out, "sessions", "state", session_state_get_name(state), count);
        }

        write_header(out, "leases", "gauge", "Leases, by state.");
        for (enum lease_status state = 0; state <= LEASE_STATUS_PARKED; state++) {
                uint64_t count = 0;

                for (uint32_t i = 1; i < snapshot->leases_end; i++)
                        count += record_is_live(&snapshot->leases[i].record) &&
                                 snapshot->leases[i].status == state;
                write_sample(out, "leases", "state", lease_status_get_name(state), count);
        }
}

static uint64_t *get_gauges(struct pool_series_set *set, const char *name) {
        for (size_t i = 0; i < set->count; i++)
                if (strcmp(set->series[i].name, name) == 0)
                        return set->series[i].gauges;
        if (set->count >= METRICS_MAX_POOL_NAMES && strcmp(name, "(other)") != 0)
                return get_gauges(set, "(other)");
        set->series[set->count].name = name;
        return set->series[set->count++].gauges;
}

static void sum_pools(struct pool_series_set *set, const struct snapshot *snapshot) {
        const struct shared_pool *pools = snapshot->pools;

        for (uint32_t i = 1; i < snapshot->pools_end; i++)
                if (record_is_used(&pools[i].record))
                        get_gauges(set, pools[i].name)[POOL_KEYS]++;
        for (uint32_t i = 1; i < snapshot->sessions_end; i++) {
                const struct shared_session *session = &snapshot->sessions[i];

                if (!record_is_used(&pools[session->pool].record))
                        continue;
                uint64_t *gauges = get_gauges(set, pools[session->pool].name);
                gauges[POOL_SESSIONS]++;
                gauges[POOL_CALLS_IN_FLIGHT] += session->in_flight_count;
        }
        for (uint32_t i = 1; i < snapshot->leases_end; i++) {
                const struct shared_lease *lease = &snapshot->leases[i];

                if (!record_is_live(&lease->record) || !record_is_used(&pools[lease->pool].record))
                        continue;
                if (lease->status == LEASE_STATUS_WAITING)
                        get_gauges(set, pools[lease->pool].name)[POOL_WAITING]++;
                else if (lease->status == LEASE_STATUS_PARKED)
                        get_gauges(set, pools[lease->pool].name)[POOL_PARKED]++;
        }
}

/* Gauges only: pools are removed, so a counter summed over the pools of one name could decrease. */
static void write_pools(struct buffer *out, const struct snapshot *snapshot) {
        static const struct {
                char name[24];
                char help[56];
        } families[POOL_GAUGE_COUNT] = {
                [POOL_KEYS] = { "pool_keys", "Pools that have this name." },
                [POOL_SESSIONS] = { "pool_sessions", "Sessions, by pool name." },
                [POOL_CALLS_IN_FLIGHT] = { "pool_calls_in_flight", "In-flight requests, by pool name." },
                [POOL_WAITING] = { "pool_leases_waiting", "Leases that wait for a session, by pool name." },
                [POOL_PARKED] = { "pool_leases_parked", "Parked leases, by pool name." },
        };
        struct pool_series_set set = {};

        sum_pools(&set, snapshot);
        for (unsigned gauge = 0; gauge < POOL_GAUGE_COUNT; gauge++) {
                write_header(out, families[gauge].name, "gauge", families[gauge].help);
                for (size_t i = 0; i < set.count; i++)
                        write_sample(out, families[gauge].name, "pool", set.series[i].name,
                                     set.series[i].gauges[gauge]);
        }
}

void metrics_write(const struct segment *segment, struct buffer *out) {
        CLEANUP(snapshot_deinit) struct snapshot snapshot = {};

        if (snapshot_take(&snapshot, segment) < 0) {
                out->failed = true;
                return;
        }
        write_broker(out, &snapshot);
        write_counters(out, &snapshot.counters);
        write_latency(out, &snapshot.counters);
        write_states(out, &snapshot);
        write_pools(out, &snapshot);
}
