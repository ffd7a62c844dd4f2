#include "broker/instance.h"

#include <sys/socket.h>

#include "broker/base/endpoint_lock.h"
#include "common/error.h"

constexpr int ACTIVATED_FD = 3; /* SD_LISTEN_FDS_START */

static int report_error(struct buffer *error_message, int r, const char *action,
                        const struct instance *instance, const char *suffix) {
        struct endpoint_path path = endpoint_get_path(&instance->endpoint, suffix);

        return error_format(error_message, r, "cannot %s %s: %s", action, path.text, strerror(-r));
}

int instance_init(struct instance *instance, const char *socket, struct buffer *error_message) {
        const char *pid = getenv("LISTEN_PID") ?: "0", *fd_count = getenv("LISTEN_FDS") ?: "0";
        int r = endpoint_init(&instance->endpoint, socket, error_message);

        instance->is_activated = strtol(pid, nullptr, 10) == getpid() && strtol(fd_count, nullptr, 10) >= 1;
        if (r == 0 && instance->is_activated &&
            lstat(instance->endpoint.address.sun_path, &instance->socket_inode) < 0)
                instance->socket_inode = (struct stat){};
        return r;
}

bool instance_owns_socket(const struct instance *instance) {
        /* A service manager may listen at another path than the endpoint's. */
        if (!instance->socket_inode.st_mode)
                return instance->is_activated;
        return endpoint_matches_inode(&instance->endpoint, "", &instance->socket_inode);
}

bool instance_is_intact(const struct instance *instance) {
        return instance_owns_socket(instance) && !endpoint_lock_is_lost();
}

/* Returns -EBUSY if a socket is bound at `address`, or 0 if the path is missing or stale. A datagram socket
 * gets EPROTOTYPE from a stream socket, so the probe queues no connection and activates no service. */
static int check_unbound(const struct sockaddr_un *address) {
        CLEANUP(fd_closep) int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

        if (fd < 0)
                return -errno;
        if (connect(fd, (const struct sockaddr *)address, sizeof(*address)) == 0 || errno == EPROTOTYPE)
                return -EBUSY;
        return 0;
}

int instance_lock(struct instance *instance, struct buffer *error_message) {
        int r = endpoint_prepare(&instance->endpoint, error_message);

        if (r < 0)
                return r;

        bool owns_socket = instance_owns_socket(instance);
        r = owns_socket ? 0 : check_unbound(&instance->endpoint.address);
        if (r == 0)
                r = endpoint_lock_acquire(&instance->endpoint);
        /* A broker that holds the lock without the socket is about to exit. */
        if (r == -EBUSY && owns_socket)
                return -EAGAIN;
        if (r == 0 || r == -EBUSY || r == -EAGAIN)
                return r;
        return report_error(error_message, r, "lock", instance, ENDPOINT_LOCK);
}

static int bind_socket(struct instance *instance) {
        const struct sockaddr_un *address = &instance->endpoint.address;
        struct stat file;

        /* Only a stale socket may be removed. */
        if (lstat(address->sun_path, &file) == 0) {
                int r = S_ISSOCK(file.st_mode) ? check_unbound(address) : -ENOTSOCK;

                if (r < 0)
                        return r;
                unlink(address->sun_path);
        }

        int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        instance->has_bound = fd >= 0 && fchmod(fd, 0600) == 0 &&
                              bind(fd, (const struct sockaddr *)address, sizeof(*address)) == 0 &&
                              lstat(address->sun_path, &instance->socket_inode) == 0;
        if (instance->has_bound && listen(fd, SOMAXCONN) == 0)
                return fd;

        int r = -errno;
        fd_close(fd);
        return r;
}

/* Clients get the broker's pid from SO_PEERCRED, which names the last process that called listen(). */
static int adopt_activated_socket(void) {
        if (fcntl(ACTIVATED_FD, F_SETFD, FD_CLOEXEC) < 0 || fcntl(ACTIVATED_FD, F_SETFL, O_NONBLOCK) < 0 ||
            listen(ACTIVATED_FD, SOMAXCONN) < 0)
                return -errno;
        return ACTIVATED_FD;
}

int instance_listen(struct instance *instance, struct buffer *error_message) {
        int fd = instance->is_activated && instance_owns_socket(instance) ? adopt_activated_socket()
                                                                          : bind_socket(instance);

        return fd < 0 ? report_error(error_message, fd, "listen on", instance, "") : fd;
}

/* The line contains the broker's pid, so it identifies the file's owner even where the inode was reused. */
static bool owns_segment_file(const struct instance *instance) {
        CLEANUP(fd_closep) int fd = endpoint_open(&instance->endpoint, ENDPOINT_SEGMENT, O_RDONLY);
        char line[sizeof(instance->segment_line)] = {};

        return fd >= 0 && read(fd, line, sizeof(line) - 1) > 0 && strcmp(line, instance->segment_line) == 0;
}

int instance_write_segment_path(struct instance *instance, int segment_fd, struct buffer *error_message) {
        snprintf(instance->segment_line, sizeof(instance->segment_line), "/proc/%d/fd/%d\n", getpid(),
                 segment_fd);
        if (endpoint_lock_is_lost() || owns_segment_file(instance))
                return 0;

        CLEANUP(fd_closep)
        int fd = endpoint_open(&instance->endpoint, ENDPOINT_SEGMENT, O_WRONLY | O_CREAT | O_TRUNC);
        if (fd < 0 || dprintf(fd, "%s", instance->segment_line) < 0)
                return report_error(error_message, fd < 0 ? fd : -errno, "write", instance, ENDPOINT_SEGMENT);
        return 0;
}

void instance_unbind(struct instance *instance) {
        if (instance->has_bound && instance_owns_socket(instance))
                unlink(instance->endpoint.address.sun_path);
        instance->has_bound = false;
}

void instance_release(struct instance *instance) {
        instance_unbind(instance);
        if (instance->segment_line[0] && owns_segment_file(instance))
                unlink(endpoint_get_path(&instance->endpoint, ENDPOINT_SEGMENT).text);
        endpoint_lock_release();
}

void notify_service_manager(const char *state) {
        struct sockaddr_un address = { .sun_family = AF_UNIX };
        struct span path = span_from_string(getenv("NOTIFY_SOCKET"));

        if (path.size == 0 || path.size > sizeof(address.sun_path))
                return;
        memcpy(address.sun_path, path.data, path.size);
        if (path.data[0] == '@')
                address.sun_path[0] = '\0';

        CLEANUP(fd_closep) int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        if (fd >= 0)
                sendto(fd, state, strlen(state), MSG_NOSIGNAL, (const struct sockaddr *)&address,
                       (socklen_t)(offsetof(struct sockaddr_un, sun_path) + path.size));
}

void write_ready_fd(int fd, const char *line) {
        if (fd >= 0)
                dprintf(fd, "%s\n", line);
        if (fd > STDERR_FILENO)
                close(fd);
}
