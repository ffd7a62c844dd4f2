#include "client/cli/monitor/format.h"

#include <inttypes.h>
#include <stdarg.h>

constexpr uint64_t GIB = 1024 * MIB;

struct formatted_value format_value(const char *format, ...) {
        struct formatted_value value;
        va_list arguments;

        va_start(arguments, format);
        vsnprintf(value.text, sizeof(value.text), format, arguments);
        va_end(arguments);
        return value;
}

struct formatted_value format_count(uint64_t count) {
        return format_value("%" PRIu64, count);
}

static struct formatted_value format_scaled(double value, double scale, const char *unit) {
        return format_value("%.*f%s", value / scale < 99.95 ? 1 : 0, value / scale, unit);
}

struct formatted_value format_bytes(uint64_t bytes) {
        if (bytes == 0)
                return format_value("0");
        if (bytes < MIB)
                return format_value("%uKiB", (unsigned)howmany(bytes, KIB));
        return bytes < GIB ? format_scaled((double)bytes, MIB, "MiB")
                           : format_scaled((double)bytes, GIB, "GiB");
}

struct formatted_value format_age(uint64_t duration) {
        unsigned seconds = (unsigned)(duration / SECOND);
        unsigned minutes = seconds / 60;
        unsigned hours = minutes / 60;

        if (minutes == 0)
                return format_value("%us", seconds);
        if (hours == 0)
                return format_value("%um%02us", minutes, seconds % 60);
        if (hours < 24)
                return format_value("%uh%02um", hours, minutes % 60);
        return format_value("%ud%02uh", hours / 24, hours % 24);
}

struct formatted_value format_latency(uint64_t duration) {
        if (duration == 0)
                return format_value("-");
        if (duration == TIMEOUT_INFINITE)
                return format_value(">1m");
        if (duration < MILLISECOND)
                return format_value("%uus", (unsigned)(duration / MICROSECOND));
        return duration < SECOND ? format_scaled((double)duration, MILLISECOND, "ms")
                                 : format_scaled((double)duration, SECOND, "s");
}

struct formatted_value format_rate(double per_second) {
        return per_second < 10000 ? format_scaled(per_second, 1, "") : format_scaled(per_second, 1000, "k");
}

struct formatted_value format_pid(uint32_t pid) {
        return pid ? format_value("%u", pid) : format_value("-");
}
