/* The pooled stdio transport: the broker starts the server, and exchanges validated JSON lines with it. */
#include <sys/ioctl.h>

#include "broker/base/log.h"
#include "broker/mcp/framing.h"
#include "broker/upstream/stdio_base.h"
#include "common/message_batch.h"

constexpr uint64_t MIN_POLL_INTERVAL = 10 * MILLISECOND;
constexpr uint64_t MAX_POLL_INTERVAL = SECOND;

struct pooled_upstream {
        struct stdio_upstream stdio; /* its timer polls the readiness of a first start */
        uint64_t started_at;
        bool begins_with_call;
        bool has_output;
};

#define POOLED_FROM(pointer, member) CONTAINER_OF(pointer, struct pooled_upstream, stdio.member)

/* The first call may produce no output for a long time, so reading from stdin then counts as ready. */
static bool is_ready(const struct pooled_upstream *pooled) {
        const struct stream *stream = &pooled->stdio.stream;
        int unread_size;

        return pooled->has_output ||
               (pooled->begins_with_call && ioctl(stream->output.fd, FIONREAD, &unread_size) == 0 &&
                (uint64_t)unread_size < stream->written_count);
}

static void mark_ready(struct stdio_upstream *stdio) {
        process_mark_ready(&stdio->process);
        if (stdio->process.is_first_start && !stdio->is_closing)
                stdio->upstream.events->on_ready(&stdio->upstream);
}

static void on_readiness_timer(struct timer *timer) {
        struct pooled_upstream *pooled = POOLED_FROM(timer, timer);
        uint64_t elapsed = get_monotonic_time() - pooled->started_at;

        if (is_ready(pooled))
                mark_ready(&pooled->stdio);
        else if (pooled->stdio.process.launch)
                timer_arm(timer, MIN(MIN_POLL_INTERVAL + elapsed / 10, MAX_POLL_INTERVAL));
}

static void deliver_message(struct pooled_upstream *pooled, const struct message *message) {
        struct stdio_upstream *stdio = &pooled->stdio;

        if (!pooled->has_output)
                mark_ready(stdio);
        pooled->has_output = true;
        if (!stdio->is_closing)
                stdio->upstream.events->on_message(&stdio->upstream, message, 0);
}

static void fail_request(struct stdio_upstream *stdio, struct span id, const char *error_message) {
        uint64_t request_id = upstream_parse_request_id(id);

        if (!stdio->is_closing && request_id)
                stdio->upstream.events->on_request_failed(&stdio->upstream, request_id, error_message);
}

/* Text that resembles a message may contain a tool's result, so only its size is logged. */
static void drop_malformed_line(struct stdio_upstream *stdio, struct span text, const struct message *message,
                                const struct parse_error *error) {
        bool is_message = framing_mentions_jsonrpc(text);
        char error_message[160];

        if (is_message || framing_classify_line(text) == LINE_JSON) {
                process_set_in_malformed_message(&stdio->process, true);
                log_warning(stdio->process.key->name,
                            "dropped a malformed message of %zu bytes: %s, at byte %zu", text.size,
                            error->description, error->offset);
        } else {
                process_log_stdout(&stdio->process, text);
        }
        snprintf(error_message, sizeof(error_message), "malformed server response: %s", error->description);
        if (is_message && !message->method_name.size)
                fail_request(stdio, message->id, error_message);
}

static void deliver_batch(struct pooled_upstream *pooled, struct span batch) {
        struct json_cursor cursor = json_enter(batch);
        struct parse_error error;
        struct message message;

        for (struct span element; json_next_element(&cursor, &element);) {
                if (message_parse_batch_element(&message, element, BATCH_LENIENT, &error))
                        deliver_message(pooled, &message);
                else
                        drop_malformed_line(&pooled->stdio, element, &message, &error);
        }
}

static void on_line(struct stream *stream, struct span line) {
        struct pooled_upstream *pooled = POOLED_FROM(stream, stream);
        struct message message;
        struct parse_error error;

        if (!message_parse_lenient(&message, line, &error)) {
                /* An unterminated line means that the server died, so its exit status fails the request. */
                if (stream_is_line_terminated(stream))
                        drop_malformed_line(&pooled->stdio, line, &message, &error);
        } else if (message.kind == MESSAGE_BATCH) {
                deliver_batch(pooled, line);
        } else {
                process_set_in_malformed_message(&pooled->stdio.process, false);
                deliver_message(pooled, &message);
        }
}

