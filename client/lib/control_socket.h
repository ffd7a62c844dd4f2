#pragma once

#include "client/lib/error.h"
#include "common/endpoint.h"
#include "common/frame.h"

/* A client's end of the control socket: connecting, starting a broker, the hello exchange and frame I/O.
 * Functions return an enum mcpool_status, and set mcpool_error() on failure. */
struct control_socket {
        int fd;
        pid_t broker_pid; /* 0 if the broker is outside this PID namespace */
        struct frame_reader reader;
};

#define CONTROL_SOCKET_CLOSED ((struct control_socket){ .fd = -1 })

/* Timeout of operations that involve no server. It allows for a draining broker or a loaded machine. */
constexpr uint64_t CONTROL_TIMEOUT = 20 * SECOND;

struct connect_options {
        struct endpoint endpoint;
        bool can_start_broker;
        bool needs_configured_broker;    /* an autostarted broker has no config file, so wait for another */
        bool check_confinement;          /* needed if the broker is to start processes for this client */
        bool passes_pids;                /* the broker must at least be in this PID namespace */
        uint64_t deadline;               /* 0 for CONTROL_TIMEOUT from the start of the call */
        pid_t host_pid;                  /* set by a shim */
        const struct frame *first_frame; /* optional; sent directly after the hello */
};

/* After MCPOOL_E_TIMEOUT, the broker's hello arrived just too late, and it may process `first_frame`. */
[[nodiscard]] int control_socket_open(struct control_socket *control, const struct connect_options *options);
void control_socket_close(struct control_socket *control);

[[nodiscard]] int control_socket_send(struct control_socket *control, const struct frame *frame);

/* Receives the next frame, which needs no frame_deinit(). A `deadline` of 0 does not wait. One read may
 * buffer several frames, so poll the socket only after MCPOOL_E_TIMEOUT. */
[[nodiscard]] int control_socket_receive(struct control_socket *control, struct frame *out,
                                         uint64_t deadline);
