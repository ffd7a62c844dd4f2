#include "tests/support/assertions.h"

void fail_test(const char *format, ...) {
        cr_assert_fail("%.4000s", FORMAT_ARGUMENTS(format));
        abort();
}

void check_contains(const char *text, const char *part, bool expected, const char *file, int line) {
        if ((strstr(text, part) != nullptr) != expected)
                fail_test("%s:%d: \"%s\" is %s: %s", file, line, part,
                          expected ? "missing from" : "unexpectedly in", text);
}

void check_equal(int64_t actual, int64_t expected, const char *expression, const char *file, int line) {
        if (actual != expected)
                fail_test("%s:%d: %s is %jd, expected %jd", file, line, expression, actual, expected);
}

void check_text(const char *actual, const char *expected, const char *file, int line) {
        if (strcmp(actual, expected) != 0)
                fail_test("%s:%d: text is \"%.1500s\", expected \"%.1500s\"", file, line, actual, expected);
}

void check_error(json_object *response, int code, const char *file, int line) {
        if (!has_json_value(response, "/error/code") || get_error_code(response) != code)
                fail_test("%s:%d: expected error %d: %s", file, line, code, get_json_source(response));
}
