#include "client/cli/monitor/report.h"

#include "client/cli/segment_map.h"
#include "common/error.h"
#include "common/proctree.h"

constexpr uint64_t MAX_MEMORY_SAMPLE_AGE = 5 * SECOND;

struct process_info read_process_info(uint32_t pid) {
        CLEANUP(buffer_deinit) struct buffer stat = {};
        struct process_info info = {};
        char path[32];

        snprintf(path, sizeof(path), "/proc/%u/stat", pid);
        if (buffer_read_file(&stat, AT_FDCWD, path, SIZE_MAX) < 0)
                return info;

        /* The format is "PID (NAME) STATE ...", where NAME may contain parentheses. */
        const char *name = strchr(buffer_to_string(&stat), '('), *end = name ? strrchr(name, ')') : nullptr;
        if (end && end[1] == ' ') {
                snprintf(info.name, sizeof(info.name), "%.*s", (int)(end - name - 1), name + 1);
                info.is_stopped = end[2] == 'T' || end[2] == 't';
        }
        return info;
}

bool report_has_same_broker(const struct report *report, const struct report *previous) {
        return previous && previous->pools && previous->snapshot.created_at == report->snapshot.created_at;
}

uint64_t report_get_age(const struct report *report, uint64_t created_at) {
        return report->snapshot.taken_at - MIN(created_at, report->snapshot.taken_at);
}

double report_get_rate(const struct report *report, const struct report *previous, uint64_t count) {
        return (double)count * SECOND / (double)MAX(report_get_age(report, previous->snapshot.taken_at), 1);
}

uint64_t report_get_idle_time(const struct report *report, const struct shared_session *session) {
        uint64_t age = report_get_age(report, MAX(session->idle_started_at, session->created_at));

        return session->in_flight_count ? TIMEOUT_INFINITE : age;
}

const struct shared_client *report_get_owner(const struct report *report, const struct record *record) {
        return &report->snapshot.clients[state_word_get_owner(record->state_word)];
}

static void count_session(struct report *report, const struct report *previous, uint32_t index) {
        const struct shared_session *session = &report->snapshot.sessions[index];
        struct session_report *measurement = &report->sessions[index];
        struct pool_report *pool = &report->pools[session->pool];
        unsigned state = state_word_get_state(session->record.state_word);

        if (previous && index < previous->snapshot.sessions_end &&
            previous->snapshot.sessions[index].keeper_pid == session->keeper_pid &&
            report_get_age(report, previous->sessions[index].measured_at) < MAX_MEMORY_SAMPLE_AGE) {
                measurement->memory = previous->sessions[index].memory;
                measurement->measured_at = previous->sessions[index].measured_at;
        } else if (session->keeper_pid) {
                measurement->memory = proctree_get_memory((pid_t)session->keeper_pid);
                measurement->measured_at = report->snapshot.taken_at;
        }
        pool->measured_count += measurement->memory > 0;
        pool->totals.session_count++;
        pool->totals.in_flight_count += session->in_flight_count;
        pool->totals.memory += measurement->memory;
        if (state == SESSION_SPARE || state == SESSION_IDLE || state == SESSION_HELD)
                pool->totals.memory_unleased += measurement->memory;
}

static void count_lease(struct report *report, const struct shared_lease *lease) {
        struct totals *totals = &report->pools[lease->pool].totals;
        bool is_parked = lease->status == LEASE_STATUS_PARKED;
        bool is_sharing = false;

        if (lease->status == LEASE_STATUS_BOUND && lease->session)
                is_sharing = ++report->sessions[lease->session].lease_count > 1;
        totals->lease_count++;
        totals->waiting_count += lease->status == LEASE_STATUS_WAITING;
        totals->parked_count += is_parked;
        totals->avoided_count += (is_parked || is_sharing) && !report->snapshot.pools[lease->pool].is_remote;
}

