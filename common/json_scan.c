#include "common/json_scan.h"

#include "common/protocol.h"

/* The stack of open arrays and objects, each represented by its closing bracket. */
struct nesting {
        unsigned depth;
        unsigned limit;
        char closing_bracket; /* of the innermost */
        char *outer_brackets; /* of the others */
};

static inline bool is_digit(const char *cursor, const char *end) {
        return cursor < end && (uint8_t)(*cursor - '0') <= 9;
}

ALWAYS_INLINE const char *scan_digits(struct json_scanner *scanner, const char *cursor, const char *end) {
        if (!is_digit(cursor, end))
                return json_scan_fail(scanner, cursor, "expected a digit");
        /* Unrolling gives each length its own branch, which improves branch prediction. */
        if (end - cursor > 8) {
#pragma GCC unroll 8
                for (int i = 0; i < 8; i++)
                        if ((uint8_t)(*++cursor - '0') > 9)
                                return cursor;
        }
        while (is_digit(cursor, end))
                cursor++;
        return cursor;
}

static inline const char *scan_number(struct json_scanner *scanner, const char *cursor, const char *end) {
        if (*cursor == '-') {
                cursor++;
                if (scanner->is_lenient && span_starts_with(span_from_range(cursor, end), SPAN("Infinity")))
                        return cursor + 8;
        }
        cursor = cursor < end && *cursor == '0' ? cursor + 1 : scan_digits(scanner, cursor, end);
        if (cursor && cursor < end && *cursor == '.')
                cursor = scan_digits(scanner, cursor + 1, end);
        if (cursor && cursor < end && (*cursor | 0x20) == 'e') {
                cursor++;
                if (cursor < end && (*cursor == '+' || *cursor == '-'))
                        cursor++;
                cursor = scan_digits(scanner, cursor, end);
        }
        return cursor;
}

static inline const char *scan_literal(struct json_scanner *scanner, const char *cursor, const char *end) {
        struct span remaining = { cursor, (size_t)(end - cursor) };

        if (span_starts_with(remaining, SPAN("true")) || span_starts_with(remaining, SPAN("null")))
                return cursor + 4;
        if (span_starts_with(remaining, SPAN("false")))
                return cursor + 5;
        if (scanner->is_lenient && span_starts_with(remaining, SPAN("NaN")))
                return cursor + 3;
        if (scanner->is_lenient && span_starts_with(remaining, SPAN("Infinity")))
                return cursor + 8;
        return json_scan_fail(scanner, cursor, "expected a value");
}

/* Consumes opening brackets and keys, then one scalar or empty container. */
static inline const char *scan_next_value(struct json_scanner *scanner, const char *cursor, const char *end,
                                          struct nesting *nesting) {
        struct span key;

        while (cursor && cursor < end) {
                char byte = *cursor;

                /* Fast path for the single space that Python's json.dumps() writes. */
                if (byte == ' ' && end - cursor > 1)
                        byte = *++cursor;
                if (byte == '"')
                        return json_scan_string(scanner, cursor, end);
                if (is_digit(cursor, end) || byte == '-')
                        return scan_number(scanner, cursor, end);
                if (is_whitespace(byte)) {
                        cursor++;
                        continue;
                }
                if (byte != '{' && byte != '[')
                        return scan_literal(scanner, cursor, end);

                if (nesting->depth == nesting->limit) {
                        scanner->is_too_deep = true;
                        return json_scan_fail(scanner, cursor, "values are nested more than 1024 deep");
                }
                char closing_bracket = byte == '{' ? '}' : ']';
                cursor = json_skip_space(cursor + 1, end);
                if (cursor < end && *cursor == closing_bracket)
                        return cursor + 1;
                nesting->outer_brackets[nesting->depth++] = nesting->closing_bracket;
                nesting->closing_bracket = closing_bracket;
                if (closing_bracket == '}')
                        cursor = json_scan_key(scanner, cursor, end, &key);
        }
        return cursor ? json_scan_fail(scanner, cursor, "expected a value") : nullptr;
}

/* Consumes closing brackets, up to the next value or the end of the outermost container. */
static inline const char *scan_separator(struct json_scanner *scanner, const char *cursor, const char *end,
                                         struct nesting *nesting) {
        struct span key;

        while (nesting->depth > 0) {
                if (json_peek(&cursor, end, ','))
                        return nesting->closing_bracket == '}' ? json_scan_key(scanner, cursor + 1, end, &key)
                                                               : cursor + 1;
                if (cursor == end || *cursor != nesting->closing_bracket)
                        return json_scan_fail(scanner, cursor,
                                              nesting->closing_bracket == '}' ? "expected ',' or '}'"
                                                                              : "expected ',' or ']'");
                nesting->closing_bracket = nesting->outer_brackets[--nesting->depth];
                cursor++;
        }
        return cursor;
}

const char *json_scan_value(struct json_scanner *scanner, const char *cursor, unsigned depth) {
        static_assert(LIMIT_NESTING == 1024, "update the error message");
        char outer_brackets[LIMIT_NESTING];
        struct nesting nesting = { .limit = LIMIT_NESTING - depth, .outer_brackets = outer_brackets };
        const char *end = scanner->end;

        do {
                cursor = scan_next_value(scanner, cursor, end, &nesting);
                if (cursor)
                        cursor = scan_separator(scanner, cursor, end, &nesting);
        } while (cursor && nesting.depth > 0);
        return cursor;
}

const char *json_scan_end(struct json_scanner *scanner, const char *cursor) {
        cursor = json_skip_space(cursor, scanner->end);
        return cursor == scanner->end ? cursor
                                      : json_scan_fail(scanner, cursor, "unexpected text after the value");
}

const char *json_validate(struct span text, size_t *error_offset) {
        if (text.size == 0)
                text = SPAN_NONE;

        struct json_scanner scanner = { .end = text.data + text.size };
        const char *cursor = json_scan_value(&scanner, text.data, 0);
        if (cursor && json_scan_end(&scanner, cursor))
                return nullptr;
        if (error_offset)
                *error_offset = (size_t)(scanner.error_position - text.data);
        return scanner.error_message;
}
