/* The scanner accepts what the grammar does, and reads the same values as json-c. */

#include <json-c/json.h>

#include "common/json_scan.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/json_grammar.h"

static void check_same_value(struct span actual, json_object *expected);

static void check_same_members(struct span actual, json_object *expected) {
        struct json_cursor cursor = json_enter(actual);
        struct span key, value;

        while (json_next_member(&cursor, &key, &value)) {
                SCRATCH name = {};

                json_decode_string(&name, key);
                INVARIANT(json_object_object_get_ex(expected, buffer_to_string(&name), nullptr));
        }
        json_object_object_foreach(expected, name, member)
                check_same_value(json_get(actual, name), member);
}

static void check_same_elements(struct span actual, json_object *expected) {
        struct json_cursor cursor = json_enter(actual);
        struct span element;
        size_t count = 0;

        while (json_next_element(&cursor, &element))
                check_same_value(element, json_object_array_get_idx(expected, count++));
        INVARIANT(count == json_object_array_length(expected));
}

static void check_same_value(struct span actual, json_object *expected) {
        SCRATCH text = {};
        int64_t integer;

        INVARIANT(json_is_object(actual) == json_object_is_type(expected, json_type_object));
        INVARIANT(json_is_array(actual) == json_object_is_type(expected, json_type_array));
        INVARIANT(json_is_string(actual) == json_object_is_type(expected, json_type_string));
        INVARIANT(json_is_null(actual) == (expected == nullptr));
        if (json_is_object(actual))
                check_same_members(actual, expected);
        if (json_is_array(actual))
                check_same_elements(actual, expected);
        if (json_object_is_type(expected, json_type_int) && json_to_integer(actual, &integer))
                INVARIANT(integer == json_object_get_int64(expected));
        if (json_is_string(actual)) {
                json_decode_string(&text, actual);
                INVARIANT(span_equal(buffer_to_span(&text),
                                     (struct span){ json_object_get_string(expected),
                                                    (size_t)json_object_get_string_len(expected) }));
        }
}

static void check_against_json_c(struct span text) {
        json_tokener *tokener = json_tokener_new_ex(LIMIT_NESTING + 1);
        SCRATCH terminated = {};

        buffer_append(&terminated, text);
        json_tokener_set_flags(tokener, JSON_TOKENER_VALIDATE_UTF8);
        json_object *expected =
                json_tokener_parse_ex(tokener, buffer_to_string(&terminated), (int)text.size + 1);
        INVARIANT(json_tokener_get_error(tokener) == json_tokener_success);

        /* json-c truncates a key at a NUL, and decodes lone surrogates differently. */
        if (!contains_text(text, "\\u0000") && !contains_text(text, "\\ud") && !contains_text(text, "\\uD"))
                check_same_value(text, expected);
        json_object_put(expected);
        json_tokener_free(tokener);
}

static void check_rewriting(struct span value) {
        SCRATCH compact = {};
        SCRATCH canonical = {};
        SCRATCH canonical_of_compact = {};
        SCRATCH standardized = {};

        json_append_compact(&compact, value);
        append_standardized(&standardized, buffer_to_span(&compact));
        INVARIANT(grammar_accepts(buffer_to_span(&standardized)) &&
                  !contains_text(buffer_to_span(&compact), "\n"));
        json_append_canonical(&canonical, value);
        json_append_canonical(&canonical_of_compact, buffer_to_span(&compact));
        INVARIANT(canonical.size == compact.size && buffers_equal(&canonical, &canonical_of_compact));
}

/* Any bytes encode to a valid string, which decodes to the input unless invalid UTF-8 was replaced. */
static void check_encoding(struct span bytes) {
        SCRATCH string = {};
        SCRATCH decoded = {};

        json_encode_string(&string, bytes);
        INVARIANT(grammar_accepts(buffer_to_span(&string)) &&
                  !json_validate(buffer_to_span(&string), nullptr));
        json_decode_string(&decoded, buffer_to_span(&string));
        INVARIANT(span_equal(buffer_to_span(&decoded), bytes) ||
                  contains_text(buffer_to_span(&decoded), "\xef\xbf\xbd"));
}

static void check_scalar(struct span value) {
        SCRATCH decoded = {};
        int64_t id, integer;

        json_decode_string(&decoded, value);
        INVARIANT(decoded.size <= value.size && json_scalars_equal(value, value));
        if (json_to_integer(value, &integer))
                INVARIANT(json_to_id_number(value, &id) && id == integer);
        else if (json_to_id_number(value, &id))
                INVARIANT(json_is_string(value) && id == strtoll(buffer_to_string(&decoded), nullptr, 10));
}

/* Returns whether the lenient scanner accepts `text`. */
static bool check_lenient_scanner(struct span text) {
        struct json_scanner scanner = { .end = text.data + text.size, .is_lenient = true };
        const char *end = json_scan_value(&scanner, text.data, 0);
        bool is_accepted = end && json_scan_end(&scanner, end);
        SCRATCH standardized = {};

        append_standardized(&standardized, text);
        INVARIANT(is_accepted == grammar_accepts(buffer_to_span(&standardized)));
        return is_accepted;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
        struct span text = make_input_span(data, size);
        size_t offset = 0;
        bool is_valid = !json_validate(text, &offset);

        INVARIANT(is_valid == grammar_accepts(text) && offset <= size);
        check_encoding(text);
        if (!check_lenient_scanner(text))
                return 0;

        while (is_whitespace(text.data[0]))
                text = span_skip(text, 1);
        while (is_whitespace(text.data[text.size - 1]))
                text.size--;
        if (is_valid)
                check_against_json_c(text);
        check_scalar(text);
        check_rewriting(text);
        return 0;
}
