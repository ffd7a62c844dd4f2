#pragma once

#include "client/cli/relay.h"

enum {
        RELAY_INPUT,
        RELAY_OUTPUT,
        RELAY_STDERR,
        RELAY_COUNT
};

constexpr size_t HOST_STREAMS_MAX_WATCHES = 8;

/* A shim's stdin, stdout and stderr, and the host process at their other end. */
struct host_streams {
        /* What the broker gets: stdin and stdout, or pipes that are relayed to and from them. */
        int input;
        int output;
        struct relay relays[RELAY_COUNT];
        int input_pipe; /* the write end of the input relay's pipe, or -1 */

        pid_t host_pid; /* the parent's pid if there is no host */
        int host_pidfd;
        bool is_piped; /* the input comes from a pipeline or file, not from a host that reads responses */
        bool has_host_exited;
        bool is_input_closed;  /* by this process */
        bool is_output_closed; /* by its reader, or by a write error */
};

[[nodiscard]] int host_streams_open(struct host_streams *streams); /* returns an enum mcpool_status */
void host_streams_deinit(struct host_streams *streams);

/* Polls the streams and `watches` once, and runs the relays. Returns 0 or -errno. */
[[nodiscard]] int host_streams_poll(struct host_streams *streams, struct pollfd *watches, size_t watch_count);

bool host_streams_has_input(const struct host_streams *streams); /* false at EOF */

/* These make the host see EPIPE or EOF while this process keeps running. */
void host_streams_close_input(struct host_streams *streams);
void host_streams_close_output(struct host_streams *streams);

static inline void host_streams_mark_output_closed(struct host_streams *streams) {
        streams->is_output_closed = true;
}

/* Writes the buffered output. Returns false, after printing an error, if stdout could not be written. */
bool host_streams_flush(struct host_streams *streams);
