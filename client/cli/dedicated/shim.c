#include "client/cli/dedicated/shim.h"

#include "client/cli/cli.h"
#include "client/cli/dedicated/attachment.h"
#include "common/environment_filter.h"

#define BROKER_TIMEOUT_VARIABLE "MCPOOL_BROKER_TIMEOUT"
/* Together with the start of the server, this stays under one second. */
constexpr uint64_t DEFAULT_BROKER_TIMEOUT = 850 * MILLISECOND;

/* Bounded, since a running server's data and signals are delayed while the shim waits for a broker. */
constexpr uint64_t MAX_BROKER_TIMEOUT = CONTROL_TIMEOUT;

enum shim_state {
        SHIM_ATTACHED,
        SHIM_WAITING_FOR_INPUT, /* the broker was stopped; the host's next input starts another */
        SHIM_RELAYING,          /* there is no broker, and the shim relays the data itself */
        SHIM_ENDED,             /* the lease has ended, and the shim waits for the server's exit */
};

enum {
        WATCH_SIGNALS,
        WATCH_KEEPER,
        WATCH_SHIM_LINK,
        WATCH_CONTROL,
        WATCH_INPUT,
        WATCH_TO_SERVER,
        WATCH_TO_HOST,
        WATCH_COUNT
};

struct dedicated_shim {
        struct shim *shim;
        struct server server;
        struct attachment attachment;
        enum shim_state state;
        struct relay to_server, to_host; /* in SHIM_RELAYING */
        uint64_t broker_timeout;
        bool has_handled_output_close;
        bool is_host_disconnected;
        int failure_status; /* the exit status if the shim itself has failed, otherwise 0 */
};

static void fail_shim(struct dedicated_shim *dedicated, int status) {
        attachment_close(&dedicated->attachment);
        server_release(&dedicated->server);
        dedicated->failure_status = status;
        dedicated->state = SHIM_ENDED;
}

/* Stops forwarding data, for a server that is already terminating. */
static void abort_forwarding(struct dedicated_shim *dedicated) {
        attachment_close(&dedicated->attachment);
        server_close_fd(&dedicated->server, LAUNCH_STDIN);
        relay_stop(&dedicated->to_server);
        relay_stop(&dedicated->to_host);
        dedicated->state = SHIM_ENDED;
}

static void start_relaying(struct dedicated_shim *dedicated) {
        const struct host_streams *streams = &dedicated->shim->streams;
        const int *fds = dedicated->server.fds;

        server_close_fd(&dedicated->server, LAUNCH_STDERR);
        dedicated->to_server = RELAY_INIT(streams->input, fds[LAUNCH_STDIN], SIZE_MAX);
        dedicated->to_host = RELAY_INIT(fds[LAUNCH_STDOUT], streams->output, PIPE_BUF);
        dedicated->state = SHIM_RELAYING;
}

/* Propagates EOF and EPIPE in both directions. */
static void run_relays(struct dedicated_shim *dedicated, const struct pollfd *watches) {
        struct relay *to_server = &dedicated->to_server, *to_host = &dedicated->to_host;
        struct host_streams *streams = &dedicated->shim->streams;

        if (watches[WATCH_TO_SERVER].revents) {
                relay_transfer(to_server);
                if (to_server->error)
                        host_streams_close_input(streams);
                if (to_server->from < 0)
                        server_close_fd(&dedicated->server, LAUNCH_STDIN);
        }
        if (watches[WATCH_TO_HOST].revents && to_host->from >= 0) {
                relay_transfer(to_host);
                if (to_host->from < 0)
                        host_streams_close_output(streams);
                if (to_host->error)
                        host_streams_mark_output_closed(streams);
        }
}

static int attach_without_server(void *context) {
        return attachment_open(context, CONTROL_TIMEOUT);
}

static void reattach_dedicated(struct dedicated_shim *dedicated) {
        if (shim_reattach(dedicated->shim, attach_without_server, &dedicated->attachment))
                dedicated->state = SHIM_ATTACHED;
        else
                fail_shim(dedicated, EXIT_NO_BROKER);
}

