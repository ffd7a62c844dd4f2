#include "client/cli/segment_map.h"

#include <sys/mman.h>

#include "common/error.h"

/* The fields that start the segment in every version. */
struct segment_header {
        uint64_t magic;
        uint32_t version;
        uint32_t broker_pid;
};

/* A killed broker leaves a stale path, and its pid may have been reused. So the path is opened only if it is
 * a regular file, and accepted only if that has a segment header with the same pid. */
static int map_path(const struct segment **out, const char *path) {
        struct segment_header header;
        struct stat status;

        if (!span_starts_with(span_from_string(path), SPAN("/proc/")))
                return -ESRCH;
        if (stat(path, &status) < 0)
                return -errno;
        if (!S_ISREG(status.st_mode))
                return -ESRCH;

        CLEANUP(fd_closep) int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
        if (fd < 0 || fstat(fd, &status) < 0)
                return -errno;
        if (pread(fd, &header, sizeof(header), 0) != sizeof(header) || header.magic != SEGMENT_MAGIC)
                return -ESRCH;
        if (header.version != SEGMENT_VERSION || status.st_size < (off_t)sizeof(struct segment))
                return -EPROTO;
        if (header.broker_pid != strtoul(path + strlen("/proc/"), nullptr, 10))
                return -ESRCH;

        const void *memory = mmap(nullptr, sizeof(struct segment), PROT_READ, MAP_SHARED, fd, 0);
        if (memory == MAP_FAILED)
                return -errno;
        *out = memory;
        return 0;
}

int segment_map(const struct segment **out, const struct endpoint *endpoint, struct buffer *error_message) {
        CLEANUP(fd_closep) int fd = endpoint_open(endpoint, ENDPOINT_SEGMENT, O_RDONLY);
        const char *socket_path = endpoint->address.sun_path;
        char path[64] = "";
        int r = fd;

        if (fd >= 0)
                r = read(fd, path, sizeof(path) - 1) < 0 ? -errno : 0;
        path[strcspn(path, "\n")] = '\0';
        r = r ?: map_path(out, path);
        if (r == -ENOENT || r == -ESRCH)
                return error_format(error_message, -ESRCH, "no broker is running at %s", socket_path);
        if (r == -EPROTO)
                buffer_printf(
                        error_message,
                        "the broker at %s is from another release; stop it, or use that release's mcpool",
                        socket_path);
        else if (r < 0)
                buffer_printf(error_message, "cannot map the segment for %s: %s", socket_path, strerror(-r));
        return r;
}

void segment_unmapp(const struct segment **segment) {
        if (*segment)
                munmap((void *)*segment, sizeof(**segment));
}

bool segment_read_snapshot(struct snapshot *snapshot, const char *socket_path) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        CLEANUP(segment_unmapp) const struct segment *segment = nullptr;
        struct endpoint endpoint;

        return endpoint_init(&endpoint, socket_path, &error_message) == 0 &&
               segment_map(&segment, &endpoint, &error_message) == 0 && snapshot_take(snapshot, segment) == 0;
}
