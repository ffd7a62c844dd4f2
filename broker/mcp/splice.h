#pragma once

#include <sys/uio.h>

#include "common/message.h"

constexpr size_t SPLICE_MAX_EDITS = 3;
constexpr size_t SPLICE_MAX_PARTS = 2 * SPLICE_MAX_EDITS + 1;

/* An outgoing message: the received bytes with some ranges replaced. It copies and owns nothing. */
struct splice {
        const struct message *message;
        size_t edit_count;
        struct splice_edit {
                struct span old; /* within message->text; the edits are sorted by it */
                struct span new;
        } edits[SPLICE_MAX_EDITS];
};

static inline void splice_init(struct splice *splice, const struct message *message) {
        splice->message = message;
        splice->edit_count = 0;
}

void splice_replace(struct splice *splice, struct span old, struct span new); /* no-op if `old` is empty */
size_t splice_get_parts(const struct splice *splice, struct iovec parts[SPLICE_MAX_PARTS]); /* the count */
void splice_append(const struct splice *splice, struct buffer *out);
