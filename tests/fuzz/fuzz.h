#pragma once

#include "common/buffer.h"

/* Each fuzzer states its properties with INVARIANT(). */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define SCRATCH CLEANUP(buffer_deinit) struct buffer

static inline struct span make_input_span(const uint8_t *data, size_t size) {
        return (struct span){ (const char *)data, size };
}

static inline bool buffers_equal(const struct buffer *a, const struct buffer *b) {
        return span_equal(buffer_to_span(a), buffer_to_span(b));
}

static inline bool contains_text(struct span text, const char *part) {
        return text.size && memmem(text.data, text.size, part, strlen(part));
}

/*
 * Appends `text` with each non-ASCII byte replaced by '?', and NaN and Infinity by null. The result is
 * standard JSON exactly if the lenient scanner should accept `text`.
 */
static inline void append_standardized(struct buffer *out, struct span text) {
        bool is_in_string = false, is_escaped = false;

        while (text.size) {
                const char *const *literal = (const char *const[]){ "NaN", "Infinity", "-Infinity", nullptr };
                char byte = text.data[0];

                while (*literal && (is_in_string || !span_starts_with(text, span_from_string(*literal))))
                        literal++;
                buffer_append(out, *literal                ? SPAN(" null")
                                   : (uint8_t)byte >= 0x80 ? SPAN("?")
                                                           : (struct span){ &byte, 1 });
                text = span_skip(text, *literal ? strlen(*literal) : 1);
                is_in_string ^= byte == '"' && !is_escaped;
                is_escaped = byte == '\\' && !is_escaped;
        }
}

/* The file name selects the syntax: JSON if a brace is among the first four bytes, else TOML. */
static inline const char *choose_file_name(struct span text) {
        return memchr(text.data, '{', MIN(text.size, 4)) ? "/project/settings.json" : "/project/config.toml";
}
