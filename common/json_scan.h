#pragma once

#include "common/json.h"
#include "common/simd.h"

#define ALWAYS_INLINE [[gnu::always_inline]] static inline
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

/* The validating scanner behind json.h and message.h. Each json_scan_* function takes the start of a token,
 * and returns its end, or nullptr with the error recorded. None reads beyond `end`. */
struct json_scanner {
        const char *end;
        const char *error_message; /* static */
        const char *error_position;
        bool is_lenient;            /* also accepts invalid UTF-8 in strings, NaN, Infinity and -Infinity */
        bool is_too_deep;           /* LIMIT_NESTING was exceeded; the text may be valid JSON */
        bool has_special_character; /* set by an escape or non-ASCII byte; never cleared here */
};

[[gnu::cold]] static inline const char *json_scan_fail(struct json_scanner *scanner, const char *cursor,
                                                       const char *description) {
        scanner->error_message = cursor == scanner->end ? "unexpected end of input" : description;
        scanner->error_position = cursor;
        return nullptr;
}

static inline void json_scanner_set_special(struct json_scanner *scanner, bool has_special_character) {
        scanner->has_special_character = has_special_character;
}

/* `depth` counts the containers around the value. */
const char *json_scan_value(struct json_scanner *scanner, const char *cursor, unsigned depth);

/* Only whitespace may follow `cursor`. */
const char *json_scan_end(struct json_scanner *scanner, const char *cursor);

/* Two equivalent scanners for the remainder of a string. The first starts at any character. The second starts
 * at a backslash, or at a character that is neither printable ASCII nor the closing quote. */
const char *json_scan_string_bytewise(struct json_scanner *scanner, const char *cursor);
const char *json_scan_string_blockwise(struct json_scanner *scanner, const char *cursor);

/* For each byte: whether it is ASCII that needs no escape in a string. */
[[gnu::visibility("hidden")]] extern const bool json_is_plain[256];

static inline const char *json_skip_space(const char *cursor, const char *end) {
        while (cursor < end && is_whitespace(*cursor))
                cursor++;
        return cursor;
}

/* Advances `*cursor` over whitespace, and returns whether the next byte is `byte`. */
static inline bool json_peek(const char **cursor, const char *end, char byte) {
        if (LIKELY(*cursor < end && **cursor == byte))
                return true;
        *cursor = json_skip_space(*cursor, end);
        return *cursor < end && **cursor == byte;
}

/* `cursor` is at the opening quote. The loop is the fast path for strings of plain ASCII. */
ALWAYS_INLINE const char *json_scan_string(struct json_scanner *scanner, const char *cursor,
                                           const char *end) {
        for (cursor++; end - cursor >= SIMD_BYTES; cursor += SIMD_BYTES) {
                simd_bytes bytes = simd_load(cursor);
                /* Lanes are signed, so non-ASCII bytes are less than a space too. */
                unsigned stop_mask = simd_get_mask((bytes == '"') | (bytes == '\\') | (' ' > bytes));

                if (LIKELY(stop_mask != 0)) {
                        cursor += (unsigned)__builtin_ctz(stop_mask);
                        return LIKELY(*cursor == '"') ? cursor + 1
                                                      : json_scan_string_blockwise(scanner, cursor);
                }
        }
        return json_scan_string_bytewise(scanner, cursor);
}

/* The same for keys, which are short and repetitive. With one branch for each length, the CPU predicts the
 * end of the key and speculates past it, instead of waiting for a SIMD mask. */
ALWAYS_INLINE const char *json_scan_name(struct json_scanner *scanner, const char *cursor, const char *end) {
        if (LIKELY(end - cursor > SIMD_BYTES)) {
#pragma GCC unroll 16
                for (int i = 1; i <= SIMD_BYTES; i++) {
                        if (LIKELY(json_is_plain[(uint8_t)cursor[i]]))
                                continue;
                        if (LIKELY(cursor[i] == '"'))
                                return cursor + i + 1;
                        break;
                }
        }
        return json_scan_string(scanner, cursor, end);
}

/* Scans a key and its colon. `key` includes the quotes. */
ALWAYS_INLINE const char *json_scan_key(struct json_scanner *scanner, const char *cursor, const char *end,
                                        struct span *key) {
        if (!json_peek(&cursor, end, '"'))
                return json_scan_fail(scanner, cursor, "expected a name in double quotes");

        const char *key_end = json_scan_name(scanner, cursor, end);
        if (!key_end)
                return nullptr;
        *key = span_from_range(cursor, key_end);
        return json_peek(&key_end, end, ':') ? key_end + 1 : json_scan_fail(scanner, key_end, "expected ':'");
}
