#include "broker/frontend/http/listener.h"

#include "broker/base/log.h"
#include "broker/frontend/http/stateful.h"
#include "broker/frontend/http/stateless.h"
#include "common/error.h"
#include "common/metrics.h"

#define MCP_PATH_PREFIX "/mcp/"

/* `settings` is immutable. Only the worker uses the other fields while it runs. */
struct listener {
        const struct listener_settings *settings;
        const struct segment *segment;
        struct httpd *httpd;
        struct tokens *tokens;
        struct virtual_server_table table;
        struct buffer_usage usage;
        struct task stop_task;
        bool is_stopping;
};

struct reload_task {
        struct task task;
        struct listener *listener;
        struct tokens *tokens;
};

static bool has_path(const struct http_transaction *transaction, const char *path) {
        return strcmp(transaction->path, path) == 0;
}

static bool require_get_or_head(struct http_transaction *transaction) {
        if (!http_transaction_has_method(transaction, MHD_HTTP_METHOD_GET) &&
            !http_transaction_has_method(transaction, MHD_HTTP_METHOD_HEAD))
                http_transaction_reject_method(transaction, "GET, HEAD", "use GET");
        return http_transaction_is_open(transaction);
}

/* Health probes need this without a token and with any Host, so it reveals nothing else. */
static void serve_health(struct http_transaction *transaction, bool is_stopping) {
        if (!require_get_or_head(transaction))
                return;
        buffer_append(&transaction->output, is_stopping ? SPAN("stopping\n") : SPAN("ok\n"));
        http_transaction_respond(transaction, is_stopping ? MHD_HTTP_SERVICE_UNAVAILABLE : MHD_HTTP_OK,
                                 "text/plain");
}

/* Blocks requests from web pages that are not allowed. Returns false after responding to `transaction`. */
static bool check_host_and_origin(const struct listener_settings *settings,
                                  struct http_transaction *transaction) {
        struct span host = http_transaction_get_header(transaction, MHD_HTTP_HEADER_HOST);
        struct span origin = http_transaction_get_header(transaction, MHD_HTTP_HEADER_ORIGIN);

        if (!host.data || !address_allows_host(&settings->allowed_hosts, host)) {
                http_transaction_reject(transaction, MHD_HTTP_FORBIDDEN, ERROR_REFUSED,
                                        "this Host is not allowed; see mcpoold --allow-host");
        } else if (origin.data && address_lists_origin(&settings->allowed_origins, origin)) {
                http_transaction_set_cors_origin(transaction, origin.data);
                if (http_transaction_has_method(transaction, MHD_HTTP_METHOD_OPTIONS))
                        http_transaction_respond(transaction, MHD_HTTP_NO_CONTENT, nullptr);
        } else if (origin.data && !address_origin_is_loopback(origin)) {
                http_transaction_reject(transaction, MHD_HTTP_FORBIDDEN, ERROR_REFUSED,
                                        "this Origin is not allowed; see mcpoold --allow-origin");
        }
        return http_transaction_is_open(transaction);
}

static bool check_token(struct http_transaction *transaction, const struct token *token) {
        http_transaction_set_identity(transaction, token ? &token->identity : nullptr);
        if (!token)
                http_transaction_reject(
                        transaction, MHD_HTTP_UNAUTHORIZED, ERROR_REFUSED,
                        "send \"Authorization: Bearer TOKEN\" with a token from --token-file");
        return token;
}

/* Returns whether the Accept header `accept` allows `type`. An absent header allows any. */
static bool accepts_type(struct span accept, struct span type, struct span wildcard) {
        while (accept.size) {
                struct span range = span_split(&accept, ',');

                range = span_trim(span_split(&range, ';'));
                if (span_equal_ignore_case(range, type) || span_equal_ignore_case(range, wildcard) ||
                    span_equal(range, SPAN("*/*")))
                        return true;
        }
        return !accept.data;
}

