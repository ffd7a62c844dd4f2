#include "broker/frontend/channel/channel_io.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "broker/frontend/batch.h"
#include "broker/mcp/message_builder.h"
#include "common/message_batch.h"

constexpr size_t CONGESTED_BYTES = MIB;

/* The library closes its pipes both on a return and when it dies, and the return frame arrives later. */
constexpr uint64_t RETURN_TIMEOUT = 250 * MILLISECOND;

#define OVER_LIMIT_TEXT                                                                                      \
        "cannot record the request: id longer than 4 KiB, too many in flight, or out of memory"

struct channel_batch {
        struct batch batch;
        struct pending_response_list answered;
};

struct pending_response *pending_response_new(uint32_t ledger_entry) {
        struct pending_response *pending = malloc(sizeof(*pending));

        if (pending)
                *pending = (struct pending_response){ .ledger_entry = ledger_entry };
        return pending;
}

static struct pending_response *add_pending(struct channel_io *io, struct span id, bool is_stateful) {
        struct pending_response *pending = id.size <= LIMIT_ID_BYTES ? pending_response_new(0) : nullptr;

        if (pending && ledger_add(&io->ledger, id, is_stateful, &pending->ledger_entry) == 0)
                return pending;
        free(pending);
        return nullptr;
}

struct pending_response *channel_io_add_request(struct channel_io *io, const struct message *request) {
        return add_pending(io, request->id, request_is_stateful(request));
}

static void remove_pending(struct channel_io *io, struct pending_response *pending) {
        if (!io->keeps_ledger_entries)
                ledger_remove(&io->ledger, pending->ledger_entry);
        if (pending == io->first_response)
                io->first_response = nullptr;
        free(pending);
}

static void mark_queued(struct channel_io *io, struct pending_response *pending) {
        pending->end_offset = io->stream.queued_count;
        if (pending == io->first_response)
                io->first_response_end = pending->end_offset;
        STAILQ_INSERT_TAIL(&io->queued, pending, link);
}

void channel_io_mark_queued(struct channel_io *io, struct pending_response_list *responses) {
        for (struct pending_response *pending; (pending = STAILQ_FIRST(responses));) {
                STAILQ_REMOVE_HEAD(responses, link);
                mark_queued(io, pending);
        }
}

static void release_responses(struct channel_io *io, uint64_t end_offset) {
        struct pending_response *pending;

        while ((pending = STAILQ_FIRST(&io->queued)) && pending->end_offset <= end_offset) {
                STAILQ_REMOVE_HEAD(&io->queued, link);
                remove_pending(io, pending);
        }
}

static void set_error(struct channel_io *io, enum error_code code, const char *error_message) {
        if (io->error_code != ERROR_NONE)
                return;
        io->error_code = code;
        (void)buffer_assign(&io->error_message, span_from_string(error_message));
}

static void on_update(struct deferred *deferred) {
        struct channel_io *io = CONTAINER_OF(deferred, struct channel_io, update);
        size_t backlog = io->stream.output.fd >= 0 ? stream_get_backlog(&io->stream) : 0;

        if (backlog > LIMIT_QUEUED_BYTES)
                set_error(io, ERROR_LIMIT, "the client's unread output exceeds the limit of 128 MiB");
        if (!io->lease)
                io->on_update_without_lease(io);
        else if (io->error_code != ERROR_NONE || (io->is_drained && backlog == 0))
                lease_close(io->lease);
        else if (backlog > CONGESTED_BYTES)
                lease_set_congested(io->lease, true);
}

void channel_io_schedule_update(struct channel_io *io) {
        loop_defer(io->stream.loop, &io->update, on_update);
}

void channel_io_fail(struct channel_io *io, enum error_code code, const char *error_message) {
        set_error(io, code, error_message);
        channel_io_schedule_update(io);
}

void channel_io_check_backlog(struct channel_io *io) {
        if (stream_get_backlog(&io->stream) > CONGESTED_BYTES)
                channel_io_schedule_update(io);
}

static void write_text(struct channel_io *io, const struct buffer *text) {
        if (text->failed)
                channel_io_fail(io, ERROR_LIMIT, NO_MEMORY_TEXT);
        else
                stream_write_text(&io->stream, buffer_to_span(text));
        channel_io_check_backlog(io);
}

/* Counts one request of `batch` as complete. After the last, writes the responses and frees `batch`. */
static void complete_batch_request(struct channel_io *io, struct channel_batch *batch) {
        if (batch_is_oversize(&batch->batch))
                channel_io_fail(io, ERROR_LIMIT, "the responses to a batch exceed the limit of 128 MiB");
        if (!batch_complete_one(&batch->batch))
                return;
        if (batch->batch.responses.size || batch->batch.responses.failed)
                write_text(io, &batch->batch.responses);
        channel_io_mark_queued(io, &batch->answered);
        buffer_deinit(&batch->batch.responses);
        free(batch);
}

