#include "common/options.h"

#include <errno.h>

#include "tests/support/assertions.h"

static struct options options;
static struct buffer error_message;

static void set_up(void) {
        options_init(&options);
}

static void tear_down(void) {
        options_deinit(&options);
        buffer_deinit(&error_message);
}

TestSuite(options, .init = set_up, .fini = tear_down);

static int set_option(const char *name, const char *value) {
        int option = option_find(span_from_string(name));

        CHECK_SYSCALL(option >= 0);
        buffer_clear(&error_message);
        return options_set(&options, option, span_from_string(value), &error_message);
}

static const char *format_option(const struct options *source, enum pool_option option) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        options_format(source, option, &text);
        return format_string("%s", buffer_to_string(&text));
}

Test(options, lookup_accepts_only_flag_name_and_camel_case) {
        for (int option = 0; option < OPTION_COUNT; option++)
                ASSERT_EQUAL(option_find(span_from_string(option_get_name(option))), option);
        ASSERT_EQUAL(option_find(SPAN("keepRemoteSessions")), OPTION_KEEP_REMOTE_SESSIONS);
        ASSERT_EQUAL(option_find(SPAN("maxLifetime")), OPTION_MAX_LIFETIME);
        ASSERT_EQUAL(option_find(SPAN("idletimeout")), -1);
        ASSERT_EQUAL(option_find(SPAN("idle")), -1);
        ASSERT_EQUAL(option_find(SPAN_NONE), -1);
}

Test(options, duration_accepts_units_fractions_and_none) {
        const struct {
                const char *text;
                uint64_t duration;
        } cases[] = {
                { "0", 0 },
                { "7", 7 * SECOND },
                { "500ms", 500 * MILLISECOND },
                { "1.5s", 1500 * MILLISECOND },
                { ".5m", 30 * SECOND },
                { "2h", 7200 * SECOND },
                { "0.1ms", MILLISECOND },
                { "none", TIMEOUT_INFINITE },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                ASSERT_EQUAL(set_option("idle-timeout", cases[i].text), 0);
                ASSERT_EQUAL(options.idle_timeout, cases[i].duration);
        }
}

Test(options, invalid_value_names_option_and_changes_nothing) {
        const char *cases[][2] = {
                { "idle-timeout", "" },
                { "idle-timeout", "-1" },
                { "idle-timeout", "5 m" },
                { "idle-timeout", "s" },
                { "idle-timeout", "." },
                { "idle-timeout", "1d" },
                { "idle-timeout", "99999999999999999999999h" },
                { "call-timeout", "0" },
                { "max", "0" },
                { "max", "4294967297" },
                { "max", "3x" },
                { "spares", "-1" },
                { "mode", "Shared" },
                { "eager", "yes" },
                { "tenant", "" },
                { "scope", repeat_string("x", 1025) },
                { "keep-env", "A=b" },
                { "keep-env", "" },
                { "scope-owner", "0" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                cr_assert_eq(set_option(cases[i][0], cases[i][1]), -EINVAL, "%s %s", cases[i][0],
                             cases[i][1]);
                ASSERT_CONTAINS(buffer_to_string(&error_message), cases[i][0]);
        }
        ASSERT_EQUAL(options.explicit_mask, 0);
        ASSERT_EQUAL(options.idle_timeout, 300 * SECOND);
}

Test(options, error_message_escapes_controls_and_omits_variable_value) {
        ASSERT_EQUAL(set_option("mode", "\033[2J"), -EINVAL);
        ASSERT_CONTAINS(buffer_to_string(&error_message), "\\x1b[2J");
        ASSERT_EQUAL(set_option("keep-env", "TOKEN=hunter2"), -EINVAL);
        ASSERT_NOT_CONTAINS(buffer_to_string(&error_message), "hunter2");
}

Test(options, overlay_copies_explicit_options_and_merges_names) {
        CLEANUP(options_deinit) struct options base;

        options_init(&base);
        CHECK_SYSCALL(options_set(&base, OPTION_MAX, SPAN("9"), &error_message) == 0);
        CHECK_SYSCALL(options_set(&base, OPTION_MODE, SPAN("shared"), &error_message) == 0);
        CHECK_SYSCALL(options_set(&base, OPTION_KEEP_ENV, SPAN("A,B"), &error_message) == 0);
        CHECK_SYSCALL(!set_option("mode", "private") && !set_option("keepEnv", "B") &&
                      !set_option("keepEnv", "C") && !set_option("waitTimeout", "none"));

        ASSERT_EQUAL(options_overlay(&base, &options), 0);
        ASSERT_EQUAL(base.max, 9);
        ASSERT_EQUAL(base.mode, MODE_PRIVATE);
        ASSERT_EQUAL(base.wait_timeout, TIMEOUT_INFINITE);
        ASSERT_TEXT(format_option(&base, OPTION_KEEP_ENV), "A,B,C");
        cr_assert_not(options_is_set(&base, OPTION_SPARES));
}

Test(options, default_max_depends_on_mode) {
        ASSERT_EQUAL(options_get_max(&options), UINT32_MAX);
        CHECK_SYSCALL(set_option("mode", "reuse") == 0);
        ASSERT_EQUAL(options_get_max(&options), 64);
        CHECK_SYSCALL(set_option("mode", "shared") == 0);
        ASSERT_EQUAL(options_get_max(&options), 1);
        CHECK_SYSCALL(set_option("max", "3") == 0);
        ASSERT_EQUAL(options_get_max(&options), 3);
}

Test(options, conflicting_options_are_rejected) {
        const char *cases[][4] = {
                { "scope", "a", "mode", "reuse" }, { "scope-owner", "1", "eager", "true" },
                { "mode", "serial", "max", "2" },  { "mode", "serial", "spares", "1" },
                { "max", "2", "spares", "3" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                options_deinit(&options);
                ASSERT_EQUAL(options_check(&options, &error_message), 0);
                CHECK_SYSCALL(set_option(cases[i][0], cases[i][1]) == 0 &&
                              set_option(cases[i][2], cases[i][3]) == 0);
                ASSERT_EQUAL(options_check(&options, &error_message), -EINVAL);
                ASSERT_CONTAINS(buffer_to_string(&error_message), cases[i][0]);
        }
}
