#pragma once

#include <sys/resource.h>

#include "common/options.h"
#include "common/process_settings.h"

constexpr int SPEC_LIMIT_COUNT = 16; /* RLIMIT_CPU to RLIMIT_RTTIME */

/* A client's specification of a server. Exactly one of `executable`, `url` and `server` is set. */
struct spec {
        char *executable;             /* absolute; symlinks are not followed */
        struct string_list arguments; /* from argv[0] */
        char *url;
        struct string_list headers; /* "Name: value" */
        char *server;               /* a name in the broker's config file */

        /* What a child of the client would inherit. */
        struct string_list environment;
        char *directory;
        uint64_t directory_inode; /* distinguishes a directory from one recreated at the same path */
        uint32_t umask;
        int32_t nice;
        struct rlimit limits[SPEC_LIMIT_COUNT];
        struct process_settings settings;

        struct options options;
};

[[nodiscard]] int spec_new(struct spec **out);
[[nodiscard]] int spec_copy(struct spec **out, const struct spec *spec);
struct spec *spec_free(struct spec *spec); /* accepts and returns nullptr */

/* Copies the directory, environment, umask, nice value, limits and settings of the caller. Thread-safe.
 * `directory_name` replaces getcwd(), for a directory that has no path. These return 0 or -errno. */
[[nodiscard]] int spec_inherit(struct spec *spec);
[[nodiscard]] int spec_inherit_as(struct spec *spec, const char *directory_name);

/* These return 0, or -errno with a description appended to `error_message`. It never contains a secret. A
 * relative `directory` is resolved against `spec->directory`. */
[[nodiscard]] int spec_set_directory(struct spec *spec, const char *directory, struct buffer *error_message);
[[nodiscard]] int spec_add_header(struct spec *spec, struct span header, struct buffer *error_message);
[[nodiscard]] int spec_check(const struct spec *spec, struct buffer *error_message);

/* Likewise. Using the spec's directory and PATH, sets `executable` from argv[0] as execvp() would, sets
 * `directory_inode`, and makes the path of the CA file absolute. */
[[nodiscard]] int spec_resolve(struct spec *spec, struct buffer *error_message);

static inline void spec_freep(struct spec **spec) {
        spec_free(*spec);
}
