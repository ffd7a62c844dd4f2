#pragma once

#include "broker/upstream/http/exchange.h"

/* Parses the JSON-RPC messages of HTTP responses, matches them to requests, and raises `on_message`. */

/* As message_parse_lenient(), but skips a BOM, checks the size, and replaces line breaks in `data`. */
[[nodiscard]] bool dispatch_parse(struct message *message, char *data, size_t size,
                                  struct parse_error *error);

const char *dispatch_text(struct exchange *exchange, char *data, size_t size); /* the `on_text` handler */
void dispatch_error(struct exchange *exchange, struct span error); /* completes a request with this object */
