#pragma once

#include "broker/frontend/http/http_transaction.h"
#include "broker/frontend/http/virtual_server.h"

/* A lease and the HTTP transactions that it serves: the base of http_session and request_lease. */
struct http_lease {
        struct downstream downstream;
        struct transaction_owner owner;
        struct virtual_server *server;
        TAILQ_ENTRY(http_lease) link;
        struct lease *lease;
        TAILQ_HEAD(, http_transaction) transactions;
        uint64_t idle_timeout;   /* of its pool */
        struct timer idle_timer; /* closes it */
        struct deferred update_task;
        bool is_congested; /* as last reported to the lease */
        bool is_closing;
};

struct http_lease_type {
        struct downstream_ops ops; /* `resolve` is http_lease_resolve(); on_closed() frees the lease */
        void (*on_disconnect)(struct transaction_owner *owner, struct http_transaction *transaction);
        size_t size; /* of the derived struct, which starts with the http_lease and is zeroed */
        bool is_stateless_client;
};

/* Returns the derived struct, or nullptr after rejecting `transaction`. */
[[nodiscard]] void *http_lease_new(const struct http_lease_type *type, struct virtual_server *server,
                                   struct http_transaction *transaction);
void http_lease_free(struct http_lease *lease, enum error_code code, const char *error_message);
int http_lease_resolve(struct downstream *downstream, struct key **key, struct spec **spec,
                       struct buffer *error_message);

/* These may be called from a downstream operation. Removing a transaction may free it. */
void http_lease_add(struct http_lease *lease, struct http_transaction *transaction);
void http_lease_remove(struct http_lease *lease, struct http_transaction *transaction);
void http_lease_send(struct http_lease *lease, struct http_transaction *transaction,
                     const struct splice *splice);
void http_lease_update_backpressure(struct http_lease *lease);
void http_lease_close(struct http_lease *lease);

/* Rejects `transaction` with the `error` of virtual_server_get() or virtual_server_resolve(). */
void reject_unresolved(struct http_transaction *transaction, int error, struct buffer *error_message);
