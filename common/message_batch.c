#include "common/message_batch.h"

bool message_parse_batch_element(struct message *message, struct span element, unsigned flags,
                                 struct parse_error *error) {
        if (!(flags & BATCH_LENIENT ? message_parse_lenient : message_parse)(message, element, error))
                return false;

        const char *description = message->kind == MESSAGE_BATCH ? "a batch cannot contain a batch" : nullptr;
        if (flags & BATCH_REJECT_INITIALIZE && message->method == METHOD_INITIALIZE)
                description = "a batch cannot contain initialize";
        if (description)
                *error = (struct parse_error){ ERROR_INVALID_REQUEST, description, 0 };
        return !description;
}
