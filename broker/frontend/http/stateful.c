#include "broker/frontend/http/stateful.h"

#include <sodium.h>

#include "common/message_batch.h"

constexpr size_t MAX_PENDING_NOTIFICATION_BYTES = 64 * KIB;

struct http_session {
        struct http_lease base;
        struct http_transaction *stream; /* the GET request, or nullptr */
        struct buffer pending_events;    /* received while no stream was open */
        bool has_pending_request;
        char version[16]; /* as JSON; empty until the handshake has succeeded */
        char id[HTTP_SESSION_ID_SIZE];
        UT_hash_handle hh;
};

static struct http_session *session_from_downstream(struct downstream *downstream) {
        return CONTAINER_OF(downstream, struct http_session, base.downstream);
}

static struct http_transaction *find_open_transaction(const struct http_session *session) {
        struct http_transaction *transaction;

        TAILQ_FOREACH(transaction, &session->base.transactions, link)
                if (http_transaction_is_open(transaction))
                        break;
        return transaction;
}

/* A request whose client has disconnected keeps running, but does not count: its response is discarded. */
static void restart_idle_timer(struct http_session *session) {
        if (!find_open_transaction(session))
                timer_arm(&session->base.idle_timer, session->base.idle_timeout);
}

static void flush_events(struct http_session *session, struct http_transaction *transaction) {
        if (!http_transaction_is_open(transaction) || session->pending_events.size == 0)
                return;
        http_transaction_send_events(transaction, buffer_to_span(&session->pending_events));
        buffer_deinit(&session->pending_events);
        session->has_pending_request = false;
}

static void queue_event(struct http_session *session, const struct splice *splice) {
        bool is_request = splice->message->kind == MESSAGE_REQUEST;

        if (!is_request &&
            session->pending_events.size + splice->message->text.size > MAX_PENDING_NOTIFICATION_BYTES)
                return;
        sse_append_message(&session->pending_events, splice);
        session->has_pending_request |= is_request;
        if (session->pending_events.failed || session->pending_events.size > LIMIT_QUEUED_BYTES) {
                buffer_deinit(&session->pending_events);
                http_lease_close(&session->base);
        }
}

/* Returns the transaction to send a server's `message` on, or nullptr. `related` may be nullptr. */
static struct http_transaction *select_stream(const struct http_session *session,
                                              const struct message *message,
                                              struct http_transaction *related) {
        struct http_transaction *stream =
                session->stream && http_transaction_is_open(session->stream) ? session->stream : nullptr;
        bool is_broadcast = method_table[message->method].is_broadcast;

        if (related && http_transaction_is_open(related) && !(stream && is_broadcast))
                return related;
        if (stream || is_broadcast || !session->version[0])
                return stream;
        return find_open_transaction(session);
}

static void on_send(struct downstream *downstream, const struct splice *splice, void *request_context) {
        struct http_session *session = session_from_downstream(downstream);
        struct http_transaction *transaction = select_stream(session, splice->message, request_context);

        if (transaction)
                http_lease_send(&session->base, transaction, splice);
        else
                queue_event(session, splice);
}

static void complete_request(struct http_session *session, struct http_transaction *transaction) {
        if (!batch_complete_one(&transaction->batch))
                return;
        http_transaction_finish(transaction);
        http_lease_remove(&session->base, transaction);
        restart_idle_timer(session);
        if (!session->version[0])
                http_lease_close(&session->base);
}

static void record_handshake(struct http_session *session, struct http_transaction *transaction,
                             const struct message *response) {
        struct span version = json_get(response->result, "protocolVersion");

        /* No client can use the session if `initialize` failed or its response is undeliverable. */
        if (response->kind == MESSAGE_RESULT && http_transaction_is_open(transaction))
                snprintf(session->version, sizeof(session->version), "%.*s",
                         SPAN_ARGS(json_is_string(version) ? version : SPAN("\"\"")));
        else
                http_transaction_set_session_id(transaction, "");
}

static void on_response(struct downstream *downstream, const struct splice *splice, void *request_context) {
        struct http_session *session = session_from_downstream(downstream);
        struct http_transaction *transaction = request_context;

        if (!session->version[0])
                record_handshake(session, transaction, splice->message);
        if (transaction->request.kind != MESSAGE_BATCH)
                http_transaction_send_response(transaction, splice, MHD_HTTP_OK);
        else if (batch_is_oversize(&transaction->batch))
                batch_fail(&transaction->batch);
        else
                splice_append(splice, batch_append_response(&transaction->batch));
        complete_request(session, transaction);
}

static void on_request_discarded(struct downstream *downstream, void *request_context) {
        complete_request(session_from_downstream(downstream), request_context);
}

static void on_closed(struct downstream *downstream, enum error_code code, const char *error_message) {
        struct http_session *session = session_from_downstream(downstream);

        if (session->hh.tbl)
                HASH_DEL(session->base.server->sessions, session);
        buffer_deinit(&session->pending_events);
        http_lease_free(&session->base, code, error_message);
}

static void on_disconnect(struct transaction_owner *owner, struct http_transaction *transaction) {
        struct http_session *session = CONTAINER_OF(owner, struct http_session, base.owner);

        if (transaction == session->stream) {
                session->stream = nullptr;
                http_lease_remove(&session->base, transaction);
        } else if (session->version[0]) {
                http_lease_update_backpressure(&session->base);
        } else {
                http_lease_close(&session->base);
        }
        restart_idle_timer(session);
}

static const struct http_lease_type session_type = {
        .ops = { .send_response = on_response,
                 .on_request_discarded = on_request_discarded,
                 .send = on_send,
                 .resolve = http_lease_resolve,
                 .on_closed = on_closed },
        .on_disconnect = on_disconnect,
        .size = sizeof(struct http_session),
};

