#include "bench/load/report.h"

#include <errno.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/utsname.h>

#include "bench/wire/fail.h"

#define CLEAR_LINE "\r\033[K"
#define ROW_FORMAT "  %-64s %10s %10s %7s  %-10s %s%s%s%s\n"
#define DIRECT "direct"

/* The results file has "# NAME<tab>VALUE" lines of metadata, this header, and one row per measurement. */
#define COLUMNS                                                                                              \
        "scenario\tfigure\tunit\tvalue\tbaseline\ttarget_ratio\tagainst\t"                                   \
        "value_text\tbaseline_text\tratio_text\ttarget_text\tverdict\n"

struct totals {
        unsigned met_count;
        unsigned missed_count;
};

static FILE *results;
static const char *results_path, *scenario;
static struct totals *totals; /* shared with the scenarios' processes */
static uint64_t started_at;

const char *format_count(unsigned count, const char *noun) {
        const char *plural = count == 1 ? "" : "s";

        return count < 1000 ? format_string("%u %s%s", count, noun, plural)
                            : format_string("%u,%03u %s%s", count / 1000, count % 1000, noun, plural);
}

static const char *format_value(enum unit unit, double value) {
        static const char *const suffixes[][4] = {
                [UNIT_TIME] = { " ns", " us", " ms", " s" },
                [UNIT_BYTES] = { " B", " kB", " MB", " GB" },
                [UNIT_RATE] = { "/s", " k/s", " M/s", " G/s" },
        };
        size_t step = 0;

        if (unit == UNIT_COUNT)
                return format_string("%.0f", value);
        for (; step + 1 < ARRAY_SIZE(suffixes[0]) && value >= 999.5; step++)
                value /= 1000;
        return format_string("%.3g%s", value, suffixes[unit][step]);
}

/* Formats a ratio of 0.25 or less as a fraction, except for a rate. */
static const char *format_ratio(enum unit unit, double ratio) {
        if (unit != UNIT_RATE && ratio > 0 && ratio <= 0.25)
                return format_string(ratio > 0.01 ? "1/%.3g" : "1/%.0f", 1 / ratio);
        return format_string(ratio < 100 ? "%.3gx" : "%.0fx", ratio);
}

static const char *format_target(const struct measurement *measurement) {
        const char *bound = measurement->unit == UNIT_RATE ? ">=" : "<=";

        if (measurement->has_limit)
                return format_string("%s %s", bound, format_value(measurement->unit, measurement->limit));
        if (measurement->target_ratio > 0)
                return format_string("%s %s", bound,
                                     format_ratio(measurement->unit, measurement->target_ratio));
        return "";
}

static const char *evaluate_target(const struct measurement *measurement) {
        double limit = measurement->has_limit ? measurement->limit
                                              : measurement->target_ratio * measurement->baseline;
        bool is_met =
                measurement->unit == UNIT_RATE ? measurement->value >= limit : measurement->value <= limit;

        if (!measurement->has_limit && measurement->target_ratio == 0)
                return "";
        totals->met_count += is_met;
        totals->missed_count += !is_met;
        return is_met ? "met" : "MISSED";
}

/* Buffered output would be duplicated when the runner forks. */
static void flush_output(void) {
        if (fflush(nullptr) != 0)
                fail("cannot write the results: %s", strerror(errno));
}

void report_progress(const char *format, ...) {
        va_list arguments;

        if (!isatty(STDERR_FILENO))
                return;
        fputs(CLEAR_LINE "  ", stderr);
        va_start(arguments, format);
        vfprintf(stderr, format, arguments);
        va_end(arguments);
        fputs("\r", stderr);
}

static void clear_progress(void) {
        if (isatty(STDERR_FILENO))
                fputs(CLEAR_LINE, stderr);
}

