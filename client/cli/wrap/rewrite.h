#pragma once

#include "client/cli/wrap/patch.h"

/* The edits that wrapping or unwrapping makes to a host's config file. */
struct rewrite {
        const char *shim; /* the path of mcpool to insert; nullptr to unwrap */

        struct patch patch;
        struct buffer redacted_source; /* the source with possible secrets masked, for patch_format_diff() */
        struct buffer warnings;        /* one line for each skipped server or lost option */
        size_t stdio_count;            /* servers that have a command */
        size_t wrapped_count;          /* those that were already wrapped */
        size_t changed_count;
        bool is_out_of_memory;
        struct buffer quoted_shim; /* as a JSON string, which is also a valid TOML string */
};

/* `rewrite` must be zero except for `shim`. Returns 0, or -errno with text appended to `error_message`. */
[[nodiscard]] int rewrite_plan(struct rewrite *rewrite, const struct document *document,
                               struct buffer *error_message);
void rewrite_deinit(struct rewrite *rewrite);
