#pragma once

#include "common/spec.h"

/* The named servers of the config file. An entry overrides the directory, environment and umask of `base`,
 * which describes the broker at startup. On failure, these functions append to `error_message`. */
struct config;

/* `path` is nullptr for no named servers. `socket` is this broker's, and is used to detect recursion. */
[[nodiscard]] int config_new(struct config **out, const char *path, const struct spec *base,
                             const char *socket, struct buffer *error_message);
struct config *config_free(struct config *config);

/* Main thread only. Adds the names of modified and removed servers to `changed`. Keeps all on failure. */
[[nodiscard]] int config_reload(struct config *config, struct string_list *changed,
                                struct buffer *error_message);

/* Any thread. Builds the spec of server `name`. Returns 0, -ENOENT for an unknown or disabled name, or
 * another -errno. `client` is nullptr, or a local client's spec, whose limits, settings and options apply. */
[[nodiscard]] int config_resolve(struct config *config, const char *name, const struct spec *client,
                                 struct spec **out, struct buffer *error_message);
