#include "tests/unit/worker/fake_client.h"

static struct fake_client *client_from_downstream(struct downstream *downstream) {
        return CONTAINER_OF(downstream, struct fake_client, downstream);
}

static void record_message(struct downstream *downstream, const struct splice *splice, void *) {
        json_object_array_add(client_from_downstream(downstream)->received,
                              json_object_get(splice_to_json(splice)));
}

static void on_request_discarded(struct downstream *downstream, void *) {
        client_from_downstream(downstream)->discarded_count++;
}

static void on_drained(struct downstream *downstream) {
        client_from_downstream(downstream)->is_drained = true;
}

static void on_closed(struct downstream *downstream, enum error_code code, const char *) {
        client_from_downstream(downstream)->lease = nullptr;
        client_from_downstream(downstream)->close_code = code;
}

struct fake_client *open_client(const char *options) {
        static const struct downstream_ops ops = {
                .send_response = record_message,
                .on_request_discarded = on_request_discarded,
                .send = record_message,
                .on_drained = on_drained,
                .on_closed = on_closed,
        };
        struct fake_client *client = track_allocation(malloc(sizeof(*client)));
        const struct spec *spec = create_spec(options);

        *client = (struct fake_client){ .downstream = { &ops },
                                        .id = register_client(),
                                        .received = parse_json("[]") };

        struct lease_request request = { .downstream = &client->downstream,
                                         .client = client->id,
                                         .key = intern_key(spec, nullptr),
                                         .spec = spec,
                                         .scope_owner = -1 };
        CHECK_SYSCALL(lease_open(&client->lease, fixture.router, &request) == 0);
        key_unref(request.key);
        return client;
}

size_t client_count_received(const struct fake_client *client) {
        return json_object_array_length(client->received);
}

json_object *client_receive(struct fake_client *client) {
        return pop_message(client->received);
}

void client_send(struct fake_client *client, const char *format, ...) {
        lease_submit(client->lease, parse_message("%s", FORMAT_ARGUMENTS(format)), nullptr);
        run_pending_work();
}

void client_send_initialize(struct fake_client *client, const char *capabilities) {
        client_send(
                client,
                "{'id':0,'method':'initialize','params':{'protocolVersion':'2025-11-25','capabilities':%s}}",
                capabilities);
}

static void respond_to_initialize(struct fake_server *server) {
        server_respond(server, server_receive(server, "initialize"), "{'capabilities':{'logging':{}}}");
}

void server_complete_handshake(struct fake_server *server) {
        respond_to_initialize(server);
        server_receive(server, "notifications/initialized");
}

struct fake_client *connect_client(const char *options, const char *capabilities) {
        struct fake_client *client = open_client(options);
        size_t server_index = fixture.server_count;

        client_send_initialize(client, capabilities);
        if (fixture.server_count > server_index)
                respond_to_initialize(get_server(server_index));
        cr_assert(has_json_value(client_receive(client), "/result"));
        client_send(client, "{'method':'notifications/initialized'}");
        if (fixture.server_count > server_index)
                server_receive(get_server(server_index), "notifications/initialized");
        return client;
}
