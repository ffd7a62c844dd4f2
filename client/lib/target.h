#pragma once

#include <mcpool.h>

#include "common/spec.h"

/* A server specification, with the protocol version and capabilities that the client declares to it. */
struct mcpool_target {
        struct spec *spec;
        struct buffer version;      /* a JSON string */
        struct buffer capabilities; /* a JSON object, on one line */
        bool is_modern;
        bool is_resolved;
        uint64_t generation; /* identifies the resolved spec in this process; 0 before the first checkout */
};

/* Functions that return int return an enum mcpool_status, and set mcpool_error() on failure. */

/* The new target names no server, and has no process context until target_inherit(). */
[[nodiscard]] int target_new(struct mcpool_target **out);
[[nodiscard]] int target_inherit(struct mcpool_target *target);

/* Finds the executable and validates the options, unless the target is unchanged since the last call. */
[[nodiscard]] int target_resolve(struct mcpool_target *target);

/* For a caller that has run spec_resolve() and spec_check() itself. */
static inline void target_mark_resolved(struct mcpool_target *target) {
        target->is_resolved = true;
        target->generation = 0;
}

/* Sets `*out` to a pidfd of the scope owner, or to -1 if the target has none. */
[[nodiscard]] int target_open_owner(const struct mcpool_target *target, int *out);

/* Records a checkout. Returns the key under which to cache its channel, or 0 for no caching. */
uint64_t target_get_cache_key(struct mcpool_target *target);
