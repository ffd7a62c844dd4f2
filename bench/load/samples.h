#pragma once

#include "common/buffer.h"

/* A set of measured values, for percentiles. A zero-initialized struct is an empty set. */
struct samples {
        struct buffer values; /* doubles */
};

void samples_deinit(struct samples *samples);
void samples_add(struct samples *samples, double value);
void samples_add_elapsed(struct samples *samples, uint64_t start); /* adds the time since `start` */
size_t samples_get_count(const struct samples *samples);
double samples_get_percentile(struct samples *samples, unsigned percent); /* by nearest rank */

static inline double samples_get_median(struct samples *samples) {
        return samples_get_percentile(samples, 50);
}