/* Keeps the running server, and attaches it to the next broker or else relays without one. */
static void resume_forwarding(struct dedicated_shim *dedicated, bool can_reattach) {
        const struct server *server = &dedicated->server;

        if (server->is_running && server->fds[LAUNCH_STDIN] >= 0 && !dedicated->attachment.is_half_closed) {
                if (can_reattach && attachment_open_with_server(&dedicated->attachment,
                                                                dedicated->broker_timeout) == MCPOOL_OK)
                        return;
                cli_warn("relaying to the server without the pool: %s", mcpool_error());
        }
        start_relaying(dedicated);
}

/* `code` is ERROR_BROKER_LOST if the broker has died. mcpool_error() has the reason. */
static void handle_lease_end(struct dedicated_shim *dedicated, enum error_code code) {
        struct attachment *attachment = &dedicated->attachment;
        struct server *server = &dedicated->server;
        bool is_broker_lost = code == ERROR_BROKER_LOST || code == ERROR_STOPPING;

        attachment_handle_messages(attachment);
        attachment_close(attachment);
        if (code == ERROR_NONE || code == ERROR_START_FAILED) {
                if (server->is_running)
                        server_release(server);
                dedicated->state = SHIM_ENDED;
        } else if (code != ERROR_SESSION_LOST && attachment_is_intact(attachment)) {
                resume_forwarding(dedicated, is_broker_lost);
        } else if (!is_broker_lost) {
                fail_shim(dedicated, cli_fail(EXIT_FAILURE, "%s", mcpool_error()));
        } else if (server->is_in_use &&
                   (dedicated->is_host_disconnected || (server->was_signaled && !server->is_running))) {
                abort_forwarding(dedicated);
        } else {
                server_release(server);
                attachment_mark_lost(attachment);
                dedicated->state = SHIM_WAITING_FOR_INPUT;
                if (code == ERROR_BROKER_LOST)
                        reattach_dedicated(dedicated);
        }
}

static void handle_control_socket(struct dedicated_shim *dedicated) {
        struct frame frame;
        int r;

        while ((r = control_socket_receive(&dedicated->shim->control, &frame, 0)) == MCPOOL_OK &&
               frame.type != FRAME_ENDED)
                continue;
        if (r == MCPOOL_OK) {
                error_record(frame.code, "%.*s", SPAN_ARGS(frame.text));
                handle_lease_end(dedicated, frame.code);
        } else if (r == MCPOOL_E_BROKER_LOST) {
                handle_lease_end(dedicated, ERROR_BROKER_LOST);
        } else if (r != MCPOOL_E_TIMEOUT) {
                fail_shim(dedicated, cli_fail_library(r));
        }
}

static bool is_input_closed(const struct host_streams *streams) {
        return streams->is_input_closed || fd_is_ready(streams->input, POLLHUP | POLLRDHUP);
}

static void handle_host_events(struct dedicated_shim *dedicated) {
        const struct host_streams *streams = &dedicated->shim->streams;

        if (streams->is_output_closed && !dedicated->has_handled_output_close) {
                dedicated->has_handled_output_close = true;
                relay_stop(&dedicated->to_host);
                attachment_report_closed_output(&dedicated->attachment);
        }
        if (dedicated->is_host_disconnected ||
            !(streams->has_host_exited || (streams->is_output_closed && is_input_closed(streams))))
                return;
        dedicated->is_host_disconnected = true;
        server_stop(&dedicated->server);
        /* If another process keeps stdin open, the broker would never see EOF, so disconnect from it. */
        if (!is_input_closed(streams) || dedicated->state == SHIM_WAITING_FOR_INPUT)
                abort_forwarding(dedicated);
}

static struct pollfd get_input_watch(const struct dedicated_shim *dedicated) {
        const struct host_streams *streams = &dedicated->shim->streams;
        bool is_waiting_for_eof = streams->is_output_closed && !dedicated->is_host_disconnected;

