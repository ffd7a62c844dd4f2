/* Decodes, compares and encodes JSON strings. */

#include "common/json.h"
#include "common/utf8.h"

constexpr uint32_t REPLACEMENT_CHARACTER = 0xfffd;

/* The single-letter escapes, and the byte that each represents. */
static const char escape_letters[] = "\"\\bfnrt/";
static const char escaped_bytes[] = "\"\\\b\f\n\r\t/";

static struct span strip_quotes(struct span string) {
        return (struct span){ string.data + 1, string.size - 2 };
}

/* `escape` points to \uXXXX. */
static uint32_t parse_code_unit(const char *escape) {
        uint32_t unit = 0;

        for (size_t i = 2; i < 6; i++)
                unit = unit << 4 |
                       (uint32_t)(escape[i] <= '9' ? escape[i] - '0' : (escape[i] | 0x20) - 'a' + 10);
        return unit;
}

/* Returns the code point. A lone surrogate is returned unchanged. */
static uint32_t consume_escape(struct span *remaining) {
        const char *escape = remaining->data;

        if (escape[1] != 'u') {
                *remaining = span_skip(*remaining, 2);
                return (uint8_t)escaped_bytes[strchrnul(escape_letters, escape[1]) - escape_letters];
        }

        uint32_t high = parse_code_unit(escape);
        *remaining = span_skip(*remaining, 6);
        if ((high & 0xfc00) != 0xd800 || !span_starts_with(*remaining, SPAN("\\u")))
                return high;

        uint32_t low = parse_code_unit(remaining->data);
        if ((low & 0xfc00) != 0xdc00)
                return high;
        *remaining = span_skip(*remaining, 6);
        return 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff));
}

/* An iterator over the bytes of a string's decoded text. */
struct decoder {
        struct span remaining;
        struct span pending; /* unread bytes of the last escape */
        char bytes[UTF8_MAX_BYTES];
};

/* Returns -1 at the end. */
static int decoder_read_byte(struct decoder *decoder) {
        if (decoder->pending.size == 0 && span_starts_with(decoder->remaining, SPAN("\\")))
                decoder->pending =
                        (struct span){ decoder->bytes,
                                       utf8_encode(consume_escape(&decoder->remaining), decoder->bytes) };

        struct span *source = decoder->pending.size ? &decoder->pending : &decoder->remaining;
        if (source->size == 0)
                return -1;
        *source = span_skip(*source, 1);
        return (uint8_t)source->data[-1];
}

bool json_string_equals(struct span value, const char *text) {
        if (!json_is_string(value))
                return false;

        struct decoder decoder = { .remaining = strip_quotes(value) };
        for (; *text; text++)
                if (decoder_read_byte(&decoder) != (uint8_t)*text)
                        return false;
        return decoder_read_byte(&decoder) < 0;
}

int json_compare_strings(struct span a, struct span b) {
        struct decoder left = { .remaining = strip_quotes(a) };
        struct decoder right = { .remaining = strip_quotes(b) };

        for (;;) {
                int byte = decoder_read_byte(&left);
                int order = byte - decoder_read_byte(&right);

                if (order != 0 || byte < 0)
                        return order;
        }
}

bool json_scalars_equal(struct span a, struct span b) {
        if (span_equal(a, b))
                return a.size > 0;
        return json_is_string(a) && json_is_string(b) && json_compare_strings(a, b) == 0;
}

void json_decode_string(struct buffer *out, struct span value) {
        struct span remaining = json_is_string(value) ? strip_quotes(value) : SPAN_NONE;
        const char *escape;

        while ((escape = memchr(remaining.data, '\\', remaining.size))) {
                struct span plain = { remaining.data, (size_t)(escape - remaining.data) };
                char bytes[UTF8_MAX_BYTES];

                buffer_append(out, plain);
                remaining = span_skip(remaining, plain.size);
                uint32_t code_point = consume_escape(&remaining);
                if (code_point >= 0xd800 && code_point <= 0xdfff)
                        code_point = REPLACEMENT_CHARACTER;
                buffer_append(out, (struct span){ bytes, utf8_encode(code_point, bytes) });
        }
        buffer_append(out, remaining);
}

/* The length of the prefix of `text` that needs no escaping. */
static size_t count_literal_bytes(struct span text) {
        const uint8_t *bytes = (const uint8_t *)text.data;
        size_t count = 0;

        while (count < text.size && bytes[count] >= ' ' && bytes[count] != '"' && bytes[count] != '\\') {
                size_t size = utf8_sequence_size(bytes + count, text.size - count);

                if (size == 0)
                        break;
                count += size;
        }
        return count;
}

static void append_escape(struct buffer *out, uint8_t byte) {
        const char *match = memchr(escaped_bytes, byte, sizeof(escaped_bytes) - 1);

        if (match)
                buffer_append(out,
                              (struct span){ (char[]){ '\\', escape_letters[match - escaped_bytes] }, 2 });
        else if (byte < ' ')
                buffer_printf(out, "\\u%04x", byte);
        else
                buffer_append(out, SPAN("\xef\xbf\xbd"));
}

void json_encode_string(struct buffer *out, struct span text) {
        buffer_append(out, SPAN("\""));
        while (text.size) {
                size_t count = count_literal_bytes(text);

                if (count)
                        buffer_append(out, (struct span){ text.data, count });
                else
                        append_escape(out, (uint8_t)text.data[0]);
                text = span_skip(text, MAX(count, 1));
        }
        buffer_append(out, SPAN("\""));
}
