#include "common/json_scan.h"
#include "tests/support/assertions.h"
#include "tests/support/json_grammar.h"

constexpr size_t ROUND_COUNT = 20000;

/* Copies `text` into an allocation of exactly its size, so that ASan detects a read past the end. */
static struct span copy_unterminated(struct span text) {
        char *copy = track_allocation(malloc(MAX(text.size, 1)));

        memcpy(copy, text.data, text.size);
        return (struct span){ copy, text.size };
}

static struct span make_json(const char *text) {
        return copy_unterminated(span_from_string(replace_single_quotes(format_string("%s", text))));
}

static const char *capture_output(void (*append)(struct buffer *out, struct span value), struct span value) {
        CLEANUP(buffer_deinit) struct buffer out = {};

        append(&out, value);
        return format_string("%s", buffer_to_string(&out));
}

static size_t get_random_index(unsigned short seed[3], size_t limit) {
        return (size_t)nrand48(seed) % limit;
}

Test(json, validate_accepts_rfc_8259_edge_cases) {
        static const char *const texts[] = {
                "0",
                "-0.0e-0",
                "1E+999999",
                "123456789012345678901234567890",
                "''",
                " \t\r\nnull\n",
                "[ ]",
                "{ '' : [ true , false , { } ] }",
                "'\\ud800'",
                "'\\udc00\\ud800x'",
                "'\\u0000\x7f'",
                "'\xc2\x80\xed\x9f\xbf\xef\xbf\xbf\xf4\x8f\xbf\xbf'",
                "{'a':1,'a':2}",
        };

        for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
                cr_assert_null(json_validate(make_json(texts[i]), nullptr), "%s", texts[i]);
}

