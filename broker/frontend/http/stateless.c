#include "broker/frontend/http/stateless.h"

#include "broker/pool/policy.h"

constexpr uint64_t IDLE_LEASE_TIMEOUT = SECOND;

struct request_lease {
        struct http_lease base;
        TAILQ_ENTRY(request_lease) link;
        struct deferred validation;
        bool is_reusable;    /* it is in the server's `reusable_leases` */
        bool is_shared;      /* its session serves many clients at once anyway */
        bool needs_affinity; /* its pool may have several sessions, or may close or reassign this one */
        bool is_stateful;    /* it has sent a stateful request */

        struct digest handle; /* its key while it is in the affinity table */
        bool has_task;
        bool is_ambiguous; /* another process returned the same handle, which therefore selects neither */
        UT_hash_handle hh;
};

static struct request_lease *lease_from_downstream(struct downstream *downstream) {
        return CONTAINER_OF(downstream, struct request_lease, base.downstream);
}

static void remove_from_reusable(struct request_lease *lease) {
        if (lease->is_reusable)
                TAILQ_REMOVE(&lease->base.server->reusable_leases, lease, link);
        lease->is_reusable = false;
}

static void clear_affinity(struct request_lease *lease) {
        if (lease->hh.tbl)
                HASH_DEL(lease->base.server->affinity_table, lease);
        lease->hh.tbl = nullptr;
}

static struct request_lease *find_by_handle(struct virtual_server *server, struct span handle,
                                            struct digest *digest) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        struct request_lease *lease;

        json_decode_string(&text, handle);
        *digest = digest_compute(buffer_to_span(&text));
        HASH_FIND(hh, server->affinity_table, digest, sizeof(*digest), lease);
        return text.failed ? nullptr : lease;
}

/* A taskId keeps its lease until the idle timeout. A requestState is valid for one round trip. */
static void record_handle(struct request_lease *lease, struct span result) {
        if (!lease->needs_affinity || lease->has_task || lease->is_ambiguous)
                return;
        clear_affinity(lease);

        struct span type = json_get(result, "resultType");
        bool is_task = json_string_equals(type, "task");
        if (!is_task && !json_string_equals(type, "input_required"))
                return;
        struct span handle = json_get(result, is_task ? "taskId" : "requestState");
        if (!json_is_string(handle))
                return;

        struct request_lease *existing = find_by_handle(lease->base.server, handle, &lease->handle);
        if (existing) {
                existing->is_ambiguous = true;
                if (TAILQ_EMPTY(&existing->base.transactions))
                        timer_arm(&existing->base.idle_timer, existing->base.idle_timeout);
                return;
        }
        remove_from_reusable(lease);
        HASH_ADD(hh, lease->base.server->affinity_table, handle, sizeof(lease->handle), lease);
        lease->has_task = is_task && lease->hh.tbl;
}

static struct span get_request_handle(const struct message *request) {
        struct span handle = request->task_id;

        if (request->method == METHOD_LISTEN) {
                struct json_cursor cursor =
                        json_enter(json_get(json_get(request->params, "notifications"), "taskIds"));

                return json_next_element(&cursor, &handle) ? handle : SPAN_NONE;
        }
        return handle.size ? handle : json_get(request->params, "requestState");
}

static void remove_transaction(struct request_lease *lease, struct http_transaction *transaction) {
        http_lease_remove(&lease->base, transaction);
        if (!TAILQ_EMPTY(&lease->base.transactions))
                return;
        if (lease->hh.tbl) {
                timer_arm(&lease->base.idle_timer, lease->base.idle_timeout);
        } else if (lease->is_reusable && (lease->is_shared || !lease->is_stateful)) {
                TAILQ_REMOVE(&lease->base.server->reusable_leases, lease, link);
                TAILQ_INSERT_HEAD(&lease->base.server->reusable_leases, lease, link);
                timer_arm(&lease->base.idle_timer, IDLE_LEASE_TIMEOUT);
        } else {
                remove_from_reusable(lease);
                http_lease_close(&lease->base);
        }
}

static unsigned get_http_status(const struct message *response) {
        int code = message_get_error_code(response->error);

        if (code == ERROR_METHOD_NOT_FOUND)
                return MHD_HTTP_NOT_FOUND;
        if (code == ERROR_HEADER_MISMATCH || code == ERROR_CAPABILITY_MISSING || code == ERROR_BAD_VERSION)
                return MHD_HTTP_BAD_REQUEST;
        return MHD_HTTP_OK;
}

