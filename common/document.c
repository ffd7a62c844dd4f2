/*
 * One recursive descent parser for both syntaxes, which differ in comments, keys and scalars.
 *
 * It parses enough of TOML 1.1 to locate each value and decode strings. It does not validate numbers and
 * dates, and accepts duplicate keys: the host that owns the file rejects those itself.
 */

#include "common/document.h"

#include <ctype.h>

#include "common/error.h"
#include "common/json_scan.h"
#include "common/utf8.h"

#define DIGITS "0123456789"
#define KEY_BYTES "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_-" DIGITS
constexpr size_t MAX_KEYS = 4096; /* per TOML table, since lookup is linear */

/* A function that takes a reader, and fails with false or nullptr, has set `result`. */
struct reader {
        struct document *document;
        const char *cursor;
        const char *end;
        bool is_toml;
        size_t node_count;
        struct buffer scratch; /* the last key or string, decoded */
        struct buffer *error_message;
        int result; /* -errno */
};

size_t get_line_number(const char *text, const char *position) {
        size_t line = 1;

        /* A line ends in LF, CRLF or CR. */
        for (const char *byte = text; byte < position; byte++)
                line += *byte == '\n' || (*byte == '\r' && byte[1] != '\n');
        return line;
}

int document_fail(const struct document *document, const char *position, struct buffer *error_message,
                  const char *format, ...) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        va_list arguments;

        buffer_printf(&text, "%s: line %zu: ", document->path,
                      get_line_number(document->source.data, position));
        va_start(arguments, format);
        buffer_vprintf(&text, format, arguments);
        va_end(arguments);
        buffer_append_printable(error_message, span_from_string(buffer_to_string(&text)));
        return -EINVAL;
}

const struct node *node_get(const struct node *object, const char *key) {
        const struct node *found = nullptr;

        FOREACH_CHILD(member, node_is(object, NODE_OBJECT) ? object : nullptr)
                if (span_equal(member->key, span_from_string(key)))
                        found = member;
        return node_is(found, NODE_NULL) ? nullptr : found;
}

static bool reader_peek(const struct reader *reader, const char *text) {
        return span_starts_with(span_from_range(reader->cursor, reader->end), span_from_string(text));
}

static bool reader_peek_any(const struct reader *reader, const char *bytes) {
        return reader->cursor < reader->end && *reader->cursor && strchr(bytes, *reader->cursor);
}

static bool reader_consume(struct reader *reader, const char *text) {
        if (!reader_peek(reader, text))
                return false;
        reader->cursor += strlen(text);
        return true;
}

static void skip_any(struct reader *reader, const char *bytes) {
        while (reader_peek_any(reader, bytes))
                reader->cursor++;
}

/* Records a syntax error at the cursor. Returns false. */
static bool reader_fail(struct reader *reader, const char *description) {
        const char *hint = "";

        if (reader->cursor == reader->end)
                hint = ", but the file ends";
        else if (reader_peek(reader, "\xc2\xa0") || reader_peek(reader, "\xe2\x80"))
                hint = ", but found a curly quote, a no-break space or similar Unicode punctuation";
        reader->result =
                document_fail(reader->document, reader->cursor, reader->error_message, "%s%s", description,
                              span_starts_with(span_from_string(description), SPAN("expected")) ? hint : "");
        return false;
}

/* Returns zeroed memory. Also reports an earlier allocation failure of `scratch`. */
static void *reader_allocate(struct reader *reader, size_t size) {
        void *memory = reader->scratch.failed ? nullptr : calloc(1, size);

        if (!memory)
                reader->result = error_format(reader->error_message, -ENOMEM, "out of memory");
        return memory;
}

static bool duplicate_span(struct reader *reader, struct span *out, struct span text) {
        char *copy = reader_allocate(reader, text.size + 1);

        if (copy)
                *out = (struct span){ memcpy(copy, text.data, text.size), text.size };
        return copy;
}

