#include "tests/e2e/transparency/observation.h"

#include <fcntl.h>

#include "tests/fixtures/probe/report.h"
#include "tests/support/assertions.h"

constexpr size_t EXCERPT_MARGIN = 160;

static const char *const file_names[OUTPUT_FILE_COUNT] = {
        [FILE_SERVER_CONTEXT] = SERVER_CONTEXT,
        [FILE_SERVER_INPUT] = SERVER_INPUT,
        [FILE_HOST_OUTPUT] = HOST_OUTPUT,
        [FILE_HOST_ERROR_OUTPUT] = HOST_ERROR_OUTPUT,
        [FILE_SERVER_REPORT] = SERVER_REPORT,
        [FILE_HOST_REPORT] = HOST_REPORT,
        [FILE_RESTARTED_SERVER_CONTEXT] = RESTARTED_SERVER_CONTEXT,
};

static struct span read_binary_file(const char *path) {
        CLEANUP(fd_closep) int fd = open(path, O_RDONLY | O_CLOEXEC);
        struct stat status;

        if (fd < 0)
                return SPAN_NONE;
        CHECK_SYSCALL(fstat(fd, &status) == 0);
        char *data = track_allocation(calloc((size_t)status.st_size + 1, 1));
        CHECK_SYSCALL(read(fd, data, (size_t)status.st_size) == status.st_size);
        return (struct span){ data, (size_t)status.st_size };
}

struct observation observation_load(const char *directory) {
        struct observation observation;

        for (int i = 0; i < OUTPUT_FILE_COUNT; i++)
                observation.files[i] = read_binary_file(format_string("%s/%s", directory, file_names[i]));
        return observation;
}

static const char *find_value(struct span report, const char *key) {
        const char *prefix = format_string("\n%s: ", key), *match;

        if (span_starts_with(report, span_from_string(prefix + 1)))
                return report.data + strlen(prefix + 1);
        match = strstr(report.data, prefix);
        return match ? match + strlen(prefix) : nullptr;
}

const char *observation_get_value(struct span report, const char *key) {
        const char *value = find_value(report, key);

        return value ? format_string("%.*s", (int)strcspn(value, "\n"), value) : nullptr;
}

void observation_set_value(struct span *report, const char *key, const char *value) {
        const char *old_value = find_value(*report, key);

        if (old_value)
                *report = span_from_string(format_string("%.*s%s%s", (int)(old_value - report->data),
                                                         report->data, value, strchrnul(old_value, '\n')));
}

const char *observation_get_error(const struct observation *observation) {
        return observation_get_value(observation->files[FILE_SERVER_CONTEXT], "error")
                       ?: observation_get_value(observation->files[FILE_SERVER_REPORT], "error")
                       ?: observation_get_value(observation->files[FILE_HOST_REPORT], "error");
}

const char *observation_format_excerpt(struct span bytes, size_t offset) {
        CLEANUP(buffer_deinit) struct buffer excerpt = {};
        size_t start = offset - MIN(offset, EXCERPT_MARGIN);

        buffer_append_printable(&excerpt, (struct span){ bytes.data + start, offset - start });
        buffer_append(&excerpt, SPAN(">>>"));
        buffer_append_printable(
                &excerpt, (struct span){ bytes.data + offset, MIN(bytes.size - offset, EXCERPT_MARGIN) });
        return format_string("(%zu bytes) %s", bytes.size, buffer_to_string(&excerpt));
}

const char *observation_find_difference(const struct observation *expected,
                                        const struct observation *actual) {
        for (int i = 0; i < OUTPUT_FILE_COUNT; i++) {
                struct span left = expected->files[i], right = actual->files[i];
                size_t offset = 0;

                if (span_equal(left, right))
                        continue;
                while (offset < MIN(left.size, right.size) && left.data[offset] == right.data[offset])
                        offset++;
                return format_string("%s differs at byte %zu\nexpected: %s\nactual:   %s", file_names[i],
                                     offset, observation_format_excerpt(left, offset),
                                     observation_format_excerpt(right, offset));
        }
        return nullptr;
}
