#pragma once

#include "broker/frontend/batch.h"
#include "broker/frontend/http/header_validation.h"
#include "broker/frontend/http/httpd.h"
#include "broker/key/key.h"

/* One HTTP request and its response. The response is plain JSON if the JSON-RPC response is the first message
 * to send, and an event stream otherwise. A transaction outlives its connection while it has an owner. */

struct transaction_owner {
        void (*on_disconnect)(struct transaction_owner *owner, struct http_transaction *transaction);
        void (*on_drained)(struct transaction_owner *owner); /* a transaction is no longer congested */
};

struct buffer_usage {
        size_t request_bytes;
        size_t response_bytes;
};

constexpr size_t HTTP_SESSION_ID_SIZE = 44; /* 32 random bytes in base64url, null-terminated */

struct http_transaction {
        struct httpd_connection *connection; /* nullptr once the request has ended */
        enum transaction_state {
                TRANSACTION_RECEIVING, /* until the request has been routed */
                TRANSACTION_WAITING,   /* no status has been chosen */
                TRANSACTION_STREAMING, /* more events may follow */
                TRANSACTION_COMPLETE,  /* `output` holds the rest of the response */
        } state;
        const char *method, *path, *cors_origin; /* valid while `connection` is; the last may be nullptr */
        bool is_authenticated;                   /* if not, the connection closes after the response */
        struct digest identity;                  /* of the token */
        struct buffer body;
        struct message request; /* points into `body` */
        uint64_t body_deadline;
        struct buffer_usage usage, *total_usage; /* of this transaction, and of the listener */

        unsigned status;
        const char *content_type;              /* or nullptr */
        const char *allowed_methods;           /* for status 405, else nullptr */
        char session_id[HTTP_SESSION_ID_SIZE]; /* for the Mcp-Session-Id response header, or empty */
        struct buffer output;
        size_t written_count; /* of `output` */
        bool is_response_queued;
        bool is_congested;
        struct timer heartbeat;

        struct transaction_owner *owner; /* not called from within an http_transaction_send_*() */
        TAILQ_ENTRY(http_transaction) link;
        struct batch batch;
        struct schema_fetch schema_fetch;
};

/* For struct httpd_events, in this order. A false result closes the connection. */
[[nodiscard]] struct http_transaction *http_transaction_new(struct httpd_connection *connection,
                                                            const char *method, const char *path,
                                                            struct buffer_usage *total_usage);
bool http_transaction_expect_body(struct http_transaction *transaction); /* after validating the headers */
void http_transaction_receive(struct http_transaction *transaction, struct span part);
bool http_transaction_continue(struct http_transaction *transaction); /* after routing the request */
void http_transaction_end(struct http_transaction *transaction);

/* The `data` of an absent header is nullptr. */
struct span http_transaction_get_header(const struct http_transaction *transaction, const char *name);
bool http_transaction_repeats_header(const struct http_transaction *transaction, const char *name);
[[nodiscard]] bool http_transaction_parse_body(struct http_transaction *transaction); /* or sends a 400 */
void http_transaction_drop_body(struct http_transaction *transaction); /* invalidates `request`'s spans */

/* A nullptr `identity` means unauthenticated. A nullptr `owner` frees a transaction that has ended. */
void http_transaction_set_identity(struct http_transaction *transaction, const struct digest *identity);
void http_transaction_set_cors_origin(struct http_transaction *transaction, const char *origin);
void http_transaction_set_session_id(struct http_transaction *transaction, const char *id);
void http_transaction_set_owner(struct http_transaction *transaction, struct transaction_owner *owner);

/* Completes the response, whose body the caller has appended to `output`. */
void http_transaction_respond(struct http_transaction *transaction, unsigned status,
                              const char *content_type);

/* These do nothing unless the transaction is open. The first four complete the response. */
void http_transaction_reject(struct http_transaction *transaction, unsigned status, enum error_code code,
                             const char *text);
void http_transaction_reject_method(struct http_transaction *transaction, const char *allowed_methods,
                                    const char *text);
void http_transaction_send_response(struct http_transaction *transaction, const struct splice *splice,
                                    unsigned status);
void http_transaction_finish(struct http_transaction *transaction); /* sends the responses in `batch` */
void http_transaction_send_message(struct http_transaction *transaction, const struct splice *splice);
void http_transaction_send_events(struct http_transaction *transaction, struct span events);

void sse_append_message(struct buffer *out, const struct splice *splice);

/* Starts an event stream, since libmicrohttpd may delay the headers until there is body data. */
#define SSE_COMMENT SPAN(":\n\n")

static inline bool http_transaction_is_open(const struct http_transaction *transaction) {
        return transaction->connection && transaction->state != TRANSACTION_COMPLETE;
}

static inline bool http_transaction_has_method(const struct http_transaction *transaction,
                                               const char *method) {
        return strcmp(transaction->method, method) == 0;
}
