#pragma once

#include "broker/base/loop.h"
#include "broker/key/key.h"
#include "common/keeper.h"

/* The thread that starts keepers and reaps them. It limits concurrent starts: an unlimited burst outlasts its
 * clients' timeouts, and concurrent first starts of one command may corrupt the package that they install. */

[[nodiscard]] int spawner_start(struct buffer *error_message); /* SIGCHLD must be blocked in every thread */
void spawner_stop(void);

struct launch_result {
        int error; /* errno; ECANCELED if launch_release() was called while the launch was queued */
        pid_t keeper_pid;
        pid_t server_pid;         /* 0 if the keeper reports it later */
        bool is_first_start;      /* no earlier start of this command is known to have become ready */
        int fds[LAUNCH_FD_COUNT]; /* the broker's ends, non-blocking; the callback owns them */
};

typedef void (*launch_callback)(void *context, const struct launch_result *result);

struct launch_request {
        struct loop *loop; /* runs the callback */
        const struct spec *spec;
        const struct digest *command; /* groups the starts that are limited together; nullptr for no limit */
};

struct launch;

/* Queues the start of a keeper. Returns 0 or -errno; after 0, `on_launched` runs exactly once. */
[[nodiscard]] int launch_new(struct launch **out, const struct launch_request *request,
                             launch_callback on_launched, void *context);

/* Frees the start slot, once the server is ready or never will be. Accepts and returns nullptr. */
struct launch *launch_release(struct launch *launch, bool is_ready);
