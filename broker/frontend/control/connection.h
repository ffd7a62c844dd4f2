#pragma once

#include "broker/base/loop.h"
#include "common/frame.h"

/* Reads and writes the frames of one client's control socket, and detects the client's exit. */
struct connection;

struct connection_events {
        void (*on_frame)(struct connection *connection, struct frame *frame);
        void (*on_disconnected)(struct connection *connection); /* once, from the loop, as the last event */
};

struct connection {
        struct loop *loop;
        const struct connection_events *events;
        pid_t pid;
        int fd;
        int pidfd; /* or -1; a forked child can keep a dead client's socket open */
        struct event readable, writable, exited;
        struct frame_reader reader;
        struct buffer output_buffer;
        struct deferred disconnect;
        bool is_disconnected;
};

/* Both return 0 or -errno. The first takes `fd` on success. */
[[nodiscard]] int connection_init(struct connection *connection, struct loop *loop, int fd, pid_t pid,
                                  const struct connection_events *events);
[[nodiscard]] int connection_watch_process(struct connection *connection);
void connection_deinit(struct connection *connection);

void connection_send_frame(struct connection *connection, struct frame frame);
void connection_send_ended(struct connection *connection, uint64_t tag, enum error_code code,
                           const char *error_message);

/* Sends a hello frame with the error, logs it, and disconnects. */
void connection_reject(struct connection *connection, enum error_code code, const char *error_message);
struct frame build_hello_frame(enum error_code code, const char *text);
