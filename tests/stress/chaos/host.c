/* Simulated hosts, which check each response against mcpool's guarantees. */
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>

#include "tests/stress/chaos/chaos.h"

constexpr unsigned TENANT_COUNT = 3;
constexpr unsigned SCOPE_COUNT = 16;

[[gnu::format(printf, 2, 3)]] static void send_line(const struct chaos_host *host, const char *format, ...) {
        va_list arguments;

        va_start(arguments, format);
        vdprintf(host->input, format, arguments);
        va_end(arguments);
}

static void spawn_shim(const struct chaos *chaos, struct chaos_host *host, char **arguments,
                       char **environment) {
        posix_spawn_file_actions_t actions;
        int input[2], output[2];

        INVARIANT(pipe2(input, O_CLOEXEC) == 0 && pipe2(output, O_CLOEXEC) == 0);
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
        posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
        INVARIANT(posix_spawn(&host->pid, chaos->program, &actions, nullptr, arguments, environment) == 0);
        posix_spawn_file_actions_destroy(&actions);
        close(input[0]);
        close(output[1]);
        host->input = input[1];
        host->output = output[0];
}

void host_kill(struct chaos_host *host) {
        kill(host->pid, SIGKILL);
        host->input = fd_close(host->input);
        host->output = fd_close(host->output);
        buffer_deinit(&host->output_buffer);
        host->pid = 0;
}

static unsigned count_pending_calls(const struct chaos_host *host) {
        unsigned count = 0;

        for (unsigned i = 0; i < host->call_count; i++)
                count += host->calls[i].state == CALL_PENDING;
        return count;
}

/* Every host numbers its ids from 0, so that a misrouted response matches a pending id. */
static void send_call(struct chaos *chaos, struct chaos_host *host) {
        unsigned id = host->call_count++;

        INVARIANT(chaos->last_nonce + 1 < MAX_NONCES);
        host->calls[id] = (struct chaos_call){ ++chaos->last_nonce, CALL_PENDING };
        send_line(host,
                  "{\"jsonrpc\":\"2.0\",\"id\":%u,\"method\":\"tools/"
                  "call\",\"params\":{\"name\":\"t\",\"arguments\":{\"nonce\":%u,\"host\":%u,\"caller\":%d,"
                  "\"delay_ms\":%u}}}\n",
                  id, chaos->last_nonce, host->serial, host->scope ? -(int)host->scope : (int)host->serial,
                  get_random_index(chaos, 4) ? 0 : get_random_index(chaos, 8));
        if (get_random_index(chaos, 16) == 0) {
                host->calls[id].state = CALL_CANCELLED;
                send_line(host,
                          "{\"jsonrpc\":\"2.0\",\"method\":\"notifications/"
                          "cancelled\",\"params\":{\"requestId\":%u}}\n",
                          id);
        }
}

static void send_next_calls(struct chaos *chaos, struct chaos_host *host) {
        while (host->call_count < host->total_call_count &&
               (host->is_piping || count_pending_calls(host) == 0 || get_random_index(chaos, 3) == 0))
                send_call(chaos, host);
        if (host->call_count < host->total_call_count || host->input < 0)
                return;
        if (host->will_be_killed) {
                chaos->client_kill_count++;
                host_kill(host);
        } else if (host->is_piping || count_pending_calls(host) == 0) {
                host->input = fd_close(host->input);
        }
}

void host_start(struct chaos *chaos, struct chaos_host *host) {
        CLEANUP(freep) char *self = realpath("/proc/self/exe", nullptr);
        char tenant[32], scope[32];

        *host = (struct chaos_host){
                .mode = get_random_index(chaos, 4),
                .tenant = get_random_index(chaos, TENANT_COUNT),
                .serial = ++chaos->last_serial,
                .total_call_count = 1 + get_random_index(chaos, MAX_CALLS),
                .will_be_killed = get_random_index(chaos, 4) > 0,
                .last_output_at = get_monotonic_time(),
                .started_at = get_monotonic_time(),
                .broker_kill_count = chaos->broker_kill_count,
        };
        if (host->mode == MODE_PRIVATE && get_random_index(chaos, 2))
                host->scope = 1 + get_random_index(chaos, SCOPE_COUNT);
        snprintf(tenant, sizeof(tenant), "TENANT=%u", host->tenant);
        snprintf(scope, sizeof(scope), "--scope=%u", host->scope);

        host->is_dedicated = host->mode == MODE_PRIVATE && !host->scope && host->tenant > 0;
        host->is_piping = !host->is_dedicated && !host->will_be_killed && get_random_index(chaos, 2);

        static const char *const private_variants[TENANT_COUNT] = { "--spares=1", "--park-after=30s",
                                                                    "--park-after=none" };
        const char *variant =
                host->scope ? scope : private_variants[host->mode == MODE_PRIVATE ? host->tenant : 2];
        const char *arguments[] = { "mcpool",
                                    "run",
                                    "--socket=socket",
                                    "--mode",
                                    mode_get_name(host->mode),
                                    variant,
                                    "--idle-timeout=1s",
                                    "--drain-timeout=500ms",
                                    "--",
                                    self,
                                    "--server",
                                    nullptr };
        const char *environment[] = { tenant, "XDG_RUNTIME_DIR=/nonexistent", "MCPOOL_BROKER_TIMEOUT=20s",
                                      host->is_dedicated && !host->will_be_killed ? CLEAN_EXIT_VARIABLE "=1"
                                                                                  : nullptr,
                                      nullptr };
        spawn_shim(chaos, host, (char **)arguments, (char **)environment);
        send_line(host, "{\"jsonrpc\":\"2.0\",\"id\":\"initialize\",\"method\":\"initialize\",\"params\":{"
                        "\"protocolVersion\":\"2025-11-25\",\"capabilities\":{}}}\n");
        if (host->is_piping)
                send_next_calls(chaos, host);
}

