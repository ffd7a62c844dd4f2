#include "client/cli/shim.h"

#include <signal.h>
#include <sys/mman.h>

#include "client/cli/cli.h"
#include "client/lib/launch.h"
#include "common/deadline.h"

/* Stderr data that the host has not read beyond this size appears only in the log. */
constexpr size_t MAX_QUEUED_STDERR_SIZE = 256 * KIB;

/* After MAX_FAST_RECONNECTS consecutive short attachments, each reconnect is delayed. */
constexpr uint64_t FAST_RECONNECT_INTERVAL = SECOND;
constexpr size_t MAX_FAST_RECONNECTS = 5;
constexpr uint64_t RECONNECT_DELAY = 250 * MILLISECOND;

int shim_init(struct shim *shim, const struct mcpool_target *target, const char *socket_path) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        int *passed_fds = shim->checkout.fds;

        *shim = (struct shim){
                .options = { .can_start_broker = true,
                             .needs_configured_broker = target->spec->server,
                             .check_confinement = true },
                .control = CONTROL_SOCKET_CLOSED,
                .checkout = { .type = FRAME_CHECKOUT, .tag = 1, .spec = target->spec, .fds = FRAME_NO_FDS },
                .attached_at = get_monotonic_time(),
        };
        if (endpoint_init(&shim->options.endpoint, socket_path, &error_message) < 0)
                return error_set(MCPOOL_E_NO_BROKER, "%s", buffer_to_string(&error_message));
        passed_fds[FRAME_FD_LEDGER] = memfd_create("mcpool-ledger", MFD_CLOEXEC | MFD_ALLOW_SEALING);
        if (passed_fds[FRAME_FD_LEDGER] < 0)
                return error_set_system(errno, "create the ledger");

        int r = target_open_owner(target, &passed_fds[FRAME_FD_OWNER]) ?: host_streams_open(&shim->streams);
        passed_fds[FRAME_FD_INPUT] = shim->streams.input;
        passed_fds[FRAME_FD_OUTPUT] = shim->streams.output;
        shim->checkout.is_piped = shim->streams.is_piped;
        shim->options.host_pid = shim->streams.host_pid;
        return r;
}

void shim_deinit(struct shim *shim) {
        control_socket_close(&shim->control);
        host_streams_deinit(&shim->streams);
}

/* A broker that is stopping has removed its socket, and holds its lock until it has drained. */
static bool is_broker_draining(const struct shim *shim) {
        const struct endpoint *endpoint = &shim->options.endpoint;

        return access(endpoint->address.sun_path, F_OK) < 0 && launch_is_running(endpoint);
}

bool shim_reattach(struct shim *shim, shim_attach_function attach, void *context) {
        control_socket_close(&shim->control);
        if (get_monotonic_time() - shim->attached_at > FAST_RECONNECT_INTERVAL)
                shim->fast_reconnect_count = 0;
        else if (++shim->fast_reconnect_count > MAX_FAST_RECONNECTS)
                deadline_poll(nullptr, 0, get_monotonic_time() + RECONNECT_DELAY);

        /* The previous broker may drain for longer than the connect timeout. */
        int r = attach(context);
        while (r == MCPOOL_E_NO_BROKER && is_broker_draining(shim))
                r = attach(context);
        shim->attached_at = get_monotonic_time();
        if (r != MCPOOL_OK)
                cli_warn("broker connection lost; reconnect to %s failed: %s",
                         shim->options.endpoint.address.sun_path, mcpool_error());
        return r == MCPOOL_OK;
}

static int attach_pooled(void *context) {
        struct shim *shim = context;

        shim->options.first_frame = &shim->checkout;
        return control_socket_open(&shim->control, &shim->options);
}

/* Sets `*revents` to the events of `fd`. Returns STATUS_CONTINUE or an exit status. */
static int poll_once(struct shim *shim, int fd, short *revents) {
        struct pollfd watch = { .fd = fd, .events = POLLIN };
        int r = host_streams_poll(&shim->streams, &watch, 1);

        *revents = watch.revents;
        if (r < 0)
                return cli_fail(EXIT_FAILURE, "cannot wait for the broker: %s", strerror(-r));
        if (shim->streams.is_output_closed)
                return EXIT_SUCCESS;
        /* A host that has closed stdin may exit and leave the responses to another process. */
        if (shim->streams.has_host_exited && !fd_is_ready(STDIN_FILENO, POLLHUP | POLLRDHUP))
                return cli_fail(EXIT_FAILURE, "the host (pid %d) has exited", shim->streams.host_pid);
        return STATUS_CONTINUE;
}

static int reattach_pooled(struct shim *shim) {
        return shim_reattach(shim, attach_pooled, shim) ? STATUS_CONTINUE : EXIT_NO_BROKER;
}

/* After `mcpool stop`, the shim starts a broker only when the host sends more input. */
static int reattach_on_demand(struct shim *shim) {
        int status = STATUS_CONTINUE;
        short revents = 0;

        control_socket_close(&shim->control);
        while (status == STATUS_CONTINUE && !revents)
                status = poll_once(shim, shim->streams.input, &revents);
        if (status != STATUS_CONTINUE)
                return status;
        return host_streams_has_input(&shim->streams) ? reattach_pooled(shim) : EXIT_SUCCESS;
}

static int read_control_frame(struct shim *shim) {
        struct frame frame;
        int r = control_socket_receive(&shim->control, &frame, 0);

        if (r == MCPOOL_E_BROKER_LOST)
                return reattach_pooled(shim);
        if (r != MCPOOL_OK)
                return r == MCPOOL_E_TIMEOUT ? STATUS_CONTINUE : cli_fail_library(r);
        if (frame.type == FRAME_STDERR)
                relay_enqueue(&shim->streams.relays[RELAY_STDERR], frame.text, MAX_QUEUED_STDERR_SIZE);
        if (frame.type != FRAME_ENDED)
                return STATUS_CONTINUE;
        if (frame.code == ERROR_STOPPING)
                return reattach_on_demand(shim);
        if (frame.code == ERROR_NONE)
                return EXIT_SUCCESS;
        host_streams_flush(&shim->streams);
        return cli_fail(EXIT_FAILURE, "%.*s", SPAN_ARGS(frame.text));
}

int shim_run_pooled(struct shim *shim, int *exit_status) {
        int r = attach_pooled(shim), status = STATUS_CONTINUE;

        if (r != MCPOOL_OK)
                return r;
        signal(SIGPIPE, SIG_IGN);
        while (status == STATUS_CONTINUE) {
                short revents = frame_reader_has_frame(&shim->control.reader) ? POLLIN : 0;

                if (!revents)
                        status = poll_once(shim, shim->control.fd, &revents);
                if (status == STATUS_CONTINUE && revents)
                        status = read_control_frame(shim);
        }
        control_socket_close(&shim->control);
        *exit_status = host_streams_flush(&shim->streams) ? status : MAX(status, EXIT_FAILURE);
        return MCPOOL_OK;
}