void channel_io_send(struct downstream *downstream, const struct splice *splice, void *) {
        stream_write(&channel_io_from_downstream(downstream)->stream, splice);
        channel_io_check_backlog(channel_io_from_downstream(downstream));
}

void channel_io_send_response(struct downstream *downstream, const struct splice *splice,
                              void *request_context) {
        struct channel_io *io = channel_io_from_downstream(downstream);
        struct pending_response *pending = request_context;

        ledger_mark_answered(&io->ledger, pending->ledger_entry);
        if (pending->batch) {
                splice_append(splice, batch_append_response(&pending->batch->batch));
                STAILQ_INSERT_TAIL(&pending->batch->answered, pending, link);
                complete_batch_request(io, pending->batch);
        } else {
                channel_io_send(downstream, splice, nullptr);
                mark_queued(io, pending);
        }
}

void channel_io_discard_request(struct downstream *downstream, void *request_context) {
        struct channel_io *io = channel_io_from_downstream(downstream);
        struct pending_response *pending = request_context;
        struct channel_batch *batch = pending->batch;

        remove_pending(io, pending);
        if (batch)
                complete_batch_request(io, batch);
}

void channel_io_on_drained(struct downstream *downstream) {
        channel_io_from_downstream(downstream)->is_drained = true;
        channel_io_schedule_update(channel_io_from_downstream(downstream));
}

void channel_io_suspend(struct downstream *downstream) {
        channel_io_from_downstream(downstream)->keeps_ledger_entries = true;
}

/* `pending` may be nullptr. */
static void write_error(struct channel_io *io, struct pending_response *pending, struct span id,
                        enum error_code code, const char *error_message) {
        CLEANUP(buffer_deinit) struct buffer error = {};

        message_write_error(&error, id, code, span_from_string(error_message));
        write_text(io, &error);
        if (pending)
                mark_queued(io, pending);
}

static void reject_message(struct channel_io *io, struct channel_batch *batch, struct span id,
                           enum error_code code, const char *error_message) {
        if (batch)
                message_write_error(batch_append_response(&batch->batch), id, code,
                                    span_from_string(error_message));
        else
                write_error(io, id.size ? add_pending(io, id, false) : nullptr, id, code, error_message);
}

/* A response has the server's id, so the server gets the error with `id`, and the client one without. */
static void reject_unparsed(struct channel_io *io, struct channel_batch *batch, struct span id,
                            bool is_response, enum error_code code, const char *error_message) {
        AUTO_MESSAGE(error);

        reject_message(io, batch, is_response ? SPAN_NONE : id, code, error_message);
        if (is_response && id.size && message_format_error(&error, id, code, error_message))
                lease_submit(io->lease, &error.message, nullptr);
}

static void reject_malformed(struct channel_io *io, struct channel_batch *batch,
                             const struct message *message, const struct parse_error *error) {
        char text[200];

        snprintf(text, sizeof(text), "malformed message: %s, at byte %zu", error->description, error->offset);
        reject_unparsed(io, batch, message->id, !message->method_name.size, error->code, text);
}

static void on_oversize(struct stream *stream, struct span id, bool is_response) {
        reject_unparsed(channel_io_from_stream(stream), nullptr, id, is_response, ERROR_LIMIT,
                        "the message is too large; the limit is 64 MiB");
}

static bool parse_element(const struct channel_io *io, struct message *message, struct span text,
                          struct parse_error *error) {
        return message_parse_batch_element(message, text, io->relay ? BATCH_LENIENT : 0, error);
}

/* Adds all requests of a batch to the ledger, before its line is consumed and before any is submitted. */
static void record_batch(struct channel_io *io, struct channel_batch *batch, struct span text,
                         struct pending_response_list *recorded) {
        struct json_cursor cursor = json_enter(text);
        struct parse_error error;
        struct message message;

        for (struct span element; json_next_element(&cursor, &element);) {
                if (!parse_element(io, &message, element, &error) || message.kind != MESSAGE_REQUEST)
                        continue;

                struct pending_response *pending = channel_io_add_request(io, &message);
                if (!pending)
                        return;
                pending->batch = batch;
                batch_add_pending(&batch->batch);
                STAILQ_INSERT_TAIL(recorded, pending, link);
        }
}

