#pragma once

#include "common/message.h"

/* Classifies and parses the lines of a dedicated session, which forwards even input that is not JSON-RPC. */

enum line_kind {
        LINE_UNDECIDED, /* more bytes are needed */
        LINE_JSON,      /* blank, or the start of a message or batch */
        LINE_TEXT,
        LINE_FOREIGN, /* the start of another framing: binary data or a Content-Length header */
};

/* Classifies the first line of `bytes`, which may be incomplete, in constant time. */
enum line_kind framing_classify_line(struct span bytes);

/* Returns whether a complete LINE_TEXT line is neither valid JSON nor possibly a JSON-RPC message. */
bool framing_is_log_line(struct span line);

/* Returns false unless `line` is blank or one JSON value within the limits. Input that is not valid JSON-RPC
 * is parsed as a request or response if it has an id and contains "jsonrpc", else as a notification. */
[[nodiscard]] bool framing_parse_line(struct message *message, struct span line);

/* Returns whether `text` may contain message content, which must not be logged. */
bool framing_mentions_jsonrpc(struct span text);