        if (dedicated->state == SHIM_WAITING_FOR_INPUT)
                return (struct pollfd){ .fd = streams->input, .events = POLLIN };
        return (struct pollfd){ .fd = is_waiting_for_eof ? streams->input : -1, .events = POLLRDHUP };
}

static void handle_events(struct dedicated_shim *dedicated) {
        struct server *server = &dedicated->server;
        struct shim *shim = dedicated->shim;
        struct pollfd watches[WATCH_COUNT] = {
                [WATCH_SIGNALS] = { .fd = server->signals.fd, .events = POLLIN },
                [WATCH_KEEPER] = { .fd = server->keeper_socket, .events = POLLIN },
                [WATCH_SHIM_LINK] = { .fd = dedicated->attachment.socket, .events = POLLIN },
                [WATCH_CONTROL] = { .fd = shim->control.fd, .events = POLLIN },
                [WATCH_INPUT] = get_input_watch(dedicated),
                [WATCH_TO_SERVER] = relay_get_pollfd(&dedicated->to_server),
                [WATCH_TO_HOST] = relay_get_pollfd(&dedicated->to_host),
        };
        int r = host_streams_poll(&shim->streams, watches, WATCH_COUNT);

        if (r < 0)
                exit(cli_fail(EXIT_FAILURE, "cannot wait for the server: %s", strerror(-r)));
        if (watches[WATCH_KEEPER].revents)
                server_handle_report(server);
        if (watches[WATCH_SIGNALS].revents)
                server_handle_signals(server);
        if (watches[WATCH_SHIM_LINK].revents)
                attachment_handle_messages(&dedicated->attachment);
        if (dedicated->state == SHIM_RELAYING)
                run_relays(dedicated, watches);
        handle_host_events(dedicated);

        bool is_input_ready = dedicated->state == SHIM_WAITING_FOR_INPUT && watches[WATCH_INPUT].revents;
        if (dedicated->state == SHIM_ATTACHED && watches[WATCH_CONTROL].revents)
                handle_control_socket(dedicated);
        else if (is_input_ready && host_streams_has_input(&shim->streams))
                reattach_dedicated(dedicated);
        else if (is_input_ready)
                dedicated->state = SHIM_ENDED;
}

static bool is_finished(const struct dedicated_shim *dedicated) {
        if (dedicated->server.is_running)
                return false;
        return dedicated->state == SHIM_ENDED || dedicated->state == SHIM_RELAYING ||
               (dedicated->is_host_disconnected && dedicated->shim->streams.is_output_closed);
}

/* Runs in a fork of the exiting shim, while a descendant of the server holds the server's stdout: a detached
 * job, or the real server behind a launcher. Descendants that are not detached end at the host's EOF. */
[[noreturn]] static void relay_for_descendants(struct dedicated_shim *dedicated) {
        struct server *server = &dedicated->server;

        process_title_set("mcpool-relay");
        if (dedicated->state != SHIM_RELAYING)
                start_relaying(dedicated);
        while (relay_get_pollfd(&dedicated->to_host).fd >= 0 && dedicated->state == SHIM_RELAYING) {
                if (server->fds[LAUNCH_STDIN] < 0)
                        server_stop(server);
                handle_events(dedicated);
        }
        _exit(!host_streams_flush(&dedicated->shim->streams));
}

/* Returns the shim's exit status. */
static int serve_host(struct dedicated_shim *dedicated) {
        struct server *server = &dedicated->server;

        while (!is_finished(dedicated))
                handle_events(dedicated);

        int output = server->fds[LAUNCH_STDOUT];
        bool has_descendant = server_end_cleanly(server) && output >= 0 && !fd_is_ready(output, POLLHUP);

        attachment_close(&dedicated->attachment);
        /* The server has exited, so all its output is already readable. */
        while (!has_descendant && dedicated->state == SHIM_RELAYING && relay_has_data(&dedicated->to_host))
                handle_events(dedicated);

        bool is_flushed = host_streams_flush(&dedicated->shim->streams);
        if (has_descendant && fork() == 0)
                relay_for_descendants(dedicated);
        relay_deinit(&dedicated->to_server);
        relay_deinit(&dedicated->to_host);
        if (dedicated->failure_status || !is_flushed)
                return dedicated->failure_status ?: EXIT_FAILURE;
        return signals_mirror_exit(server->status);
}

