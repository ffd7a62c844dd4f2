#pragma once

#include <sys/un.h>

#include "common/buffer.h"

/* A broker's socket address. Its private files are named by appending a suffix to the socket's path. */
struct endpoint {
        struct sockaddr_un address; /* absolute */
        bool is_default;
};

#define ENDPOINT_LOCK ".lock"       /* flocked by the broker for as long as it runs */
#define ENDPOINT_START ".start"     /* flocked while a client starts the broker, and in a takeover */
#define ENDPOINT_SEGMENT ".segment" /* one line: the path of the shared segment under /proc */
#define ENDPOINT_LOG ".log"         /* lines of "TIME LEVEL NAME: TEXT", already printable and redacted */
#define ENDPOINT_OLD_LOG ".log.1"
#define ENDPOINT_SCOPES ".scopes"
#define ENDPOINT_JOURNAL ".journal"

struct endpoint_path {
        char text[sizeof(((struct sockaddr_un *)0)->sun_path) + 32];
};

/* Uses `path`, else MCPOOL_SOCKET, else /tmp/mcpool-UID/socket. Returns 0, or -errno with a message. */
[[nodiscard]] int endpoint_init(struct endpoint *endpoint, const char *path, struct buffer *error_message);

/* Creates the socket's directory with mode 0700 if it is missing. The default directory must belong to the
 * caller, be inaccessible to others, and not be a symlink. Returns 0, or -errno with a message. */
[[nodiscard]] int endpoint_prepare(const struct endpoint *endpoint, struct buffer *error_message);

struct endpoint_path endpoint_get_path(const struct endpoint *endpoint, const char *suffix);

/* Opens a private file with mode 0600. Rejects a symlink or another user's file. Returns an fd or -errno. */
[[nodiscard]] int endpoint_open(const struct endpoint *endpoint, const char *suffix, int flags);

/* Whether the path with `suffix` currently refers to the given inode. False if `fd` is negative. */
bool endpoint_matches_inode(const struct endpoint *endpoint, const char *suffix, const struct stat *inode);
bool endpoint_matches_fd(const struct endpoint *endpoint, const char *suffix, int fd);
