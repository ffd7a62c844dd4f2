#pragma once

/*
 * The headers that an end-to-end test needs. A helper fails the test on error, so its result needs no check.
 * The memory that it returns is valid until the test ends, and is never freed.
 */

#include "common/protocol.h"
#include "tests/support/assertions.h"
#include "tests/support/daemon.h"
#include "tests/support/host.h"
#include "tests/support/library.h"
#include "tests/support/mock_log.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"