Test(json, validate_reports_error_message_and_offset) {
        static const struct {
                const char *text;
                size_t offset;
                const char *error_message;
        } cases[] = {
                { "", 0, "end of input" },
                { "[1,]", 3, "expected a value" },
                { "{'a':1,}", 7, "expected a name" },
                { "{'a' 1}", 5, "expected ':'" },
                { "[1}", 2, "',' or ']'" },
                { "01", 1, "unexpected text" },
                { "[1.]", 3, "a digit" },
                { "[-]", 2, "a digit" },
                { "NaN", 0, "expected a value" },
                { "'a\nb'", 2, "line break" },
                { "'\\x'", 1, "unknown escape" },
                { "'\\u12g4'", 1, "four hexadecimal" },
                { "'\xc0\xaf'", 1, "UTF-8" },
                { "'\xed\xa0\x80'", 1, "UTF-8" },
                { "'\xf4\x90\x80\x80'", 1, "UTF-8" },
                { "'abc", 4, "end of input" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                size_t offset = SIZE_MAX;

                ASSERT_CONTAINS(json_validate(make_json(cases[i].text), &offset) ?: "",
                                cases[i].error_message);
                ASSERT_EQUAL(offset, cases[i].offset);
        }
}

Test(json, nesting_above_limit_is_rejected) {
        const char *deepest =
                format_string("%s%s", repeat_string("[", LIMIT_NESTING), repeat_string("]", LIMIT_NESTING));

        cr_assert_null(json_validate(span_from_string(deepest), nullptr));
        ASSERT_TEXT(capture_output(json_append_canonical, span_from_string(deepest)), deepest);
        ASSERT_CONTAINS(json_validate(span_from_string(format_string("[%s]", deepest)), nullptr) ?: "",
                        "nested");
}

Test(json, portable_simd_mask_matches_native_mask) {
        for (unsigned mask = 0; mask < 1U << SIMD_BYTES; mask++) {
                char bytes[SIMD_BYTES];

                for (unsigned i = 0; i < SIMD_BYTES; i++)
                        bytes[i] = (char)((mask >> i & 1) << 7 | ((mask + i) & 0x7f));
                if (simd_get_mask_portable(simd_load(bytes)) != mask ||
                    simd_get_mask(simd_load(bytes)) != mask)
                        fail_test("mask %#x", mask);
        }
}

static void append_random_string(struct buffer *out, unsigned short seed[3]) {
        static const char *const fragments[] = { "a",
                                                 "words and more ",
                                                 "\\\\",
                                                 "\\\\\\\\\\\\",
                                                 "\\\"",
                                                 "\\n",
                                                 "\\/",
                                                 "\\b",
                                                 "\\u00e9",
                                                 "\\uD83D",
                                                 "é",
                                                 "中",
                                                 "\xe0\xa0\x80",
                                                 "\xed\x9f\xbf",
                                                 "😀",
                                                 "\xf4\x8f\xbf\xbf" };

        buffer_append(out, SPAN("\""));
        for (size_t count = get_random_index(seed, get_random_index(seed, 2) ? 6 : 90); count > 0; count--)
                buffer_append(out,
                              span_from_string(fragments[get_random_index(seed, ARRAY_SIZE(fragments))]));
        buffer_append(out, SPAN("\""));
}

static void append_random_value(struct buffer *out, unsigned short seed[3], unsigned depth) {
        static const char *const scalars[] = { "0", "-12.5e+3", "1234567890123", "true", "false", "null" };
        size_t kind = get_random_index(seed, depth < 3 ? 4 : 2);

        buffer_append(out, (struct span){ " \n", get_random_index(seed, 3) });
        if (kind == 0) {
                buffer_append(out, span_from_string(scalars[get_random_index(seed, ARRAY_SIZE(scalars))]));
        } else if (kind == 1) {
                append_random_string(out, seed);
        } else {
                buffer_append(out, kind == 2 ? SPAN("[") : SPAN("{"));
                for (size_t count = get_random_index(seed, 4); count > 0; count--) {
                        if (kind == 3) {
                                append_random_string(out, seed);
                                buffer_append(out, SPAN(":"));
                        }
                        append_random_value(out, seed, depth + 1);
                        buffer_append(out, count > 1 ? SPAN(",") : SPAN_NONE);
                }
                buffer_append(out, kind == 2 ? SPAN("]") : SPAN("}"));
        }
}

/* Replaces one byte, truncates `text`, or leaves it unchanged. */
static void mutate_text(struct buffer *text, unsigned short seed[3]) {
        size_t index = get_random_index(seed, text->size);
        size_t kind = get_random_index(seed, 4);

        if (kind < 2)
                text->data[index] = (char)get_random_index(seed, 256);
        else if (kind == 2)
                text->size = index + 1;
}

Test(json, validate_matches_grammar_on_mutated_values) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        unsigned short seed[3] = { 1, 2, 3 };
        size_t valid_count = 0;

        for (size_t round = 0; round < ROUND_COUNT; round++) {
                buffer_clear(&text);
                append_random_value(&text, seed, 0);
                mutate_text(&text, seed);

                bool is_valid = !json_validate(copy_unterminated(buffer_to_span(&text)), nullptr);
                if (is_valid != grammar_accepts(buffer_to_span(&text)))
                        fail_test("round %zu: %s", round, buffer_to_string(&text));
                valid_count += is_valid;
        }
        cr_assert(valid_count > ROUND_COUNT / 10 && valid_count < ROUND_COUNT * 9 / 10);
}

Test(json, blockwise_string_scanner_matches_bytewise) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        unsigned short seed[3] = { 4, 5, 6 };

        for (size_t round = 0; round < ROUND_COUNT; round++) {
                buffer_clear(&text);
                append_random_string(&text, seed);
                append_random_value(&text, seed, 2);
                mutate_text(&text, seed);

                struct span bytes = copy_unterminated(buffer_to_span(&text));
                struct json_scanner optimized = { .end = bytes.data + bytes.size };
                struct json_scanner reference = optimized;
                if (json_scan_string(&optimized, bytes.data, optimized.end) !=
                            json_scan_string_bytewise(&reference, bytes.data + 1) ||
                    optimized.error_position != reference.error_position)
                        fail_test("round %zu: %s", round, buffer_to_string(&text));
        }
}

Test(json, get_decodes_keys_and_returns_last_duplicate) {
        struct span object = make_json("{ 'a' : 1 , 'b' : { 'a' : '}' } , '\\u0061' : [ 2 , 3 ] }");
        struct json_cursor cursor = json_enter(json_get(object, "a"));
        struct span element;

        cr_assert(json_next_element(&cursor, &element) && span_equal(element, SPAN("2")));
        cr_assert(json_next_element(&cursor, &element) && span_equal(element, SPAN("3")));
        cr_assert_not(json_next_element(&cursor, &element));
        cr_assert(json_string_equals(json_get(json_get(object, "b"), "a"), "}"));
        ASSERT_EQUAL(json_get(object, "c").size, 0);
        ASSERT_EQUAL(json_get(make_json("['a',1]"), "a").size, 0);
        ASSERT_EQUAL(json_get((struct span){}, "a").size, 0);
}

