#include "common/endpoint.h"

#include <sys/socket.h>

#include "common/error.h"

constexpr mode_t PRIVATE_DIRECTORY_MODE = 0700;
constexpr mode_t PRIVATE_FILE_MODE = 0600;

int endpoint_init(struct endpoint *endpoint, const char *path, struct buffer *error_message) {
        CLEANUP(freep) char *directory = nullptr;
        const char *variable = getenv("MCPOOL_SOCKET");
        struct endpoint_path default_path;
        char *out = endpoint->address.sun_path;
        size_t capacity = sizeof(endpoint->address.sun_path);

        snprintf(default_path.text, sizeof(default_path.text), "/tmp/mcpool-%u/socket", geteuid());
        if (!path)
                path = variable && *variable ? variable : default_path.text;
        if (!*path || path[strlen(path) - 1] == '/')
                return error_format(error_message, -EINVAL, "the socket's path must name a file");
        if (path[0] != '/') {
                directory = getcwd(nullptr, 0);
                if (!directory)
                        return error_format_errno(error_message, "cannot resolve the socket's relative path");
        }

        *endpoint = (struct endpoint){ .address.sun_family = AF_UNIX };
        int size = snprintf(out, capacity, "%s%s%s", directory ?: "", directory && directory[1] ? "/" : "",
                            path);
        if ((size_t)size >= capacity)
                return error_format(error_message, -ENAMETOOLONG,
                                    "the socket's path is %d bytes long, and Linux allows %zu", size,
                                    capacity - 1);
        endpoint->is_default = strcmp(out, default_path.text) == 0;
        return 0;
}

int endpoint_prepare(const struct endpoint *endpoint, struct buffer *error_message) {
        struct endpoint_path path = endpoint_get_path(endpoint, "");
        const char *directory = path.text;
        char *slash = strrchr(path.text, '/');
        struct stat status;

        slash[slash == path.text] = '\0';
        if (mkdir(directory, PRIVATE_DIRECTORY_MODE) < 0 && errno != EEXIST)
                return error_format_errno(error_message, "cannot create the socket's directory %s",
                                          directory);
        if (fstatat(AT_FDCWD, directory, &status, endpoint->is_default ? AT_SYMLINK_NOFOLLOW : 0) < 0)
                return error_format_errno(error_message, "cannot use the socket's directory %s", directory);
        if (!S_ISDIR(status.st_mode))
                return error_format(error_message, -ENOTDIR, "%s is not a directory", directory);
        if (endpoint->is_default && (status.st_uid != geteuid() || status.st_mode & (S_IRWXG | S_IRWXO)))
                return error_format(
                        error_message, -EPERM,
                        "%s must belong to uid %u and have mode 0700; remove it, or set MCPOOL_SOCKET",
                        directory, geteuid());
        return 0;
}

struct endpoint_path endpoint_get_path(const struct endpoint *endpoint, const char *suffix) {
        struct endpoint_path path;

        snprintf(path.text, sizeof(path.text), "%s%s", endpoint->address.sun_path, suffix);
        return path;
}

int endpoint_open(const struct endpoint *endpoint, const char *suffix, int flags) {
        /* O_NONBLOCK prevents blocking on a FIFO. O_TRUNC is deferred until the owner has been checked. */
        int safe_flags = (flags & ~O_TRUNC) | O_CLOEXEC | O_NOFOLLOW | O_NOCTTY | O_NONBLOCK;
        int fd = open(endpoint_get_path(endpoint, suffix).text, safe_flags, PRIVATE_FILE_MODE), r = fd;
        struct stat status;

        if (fd < 0)
                return -errno;
        if (fstat(fd, &status) < 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid())
                r = -EPERM;
        else if (flags & O_TRUNC && ftruncate(fd, 0) < 0)
                r = -errno;
        if (r < 0)
                close(fd);
        return r;
}

bool endpoint_matches_inode(const struct endpoint *endpoint, const char *suffix, const struct stat *inode) {
        struct stat status;

        return lstat(endpoint_get_path(endpoint, suffix).text, &status) == 0 &&
               status.st_dev == inode->st_dev && status.st_ino == inode->st_ino;
}

bool endpoint_matches_fd(const struct endpoint *endpoint, const char *suffix, int fd) {
        struct stat status;

        return fd >= 0 && fstat(fd, &status) == 0 && endpoint_matches_inode(endpoint, suffix, &status);
}
