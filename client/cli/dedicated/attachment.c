#include "client/cli/dedicated/attachment.h"

#include <sys/prctl.h>
#include <sys/socket.h>

#include "common/deadline.h"

constexpr uint64_t RETRY_DELAY = 10 * MILLISECOND;
/* A result besides enum mcpool_status: the broker is stopping or has died, so connect again. */
constexpr int STATUS_RETRY = 1;

static void send_message(const struct attachment *attachment, enum shim_message_kind kind) {
        shim_message_send(attachment->socket, &(struct shim_message){ .kind = kind });
}

/* If the descriptors cannot be sent, sends that error instead. The control socket reveals a dead broker. */
static void send_server(const struct attachment *attachment, int error) {
        const struct server *server = attachment->server;
        struct shim_message message = { .kind = SHIM_SERVER_STARTED,
                                        .error = error,
                                        .keeper_pid = server->keeper_pid,
                                        .server_pid = server->pid };

        memcpy(message.fds, server->fds, sizeof(message.fds));
        int r = shim_message_send(attachment->socket, &message);
        if (r < 0 && !error)
                send_server(attachment, -r);
}

static void handle_message(struct attachment *attachment, enum shim_message_kind kind) {
        struct host_streams *streams = &attachment->shim->streams;

        if (kind == SHIM_START_SERVER)
                send_server(attachment, -server_start(attachment->server));
        else if (kind == SHIM_RELEASE_SERVER)
                server_release(attachment->server);
        else if (kind == SHIM_CLOSE_SERVER_INPUT)
                server_close_fd(attachment->server, LAUNCH_STDIN);
        else if (kind == SHIM_CLOSE_SERVER_OUTPUT)
                host_streams_mark_output_closed(streams);
        else if (kind == SHIM_CLOSE_HOST_INPUT)
                host_streams_close_input(streams);
        else if (kind == SHIM_CLOSE_HOST_OUTPUT)
                host_streams_close_output(streams);
        attachment->is_half_closed |= kind == SHIM_CLOSE_HOST_INPUT || kind == SHIM_CLOSE_HOST_OUTPUT;
}

void attachment_handle_messages(struct attachment *attachment) {
        struct shim_message message;
        int r = 0;

        while (attachment->socket >= 0 && (r = shim_message_receive(attachment->socket, &message)) == 0)
                handle_message(attachment, message.kind);
        if (r != -EAGAIN)
                attachment->socket = fd_close(attachment->socket);
}

void attachment_report_closed_output(struct attachment *attachment) {
        attachment->is_half_closed = true;
        send_message(attachment, SHIM_HOST_OUTPUT_CLOSED);
        server_close_output(attachment->server);
}

void attachment_close(struct attachment *attachment) {
        control_socket_close(&attachment->shim->control);
        attachment->socket = fd_close(attachment->socket);
}

/* Sends the checkout only after the broker's hello, so that a stopped broker never holds the host's pipes. */
static int send_checkout(struct attachment *attachment, uint64_t deadline) {
        struct shim *shim = attachment->shim;
        struct frame checkout = shim->checkout;
        const struct options *pool_options = &checkout.spec->options;
        struct connect_options options = shim->options;
        int was_subreaper = 0, pair[2];

        options.deadline = deadline;
        options.passes_pids = true;
        options.check_confinement = options_allow_parking(pool_options) || pool_options->on_stop;

        /* An autostarted broker must not be reparented to this process. */
        prctl(PR_GET_CHILD_SUBREAPER, &was_subreaper);
        prctl(PR_SET_CHILD_SUBREAPER, 0);
        int r = control_socket_open(&shim->control, &options);
        prctl(PR_SET_CHILD_SUBREAPER, was_subreaper);
        if (r != MCPOOL_OK)
                return r == MCPOOL_E_TIMEOUT ? MCPOOL_E_NO_BROKER : r;
        if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) < 0)
                return error_set_system(errno, "create a socket pair");
        attachment->socket = pair[0];
        checkout.fds[FRAME_FD_SHIM] = pair[1];
        r = control_socket_send(&shim->control, &checkout);
        close(pair[1]);
        return r == MCPOOL_E_BROKER_LOST ? STATUS_RETRY : r;
}

