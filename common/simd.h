#pragma once

#include <endian.h>
#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* 16-byte SIMD operations on the compiler's vector types: SSE2 on x86-64, NEON on arm64, and scalar code
 * elsewhere. Lanes are signed. A comparison sets all bits of each lane in which it is true. */
constexpr int SIMD_BYTES = 16;
typedef int8_t simd_bytes [[gnu::vector_size(16)]];
typedef uint8_t simd_unsigned_bytes [[gnu::vector_size(16)]];

static inline simd_bytes simd_load(const char *data) {
        simd_bytes bytes;

        memcpy(&bytes, data, sizeof(bytes));
        return bytes;
}

static inline simd_bytes simd_equal(simd_bytes bytes, uint8_t value) {
        return bytes == (int8_t)value;
}

/* Tests `low` <= lane <= `high`, unsigned. The bias reduces the test to one signed comparison. */
static inline simd_bytes simd_in_range(simd_bytes bytes, uint8_t low, uint8_t high) {
        simd_bytes biased = (simd_bytes)((simd_unsigned_bytes)bytes + (uint8_t)(0x80 - low));

        return biased < (int8_t)(high - low + 1 - 0x80);
}

static inline unsigned simd_get_mask_portable(simd_bytes bytes) {
        uint64_t halves[2];
        unsigned mask = 0;

        memcpy(halves, &bytes, sizeof(halves));
        for (unsigned i = 0; i < 2; i++) {
                /* The product gathers the eight top bits in its highest byte. */
                uint64_t top_bits = le64toh(halves[i]) & UINT64_C(0x8080808080808080);
                mask |= (unsigned)(top_bits * UINT64_C(0x0002040810204081) >> 56) << (8 * i);
        }
        return mask;
}

/* Bit N is the top bit of lane N. */
static inline unsigned simd_get_mask(simd_bytes bytes) {
#ifdef __SSE2__
        return (unsigned)_mm_movemask_epi8((__m128i)bytes);
#else
        return simd_get_mask_portable(bytes);
#endif
}
