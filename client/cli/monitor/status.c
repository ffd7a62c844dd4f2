/* `mcpool status` and `mcpool metrics`. They read the shared segment, and never start a broker. */

#include <inttypes.h>
#include <sys/ioctl.h>

#include "client/cli/arguments.h"
#include "client/cli/monitor/table.h"
#include "client/cli/monitor/view.h"
#include "client/cli/segment_map.h"
#include "common/json.h"
#include "common/metrics.h"

/* Starts an object member, or an array element if `key` is nullptr. */
static void write_key(struct buffer *out, const char *key) {
        if (out->size && !strchr("{[", out->data[out->size - 1]))
                buffer_append(out, SPAN(","));
        if (key)
                buffer_printf(out, "\"%s\":", key);
}

static void write_raw(struct buffer *out, const char *key, const char *json) {
        write_key(out, key);
        buffer_append(out, span_from_string(json));
}

static void write_count(struct buffer *out, const char *key, uint64_t count) {
        write_key(out, key);
        buffer_printf(out, "%" PRIu64, count);
}

static void write_count_or_null(struct buffer *out, const char *key, uint64_t value) {
        if (value)
                write_count(out, key, value);
        else
                write_raw(out, key, "null");
}

static void write_bool(struct buffer *out, const char *key, bool flag) {
        write_raw(out, key, flag ? "true" : "false");
}

static void write_seconds(struct buffer *out, const char *key, uint64_t duration) {
        write_key(out, key);
        if (duration == TIMEOUT_INFINITE)
                buffer_append(out, SPAN("null"));
        else
                buffer_printf(out, "%" PRIu64 ".%03" PRIu64, duration / SECOND,
                              duration % SECOND / MILLISECOND);
}

/* Escapes `text` so that it is printable even after decoding, as by `jq -r`. Writes null if it is empty. */
static void write_string(struct buffer *out, const char *key, const char *text) {
        CLEANUP(buffer_deinit) struct buffer printable = {};

        buffer_append_printable(&printable, span_from_string(text));
        out->failed |= printable.failed;
        write_key(out, key);
        if (printable.size)
                json_encode_string(out, buffer_to_span(&printable));
        else
                buffer_append(out, SPAN("null"));
}

static void write_common_totals(struct buffer *out, const struct totals *totals) {
        write_count(out, "sessions", totals->session_count);
        write_count(out, "in_flight", totals->in_flight_count);
        write_count(out, "leases", totals->lease_count);
        write_count(out, "waiting", totals->waiting_count);
        write_count(out, "parked", totals->parked_count);
        write_count(out, "processes_avoided", totals->avoided_count);
        write_count(out, "memory_bytes", totals->memory);
        write_count(out, "memory_unleased_bytes", totals->memory_unleased);
        write_count(out, "memory_saved_bytes", totals->memory_saved);
}

static void write_global_totals(struct buffer *out, const struct report *report) {
        const struct snapshot *snapshot = &report->snapshot;
        const struct shared_counters *counters = &snapshot->counters;

        write_raw(out, "totals", "{");
        write_count(out, "clients", snapshot_count_clients(snapshot));
        write_common_totals(out, &report->total);
        write_count(out, "checkouts", counters->checkout_count);
        write_count(out, "calls", counters->call_count);
        write_count(out, "errors", counters->error_count);
        write_count(out, "cancels", counters->cancel_count);
        write_count(out, "starts", counters->start_count);
        write_count(out, "starts_saved", counters->avoided_start_count);
        write_count(out, "wakes", counters->unpark_count);
        write_count(out, "reclaimed", counters->reclaimed_count);
        write_count(out, "teardowns_waiting", snapshot->pending_teardown_count);
        write_count(out, "teardowns_done", snapshot->completed_teardown_count);
        write_count(out, "teardown_failures", snapshot->teardown_failure_count);
        write_count(out, "log_lines_dropped", snapshot->dropped_log_line_count);
        write_raw(out, "closes", "{");
        for (unsigned reason = 0; reason < CLOSE_REASON_COUNT; reason++)
                write_count(out, close_reason_get_name(reason), counters->close_count[reason]);
        buffer_append(out, SPAN("}}"));
}

static void write_pool(struct buffer *out, const struct report *report, uint32_t index) {
        const struct shared_pool *pool = &report->snapshot.pools[index];

        write_raw(out, nullptr, "{");
        write_count(out, "id", index);
        write_string(out, "name", pool->name);
        write_string(out, "mode", mode_get_name(pool->mode));
        write_bool(out, "remote", pool->is_remote);
        write_string(out, "differs", pool->key_difference);
        write_count(out, "calls", pool->call_count);
        write_count(out, "starts", pool->start_count);
        write_count(out, "starts_saved", pool->avoided_start_count);
        write_common_totals(out, &report->pools[index].totals);
        buffer_append(out, SPAN("}"));
}

static void write_owner(struct buffer *out, const struct shared_client *owner) {
        uint32_t host_pid = get_host_pid(owner);

        write_count_or_null(out, "owner_pid", owner->pid);
        write_count_or_null(out, "host_pid", host_pid);
        write_string(out, "host", read_process_info(host_pid).name);
}