/* If the server could run without a broker, waits until it is started; otherwise only for the lease. */
static int attach_initially(struct dedicated_shim *dedicated, bool can_run_standalone) {
        const struct options *options = &dedicated->server.spec->options;
        struct attachment *attachment = &dedicated->attachment;

        if (!can_run_standalone)
                return attachment_open(attachment, CONTROL_TIMEOUT);
        if (options_is_set(options, OPTION_WAIT_TIMEOUT) || options_allow_parking(options))
                return attachment_open(attachment, dedicated->broker_timeout);
        return attachment_open_with_server(attachment, dedicated->broker_timeout);
}

static void init_shim(struct dedicated_shim *dedicated, struct shim *shim) {
        *dedicated = (struct dedicated_shim){
                .shim = shim,
                .attachment = { .shim = shim, .server = &dedicated->server, .socket = -1 },
                .to_server = RELAY_NONE,
                .to_host = RELAY_NONE,
        };
}

/* Gets how long to wait for a broker before running without one. Returns an enum mcpool_status. */
static int get_broker_timeout(const struct options *options, uint64_t *timeout) {
        /* The parser's message is not shown, since it suggests durations over the maximum. */
        CLEANUP(buffer_deinit) struct buffer parser_message = {};
        struct span text = span_from_string(getenv(BROKER_TIMEOUT_VARIABLE));

        *timeout = DEFAULT_BROKER_TIMEOUT;
        int r = text.size ? duration_parse(text, timeout, &parser_message) : 0;
        if (r < 0 || *timeout == 0 || *timeout > MAX_BROKER_TIMEOUT)
                return error_set(MCPOOL_E_INVALID, "%s: \"%.64s\" is not a duration from 1ms to %us",
                                 BROKER_TIMEOUT_VARIABLE, text.data, (unsigned)(MAX_BROKER_TIMEOUT / SECOND));
        if (options_is_set(options, OPTION_WAIT_TIMEOUT))
                *timeout = MAX(*timeout, MIN(options->wait_timeout, MAX_BROKER_TIMEOUT));
        return MCPOOL_OK;
}

int shim_run_dedicated(struct shim *shim, bool can_run_standalone, int *exit_status) {
        const struct options *options = &shim->checkout.spec->options;
        CLEANUP(spec_freep) struct spec *spec = nullptr;
        struct dedicated_shim dedicated;

        init_shim(&dedicated, shim);

        int r = get_broker_timeout(options, &dedicated.broker_timeout);
        if (r != MCPOOL_OK)
                return r;
        /* The responses of a parkable server may be shared with other hosts. */
        if (options_allow_parking(options) &&
            (spec_copy(&spec, shim->checkout.spec) < 0 || filter_volatile_variables(spec) < 0))
                return error_set_system(ENOMEM, "copy the environment");

        r = server_init(&dedicated.server, spec ?: shim->checkout.spec);
        if (r < 0)
                return error_set_system(r, "create a signalfd");
        r = attach_initially(&dedicated, can_run_standalone);
        if (r == MCPOOL_OK)
                *exit_status = serve_host(&dedicated);
        else
                signals_restore(&dedicated.server.signals);
        return r;
}

int shim_run_standalone(const struct spec *spec) {
        CLEANUP(shim_deinit) struct shim shim = { .control = CONTROL_SOCKET_CLOSED };
        struct dedicated_shim dedicated;
        int r = host_streams_open(&shim.streams);

        if (r != MCPOOL_OK)
                return cli_fail_library(r);
        init_shim(&dedicated, &shim);
        r = server_init(&dedicated.server, spec) ?: server_start(&dedicated.server);
        if (r < 0)
                return cli_fail_exec(spec->arguments.items[0], -r);
        start_relaying(&dedicated);
        return serve_host(&dedicated);
}