static struct server_report parse_server_report(struct span result) {
        struct json_cursor cursor = json_enter(json_get(result, "report"));
        int64_t values[6] = {};
        struct span value;

        for (size_t i = 0; i < ARRAY_SIZE(values) && json_next_element(&cursor, &value); i++)
                json_to_integer(value, &values[i]);
        return (struct server_report){ values[0], values[1], values[2], values[3], values[4], values[5] };
}

static void check_result(struct chaos *chaos, struct chaos_host *host, const struct chaos_call *call,
                         struct span result) {
        struct server_report report = parse_server_report(result);
        bool is_exclusive = host->mode == MODE_PRIVATE || host->mode == MODE_REUSE;

        chaos->result_count++;
        if (report.nonce != call->nonce)
                report_violation(chaos, host, "received the response to another call");
        if (report.tenant != host->tenant || (host->mode == MODE_PRIVATE && report.caller_count != 1))
                report_violation(chaos, host, "was served by another tenant's or client's server");
        if ((is_exclusive && report.cross_client_count > 0) ||
            (host->mode == MODE_SERIAL && report.overlap_count > 0))
                report_violation(chaos, host, "was granted a session with a call in flight");
        if (is_exclusive && host->server && host->server != report.pid)
                report_violation(chaos, host, "changed session without an error response");
        host->server = (pid_t)report.pid;
}

static void check_error(struct chaos *chaos, struct chaos_host *host, struct span error) {
        bool is_loss_expected =
                chaos->broker_kill_count > host->broker_kill_count || !host->server ||
                chaos->killed_at[host->server % ARRAY_SIZE(chaos->killed_at)] + 5 * SECOND > host->started_at;
        bool is_exclusive = host->mode == MODE_PRIVATE || host->mode == MODE_REUSE;
        int code = message_get_error_code(error);

        chaos->error_count++;
        if (code != ERROR_SESSION_LOST && code != ERROR_SCOPE_LOST && code != ERROR_BROKER_LOST &&
            code != ERROR_START_FAILED)
                report_violation(chaos, host, "unexpected error code: %.*s", SPAN_ARGS(error));
        else if (is_exclusive && !is_loss_expected)
                report_violation(chaos, host, "lost a session whose server was not killed: %.*s",
                                 SPAN_ARGS(error));
        host->server = 0;
}

static void handle_line(struct chaos *chaos, struct chaos_host *host, struct span line) {
        bool was_broker_killed = chaos->broker_kill_count > host->broker_kill_count;
        struct parse_error error;
        struct message message;
        int64_t id;

        if (!message_parse(&message, line, &error)) {
                if (!was_broker_killed && !host->was_server_killed)
                        report_violation(chaos, host, "received an invalid message");
                return;
        }
        if (!json_to_integer(message.id, &id)) {
                /* A host whose `initialize` fails sends no calls. */
                if (message.kind == MESSAGE_ERROR && !host->is_initialized)
                        host->total_call_count = 0;
                host->is_initialized = true;
                return;
        }

        struct chaos_call *call = id < host->call_count ? &host->calls[id] : nullptr;
        if (!call || (call->state == CALL_COMPLETED &&
                      !(was_broker_killed && message_get_error_code(message.error) == ERROR_BROKER_LOST))) {
                report_violation(chaos, host, "received a duplicate response");
                return;
        }
        call->state = CALL_COMPLETED;
        if (message.kind == MESSAGE_RESULT)
                check_result(chaos, host, call, message.result);
        else
                check_error(chaos, host, message.error);
}

void host_read(struct chaos *chaos, struct chaos_host *host) {
        struct buffer *output_buffer = &host->output_buffer;
        ssize_t count = read(host->output, buffer_reserve(output_buffer, 64 * KIB), 64 * KIB);

        if (count <= 0) {
                /* If a dedicated server is killed while no broker runs, its shim exits too. */
                bool is_exit_expected =
                        host->was_server_killed && chaos->broker_kill_count > host->broker_kill_count;

                if (!is_exit_expected && (host->input >= 0 || count_pending_calls(host) > 0))
                        report_violation(chaos, host, "exited with a pending request");
                host_kill(host);
                return;
        }
        output_buffer->size += (size_t)count;
        host->last_output_at = get_monotonic_time();
        for (const char *end; (end = memchr(output_buffer->data, '\n', output_buffer->size));
             buffer_drop(output_buffer, (size_t)(end - output_buffer->data) + 1))
                handle_line(chaos, host,
                            (struct span){ output_buffer->data, (size_t)(end - output_buffer->data) });
        if (host->is_initialized)
                send_next_calls(chaos, host);
}
