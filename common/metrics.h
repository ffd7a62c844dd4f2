#pragma once

#include "common/buffer.h"
#include "common/segment.h"

/* Pools with the same name share their series. Names beyond this limit are summed under "(other)". */
constexpr int METRICS_MAX_POOL_NAMES = 64;

/* Appends the segment's metrics in the Prometheus text format. Safe on a live, read-only segment. */
void metrics_write(const struct segment *segment, struct buffer *out);
