#include "broker/process/process.h"

#include <sys/socket.h>
#include <sys/wait.h>

#include "broker/base/log.h"

constexpr size_t TAIL_BYTES = 8 * KIB; /* also the longest line that is redacted as a whole */
constexpr size_t QUOTED_STDERR_BYTES = KIB;
constexpr int MAX_FINAL_STDERR_READS = 128; /* drains a large pipe; a descendant could write indefinitely */

static void log_server_line(const struct process *process, const char *prefix, struct span line) {
        CLEANUP(buffer_deinit) struct buffer redacted = {};

        /* The log truncates after redaction. Truncating first could expose the prefix of a secret. */
        key_redact(process->key, (struct span){ line.data, MIN(line.size, 2 * TAIL_BYTES) }, &redacted);
        log_line(LOG_LEVEL_SERVER, process->key->name, "%s%s", prefix, buffer_to_string(&redacted));
}

/* Also matches a message in another notation, such as Python's repr(), or after other text. */
static bool resembles_message(struct span line) {
        return memmem(line.data, line.size, "jsonrpc", strlen("jsonrpc")) ||
               (span_contains(line, '{') && memmem(line.data, line.size, "result", strlen("result")));
}

/* A malformed message may contain a tool's result, and may continue over several lines. */
void process_log_stdout(struct process *process, struct span line) {
        process->is_in_malformed_message |= resembles_message(line);
        if (log_is_congested())
                return;
        if (process->is_in_malformed_message)
                log_warning(process->key->name, "dropped %zu bytes of a malformed message", line.size);
        else
                log_server_line(process, "not JSON-RPC, on stdout: ", line);
}

/* Logs the complete lines. An incomplete line is logged if `is_final`, or if it exceeds TAIL_BYTES. */
static void log_stderr_lines(struct process *process, bool is_final) {
        struct span remaining =
                span_get_suffix(buffer_to_span(&process->stderr_tail), process->unlogged_size);

        while (span_contains(remaining, '\n')) {
                struct span line = span_split(&remaining, '\n');

                if (!line.size || log_is_congested())
                        continue;
                line.size -= line.data[line.size - 1] == '\r';
                log_server_line(process, "", line);
        }
        if (remaining.size && (is_final || remaining.size > TAIL_BYTES)) {
                log_server_line(process, "", remaining);
                remaining.size = 0;
        }
        process->unlogged_size = remaining.size;
}

static void close_stderr(struct process *process) {
        if (process->stderr_fd < 0)
                return;
        log_stderr_lines(process, true);
        event_del(&process->stderr_event);
        process->stderr_fd = fd_close(process->stderr_fd);
}

/* Returns true if it read data. */
static bool read_stderr(struct process *process) {
        struct buffer *tail = &process->stderr_tail;
        char chunk[TAIL_BYTES];
        ssize_t size = process->stderr_fd >= 0 ? read(process->stderr_fd, chunk, sizeof(chunk)) : 0;

        if (size == 0 || (size < 0 && errno != EAGAIN))
                close_stderr(process);
        if (size <= 0)
                return false;

        struct span text = { chunk, (size_t)size };
        if (process->events->on_stderr)
                process->events->on_stderr(process, text);
        buffer_drop(tail, tail->size - MIN(tail->size, TAIL_BYTES));
        buffer_append(tail, text);
        process->unlogged_size += text.size;
        if (tail->failed)
                buffer_clear(tail);
        log_stderr_lines(process, false);
        return true;
}

static void on_stderr(int, short, void *context) {
        read_stderr(context);
}

static void handle_exit(struct process *process, struct keeper_status status) {
        if (process->has_exited)
                return;
        process->has_exited = true;
        process->was_signaled = status.kind == KEEPER_EXITED_AFTER_SIGNAL;
        process->exit_status = status;
        if (process->was_signaled)
                process->exit_status.kind = KEEPER_EXITED;
        process->launch = launch_release(process->launch, false);
        for (int i = 0; i < MAX_FINAL_STDERR_READS && read_stderr(process); i++)
                continue;
        process->events->on_exited(process);
}

/* `status` is used only if the keeper has reported no exit. */
static void handle_tree_exit(struct process *process, struct keeper_status status) {
        handle_exit(process, status);
        if (process->control_fd >= 0)
                event_del(&process->control_event);
        close_stderr(process);
        process->events->on_tree_exited(process);
}

static void on_control_readable(int fd, short, void *context) {
        struct process *process = context;
        const char *name = process->key->name;
        struct keeper_status status;
        ssize_t size = recv(fd, &status, sizeof(status), 0);

        /* If a keeper exits with a command unread, ECONNRESET precedes the messages that it has sent. */
        if (size < 0 && (errno == EAGAIN || errno == ECONNRESET))
                return;
        if (size != sizeof(status) || status.kind == KEEPER_DONE) {
                process_disconnect(process);
        } else if (status.kind == KEEPER_STARTED) {
                process->pid = status.value;
                if (process->events->on_started)
                        process->events->on_started(process);
        } else if (status.kind == KEEPER_TERMINATED_DETACHED) {
                log_warning(name,
                            "terminated process %d, a detached descendant of pid %d; see --keep-detached",
                            status.value, process->pid);
        } else if (status.kind == KEEPER_TERMINATED_ORPHAN) {
                log_warning(name,
                            "terminated process %d, an orphan of pid %d; start it with setsid to keep it",
                            status.value, process->pid);
        } else {
                handle_exit(process, status);
        }
}

