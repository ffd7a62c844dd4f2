#include "broker/frontend/channel/channel_relay.h"

#include "broker/mcp/framing.h"

/* An exiting host closes its descriptors one at a time, so its output can close shortly after its input. */
constexpr uint64_t OUTPUT_CLOSE_TIMEOUT = 5 * MILLISECOND;

/* Returns false if `message` exceeds a limit. */
static bool observe_message(struct channel_io *io, const struct message *message) {
        struct json_cursor cursor = json_enter(message->text);
        struct message element;

        if (message->kind == MESSAGE_BATCH) {
                for (struct span text; json_next_element(&cursor, &text);)
                        if (!framing_parse_line(&element, text) ||
                            (element.kind != MESSAGE_BATCH && !observe_message(io, &element)))
                                return false;
                return true;
        }
        if (message->kind != MESSAGE_REQUEST)
                return lease_observe(io->lease, message, nullptr);

        struct pending_response *pending = channel_io_add_request(io, message);
        bool is_observed = pending && lease_observe(io->lease, message, pending);
        if (pending && !is_observed)
                channel_io_discard_request(&io->downstream, pending);
        return is_observed;
}

/* Consumes `line`, unless it makes the lease stop observing. */
static void handle_line(struct channel_io *io, struct span line) {
        struct span text = span_trim(span_skip_bom(line));
        struct message message;

        stream_set_current_line(&io->stream, line);
        if (text.size > LIMIT_MESSAGE_BYTES || !framing_parse_line(&message, line)) {
                lease_stop_observing(io->lease,
                                     "a line from the host is not one JSON value of at most 64 MiB");
        } else if (!lease_can_relay(io->lease, &message)) {
                if (text.size)
                        channel_io_on_line(&io->stream, text);
                stream_consume_line(&io->stream);
        } else if (text.size && !observe_message(io, &message)) {
                lease_stop_observing(io->lease, "the host exceeds a limit on its requests in flight");
        } else {
                stream_consume_line(&io->stream);
                lease_relay(io->lease, line, true);
        }
}

static void handle_partial_line(struct channel_io *io, struct span line) {
        enum line_kind kind = framing_classify_line(line);

        if (kind == LINE_FOREIGN || (kind == LINE_TEXT && !strchr("{[", line.data[0])))
                lease_stop_observing(io->lease, "the host's input is not newline-delimited JSON");
        else if (line.size > LIMIT_MESSAGE_BYTES)
                lease_stop_observing(io->lease, "a line from the host is longer than 64 MiB");

        if (!lease_is_observed(io->lease)) {
                line_buffer_consume(&io->stream.line_buffer, line.data + line.size);
                lease_relay(io->lease, line, true);
        } else if (lease_can_relay(io->lease, nullptr)) {
                lease_relay(io->lease, line, false);
        }
}

static void on_input(struct stream *stream) {
        struct channel_io *io = channel_io_from_stream(stream);
        struct span line;

        while (lease_is_observed(io->lease) && line_buffer_find_line(&stream->line_buffer, &line))
                handle_line(io, line);
        line = line_buffer_get_remaining(&stream->line_buffer);
        if (line.size)
                handle_partial_line(io, line);
}

static bool has_host_closed_output(const struct channel_relay *relay) {
        int fd = relay->io->stream.output.fd;

        return fd < 0 ? !relay->is_closing_output : fd_is_ready(fd, POLLERR | POLLHUP);
}

/* The server sees the EOF itself, so its requests are cancelled only if the host has exited. */
static void half_close_lease(struct timer *timer) {
        const struct channel_relay *relay = CONTAINER_OF(timer, struct channel_relay, eof_timer);

        if (has_host_closed_output(relay))
                lease_cancel_requests(relay->io->lease);
        lease_half_close(relay->io->lease);
}

static void on_input_ended(struct stream *stream, int error) {
        struct channel_io *io = channel_io_from_stream(stream);
        struct span unterminated_line = line_buffer_get_remaining(&stream->line_buffer);

        if (error) {
                channel_io_fail(io, ERROR_LIMIT, strerror(error));
                return;
        }
        if (unterminated_line.size)
                handle_line(io, unterminated_line);
        on_input(stream);
        if (io->ledger.entry_count > 0 && !has_host_closed_output(io->relay))
                timer_arm(&io->relay->eof_timer, OUTPUT_CLOSE_TIMEOUT);
        else
                half_close_lease(&io->relay->eof_timer);
}

static void close_output_if_flushed(struct channel_io *io) {
        if (!io->relay->is_closing_output || io->stream.output.fd < 0 || stream_get_backlog(&io->stream) > 0)
                return;
        shim_connection_send(io->relay->shim, SHIM_CLOSE_HOST_OUTPUT);
        stream_close_output(&io->stream);
}

static void on_flushed(struct stream *stream) {
        close_output_if_flushed(channel_io_from_stream(stream));
        lease_record_activity(channel_io_from_stream(stream)->lease);
        channel_io_on_flushed(stream);
}

static void on_host_output_closed(void *context) {
        struct channel_io *io = context;

        stream_close_output(&io->stream);
        channel_io_schedule_update(io);
        if (io->lease)
                lease_close_output(io->lease);
}

