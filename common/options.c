#include "common/options.h"

#include <ctype.h>
#include <inttypes.h>

#include "common/error.h"

constexpr int DEFAULT_REUSE_MAX = 64;
constexpr int MAX_SESSIONS = 32768;
constexpr int MAX_NAME_BYTES = 1024;
constexpr size_t MAX_TEXT_BYTES = 64 * KIB;
constexpr uint64_t MAX_DURATION = UINT64_C(366) * 24 * 3600 * SECOND;

enum value_type {
        TYPE_MODE,
        TYPE_NUMBER,
        TYPE_DURATION,
        TYPE_FLAG,
        TYPE_STRING,
        TYPE_NAMES,
};

/* Names are arrays, so that the table needs no relocations and its pages are shared between processes. */
static const struct definition {
        char name[24];
        enum value_type type;
        size_t offset;
        uint64_t min; /* of a number or duration */
        uint64_t max; /* of a number, or of a string's size */
} definitions[OPTION_COUNT] = {
#define OFFSET(field) .offset = offsetof(struct options, field)
        [OPTION_MODE] = { "mode", TYPE_MODE, OFFSET(mode) },
        [OPTION_TENANT] = { "tenant", TYPE_STRING, OFFSET(tenant), 0, MAX_NAME_BYTES },
        [OPTION_SCOPE] = { "scope", TYPE_STRING, OFFSET(scope), 0, MAX_NAME_BYTES },
        [OPTION_SCOPE_OWNER] = { "scope-owner", TYPE_NUMBER, OFFSET(scope_owner), 1, INT32_MAX },
        [OPTION_MAX] = { "max", TYPE_NUMBER, OFFSET(max), 1, MAX_SESSIONS },
        [OPTION_SPARES] = { "spares", TYPE_NUMBER, OFFSET(spares), 0, MAX_SESSIONS },
        [OPTION_IDLE_TIMEOUT] = { "idle-timeout", TYPE_DURATION, OFFSET(idle_timeout) },
        [OPTION_WAIT_TIMEOUT] = { "wait-timeout", TYPE_DURATION, OFFSET(wait_timeout) },
        [OPTION_CALL_TIMEOUT] = { "call-timeout", TYPE_DURATION, OFFSET(call_timeout), 1 },
        [OPTION_DRAIN_TIMEOUT] = { "drain-timeout", TYPE_DURATION, OFFSET(drain_timeout) },
        [OPTION_MAX_LIFETIME] = { "max-lifetime", TYPE_DURATION, OFFSET(max_lifetime) },
        [OPTION_PARK_AFTER] = { "park-after", TYPE_DURATION, OFFSET(park_after) },
        [OPTION_EAGER] = { "eager", TYPE_FLAG, OFFSET(eager) },
        [OPTION_KEEP_ENV] = { "keep-env", TYPE_NAMES, OFFSET(keep_env) },
        [OPTION_KEEP_DETACHED] = { "keep-detached", TYPE_FLAG, OFFSET(keep_detached) },
        [OPTION_ON_STOP] = { "on-stop", TYPE_STRING, OFFSET(on_stop), 0, MAX_TEXT_BYTES },
        [OPTION_HEADER_COMMAND] = { "header-command", TYPE_STRING, OFFSET(header_command), 0,
                                    MAX_TEXT_BYTES },
        [OPTION_CA_FILE] = { "ca-file", TYPE_STRING, OFFSET(ca_file), 0, MAX_TEXT_BYTES },
        [OPTION_KEEP_REMOTE_SESSIONS] = { "keep-remote-sessions", TYPE_FLAG, OFFSET(keep_remote_sessions) },
#undef OFFSET
};

static const char mode_names[][8] = {
        [MODE_PRIVATE] = "private",
        [MODE_REUSE] = "reuse",
        [MODE_SHARED] = "shared",
        [MODE_SERIAL] = "serial",
};

static const struct unit {
        char name[4];
        uint64_t duration;
} units[] = {
        { "", SECOND }, { "ms", MILLISECOND }, { "s", SECOND }, { "m", 60 * SECOND }, { "h", 3600 * SECOND },
};

void options_init(struct options *options) {
        *options = (struct options){
                .idle_timeout = 300 * SECOND,
                .wait_timeout = 30 * SECOND,
                .call_timeout = TIMEOUT_INFINITE,
                .drain_timeout = 5 * SECOND,
                .max_lifetime = 3600 * SECOND,
                .park_after = TIMEOUT_INFINITE,
        };
}

