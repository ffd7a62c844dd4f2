#include "broker/upstream/dedicated.h"

#include "broker/mcp/framing.h"
#include "broker/upstream/stdio_base.h"

/* Delays the report of a closed pipe: the server is probably exiting, and a crash is hidden from its host. */
constexpr uint64_t EXIT_REPORT_TIMEOUT = SECOND;

/* After an exit that the shim handles, its keeper may have to wait for descendants that use the pipes. */
constexpr uint64_t TREE_EXIT_TIMEOUT = 2 * KEEPER_GRACE_PERIOD + SECOND;

struct dedicated_upstream {
        struct stdio_upstream stdio;
        const struct relay_events *events;
        size_t relayed_size; /* bytes of the first buffered line that are already relayed */
        bool is_opaque;
        bool is_eof_requested;       /* stdin is closed once the buffered bytes are written */
        bool is_exit_pending;        /* the server has exited, but the exit event has not been raised */
        bool is_closed_by_server[2]; /* indexed by enum relay_direction; cleared when reported */
};

#define DEDICATED_FROM(pointer, member) CONTAINER_OF(pointer, struct dedicated_upstream, stdio.member)

/* Relays the unsent part of `line`, the first buffered line. If `is_final`, removes it from the buffer. */
static void relay_line(struct dedicated_upstream *dedicated, const struct message *message, struct span line,
                       bool is_final) {
        struct span unsent = span_skip(line, dedicated->relayed_size);

        dedicated->relayed_size = is_final ? 0 : line.size;
        if (is_final)
                line_buffer_consume(&dedicated->stdio.stream.line_buffer, line.data + line.size);
        if (!dedicated->stdio.is_closing && (unsent.size || message))
                dedicated->events->on_output(&dedicated->stdio.upstream, message, unsent);
}

static void relay_unobservable(struct dedicated_upstream *dedicated, struct span line, const char *reason) {
        if (!dedicated->stdio.is_closing)
                dedicated->events->on_unobservable(&dedicated->stdio.upstream, reason);
        relay_line(dedicated, nullptr, line, true);
}

static void handle_line(struct dedicated_upstream *dedicated, struct span line, enum line_kind kind) {
        struct message message;

        if (kind == LINE_FOREIGN) {
                relay_unobservable(dedicated, line, "the server's output is not newline-delimited JSON");
        } else if (kind == LINE_TEXT && framing_is_log_line(line)) {
                process_log_stdout(&dedicated->stdio.process, span_trim(line));
                line_buffer_consume(&dedicated->stdio.stream.line_buffer, line.data + line.size);
        } else if (framing_parse_line(&message, line)) {
                if (dedicated->stdio.process.is_in_malformed_message && framing_mentions_jsonrpc(line))
                        process_set_in_malformed_message(&dedicated->stdio.process, false);
                relay_line(dedicated, &message, line, true);
        } else if (kind == LINE_TEXT || span_get_suffix(line, 1).data[0] != '\n') {
                relay_line(dedicated, nullptr, line, true); /* debug output, or truncated by an exit */
        } else {
                relay_unobservable(dedicated, line, "a line from the server is not one JSON value");
        }
}

static struct span get_buffered_output(const struct dedicated_upstream *dedicated) {
        return line_buffer_get_remaining(&dedicated->stdio.stream.line_buffer);
}

static enum line_kind classify_first_line(const struct dedicated_upstream *dedicated) {
        return dedicated->relayed_size ? LINE_JSON : framing_classify_line(get_buffered_output(dedicated));
}

static void handle_partial_line(struct dedicated_upstream *dedicated, struct span partial_line) {
        enum line_kind kind = classify_first_line(dedicated);

        if (dedicated->is_opaque)
                relay_line(dedicated, nullptr, partial_line, true);
        else if (kind == LINE_FOREIGN)
                handle_line(dedicated, partial_line, kind);
        else if (partial_line.size > LIMIT_MESSAGE_BYTES)
                relay_unobservable(dedicated, partial_line, "a line from the server is longer than 64 MiB");
        else if (kind == LINE_JSON && !dedicated->stdio.is_closing &&
                 dedicated->events->accepts_partial_line(&dedicated->stdio.upstream))
                relay_line(dedicated, nullptr, partial_line, false);
}

static void on_input(struct stream *stream) {
        struct dedicated_upstream *dedicated = DEDICATED_FROM(stream, stream);
        struct span line;

        while (!dedicated->is_opaque && line_buffer_find_line(&stream->line_buffer, &line)) {
                enum line_kind kind = classify_first_line(dedicated);

                if (kind == LINE_UNDECIDED)
                        return;
                handle_line(dedicated, line, kind);
        }
        if (get_buffered_output(dedicated).size)
                handle_partial_line(dedicated, get_buffered_output(dedicated));
}

