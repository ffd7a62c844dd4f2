#include "broker/frontend/control/control.h"

#include <sys/socket.h>

#include "broker/base/log.h"
#include "broker/frontend/control/checkout.h"
#include "broker/frontend/control/reclaim_throttle.h"

constexpr int ACCEPTS_PER_ITERATION = 64;
constexpr uint64_t ACCEPT_PAUSE = 100 * MILLISECOND;

struct control {
        struct loop *loop;
        struct router *router;
        struct config *config;
        struct control_hooks hooks;
        TAILQ_HEAD(, client) clients;
        struct reclaim_throttle throttle;

        int socket;
        struct event accept_event;
        struct timer accept_pause;
        int reserve_fd; /* closed when descriptors run out, to accept a client and send it the error */
};

struct client {
        TAILQ_ENTRY(client) link;
        struct control *control;
        struct client_id id; /* the index is 0 until its hello frame */
        struct connection connection;
        struct checkout_table checkouts;
        TAILQ_HEAD(, admin_request) admin_requests;
        struct reclaim_entry reclaim_entry;
};

/* An admin command that the workers are executing. */
struct admin_request {
        TAILQ_ENTRY(admin_request) link;
        struct client *client; /* nullptr once that has been freed */
        uint64_t tag;
};

/* Does not reclaim the client's leases. */
static void client_free(struct client *client) {
        FOREACH_SAFE(request, &client->admin_requests, link)
                request->client = nullptr;
        checkout_table_deinit(&client->checkouts);
        TAILQ_REMOVE(&client->control->clients, client, link);
        connection_deinit(&client->connection);
        free(client);
}

static void reclaim_client(struct reclaim_entry *entry) {
        struct client *client = CONTAINER_OF(entry, struct client, reclaim_entry);
        struct control *control = client->control;

        checkout_table_stop(&client->checkouts);
        if (client->id.index)
                router_reclaim_client(control->router, client->id);
        client_free(client);
        control->hooks.on_client_disconnected(control->hooks.context);
}

static void on_disconnected(struct connection *connection) {
        struct client *client = CONTAINER_OF(connection, struct client, connection);

        /* A client without checkouts causes no work on the workers, so it needs no throttling. */
        if (TAILQ_EMPTY(&client->checkouts.checkouts)) {
                reclaim_client(&client->reclaim_entry);
                return;
        }
        router_mark_dead(client->control->router, client->id);
        reclaim_throttle_submit(&client->control->throttle, &client->reclaim_entry, reclaim_client);
}

static void handle_hello(struct client *client, const struct frame *frame) {
        struct connection *connection = &client->connection;
        char error_message[200];

        if (frame->type != FRAME_HELLO || client->id.index) {
                connection_reject(connection, ERROR_REFUSED, "a connection must begin with one hello frame");
                return;
        }
        if (frame->version != FRAME_VERSION) {
                snprintf(error_message, sizeof(error_message),
                         "the broker (mcpool " MCPOOL_VERSION
                         ", pid %d) uses protocol %d and this client %u; "
                         "stop it with `kill %d`, and a matching one starts when needed",
                         getpid(), FRAME_VERSION, frame->version, getpid());
                connection_reject(connection, ERROR_REFUSED, error_message);
                return;
        }

        /* A shim, which sets `frame->pid`, never forks with its socket open, so it needs no pidfd. */
        int r = frame->pid == 0 && connection->pid > 0 ? connection_watch_process(connection) : 0;
        if (r == 0)
                r = router_register_client(client->control->router, connection->pid, (pid_t)frame->pid,
                                           &client->id);
        if (r == 0) {
                connection_send_frame(connection, build_hello_frame(ERROR_NONE, MCPOOL_VERSION));
                return;
        }
        snprintf(error_message, sizeof(error_message), "the broker cannot accept another client: %s",
                 r == -ENOSPC ? "client limit reached" : strerror(-r));
        connection_reject(connection, ERROR_LIMIT, error_message);
}