static void write_command(const struct process *process, char command) {
        if (process->control_fd >= 0)
                send(process->control_fd, &command, 1, MSG_NOSIGNAL);
}

static void on_launched(void *context, const struct launch_result *result) {
        struct process *process = context;
        struct event_base *base = loop_get_base(process->loop);

        if (result->error) {
                handle_tree_exit(process, (struct keeper_status){ KEEPER_NO_PROCESS, result->error });
                return;
        }
        process->keeper_pid = result->keeper_pid;
        process->pid = result->server_pid;
        process->is_first_start = result->is_first_start;
        process->control_fd = result->fds[LAUNCH_CONTROL];
        process->stderr_fd = result->fds[LAUNCH_STDERR];
        event_assign(&process->control_event, base, process->control_fd, EV_READ | EV_PERSIST,
                     on_control_readable, process);
        event_assign(&process->stderr_event, base, process->stderr_fd, EV_READ | EV_PERSIST, on_stderr,
                     process);
        process->events->on_pipes_ready(process, result->fds[LAUNCH_STDIN], result->fds[LAUNCH_STDOUT]);
        if (process->keeps_detached)
                write_command(process, KEEPER_KEEP_DETACHED);
        if (process->last_command)
                write_command(process, process->last_command);
        if (event_add(&process->control_event, nullptr) < 0 || event_add(&process->stderr_event, nullptr) < 0)
                handle_tree_exit(process, (struct keeper_status){ KEEPER_NO_PROCESS, ENOMEM });
}

int process_launch(struct process *process, const struct process_events *events, struct key *key,
                   const struct launch_request *request, bool keeps_detached) {
        *process = (struct process){ .events = events, .control_fd = -1, .stderr_fd = -1 };
        process->loop = request->loop;
        process->keeps_detached = keeps_detached;
        process->last_command = KEEPER_START;

        int r = launch_new(&process->launch, request, on_launched, process);
        if (r == 0)
                process->key = key_ref(key);
        return r;
}

void process_launch_by_shim(struct process *process, const struct process_events *events, struct key *key,
                            struct loop *loop, struct shim_connection *shim) {
        *process = (struct process){ .events = events, .loop = loop, .control_fd = -1, .stderr_fd = -1 };
        process->key = key_ref(key);
        process->shim = shim_connection_ref(shim);
        process->shim_start = (struct shim_start){ .on_launched = on_launched, .context = process };
        shim_connection_start_server(shim, &process->shim_start);
}

void process_disconnect(struct process *process) {
        handle_tree_exit(process, (struct keeper_status){ KEEPER_DONE, 0 });
}

void process_deinit(struct process *process) {
        process->shim = shim_connection_unref(process->shim);
        process->control_fd = fd_close(process->control_fd);
        process->key = key_unref(process->key);
        buffer_deinit(&process->stderr_tail);
}

void process_mark_ready(struct process *process) {
        process->launch = launch_release(process->launch, true);
}

void process_send_command(struct process *process, enum keeper_command command) {
        process->last_command = (char)command;
        process->launch = launch_release(process->launch, false);
        write_command(process, process->last_command);
}

static void format_keeper_status(struct keeper_status status, struct buffer *out) {
        int value = status.value, signal = WTERMSIG(value);

        if (status.kind == KEEPER_EXITED && WIFEXITED(value))
                buffer_printf(out, "exited with status %d", WEXITSTATUS(value));
        else if (status.kind == KEEPER_EXITED)
                buffer_printf(out, "was killed by signal %d (%s)", signal, strsignal(signal));
        else if (status.kind == KEEPER_BAD_DIRECTORY)
                buffer_printf(out, "could not change to its working directory: %s", strerror(value));
        else if (status.kind == KEEPER_BAD_PROGRAM)
                buffer_printf(out, "could not be executed: %s", strerror(value));
        else if (status.kind == KEEPER_NO_PROCESS)
                buffer_printf(out, "could not be started: %s", strerror(value));
        else
                buffer_printf(out, "was terminated because its keeper was killed");
}

void process_format_exit_status(const struct process *process, struct buffer *out) {
        CLEANUP(buffer_deinit) struct buffer redacted = {};

        format_keeper_status(process->exit_status, out);
        key_redact(process->key, buffer_to_span(&process->stderr_tail), &redacted);

        struct span remaining = span_get_suffix(buffer_to_span(&redacted), QUOTED_STDERR_BYTES);
        for (const char *separator = "; last stderr: "; remaining.size;) {
                struct span line = span_split(&remaining, '\n');

                if (line.size) {
                        buffer_append(out, span_from_string(separator));
                        buffer_append_printable(out, line);
                        separator = " | ";
                }
        }
}
