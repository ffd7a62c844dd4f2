#pragma once

#include "common/message.h"

/* Parses the elements of a JSON-RPC batch, which json_next_element() yields. */

enum batch_flags {
        BATCH_LENIENT = 1 << 0, /* parse with message_parse_lenient() */
        BATCH_REJECT_INITIALIZE = 1 << 1,
};

/* As message_parse(), but a nested batch is ERROR_INVALID_REQUEST. `flags` is 0 or a set of batch_flags. */
[[nodiscard]] bool message_parse_batch_element(struct message *message, struct span element, unsigned flags,
                                               struct parse_error *error);
