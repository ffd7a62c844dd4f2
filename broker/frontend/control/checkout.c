#include "broker/frontend/control/checkout.h"

#include "broker/base/inherited_context.h"
#include "broker/base/log.h"

constexpr size_t MAX_STDERR_BACKLOG = MIB;

struct checkout {
        TAILQ_ENTRY(checkout) link;
        struct checkout_table *table;
        uint64_t tag;
        struct channel *channel;
        struct key *key; /* nullptr if the channel cannot be cached */
        bool is_cached;
};

static struct checkout *find_checkout(const struct checkout_table *table, uint64_t tag) {
        struct checkout *checkout;

        TAILQ_FOREACH(checkout, &table->checkouts, link)
                if (checkout->tag == tag)
                        break;
        return checkout;
}

static void checkout_free(struct checkout *checkout, void (*release_channel)(struct channel *channel)) {
        release_channel(checkout->channel);
        TAILQ_REMOVE(&checkout->table->checkouts, checkout, link);
        key_unref(checkout->key);
        free(checkout);
}

static void on_stderr(void *owner, struct span text) {
        const struct checkout *checkout = owner;
        struct frame frame = { .type = FRAME_STDERR, .tag = checkout->tag, .text = text };

        if (checkout->table->connection->output_buffer.size < MAX_STDERR_BACKLOG)
                connection_send_frame(checkout->table->connection, frame);
}

static void on_ended(void *owner, enum error_code code, const char *error_message) {
        struct checkout *checkout = owner;

        connection_send_ended(checkout->table->connection, checkout->tag, code, error_message);
        checkout_free(checkout, channel_release);
}

static bool can_be_dedicated(const struct frame *frame) {
        return frame->spec->executable && options_is_dedicated(&frame->spec->options) &&
               frame->fds[FRAME_FD_LEDGER] >= 0;
}

/* On success, takes the spec and the descriptors of `frame`. */
static int open_channel(struct checkout_table *table, struct client_id client, struct frame *frame,
                        struct buffer *error_message) {
        CLEANUP(spec_freep) struct spec *named_spec = nullptr;
        struct key *key;

        int r = frame->spec->server
                        ? resolve_named_server(table->config, frame->spec, &key, &named_spec, error_message)
                        : key_intern(&key, frame->spec, nullptr);
        if (r != 0)
                return r;

        /* A reload can change what a name resolves to, and a ledger or a scope owner belongs to one lease. */
        bool can_cache = !key->is_named && frame->fds[FRAME_FD_LEDGER] < 0 && frame->fds[FRAME_FD_OWNER] < 0;
        struct key *cache_key = can_cache ? key_ref(key) : nullptr;
        struct checkout *checkout = malloc(sizeof(*checkout));
        struct channel *channel;
        struct channel_request request = {
                .router = table->router,
                .main_loop = table->connection->loop,
                .client = client,
                .key = key,
                .spec = named_spec ?: frame->spec,
                .client_spec = named_spec ? frame->spec : nullptr,
                .config = table->config,
                .is_piped = frame->is_piped,
                .on_stderr = on_stderr,
                .on_ended = on_ended,
                .owner = checkout,
        };

        memcpy(request.fds, frame->fds, sizeof(request.fds));
        if (!checkout || channel_new(&channel, &request) < 0) {
                free(checkout);
                key_unref(cache_key);
                key_unref(key);
                return -ENOMEM;
        }
        *checkout =
                (struct checkout){ .table = table, .tag = frame->tag, .channel = channel, .key = cache_key };
        TAILQ_INSERT_HEAD(&table->checkouts, checkout, link);
        frame->spec = named_spec = nullptr;
        for (int i = 0; i < FRAME_FD_COUNT; i++)
                frame->fds[i] = -1;
        return 0;
}

/* Checks that a process that the broker starts for this checkout would have the client's context. */
static int check_context(struct checkout_table *table, const struct frame *frame,
                         struct buffer *error_message) {
        const struct spec *spec = frame->spec;
        bool is_dedicated = frame->fds[FRAME_FD_SHIM] >= 0; /* the shim starts the server */
        bool needs_process =
                spec->options.on_stop || spec->options.header_command || (spec->executable && !is_dedicated);

        if (frame->fds_lost || !needs_process)
                return is_dedicated ? inherited_context_check_relay(spec, error_message) : 0;

        int r = table->is_context_checked
                        ? 0
                        : inherited_context_check_peer(table->connection->pid, error_message);
        table->is_context_checked = r == 0;
        return r ?: inherited_context_check_spec(spec, error_message);
}