static void submit_batch(struct channel_io *io, struct span text) {
        struct pending_response_list recorded = STAILQ_HEAD_INITIALIZER(recorded);
        struct channel_batch *batch = calloc(1, sizeof(*batch));
        struct json_cursor cursor = json_enter(text);
        struct parse_error error;
        struct message message;

        if (!batch) {
                channel_io_fail(io, ERROR_LIMIT, NO_MEMORY_TEXT);
                return;
        }
        batch_add_pending(&batch->batch);
        STAILQ_INIT(&batch->answered);
        record_batch(io, batch, text, &recorded);
        stream_consume_line(&io->stream);

        for (struct span element; json_next_element(&cursor, &element);) {
                struct pending_response *pending = STAILQ_FIRST(&recorded);

                if (!pending && batch_is_oversize(&batch->batch))
                        break;
                if (!parse_element(io, &message, element, &error)) {
                        if (!batch_is_oversize(&batch->batch))
                                reject_malformed(io, batch, &message, &error);
                } else if (message.kind != MESSAGE_REQUEST) {
                        lease_submit(io->lease, &message, nullptr);
                } else if (pending) {
                        STAILQ_REMOVE_HEAD(&recorded, link);
                        lease_submit(io->lease, &message, pending);
                } else {
                        reject_message(io, batch, message.id, ERROR_LIMIT, OVER_LIMIT_TEXT);
                }
        }
        complete_batch_request(io, batch);
}

static bool was_first_response_read(const struct channel_io *io) {
        int unread_size = 0;

        if (io->stream.written_count != io->first_response_end)
                return io->stream.written_count > io->first_response_end;
        ioctl(io->stream.output.fd, io->stream.output.is_socket ? SIOCOUTQ : FIONREAD, &unread_size);
        return unread_size == 0;
}

/* For each message. `pending` is nullptr unless it is a request. */
static void classify_client(struct channel_io *io, enum method method, struct pending_response *pending) {
        if (pending && (io->classification == BEFORE_FIRST_REQUEST || method == METHOD_INITIALIZE)) {
                io->classification = AFTER_FIRST_REQUEST;
                io->first_response = pending;
                io->first_response_end = UINT64_MAX;
        } else if (io->classification == AFTER_FIRST_REQUEST) {
                /* A client that has already closed its end wrote this message long before it was read. */
                io->classification = CLIENT_CLASSIFIED;
                io->is_interactive = !io->is_piped && was_first_response_read(io) &&
                                     !fd_is_ready(io->stream.input.fd, POLLHUP | POLLRDHUP);
                ledger_set_flag(&io->ledger, LEDGER_INTERACTIVE, io->is_interactive);
        }
}

void channel_io_on_line(struct stream *stream, struct span line) {
        struct channel_io *io = channel_io_from_stream(stream);
        struct parse_error error;
        struct message message;

        /* Strict parsing protects a server that other clients use. A dedicated server has none. */
        if (!(io->relay ? message_parse_lenient : message_parse)(&message, line, &error)) {
                reject_malformed(io, nullptr, &message, &error);
                return;
        }

        struct pending_response *pending =
                message.kind == MESSAGE_REQUEST ? channel_io_add_request(io, &message) : nullptr;
        if (message.kind == MESSAGE_BATCH) {
                submit_batch(io, line);
        } else if (message.kind == MESSAGE_REQUEST && !pending) {
                reject_message(io, nullptr, message.id, ERROR_LIMIT, OVER_LIMIT_TEXT);
        } else {
                stream_consume_line(stream);
                classify_client(io, message.method, pending);
                lease_submit(io->lease, &message, pending);
        }
}

static void half_close_lease(struct timer *timer) {
        const struct channel_io *io = CONTAINER_OF(timer, struct channel_io, eof_timer);

        if (io->is_interactive)
                lease_cancel_requests(io->lease);
        lease_half_close(io->lease);
}

static void on_input_ended(struct stream *stream, int error) {
        struct channel_io *io = channel_io_from_stream(stream);

        if (error)
                channel_io_fail(io, ERROR_LIMIT, strerror(error));
        else if (io->delays_eof)
                timer_arm(&io->eof_timer, RETURN_TIMEOUT);
        else
                half_close_lease(&io->eof_timer);
}

void channel_io_on_flushed(struct stream *stream) {
        struct channel_io *io = channel_io_from_stream(stream);

        release_responses(io, io->stream.written_count);
        if (stream_get_backlog(stream) > 0 || !io->lease)
                return;
        lease_set_congested(io->lease, false);
        if (io->is_drained)
                lease_close(io->lease);
}

void channel_io_on_output_failed(struct stream *stream, int error) {
        if (error != EPIPE && error != ECONNRESET)
                set_error(channel_io_from_stream(stream), ERROR_LIMIT, strerror(error));
        lease_close(channel_io_from_stream(stream)->lease);
}

