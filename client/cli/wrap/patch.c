#include "client/cli/wrap/patch.h"

/* Whole lines of the source, and the edits that fall in them. */
struct hunk {
        size_t start;
        size_t end;
        const struct edit *first_edit;
        const struct edit *end_edit; /* one past the last */
};

static size_t count_edits(const struct patch *patch) {
        return patch->edits.size / sizeof(struct edit);
}

void patch_deinit(struct patch *patch) {
        buffer_deinit(&patch->edits);
        buffer_deinit(&patch->inserted);
}

void patch_replace(struct patch *patch, struct span old, struct span text) {
        struct edit edit = {
                .offset = (size_t)(old.data - patch->document->source.data),
                .removed_count = old.size,
                .text_offset = patch->inserted.size,
                .text_size = text.size,
        };

        buffer_append(&patch->inserted, text);
        buffer_append(&patch->edits, (struct span){ (const char *)&edit, sizeof(edit) });
}

static int compare_edits(const void *left, const void *right) {
        const struct edit *a = left, *b = right;

        return (a->offset > b->offset) - (a->offset < b->offset);
}

int patch_finish(struct patch *patch) {
        if (patch->edits.failed || patch->inserted.failed)
                return -ENOMEM;
        if (count_edits(patch) > 1)
                qsort(patch->edits.data, count_edits(patch), sizeof(struct edit), compare_edits);
        return 0;
}

static void apply_hunk(const struct patch *patch, struct hunk hunk, const char *source, struct buffer *out) {
        size_t offset = hunk.start;

        for (const struct edit *edit = hunk.first_edit; edit != hunk.end_edit; edit++) {
                INVARIANT(edit->offset >= offset);
                buffer_append(out, (struct span){ source + offset, edit->offset - offset });
                buffer_append(out, (struct span){ buffer_to_span(&patch->inserted).data + edit->text_offset,
                                                  edit->text_size });
                offset = edit->offset + edit->removed_count;
        }
        buffer_append(out, (struct span){ source + offset, hunk.end - offset });
}

static struct hunk get_whole_source(const struct patch *patch) {
        const struct edit *first = (const void *)patch->edits.data;

        return (struct hunk){ 0, patch->document->source.size, first,
                              first ? first + count_edits(patch) : nullptr };
}

void patch_apply(const struct patch *patch, struct buffer *out) {
        apply_hunk(patch, get_whole_source(patch), patch->document->source.data, out);
}

/* Returns the hunk that begins with the first edit of `remaining`. Edits on adjacent lines share a hunk. */
static struct hunk get_next_hunk(struct hunk remaining, const char *source) {
        const struct edit *first = remaining.first_edit;
        struct hunk hunk = { first->offset, first->offset, first, first };

        while (hunk.start > 0 && source[hunk.start - 1] != '\n')
                hunk.start--;
        for (; hunk.end_edit != remaining.end_edit; hunk.end_edit++) {
                const struct edit *edit = hunk.end_edit;

                if (edit->offset > hunk.end && memchr(source + hunk.end, '\n', edit->offset - hunk.end))
                        break;
                if (edit->offset + edit->removed_count < hunk.end)
                        continue;
                size_t edit_end = edit->offset + edit->removed_count;
                const char *newline = memchr(source + edit_end, '\n', remaining.end - edit_end);
                hunk.end = newline ? (size_t)(newline + 1 - source) : remaining.end;
        }
        return hunk;
}

/* Keeps tabs, replaces each run of masked bytes with "***", and escapes other unprintable bytes. */
static void append_diff_line(struct span line, struct buffer *out) {
        while (line.size) {
                size_t size = 0;

                while (size < line.size && line.data[size] != '\t' && line.data[size] != '\0')
                        size++;
                if (size > 0)
                        buffer_append_printable(out, (struct span){ line.data, size });
                else if (line.data[0] == '\t')
                        buffer_append(out, SPAN("\t"));
                else if (line.size == 1 || line.data[1] != '\0')
                        buffer_append(out, SPAN("***"));
                line = span_skip(line, MAX(size, 1));
        }
}

static void append_diff_lines(struct span sign, struct span lines, struct buffer *out) {
        for (lines = span_skip_bom(lines); lines.size;) {
                struct span line = span_split(&lines, '\n');

                while (line.size && is_line_break(line.data[line.size - 1]))
                        line.size--;
                buffer_append(out, sign);
                append_diff_line(line, out);
                buffer_append(out, SPAN("\n"));
        }
}

void patch_format_diff(const struct patch *patch, const char *redacted_source, struct buffer *out) {
        CLEANUP(buffer_deinit) struct buffer changed = {};
        size_t old_line = 1;
        size_t new_line = 1;

        for (size_t i = 0; i < 2; i++) {
                buffer_append(out, i ? SPAN("+++ ") : SPAN("--- "));
                buffer_append_printable(out, span_from_string(patch->document->path));
                buffer_append(out, SPAN("\n"));
        }
        for (struct hunk remaining = get_whole_source(patch); remaining.first_edit != remaining.end_edit;) {
                struct hunk hunk = get_next_hunk(remaining, redacted_source);
                struct span old = { redacted_source + hunk.start, hunk.end - hunk.start };
                size_t skipped_count =
                        span_count_lines(span_from_range(redacted_source + remaining.start, old.data));

                buffer_clear(&changed);
                apply_hunk(patch, hunk, redacted_source, &changed);
                out->failed |= changed.failed;

                size_t old_count = span_count_lines(old);
                size_t new_count = span_count_lines(buffer_to_span(&changed));
                buffer_printf(out, "@@ -%zu,%zu +%zu,%zu @@\n", old_line + skipped_count, old_count,
                              new_line + skipped_count, new_count);
                append_diff_lines(SPAN("-"), old, out);
                append_diff_lines(SPAN("+"), buffer_to_span(&changed), out);
                old_line += skipped_count + old_count;
                new_line += skipped_count + new_count;
                remaining.start = hunk.end;
                remaining.first_edit = hunk.end_edit;
        }
}