void checkout_open(struct checkout_table *table, struct client_id client, struct frame *frame) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct connection *connection = table->connection;
        int r = check_context(table, frame, &error_message);

        if (r != 0) {
                log_warning(nullptr, "rejected a checkout of client %d: %s", connection->pid,
                            buffer_to_string(&error_message));
                connection_send_ended(connection, frame->tag, r == -EPERM ? ERROR_REFUSED : ERROR_LIMIT,
                                      buffer_to_string(&error_message));
        } else if (table->is_stopping) {
                connection_send_ended(connection, frame->tag, ERROR_STOPPING, STOPPING_TEXT);
        } else if (frame->fds_lost) {
                connection_send_ended(connection, frame->tag, ERROR_LIMIT,
                                      "the broker is out of file descriptors (ulimit -n)");
        } else if (frame->fds[FRAME_FD_INPUT] < 0 || frame->fds[FRAME_FD_OUTPUT] < 0) {
                connection_send_ended(connection, frame->tag, ERROR_REFUSED,
                                      "a checkout needs a spec and the two descriptors of its channel");
        } else if (frame->fds[FRAME_FD_SHIM] >= 0 && !can_be_dedicated(frame)) {
                connection_send_ended(connection, frame->tag, ERROR_REFUSED,
                                      "a dedicated checkout needs a ledger and a command, in private mode "
                                      "with no scope and no spares");
        } else {
                r = open_channel(table, client, frame, &error_message);
                if (r < 0)
                        connection_send_ended(
                                connection, frame->tag, r == -ENOMEM ? ERROR_LIMIT : ERROR_REFUSED,
                                error_message.size ? buffer_to_string(&error_message) : strerror(-r));
        }
}

void checkout_return(struct checkout_table *table, uint64_t tag) {
        struct checkout *checkout = find_checkout(table, tag);

        if (checkout)
                checkout_free(checkout, channel_return);
}

static void end_checkout(struct checkout_table *table, uint64_t tag, enum error_code code,
                         const char *error_message) {
        connection_send_ended(table->connection, tag, code, error_message);
        checkout_return(table, tag);
}

void checkout_cache(struct checkout_table *table, uint64_t tag) {
        struct checkout *checkout = find_checkout(table, tag);

        if (!checkout || checkout->is_cached)
                return;
        if (table->is_stopping)
                end_checkout(table, tag, ERROR_STOPPING, STOPPING_TEXT);
        else if (!checkout->key)
                end_checkout(table, tag, ERROR_REFUSED,
                             "a channel with a server name, a ledger or a scope owner cannot be kept");
        else if (channel_cache(checkout->channel) < 0)
                end_checkout(table, tag, ERROR_LIMIT, NO_MEMORY_TEXT);
        else
                checkout->is_cached = true;
}

void checkout_reopen(struct checkout_table *table, const struct frame *frame) {
        struct checkout *checkout = find_checkout(table, frame->tag);

        if (table->is_stopping) {
                end_checkout(table, frame->tag, ERROR_STOPPING, STOPPING_TEXT);
        } else if (!checkout || !checkout->is_cached) {
                end_checkout(table, frame->tag, ERROR_REFUSED, "no channel is kept under that tag");
        } else {
                checkout->is_cached = false;
                key_refresh_fingerprint(checkout->key);
                if (channel_reopen(checkout->channel, frame->text) < 0)
                        end_checkout(table, frame->tag, ERROR_LIMIT, NO_MEMORY_TEXT);
        }
}

void checkout_table_stop(struct checkout_table *table) {
        table->is_stopping = true;
        FOREACH_SAFE(checkout, &table->checkouts, link)
                if (checkout->is_cached)
                        checkout_free(checkout, channel_return);
}

void checkout_table_deinit(struct checkout_table *table) {
        FOREACH_SAFE(checkout, &table->checkouts, link)
                checkout_free(checkout, channel_release);
}