/* No more output will be read, so an unclassified or unterminated line is handled as complete. */
static void handle_final_lines(struct dedicated_upstream *dedicated) {
        for (struct span line; get_buffered_output(dedicated).size;) {
                enum line_kind kind = classify_first_line(dedicated);

                if (!line_buffer_find_line(&dedicated->stdio.stream.line_buffer, &line))
                        line = get_buffered_output(dedicated);
                if (kind == LINE_UNDECIDED)
                        kind = span_trim(line).size ? LINE_TEXT : LINE_JSON;
                if (dedicated->is_opaque)
                        relay_line(dedicated, nullptr, line, true);
                else
                        handle_line(dedicated, line, kind);
        }
}

/* A launcher's child may keep reading stdin. The shim relays for it, but not the bytes buffered here. */
static bool has_input_for_descendant(const struct stdio_upstream *stdio) {
        return process_has_succeeded(&stdio->process) && stream_is_open_both_ways(&stdio->stream) &&
               stream_get_backlog(&stdio->stream) > 0;
}

static void report_pending_exit(struct dedicated_upstream *dedicated) {
        struct stdio_upstream *stdio = &dedicated->stdio;
        CLEANUP(buffer_deinit) struct buffer description = {};

        if (!dedicated->is_exit_pending || has_input_for_descendant(stdio))
                return;
        dedicated->is_exit_pending = false;
        handle_final_lines(dedicated);
        if (stdio->is_closing)
                return;
        stdio_format_exit(stdio, &description);

        struct server_exit exit = { .is_success = process_has_succeeded(&stdio->process),
                                    .was_signaled = stdio->process.was_signaled,
                                    .is_output_open = stdio->stream.input.fd >= 0,
                                    .description = buffer_to_string(&description) };
        dedicated->events->on_exited(&stdio->upstream, &exit);
}

/* Ends the wait for the tree if closing. Otherwise relays opaque output and reports closed pipes. */
static void on_timer(struct timer *timer) {
        struct dedicated_upstream *dedicated = DEDICATED_FROM(timer, timer);
        struct stdio_upstream *stdio = &dedicated->stdio;

        if (stdio->is_closing) {
                stdio_disconnect_keeper(stdio);
                return;
        }
        if (dedicated->is_opaque)
                on_input(&stdio->stream);
        for (enum relay_direction direction = 0; direction <= RELAY_TO_HOST; direction++) {
                if (dedicated->is_closed_by_server[direction] && !stdio->process.has_exited &&
                    !stdio->is_closing)
                        dedicated->events->on_half_closed(&stdio->upstream, direction);
                dedicated->is_closed_by_server[direction] = false;
        }
}

static void stop_server(struct stdio_upstream *stdio, int error) {
        stdio_stop_server(stdio, error);
        shim_connection_send(stdio->process.shim, SHIM_CLOSE_SERVER_INPUT);
}

static void handle_closed_pipe(struct dedicated_upstream *dedicated, enum relay_direction direction,
                               int error) {
        struct stdio_upstream *stdio = &dedicated->stdio;

        report_pending_exit(dedicated);
        if (stdio->is_closing)
                return;
        if (error && error != EPIPE && error != ECONNRESET) {
                stop_server(stdio, error);
                return;
        }
        dedicated->is_closed_by_server[direction] = true;
        timer_arm(&stdio->timer,
                  dedicated->is_opaque || dedicated->is_eof_requested ? 0 : EXIT_REPORT_TIMEOUT);
}

static void on_input_ended(struct stream *stream, int error) {
        handle_final_lines(DEDICATED_FROM(stream, stream));
        handle_closed_pipe(DEDICATED_FROM(stream, stream), RELAY_TO_HOST, error);
}

static void on_output_failed(struct stream *stream, int error) {
        handle_closed_pipe(DEDICATED_FROM(stream, stream), RELAY_TO_SERVER, error);
}

static void report_activity(struct dedicated_upstream *dedicated) {
        if (!dedicated->stdio.is_closing)
                dedicated->events->on_activity(&dedicated->stdio.upstream);
}

static void close_stdin_if_flushed(struct dedicated_upstream *dedicated) {
        struct stream *stream = &dedicated->stdio.stream;

        if (!dedicated->is_eof_requested || stream->output.fd < 0 || stream_get_backlog(stream) > 0)
                return;
        shim_connection_send(dedicated->stdio.process.shim, SHIM_CLOSE_SERVER_INPUT);
        stream_close_output(stream);
}