static int receive_rejection(struct control_socket *control, uint64_t deadline) {
        struct frame frame;
        int r = control_socket_receive(control, &frame, deadline);

        if (r != MCPOOL_OK)
                return r == MCPOOL_E_BROKER_LOST ? STATUS_RETRY : MCPOOL_E_NO_BROKER;
        error_record(frame.code, "%.*s", SPAN_ARGS(frame.text));
        return frame.code == ERROR_STOPPING ? STATUS_RETRY : MCPOOL_E_ENDED;
}

/* A broker that rejects the checkout closes the shim link, and sends the reason on the control socket. */
static int wait_for_message(struct attachment *attachment, enum shim_message_kind expected,
                            uint64_t deadline) {
        struct control_socket *control = &attachment->shim->control;

        for (struct shim_message message; deadline_wait(attachment->socket, POLLIN, deadline) == 0;) {
                if (shim_message_receive(attachment->socket, &message) < 0)
                        return receive_rejection(control, deadline);
                if (message.kind == expected)
                        return MCPOOL_OK;
        }
        return error_set(MCPOOL_E_NO_BROKER,
                         "the broker (pid %d) granted no session in time: stalled or at --max-sessions",
                         control->broker_pid);
}

static int open_with_retry(struct attachment *attachment, enum shim_message_kind expected, uint64_t timeout) {
        uint64_t deadline = get_monotonic_time() + timeout;

        for (;;) {
                int r = send_checkout(attachment, deadline);

                r = r ?: wait_for_message(attachment, expected, deadline);
                if (r != MCPOOL_OK)
                        attachment_close(attachment);
                if (r != STATUS_RETRY)
                        return r;
                if (get_monotonic_time() + RETRY_DELAY >= deadline)
                        return MCPOOL_E_NO_BROKER;
                deadline_poll(nullptr, 0, get_monotonic_time() + RETRY_DELAY);
        }
}

int attachment_open(struct attachment *attachment, uint64_t timeout) {
        int r = open_with_retry(attachment, SHIM_LEASE_OPENED, timeout);

        if (r == MCPOOL_OK)
                send_message(attachment, SHIM_BEGIN);
        return r;
}

int attachment_open_with_server(struct attachment *attachment, uint64_t timeout) {
        int r = open_with_retry(attachment, SHIM_START_SERVER, timeout);

        if (r != MCPOOL_OK)
                return r;
        r = server_start(attachment->server);
        if (r < 0) {
                attachment_close(attachment);
                return error_set_system(r, "start the keeper");
        }
        send_server(attachment, 0);
        return MCPOOL_OK;
}

static uint32_t read_ledger_flags(const struct attachment *attachment) {
        uint32_t flags = 0;
        int fd = attachment->shim->checkout.fds[FRAME_FD_LEDGER];

        return pread(fd, &flags, sizeof(flags), SHIM_LEDGER_FLAGS_OFFSET) < 0 ? SHIM_LEDGER_BUSY : flags;
}

bool attachment_is_intact(const struct attachment *attachment) {
        return attachment->server->is_in_use && !(read_ledger_flags(attachment) & SHIM_LEDGER_BUSY);
}

void attachment_mark_lost(const struct attachment *attachment) {
        uint32_t flags = read_ledger_flags(attachment) | SHIM_LEDGER_BUSY;

        INVARIANT(pwrite(attachment->shim->checkout.fds[FRAME_FD_LEDGER], &flags, sizeof(flags),
                         SHIM_LEDGER_FLAGS_OFFSET) == sizeof(flags));
}