Test(json, comparison_decodes_strings_and_compares_other_scalars_bytewise) {
        cr_assert(json_scalars_equal(make_json("'\\ud83d\\ude00\\/'"), make_json("'😀/'")));
        cr_assert_not(json_scalars_equal(make_json("'\\ud800'"), make_json("'\\ud801'")));
        cr_assert_not(json_scalars_equal(make_json("1"), make_json("'1'")));
        cr_assert_not(json_string_equals(make_json("'a\\u0000'"), "a"));
        cr_assert(json_is_empty(make_json("{ \n}")) && json_is_empty(make_json("null")) &&
                  !json_is_empty(make_json("[0]")));
}

Test(json, to_integer_rejects_inexact_values) {
        int64_t number = 0;

        cr_assert(json_to_integer(make_json("9007199254740993"), &number) && number == 9007199254740993);
        cr_assert(json_to_integer(make_json("-9223372036854775808"), &number) && number == INT64_MIN);
        cr_assert(json_to_integer(make_json("7.0"), &number) && number == 7);
        cr_assert_not(json_to_integer(make_json("9223372036854775808"), &number));
        cr_assert_not(json_to_integer(make_json("7.5"), &number) ||
                      json_to_integer(make_json("7.0e1"), &number) ||
                      json_to_integer(make_json("'7'"), &number));
}

Test(json, writers_decode_encode_compact_and_sort) {
        ASSERT_TEXT(capture_output(json_decode_string, make_json("'\\t\\u00e9\\ud83d\\ude00\\ud800!'")),
                    "\té😀\xef\xbf\xbd!");
        ASSERT_TEXT(capture_output(json_encode_string, SPAN("\"\\/\n\001é\xff")),
                    "\"\\\"\\\\/\\n\\u0001é\xef\xbf\xbd\"");
        ASSERT_TEXT(capture_output(json_append_compact, make_json("{\r\n 'b c' : [ 1.0 , '\\' ' ] }")),
                    "{\"b c\":[1.0,\"\\\" \"]}");
        ASSERT_TEXT(
                capture_output(json_append_canonical, make_json("{ 'b':[{'z':1, 'y':2}], 'a':2, 'a':1 }")),
                "{\"a\":2,\"a\":1,\"b\":[{\"y\":2,\"z\":1}]}");
}

Test(json, id_number_accepts_numeric_string) {
        static const char *const invalid_ids[] = { "''",   "'-'",  "'7a'",      "'7.5'",
                                                   "'a7'", "null", "-Infinity", "'9223372036854775808'" };
        int64_t number = 0;

        cr_assert(json_to_id_number(make_json("7"), &number) && number == 7);
        cr_assert(json_to_id_number(make_json("'-8'"), &number) && number == -8);
        cr_assert(json_to_id_number(make_json("'9.0'"), &number) && number == 9);
        cr_assert_not(json_to_id_number(SPAN_NONE, &number));
        for (size_t i = 0; i < ARRAY_SIZE(invalid_ids); i++)
                cr_assert_not(json_to_id_number(make_json(invalid_ids[i]), &number), "%s", invalid_ids[i]);
}

Test(json, writers_accept_lenient_values) {
        struct span value = make_json("{ 'b' : [ NaN , -Infinity ] , '\xe9' : '\xf0 \\n' , 'a' : Infinity }");

        ASSERT_TEXT(capture_output(json_append_compact, value),
                    "{\"b\":[NaN,-Infinity],\"\xe9\":\"\xf0 \\n\",\"a\":Infinity}");
        ASSERT_TEXT(capture_output(json_append_canonical, value),
                    "{\"a\":Infinity,\"b\":[NaN,-Infinity],\"\xe9\":\"\xf0 \\n\"}");
        ASSERT_TEXT(capture_output(json_decode_string, json_get(value, "\xe9")), "\xf0 \n");
        ASSERT_TEXT(capture_output(json_append_compact, make_json("'\xe9'")), "\"\xe9\"");
}

Test(json, replace_newlines_changes_only_cr_and_lf) {
        char text[] = "\n{\r\n\t\"a\\n\":1}\r\n";

        json_replace_newlines(text, strlen(text) - 1);
        ASSERT_TEXT(text, " {  \t\"a\\n\":1} \n");
}
