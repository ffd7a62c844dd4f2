#pragma once

#include "common/buffer.h"
#include "common/string_list.h"

/* Expands variables in config values, and parses .env files. Errors are -errno, with `error_message`. */

struct variables {
        const struct string_list *environment;        /* the broker's */
        const struct string_list *server_environment; /* for names that `environment` lacks */
        const char *workspace;
        bool expands_unbraced_names; /* $NAME, if it is set */
        bool keeps_server_variables; /* a name that only `server_environment` has is not expanded */
};

/* Appends `text` with its variables expanded. A form that no host supports, such as ${NAME%.c}, is copied. */
[[nodiscard]] int variables_expand(const struct variables *variables, const char *text, struct buffer *out,
                                   struct buffer *error_message);

/* Sets the variables of the .env file `text` in `environment`. `path` is for the error message. */
[[nodiscard]] int variables_parse_file(struct string_list *environment, const char *path, const char *text,
                                       struct buffer *error_message);
