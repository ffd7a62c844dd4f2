#include "bench/load/samples.h"

#include "bench/wire/fail.h"

void samples_deinit(struct samples *samples) {
        buffer_deinit(&samples->values);
}

void samples_add(struct samples *samples, double value) {
        buffer_append(&samples->values, (struct span){ (const char *)&value, sizeof(value) });
}

void samples_add_elapsed(struct samples *samples, uint64_t start) {
        samples_add(samples, (double)(get_monotonic_time() - start));
}

size_t samples_get_count(const struct samples *samples) {
        return get_span_or_fail(&samples->values).size / sizeof(double);
}

static int compare_values(const void *left, const void *right) {
        double a = *(const double *)left, b = *(const double *)right;

        return (a > b) - (a < b);
}

double samples_get_percentile(struct samples *samples, unsigned percent) {
        double *values = (void *)samples->values.data;
        size_t count = samples_get_count(samples);

        INVARIANT(count > 0 && percent > 0 && percent <= 100);
        qsort(values, count, sizeof(*values), compare_values);
        return values[howmany(count * percent, 100) - 1];
}
