#include "broker/mcp/splice.h"

void splice_replace(struct splice *splice, struct span old, struct span new) {
        if (old.size == 0)
                return;
        INVARIANT(splice->edit_count < SPLICE_MAX_EDITS);

        size_t i = splice->edit_count++;
        for (; i > 0 && splice->edits[i - 1].old.data > old.data; i--)
                splice->edits[i] = splice->edits[i - 1];
        splice->edits[i] = (struct splice_edit){ old, new };
}

size_t splice_get_parts(const struct splice *splice, struct iovec parts[SPLICE_MAX_PARTS]) {
        struct span remaining = splice->message->text;
        size_t count = 0;

        for (size_t i = 0; i < splice->edit_count; i++) {
                struct span old = splice->edits[i].old, new = splice->edits[i].new;
                size_t unchanged_size = (size_t)(old.data - remaining.data);

                parts[count++] = (struct iovec){ (void *)remaining.data, unchanged_size };
                parts[count++] = (struct iovec){ (void *)new.data, new.size };
                remaining = span_skip(remaining, unchanged_size + old.size);
        }
        parts[count++] = (struct iovec){ (void *)remaining.data, remaining.size };
        return count;
}

void splice_append(const struct splice *splice, struct buffer *out) {
        struct iovec parts[SPLICE_MAX_PARTS];
        size_t count = splice_get_parts(splice, parts);

        for (size_t i = 0; i < count; i++)
                buffer_append(out, (struct span){ parts[i].iov_base, parts[i].iov_len });
}