/* `error_message` is nullptr on success. */
static void send_done(struct client *client, uint64_t tag, unsigned count, const char *error_message) {
        struct frame frame = { .type = FRAME_DONE, .tag = tag, .count = count };

        frame.code = error_message ? ERROR_REFUSED : ERROR_NONE;
        frame.text = span_from_string(error_message);
        connection_send_frame(&client->connection, frame);
}

static void on_admin_command_done(void *context, unsigned affected_count) {
        CLEANUP(freep) struct admin_request *request = context;

        if (!request->client)
                return;
        TAILQ_REMOVE(&request->client->admin_requests, request, link);
        send_done(request->client, request->tag, affected_count, nullptr);
}

static void start_admin_command(struct client *client, const struct frame *frame,
                                enum admin_command_type type) {
        struct admin_request *request = malloc(sizeof(*request));

        if (!request || router_broadcast(client->control->router, type, frame->text, on_admin_command_done,
                                         request) < 0) {
                free(request);
                send_done(client, frame->tag, 0, NO_MEMORY_TEXT);
                return;
        }
        *request = (struct admin_request){ .client = client, .tag = frame->tag };
        TAILQ_INSERT_TAIL(&client->admin_requests, request, link);
}

static void handle_reload(struct client *client, uint64_t tag) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        const struct control_hooks *hooks = &client->control->hooks;
        unsigned changed_count = 0;
        int r = hooks->reload(hooks->context, &changed_count, &error_message);

        send_done(client, tag, changed_count, r < 0 ? buffer_to_string(&error_message) : nullptr);
}

static void handle_take_over(struct client *client, uint64_t tag) {
        const struct control_hooks *hooks = &client->control->hooks;

        send_done(client, tag, 0, hooks->hand_over ? nullptr : "this broker was not started by a client");
        /* Handing over to a requester that has timed out and exited would leave no broker. */
        if (hooks->hand_over && !client->connection.is_disconnected) {
                log_info(nullptr, "handing over to a configured broker (pid %d)", client->connection.pid);
                hooks->hand_over(hooks->context);
        }
}

static void on_frame(struct connection *connection, struct frame *frame) {
        struct client *client = CONTAINER_OF(connection, struct client, connection);

        switch (client->id.index ? frame->type : FRAME_HELLO) {
        case FRAME_HELLO:
                handle_hello(client, frame);
                break;
        case FRAME_CHECKOUT:
                checkout_open(&client->checkouts, client->id, frame);
                break;
        case FRAME_RETURN:
                checkout_return(&client->checkouts, frame->tag);
                break;
        case FRAME_KEEP:
                checkout_cache(&client->checkouts, frame->tag);
                break;
        case FRAME_RENEW:
                checkout_reopen(&client->checkouts, frame);
                break;
        case FRAME_END_SCOPE:
                start_admin_command(client, frame, ADMIN_END_SCOPE);
                break;
        case FRAME_RESTART:
                start_admin_command(client, frame, ADMIN_RESTART);
                break;
        case FRAME_RELOAD:
                handle_reload(client, frame->tag);
                break;
        case FRAME_STOP:
                send_done(client, frame->tag, 0, nullptr);
                client->control->hooks.stop(client->control->hooks.context);
                break;
        case FRAME_TAKE_OVER:
                handle_take_over(client, frame->tag);
                break;
        default:
                connection_reject(connection, ERROR_REFUSED, "only the broker sends this frame type");
        }
}

static void reject_and_close(int fd, enum error_code code, const char *error_message) {
        struct frame hello = build_hello_frame(code, error_message);

        (void)frame_send(fd, &hello, 0);
        close(fd);
}

