#pragma once

#include "broker/config/config.h"
#include "broker/frontend/http/header_validation.h"
#include "broker/frontend/http/tokens.h"
#include "broker/proxy/proxy.h"
#include "common/hash.h"

/* A virtual server is a named server as one token sees it. Session ids and server handles are looked up
 * within it, so another token cannot use them. All of this runs on the listener's worker. */
struct virtual_server_table {
        struct router *router;
        struct config *config;
        struct loop *loop;
        struct client_id client; /* the listener's, for all its leases */
        struct virtual_server *servers;
        size_t lease_count;
};

struct virtual_server_id {
        struct digest identity; /* of the token */
        char name[256];
};

struct virtual_server {
        struct virtual_server_table *table;
        unsigned reference_count; /* one for the table, and one for each lease */
        char *tenant;
        struct key *key;   /* as of the last reload; nullptr while the name does not resolve */
        struct spec *spec; /* likewise */
        TAILQ_HEAD(, http_lease) leases;
        struct http_session *sessions;               /* by id */
        struct request_lease *affinity_table;        /* by handle */
        TAILQ_HEAD(, request_lease) reusable_leases; /* those without a handle, the idle ones first */
        struct schema_cache schemas;
        UT_hash_handle hh;
        struct virtual_server_id id;
};

[[nodiscard]] int virtual_server_table_init(struct virtual_server_table *table, struct router *router,
                                            struct config *config);

/* `*out` is valid until the next reload. Returns 0, -ENOENT for an unknown `name`, or another -errno. */
[[nodiscard]] int virtual_server_get(struct virtual_server **out, struct virtual_server_table *table,
                                     const struct token *token, struct span name,
                                     struct buffer *error_message);
int virtual_server_resolve(struct virtual_server *server, struct buffer *error_message); /* `key`, `spec` */

void virtual_server_add_lease(struct virtual_server *server);
void virtual_server_remove_lease(struct virtual_server *server); /* may free it */
void virtual_server_remove(struct virtual_server *server);       /* from its table; may free it */
