#include "client/cli/monitor/view.h"

#include <inttypes.h>

#include "client/cli/monitor/format.h"
#include "client/cli/monitor/table.h"
#include "common/options.h"

static const struct column pool_columns[] = {
        { .heading = "POOL" },
        { .heading = "ID", .is_number = true, .drop_priority = 7 },
        { .heading = "MODE", .drop_priority = 3 },
        { .heading = "SESSIONS", .is_number = true },
        { .heading = "LEASES", .is_number = true, .drop_priority = 4 },
        { .heading = "PARKED", .is_number = true, .drop_priority = 6 },
        { .heading = "WAITING", .is_number = true, .drop_priority = 5 },
        { .heading = "CALLS/S", .is_number = true, .drop_priority = 1, .is_optional = true },
        { .heading = "CALLS", .is_number = true, .drop_priority = 8 },
        { .heading = "STARTS", .is_number = true, .drop_priority = 9 },
        { .heading = "SAVED", .is_number = true, .drop_priority = 10 },
        { .heading = "MEMORY", .is_number = true, .drop_priority = 2 },
};

static const struct column session_columns[] = {
        { .heading = "POOL" },
        { .heading = "ID", .is_number = true, .drop_priority = 9 },
        { .heading = "STATE" },
        { .heading = "PID", .is_number = true, .drop_priority = 3 },
        { .heading = "OWNER", .is_number = true, .drop_priority = 8 },
        { .heading = "HOST", .drop_priority = 4 },
        { .heading = "IN FLIGHT", .is_number = true, .drop_priority = 2 },
        { .heading = "CALLS", .is_number = true, .drop_priority = 7 },
        { .heading = "AGE", .is_number = true, .drop_priority = 5 },
        { .heading = "IDLE", .is_number = true, .drop_priority = 6 },
        { .heading = "MEMORY", .is_number = true, .drop_priority = 1 },
};

void render_summary(const struct report *report, struct buffer *out) {
        const struct snapshot *snapshot = &report->snapshot;
        const struct shared_counters *counters = &snapshot->counters;
        const struct totals *total = &report->total;

        buffer_printf(out, "Broker    %spid %u, up %s, at ", report->is_stopped ? "STOPPED, " : "",
                      snapshot->broker_pid, format_age(report_get_age(report, snapshot->created_at)).text);
        buffer_append_printable(out, span_from_string(report->socket_path));
        buffer_printf(out, "\nSessions  %u of at most %u\n", total->session_count, snapshot->max_sessions);
        buffer_printf(out, "Leases    %u: %u parked, %u waiting\n", total->lease_count, total->parked_count,
                      total->waiting_count);
        buffer_printf(out, "Calls     %u in flight, ", total->in_flight_count);
        buffer_printf(out, "%" PRIu64 " answered, %" PRIu64 " failed, %" PRIu64 " cancelled\n",
                      counters->call_count, counters->error_count, counters->cancel_count);
        buffer_printf(out, "Starts    %" PRIu64 " made, %" PRIu64 " saved\n", counters->start_count,
                      counters->avoided_start_count);
        buffer_printf(out, "Memory    %s in servers", format_bytes(total->memory).text);
        if (total->memory_unleased)
                buffer_printf(out, " (%s kept ready)", format_bytes(total->memory_unleased).text);
        if (total->memory_saved)
                buffer_printf(out, ", about %s saved", format_bytes(total->memory_saved).text);
        if (total->unknown_size_count)
                buffer_printf(out, ", %u of unknown size not running", total->unknown_size_count);
        buffer_append(out, SPAN("\n"));
        if (snapshot->pending_teardown_count || snapshot->teardown_failure_count)
                buffer_printf(out, "Teardown  %u waiting, %" PRIu64 " failed\n",
                              snapshot->pending_teardown_count, snapshot->teardown_failure_count);
}

static struct formatted_value format_memory(uint64_t memory) {
        return memory ? format_bytes(memory) : format_value("-");
}