static void accept_client(struct control *control, int fd) {
        static const struct connection_events events = { on_frame, on_disconnected };
        struct ucred peer;
        socklen_t size = sizeof(peer);

        if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0 || peer.uid != geteuid()) {
                log_warning(nullptr, "rejected a client of another user");
                reject_and_close(fd, ERROR_REFUSED, "this broker belongs to another user");
                return;
        }

        struct client *client = calloc(1, sizeof(*client));
        if (!client || connection_init(&client->connection, control->loop, fd, peer.pid, &events) < 0) {
                free(client);
                reject_and_close(fd, ERROR_LIMIT, NO_MEMORY_TEXT);
                return;
        }
        client->control = control;
        client->checkouts = (struct checkout_table){ .connection = &client->connection,
                                                     .router = control->router,
                                                     .config = control->config };
        TAILQ_INIT(&client->checkouts.checkouts);
        TAILQ_INIT(&client->admin_requests);
        TAILQ_INSERT_TAIL(&control->clients, client, link);
}

static void open_reserve_fd(struct control *control) {
        if (control->reserve_fd < 0)
                control->reserve_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
}

/* Returns whether it has accepted and rejected a client. */
static bool reject_using_reserve_fd(struct control *control) {
        control->reserve_fd = fd_close(control->reserve_fd);

        int fd = accept4(control->socket, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd >= 0)
                reject_and_close(fd, ERROR_LIMIT, "the broker is out of file descriptors (ulimit -n)");
        open_reserve_fd(control);
        return fd >= 0;
}

static void on_acceptable(int socket, short, void *context) {
        struct control *control = context;

        for (int i = 0; i < ACCEPTS_PER_ITERATION; i++) {
                int fd = accept4(socket, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);

                if (fd >= 0) {
                        accept_client(control, fd);
                        continue;
                }
                if (errno == EAGAIN || errno == ECONNABORTED ||
                    ((errno == EMFILE || errno == ENFILE) && reject_using_reserve_fd(control)))
                        return;
                /* The socket stays readable, so polling it would busy-loop. */
                event_del(&control->accept_event);
                timer_arm(&control->accept_pause, ACCEPT_PAUSE);
                return;
        }
}

static void on_accept_pause_ended(struct timer *timer) {
        struct control *control = CONTAINER_OF(timer, struct control, accept_pause);

        open_reserve_fd(control);
        if (event_add(&control->accept_event, nullptr) < 0)
                timer_arm(timer, ACCEPT_PAUSE);
}

static void close_socket(struct control *control) {
        timer_disarm(&control->accept_pause);
        if (control->socket >= 0)
                event_del(&control->accept_event);
        control->socket = fd_close(control->socket);
}

void control_replace_socket(struct control *control, int socket) {
        close_socket(control);
        control->socket = socket;
        event_assign(&control->accept_event, loop_get_base(control->loop), socket, EV_READ | EV_PERSIST,
                     on_acceptable, control);
        on_accept_pause_ended(&control->accept_pause);
}

int control_new(struct control **out, int socket, struct loop *loop, struct router *router,
                struct config *config, const struct control_hooks *hooks) {
        struct control *control = malloc(sizeof(*control));

        if (!control) {
                close(socket);
                return -ENOMEM;
        }
        *control = (struct control){ .loop = loop, .router = router, .config = config, .hooks = *hooks };
        control->socket = control->reserve_fd = -1;
        TAILQ_INIT(&control->clients);
        reclaim_throttle_init(&control->throttle, loop);
        timer_init(&control->accept_pause, loop, on_accept_pause_ended);
        control_replace_socket(control, socket);
        *out = control;
        return 0;
}

void control_stop_accepting(struct control *control) {
        close_socket(control);
        FOREACH_SAFE(client, &control->clients, link)
                checkout_table_stop(&client->checkouts);
}

struct control *control_free(struct control *control) {
        if (!control)
                return nullptr;
        control_stop_accepting(control);
        reclaim_throttle_deinit(&control->throttle);
        FOREACH_SAFE(client, &control->clients, link)
                client_free(client);
        fd_close(control->reserve_fd);
        free(control);
        return nullptr;
}

bool control_has_clients(const struct control *control) {
        return !TAILQ_EMPTY(&control->clients);
}
