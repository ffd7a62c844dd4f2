#pragma once

#include "broker/process/shim_connection.h"

/* The broker's handle on a program that runs under a keeper. It logs the program's stderr. One loop only. */
struct process;

struct process_events {
        void (*on_pipes_ready)(struct process *process, int stdin_fd, int stdout_fd); /* takes both */
        void (*on_started)(struct process *process);                  /* optional; `pid` is set */
        void (*on_stderr)(struct process *process, struct span text); /* optional */
        void (*on_exited)(struct process *process);                   /* also after a failed start */
        void (*on_tree_exited)(struct process *process); /* the last event; then call process_deinit() */
};

struct process {
        const struct process_events *events;
        struct loop *loop;
        struct key *key;
        struct launch *launch;        /* nullptr once the start slot is released */
        struct shim_connection *shim; /* replaces `launch` for a dedicated server */
        struct shim_start shim_start;
        pid_t pid;
        pid_t keeper_pid;
        bool is_first_start;
        bool keeps_detached;

        int control_fd; /* the socket to the keeper */
        struct event control_event;
        char last_command; /* sent when `control_fd` opens, if it was given earlier */
        bool has_exited;
        bool was_signaled; /* the host of a dedicated server signaled it before it exited */
        struct keeper_status exit_status;
        bool is_in_malformed_message; /* further stdout text may belong to a malformed message */

        int stderr_fd;
        struct event stderr_event;
        struct buffer stderr_tail;
        size_t unlogged_size; /* of the incomplete line at the end of `stderr_tail` */
};

/* Both initialize `process`. The first starts it through the spawner, and returns 0 or -errno. */
[[nodiscard]] int process_launch(struct process *process, const struct process_events *events,
                                 struct key *key, const struct launch_request *request, bool keeps_detached);
void process_launch_by_shim(struct process *process, const struct process_events *events, struct key *key,
                            struct loop *loop, struct shim_connection *shim);
void process_disconnect(struct process *process); /* stops monitoring, and raises the remaining events */
void process_deinit(struct process *process);

void process_mark_ready(struct process *process); /* releases the start slot */
void process_send_command(struct process *process, enum keeper_command command);

/* Logs a stdout line that is not JSON. Only its size is logged if it may belong to a malformed message. */
void process_log_stdout(struct process *process, struct span line);

/* Appends text such as "exited with status 1", and the last lines of stderr with secrets redacted. */
void process_format_exit_status(const struct process *process, struct buffer *out);

static inline void process_set_in_malformed_message(struct process *process, bool is_in_malformed_message) {
        process->is_in_malformed_message = is_in_malformed_message;
}

static inline bool process_has_succeeded(const struct process *process) {
        return process->exit_status.kind == KEEPER_EXITED && process->exit_status.value == 0;
}
