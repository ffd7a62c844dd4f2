#include "bench/load/transport.h"

/* A finite timeout, as in real use, so that the measurement includes the library's timeout handling. */
constexpr int TIMEOUT_MS = 60000;

static void on_notification(struct mcpool_lease *, const char *, const char *params, void *client) {
        client_handle_notification(client, span_from_string(params));
}

static void on_reply(struct mcpool_lease *, int status, const struct mcpool_reply *reply, void *client) {
        check_status(status);
        client_handle_result(client, (struct span){ reply->json, reply->size });
}

static void library_open(struct client *client) {
        const struct mcpool_handlers handlers = { .notification = on_notification, .context = client };
        struct mcpool_target *target = target_create_for_library(&client->target);

        check_status(mcpool_connect(&client->pool, client->target.broker->socket));
        check_status(mcpool_checkout(&client->lease, client->pool, target, &handlers, TIMEOUT_MS));
        mcpool_target_free(target);
}

static void library_send(struct client *client, const struct outgoing_message *message) {
        struct mcpool_lease *lease = client->lease;
        struct mcpool_reply reply;

        if (message->can_block)
                on_reply(lease, mcpool_call(lease, message->method, message->params.data, TIMEOUT_MS, &reply),
                         &reply, client);
        else
                check_status(
                        mcpool_send(lease, message->method, message->params.data, on_reply, client, nullptr));
}

static void library_receive(struct client *client) {
        check_status(mcpool_dispatch(client->pool, MCPOOL_FOREVER));
}

static void library_close(struct client *client) {
        mcpool_return(client->lease);
        mcpool_disconnect(client->pool);
}

static int library_get_fd(const struct client *client) {
        return check_status(mcpool_fd(client->pool));
}

const struct transport library_transport = {
        .performs_handshake = true,
        .open = library_open,
        .send = library_send,
        .receive = library_receive,
        .close = library_close,
        .get_fd = library_get_fd,
};