static struct http_session *session_new(struct virtual_server *server, struct http_transaction *transaction) {
        struct http_session *session = http_lease_new(&session_type, server, transaction);
        uint8_t random[32];

        if (!session)
                return nullptr;
        randombytes_buf(random, sizeof(random));
        sodium_bin2base64(session->id, sizeof(session->id), random, sizeof(random),
                          sodium_base64_VARIANT_URLSAFE_NO_PADDING);
        HASH_ADD_STR(server->sessions, id, session);
        if (!session->hh.tbl) {
                http_transaction_reject(transaction, MHD_HTTP_SERVICE_UNAVAILABLE, ERROR_LIMIT,
                                        "out of memory");
                http_lease_close(&session->base);
                return nullptr;
        }
        http_transaction_set_session_id(transaction, session->id);
        return session;
}

static bool supports_version(const struct http_session *session, struct span version) {
        static const char *const versions[] = { "2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05" };

        for (size_t i = 0; i < ARRAY_SIZE(versions); i++)
                if (span_equal(version, span_from_string(versions[i])))
                        return true;
        return span_equal(version, (struct span){ session->version + 1, strlen(session->version) - 2 });
}

/* Returns nullptr after rejecting `transaction`. */
static struct http_session *find_session(struct virtual_server *server,
                                         struct http_transaction *transaction) {
        struct span id = http_transaction_get_header(transaction, "Mcp-Session-Id");
        struct span version = http_transaction_get_header(transaction, "MCP-Protocol-Version");
        struct http_session *session = nullptr;

        if (id.size == 0) {
                http_transaction_reject(
                        transaction, MHD_HTTP_BAD_REQUEST, ERROR_INVALID_REQUEST,
                        "no Mcp-Session-Id header; send initialize, or use " MODERN_PROTOCOL_VERSION);
                return nullptr;
        }
        HASH_FIND(hh, server->sessions, id.data, id.size, session);
        if (!session || session->base.is_closing || !session->version[0])
                http_transaction_reject(transaction, MHD_HTTP_NOT_FOUND, ERROR_SESSION_LOST,
                                        "unknown or closed session; initialize a new one");
        else if (version.size && !supports_version(session, version))
                http_transaction_reject(transaction, MHD_HTTP_BAD_REQUEST, ERROR_INVALID_REQUEST,
                                        "MCP-Protocol-Version is not supported by this session");
        else
                return session;
        return nullptr;
}

static void submit_message(struct http_session *session, struct http_transaction *transaction,
                           const struct message *message) {
        if (message->kind == MESSAGE_REQUEST)
                batch_add_pending(&transaction->batch);
        lease_submit(session->base.lease, message, message->kind == MESSAGE_REQUEST ? transaction : nullptr);
}

static void submit_batch(struct http_session *session, struct http_transaction *transaction) {
        struct json_cursor cursor = json_enter(transaction->request.text);
        struct parse_error error;
        struct message message;

        for (struct span element; json_next_element(&cursor, &element);)
                if (message_parse_batch_element(&message, element, BATCH_REJECT_INITIALIZE, &error))
                        submit_message(session, transaction, &message);
                else
                        message_write_error(batch_append_response(&transaction->batch), message.id,
                                            error.code, span_from_string(error.description));
}

static bool needs_response(const struct message *body) {
        struct json_cursor cursor = json_enter(body->text);
        struct parse_error error;
        struct message message;

        for (struct span element; body->kind == MESSAGE_BATCH && json_next_element(&cursor, &element);)
                if (!message_parse_batch_element(&message, element, BATCH_REJECT_INITIALIZE, &error) ||
                    message.kind == MESSAGE_REQUEST)
                        return true;
        return body->kind == MESSAGE_REQUEST;
}

static void handle_post(struct http_session *session, struct http_transaction *transaction) {
        const struct message *body = &transaction->request;

        http_lease_add(&session->base, transaction);
        batch_add_pending(&transaction->batch);

        /* Responds first, so that no server message is sent on a response that cannot have a body. */
        if (!needs_response(body))
                http_transaction_respond(transaction, MHD_HTTP_ACCEPTED, nullptr);
        if (session->has_pending_request)
                flush_events(session, transaction);

        if (body->kind == MESSAGE_BATCH)
                submit_batch(session, transaction);
        else
                submit_message(session, transaction, body);
        http_transaction_drop_body(transaction);
        complete_request(session, transaction);
}

static void handle_get(struct http_session *session, struct http_transaction *transaction) {
        if (session->stream && session->stream->connection->is_disconnected)
                on_disconnect(&session->base.owner, session->stream);
        if (session->stream) {
                http_transaction_reject(transaction, MHD_HTTP_CONFLICT, ERROR_INVALID_REQUEST,
                                        "this session already has a GET stream");
                return;
        }
        session->stream = transaction;
        http_lease_add(&session->base, transaction);
        http_transaction_send_events(transaction, SSE_COMMENT);
        flush_events(session, transaction);
}

void stateful_handle_request(struct virtual_server *server, struct http_transaction *transaction) {
        const struct message *body = &transaction->request;
        bool is_post = http_transaction_has_method(transaction, MHD_HTTP_METHOD_POST);
        bool is_initialize = is_post && body->kind == MESSAGE_REQUEST && body->method == METHOD_INITIALIZE;
        struct http_session *session = (is_initialize ? session_new : find_session)(server, transaction);

        if (!session)
                return;
        if (is_post) {
                handle_post(session, transaction);
        } else if (http_transaction_has_method(transaction, MHD_HTTP_METHOD_GET)) {
                handle_get(session, transaction);
        } else {
                http_lease_close(&session->base);
                http_transaction_respond(transaction, MHD_HTTP_OK, nullptr);
        }
}