/* Submits the request once its Mcp-Param-* headers are valid, which may take several calls. */
static void process_request(struct request_lease *lease, struct http_transaction *transaction) {
        enum validation_result result = VALIDATION_REJECTED;

        if (http_transaction_is_open(transaction))
                result = validate_param_headers(transaction, &lease->base.server->schemas, lease->base.lease);
        if (result == VALIDATION_REJECTED) {
                remove_transaction(lease, transaction);
        } else if (result == VALIDATION_PASSED) {
                lease->is_stateful |= request_is_stateful(&transaction->request);
                lease_submit(lease->base.lease, &transaction->request, transaction);
                http_transaction_drop_body(transaction);
        }
}

static void on_validation_due(struct deferred *deferred) {
        struct request_lease *lease = CONTAINER_OF(deferred, struct request_lease, validation);

        /* Processing one transaction may complete any other, so the iteration restarts each time. */
        for (struct http_transaction *transaction = TAILQ_FIRST(&lease->base.transactions); transaction;) {
                if (transaction->schema_fetch.state == SCHEMA_FETCH_NEXT_PAGE ||
                    transaction->schema_fetch.state == SCHEMA_FETCH_DONE) {
                        process_request(lease, transaction);
                        transaction = TAILQ_FIRST(&lease->base.transactions);
                } else {
                        transaction = TAILQ_NEXT(transaction, link);
                }
        }
}

static void on_response(struct downstream *downstream, const struct splice *splice, void *request_context) {
        struct request_lease *lease = lease_from_downstream(downstream);
        struct virtual_server *server = lease->base.server;
        struct http_transaction *transaction = request_context;

        if (transaction->schema_fetch.state == SCHEMA_FETCH_IN_FLIGHT) {
                handle_schema_response(transaction, &server->schemas, splice->message);
                loop_defer(server->table->loop, &lease->validation, on_validation_due);
                return;
        }
        if (transaction->request.method == METHOD_TOOLS_LIST)
                schema_cache_update(&server->schemas, splice->message);
        record_handle(lease, splice->message->result);
        http_transaction_send_response(transaction, splice, get_http_status(splice->message));
        remove_transaction(lease, transaction);
}

/* The request may still be executing, so the lease must not serve another client. */
static void on_request_discarded(struct downstream *downstream, void *request_context) {
        remove_from_reusable(lease_from_downstream(downstream));
        http_transaction_finish(request_context);
        remove_transaction(lease_from_downstream(downstream), request_context);
}

static void on_send(struct downstream *downstream, const struct splice *splice, void *request_context) {
        struct http_lease *base = &lease_from_downstream(downstream)->base;
        struct http_transaction *transaction = request_context;

        /* A log message over stdio names no request, but it belongs to this lease. */
        if (!transaction && splice->message->method == METHOD_LOG)
                transaction = TAILQ_FIRST(&base->transactions);
        if (transaction && splice->message->kind == MESSAGE_NOTIFICATION)
                http_lease_send(base, transaction, splice);
}

static void on_closed(struct downstream *downstream, enum error_code code, const char *error_message) {
        struct request_lease *lease = lease_from_downstream(downstream);

        remove_from_reusable(lease);
        clear_affinity(lease);
        loop_cancel_deferred(lease->base.server->table->loop, &lease->validation);
        http_lease_free(&lease->base, code, error_message);
}

static void on_disconnect(struct transaction_owner *owner, struct http_transaction *transaction) {
        lease_cancel(CONTAINER_OF(owner, struct http_lease, owner)->lease, transaction);
}

static const struct http_lease_type request_lease_type = {
        .ops = { .send_response = on_response,
                 .on_request_discarded = on_request_discarded,
                 .send = on_send,
                 .resolve = http_lease_resolve,
                 .on_closed = on_closed },
        .on_disconnect = on_disconnect,
        .size = sizeof(struct request_lease),
        .is_stateless_client = true,
};

static struct request_lease *request_lease_new(struct virtual_server *server,
                                               struct http_transaction *transaction) {
        struct request_lease *lease = http_lease_new(&request_lease_type, server, transaction);

        if (!lease)
                return nullptr;

        const struct options *options = &server->spec->options;
        lease->is_shared = !get_pool_policy(options, false)->is_exclusive;
        lease->needs_affinity = lease->is_shared ? options_get_max(options) > 1 : !options->scope;
        return lease;
}

