#pragma once

#include "common/document.h"

/* Non-overlapping edits of a document's source. An allocation failure is sticky, as in struct buffer. */
struct patch {
        const struct document *document;
        struct buffer edits;    /* of struct edit */
        struct buffer inserted; /* the replacement texts, concatenated */
};

struct edit {
        size_t offset; /* in the source */
        size_t removed_count;
        size_t text_offset; /* in `inserted` */
        size_t text_size;
};

void patch_deinit(struct patch *patch);

/* `old` is a span of the document's source, and may be empty. */
void patch_replace(struct patch *patch, struct span old, struct span text);

/* Sorts the edits, which the functions below require. Returns 0 or -ENOMEM. */
[[nodiscard]] int patch_finish(struct patch *patch);

/* Appends the edited source. */
void patch_apply(const struct patch *patch, struct buffer *out);

/* Appends a printable diff. `redacted_source` is the source with NUL in place of each masked byte. */
void patch_format_diff(const struct patch *patch, const char *redacted_source, struct buffer *out);