void report_measurement(struct measurement measurement) {
        static const char *const units[] = {
                [UNIT_TIME] = "ns",
                [UNIT_BYTES] = "bytes",
                [UNIT_RATE] = "1/s",
                [UNIT_COUNT] = "count",
        };
        bool is_compared = measurement.baseline > 0;
        const char *baseline_label = !is_compared ? "" : measurement.baseline_label ?: DIRECT;
        const char *value = format_value(measurement.unit, measurement.value);
        const char *baseline = is_compared ? format_value(measurement.unit, measurement.baseline) : "";
        const char *ratio =
                is_compared ? format_ratio(measurement.unit, measurement.value / measurement.baseline) : "";
        const char *target = format_target(&measurement), *target_result = evaluate_target(&measurement);
        bool shows_baseline_label = is_compared && strcmp(baseline_label, DIRECT) != 0;

        clear_progress();
        printf(ROW_FORMAT, measurement.label, value, baseline, ratio, target, target_result,
               shows_baseline_label ? " (against " : "", shows_baseline_label ? baseline_label : "",
               shows_baseline_label ? ")" : "");
        fprintf(results, "%s\t%s\t%s\t%.1f\t%.1f\t%g\t%s\t%s\t%s\t%s\t%s\t%s\n", scenario, measurement.label,
                units[measurement.unit], measurement.value, measurement.baseline, measurement.target_ratio,
                baseline_label, value, baseline, ratio, target, target_result);
        flush_output();
}

void report_medians(const char *label, struct samples *times, struct samples *direct_times,
                    double target_ratio) {
        report_measurement((struct measurement){
                .label = label,
                .value = samples_get_median(times),
                .baseline = samples_get_median(direct_times),
                .target_ratio = target_ratio,
        });
}

static const char *read_cpu_model(void) {
        FILE *file = fopen("/proc/cpuinfo", "re");
        char line[256], name[sizeof(line)] = "unknown processor";

        if (file) {
                while (fgets(line, sizeof(line), file) && sscanf(line, "model name : %255[^\n]", name) != 1)
                        continue;
                fclose(file);
        }
        return format_string("%s", name);
}

static void write_run_metadata(void) {
        time_t now = time(nullptr);
        struct utsname system;
        cpu_set_t cpus;
        double load = 0;
        char date[16];
        struct tm calendar_time;

        CHECK_SYSCALL(uname(&system));
        CHECK_SYSCALL(sched_getaffinity(0, sizeof(cpus), &cpus));
        CHECK_SYSCALL(getloadavg(&load, 1));
        strftime(date, sizeof(date), "%F", gmtime_r(&now, &calendar_time));
        fprintf(results, "# version\t" MCPOOL_VERSION "\n# date\t%s\n# load\t%.2f\n", date, load);
        fprintf(results, "# machine\t%d cores of %s, Linux %s on %s\n", CPU_COUNT(&cpus), read_cpu_model(),
                system.release, system.machine);
        if (load > CPU_COUNT(&cpus) / 2.0)
                printf("The load average is %.1f: the measurements will be noisy.\n", load);
}

void report_open(const char *path) {
        totals = mmap(nullptr, sizeof(*totals), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        results = fopen(path, "we");
        if (totals == MAP_FAILED || !results)
                fail("cannot open %s: %s", path, strerror(errno));
        results_path = path;
        started_at = get_monotonic_time();
        write_run_metadata();
        fputs(COLUMNS, results);
        printf(ROW_FORMAT, "", "value", DIRECT, "ratio", "target", "", "", "", "");
        flush_output();
}

static unsigned get_elapsed_seconds(void) {
        return (unsigned)((get_monotonic_time() - started_at) / SECOND);
}

void report_begin_scenario(const char *name, const char *title, size_t number, size_t scenario_count) {
        scenario = name;
        clear_progress();
        printf("[%zu/%zu, %u s] %s: %s\n", number, scenario_count, get_elapsed_seconds(), name, title);
        flush_output();
}

void report_close(bool is_complete, size_t failed_count) {
        clear_progress();
        fprintf(results, "# complete\t%s\n", is_complete ? "yes" : "no");
        printf("%u targets met, %u missed, %zu scenarios failed, in %u s. The results are in %s\n",
               totals->met_count, totals->missed_count, failed_count, get_elapsed_seconds(), results_path);
        flush_output();
}
