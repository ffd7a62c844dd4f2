/* Iterates over, converts and reformats validated JSON values. */

#include "common/json_scan.h"

struct member {
        struct span key;
        struct span value;
};

struct json_cursor json_enter(struct span object_or_array) {
        if (!json_is_object(object_or_array) && !json_is_array(object_or_array))
                return (struct json_cursor){};
        return (struct json_cursor){ object_or_array.data + 1, object_or_array.data + object_or_array.size };
}

/* Consumes the value or key at the cursor, and the separator after it. */
static bool read_token(struct json_cursor *cursor, struct span *token) {
        struct json_scanner scanner = { .end = cursor->end, .is_lenient = true };
        const char *start = json_skip_space(cursor->position, cursor->end);
        const char *token_end = json_scan_value(&scanner, start, 0);

        if (!token_end)
                return false;
        *token = span_from_range(start, token_end);
        token_end = json_skip_space(token_end, cursor->end);
        cursor->position = token_end < cursor->end ? token_end + 1 : token_end;
        return true;
}

static bool has_next(const struct json_cursor *cursor, char closing_bracket) {
        return cursor->position != cursor->end && cursor->end[-1] == closing_bracket;
}

bool json_next_member(struct json_cursor *cursor, struct span *key, struct span *value) {
        return has_next(cursor, '}') && read_token(cursor, key) && read_token(cursor, value);
}

bool json_next_element(struct json_cursor *cursor, struct span *value) {
        return has_next(cursor, ']') && read_token(cursor, value);
}

struct span json_get(struct span object, const char *key) {
        struct json_cursor cursor = json_enter(object);
        struct span found = SPAN_NONE;
        struct member member;

        while (json_next_member(&cursor, &member.key, &member.value))
                if (json_string_equals(member.key, key))
                        found = member.value;
        return found;
}

bool json_is_empty(struct span value) {
        if (json_is_object(value) || json_is_array(value)) {
                const char *last = value.data + value.size - 1;
                return json_skip_space(value.data + 1, last) == last;
        }
        return value.size == 0 || json_is_null(value);
}

bool json_to_integer(struct span value, int64_t *out) {
        if (!json_is_number(value))
                return false;

        bool is_negative = value.data[0] == '-';
        size_t i = is_negative;
        int64_t number = 0;
        for (; i < value.size && value.data[i] != '.'; i++) {
                int digit = value.data[i] - '0';

                if (digit < 0 || digit > 9 || ckd_mul(&number, number, 10) ||
                    ckd_add(&number, number, is_negative ? -digit : digit))
                        return false;
        }
        /* A peer that stores numbers as floats returns the id 7 as 7.0. */
        for (i++; i < value.size; i++)
                if (value.data[i] != '0')
                        return false;
        *out = number;
        return true;
}

bool json_to_id_number(struct span value, int64_t *out) {
        if (json_is_string(value))
                value = (struct span){ value.data + 1, value.size - 2 };
        return json_to_integer(value, out);
}

void json_append_compact(struct buffer *out, struct span value) {
        if (value.size == 0)
                return;

        const char *end = value.data + value.size;
        struct json_scanner scanner = { .end = end, .is_lenient = true };
        for (const char *cursor = value.data; cursor < end; cursor = json_skip_space(cursor, end)) {
                const char *start = cursor;

                while (cursor < end && !is_whitespace(*cursor))
                        cursor = *cursor == '"' ? json_scan_string(&scanner, cursor, end) ?: end : cursor + 1;
                buffer_append(out, span_from_range(start, cursor));
        }
}

/* Duplicate keys keep their order, since the last one takes precedence. */
static int compare_members(const void *left, const void *right) {
        struct span a = ((const struct member *)left)->key;
        struct span b = ((const struct member *)right)->key;
        int order = json_compare_strings(a, b);

        return order ? order : (a.data > b.data) - (a.data < b.data);
}

void json_append_canonical(struct buffer *out, struct span value) {
        CLEANUP(buffer_deinit) struct buffer list = {};
        struct json_cursor cursor = json_enter(value);
        struct member member = { .key = SPAN_NONE };
        bool is_object = json_is_object(value);

        if (!is_object && !json_is_array(value)) {
                buffer_append(out, value);
                return;
        }
        while (json_next_member(&cursor, &member.key, &member.value) ||
               json_next_element(&cursor, &member.value))
                buffer_append(&list, (struct span){ (const char *)&member, sizeof(member) });
        out->failed |= list.failed;

        struct member *members = (void *)list.data;
        size_t count = list.size / sizeof(member);
        if (is_object && count > 1)
                qsort(members, count, sizeof(member), compare_members);

        buffer_append(out, is_object ? SPAN("{") : SPAN("["));
        for (size_t i = 0; i < count; i++) {
                buffer_append(out, i ? SPAN(",") : SPAN_NONE);
                buffer_append(out, members[i].key);
                buffer_append(out, is_object ? SPAN(":") : SPAN_NONE);
                json_append_canonical(out, members[i].value);
        }
        buffer_append(out, is_object ? SPAN("}") : SPAN("]"));
}

void json_replace_newlines(char *data, size_t size) {
        for (const char *newline = "\n\r"; *newline; newline++)
                for (char *match = data; (match = memchr(match, *newline, size - (size_t)(match - data)));)
                        *match++ = ' ';
}
