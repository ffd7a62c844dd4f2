#pragma once

/* Prints measurements, and writes them to the results file that render.py reads. */

#include "bench/load/samples.h"

constexpr double NO_TARGET = 0.0;

/* Higher is better for UNIT_RATE, and lower for the other units. */
enum unit {
        UNIT_TIME, /* nanoseconds */
        UNIT_BYTES,
        UNIT_RATE, /* per second */
        UNIT_COUNT,
};

struct measurement {
        const char *label;
        enum unit unit;
        double value;
        double baseline;            /* 0 if there is nothing to compare with */
        const char *baseline_label; /* nullptr for "direct" */

        double target_ratio; /* of value to baseline, or NO_TARGET */
        bool has_limit;      /* `limit` is an absolute target that replaces `target_ratio` */
        double limit;
};

/* Called by the runner. Scenarios inherit the open file and the totals. */
void report_open(const char *path);
void report_begin_scenario(const char *name, const char *title, size_t number, size_t scenario_count);
void report_close(bool is_complete, size_t failed_count);

/* Prints `measurement`, and appends it to the results file. */
void report_measurement(struct measurement measurement);
void report_medians(const char *label, struct samples *times, struct samples *direct_times,
                    double target_ratio);

/* Prints a transient status line if stderr is a terminal. */
void report_progress(const char *format, ...) PRINTF_LIKE(1);

const char *format_count(unsigned count, const char *noun); /* "1 key", "10,000 keys" */
