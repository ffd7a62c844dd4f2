#include "broker/process/shim_connection.h"

#include <sys/socket.h>

struct shim_connection {
        unsigned reference_count;
        struct event event; /* of the socket */
        bool has_shim_committed;
        STAILQ_HEAD(, shim_start) starts; /* pending; the shim responds in order */
        const struct shim_connection_events *events;
        void *owner; /* nullptr after shim_connection_disown() */
};

static void complete_start(struct shim_connection *connection, const struct shim_message *message) {
        struct shim_start *start = STAILQ_FIRST(&connection->starts);
        struct launch_result result = { .error = message->error,
                                        .keeper_pid = message->keeper_pid,
                                        .server_pid = message->server_pid };

        memcpy(result.fds, message->fds, sizeof(result.fds));
        if (!start) {
                for (size_t i = 0; i < LAUNCH_FD_COUNT; i++)
                        fd_close(result.fds[i]);
                return;
        }
        STAILQ_REMOVE_HEAD(&connection->starts, link);
        start->on_launched(start->context, &result);
}

static void handle_first_message(struct shim_connection *connection, const struct shim_message *message) {
        connection->has_shim_committed = message->error == 0;
        /* The shim falls back to relaying directly, so no later message may make it stop its server. */
        if (message->error)
                shutdown(event_get_fd(&connection->event), SHUT_RDWR);
        if (connection->owner && message->error)
                connection->events->on_failed(connection->owner, message->error);
        else if (connection->owner)
                connection->events->on_committed(connection->owner);
}

static void on_readable(int fd, short, void *context) {
        struct shim_connection *connection = shim_connection_ref(context);
        struct shim_message message;
        int r = shim_message_receive(fd, &message);

        if (r == 0 && !connection->has_shim_committed)
                handle_first_message(connection, &message);
        if (r == 0 && message.kind == SHIM_SERVER_STARTED) {
                complete_start(connection, &message);
        } else if (r == 0 && message.kind == SHIM_HOST_OUTPUT_CLOSED && connection->owner) {
                connection->events->on_host_output_closed(connection->owner);
        } else if (r < 0 && r != -EAGAIN) {
                shutdown(fd, SHUT_RDWR);
                event_del(&connection->event);
                while (!STAILQ_EMPTY(&connection->starts))
                        complete_start(connection,
                                       &(struct shim_message){ .error = -r, .fds = { -1, -1, -1, -1 } });
        }
        shim_connection_unref(connection);
}

int shim_connection_new(struct shim_connection **out, struct loop *loop, int fd,
                        const struct shim_connection_events *events, void *owner) {
        struct shim_connection *connection = malloc(sizeof(*connection));

        if (!connection) {
                close(fd);
                return -ENOMEM;
        }
        *connection = (struct shim_connection){ .reference_count = 1, .events = events, .owner = owner };
        STAILQ_INIT(&connection->starts);
        event_assign(&connection->event, loop_get_base(loop), fd, EV_READ | EV_PERSIST, on_readable,
                     connection);
        if (event_add(&connection->event, nullptr) < 0) {
                shim_connection_unref(connection);
                return -ENOMEM;
        }
        *out = connection;
        return 0;
}

struct shim_connection *shim_connection_ref(struct shim_connection *connection) {
        connection->reference_count++;
        return connection;
}

struct shim_connection *shim_connection_unref(struct shim_connection *connection) {
        if (connection && --connection->reference_count == 0) {
                event_del(&connection->event);
                close(event_get_fd(&connection->event));
                free(connection);
        }
        return nullptr;
}

struct shim_connection *shim_connection_disown(struct shim_connection *connection) {
        if (connection)
                connection->owner = nullptr;
        return shim_connection_unref(connection);
}

void shim_connection_send(struct shim_connection *connection, enum shim_message_kind kind) {
        if (shim_message_send(event_get_fd(&connection->event), &(struct shim_message){ .kind = kind }) == 0)
                return;
        /* on_readable() then reads EOF, and fails the pending starts. */
        shutdown(event_get_fd(&connection->event), SHUT_RDWR);
        event_active(&connection->event, EV_READ, 0);
}

void shim_connection_start_server(struct shim_connection *connection, struct shim_start *start) {
        STAILQ_INSERT_TAIL(&connection->starts, start, link);
        shim_connection_send(connection, SHIM_START_SERVER);
}
