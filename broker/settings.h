#pragma once

#include "broker/frontend/http/listener.h"
#include "common/endpoint.h"

/* The command line of mcpoold, parsed and validated. */
struct settings {
        const char *socket;
        const char *config;
        unsigned thread_count;
        unsigned max_sessions;
        uint64_t exit_when_idle;
        int ready_fd;
        struct listener_settings listener;
};

constexpr int SETTINGS_E_DONE = 1; /* the help or the version has been printed */

/* Returns 0, SETTINGS_E_DONE, or -errno with text appended to `error_message`. */
[[nodiscard]] int settings_parse(struct settings *settings, int argc, char **argv,
                                 struct buffer *error_message);
void settings_deinit(struct settings *settings);

/* Checks that the config and token files parse and that --listen can be bound. Returns 0 or -errno. */
[[nodiscard]] int settings_check_resources(const struct settings *settings, const struct endpoint *endpoint,
                                           struct buffer *error_message);

static inline bool settings_are_configured(const struct settings *settings) {
        return settings->config || settings->listener.address;
}

/* Whether this is the command line with which clients start a broker. */
static inline bool settings_are_autostart(const struct settings *settings) {
        return settings->exit_when_idle != TIMEOUT_INFINITE && !settings_are_configured(settings);
}
