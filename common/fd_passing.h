#pragma once

#include "common/span.h"
#include "common/util.h"

/* Non-blocking Unix socket I/O with SCM_RIGHTS. Both functions return a byte count or -errno. */

constexpr size_t FD_PASSING_MAX = 8; /* the limit of `fd_count` */

ssize_t send_with_fds(int socket, struct span data, const int *fds, size_t fd_count); /* raises no SIGPIPE */

/* Pads `fds` with -1. `*is_truncated` tells whether the kernel discarded descriptors. */
ssize_t receive_with_fds(int socket, void *data, size_t size, int *fds, size_t fd_count, bool *is_truncated);

static inline void fd_close_all(int *fds, size_t fd_count) {
        for (size_t i = 0; i < fd_count; i++)
                fds[i] = fd_close(fds[i]);
}