static void write_session(struct buffer *out, const struct report *report, uint32_t index) {
        const struct shared_session *session = &report->snapshot.sessions[index];

        write_raw(out, nullptr, "{");
        write_count(out, "id", index);
        write_count(out, "pool", session->pool);
        write_string(out, "name", report->snapshot.pools[session->pool].name);
        write_string(out, "state", session_state_get_name(state_word_get_state(session->record.state_word)));
        write_count_or_null(out, "pid", session->pid);
        write_count_or_null(out, "keeper_pid", session->keeper_pid);
        write_owner(out, report_get_owner(report, &session->record));
        write_string(out, "era", era_get_name(session->era));
        write_bool(out, "ready", session->is_ready);
        write_bool(out, "scoped", session->is_scoped);
        write_bool(out, "holds_state", session->is_stateful);
        write_count(out, "leases", report->sessions[index].lease_count);
        write_count(out, "in_flight", session->in_flight_count);
        write_count(out, "calls", session->call_count);
        write_seconds(out, "age_seconds", report_get_age(report, session->created_at));
        write_seconds(out, "idle_seconds", report_get_idle_time(report, session));
        write_count_or_null(out, "memory_bytes", report->sessions[index].memory);
        buffer_append(out, SPAN("}"));
}

static void write_lease(struct buffer *out, const struct report *report, const struct shared_lease *lease) {
        write_raw(out, nullptr, "{");
        write_count(out, "pool", lease->pool);
        write_string(out, "name", report->snapshot.pools[lease->pool].name);
        write_string(out, "state", lease_status_get_name(lease->status));
        write_count_or_null(out, "session", lease->session);
        write_owner(out, report_get_owner(report, &lease->record));
        write_seconds(out, "age_seconds", report_get_age(report, lease->created_at));
        buffer_append(out, SPAN("}"));
}

static void render_json(const struct report *report, struct buffer *out) {
        const struct snapshot *snapshot = &report->snapshot;

        buffer_append(out, SPAN("{\"broker\":{"));
        write_count(out, "pid", snapshot->broker_pid);
        write_string(out, "socket", report->socket_path);
        write_bool(out, "stopped", report->is_stopped);
        write_seconds(out, "uptime_seconds", report_get_age(report, snapshot->created_at));
        write_count(out, "workers", snapshot->worker_count);
        write_count(out, "max_sessions", snapshot->max_sessions);
        buffer_append(out, SPAN("}"));
        write_global_totals(out, report);

        write_raw(out, "pools", "[");
        for (uint32_t i = 1; i < snapshot->pools_end; i++)
                if (record_is_used(&snapshot->pools[i].record))
                        write_pool(out, report, i);
        buffer_append(out, SPAN("]"));

        write_raw(out, "sessions", "[");
        for (uint32_t i = 1; i < snapshot->sessions_end; i++)
                if (record_is_used(&snapshot->sessions[i].record))
                        write_session(out, report, i);
        buffer_append(out, SPAN("]"));

        write_raw(out, "leases", "[");
        for (uint32_t i = 1; i < snapshot->leases_end; i++)
                if (record_is_live(&snapshot->leases[i].record))
                        write_lease(out, report, &snapshot->leases[i]);
        buffer_append(out, SPAN("]}\n"));
}

/* Tables are fitted to a terminal. A file or a pipe gets every column. */
static size_t get_output_width(void) {
        struct winsize window;

        return ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col
                                                                               : TABLE_ANY_WIDTH;
}

static void append_paragraph(struct buffer *out, struct buffer *paragraph) {
        out->failed |= paragraph->failed;
        if (paragraph->size)
                buffer_printf(out, "\n%s", buffer_to_string(paragraph));
        buffer_clear(paragraph);
}

static void render_text(const struct report *report, struct buffer *out) {
        CLEANUP(buffer_deinit) struct buffer paragraph = {};

        render_summary(report, out);
        render_pools(report, false, get_output_width(), &paragraph);
        append_paragraph(out, &paragraph);
        render_differences(report, &paragraph);
        append_paragraph(out, &paragraph);
        render_sessions(report, get_output_width(), &paragraph);
        append_paragraph(out, &paragraph);
}

static int execute_status(const struct parsed_arguments *arguments) {
        CLEANUP(report_deinit) struct report report = {};
        CLEANUP(buffer_deinit) struct buffer text = {};
        int r = report_collect(&report, &arguments->endpoint, nullptr, &text);

        if (r < 0)
                return cli_fail_monitor(r, &text);
        (arguments->has_flag ? render_json : render_text)(&report, &text);
        return cli_print_buffer(&text);
}

static int execute_metrics(const struct parsed_arguments *arguments) {
        CLEANUP(segment_unmapp) const struct segment *segment = nullptr;
        CLEANUP(buffer_deinit) struct buffer text = {};
        int r = segment_map(&segment, &arguments->endpoint, &text);

        if (r < 0)
                return cli_fail_monitor(r, &text);
        metrics_write(segment, &text);
        return cli_print_buffer(&text);
}

const struct command_spec status_command = {
        .name = "status",
        .kind = COMMAND_BROKER,
        .flag = "json",
        .execute = execute_status,
        .help = "[OPTION...]\n\n"
                "Show the broker's pools, sessions and leases, and the server starts and memory it has "
                "saved.\n"
                "This command reads shared memory, so it works even if the broker is unresponsive.\n",
        .flag_help = "  --json          print one JSON object\n",
        .examples = "  mcpool status --json | jq '.sessions[] | {name, pid, memory_bytes}'\n",
};

const struct command_spec metrics_command = {
        .name = "metrics",
        .kind = COMMAND_BROKER,
        .execute = execute_metrics,
        .help = "[OPTION...]\n\nPrint the counters, gauges and latency histogram in Prometheus text "
                "format.\n",
        .examples = "  mcpool metrics | grep sessions_closed\n",
};
