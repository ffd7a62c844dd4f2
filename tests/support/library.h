#pragma once

/* Shortcuts for tests that use libmcpool. */

#include <mcpool.h>

#include "tests/support/sandbox.h"

constexpr int WAIT_TIMEOUT_MS = WAIT_TIMEOUT / MILLISECOND;

#define ASSERT_OK(call)                                                                                      \
        ((call) == MCPOOL_OK ? (void)0 : fail_test("%s:%d: %s", __FILE__, __LINE__, mcpool_error()))

/*
 * Checks out `target`, calls `tool` and returns the lease. Returns the call's result. In `arguments`, each '
 * is replaced by ".
 */
json_object *library_checkout_and_call(struct mcpool *pool, struct mcpool_target *target, const char *tool,
                                       const char *arguments);

/* The same on a new connection, like `mcpool call` but without the cost of starting a process. */
json_object *library_call_once(struct mcpool_target *target, const char *tool);