/* Adds a node at the cursor. In an object its key is `scratch`. Only comments and the root have no parent. */
static struct node *add_node(struct reader *reader, struct node initial) {
        static_assert(DOCUMENT_MAX_NODES == 1000000, "update the error message");
        if (reader->node_count++ >= DOCUMENT_MAX_NODES) {
                reader_fail(reader, "the file contains more than a million values");
                return nullptr;
        }

        struct node *node = reader_allocate(reader, sizeof(*node));
        if (!node)
                return nullptr;
        *node = initial;
        node->source.data = reader->cursor;
        STAILQ_INIT(&node->children);
        SLIST_INSERT_HEAD(&reader->document->nodes, node, in_document);
        if (node->parent)
                STAILQ_INSERT_TAIL(&node->parent->children, node, sibling);
        else if (node->type != NODE_COMMENT)
                reader->document->root = node;
        if (!node_is(node->parent, NODE_OBJECT))
                return node;
        return duplicate_span(reader, &node->key, buffer_to_span(&reader->scratch)) ? node : nullptr;
}

/* Ends the source of the scalar `node` at the cursor. A string's text is `scratch`. */
static bool end_scalar(struct reader *reader, struct node *node, enum node_type type) {
        node->type = type;
        node->source = span_from_range(node->source.data, reader->cursor);
        return duplicate_span(reader, &node->text,
                              type == NODE_STRING ? buffer_to_span(&reader->scratch) : node->source);
}

/* Consumes a comment up to `end`, or to the end of the line if `end` is nullptr, and adds its node. */
static bool read_comment(struct reader *reader, const char *end) {
        struct node *comment = add_node(reader, (struct node){ .type = NODE_COMMENT });

        while (end ? reader->cursor < end : reader->cursor < reader->end && !is_line_break(*reader->cursor))
                reader->cursor++;
        if (comment)
                comment->source = span_from_range(comment->source.data, reader->cursor);
        return comment;
}

static bool skip_whitespace(struct reader *reader) {
        for (;;) {
                const char *end = nullptr;

                reader->cursor = json_skip_space(reader->cursor, reader->end);
                if (!reader->is_toml && reader_peek(reader, "/*")) {
                        end = memmem(reader->cursor + 2, (size_t)(reader->end - reader->cursor - 2), "*/", 2);
                        if (!end)
                                return reader_fail(reader, "a comment is not closed");
                        end += 2;
                } else if (!reader_peek(reader, reader->is_toml ? "#" : "//")) {
                        return true;
                }
                if (!read_comment(reader, end))
                        return false;
        }
}

/* Consumes one scalar with the strict scanner of json_scan.h. A string is decoded into `scratch`. */
static bool scan_json_scalar(struct reader *reader) {
        struct json_scanner scanner = { .end = reader->end };
        const char *start = reader->cursor;
        const char *end = json_scan_value(&scanner, start, 0);

        reader->cursor = end ?: scanner.error_position;
        if (!end)
                return reader_fail(reader, scanner.error_message);
        buffer_clear(&reader->scratch);
        json_decode_string(&reader->scratch, span_from_range(start, end));
        return true;
}

static bool read_json_scalar(struct reader *reader, struct node *node) {
        struct span value = span_from_range(reader->cursor, reader->end);

        if (!scan_json_scalar(reader))
                return false;
        if (json_is_string(value) || json_is_number(value))
                return end_scalar(reader, node, json_is_string(value) ? NODE_STRING : NODE_NUMBER);
        return end_scalar(reader, node, json_is_null(value) ? NODE_NULL : NODE_BOOLEAN);
}

static bool read_json_key(struct reader *reader, struct node *member) {
        const char *start = reader->cursor;

        if (!reader_peek(reader, "\""))
                return reader_fail(reader, "expected a name in double quotes");
        if (!scan_json_scalar(reader))
                return false;
        member->key_source = span_from_range(start, reader->cursor);
        return skip_whitespace(reader) &&
               (reader_consume(reader, ":") || reader_fail(reader, "expected ':'")) &&
               skip_whitespace(reader);
}

