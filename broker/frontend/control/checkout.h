#pragma once

#include "broker/frontend/channel/channel.h"
#include "broker/frontend/control/connection.h"

/* The channels of one client, by the tags that the client gave them. */
struct checkout_table {
        TAILQ_HEAD(, checkout) checkouts;
        struct connection *connection;
        struct router *router;
        struct config *config;
        bool is_context_checked; /* inherited_context_check_peer() has passed */
        bool is_stopping;
};

void checkout_table_deinit(struct checkout_table *table); /* leases stay open until they are reclaimed */

/* Rejects further checkouts, and returns the cached channels: with no lease, nothing else would end them. */
void checkout_table_stop(struct checkout_table *table);

/* Handlers of the frames `checkout`, `return`, `keep` and `renew`. A failure sends an `ended` frame. */
void checkout_open(struct checkout_table *table, struct client_id client, struct frame *frame);
void checkout_return(struct checkout_table *table, uint64_t tag);
void checkout_cache(struct checkout_table *table, uint64_t tag);
void checkout_reopen(struct checkout_table *table, const struct frame *frame);
