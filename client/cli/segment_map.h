#pragma once

#include "common/endpoint.h"
#include "common/snapshot.h"

/* Maps the shared segment of the endpoint's broker, read-only. Returns 0, or -errno with text appended to
 * `error_message`: -ESRCH if no broker runs there. */
[[nodiscard]] int segment_map(const struct segment **out, const struct endpoint *endpoint,
                              struct buffer *error_message);
void segment_unmapp(const struct segment **segment); /* accepts a pointer to nullptr */

/* Takes a snapshot of the broker at `socket_path`, which may be nullptr. Returns false on failure. */
[[nodiscard]] bool segment_read_snapshot(struct snapshot *snapshot, const char *socket_path);
