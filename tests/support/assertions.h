#pragma once

/* Assertions that print the actual and the expected value when they fail. */

#include <criterion/criterion.h>

#include "tests/support/json.h"
#include "tests/support/strings.h"

void check_contains(const char *text, const char *part, bool expected, const char *file, int line);
void check_equal(int64_t actual, int64_t expected, const char *expression, const char *file, int line);
void check_text(const char *actual, const char *expected, const char *file, int line);
void check_error(json_object *response, int code, const char *file, int line);

#define ASSERT_CONTAINS(text, part) check_contains(text, part, true, __FILE__, __LINE__)
#define ASSERT_NOT_CONTAINS(text, part) check_contains(text, part, false, __FILE__, __LINE__)
#define ASSERT_EQUAL(actual, expected)                                                                       \
        check_equal((int64_t)(actual), (int64_t)(expected), #actual, __FILE__, __LINE__)
#define ASSERT_TEXT(actual, expected) check_text(actual, expected, __FILE__, __LINE__)
#define ASSERT_ERROR(response, code) check_error(response, code, __FILE__, __LINE__)

/* Fails the test. Unlike cr_assert_fail(), it is known to the compiler and the analyzer not to return. */
[[noreturn]] void fail_test(const char *format, ...) PRINTF_LIKE(1);

/* For a test's own set-up code: fails the test with the expression and errno. */
#define CHECK_SYSCALL(condition)                                                                             \
        ((condition) ? (void)0 : fail_test("%s:%d: %s: %m", __FILE__, __LINE__, #condition))
