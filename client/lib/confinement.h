#pragma once

#include "common/buffer.h"

/*
 * A server inherits the broker's confinement, so a client may only use a broker with equal confinement.
 * Returns 0 if the process `broker_pid` is confined like the calling thread, -ESRCH if it has exited, or
 * -EPERM. On failure, `error_message` names the attribute that differs or is unreadable.
 */
[[nodiscard]] int confinement_compare(pid_t broker_pid, struct buffer *error_message);

/* Compares only ids, groups, bounding set, no_new_privs and seccomp. These are readable even for a service
 * manager that holds capabilities, and its services inherit them. */
[[nodiscard]] int confinement_compare_credentials(pid_t pid, struct buffer *error_message);
