#pragma once

#include <ctype.h>

#include "common/protocol.h"
#include "common/span.h"

/*
 * A reference parser for RFC 8259 and RFC 3629. It shares no code with the scanner that is tested against it.
 */

static inline bool grammar_consume_range(struct span *remaining, uint8_t low, uint8_t high) {
        if (!remaining->size || (uint8_t)remaining->data[0] < low || (uint8_t)remaining->data[0] > high)
                return false;
        *remaining = span_skip(*remaining, 1);
        return true;
}

static inline bool grammar_consume_one_of(struct span *remaining, const char *bytes) {
        for (; *bytes; bytes++)
                if (grammar_consume_range(remaining, *bytes, *bytes))
                        return true;
        return false;
}

static inline size_t grammar_consume_all(struct span *remaining, const char *bytes) {
        size_t count = 0;

        while (grammar_consume_one_of(remaining, bytes))
                count++;
        return count;
}

static inline bool grammar_consume_token(struct span *remaining, const char *token) {
        grammar_consume_all(remaining, " \t\r\n");
        if (!span_starts_with(*remaining, span_from_string(token)))
                return false;
        *remaining = span_skip(*remaining, strlen(token));
        return true;
}

static inline bool grammar_consume_multibyte(struct span *remaining) {
        static const uint32_t minimums[] = { 0, 0x80, 0x800, 0x10000 };
        uint8_t lead = remaining->size ? (uint8_t)remaining->data[0] : 0;
        size_t trailing_count = lead >= 0xf0 ? 3 : lead >= 0xe0 ? 2 : 1;
        uint32_t code_point = lead & (0x3fU >> trailing_count);

        if (!grammar_consume_range(remaining, 0xc0, 0xf7))
                return false;
        for (size_t i = 0; i < trailing_count; i++) {
                if (!grammar_consume_range(remaining, 0x80, 0xbf))
                        return false;
                code_point = code_point << 6 | (remaining->data[-1] & 0x3fU);
        }
        return code_point >= minimums[trailing_count] && code_point <= 0x10ffff &&
               (code_point < 0xd800 || code_point > 0xdfff);
}

/* Starts after the opening quote. */
static inline bool grammar_consume_string(struct span *remaining) {
        while (!grammar_consume_one_of(remaining, "\"")) {
                if (!grammar_consume_one_of(remaining, "\\")) {
                        if (!grammar_consume_range(remaining, 0x20, 0x7f) &&
                            !grammar_consume_multibyte(remaining))
                                return false;
                } else if (grammar_consume_one_of(remaining, "u")) {
                        for (int i = 0; i < 4; i++)
                                if (!grammar_consume_one_of(remaining, "0123456789abcdefABCDEF"))
                                        return false;
                } else if (!grammar_consume_one_of(remaining, "\"\\/bfnrt")) {
                        return false;
                }
        }
        return true;
}

static inline bool grammar_consume_number(struct span *remaining) {
        static const char digits[] = "0123456789";

        grammar_consume_one_of(remaining, "-");
        if (!grammar_consume_one_of(remaining, "0") && !grammar_consume_all(remaining, digits))
                return false;
        if (grammar_consume_one_of(remaining, ".") && !grammar_consume_all(remaining, digits))
                return false;
        if (!grammar_consume_one_of(remaining, "eE"))
                return true;
        grammar_consume_one_of(remaining, "+-");
        return grammar_consume_all(remaining, digits);
}

static inline bool grammar_consume_value(struct span *remaining, size_t depth) {
        bool is_object = grammar_consume_token(remaining, "{");

        if (!is_object && !grammar_consume_token(remaining, "[")) {
                if (grammar_consume_token(remaining, "\""))
                        return grammar_consume_string(remaining);
                return grammar_consume_token(remaining, "true") ||
                       grammar_consume_token(remaining, "false") ||
                       grammar_consume_token(remaining, "null") || grammar_consume_number(remaining);
        }
        if (depth == LIMIT_NESTING)
                return false;
        if (grammar_consume_token(remaining, is_object ? "}" : "]"))
                return true;
        do {
                if (is_object &&
                    !(grammar_consume_token(remaining, "\"") && grammar_consume_string(remaining) &&
                      grammar_consume_token(remaining, ":")))
                        return false;
                if (!grammar_consume_value(remaining, depth + 1))
                        return false;
        } while (grammar_consume_token(remaining, ","));
        return grammar_consume_token(remaining, is_object ? "}" : "]");
}

static inline bool grammar_accepts(struct span text) {
        return grammar_consume_value(&text, 0) && grammar_consume_token(&text, "") && text.size == 0;
}
