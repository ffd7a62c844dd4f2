#pragma once

#include "common/span.h"

/* The files that probe_host and probe_server write in one run, in the order of comparison. */
enum output_file {
        FILE_SERVER_CONTEXT,
        FILE_SERVER_INPUT,
        FILE_HOST_OUTPUT,
        FILE_HOST_ERROR_OUTPUT,
        FILE_SERVER_REPORT,
        FILE_HOST_REPORT,
        FILE_RESTARTED_SERVER_CONTEXT,
        OUTPUT_FILE_COUNT,
};

struct observation {
        struct span files[OUTPUT_FILE_COUNT]; /* NUL-terminated */
};

struct observation observation_load(const char *directory);

/* Returns the value of the first "key: value" line in `report`, or nullptr. */
const char *observation_get_value(struct span report, const char *key);

/* Replaces that value. Does nothing if there is no such line. */
void observation_set_value(struct span *report, const char *key, const char *value);

/* Returns the error that either fixture reported, or nullptr. */
const char *observation_get_error(const struct observation *observation);

/* Returns the printable text around `offset`, which is marked with ">>>". */
const char *observation_format_excerpt(struct span bytes, size_t offset);

/* Describes the first differing byte, or returns nullptr if there is none. */
const char *observation_find_difference(const struct observation *expected, const struct observation *actual);