static void on_oversize(struct stream *stream, struct span id, bool is_response) {
        struct stdio_upstream *stdio = &POOLED_FROM(stream, stream)->stdio;

        log_warning(stdio->process.key->name, "dropped a message of over %zu MiB", LIMIT_MESSAGE_BYTES / MIB);
        if (is_response)
                fail_request(stdio, id, "the server's response exceeds the limit of 64 MiB");
}

/* The server is probably exiting. on_exited() reports the failure, with the exit status. */
static void on_stream_failed(struct stream *stream, int error) {
        stdio_stop_server(&POOLED_FROM(stream, stream)->stdio, error);
}

static const struct stream_events stream_events = {
        .on_line = on_line,
        .on_oversize = on_oversize,
        .on_input_ended = on_stream_failed,
        .on_flushed = stdio_on_flushed,
        .on_output_failed = on_stream_failed,
};

static void on_pipes_ready(struct process *process, int stdin_fd, int stdout_fd) {
        struct pooled_upstream *pooled = POOLED_FROM(process, process);

        pooled->started_at = get_monotonic_time();
        if (pooled->begins_with_call && process->is_first_start)
                timer_arm(&pooled->stdio.timer, MIN_POLL_INTERVAL);
        stdio_on_pipes_ready(process, stdin_fd, stdout_fd);
}

static void on_stderr(struct process *process, struct span text) {
        struct upstream *upstream = &POOLED_FROM(process, process)->stdio.upstream;

        upstream->events->on_stderr(upstream, text);
}

static void on_exited(struct process *process) {
        struct pooled_upstream *pooled = POOLED_FROM(process, process);
        struct stdio_upstream *stdio = &pooled->stdio;
        CLEANUP(buffer_deinit) struct buffer description = {};

        stdio_read_final_output(stdio);
        if (stdio->is_closing)
                return;
        stdio_format_exit(stdio, &description);
        stdio->upstream.events->on_failed(
                &stdio->upstream, pooled->has_output ? UPSTREAM_CONNECTION_FAILED : UPSTREAM_NEVER_STARTED,
                buffer_to_string(&description));
}

static const struct process_events process_events = {
        .on_pipes_ready = on_pipes_ready,
        .on_started = stdio_on_started,
        .on_stderr = on_stderr,
        .on_exited = on_exited,
        .on_tree_exited = stdio_on_tree_exited,
};

static bool is_server_alive(struct upstream *upstream) {
        const struct stdio_upstream *stdio = &POOLED_FROM(upstream, upstream)->stdio;

        return !stdio->process.has_exited && !stdio->stream.output_error &&
               !fd_is_ready(stdio->stream.input.fd, POLLHUP);
}

static bool is_first_start_pending(struct upstream *upstream) {
        const struct pooled_upstream *pooled = POOLED_FROM(upstream, upstream);

        return pooled->stdio.process.is_first_start && !is_ready(pooled);
}

static const struct upstream_ops ops = {
        .send = stdio_send,
        .cancel = stdio_send,
        .pause = stdio_pause,
        .is_alive = is_server_alive,
        .is_first_start_pending = is_first_start_pending,
        .close = stdio_close,
};

int stdio_upstream_open(struct upstream **out, const struct upstream_request *request) {
        struct pooled_upstream *pooled = calloc(1, sizeof(*pooled));

        if (!pooled)
                return -ENOMEM;

        struct stdio_upstream *stdio = &pooled->stdio;
        stdio_init(stdio, request, &ops, &stream_events);
        timer_init(&stdio->timer, request->loop, on_readiness_timer);
        pooled->begins_with_call = request->purpose == UPSTREAM_FOR_CALL;

        struct spec spec = *request->spec; /* a shallow copy that owns nothing */
        spec.settings = *request->settings;

        /* A spare's readiness is unknown, so it takes no start slot. Its pool limits the number of spares. */
        const struct digest *command =
                request->purpose == UPSTREAM_FOR_SPARE ? nullptr : &request->key->command;
        struct launch_request launch = { .loop = request->loop, .spec = &spec, .command = command };
        int r = process_launch(&stdio->process, &process_events, request->key, &launch,
                               request->keeps_detached);
        if (r < 0) {
                free(pooled);
                return r;
        }
        *out = &stdio->upstream;
        return 0;
}
