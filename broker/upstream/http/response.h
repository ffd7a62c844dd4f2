#pragma once

#include "broker/upstream/http/exchange.h"

/* Decides what follows a transfer that ended before its exchange was complete. No side effects. */

enum response_action {
        RESPONSE_FAIL,           /* with the text from response_format_failure() */
        RESPONSE_FORWARD_ERROR,  /* respond to the request with the classification's `error` */
        RESPONSE_AWAIT_STREAM,   /* the JSON-RPC response will arrive on the GET stream */
        RESPONSE_RESUME,         /* reconnect with Last-Event-ID */
        RESPONSE_REOPEN_STREAM,  /* reconnect without it, since the server rejects that id */
        RESPONSE_UNPROCESSED,    /* the server did not process the request, because the session has expired */
        RESPONSE_REFETCH_SCHEMA, /* the server did not run the tool, because a header was wrong or missing */
        RESPONSE_FALL_BACK_TO_SSE,
};

struct response_classification {
        enum response_action action;
        struct span error; /* a JSON-RPC error object */
        bool is_session_expired;
};

/* `body` is the body of a 4xx or 5xx response if that is a JSON-RPC error, or else all zero. */
struct response_classification response_classify(const struct exchange *exchange, const struct message *body);
void response_format_failure(const struct exchange *exchange, struct buffer *out);