void channel_io_on_idle(struct stream *stream) {
        ledger_trim(&channel_io_from_stream(stream)->ledger);
}

/* A dead shim's input is left unread, because the host may start another shim on the same pipes. */
static bool can_read(struct stream *stream) {
        return lease_has_client(channel_io_from_stream(stream)->lease);
}

static const struct stream_events leased_events = {
        .on_line = channel_io_on_line,
        .on_oversize = on_oversize,
        .on_input_ended = on_input_ended,
        .on_flushed = channel_io_on_flushed,
        .on_output_failed = channel_io_on_output_failed,
        .on_idle = channel_io_on_idle,
        .can_read = can_read,
};

static void discard_line(struct stream *, struct span) {
}

static void discard_oversize(struct stream *, struct span, bool) {
}

static void on_closed_between_leases(struct stream *stream, int) {
        channel_io_fail(channel_io_from_stream(stream), ERROR_REFUSED, "the kept channel has been closed");
}

static const struct stream_events discarding_events = {
        .on_line = discard_line,
        .on_oversize = discard_oversize,
        .on_input_ended = on_closed_between_leases,
        .on_flushed = channel_io_on_flushed,
        .on_output_failed = on_closed_between_leases,
};

void channel_io_discard_input(struct channel_io *io) {
        timer_disarm(&io->eof_timer);
        stream_set_events(&io->stream, &discarding_events);
        if (!stream_is_open_both_ways(&io->stream))
                on_closed_between_leases(&io->stream, 0);
}

static void fail_recovered_request(void *context, uint32_t ledger_entry, struct span id, bool) {
        struct pending_response *pending = pending_response_new(ledger_entry);

        if (pending)
                write_error(context, pending, id, ERROR_BROKER_LOST,
                            "the broker died, and the session and any state were lost with it. The "
                            "outcome of this request is unknown, and it was not sent again.");
        else
                channel_io_fail(context, ERROR_LIMIT, NO_MEMORY_TEXT);
}

/* Fills `state` from the ledger. Unless the session has survived, fails the requests that were in flight. */
static void recover_from_ledger(struct channel_io *io, struct lease_recovery_state *state) {
        ledger_read_state(&io->ledger, state);
        state->is_intact = io->relay && ledger_is_intact(&io->ledger);
        if (state->is_intact)
                return;
        /* Terminates a truncated line. That is never valid JSON, so the host cannot parse it as a message. */
        if (*io->stream.has_partial_write && !state->is_opaque)
                stream_write_text(&io->stream, SPAN_NONE);
        state->was_loss_reported = ledger_iterate_requests(&io->ledger, fail_recovered_request, io);
        state->is_stateful &= !state->was_loss_reported;
        ledger_set_flag(&io->ledger, LEDGER_HOLDS_STATE, state->is_stateful);
}

int channel_io_open_lease(struct channel_io *io, struct router *router, struct lease_request request) {
        struct lease_recovery_state recovery_state;

        io->is_drained = false;
        stream_set_events(&io->stream, &leased_events);
        io->delays_eof = !io->ledger.header && options_is_dedicated(&request.spec->options);
        io->is_interactive = ledger_has_flag(&io->ledger, LEDGER_INTERACTIVE);
        io->classification = io->is_interactive ? CLIENT_CLASSIFIED : BEFORE_FIRST_REQUEST;
        if (io->ledger.has_previous_state) {
                recover_from_ledger(io, &recovery_state);
                request.recovery_state = &recovery_state;
        }
        request.downstream = &io->downstream;
        return lease_open(&io->lease, router, &request);
}

void channel_io_detach_lease(struct channel_io *io) {
        io->lease = nullptr;
        stream_pause(&io->stream, false);
        channel_io_schedule_update(io);
}

void channel_io_init(struct channel_io *io, struct loop *loop) {
        stream_init(&io->stream, loop, &leased_events);
        STAILQ_INIT(&io->queued);
        timer_init(&io->eof_timer, loop, half_close_lease);
}

void channel_io_close(struct channel_io *io, enum error_code code, const char *error_message) {
        io->lease = nullptr;
        set_error(io, code, error_message);
        loop_cancel_deferred(io->stream.loop, &io->update);
        timer_disarm(&io->eof_timer);
        stream_close(&io->stream);
        release_responses(io, io->stream.written_count);
        /* An unwritten response keeps its ledger entry, so that the next broker sends an error instead. */
        io->keeps_ledger_entries = true;
        release_responses(io, UINT64_MAX);
        stream_deinit(&io->stream);
        ledger_deinit(&io->ledger);
}
