#include "broker/process/command.h"

#include <pthread.h>

#include "broker/process/process.h"

constexpr size_t MAX_OUTPUT_BYTES = 64 * KIB;

struct command {
        LIST_ENTRY(command) link;
        struct process process;
        struct timer timeout;
        bool has_timed_out;
        int output_fd;
        struct event output_event;
        struct buffer output;
        command_callback on_done;
        void *context;
};

/* Owns the running commands. When the broker exits, their keepers terminate those that remain. */
static LIST_HEAD(, command) running_commands;
static pthread_mutex_t running_lock = PTHREAD_MUTEX_INITIALIZER;

static void close_output(struct command *command) {
        if (command->output_fd >= 0)
                event_del(&command->output_event);
        command->output_fd = fd_close(command->output_fd);
}

/* Returns true if it stored data. Data beyond MAX_OUTPUT_BYTES is read and discarded. */
static bool read_output(struct command *command) {
        char chunk[4 * KIB];
        ssize_t size = command->output_fd >= 0 ? read(command->output_fd, chunk, sizeof(chunk)) : 0;

        if (size == 0 || (size < 0 && errno != EAGAIN))
                close_output(command);
        if (size <= 0 || command->output.size >= MAX_OUTPUT_BYTES)
                return false;
        buffer_append(&command->output, (struct span){ chunk, (size_t)size });
        return true;
}

static void on_output_readable(int, short, void *context) {
        read_output(context);
}

static void on_pipes_ready(struct process *process, int stdin_fd, int stdout_fd) {
        struct command *command = CONTAINER_OF(process, struct command, process);

        close(stdin_fd);
        command->output_fd = stdout_fd;
        event_assign(&command->output_event, loop_get_base(process->loop), stdout_fd, EV_READ | EV_PERSIST,
                     on_output_readable, command);
        if (event_add(&command->output_event, nullptr) < 0)
                process_send_command(process, KEEPER_KILL);
}

static void on_timeout(struct timer *timer) {
        struct command *command = CONTAINER_OF(timer, struct command, timeout);

        command->has_timed_out = !command->process.has_exited;
        process_send_command(&command->process, KEEPER_KILL);
}

static void on_exited(struct process *process) {
        while (read_output(CONTAINER_OF(process, struct command, process)))
                continue;
}

static void on_tree_exited(struct process *process) {
        struct command *command = CONTAINER_OF(process, struct command, process);
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        if (command->has_timed_out)
                buffer_append(&error_message, SPAN("timed out and "));
        process_format_exit_status(process, &error_message);
        timer_disarm(&command->timeout);
        close_output(command);
        process_deinit(process);

        bool is_success = process_has_succeeded(process) && !command->output.failed;
        command->on_done(command->context, is_success ? nullptr : buffer_to_string(&error_message),
                         buffer_to_span(&command->output));
        buffer_deinit(&command->output);
        pthread_mutex_lock(&running_lock);
        LIST_REMOVE(command, link);
        pthread_mutex_unlock(&running_lock);
        free(command);
}

static const struct process_events events = {
        .on_pipes_ready = on_pipes_ready,
        .on_exited = on_exited,
        .on_tree_exited = on_tree_exited,
};

int command_run(struct loop *loop, struct key *key, const char *script, const char *variable,
                uint64_t timeout, command_callback on_done, void *context) {
        const char *arguments[] = { "sh", "-c", script, nullptr };
        CLEANUP(string_list_deinit) struct string_list environment = {};
        struct spec spec = *key->spec; /* a shallow copy that owns nothing */

        if (string_list_add_all(&environment, spec.environment.items) < 0 ||
            (variable && string_list_add(&environment, span_from_string(variable)) < 0))
                return -ENOMEM;
        spec.executable = (char *)"/bin/sh";
        spec.arguments = (struct string_list){ (char **)arguments, ARRAY_SIZE(arguments) - 1 };
        spec.environment = environment;
        spec.options.on_stop = nullptr;

        struct command *command = malloc(sizeof(*command));
        if (!command)
                return -ENOMEM;
        *command = (struct command){ .output_fd = -1, .on_done = on_done, .context = context };

        int r = process_launch(&command->process, &events, key,
                               &(struct launch_request){ .loop = loop, .spec = &spec }, false);
        if (r < 0) {
                free(command);
                return r;
        }
        pthread_mutex_lock(&running_lock);
        LIST_INSERT_HEAD(&running_commands, command, link);
        pthread_mutex_unlock(&running_lock);
        timer_init(&command->timeout, loop, on_timeout);
        timer_arm(&command->timeout, timeout);
        return 0;
}

static void on_job_done(void *context, const char *error_message, struct span) {
        teardown_finish(context, error_message);
}

void command_run_on_stop(struct teardown_attempt *attempt, struct loop *loop, struct key *key, struct span id,
                         uint64_t timeout) {
        char variable[64];

        snprintf(variable, sizeof(variable), KEEPER_PID_VARIABLE "=%.*s", SPAN_ARGS(id));

        int r = command_run(loop, key, key->spec->options.on_stop, variable, timeout, on_job_done, attempt);
        if (r < 0)
                teardown_finish(attempt, strerror(-r));
}
