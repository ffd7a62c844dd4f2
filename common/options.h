#pragma once

#include "common/buffer.h"
#include "common/string_list.h"

enum pool_mode {
        MODE_PRIVATE,
        MODE_REUSE,
        MODE_SHARED,
        MODE_SERIAL,
};

enum pool_option {
        OPTION_MODE,
        OPTION_TENANT,
        OPTION_SCOPE,
        OPTION_SCOPE_OWNER,
        OPTION_MAX,
        OPTION_SPARES,
        OPTION_IDLE_TIMEOUT,
        OPTION_WAIT_TIMEOUT,
        OPTION_CALL_TIMEOUT,
        OPTION_DRAIN_TIMEOUT,
        OPTION_MAX_LIFETIME,
        OPTION_PARK_AFTER,
        OPTION_EAGER,
        OPTION_KEEP_ENV,
        OPTION_KEEP_DETACHED,
        OPTION_ON_STOP,
        OPTION_HEADER_COMMAND,
        OPTION_CA_FILE,
        OPTION_KEEP_REMOTE_SESSIONS,
        OPTION_COUNT,
};

/* The pool options. The command line, config file, library and control frames all set them by name. */
struct options {
        uint32_t explicit_mask; /* a bit for each enum pool_option that was set */
        enum pool_mode mode;
        uint32_t scope_owner;
        uint32_t max; /* 0 until set: see options_get_max() */
        uint32_t spares;
        uint64_t idle_timeout; /* durations may be TIMEOUT_INFINITE, spelled "none" */
        uint64_t wait_timeout;
        uint64_t call_timeout;
        uint64_t drain_timeout;
        uint64_t max_lifetime;
        uint64_t park_after;
        bool eager;
        bool keep_detached;
        bool keep_remote_sessions;
        char *tenant; /* strings are owned, and nullptr until set */
        char *scope;
        char *on_stop;
        char *header_command;
        char *ca_file;
        struct string_list keep_env; /* each options_set() adds comma-separated names */
};

void options_init(struct options *options); /* the defaults */
void options_deinit(struct options *options);

/* The option called `name`, as "idle-timeout" or "idleTimeout"; -1 if there is none. */
int option_find(struct span name);
const char *option_get_name(enum pool_option option);
bool option_is_flag(enum pool_option option); /* "true" or "false"; no value on a command line */

/* These return 0, -ENOMEM, or -EINVAL with a description appended to `error_message`. */
[[nodiscard]] int options_set(struct options *options, enum pool_option option, struct span value,
                              struct buffer *error_message);
[[nodiscard]] int options_check(const struct options *options, struct buffer *error_message);
[[nodiscard]] int duration_parse(struct span text, uint64_t *out, struct buffer *error_message);

/* Appends the option's value in the format that options_set() parses. */
void options_format(const struct options *options, enum pool_option option, struct buffer *out);

/* Copies each option that is explicitly set in `overrides`. Returns 0 or -ENOMEM. */
[[nodiscard]] int options_overlay(struct options *options, const struct options *overrides);
uint32_t options_get_max(const struct options *options); /* with the mode's default; UINT32_MAX for none */
const char *mode_get_name(enum pool_mode mode);

static inline bool options_is_set(const struct options *options, enum pool_option option) {
        return options->explicit_mask & (1U << option);
}

/* Whether the server process serves exactly one connection. */
static inline bool options_is_dedicated(const struct options *options) {
        return options->mode == MODE_PRIVATE && !options->scope && options->spares == 0;
}

/* Whether a server that has served only `initialize` and lists may be stopped, and those results cached. */
static inline bool options_allow_parking(const struct options *options) {
        return options->mode == MODE_PRIVATE && !options->scope && options->park_after != TIMEOUT_INFINITE &&
               !options->eager;
}
