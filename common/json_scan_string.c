/*
 * Scans strings that contain escapes or non-ASCII text.
 *
 * The bytewise scanner is the reference. The blockwise scanner validates 64 bytes at a time with one bit per
 * byte, so its speed does not depend on the positions of escapes. It does not locate errors: if validation
 * fails, the bytewise scanner rescans the string.
 */

#include <ctype.h>

#include "common/json_scan.h"
#include "common/utf8.h"

constexpr int BLOCK_BYTES = 64;
constexpr int LOOKBEHIND_BYTES = 3; /* from the last byte of a UTF-8 sequence to its first */
constexpr uint64_t EVEN_BITS = 0x5555555555555555;

/* State that carries over from one block, in the bit positions of the next. */
struct carry {
        uint64_t escaped;    /* the byte after a backslash */
        uint64_t hex_digits; /* the digits of a \u */
        uint64_t non_ascii;  /* nonzero if a UTF-8 sequence may continue */
};

const bool json_is_plain[256] = { [' ' ... '!'] = true, ['#' ... '['] = true, [']' ... 0x7f] = true };

static const char *scan_escape(struct json_scanner *scanner, const char *cursor) {
        ptrdiff_t available = scanner->end - cursor;

        if (available >= 2 && cursor[1] != '\0' && strchr("\"\\/bfnrt", cursor[1]))
                return cursor + 2;
        if (available < 2 || cursor[1] != 'u')
                return json_scan_fail(scanner, cursor, "unknown escape in a string");
        for (ptrdiff_t i = 2; i < 6; i++)
                if (i >= available || !isxdigit((uint8_t)cursor[i]))
                        return json_scan_fail(scanner, cursor, "\\u needs four hexadecimal digits");
        return cursor + 6;
}

/* Scans an escape, or a character that is not printable ASCII. In strict mode that is at least 2 bytes. */
static const char *scan_special(struct json_scanner *scanner, const char *cursor) {
        json_scanner_set_special(scanner, true);
        if (*cursor == '\\')
                return scan_escape(scanner, cursor);
        if ((uint8_t)*cursor < ' ')
                return json_scan_fail(scanner, cursor, "a line break or control character in a string");
        if (scanner->is_lenient)
                return cursor + 1;

        size_t size = utf8_sequence_size((const uint8_t *)cursor, (size_t)(scanner->end - cursor));
        return size ? cursor + size : json_scan_fail(scanner, cursor, "invalid UTF-8");
}

const char *json_scan_string_bytewise(struct json_scanner *scanner, const char *cursor) {
        while (cursor && cursor < scanner->end) {
                if (*cursor == '"')
                        return cursor + 1;
                cursor = json_is_plain[(uint8_t)*cursor] ? cursor + 1 : scan_special(scanner, cursor);
        }
        return cursor ? json_scan_fail(scanner, cursor, "a string is not closed") : nullptr;
}

/* Each match_*() function tests the 16 bytes at `cursor`. */

static inline simd_bytes match_quotes(const char *cursor) {
        return simd_load(cursor) == '"';
}

static inline simd_bytes match_backslashes(const char *cursor) {
        return simd_load(cursor) == '\\';
}

static inline simd_bytes match_controls(const char *cursor) {
        return simd_in_range(simd_load(cursor), 0, 0x1f);
}

static inline simd_bytes match_common_escapes(const char *cursor) {
        simd_bytes bytes = simd_load(cursor);

        return (bytes == 'n') | (bytes == 't') | (bytes == 'r') | (bytes == '/');
}

static inline simd_bytes match_rare_escapes(const char *cursor) {
        simd_bytes bytes = simd_load(cursor);

        return (bytes == 'b') | (bytes == 'f');
}

static inline simd_bytes match_unicode_escapes(const char *cursor) {
        return simd_load(cursor) == 'u';
}

static inline simd_bytes match_hex_digits(const char *cursor) {
        simd_bytes bytes = simd_load(cursor);

        return simd_in_range(bytes, '0', '9') | simd_in_range(bytes | 0x20, 'a', 'f');
}

/* The rules of utf8_sequence_size(), applied to each byte and the three before it. */
static inline simd_bytes match_invalid_utf8(const char *cursor) {
        simd_bytes bytes = simd_load(cursor);
        simd_bytes previous = simd_load(cursor - 1);
        simd_bytes must_continue = simd_in_range(previous, 0xc0, 0xff) |
                                   simd_in_range(simd_load(cursor - 2), 0xe0, 0xff) |
                                   simd_in_range(simd_load(cursor - 3), 0xf0, 0xff);
        simd_bytes continues = bytes < (int8_t)0xc0;
        simd_bytes below_a0 = bytes < (int8_t)0xa0;
        simd_bytes below_90 = bytes < (int8_t)0x90;

        return (must_continue ^ continues) | simd_in_range(bytes, 0xc0, 0xc1) |
               simd_in_range(bytes, 0xf5, 0xff) | (simd_equal(previous, 0xe0) & below_a0) |
               (simd_equal(previous, 0xed) & ~below_a0) | (simd_equal(previous, 0xf0) & below_90) |
               (simd_equal(previous, 0xf4) & ~below_90);
}

