#pragma once

#include <sys/queue.h>

#include "common/buffer.h"

/* A parsed configuration file: JSON with comments and trailing commas, or TOML. Each node records its source
 * span, so that an error can name its line and an edit can preserve all other bytes. */

constexpr size_t DOCUMENT_MAX_BYTES = 64 * MIB;
constexpr size_t DOCUMENT_MAX_TOML_BYTES = MIB;
constexpr int DOCUMENT_MAX_NODES = 1000000;
constexpr int DOCUMENT_MAX_DEPTH = 128;

enum syntax {
        SYNTAX_JSON,
        SYNTAX_TOML,
};

enum node_type {
        NODE_NULL,
        NODE_BOOLEAN,
        NODE_NUMBER, /* includes TOML dates */
        NODE_STRING,
        NODE_ARRAY,
        NODE_OBJECT,
        NODE_COMMENT, /* has no parent */
};

struct node {
        enum node_type type;
        struct span source;     /* for a TOML table without braces: empty, at its first mention */
        struct span key_source; /* in TOML, the whole dotted key */
        size_t key_prefix_size; /* the offset in key_source of the last part of a dotted key */
        const char *comma;      /* the comma after the value, or nullptr */

        struct span key;  /* decoded, owned and null-terminated */
        struct span text; /* likewise: a decoded string, or the source of another scalar */

        struct node *parent;
        STAILQ_HEAD(, node) children;
        STAILQ_ENTRY(node) sibling;
        SLIST_ENTRY(node) in_document;
};

#define FOREACH_CHILD(child, parent)                                                                         \
        for (const struct node *(child) = node_get_first_child(parent); (child);                             \
             (child) = node_get_next_sibling(child))

struct document {
        const char *path; /* borrowed */
        enum syntax syntax;
        struct buffer source;
        struct node *root;
        SLIST_HEAD(, node) nodes; /* all nodes, unordered */
};

/* These return 0, or -errno with a description appended to `error_message`. `document` must be zeroed, and
 * needs document_deinit() even after a failure. A `path` that ends in ".toml" selects TOML. */
[[nodiscard]] int document_read(struct document *document, const char *path, struct buffer *error_message);
[[nodiscard]] int document_parse(struct document *document, const char *path, struct span text,
                                 struct buffer *error_message);
void document_deinit(struct document *document);

/* Appends a whole file, of at most DOCUMENT_MAX_BYTES. */
[[nodiscard]] int document_read_text(struct buffer *out, const char *path, struct buffer *error_message);

/* The 1-based line number of `position` in the null-terminated `text`. */
size_t get_line_number(const char *text, const char *position);

/* Appends "PATH: line N: " and the formatted text, with control characters escaped. Returns -EINVAL. */
int document_fail(const struct document *document, const char *position, struct buffer *error_message,
                  const char *format, ...) PRINTF_LIKE(4);

/* The last member called `key`, as hosts parse it; nullptr if that is null. All of these accept nullptr. */
const struct node *node_get(const struct node *object, const char *key);

static inline bool node_is(const struct node *node, enum node_type type) {
        return node && node->type == type;
}

static inline bool node_equals(const struct node *node, const char *text) {
        return node && span_equal(node->text, span_from_string(text));
}

static inline const struct node *node_get_first_child(const struct node *parent) {
        return parent ? STAILQ_FIRST(&parent->children) : nullptr;
}

static inline const struct node *node_get_next_sibling(const struct node *node) {
        return node ? STAILQ_NEXT(node, sibling) : nullptr;
}

static inline bool is_line_break(char byte) {
        return byte == '\n' || byte == '\r';
}
