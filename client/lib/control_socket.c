#include "client/lib/control_socket.h"

#include <sys/socket.h>

#include "client/lib/confinement.h"
#include "client/lib/launch.h"
#include "common/deadline.h"

constexpr uint64_t BROKER_START_TIMEOUT = 5 * SECOND; /* for a configured broker that is starting */
constexpr uint64_t INITIAL_RETRY_DELAY = MILLISECOND;
constexpr uint64_t MAX_RETRY_DELAY = 64 * MILLISECOND;
#define NO_RESPONSE_FORMAT "the broker (pid %d) does not respond"

/* A result besides enum mcpool_status: a broker is starting or exiting. It also sets mcpool_error(). */
constexpr int STATUS_RETRY = 1;

void control_socket_close(struct control_socket *control) {
        control->fd = fd_close(control->fd);
        frame_reader_deinit(&control->reader);
}

int control_socket_send(struct control_socket *control, const struct frame *frame) {
        int r = frame_send(control->fd, frame, get_monotonic_time() + CONTROL_TIMEOUT);

        if (r == -EMSGSIZE)
                return error_set(MCPOOL_E_INVALID,
                                 "the arguments and environment exceed the frame limit of %zu bytes",
                                 LIMIT_FRAME_BYTES);
        if (r == -ENOMEM || r == -ETOOMANYREFS)
                return error_set_system(r, "send to the broker");
        return r < 0 ? error_set_broker_lost() : MCPOOL_OK;
}

int control_socket_receive(struct control_socket *control, struct frame *out, uint64_t deadline) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        int r = 0;

        while ((r = frame_reader_next(&control->reader, out, &error_message)) == FRAME_E_INCOMPLETE) {
                if (deadline != 0)
                        r = deadline_wait(control->fd, POLLIN, deadline);

                ssize_t size = r < 0 ? r : frame_reader_fill(&control->reader, control->fd);
                if (size == -EAGAIN && deadline == 0)
                        return MCPOOL_E_TIMEOUT;
                if (size == -ETIMEDOUT)
                        return error_set(MCPOOL_E_TIMEOUT, NO_RESPONSE_FORMAT, control->broker_pid);
                if (size == -ENOMEM)
                        return error_set_system(ENOMEM, "read from the broker");
                if (size <= 0 && size != -EAGAIN)
                        return error_set_broker_lost();
        }
        frame_deinit(out);
        if (r < 0)
                return error_set_system(r, "read from the broker");
        if (r > 0)
                return error_set(MCPOOL_E_VERSION,
                                 "the socket's peer (pid %d) is not a broker of this version: %s",
                                 control->broker_pid, buffer_to_string(&error_message));
        return MCPOOL_OK;
}

static int validate_hello(const struct control_socket *control, const struct frame *hello) {
        if (hello->type != FRAME_HELLO || hello->version != FRAME_VERSION)
                return error_set(
                        MCPOOL_E_VERSION,
                        "the running broker uses protocol %u (%.*s), but mcpool " MCPOOL_VERSION " uses %d. "
                        "Run `kill %d`, which lets its calls finish, and retry; or use another socket",
                        hello->version, SPAN_ARGS(hello->text), FRAME_VERSION, control->broker_pid);
        if (hello->code == ERROR_NONE)
                return MCPOOL_OK;
        error_record(hello->code, "the broker rejected this client: %.*s", SPAN_ARGS(hello->text));
        return hello->code == ERROR_STOPPING ? STATUS_RETRY : MCPOOL_E_NO_BROKER;
}

/* After a timeout. A broker that then cannot deliver its hello discards this client and all its frames. */
static int abort_hello(struct control_socket *control) {
        struct frame hello;

        shutdown(control->fd, SHUT_RDWR);
        bool has_late_hello = control_socket_receive(control, &hello, 0) == MCPOOL_OK;
        return error_set(has_late_hello ? MCPOOL_E_TIMEOUT : MCPOOL_E_NO_BROKER, NO_RESPONSE_FORMAT,
                         control->broker_pid);
}

static int exchange_hello(struct control_socket *control, pid_t host_pid, const struct frame *first_frame,
                          uint64_t deadline) {
        struct frame hello = {
                .type = FRAME_HELLO,
                .version = FRAME_VERSION,
                .pid = (uint32_t)host_pid,
                .text = SPAN(MCPOOL_VERSION),
        };
        int r = control_socket_send(control, &hello);

        if (r == MCPOOL_OK && first_frame)
                r = control_socket_send(control, first_frame);
        /* A broker that closed the connection may have sent the reason first. */
        if (r == MCPOOL_OK || r == MCPOOL_E_BROKER_LOST)
                r = control_socket_receive(control, &hello, deadline);
        if (r == MCPOOL_E_TIMEOUT)
                return abort_hello(control);
        if (r == MCPOOL_E_BROKER_LOST)
                return error_set(STATUS_RETRY,
                                 "broker (pid %d) closed the connection before sending its hello frame",
                                 control->broker_pid);
        return r == MCPOOL_OK ? validate_hello(control, &hello) : r;
}

