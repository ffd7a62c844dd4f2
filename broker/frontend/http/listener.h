#pragma once

#include "broker/config/config.h"
#include "broker/proxy/proxy.h"
#include "common/segment.h"

/* The HTTP listener. It runs on worker KEY_NAMED_WORKER; call these functions on the main thread. */
struct listener;

struct listener_settings {
        const char *address; /* ADDR:PORT */
        const char *token_file;
        bool no_auth;
        struct string_list allowed_hosts;
        struct string_list allowed_origins;
};

/* These return 0, or -errno with the reason appended to `error_message`. */
[[nodiscard]] int listener_check_settings(const struct listener_settings *settings,
                                          struct buffer *error_message);

/* Before the workers start, with settings that have passed that check. */
[[nodiscard]] int listener_new(struct listener **out, const struct listener_settings *settings,
                               struct router *router, struct config *config, const struct segment *segment,
                               struct buffer *error_message);

/* After a reload of the config. Also reads the token file again. */
[[nodiscard]] int listener_reload(struct listener *listener, struct buffer *error_message);

void listener_stop(struct listener *listener);             /* stops accepting; before ADMIN_STOP */
struct listener *listener_free(struct listener *listener); /* after the workers have ended */
