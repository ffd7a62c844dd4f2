#pragma once

#include <stddef.h>
#include <stdint.h>

/* The size of the well-formed UTF-8 sequence at `bytes`, or 0. `available` must be at least 1. */
static inline size_t utf8_sequence_size(const uint8_t *bytes, size_t available) {
        uint8_t lead = bytes[0];

        if (lead < 0x80)
                return 1;
        if (lead < 0xc2 || lead > 0xf4)
                return 0;

        size_t size = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
        /* These bounds exclude overlong forms, surrogates, and code points above U+10FFFF. */
        uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
        uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
        if (size > available || bytes[1] < low || bytes[1] > high)
                return 0;
        for (size_t i = 2; i < size; i++)
                if ((bytes[i] & 0xc0) != 0x80)
                        return 0;
        return size;
}

constexpr int UTF8_MAX_BYTES = 4;

/* Returns the number of bytes written. `code_point` must be at most U+10FFFF. */
static inline size_t utf8_encode(uint32_t code_point, char out[UTF8_MAX_BYTES]) {
        static const uint8_t lead_bits[] = { 0x00, 0xc0, 0xe0, 0xf0 };
        size_t trailing_count =
                (size_t)(code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);

        for (size_t i = trailing_count; i > 0; i--, code_point >>= 6)
                out[i] = (char)(0x80 | (code_point & 0x3f));
        out[0] = (char)(lead_bits[trailing_count] | code_point);
        return trailing_count + 1;
}
