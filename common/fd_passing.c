#include "common/fd_passing.h"

#include <sys/socket.h>

union control_buffer {
        char space[CMSG_SPACE(FD_PASSING_MAX * sizeof(int))];
        struct cmsghdr header;
};

ssize_t send_with_fds(int socket, struct span data, const int *fds, size_t fd_count) {
        union control_buffer control = {};
        struct iovec vector = { (void *)data.data, data.size };
        struct msghdr message = { .msg_iov = &vector, .msg_iovlen = 1, .msg_control = &control };

        control.header = (struct cmsghdr){ CMSG_LEN(fd_count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
        memcpy(CMSG_DATA(&control.header), fds, fd_count * sizeof(int));
        message.msg_controllen = fd_count ? CMSG_SPACE(fd_count * sizeof(int)) : 0;

        ssize_t size = sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        return size < 0 ? -errno : size;
}

ssize_t receive_with_fds(int socket, void *data, size_t size, int *fds, size_t fd_count, bool *is_truncated) {
        union control_buffer control;
        struct msghdr message = { .msg_iov = &(struct iovec){ data, size }, .msg_iovlen = 1 };

        /* Not CMSG_SPACE(), whose padding can receive one more descriptor than `fd_count`. */
        message.msg_controllen = CMSG_LEN(fd_count * sizeof(int));
        message.msg_control = &control;
        memset(fds, -1, fd_count * sizeof(int));

        ssize_t received_size = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
        if (received_size < 0)
                return -errno;

        const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
        if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS)
                memcpy(fds, CMSG_DATA(header), header->cmsg_len - CMSG_LEN(0));
        *is_truncated = message.msg_flags & MSG_CTRUNC;
        return received_size;
}