static bool read_code_point(struct reader *reader, size_t digit_count) {
        char digits[9] = {};
        char bytes[UTF8_MAX_BYTES];

        for (size_t i = 0; i < digit_count; i++) {
                if (reader->cursor == reader->end || !isxdigit((uint8_t)*reader->cursor))
                        return reader_fail(reader, "too few hexadecimal digits in an escape");
                digits[i] = *reader->cursor++;
        }

        unsigned long code_point = strtoul(digits, nullptr, 16);
        if (code_point > 0x10ffff)
                return reader_fail(reader, "an escape exceeds U+10FFFF");
        buffer_append(&reader->scratch, (struct span){ bytes, utf8_encode((uint32_t)code_point, bytes) });
        return true;
}

/* The cursor is after the backslash. */
static bool read_toml_escape(struct reader *reader, bool is_multiline) {
        static const char escape_letters[] = "\"\\btnfre";
        static const char escaped_bytes[] = "\"\\\b\t\n\f\r\033";

        if (is_multiline && reader_peek_any(reader, " \t\r\n")) {
                skip_any(reader, " \t\r\n");
                return true;
        }
        if (reader_peek_any(reader, "xuU")) {
                char letter = *reader->cursor++;
                return read_code_point(reader, letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
        }
        if (!reader_peek_any(reader, escape_letters))
                return reader_fail(reader, "unknown escape in a string");
        const char *match = strchr(escape_letters, *reader->cursor++);
        buffer_append(&reader->scratch, (struct span){ &escaped_bytes[match - escape_letters], 1 });
        return true;
}

/* Decodes a basic or literal string, single-line or multiline, into `reader->scratch`. */
static bool read_toml_string(struct reader *reader) {
        const char *start = reader->cursor;
        bool has_escapes = *start == '"';
        const char *triple_quote = has_escapes ? "\"\"\"" : "'''";
        const char *quote = triple_quote + 2;
        bool is_multiline = reader_consume(reader, triple_quote);

        buffer_clear(&reader->scratch);
        if (!is_multiline)
                reader->cursor++;
        else if (!reader_consume(reader, "\r\n"))
                reader_consume(reader, "\n");

        while (!reader_consume(reader, is_multiline ? triple_quote : quote)) {
                if (reader->cursor == reader->end || (!is_multiline && is_line_break(*reader->cursor))) {
                        reader->cursor = start;
                        return reader_fail(reader, "a string is not closed");
                }
                if (!has_escapes || !reader_consume(reader, "\\"))
                        buffer_append(&reader->scratch, (struct span){ reader->cursor++, 1 });
                else if (!read_toml_escape(reader, is_multiline))
                        return false;
        }
        /* The content may end in up to two quotes, directly before the closing delimiter. */
        for (int i = 0; is_multiline && i < 2 && reader_consume(reader, quote); i++)
                buffer_append(&reader->scratch, span_from_string(quote));
        return true;
}

static bool read_key_part(struct reader *reader) {
        const char *start = reader->cursor;

        if (reader_peek_any(reader, "\"'"))
                return read_toml_string(reader);
        skip_any(reader, KEY_BYTES);
        buffer_assign(&reader->scratch, span_from_range(start, reader->cursor));
        return reader->cursor > start || reader_fail(reader, "expected a key");
}

static struct node *add_table(struct reader *reader, struct node *parent) {
        return add_node(reader, (struct node){ .type = NODE_OBJECT, .parent = parent });
}

/* Looks up the key in `reader->scratch`. For an array of tables, returns the last element. */
static struct node *get_or_add_table(struct reader *reader, struct node *parent) {
        struct node *found = nullptr;
        struct node *child;
        size_t key_count = 0;

        STAILQ_FOREACH(child, &parent->children, sibling) {
                if (span_equal(child->key, buffer_to_span(&reader->scratch)))
                        found = child;
                key_count++;
        }
        static_assert(MAX_KEYS == 4096, "update the error message");
        if (key_count > MAX_KEYS)
                reader_fail(reader, "a table has more than 4096 keys");
        else if (found && (found->type != NODE_OBJECT || found->source.size))
                reader_fail(reader, "this key already has a value");
        else
                return found ? found : add_table(reader, parent);
        return nullptr;
}

/* Returns the table that a dotted key is in. Its last part starts at `*last_part`, and is left in scratch. */
static struct node *read_dotted_key(struct reader *reader, struct node *table, const char **last_part) {
        while (table) {
                skip_any(reader, " \t");
                *last_part = reader->cursor;
                if (!read_key_part(reader))
                        return nullptr;
                skip_any(reader, " \t");
                if (!reader_consume(reader, "."))
                        break;
                table = get_or_add_table(reader, table);
        }
        return table;
}

static bool read_toml_scalar(struct reader *reader, struct node *node) {
        if (reader_peek_any(reader, "\"'"))
                return read_toml_string(reader) && end_scalar(reader, node, NODE_STRING);
        if (reader_consume(reader, "true") || reader_consume(reader, "false"))
                return end_scalar(reader, node, NODE_BOOLEAN);
        if (!reader_peek_any(reader, DIGITS "+-") && !reader_peek(reader, "inf") &&
            !reader_peek(reader, "nan"))
                return reader_fail(reader, "expected a value (a string needs quotes)");

        skip_any(reader, KEY_BYTES "+.:");
        bool is_date = span_from_range(node->source.data, reader->cursor).size == strlen("1979-05-27");
        if (is_date && reader->end - reader->cursor > 1 && *reader->cursor == ' ' &&
            isdigit((uint8_t)reader->cursor[1])) {
                reader->cursor++;
                skip_any(reader, KEY_BYTES "+.:");
        }
        return end_scalar(reader, node, NODE_NUMBER);
}

static bool read_toml_key(struct reader *reader, struct node *member) {
        const char *start = reader->cursor, *last_part = start;

        member->parent = read_dotted_key(reader, member->parent, &last_part);
        member->key_source = span_from_range(start, reader->cursor);
        member->key_prefix_size = (size_t)(last_part - start);
        if (!member->parent || !(reader_consume(reader, "=") || reader_fail(reader, "expected '='")))
                return false;
        skip_any(reader, " \t");
        return true;
}

static struct node *read_item(struct reader *reader, struct node *parent, unsigned depth);

/* Reads an array or object into `node`, from its opening bracket. A trailing comma is allowed. */
static bool read_list(struct reader *reader, struct node *node, unsigned depth) {
        bool is_object = *reader->cursor == '{';
        const char *closing_bracket = is_object ? "}" : "]";

        static_assert(DOCUMENT_MAX_DEPTH == 128, "update the error message");
        if (depth >= DOCUMENT_MAX_DEPTH)
                return reader_fail(reader, "values are nested more than 128 deep");
        node->type = is_object ? NODE_OBJECT : NODE_ARRAY;
        reader->cursor++;
        while (skip_whitespace(reader) && !reader_consume(reader, closing_bracket)) {
                struct node *item = read_item(reader, node, depth + 1);

                if (!item || !skip_whitespace(reader))
                        return false;
                if (reader_peek(reader, ","))
                        item->comma = reader->cursor++;
                else if (!reader_peek(reader, closing_bracket))
                        return reader_fail(reader, is_object ? "expected ',' or '}'" : "expected ',' or ']'");
        }
        node->source = span_from_range(node->source.data, reader->cursor);
        return reader->result == 0;
}

/* Reads a value into a new node, after its key if `parent` is an object. */
static struct node *read_item(struct reader *reader, struct node *parent, unsigned depth) {
        struct node initial = { .parent = parent, .key_source = SPAN_NONE };

        if (node_is(parent, NODE_OBJECT) &&
            !(reader->is_toml ? read_toml_key : read_json_key)(reader, &initial))
                return nullptr;

        struct node *node = add_node(reader, initial);
        if (node && reader_peek_any(reader, "{["))
                return read_list(reader, node, depth) ? node : nullptr;
        return node && (reader->is_toml ? read_toml_scalar : read_json_scalar)(reader, node) ? node : nullptr;
}

/* The cursor is after the first "[". Each [[table]] becomes another member with the same key. */
static struct node *read_toml_header(struct reader *reader) {
        bool is_array = reader_consume(reader, "[");
        const char *last_part;
        struct node *parent = read_dotted_key(reader, reader->document->root, &last_part);

        if (!parent ||
            !(reader_consume(reader, is_array ? "]]" : "]") || reader_fail(reader, "expected ']'")))
                return nullptr;
        return is_array ? add_table(reader, parent) : get_or_add_table(reader, parent);
}

static bool read_toml(struct reader *reader) {
        static_assert(DOCUMENT_MAX_TOML_BYTES == 1 << 20, "update the error message");
        if (reader->document->source.size > DOCUMENT_MAX_TOML_BYTES)
                return reader_fail(reader, "the file is larger than 1 MiB");

        struct node *table = add_table(reader, nullptr);
        while (table && skip_whitespace(reader)) {
                if (reader->cursor == reader->end)
                        return true;
                if (reader_consume(reader, "["))
                        table = read_toml_header(reader);
                else if (!read_item(reader, table, 0))
                        return false;
                skip_any(reader, " \t");
                if (table && reader->cursor < reader->end && !reader_peek_any(reader, "#\r\n"))
                        return reader_fail(reader, "expected the end of the line");
        }
        return false;
}

static bool read_json(struct reader *reader) {
        if (!skip_whitespace(reader))
                return false;
        if (reader->cursor == reader->end)
                return reader_fail(reader, "the file is empty");
        return read_item(reader, nullptr, 0) && skip_whitespace(reader) &&
               (reader->cursor == reader->end ||
                reader_fail(reader, "unexpected text after the top-level value"));
}

int document_parse(struct document *document, const char *path, struct span text,
                   struct buffer *error_message) {
        bool is_toml = strcasecmp(strrchr(path, '.') ?: "", ".toml") == 0;

        document->path = path;
        document->syntax = is_toml ? SYNTAX_TOML : SYNTAX_JSON;
        buffer_append(&document->source, text);
        buffer_to_string(&document->source);
        if (document->source.failed)
                return error_format(error_message, -ENOMEM, "out of memory");

        text = span_skip_bom(buffer_to_span(&document->source));
        if (memchr(text.data, '\0', MIN(text.size, 4)))
                return document_fail(document, text.data, error_message,
                                     "the file is UTF-16 or binary: save it as UTF-8");

        struct reader reader = { document, text.data, text.data + text.size, is_toml,
                                 .error_message = error_message };
        bool is_valid = is_toml ? read_toml(&reader) : read_json(&reader);
        buffer_deinit(&reader.scratch);
        return is_valid ? 0 : reader.result;
}

int document_read_text(struct buffer *out, const char *path, struct buffer *error_message) {
        int r = buffer_read_file(out, AT_FDCWD, path, DOCUMENT_MAX_BYTES);

        if (r == -ENOMEM)
                return error_format(error_message, r, "out of memory");
        if (r == -EFBIG)
                return error_format(error_message, r, "%s is larger than %zu MiB", path,
                                    DOCUMENT_MAX_BYTES / MIB);
        return r < 0 ? error_format_errno(error_message, "cannot read %s", path) : 0;
}

int document_read(struct document *document, const char *path, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        int r = document_read_text(&text, path, error_message);

        return r ?: document_parse(document, path, buffer_to_span(&text), error_message);
}

void document_deinit(struct document *document) {
        for (struct node *node; (node = SLIST_FIRST(&document->nodes));) {
                SLIST_REMOVE_HEAD(&document->nodes, in_document);
                free((char *)node->key.data);
                free((char *)node->text.data);
                free(node);
        }
        buffer_deinit(&document->source);
        *document = (struct document){};
}