static void on_output_failed(struct stream *stream, int error) {
        if (error != EPIPE && error != ECONNRESET) {
                channel_io_on_output_failed(stream, error);
                return;
        }
        shim_connection_send(channel_io_from_stream(stream)->relay->shim, SHIM_CLOSE_SERVER_OUTPUT);
        on_host_output_closed(channel_io_from_stream(stream));
}

static bool prepare_read(struct stream *stream) {
        lease_record_activity(channel_io_from_stream(stream)->lease);
        return lease_has_client(channel_io_from_stream(stream)->lease);
}

static const struct stream_events stream_events = {
        .on_input = on_input,
        .on_input_ended = on_input_ended,
        .on_flushed = on_flushed,
        .on_output_failed = on_output_failed,
        .on_idle = channel_io_on_idle,
        .can_read = prepare_read,
};

void channel_relay_on_response(struct downstream *downstream, void *request_context) {
        struct channel_io *io = channel_io_from_downstream(downstream);
        struct pending_response *pending = request_context;

        /* The request is from an intercepted batch, and the server has answered in a batch of its own. */
        if (pending->batch) {
                channel_io_discard_request(downstream, pending);
                return;
        }
        ledger_mark_answered(&io->ledger, pending->ledger_entry);
        STAILQ_INSERT_TAIL(&io->relay->answered, pending, link);
}

void channel_relay_write(struct downstream *downstream, struct span bytes) {
        struct channel_io *io = channel_io_from_downstream(downstream);

        stream_write_bytes(&io->stream, bytes);
        channel_io_check_backlog(io);
        channel_io_mark_queued(io, &io->relay->answered);
}

void channel_relay_close_input(struct downstream *downstream) {
        shim_connection_send(channel_io_from_downstream(downstream)->relay->shim, SHIM_CLOSE_HOST_INPUT);
        stream_close_input(&channel_io_from_downstream(downstream)->stream);
}

void channel_relay_close_output(struct downstream *downstream) {
        channel_io_from_downstream(downstream)->relay->is_closing_output = true;
        close_output_if_flushed(channel_io_from_downstream(downstream));
}

/* Until the shim has committed, LEDGER_BUSY keeps the value that the shim passed. */
void channel_relay_mark_busy(struct downstream *downstream) {
        struct channel_io *io = channel_io_from_downstream(downstream);

        if (io->relay->is_committed && !io->keeps_ledger_entries)
                ledger_set_flag(&io->ledger, LEDGER_BUSY, true);
}

bool channel_relay_mark_intact(struct downstream *downstream) {
        struct channel_io *io = channel_io_from_downstream(downstream);

        if (!io->relay->is_committed || !stream_is_idle(&io->stream))
                return false;
        ledger_set_flag(&io->ledger, LEDGER_BUSY, false);
        return true;
}

void channel_relay_pause(struct channel_relay *relay, bool is_paused) {
        relay->is_paused = is_paused;
        stream_pause(&relay->io->stream, is_paused || !relay->is_committed);
}

/* The ledger stores no method, so this substitutes one that is equally stateful. */
static void resume_request(void *context, uint32_t ledger_entry, struct span id, bool is_stateful) {
        struct channel_io *io = context;
        struct pending_response *pending = pending_response_new(ledger_entry);
        enum method method = is_stateful ? METHOD_OTHER : METHOD_DISCOVER;
        struct message request = { .text = id, .kind = MESSAGE_REQUEST, .method = method, .id = id };

        if (!pending)
                channel_io_fail(io, ERROR_LIMIT, NO_MEMORY_TEXT);
        else if (!lease_can_relay(io->lease, &request) || !lease_observe(io->lease, &request, pending))
                channel_io_discard_request(&io->downstream, pending);
}

static void on_shim_committed(void *context) {
        struct channel_io *io = context;

        io->relay->is_committed = true;
        if (!io->lease)
                return;
        if (ledger_is_intact(&io->ledger))
                ledger_iterate_requests(&io->ledger, resume_request, io);
        lease_record_activity(io->lease);
        stream_pause(&io->stream, io->relay->is_paused);
        if (!io->relay->is_paused && lease_has_client(io->lease))
                stream_read(&io->stream);
}

static void on_shim_failed(void *io, int error) {
        char error_message[128];

        snprintf(error_message, sizeof(error_message), "the broker cannot receive the server's pipes: %s",
                 strerror(error));
        channel_io_fail(io, ERROR_LIMIT, error_message);
}

static const struct shim_connection_events shim_events = {
        .on_committed = on_shim_committed,
        .on_failed = on_shim_failed,
        .on_host_output_closed = on_host_output_closed,
};

int channel_relay_init(struct channel_relay *relay, struct channel_io *io, int shim_fd) {
        *relay = (struct channel_relay){ .io = io, .answered = STAILQ_HEAD_INITIALIZER(relay->answered) };
        timer_init(&relay->eof_timer, io->stream.loop, half_close_lease);
        return shim_connection_new(&relay->shim, io->stream.loop, shim_fd, &shim_events, io);
}

void channel_relay_start(struct channel_relay *relay) {
        stream_set_events(&relay->io->stream, &stream_events);
        stream_pause(&relay->io->stream, true);
        shim_connection_send(relay->shim, SHIM_LEASE_OPENED);
}

void channel_relay_deinit(struct channel_relay *relay) {
        timer_disarm(&relay->eof_timer);
        relay->shim = shim_connection_disown(relay->shim);
}
