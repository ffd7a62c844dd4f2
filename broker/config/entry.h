#pragma once

#include "common/host_file.h"
#include "common/spec.h"

/* Converts one server entry of a config file to a spec. */

/* The same for all entries of a file. */
struct entry_context {
        const struct spec *base;
        const char *socket;
        const char *workspace; /* the directory of the project that contains the file */
};

/* The entry is valid, but needs a feature of its host, or a variable or file that is missing. */
constexpr int ENTRY_E_UNAVAILABLE = 1;

/* Does not resolve the executable. Returns 0, ENTRY_E_UNAVAILABLE, or -errno for an invalid entry. Unless it
 * returns 0, it appends the line number and the error to `error_message`. */
[[nodiscard]] int entry_to_spec(const struct entry_context *context, const struct host_server *server,
                                struct spec **out, struct buffer *error_message);
