#include "broker/frontend/http/virtual_server.h"

static void virtual_server_unref(struct virtual_server *server) {
        if (--server->reference_count > 0)
                return;
        key_unref(server->key);
        spec_free(server->spec);
        schema_cache_clear(&server->schemas);
        free(server->tenant);
        free(server);
}

void virtual_server_add_lease(struct virtual_server *server) {
        server->reference_count++;
        server->table->lease_count++;
}

void virtual_server_remove_lease(struct virtual_server *server) {
        server->table->lease_count--;
        virtual_server_unref(server);
}

void virtual_server_remove(struct virtual_server *server) {
        HASH_DEL(server->table->servers, server);
        virtual_server_unref(server);
}

int virtual_server_table_init(struct virtual_server_table *table, struct router *router,
                              struct config *config) {
        *table = (struct virtual_server_table){ .router = router, .config = config };
        table->loop = router_get_loop(router, KEY_NAMED_WORKER);
        return router_register_client(router, getpid(), 0, &table->client);
}

int virtual_server_resolve(struct virtual_server *server, struct buffer *error_message) {
        struct key *key = nullptr;
        struct spec *spec = nullptr;

        int r = config_resolve(server->table->config, server->id.name, nullptr, &spec, error_message);
        if (r == 0 && server->tenant)
                r = options_set(&spec->options, OPTION_TENANT, span_from_string(server->tenant),
                                error_message);
        if (r == 0)
                r = key_intern(&key, spec, server->id.name);
        if (r < 0)
                spec = spec_free(spec);

        key_unref(server->key);
        spec_free(server->spec);
        server->key = key;
        server->spec = spec;
        return r;
}

int virtual_server_get(struct virtual_server **out, struct virtual_server_table *table,
                       const struct token *token, struct span name, struct buffer *error_message) {
        size_t id_size = offsetof(struct virtual_server_id, name) + name.size;
        struct virtual_server_id id = { .identity = token->identity };

        if (name.size >= sizeof(id.name))
                return -ENOENT;
        memcpy(id.name, name.data, name.size);
        HASH_FIND(hh, table->servers, &id, id_size, *out);
        if (*out)
                return 0;

        struct virtual_server *server = malloc(sizeof(*server));
        if (!server)
                return -ENOMEM;
        *server = (struct virtual_server){ .table = table, .reference_count = 1, .id = id };
        TAILQ_INIT(&server->leases);
        TAILQ_INIT(&server->reusable_leases);
        server->tenant = token->tenant ? strdup(token->tenant) : nullptr;

        int r = token->tenant && !server->tenant ? -ENOMEM : virtual_server_resolve(server, error_message);
        if (r == 0)
                HASH_ADD(hh, table->servers, id, id_size, server);
        if (!server->hh.tbl) {
                virtual_server_unref(server);
                return r < 0 ? r : -ENOMEM;
        }
        *out = server;
        return 0;
}
