#pragma once

#include "broker/base/stream.h"
#include "broker/process/process.h"
#include "broker/upstream/upstream.h"

/* A server process and its stdin and stdout: the base of the pooled and the dedicated stdio transports. */
struct stdio_upstream {
        struct upstream upstream;
        struct process process;
        struct stream stream;
        struct deferred deferred_free;
        struct timer timer; /* for the transport's use */
        int io_error;       /* the errno that ended I/O with a running server, or 0 */
        bool is_closing;
        bool has_tree_exited;
        bool should_keeper_run_on_stop; /* otherwise the teardown queue runs the --on-stop command */
};

/* `stdio` must be at the start of a malloc() block, which is freed after the `on_closed` event. */
void stdio_init(struct stdio_upstream *stdio, const struct upstream_request *request,
                const struct upstream_ops *ops, const struct stream_events *stream_events);

/* Closes the server's stdin and stops it. stdio_format_exit() reports `error`, unless that is 0 or EPIPE. */
void stdio_stop_server(struct stdio_upstream *stdio, int error);
void stdio_read_final_output(struct stdio_upstream *stdio); /* reads what the server wrote before its exit */
void stdio_format_exit(const struct stdio_upstream *stdio, struct buffer *out);
void stdio_update_congestion(struct stdio_upstream *stdio); /* call after each write */
void stdio_disconnect_keeper(struct stdio_upstream *stdio); /* stops waiting for the exit of the tree */

/* Entries for each transport's tables of events and operations. */
void stdio_on_flushed(struct stream *stream);
void stdio_on_pipes_ready(struct process *process, int stdin_fd, int stdout_fd);
void stdio_on_started(struct process *process);
void stdio_on_tree_exited(struct process *process);
void stdio_send(struct upstream *upstream, const struct splice *splice, uint64_t request_id);
void stdio_pause(struct upstream *upstream, bool is_paused);
void stdio_close(struct upstream *upstream, enum upstream_close_mode mode);