static void validate_mcp_headers(struct http_transaction *transaction) {
        struct span accept = http_transaction_get_header(transaction, MHD_HTTP_HEADER_ACCEPT);
        bool accepts_events = accepts_type(accept, SPAN("text/event-stream"), SPAN("text/*"));
        bool is_get = http_transaction_has_method(transaction, MHD_HTTP_METHOD_GET);

        if (http_transaction_has_method(transaction, MHD_HTTP_METHOD_POST)) {
                struct span type = http_transaction_get_header(transaction, MHD_HTTP_HEADER_CONTENT_TYPE);

                if (!accepts_events || !accepts_type(accept, SPAN("application/json"), SPAN("application/*")))
                        http_transaction_reject(transaction, MHD_HTTP_NOT_ACCEPTABLE, ERROR_INVALID_REQUEST,
                                                "Accept must list application/json and text/event-stream");
                else if (!type.data ||
                         !span_equal_ignore_case(span_trim(span_split(&type, ';')), SPAN("application/json")))
                        http_transaction_reject(transaction, MHD_HTTP_UNSUPPORTED_MEDIA_TYPE,
                                                ERROR_INVALID_REQUEST,
                                                "Content-Type must be application/json");
        } else if (http_transaction_get_header(transaction, "Mcp-Session-Id").size == 0 ||
                   !(is_get || http_transaction_has_method(transaction, MHD_HTTP_METHOD_DELETE))) {
                http_transaction_reject_method(transaction, "POST",
                                               "use POST; GET and DELETE need Mcp-Session-Id");
        } else if (is_get && !accepts_events) {
                http_transaction_reject(transaction, MHD_HTTP_NOT_ACCEPTABLE, ERROR_INVALID_REQUEST,
                                        "Accept must list text/event-stream");
        }
}

static void route_mcp_request(struct virtual_server_table *table, const struct token *token,
                              struct http_transaction *transaction) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct span name = span_from_string(transaction->path + strlen(MCP_PATH_PREFIX));
        struct virtual_server *server;

        name.size -= span_equal(span_get_suffix(name, 1), SPAN("/"));
        int r = virtual_server_get(&server, table, token, name, &error_message);
        if (r < 0)
                reject_unresolved(transaction, r, &error_message);
        else if (!http_transaction_has_method(transaction, MHD_HTTP_METHOD_POST))
                stateful_handle_request(server, transaction);
        else if (http_transaction_parse_body(transaction))
                (is_stateless_request(transaction) ? stateless_handle_post
                                                   : stateful_handle_request)(server, transaction);
}

/* Runs before the body is read, so that an unauthenticated client cannot make the broker buffer one. */
static void validate_request_headers(const struct listener *listener, struct http_transaction *transaction) {
        struct span authorization = http_transaction_get_header(transaction, MHD_HTTP_HEADER_AUTHORIZATION);

        if (has_path(transaction, "/healthz")) {
                serve_health(transaction, listener->is_stopping);
                return;
        }
        if (!check_host_and_origin(listener->settings, transaction) ||
            !check_token(transaction, tokens_authenticate(listener->tokens, authorization)))
                return;

        if (span_starts_with(span_from_string(transaction->path), SPAN(MCP_PATH_PREFIX)))
                validate_mcp_headers(transaction);
        else if (has_path(transaction, "/metrics"))
                require_get_or_head(transaction);
        else
                http_transaction_reject(transaction, MHD_HTTP_NOT_FOUND, ERROR_REFUSED,
                                        "unknown path; use " MCP_PATH_PREFIX "NAME, /metrics or /healthz");
}

static bool on_headers(void *context, struct httpd_connection *connection, const char *method,
                       const char *path, struct http_transaction **out) {
        struct listener *listener = context;

        *out = http_transaction_new(connection, method, path, &listener->usage);
        if (!*out)
                return false;
        validate_request_headers(listener, *out);
        return http_transaction_expect_body(*out);
}

static void serve_request(struct listener *listener, struct http_transaction *transaction) {
        /* A reload may have revoked the token while the body arrived. */
        const struct token *token = tokens_find(listener->tokens, &transaction->identity);

        if (!check_token(transaction, token))
                return;
        if (has_path(transaction, "/metrics")) {
                metrics_write(listener->segment, &transaction->output);
                http_transaction_respond(transaction, MHD_HTTP_OK,
                                         "text/plain; version=0.0.4; charset=utf-8");
        } else {
                route_mcp_request(&listener->table, token, transaction);
        }
}

static bool on_body_complete(void *listener, struct http_transaction *transaction) {
        if (transaction->state == TRANSACTION_RECEIVING)
                serve_request(listener, transaction);
        return http_transaction_continue(transaction);
}

static const struct httpd_events httpd_events = {
        .on_headers = on_headers,
        .on_body = http_transaction_receive,
        .on_body_complete = on_body_complete,
        .on_ended = http_transaction_end,
};