/* With socket activation, the service manager is the peer until the broker also calls listen(). */
static bool is_service_manager(pid_t pid) {
        CLEANUP(buffer_deinit) struct buffer name = {};
        char path[32];

        snprintf(path, sizeof(path), "/proc/%d/comm", pid);
        return buffer_read_file(&name, AT_FDCWD, path, KIB) == 0 &&
               span_starts_with(buffer_to_span(&name), SPAN("systemd"));
}

static int verify_peer(struct control_socket *control, const struct connect_options *options,
                       uint64_t deadline) {
        struct ucred peer;

        if (getsockopt(control->fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }) < 0)
                return error_set_system(errno, "identify the broker");
        if (peer.uid != geteuid())
                return error_set(MCPOOL_E_CONFINED, "the broker at %s belongs to uid %u, not %u",
                                 options->endpoint.address.sun_path, peer.uid, geteuid());
        control->broker_pid = peer.pid;
        if (is_service_manager(peer.pid))
                return exchange_hello(control, 0, nullptr, deadline)
                               ?: error_set(STATUS_RETRY, "systemd has not passed the socket to a broker");

        CLEANUP(buffer_deinit) struct buffer error_message = {};
        bool needs_check = options->check_confinement || (options->passes_pids && peer.pid == 0);
        int r = needs_check ? confinement_compare(peer.pid, &error_message) : 0;
        if (r == 0)
                return exchange_hello(control, options->host_pid, options->first_frame, deadline);

        bool has_exited = r == -ESRCH || deadline_wait(control->fd, POLLRDHUP, 0) == 0;
        return error_set(has_exited ? STATUS_RETRY : MCPOOL_E_CONFINED, "%s",
                         buffer_to_string(&error_message));
}

/* Called when no process listens on the socket. Returns MCPOOL_OK if a broker was started. */
static int ensure_broker_running(const struct connect_options *options, uint64_t deadline) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        const struct endpoint *endpoint = &options->endpoint;
        const char *path = endpoint->address.sun_path;
        uint64_t elapsed = get_monotonic_time() + CONTROL_TIMEOUT - deadline;
        int r = -EBUSY;

        if (options->needs_configured_broker && !launch_is_running(endpoint))
                return error_set(elapsed >= BROKER_START_TIMEOUT ? MCPOOL_E_NO_BROKER : STATUS_RETRY,
                                 "no broker is running at %s; a named server needs `mcpoold --config FILE`",
                                 path);
        if (options->can_start_broker && !options->needs_configured_broker)
                r = launch_broker(endpoint, deadline, &error_message);
        else if (!launch_is_running(endpoint))
                return error_set(MCPOOL_E_NO_BROKER, "no broker is running at %s", path);
        if (r == -EBUSY)
                return error_set(STATUS_RETRY,
                                 "a broker holds %s" ENDPOINT_LOCK " but accepts no connections", path);
        if (r < 0)
                return error_set(MCPOOL_E_NO_BROKER, "cannot start the broker: %s",
                                 buffer_to_string(&error_message));
        return MCPOOL_OK;
}

static int try_connect(struct control_socket *control, const struct connect_options *options,
                       uint64_t deadline) {
        const struct sockaddr_un *address = &options->endpoint.address;

        *control = (struct control_socket){};
        control->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        if (control->fd < 0)
                return error_set_system(errno, "create a socket");
        for (bool is_first_attempt = true;
             connect(control->fd, (const struct sockaddr *)address, sizeof(*address)) < 0;
             is_first_attempt = false) {
                int error = errno;
                bool is_absent = error == ENOENT || error == ECONNREFUSED;

                if (!is_absent || !is_first_attempt) {
                        error_record(0, "cannot connect to %s: %s", address->sun_path, strerror(error));
                        return is_absent || error == EAGAIN ? STATUS_RETRY : MCPOOL_E_NO_BROKER;
                }

                int r = ensure_broker_running(options, deadline);
                if (r != MCPOOL_OK)
                        return r;
        }
        return verify_peer(control, options, deadline);
}

int control_socket_open(struct control_socket *control, const struct connect_options *options) {
        uint64_t deadline = options->deadline ?: get_monotonic_time() + CONTROL_TIMEOUT;

        for (uint64_t delay = INITIAL_RETRY_DELAY;; delay = MIN(2 * delay, MAX_RETRY_DELAY)) {
                int r = try_connect(control, options, deadline);

                if (r != MCPOOL_OK)
                        control_socket_close(control);
                if (r != STATUS_RETRY)
                        return r;
                deadline_poll(nullptr, 0, get_monotonic_time() + delay);
                if (get_monotonic_time() + delay >= deadline)
                        return MCPOOL_E_NO_BROKER;
        }
}