void options_deinit(struct options *options) {
        for (enum pool_option option = 0; option < OPTION_COUNT; option++)
                if (definitions[option].type == TYPE_STRING)
                        freep((char *)options + definitions[option].offset);
        string_list_deinit(&options->keep_env);
        options_init(options);
}

static bool matches_camel_case(struct span text, const char *name) {
        for (; *name && text.size; name++, text = span_skip(text, 1)) {
                bool starts_word = *name == '-';

                name += starts_word;
                if (text.data[0] != (starts_word ? *name - 'a' + 'A' : *name))
                        return false;
        }
        return !*name && !text.size;
}

int option_find(struct span name) {
        for (int option = 0; option < OPTION_COUNT; option++)
                if (span_equal(name, span_from_string(definitions[option].name)) ||
                    matches_camel_case(name, definitions[option].name))
                        return option;
        return -1;
}

const char *option_get_name(enum pool_option option) {
        return definitions[option].name;
}

bool option_is_flag(enum pool_option option) {
        return definitions[option].type == TYPE_FLAG;
}

const char *mode_get_name(enum pool_mode mode) {
        return (size_t)mode < ARRAY_SIZE(mode_names) ? mode_names[mode] : "unknown";
}

static int reject_value(struct span value, const char *expected, struct buffer *error_message) {
        buffer_append(error_message, SPAN("\""));
        buffer_append_printable(error_message, (struct span){ value.data, MIN(value.size, 64) });
        return error_format(error_message, -EINVAL, "\" is not %s", expected);
}

/* Consumes the leading digits of `text`, and returns their count. `*number` saturates on overflow. */
static size_t parse_digits(struct span *text, uint64_t *number) {
        size_t count = 0;

        for (*number = 0; count < text->size && isdigit((unsigned char)text->data[count]); count++)
                if (ckd_mul(number, *number, 10) || ckd_add(number, *number, text->data[count] - '0'))
                        *number = UINT64_MAX;
        *text = span_skip(*text, count);
        return count;
}

int duration_parse(struct span text, uint64_t *out, struct buffer *error_message) {
        struct span remaining = text;
        uint64_t integer_part = 0, fraction = 0;
        size_t digit_count = parse_digits(&remaining, &integer_part), decimal_count = 0, i = 0;

        if (span_equal(text, SPAN("none"))) {
                *out = TIMEOUT_INFINITE;
                return 0;
        }
        if (span_starts_with(remaining, SPAN("."))) {
                remaining = span_skip(remaining, 1);
                decimal_count = parse_digits(&remaining, &fraction);
        }
        while (i < ARRAY_SIZE(units) && !span_equal(remaining, span_from_string(units[i].name)))
                i++;
        if (i == ARRAY_SIZE(units) || digit_count + decimal_count == 0 || decimal_count > 6)
                return reject_value(text, "a duration such as 500ms, 30s, 5m, 2h or none", error_message);
        if (integer_part > MAX_DURATION / units[i].duration)
                return reject_value(text, "a duration of at most a year, or none", error_message);

        uint64_t step = units[i].duration;
        while (decimal_count--)
                step /= 10;
        *out = roundup(integer_part * units[i].duration + fraction * step, MILLISECOND);
        return 0;
}

static int set_number(uint32_t *field, const struct definition *definition, struct span value,
                      struct buffer *error_message) {
        struct span remaining = value;
        uint64_t number = 0;

        if (!parse_digits(&remaining, &number) || remaining.size || number < definition->min ||
            number > definition->max) {
                reject_value(value, "a whole number", error_message);
                return error_format(error_message, -EINVAL, " from %" PRIu64 " to %" PRIu64, definition->min,
                                    definition->max);
        }
        *field = (uint32_t)number;
        return 0;
}

/* An empty string is rejected: it is usually an unset variable, and would merge tenants or scopes. */
static int set_string(char **field, size_t max_size, struct span value, struct buffer *error_message) {
        if (value.size == 0)
                return error_format(error_message, -EINVAL, "the value is empty");
        if (value.size > max_size)
                return error_format(error_message, -EINVAL, "the value is longer than %zu bytes", max_size);
        if (memchr(value.data, '\0', value.size))
                return error_format(error_message, -EINVAL, "the value contains a NUL byte");

        char *text = strndup(value.data, value.size);
        if (!text)
                return -ENOMEM;
        free(*field);
        *field = text;
        return 0;
}

static int add_names(struct string_list *field, struct span value, struct buffer *error_message) {
        for (struct span remaining = value;;) {
                bool is_last = !span_contains(remaining, ',');
                struct span name = span_split(&remaining, ',');

                if (!name.size || span_contains(name, '=') || span_contains(name, ' ') ||
                    span_contains(name, '\0'))
                        return error_format(error_message, -EINVAL,
                                            "expected variable names, as NAME or NAME,NAME");
                if (!string_list_contains(field, name) && string_list_add(field, name) < 0)
                        return -ENOMEM;
                if (is_last)
                        return 0;
        }
}

