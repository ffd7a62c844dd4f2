#pragma once

#include "common/endpoint.h"

/* This broker's claim on an endpoint: the lock, the control socket, and the file that names the segment. */
struct instance {
        struct endpoint endpoint;
        bool is_activated;        /* a service manager passed the listening socket */
        struct stat socket_inode; /* of the socket that this broker accepts on; zero if it has no file */
        bool has_bound;           /* this broker created that file, and removes it */
        char segment_line[48];    /* the contents of ENDPOINT_SEGMENT; empty until published */
};

/* On failure, these return -errno and append text to `error_message`. The first takes a zeroed struct. */
[[nodiscard]] int instance_init(struct instance *instance, const char *socket, struct buffer *error_message);

/* Creates the directory and takes the lock, unless it is already held. Two results append no text: -EBUSY if
 * another broker has the lock or the socket, and -EAGAIN if the call must be repeated. */
[[nodiscard]] int instance_lock(struct instance *instance, struct buffer *error_message);

/* Returns a listening socket: the service manager's if there is one, or else a new one. */
[[nodiscard]] int instance_listen(struct instance *instance, struct buffer *error_message);

[[nodiscard]] int instance_write_segment_path(struct instance *instance, int segment_fd,
                                              struct buffer *error_message);

bool instance_owns_socket(const struct instance *instance); /* false once its file is removed or replaced */
bool instance_is_intact(const struct instance *instance);   /* also checks the lock file */

/* Neither removes a file that belongs to another broker. */
void instance_unbind(struct instance *instance);  /* removes the socket file */
void instance_release(struct instance *instance); /* also removes the segment file, and releases the lock */

void notify_service_manager(const char *state); /* sd_notify(); does nothing without $NOTIFY_SOCKET */
void write_ready_fd(int fd, const char *line);  /* then closes `fd`, unless it is a standard stream */
