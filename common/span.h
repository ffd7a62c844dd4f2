#pragma once

#include <stddef.h>
#include <string.h>

/* A non-owning byte range, not null-terminated. An absent value has size 0. */
struct span {
        const char *data;
        size_t size;
};

#define SPAN(literal) ((struct span){ "" literal, sizeof(literal) - 1 })
#define SPAN_NONE ((struct span){ "", 0 })
#define SPAN_ARGS(span) (int)(span).size, (span).size ? (span).data : "" /* for "%.*s" */

#define UTF8_BOM "\xef\xbb\xbf"

static inline struct span span_from_string(const char *text) {
        return text ? (struct span){ text, strlen(text) } : SPAN_NONE;
}

static inline struct span span_from_range(const char *start, const char *end) {
        return (struct span){ start, (size_t)(end - start) };
}

static inline bool span_equal(struct span a, struct span b) {
        return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

static inline bool span_starts_with(struct span span, struct span prefix) {
        return span.size >= prefix.size && span_equal((struct span){ span.data, prefix.size }, prefix);
}

static inline bool span_contains(struct span span, char byte) {
        return span.size && memchr(span.data, byte, span.size);
}

static inline struct span span_skip(struct span span, size_t count) {
        return (struct span){ span.data + count, span.size - count };
}

/* At most `count` bytes from the end. */
static inline struct span span_get_suffix(struct span span, size_t count) {
        return count < span.size ? span_skip(span, span.size - count) : span;
}

static inline bool is_whitespace(char byte) {
        return byte <= ' ' && (byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t');
}

static inline struct span span_trim(struct span span) {
        while (span.size && is_whitespace(span.data[span.size - 1]))
                span.size--;
        while (span.size && is_whitespace(span.data[0]))
                span = span_skip(span, 1);
        return span;
}

static inline struct span span_skip_bom(struct span span) {
        return span_starts_with(span, SPAN(UTF8_BOM)) ? span_skip(span, strlen(UTF8_BOM)) : span;
}

/* Returns the bytes before the first `separator`, and advances `remaining` past the separator. If there is no
 * separator, returns all of `remaining` and leaves it empty. */
static inline struct span span_split(struct span *remaining, char separator) {
        const char *end = remaining->size ? memchr(remaining->data, separator, remaining->size) : nullptr;
        struct span field = { remaining->data, end ? (size_t)(end - remaining->data) : remaining->size };

        *remaining = span_skip(*remaining, field.size + (end != nullptr));
        return field;
}

/* As span_split(), but splits at the first byte that is in the string `separators`. */
static inline struct span span_split_any(struct span *remaining, const char *separators) {
        struct span field = { remaining->data, 0 };

        while (field.size < remaining->size &&
               !memchr(separators, field.data[field.size], strlen(separators)))
                field.size++;
        *remaining = span_skip(*remaining, field.size + (field.size < remaining->size));
        return field;
}

/* A last line without a newline counts too. */
static inline size_t span_count_lines(struct span text) {
        size_t count = 0;

        for (; text.size; count++)
                span_split(&text, '\n');
        return count;
}