static int set_field(void *field, const struct definition *definition, struct span value,
                     struct buffer *error_message) {
        uint64_t duration = 0;

        switch (definition->type) {
        case TYPE_MODE:
                for (enum pool_mode mode = 0; mode < ARRAY_SIZE(mode_names); mode++) {
                        if (span_equal(value, span_from_string(mode_names[mode]))) {
                                *(enum pool_mode *)field = mode;
                                return 0;
                        }
                }
                return reject_value(value, "one of private, reuse, shared and serial", error_message);
        case TYPE_NUMBER:
                return set_number(field, definition, value, error_message);
        case TYPE_DURATION:
                if (duration_parse(value, &duration, error_message) < 0)
                        return -EINVAL;
                if (duration < definition->min)
                        return reject_value(value, "a positive duration; for no limit, use none",
                                            error_message);
                *(uint64_t *)field = duration;
                return 0;
        case TYPE_FLAG:
                if (!span_equal(value, SPAN("true")) && !span_equal(value, SPAN("false")))
                        return reject_value(value, "true or false", error_message);
                *(bool *)field = span_equal(value, SPAN("true"));
                return 0;
        case TYPE_STRING:
                return set_string(field, definition->max, value, error_message);
        default:
                return add_names(field, value, error_message);
        }
}

int options_set(struct options *options, enum pool_option option, struct span value,
                struct buffer *error_message) {
        const struct definition *definition = &definitions[option];
        CLEANUP(buffer_deinit) struct buffer description = {};
        int r = set_field((char *)options + definition->offset, definition, value, &description);

        if (r < 0)
                return error_format(error_message, r, "%s: %s", definition->name,
                                    r == -ENOMEM ? "out of memory" : buffer_to_string(&description));
        options->explicit_mask |= 1U << option;
        return 0;
}

void options_format(const struct options *options, enum pool_option option, struct buffer *out) {
        const void *field = (const char *)options + definitions[option].offset;

        switch (definitions[option].type) {
        case TYPE_MODE:
                buffer_append(out, span_from_string(mode_get_name(options->mode)));
                break;
        case TYPE_NUMBER:
                buffer_printf(out, "%" PRIu32, *(const uint32_t *)field);
                break;
        case TYPE_DURATION:
                if (*(const uint64_t *)field == TIMEOUT_INFINITE)
                        buffer_append(out, SPAN("none"));
                else
                        buffer_printf(out, "%" PRIu64 "ms", *(const uint64_t *)field / MILLISECOND);
                break;
        case TYPE_FLAG:
                buffer_append(out, *(const bool *)field ? SPAN("true") : SPAN("false"));
                break;
        case TYPE_STRING:
                buffer_append(out, span_from_string(*(char *const *)field));
                break;
        case TYPE_NAMES:
                for (size_t i = 0; i < options->keep_env.count; i++)
                        buffer_printf(out, "%s%s", i ? "," : "", options->keep_env.items[i]);
                break;
        }
}

int options_overlay(struct options *options, const struct options *overrides) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        int r = 0;

        for (enum pool_option option = 0; option < OPTION_COUNT && r == 0; option++) {
                if (!options_is_set(overrides, option))
                        continue;
                buffer_clear(&text);
                options_format(overrides, option, &text);
                r = text.failed ? -ENOMEM
                                : options_set(options, option, buffer_to_span(&text), &error_message);
        }
        return r;
}

uint32_t options_get_max(const struct options *options) {
        if (options->max)
                return options->max;
        if (options->mode == MODE_PRIVATE)
                return UINT32_MAX;
        return options->mode == MODE_REUSE ? DEFAULT_REUSE_MAX : 1;
}

int options_check(const struct options *options, struct buffer *error_message) {
        if (options->scope && options->mode != MODE_PRIVATE)
                return error_format(error_message, -EINVAL, "scope requires mode private, not mode %s",
                                    mode_get_name(options->mode));
        if (options->scope_owner && !options->scope)
                return error_format(error_message, -EINVAL, "scope-owner needs a scope");
        if (options->mode == MODE_SERIAL && (options->max > 1 || options->spares > 0))
                return error_format(error_message, -EINVAL,
                                    "mode serial allows no spares and no max above 1");
        if (options->spares > options_get_max(options))
                return error_format(error_message, -EINVAL, "spares is %u, which exceeds max (%u)",
                                    options->spares, options_get_max(options));
        return 0;
}
