#include "broker/frontend/http/http_lease.h"

constexpr uint64_t MIN_IDLE_TIMEOUT = SECOND; /* a client needs some time between two requests */
constexpr unsigned MAX_LEASES_PER_SERVER = 4096;
constexpr size_t MAX_LEASES_PER_LISTENER = 32768; /* half of the lease records */

static void on_update(struct deferred *deferred) {
        struct http_lease *lease = CONTAINER_OF(deferred, struct http_lease, update_task);
        bool is_congested = false;
        struct http_transaction *transaction;

        if (lease->is_closing) {
                lease_close(lease->lease);
                return;
        }
        TAILQ_FOREACH(transaction, &lease->transactions, link)
                is_congested |= transaction->is_congested;
        if (is_congested != lease->is_congested) {
                lease->is_congested = is_congested;
                lease_set_congested(lease->lease, is_congested);
        }
}

void http_lease_update_backpressure(struct http_lease *lease) {
        loop_defer(lease->server->table->loop, &lease->update_task, on_update);
}

void http_lease_close(struct http_lease *lease) {
        lease->is_closing = true;
        http_lease_update_backpressure(lease);
}

static void on_idle_timeout(struct timer *timer) {
        http_lease_close(CONTAINER_OF(timer, struct http_lease, idle_timer));
}

static void on_drained(struct transaction_owner *owner) {
        http_lease_update_backpressure(CONTAINER_OF(owner, struct http_lease, owner));
}

void http_lease_add(struct http_lease *lease, struct http_transaction *transaction) {
        http_transaction_set_owner(transaction, &lease->owner);
        TAILQ_INSERT_TAIL(&lease->transactions, transaction, link);
        timer_disarm(&lease->idle_timer);
}

void http_lease_remove(struct http_lease *lease, struct http_transaction *transaction) {
        TAILQ_REMOVE(&lease->transactions, transaction, link);
        http_transaction_set_owner(transaction, nullptr);
        if (lease->is_congested)
                http_lease_update_backpressure(lease);
}

void http_lease_send(struct http_lease *lease, struct http_transaction *transaction,
                     const struct splice *splice) {
        http_transaction_send_message(transaction, splice);
        if (transaction->is_congested)
                http_lease_update_backpressure(lease);
}

void reject_unresolved(struct http_transaction *transaction, int error, struct buffer *error_message) {
        const char *fallback = error == -ENOENT ? "no server has this name" : strerror(-error);

        http_transaction_reject(
                transaction, error == -ENOENT ? MHD_HTTP_NOT_FOUND : MHD_HTTP_INTERNAL_SERVER_ERROR,
                ERROR_REFUSED, error_message->size ? buffer_to_string(error_message) : fallback);
}

int http_lease_resolve(struct downstream *downstream, struct key **key, struct spec **spec,
                       struct buffer *error_message) {
        struct virtual_server *server = CONTAINER_OF(downstream, struct http_lease, downstream)->server;
        int r = server->key ? 0 : virtual_server_resolve(server, error_message);

        if (r < 0)
                return r;
        *key = key_ref(server->key);
        return spec_copy(spec, server->spec);
}

static int open_lease(struct http_lease *lease, const struct http_lease_type *type,
                      struct virtual_server *server) {
        struct lease_request request = {
                .downstream = &lease->downstream,
                .client = server->table->client,
                .key = server->key,
                .spec = server->spec,
                .scope_owner = -1,
                .is_stateless_client = type->is_stateless_client,
        };

        if (server->reference_count > MAX_LEASES_PER_SERVER ||
            server->table->lease_count >= MAX_LEASES_PER_LISTENER)
                return LEASE_E_FULL;
        lease->downstream = (struct downstream){ &type->ops };
        return lease_open(&lease->lease, server->table->router, &request);
}

/* `error` is LEASE_E_* or -errno. */
static void reject_without_lease(struct http_transaction *transaction, int error) {
        enum error_code code = error < 0 || error == LEASE_E_FULL ? ERROR_LIMIT : ERROR_STOPPING;
        const char *text = code == ERROR_STOPPING
                                   ? STOPPING_TEXT
                                   : "too many open sessions and requests; DELETE unused sessions";

        http_transaction_reject(transaction, MHD_HTTP_SERVICE_UNAVAILABLE, code,
                                error < 0 ? strerror(-error) : text);
}

void *http_lease_new(const struct http_lease_type *type, struct virtual_server *server,
                     struct http_transaction *transaction) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        int r = server->key ? 0 : virtual_server_resolve(server, &error_message);
        if (r < 0) {
                reject_unresolved(transaction, r, &error_message);
                return nullptr;
        }

        struct http_lease *lease = calloc(1, type->size);
        r = lease ? open_lease(lease, type, server) : -ENOMEM;
        if (r != 0) {
                reject_without_lease(transaction, r);
                free(lease);
                return nullptr;
        }

        lease->owner = (struct transaction_owner){ type->on_disconnect, on_drained };
        lease->server = server;
        lease->idle_timeout = MAX(server->spec->options.idle_timeout, MIN_IDLE_TIMEOUT);
        TAILQ_INIT(&lease->transactions);
        timer_init(&lease->idle_timer, server->table->loop, on_idle_timeout);
        TAILQ_INSERT_TAIL(&server->leases, lease, link);
        virtual_server_add_lease(server);
        return lease;
}

void http_lease_free(struct http_lease *lease, enum error_code code, const char *error_message) {
        struct virtual_server *server = lease->server;

        /* Only transactions that were never submitted to the lease remain. */
        FOREACH_SAFE(transaction, &lease->transactions, link) {
                if (transaction->request.id.size)
                        http_transaction_reject(
                                transaction, MHD_HTTP_SERVICE_UNAVAILABLE, code ?: ERROR_REFUSED,
                                code ? error_message : "the session was closed; this request was not sent");
                http_transaction_finish(transaction);
                http_lease_remove(lease, transaction);
        }
        timer_disarm(&lease->idle_timer);
        loop_cancel_deferred(server->table->loop, &lease->update_task);
        TAILQ_REMOVE(&server->leases, lease, link);
        virtual_server_remove_lease(server);
        free(lease);
}
