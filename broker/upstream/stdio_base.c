#include "broker/upstream/stdio_base.h"

#include "broker/teardown/teardown.h"

constexpr size_t CONGESTED_BYTES = 128 * KIB;
constexpr int MAX_FINAL_READS = 64; /* drains a large pipe; a descendant could write indefinitely */

void stdio_init(struct stdio_upstream *stdio, const struct upstream_request *request,
                const struct upstream_ops *ops, const struct stream_events *stream_events) {
        stdio->upstream = (struct upstream){ .ops = ops, .events = request->events, .owner = request->owner };
        stream_init(&stdio->stream, request->loop, stream_events);
}

void stdio_stop_server(struct stdio_upstream *stdio, int error) {
        if (error && error != EPIPE)
                stdio->io_error = error;
        stream_close_output(&stdio->stream);
        if (!stdio->is_closing)
                process_send_command(&stdio->process, KEEPER_STOP);
}

void stdio_read_final_output(struct stdio_upstream *stdio) {
        for (int i = 0; i < MAX_FINAL_READS && !stdio->is_closing && stream_read(&stdio->stream); i++)
                continue;
}

void stdio_format_exit(const struct stdio_upstream *stdio, struct buffer *out) {
        buffer_append(out, SPAN("the server "));
        process_format_exit_status(&stdio->process, out);
        if (stdio->io_error)
                buffer_printf(out, "; I/O error on its stdin or stdout: %s", strerror(stdio->io_error));
}

void stdio_update_congestion(struct stdio_upstream *stdio) {
        stdio->upstream.is_congested |= stream_get_backlog(&stdio->stream) > CONGESTED_BYTES;
}

void stdio_on_flushed(struct stream *stream) {
        struct stdio_upstream *stdio = CONTAINER_OF(stream, struct stdio_upstream, stream);

        if (stream_get_backlog(stream) > 0)
                return;
        if (stdio->is_closing) {
                stream_close_output(stream);
        } else if (stdio->upstream.is_congested) {
                stdio->upstream.is_congested = false;
                stdio->upstream.events->on_drained(&stdio->upstream);
        }
}

void stdio_on_started(struct process *process) {
        struct stdio_upstream *stdio = CONTAINER_OF(process, struct stdio_upstream, process);

        if (!stdio->is_closing)
                stdio->upstream.events->on_started(&stdio->upstream, process->pid, process->keeper_pid);
}

/* Sockets are non-blocking too, but are flagged so that the stream does not try to resize them as pipes. */
void stdio_on_pipes_ready(struct process *process, int stdin_fd, int stdout_fd) {
        struct stdio_upstream *stdio = CONTAINER_OF(process, struct stdio_upstream, process);
        int r = stream_attach(&stdio->stream, stdout_fd, fd_is_socket(stdout_fd), stdin_fd,
                              fd_is_socket(stdin_fd));

        stdio_on_started(process);
        if (r < 0)
                stdio_stop_server(stdio, -r);
}

static void on_deferred_free(struct deferred *deferred) {
        struct stdio_upstream *stdio = CONTAINER_OF(deferred, struct stdio_upstream, deferred_free);
        struct process *process = &stdio->process;

        /* During a shutdown the keeper runs the command instead, since it can outlive the broker. */
        if (process->pid && process->key->spec->options.on_stop && !stdio->should_keeper_run_on_stop) {
                char id[16];

                snprintf(id, sizeof(id), "%d", process->pid);
                teardown_add(TEARDOWN_ON_STOP, process->key, span_from_string(id));
                process_send_command(process, KEEPER_SKIP_ON_STOP);
        }
        timer_disarm(&stdio->timer);
        stream_deinit(&stdio->stream);
        process_deinit(process);
        stdio->upstream.events->on_closed(&stdio->upstream);
        free(stdio);
}

void stdio_on_tree_exited(struct process *process) {
        struct stdio_upstream *stdio = CONTAINER_OF(process, struct stdio_upstream, process);

        stdio->has_tree_exited = true;
        stream_close(&stdio->stream);
        if (stdio->is_closing)
                loop_defer(process->loop, &stdio->deferred_free, on_deferred_free);
}

void stdio_send(struct upstream *upstream, const struct splice *splice, uint64_t) {
        struct stdio_upstream *stdio = CONTAINER_OF(upstream, struct stdio_upstream, upstream);

        stream_write(&stdio->stream, splice);
        stdio_update_congestion(stdio);
}

void stdio_pause(struct upstream *upstream, bool is_paused) {
        stream_pause(&CONTAINER_OF(upstream, struct stdio_upstream, upstream)->stream, is_paused);
}

void stdio_disconnect_keeper(struct stdio_upstream *stdio) {
        stdio->should_keeper_run_on_stop = true;
        process_disconnect(&stdio->process);
}

void stdio_close(struct upstream *upstream, enum upstream_close_mode mode) {
        struct stdio_upstream *stdio = CONTAINER_OF(upstream, struct stdio_upstream, upstream);

        stdio->is_closing = true;
        stdio->should_keeper_run_on_stop = mode == UPSTREAM_CLOSE_SHUTDOWN;
        if (stdio->has_tree_exited) {
                stdio_on_tree_exited(&stdio->process);
        } else if (mode == UPSTREAM_CLOSE_AFTER_EXIT || mode == UPSTREAM_CLOSE_HANDOVER) {
                stream_close(&stdio->stream);
        } else {
                if (mode == UPSTREAM_CLOSE_KEEP_DETACHED)
                        process_send_command(&stdio->process, KEEPER_KEEP_DETACHED);
                /* Keep reading stdout, so that the exiting server neither blocks nor gets SIGPIPE. */
                stream_pause(&stdio->stream, false);
                if (stream_get_backlog(&stdio->stream) == 0 && stdio->stream.output.fd >= 0)
                        stream_close_output(&stdio->stream);
                process_send_command(&stdio->process,
                                     mode == UPSTREAM_CLOSE_IMMEDIATE ? KEEPER_TERMINATE : KEEPER_STOP);
        }
}