/* Returns nullptr after rejecting `transaction`. */
static struct request_lease *select_request_lease(struct virtual_server *server,
                                                  struct http_transaction *transaction) {
        struct span handle = server->affinity_table ? get_request_handle(&transaction->request) : SPAN_NONE;
        struct digest digest;
        struct request_lease *lease =
                json_is_string(handle) ? find_by_handle(server, handle, &digest) : nullptr;

        if (lease && !lease->is_ambiguous && !lease->base.is_closing)
                return lease;

        while ((lease = TAILQ_FIRST(&server->reusable_leases)) && lease->base.is_closing)
                remove_from_reusable(lease);
        if (lease && TAILQ_EMPTY(&lease->base.transactions))
                remove_from_reusable(lease);
        else
                lease = request_lease_new(server, transaction);
        if (!lease)
                return nullptr;
        TAILQ_INSERT_TAIL(&server->reusable_leases, lease, link);
        lease->is_reusable = true;
        return lease;
}

/* The HTTP rules depend on the version, and a stdio server may check only that of its first request. */
static void reject_version(struct http_transaction *transaction) {
        buffer_printf(&transaction->output,
                      JSONRPC_PREFIX
                      "\"id\":%.*s,\"error\":{\"code\":%d,\"message\":\"unsupported protocol version\","
                      "\"data\":{\"supported\":[\"" MODERN_PROTOCOL_VERSION "\"],\"requested\":%.*s}}}",
                      SPAN_ARGS(transaction->request.id), ERROR_BAD_VERSION,
                      SPAN_ARGS(transaction->request.protocol_version));
        http_transaction_respond(transaction, MHD_HTTP_BAD_REQUEST, "application/json");
}

/* Returns false after responding to `transaction`. */
static bool validate_request(struct http_transaction *transaction) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        const struct message *request = &transaction->request;

        if (request->kind == MESSAGE_NOTIFICATION)
                http_transaction_respond(transaction, MHD_HTTP_ACCEPTED, nullptr);
        else if (request->kind != MESSAGE_REQUEST)
                http_transaction_reject(transaction, MHD_HTTP_BAD_REQUEST, ERROR_INVALID_REQUEST,
                                        "the body must be one request or notification in this version");
        else if (!json_is_string(request->protocol_version) || !json_is_object(request->client_capabilities))
                http_transaction_reject(transaction, MHD_HTTP_BAD_REQUEST, ERROR_INVALID_PARAMS,
                                        "params._meta needs io.modelcontextprotocol/protocolVersion and "
                                        "io.modelcontextprotocol/clientCapabilities");
        else if (!validate_envelope_headers(transaction, &error_message))
                http_transaction_reject(transaction, MHD_HTTP_BAD_REQUEST, ERROR_HEADER_MISMATCH,
                                        buffer_to_string(&error_message));
        else if (!json_string_equals(request->protocol_version, MODERN_PROTOCOL_VERSION))
                reject_version(transaction);
        else if (method_table[request->method].is_legacy_only)
                http_transaction_reject(transaction, MHD_HTTP_NOT_FOUND, ERROR_METHOD_NOT_FOUND,
                                        "this method was removed in " MODERN_PROTOCOL_VERSION);
        return http_transaction_is_open(transaction);
}

bool is_stateless_request(const struct http_transaction *transaction) {
        struct span version = http_transaction_get_header(transaction, "MCP-Protocol-Version");

        if (transaction->request.protocol_version.size)
                return true;
        return transaction->request.method != METHOD_INITIALIZE &&
               version.size == strlen(MODERN_PROTOCOL_VERSION) &&
               memcmp(version.data, MODERN_PROTOCOL_VERSION, version.size) >= 0 &&
               http_transaction_get_header(transaction, "Mcp-Session-Id").size == 0;
}

void stateless_handle_post(struct virtual_server *server, struct http_transaction *transaction) {
        struct request_lease *lease =
                validate_request(transaction) ? select_request_lease(server, transaction) : nullptr;

        if (!lease)
                return;
        http_lease_add(&lease->base, transaction);
        process_request(lease, transaction);
}

void stateless_close_leases(struct virtual_server *server) {
        schema_cache_clear(&server->schemas);
        for (struct request_lease *lease; (lease = TAILQ_FIRST(&server->reusable_leases));) {
                const struct http_transaction *transaction = TAILQ_FIRST(&lease->base.transactions);

                /* A request that is being validated is yet to be sent. Its response closes the lease. */
                remove_from_reusable(lease);
                if (!transaction || transaction->schema_fetch.state == SCHEMA_FETCH_NONE)
                        lease_half_close(lease->base.lease);
        }
}
