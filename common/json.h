#pragma once

#include "common/buffer.h"

/* JSON values as byte spans, so that forwarded messages are never re-serialized. A span covers the value's
 * source text: a string includes its quotes. */

/* Returns nullptr if `text` is one RFC 8259 value in UTF-8 within LIMIT_NESTING, or a static description. */
[[nodiscard]] const char *json_validate(struct span text, size_t *error_offset);

/* The functions below take values that json_validate(), message_parse() or message_parse_lenient() accepted.
 * An absent value, or one of the wrong type, yields no result. */

struct json_cursor {
        const char *position;
        const char *end;
};

struct json_cursor json_enter(struct span object_or_array);
bool json_next_member(struct json_cursor *cursor, struct span *key, struct span *value);
bool json_next_element(struct json_cursor *cursor, struct span *value);
struct span json_get(struct span object, const char *key); /* decodes keys; returns the last match */

static inline bool json_is_string(struct span value) {
        return value.size > 0 && value.data[0] == '"';
}

static inline bool json_is_object(struct span value) {
        return value.size > 0 && value.data[0] == '{';
}

static inline bool json_is_array(struct span value) {
        return value.size > 0 && value.data[0] == '[';
}

/* False for NaN, Infinity and -Infinity. */
static inline bool json_is_number(struct span value) {
        size_t index = value.size > 1 && value.data[0] == '-';

        return value.size > 0 && value.data[index] >= '0' && value.data[index] <= '9';
}

static inline bool json_is_null(struct span value) {
        return value.size > 0 && value.data[0] == 'n';
}

bool json_is_empty(struct span value); /* absent, null, {} or [] */
bool json_string_equals(struct span value, const char *text);
bool json_scalars_equal(struct span a, struct span b);  /* strings compare decoded, the rest by bytes */
int json_compare_strings(struct span a, struct span b); /* of two strings, decoded; as strcmp() */
bool json_to_integer(struct span value, int64_t *out);  /* also accepts 7.0, but no exponent */

/* As json_to_integer(), but also accepts a string that contains such an integer: "7". */
bool json_to_id_number(struct span value, int64_t *out);

/* Appends the text as UTF-8. A lone surrogate becomes U+FFFD. Invalid UTF-8 is copied unchanged. */
void json_decode_string(struct buffer *out, struct span value);

/* Appends `text` as a quoted JSON string. Invalid UTF-8 becomes U+FFFD. */
void json_encode_string(struct buffer *out, struct span text);

/* Appends the value without whitespace between its tokens. */
void json_append_compact(struct buffer *out, struct span value);

/* The same with object members sorted by key, for comparison. */
void json_append_canonical(struct buffer *out, struct span value);

/* Replaces each CR and LF in the JSON text `data` with a space, for transports that allow no line break in a
 * message. In valid JSON they can only be whitespace, so the value and all spans into it stay the same. */
void json_replace_newlines(char *data, size_t size);
