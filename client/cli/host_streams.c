#include "client/cli/host_streams.h"

#include <dirent.h>
#include <linux/magic.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/vfs.h>

#include "client/cli/cli.h"
#include "client/lib/error.h"
#include "common/deadline.h"
#include "common/proctree.h"

constexpr uint64_t STDERR_FLUSH_TIMEOUT = SECOND;

enum {
        WATCH_STDOUT = RELAY_COUNT,
        WATCH_HOST,
        INTERNAL_WATCH_COUNT
};

/* Identifies the other end of stdin. */
struct input_peer {
        struct ucred creator; /* of a socket */
        char name[PATH_MAX];  /* of a pipe: the target of its links under /proc */
        ssize_t name_size;
};

/* Returns 1 or 0, or -1 if the descriptors of `pid` cannot be listed. */
static int holds_write_end(pid_t pid, const struct input_peer *peer) {
        char path[PATH_MAX];
        struct stat status;
        bool is_found = false;

        snprintf(path, sizeof(path), "/proc/%d/fd", pid);
        DIR *directory = opendir(path);
        int fd = directory ? dirfd(directory) : -1;
        if (fd < 0)
                return -1;
        for (const struct dirent *entry; !is_found && (entry = readdir(directory));) {
                ssize_t size = readlinkat(fd, entry->d_name, path, sizeof(path));

                is_found = size == peer->name_size && memcmp(path, peer->name, (size_t)size) == 0 &&
                           fstatat(fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
                           (status.st_mode & S_IWUSR);
        }
        closedir(directory);
        return is_found;
}

/*
 * `child` is the child of `pid` in this process's ancestry. A direct parent whose descriptors are unreadable
 * counts as the host, unless it belongs to another user: a wrapper that has dropped privileges cannot read
 * the descriptors of any parent.
 */
static bool is_host(pid_t pid, pid_t child, const struct input_peer *peer) {
        if (peer->creator.pid > 0)
                return pid == peer->creator.pid;

        int r = holds_write_end(pid, peer);
        return r > 0 || (r < 0 && child == getpid() && pid != 1 && kill(pid, 0) == 0);
}

/* Finds the host: the nearest ancestor that holds the other end of stdin. Returns its pidfd and sets `*pid`.
 * Returns -1 if there is none, as in a shell pipeline or with input from a file. */
static int open_host_process(const struct stat *input, pid_t *pid) {
        struct input_peer peer = {};

        if (S_ISSOCK(input->st_mode))
                getsockopt(STDIN_FILENO, SOL_SOCKET, SO_PEERCRED, &peer.creator,
                           &(socklen_t){ sizeof(peer.creator) });
        if (S_ISFIFO(input->st_mode))
                peer.name_size = readlink("/proc/self/fd/0", peer.name, sizeof(peer.name));
        if (peer.creator.pid <= 0 && peer.name_size <= 0)
                return -1;
        for (pid_t child = getpid(), ancestor = getppid(); ancestor > 0;
             child = ancestor, ancestor = proctree_get_parent(ancestor)) {
                if (!is_host(ancestor, child, &peer))
                        continue;

                int pidfd = pidfd_open(ancestor, 0);
                /* If it is no longer the parent, it has exited and its pid may have been reused. */
                if ((child == getpid() ? getppid() : proctree_get_parent(child)) != ancestor)
                        return fd_close(pidfd);
                *pid = ancestor;
                return pidfd;
        }
        return -1;
}

/* Whether the parent's stdin may be a pipe or socket, as in a host's `sh -c 'tee log | mcpool run ...'`. */
static bool is_parent_stdin_ipc(void) {
        char path[32], target[8];

        snprintf(path, sizeof(path), "/proc/%d/fd/0", getppid());

        ssize_t size = readlink(path, target, sizeof(target));
        struct span name = { target, (size_t)MAX(size, 0) };
        return (size < 0 && errno == EACCES) || span_starts_with(name, SPAN("pipe:")) ||
               span_starts_with(name, SPAN("socket:"));
}

/* The broker must not change the flags of a shared descriptor, so it must be able to reopen a pipe. A named
 * FIFO is unsuitable: if it is reopened after its writer has closed it, epoll never reports EOF. */
static bool can_pass_fd(int fd, const struct stat *status) {
        struct statfs filesystem;
        int type = 0;

        if (S_ISFIFO(status->st_mode))
                return status->st_uid == geteuid() && fstatfs(fd, &filesystem) == 0 &&
                       filesystem.f_type == PIPEFS_MAGIC;
        return S_ISSOCK(status->st_mode) &&
               getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){ sizeof(type) }) == 0 &&
               type == SOCK_STREAM;
}