static void add_pool_row(struct table *table, const struct report *report, uint32_t index, bool with_rates) {
        const struct shared_pool *pool = &report->snapshot.pools[index];
        const struct totals *totals = &report->pools[index].totals;
        double rate = report->pools[index].call_rate;
        uint64_t sort_key = UINT64_MAX - (uint64_t)MIN(rate * 10, UINT32_MAX); /* highest rate first */

        table_add_row(
                table, sort_key,
                (const char *[]){
                        pool->name, format_count(index).text, mode_get_name(pool->mode),
                        format_count(totals->session_count).text, format_count(totals->lease_count).text,
                        format_count(totals->parked_count).text, format_count(totals->waiting_count).text,
                        with_rates ? format_rate(rate).text : "", format_count(pool->call_count).text,
                        format_count(pool->start_count).text, format_count(pool->avoided_start_count).text,
                        format_memory(totals->memory).text });
}

void render_pools(const struct report *report, bool with_rates, size_t max_width, struct buffer *out) {
        CLEANUP(table_deinit) struct table table;

        table_init(&table, pool_columns, ARRAY_SIZE(pool_columns));
        for (uint32_t i = 1; i < report->snapshot.pools_end; i++)
                if (record_is_used(&report->snapshot.pools[i].record))
                        add_pool_row(&table, report, i, with_rates);
        table_render(&table, max_width, out);
}

void render_differences(const struct report *report, struct buffer *out) {
        for (uint32_t i = 1; i < report->snapshot.pools_end; i++) {
                const struct shared_pool *pool = &report->snapshot.pools[i];

                if (!pool->key_difference[0])
                        continue;
                buffer_printf(out, "Pool %u (", i);
                buffer_append_printable(out, span_from_string(pool->name));
                buffer_append(out, SPAN(") differs from an earlier one in: "));
                buffer_append_printable(out, span_from_string(pool->key_difference));
                buffer_append(out, SPAN("\n"));
        }
}

static struct formatted_value format_host(const struct shared_client *owner) {
        uint32_t pid = get_host_pid(owner);

        return pid ? format_value("%s[%u]", read_process_info(pid).name, pid) : format_value("-");
}

static void add_session_row(struct table *table, const struct report *report, uint32_t index) {
        const struct shared_session *session = &report->snapshot.sessions[index];
        const struct shared_pool *pool = &report->snapshot.pools[session->pool];
        const struct shared_client *owner = report_get_owner(report, &session->record);
        const char *state = session_state_get_name(state_word_get_state(session->record.state_word));
        uint64_t idle_time = report_get_idle_time(report, session);

        table_add_row(table, session->pool,
                      (const char *[]){ pool->name, format_count(session->pool).text, state,
                                        pool->is_remote ? "remote" : format_pid(session->pid).text,
                                        format_pid(owner->pid).text, format_host(owner).text,
                                        format_count(session->in_flight_count).text,
                                        format_count(session->call_count).text,
                                        format_age(report_get_age(report, session->created_at)).text,
                                        idle_time == TIMEOUT_INFINITE ? "-" : format_age(idle_time).text,
                                        format_memory(report->sessions[index].memory).text });
}

static void add_lease_row(struct table *table, const struct report *report,
                          const struct shared_lease *lease) {
        const struct shared_session *session = &report->snapshot.sessions[lease->session];
        const struct shared_client *owner = report_get_owner(report, &lease->record);
        bool is_bound = lease->status == LEASE_STATUS_BOUND;

        if (is_bound && state_word_get_state(session->record.state_word) != SESSION_SHARED)
                return;
        table_add_row(
                table, lease->pool,
                (const char *[]){ report->snapshot.pools[lease->pool].name, format_count(lease->pool).text,
                                  is_bound ? "sharing" : lease_status_get_name(lease->status),
                                  format_pid(is_bound ? session->pid : 0).text, format_pid(owner->pid).text,
                                  format_host(owner).text, "-", "-",
                                  format_age(report_get_age(report, lease->created_at)).text, "-", "-" });
}

void render_sessions(const struct report *report, size_t max_width, struct buffer *out) {
        const struct snapshot *snapshot = &report->snapshot;
        CLEANUP(table_deinit) struct table table;

        table_init(&table, session_columns, ARRAY_SIZE(session_columns));
        for (uint32_t i = 1; i < snapshot->sessions_end; i++)
                if (record_is_used(&snapshot->sessions[i].record))
                        add_session_row(&table, report, i);
        for (uint32_t i = 1; i < snapshot->leases_end; i++)
                if (record_is_live(&snapshot->leases[i].record))
                        add_lease_row(&table, report, &snapshot->leases[i]);
        table_render(&table, max_width, out);
}