#define BLOCK_MASK(test, block)                                                                              \
        ((uint64_t)simd_get_mask(test(block)) | (uint64_t)simd_get_mask(test((block) + 16)) << 16 |          \
         (uint64_t)simd_get_mask(test((block) + 32)) << 32 |                                                 \
         (uint64_t)simd_get_mask(test((block) + 48)) << 48)

/* Returns the mask of escaped bytes. In a run of backslashes, every second one from the start begins an
 * escape. Adding its lowest bit to a run clears the run, which selects the runs that start on an even bit. */
static uint64_t find_escaped(uint64_t backslashes, struct carry *carry) {
        uint64_t first = carry->escaped;
        uint64_t runs = backslashes & ~first;
        uint64_t starts = runs & ~(runs << 1);
        uint64_t even_runs = runs & ~(runs + (starts & EVEN_BITS));
        uint64_t escapes = (even_runs & EVEN_BITS) | (runs & ~even_runs & ~EVEN_BITS);

        carry->escaped = escapes >> 63;
        return escapes << 1 | first;
}

/* `letters` are the escaped bytes other than quotes and backslashes. */
static uint64_t find_invalid_escapes(const char *block, uint64_t letters, struct carry *carry) {
        if (letters)
                letters &= ~BLOCK_MASK(match_common_escapes, block);
        if (!(letters | carry->hex_digits))
                return 0;

        uint64_t unicode = letters & BLOCK_MASK(match_unicode_escapes, block);
        uint64_t digits = carry->hex_digits | unicode << 1 | unicode << 2 | unicode << 3 | unicode << 4;
        carry->hex_digits = unicode >> 63 | unicode >> 62 | unicode >> 61 | unicode >> 60;

        letters &= ~unicode;
        if (letters)
                letters &= ~BLOCK_MASK(match_rare_escapes, block);
        return letters | (digits & ~BLOCK_MASK(match_hex_digits, block));
}

/* Returns the mask of errors. All bits after the first of `*closing_quotes` are meaningless. */
static uint64_t check_block(const char *block, bool checks_utf8, struct carry *carry,
                            uint64_t *closing_quotes) {
        uint64_t quotes = BLOCK_MASK(match_quotes, block);
        uint64_t backslashes = BLOCK_MASK(match_backslashes, block);
        uint64_t escaped = find_escaped(backslashes, carry);
        uint64_t errors = BLOCK_MASK(match_controls, block) |
                          find_invalid_escapes(block, escaped & ~(quotes | backslashes), carry);
        unsigned non_ascii = simd_get_mask(simd_load(block) | simd_load(block + 16) | simd_load(block + 32) |
                                           simd_load(block + 48));

        if (checks_utf8 && (non_ascii | carry->non_ascii))
                errors |= BLOCK_MASK(match_invalid_utf8, block);
        carry->non_ascii = non_ascii;
        *closing_quotes = quotes & ~escaped;
        return errors;
}

const char *json_scan_string_blockwise(struct json_scanner *scanner, const char *cursor) {
        /* The opening quote and this character are the LOOKBEHIND_BYTES of the UTF-8 check. */
        const char *start = scan_special(scanner, cursor);
        bool checks_utf8 = !scanner->is_lenient;
        struct carry carry = {};
        char padded[LOOKBEHIND_BYTES + BLOCK_BYTES];

        if (!start)
                return nullptr;
        for (cursor = start;; cursor += BLOCK_BYTES) {
                size_t available = (size_t)(scanner->end - cursor);
                const char *block = cursor;
                uint64_t closing_quotes;

                /* The padding is NUL, a control character, so an unterminated string also ends the loop. */
                if (available < BLOCK_BYTES) {
                        memset(padded, 0, sizeof(padded));
                        if (checks_utf8)
                                memcpy(padded, cursor - LOOKBEHIND_BYTES, LOOKBEHIND_BYTES);
                        memcpy(padded + LOOKBEHIND_BYTES, cursor, available);
                        block = padded + LOOKBEHIND_BYTES;
                }

                uint64_t errors = check_block(block, checks_utf8, &carry, &closing_quotes);
                uint64_t up_to_closing = closing_quotes ^ (closing_quotes - 1);
                if (errors & up_to_closing)
                        return json_scan_string_bytewise(scanner, start);
                if (closing_quotes)
                        return cursor + __builtin_ctzll(closing_quotes) + 1;
        }
}