int host_streams_open(struct host_streams *streams) {
        struct stat input, output;
        int pipe_fds[2];

        *streams = (struct host_streams){
                .input = STDIN_FILENO,
                .output = STDOUT_FILENO,
                .relays = { RELAY_NONE, RELAY_NONE, RELAY_INIT(-1, STDERR_FILENO, PIPE_BUF) },
                .input_pipe = -1,
                .host_pid = getppid(),
        };
        if (fstat(STDIN_FILENO, &input) < 0 || fstat(STDOUT_FILENO, &output) < 0)
                return error_set_system(errno, "stat stdin and stdout");
        streams->host_pidfd = open_host_process(&input, &streams->host_pid);
        streams->is_piped = streams->host_pidfd < 0 && !S_ISSOCK(input.st_mode) &&
                            !(S_ISFIFO(input.st_mode) && is_parent_stdin_ipc());
        if (!can_pass_fd(STDIN_FILENO, &input)) {
                if (pipe2(pipe_fds, O_CLOEXEC | O_NONBLOCK) < 0)
                        return error_set_system(errno, "create a pipe");
                streams->input = pipe_fds[0];
                streams->input_pipe = pipe_fds[1];
                streams->relays[RELAY_INPUT] = RELAY_INIT(STDIN_FILENO, pipe_fds[1], SIZE_MAX);
        }
        if (!can_pass_fd(STDOUT_FILENO, &output)) {
                if (pipe2(pipe_fds, O_CLOEXEC | O_NONBLOCK) < 0)
                        return error_set_system(errno, "create a pipe");
                streams->output = pipe_fds[1];
                streams->relays[RELAY_OUTPUT] =
                        RELAY_INIT(pipe_fds[0], STDOUT_FILENO, S_ISREG(output.st_mode) ? SIZE_MAX : PIPE_BUF);
        }
        return MCPOOL_OK;
}

/* The descriptors stay open until the process exits. No server inherits them. */
void host_streams_deinit(struct host_streams *streams) {
        for (size_t i = 0; i < RELAY_COUNT; i++)
                relay_deinit(&streams->relays[i]);
}

int host_streams_poll(struct host_streams *streams, struct pollfd *watches, size_t watch_count) {
        struct pollfd fds[INTERNAL_WATCH_COUNT + HOST_STREAMS_MAX_WATCHES] = {
                [WATCH_STDOUT] = { .fd = streams->is_output_closed ? -1 : STDOUT_FILENO },
                [WATCH_HOST] = { .fd = streams->has_host_exited ? -1 : streams->host_pidfd,
                                 .events = POLLIN },
        };

        INVARIANT(watch_count <= HOST_STREAMS_MAX_WATCHES);
        for (size_t i = 0; i < RELAY_COUNT; i++)
                fds[i] = relay_get_pollfd(&streams->relays[i]);
        memcpy(fds + INTERNAL_WATCH_COUNT, watches, watch_count * sizeof(*watches));

        int r = deadline_poll(fds, INTERNAL_WATCH_COUNT + watch_count, TIMEOUT_INFINITE);
        if (r < 0)
                return r;
        memcpy(watches, fds + INTERNAL_WATCH_COUNT, watch_count * sizeof(*watches));
        for (size_t i = 0; i < RELAY_COUNT; i++)
                if (fds[i].revents)
                        relay_transfer(&streams->relays[i]);
        if (streams->relays[RELAY_INPUT].from < 0)
                streams->input_pipe = fd_close(streams->input_pipe);
        streams->has_host_exited |= fds[WATCH_HOST].revents != 0;
        streams->is_output_closed |= fds[WATCH_STDOUT].revents || streams->relays[RELAY_OUTPUT].error;
        return 0;
}

bool host_streams_has_input(const struct host_streams *streams) {
        int size = 0;

        return ioctl(streams->input, FIONREAD, &size) < 0 || size > 0;
}

/* Whether stdin and stdout are the same socket. The host would then not notice a close() of only one. */
static bool is_single_socket(void) {
        struct stat input, output;

        return fstat(STDIN_FILENO, &input) == 0 && fstat(STDOUT_FILENO, &output) == 0 &&
               S_ISSOCK(input.st_mode) && input.st_dev == output.st_dev && input.st_ino == output.st_ino;
}

void host_streams_close_input(struct host_streams *streams) {
        if (is_single_socket())
                shutdown(STDIN_FILENO, SHUT_RD);
        fd_replace_with_null(STDIN_FILENO);
        streams->is_input_closed = true;
}

void host_streams_close_output(struct host_streams *streams) {
        relay_flush(&streams->relays[RELAY_OUTPUT], TIMEOUT_INFINITE);
        if (is_single_socket())
                shutdown(STDOUT_FILENO, SHUT_WR);
        fd_replace_with_null(STDOUT_FILENO);
}

bool host_streams_flush(struct host_streams *streams) {
        const struct relay *output = &streams->relays[RELAY_OUTPUT];

        if (!streams->is_output_closed)
                relay_flush(&streams->relays[RELAY_OUTPUT], TIMEOUT_INFINITE);
        relay_flush(&streams->relays[RELAY_STDERR], get_monotonic_time() + STDERR_FLUSH_TIMEOUT);
        if (output->error == 0 || output->error == EPIPE)
                return true;
        cli_warn("cannot write to stdout: %s", strerror(output->error));
        return false;
}