int listener_check_settings(const struct listener_settings *settings, struct buffer *error_message) {
        union address address;
        int r = address_parse(&address, settings->address, error_message);

        if (r < 0)
                return r;
        if (settings->no_auth && settings->token_file)
                buffer_printf(error_message, "--no-auth and --token-file are mutually exclusive");
        else if (!settings->no_auth && !settings->token_file)
                buffer_printf(error_message, "--listen needs --token-file FILE, or --no-auth on loopback");
        else if (settings->no_auth && !address_is_loopback(&address))
                buffer_printf(error_message, "--no-auth is for loopback only; %s needs --token-file",
                              settings->address);
        else
                return address_check_allowed(&settings->allowed_hosts, &settings->allowed_origins,
                                             error_message);
        return -EINVAL;
}

int listener_new(struct listener **out, const struct listener_settings *settings, struct router *router,
                 struct config *config, const struct segment *segment, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer bound_address = {};
        struct listener *listener = malloc(sizeof(*listener));
        union address address;

        if (!listener)
                return error_format(error_message, -ENOMEM, "out of memory");
        *listener = (struct listener){ .settings = settings, .segment = segment };

        int r = address_parse(&address, settings->address, error_message)
                        ?: tokens_new(&listener->tokens, settings->token_file, error_message);
        if (r == 0) {
                r = virtual_server_table_init(&listener->table, router, config)
                            ?: httpd_new(&listener->httpd, listener->table.loop, &address, &httpd_events,
                                         listener);
                if (r < 0)
                        buffer_printf(error_message, "cannot listen on %s: %s", settings->address,
                                      strerror(-r));
        }
        if (r < 0) {
                listener_free(listener);
                return r;
        }
        address_append(&address, &bound_address);
        log_info(nullptr, "listening on http://%s", buffer_to_string(&bound_address));
        *out = listener;
        return 0;
}

/* Sessions on a server that has been changed or removed continue until they end. */
static void refresh_server(struct virtual_server *server) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct key *previous_key = server->key ? key_ref(server->key) : nullptr;

        /* A failure is reported to the next request that needs the key. */
        virtual_server_resolve(server, &error_message);
        if (server->key != previous_key)
                stateless_close_leases(server);
        key_unref(previous_key);
        if (TAILQ_EMPTY(&server->leases))
                virtual_server_remove(server);
}

/* Closes the leases of each token that has been removed or has a different tenant. */
static void on_reload(struct task *task) {
        CLEANUP(freep) struct reload_task *reload = CONTAINER_OF(task, struct reload_task, task);
        struct listener *listener = reload->listener;
        struct virtual_server *server, *next;

        if (reload->tokens) {
                tokens_free(listener->tokens);
                listener->tokens = reload->tokens;
        }
        HASH_ITER(hh, listener->table.servers, server, next) {
                const struct token *token = tokens_find(listener->tokens, &server->id.identity);

                if (token && span_equal(span_from_string(server->tenant), span_from_string(token->tenant))) {
                        refresh_server(server);
                } else {
                        FOREACH_SAFE(lease, &server->leases, link)
                                http_lease_close(lease);
                        virtual_server_remove(server);
                }
        }
}

int listener_reload(struct listener *listener, struct buffer *error_message) {
        struct reload_task *reload = calloc(1, sizeof(*reload));

        if (!reload)
                return error_format(error_message, -ENOMEM, "out of memory");
        reload->listener = listener;

        /* If the token file is invalid, the old tokens stay and the new config still applies. */
        int r = tokens_new(&reload->tokens, listener->settings->token_file, error_message);
        loop_post(listener->table.loop, &reload->task, on_reload);
        return r;
}

static void on_stop(struct task *task) {
        struct listener *listener = CONTAINER_OF(task, struct listener, stop_task);

        listener->is_stopping = true;
        httpd_stop_accepting(listener->httpd);
}

void listener_stop(struct listener *listener) {
        loop_post(listener->table.loop, &listener->stop_task, on_stop);
}

struct listener *listener_free(struct listener *listener) {
        if (!listener)
                return nullptr;
        httpd_free(listener->httpd);
        while (listener->table.servers)
                virtual_server_remove(listener->table.servers);
        tokens_free(listener->tokens);
        free(listener);
        return nullptr;
}