static void on_flushed(struct stream *stream) {
        close_stdin_if_flushed(DEDICATED_FROM(stream, stream));
        stdio_on_flushed(stream);
        report_activity(DEDICATED_FROM(stream, stream));
        report_pending_exit(DEDICATED_FROM(stream, stream));
}

static bool on_before_read(struct stream *stream) {
        report_activity(DEDICATED_FROM(stream, stream));
        return true;
}

static const struct stream_events stream_events = {
        .on_input = on_input,
        .on_input_ended = on_input_ended,
        .on_flushed = on_flushed,
        .on_output_failed = on_output_failed,
        .can_read = on_before_read,
};

static void on_exited(struct process *process) {
        struct dedicated_upstream *dedicated = DEDICATED_FROM(process, process);

        report_activity(dedicated);
        stdio_read_final_output(&dedicated->stdio);
        dedicated->is_exit_pending = true;
        report_pending_exit(dedicated);
}

static void on_tree_exited(struct process *process) {
        stream_close_output(&DEDICATED_FROM(process, process)->stdio.stream);
        report_pending_exit(DEDICATED_FROM(process, process));
        stdio_on_tree_exited(process);
}

static const struct process_events process_events = {
        .on_pipes_ready = stdio_on_pipes_ready,
        .on_exited = on_exited,
        .on_tree_exited = on_tree_exited,
};

static void close_upstream(struct upstream *upstream, enum upstream_close_mode mode) {
        struct stdio_upstream *stdio = &DEDICATED_FROM(upstream, upstream)->stdio;

        timer_disarm(&stdio->timer);
        if (mode != UPSTREAM_CLOSE_AFTER_EXIT && mode != UPSTREAM_CLOSE_HANDOVER)
                shim_connection_send(stdio->process.shim, SHIM_RELEASE_SERVER);
        stdio_close(upstream, mode);
        if (!stdio->has_tree_exited && mode == UPSTREAM_CLOSE_HANDOVER)
                stdio_disconnect_keeper(stdio);
        else if (!stdio->has_tree_exited && mode == UPSTREAM_CLOSE_AFTER_EXIT)
                timer_arm(&stdio->timer, TREE_EXIT_TIMEOUT);
}

static const struct upstream_ops ops = {
        .send = stdio_send,
        .cancel = stdio_send,
        .pause = stdio_pause,
        .close = close_upstream,
};

int dedicated_upstream_open(struct upstream **out, const struct upstream_request *request,
                            struct shim_connection *shim, const struct relay_events *events) {
        struct dedicated_upstream *dedicated = calloc(1, sizeof(*dedicated));

        if (!dedicated)
                return -ENOMEM;
        dedicated->events = events;
        stdio_init(&dedicated->stdio, request, &ops, &stream_events);
        timer_init(&dedicated->stdio.timer, request->loop, on_timer);
        process_launch_by_shim(&dedicated->stdio.process, &process_events, request->key, request->loop, shim);
        *out = &dedicated->stdio.upstream;
        return 0;
}

void dedicated_upstream_write(struct upstream *upstream, struct span bytes) {
        struct stdio_upstream *stdio = &DEDICATED_FROM(upstream, upstream)->stdio;

        stream_write_bytes(&stdio->stream, bytes);
        stdio_update_congestion(stdio);
}

void dedicated_upstream_set_opaque(struct upstream *upstream) {
        struct dedicated_upstream *dedicated = DEDICATED_FROM(upstream, upstream);

        /* An incomplete line that is buffered must be relayed without waiting for its end. */
        if (!dedicated->is_opaque && get_buffered_output(dedicated).size)
                timer_arm(&dedicated->stdio.timer, 0);
        dedicated->is_opaque = true;
}

void dedicated_upstream_close_direction(struct upstream *upstream, enum relay_direction direction) {
        struct dedicated_upstream *dedicated = DEDICATED_FROM(upstream, upstream);

        if (direction == RELAY_TO_HOST) {
                stream_close_input(&dedicated->stdio.stream);
                return;
        }
        dedicated->is_eof_requested = true;
        close_stdin_if_flushed(dedicated);
}

void dedicated_upstream_stop_server(struct upstream *upstream) {
        stop_server(&DEDICATED_FROM(upstream, upstream)->stdio, 0);
}

bool dedicated_upstream_is_idle(const struct upstream *upstream) {
        const struct stdio_upstream *stdio = &DEDICATED_FROM(upstream, upstream)->stdio;

        return stdio->process.control_fd >= 0 && !stdio->process.has_exited && stream_is_idle(&stdio->stream);
}
