#pragma once

#include "common/spec.h"

/*
 * Detects a server that runs itself through mcpool, which would start processes without limit. A nested
 * client appends a hash of its command to MCPOOL_NESTED in its server's environment. The outermost client
 * does not, because its server must see the same environment as without mcpool.
 *
 * Both functions return 0, or an exit status after printing an error.
 */

[[nodiscard]] int recursion_guard_check(struct spec *spec, const char *socket_path);

/* Appends the hash even in the outermost client. Needed before exec, where no keeper reveals the nesting. */
[[nodiscard]] int recursion_guard_mark(struct spec *spec);
