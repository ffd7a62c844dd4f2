#pragma once

#include "broker/teardown/teardown.h"

/* Runs the user's shell commands, --header-command and --on-stop, under a keeper. */

/* `error_message` is nullptr if the exit status was 0. `output` is stdout, truncated at about 64 KiB. */
typedef void (*command_callback)(void *context, const char *error_message, struct span output);

/* Runs `sh -c script` with the key's directory and environment, plus `variable` (NAME=VALUE, or nullptr). The
 * process tree is killed after `timeout`. Returns 0 or -errno; after 0, `on_done` runs once on `loop`. */
[[nodiscard]] int command_run(struct loop *loop, struct key *key, const char *script, const char *variable,
                              uint64_t timeout, command_callback on_done, void *context);

/* The teardown_handler for TEARDOWN_ON_STOP. */
void command_run_on_stop(struct teardown_attempt *attempt, struct loop *loop, struct key *key, struct span id,
                         uint64_t timeout);
