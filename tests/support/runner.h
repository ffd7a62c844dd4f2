#pragma once

#include <criterion/criterion.h>

/* The environment variable with the directory of a run's sandboxes, which the runner creates and removes. */
#define RUN_DIRECTORY_VARIABLE "MCPOOL_TEST_DIRECTORY"

/* Returns the common prefix of the paths of the sandboxes of `test`. */
const char *get_sandbox_prefix(const struct criterion_test *test);
