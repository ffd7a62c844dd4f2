#pragma once

#include "common/json.h"
#include "common/method_table.h"
#include "common/protocol.h"

enum message_kind {
        MESSAGE_REQUEST,
        MESSAGE_NOTIFICATION,
        MESSAGE_RESULT,
        MESSAGE_ERROR,
        MESSAGE_BATCH, /* a non-empty array; only `text` is set */
};

/* One JSON-RPC message, as spans into its text. "body" below is `params` or `result`. */
struct message {
        struct span text; /* without whitespace around it */
        enum message_kind kind;
        enum method method;
        struct span id;
        struct span method_name;
        struct span params;
        struct span result;
        struct span error;

        struct span meta;                /* body._meta */
        struct span progress_token;      /* _meta.progressToken of a request, or params_token of a progress */
        struct span subscription_id;     /* _meta io.modelcontextprotocol/subscriptionId */
        struct span protocol_version;    /* _meta io.modelcontextprotocol/protocolVersion */
        struct span client_capabilities; /* _meta io.modelcontextprotocol/clientCapabilities */
        struct span log_level;           /* _meta io.modelcontextprotocol/logLevel */
        struct span related_task;        /* _meta io.modelcontextprotocol/related-task */
        struct span params_token;        /* params.progressToken, whatever the method */
        struct span request_id;          /* params.requestId */
        struct span name;                /* params.name */
        struct span uri;                 /* params.uri */
        struct span task;                /* body.task */
        struct span task_id;             /* body.taskId */
};

struct parse_error {
        enum error_code code;    /* ERROR_PARSE, ERROR_INVALID_REQUEST or ERROR_LIMIT */
        const char *description; /* static */
        size_t offset;
};

/*
 * Validates and indexes `text` in one pass, without allocating. A duplicate of an indexed key is an error. A
 * request's id must be a string or a number; an error response's may also be null or absent.
 *
 * On failure, `id` and `method_name` are recovered if possible, so that an error response can be addressed.
 * The id is then a string or a number, and the method any valid value. The other spans are absent.
 */
[[nodiscard]] bool message_parse(struct message *message, struct span text, struct parse_error *error);

/*
 * As message_parse(), for a server's messages. Also accepts what the official TypeScript or Python SDK does:
 *
 * - Invalid UTF-8 in strings, and the values NaN, Infinity and -Infinity.
 * - Duplicate keys. The last one is indexed.
 * - Envelope members that do not apply to the message's kind. Their spans are absent. An `error` object takes
 *   precedence over a `method` string, and that over a `result`.
 * - A `method` with an id that is neither a string nor a number. That is a notification, and `id` is absent.
 */
[[nodiscard]] bool message_parse_lenient(struct message *message, struct span text,
                                         struct parse_error *error);

/* The code of a message's `error`, or 0 if it is absent or does not fit an int. */
int message_get_error_code(struct span error);

/* Appends an error response, without a newline. An absent `id` is omitted, since MCP forbids null. */
void message_write_error(struct buffer *out, struct span id, int code, struct span text);
