#pragma once

#include "common/endpoint.h"

/* This process's flock on ENDPOINT_LOCK. Only its holder may unlink or replace the endpoint's files. */

/* Main thread only. Locks the file that is currently at the lock's path, unless it is already held. Returns
 * 0, -EBUSY if another broker holds it, -EAGAIN if the attempt must be repeated, or another -errno. */
[[nodiscard]] int endpoint_lock_acquire(const struct endpoint *endpoint);
void endpoint_lock_release(void);

/* Any thread. True if the locked file has been removed or replaced since endpoint_lock_acquire(). */
bool endpoint_lock_is_lost(void);