/* Returns the size of the pool's last parked server, else the mean of its running servers, else 0. */
static uint64_t get_own_server_size(const struct report *report, uint32_t index) {
        const struct pool_report *pool = &report->pools[index];
        uint64_t parked_size = report->snapshot.pools[index].parked_kib * KIB;

        return parked_size ?: pool->totals.memory / MAX(pool->measured_count, 1);
}

/* A lease that started parked never had a process, so another pool with the same name provides the size. */
static uint64_t estimate_server_size(const struct report *report, uint32_t index) {
        const struct shared_pool *pools = report->snapshot.pools;
        uint64_t size = get_own_server_size(report, index);

        for (uint32_t other = 1; size == 0 && other < report->snapshot.pools_end; other++)
                if (strcmp(pools[other].name, pools[index].name) == 0)
                        size = get_own_server_size(report, other);
        return size;
}

static void measure_rate(struct report *report, const struct report *previous, uint32_t index) {
        const struct shared_pool *pool = &report->snapshot.pools[index];
        uint64_t call_count = pool->call_count;

        if (index < previous->snapshot.pools_end &&
            previous->snapshot.pools[index].record.state_word == pool->record.state_word)
                call_count -= previous->snapshot.pools[index].call_count;
        report->pools[index].call_rate = report_get_rate(report, previous, call_count);
}

static void add_totals(struct totals *sum, const struct totals *part) {
        sum->session_count += part->session_count;
        sum->in_flight_count += part->in_flight_count;
        sum->lease_count += part->lease_count;
        sum->waiting_count += part->waiting_count;
        sum->parked_count += part->parked_count;
        sum->avoided_count += part->avoided_count;
        sum->unknown_size_count += part->unknown_size_count;
        sum->memory += part->memory;
        sum->memory_unleased += part->memory_unleased;
        sum->memory_saved += part->memory_saved;
}

static void compute_totals(struct report *report, const struct report *previous) {
        const struct snapshot *snapshot = &report->snapshot;

        for (uint32_t i = 1; i < snapshot->sessions_end; i++)
                if (record_is_used(&snapshot->sessions[i].record))
                        count_session(report, previous, i);
        for (uint32_t i = 1; i < snapshot->leases_end; i++)
                if (record_is_live(&snapshot->leases[i].record))
                        count_lease(report, &snapshot->leases[i]);
        for (uint32_t i = 0; i < snapshot->pools_end; i++) {
                struct totals *totals = &report->pools[i].totals;

                if (totals->avoided_count)
                        totals->memory_saved = totals->avoided_count * estimate_server_size(report, i);
                totals->unknown_size_count = totals->memory_saved ? 0 : totals->avoided_count;
                if (previous)
                        measure_rate(report, previous, i);
                add_totals(&report->total, totals);
        }
}

int report_collect(struct report *report, const struct endpoint *endpoint, const struct report *previous,
                   struct buffer *error_message) {
        CLEANUP(segment_unmapp) const struct segment *segment = nullptr;

        *report = (struct report){ .socket_path = endpoint->address.sun_path };
        int r = segment_map(&segment, endpoint, error_message);
        if (r < 0)
                return r;

        if (snapshot_take(&report->snapshot, segment) == 0) {
                report->pools = calloc(report->snapshot.pools_end, sizeof(*report->pools));
                report->sessions = calloc(report->snapshot.sessions_end, sizeof(*report->sessions));
        }
        if (!report->pools || !report->sessions) {
                report_deinit(report);
                return error_format(error_message, -ENOMEM, "%s", strerror(ENOMEM));
        }
        report->is_stopped = read_process_info(report->snapshot.broker_pid).is_stopped;
        compute_totals(report, report_has_same_broker(report, previous) ? previous : nullptr);
        return 0;
}

void report_deinit(struct report *report) {
        snapshot_deinit(&report->snapshot);
        free(report->pools);
        free(report->sessions);
        *report = (struct report){};
}
