#include "tests/support/strings.h"

/* Keeps each allocation reachable, so that a leak checker reports only the leaks of the code under test. */
static struct tracked_allocation {
        struct tracked_allocation *next;
        void *allocation;
} *volatile tracked_allocations;

void *track_allocation(void *allocation) {
        struct tracked_allocation *entry = malloc(sizeof(*entry));

        INVARIANT(allocation && entry);
        *entry = (struct tracked_allocation){ tracked_allocations, allocation };
        tracked_allocations = entry;
        return allocation;
}

char *vformat_string(const char *format, va_list arguments) {
        char *text;

        return track_allocation(vasprintf(&text, format, arguments) < 0 ? nullptr : text);
}

char *format_string(const char *format, ...) {
        return FORMAT_ARGUMENTS(format);
}

char *repeat_string(const char *text, size_t times) {
        char *result = track_allocation(calloc(strlen(text) * times + 1, 1));

        for (char *end = result; times > 0; times--)
                end = stpcpy(end, text);
        return result;
}

char *replace_single_quotes(char *text) {
        for (char *quote = strchr(text, '\''); quote; quote = strchr(quote + 1, '\''))
                *quote = '"';
        return text;
}

int count_occurrences(const char *text, const char *part) {
        int count = 0;

        for (text = strstr(text, part); text; text = strstr(text + strlen(part), part))
                count++;
        return count;
}
