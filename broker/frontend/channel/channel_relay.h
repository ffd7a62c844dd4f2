#pragma once

#include "broker/frontend/channel/channel_io.h"
#include "broker/process/shim_connection.h"

/* The channel I/O of a dedicated lease: passes bytes unchanged between the host and the lease. */
struct channel_relay {
        struct channel_io *io;
        struct shim_connection *shim;
        struct pending_response_list answered; /* by the bytes of the next channel_relay_write() */
        struct timer eof_timer;
        bool is_committed; /* the shim has committed to this broker */
        bool is_paused;    /* by the lease */
        bool is_closing_output;
};

/* Takes `shim_fd`, also on failure. Returns 0 or -errno. */
[[nodiscard]] int channel_relay_init(struct channel_relay *relay, struct channel_io *io, int shim_fd);
void channel_relay_deinit(struct channel_relay *relay); /* accepts a zeroed relay */
void channel_relay_start(struct channel_relay *relay);  /* once the lease is open */
void channel_relay_pause(struct channel_relay *relay, bool is_paused);

/* For struct downstream_ops. */
void channel_relay_write(struct downstream *downstream, struct span bytes);
void channel_relay_on_response(struct downstream *downstream, void *request_context);
void channel_relay_close_input(struct downstream *downstream);
void channel_relay_close_output(struct downstream *downstream);
void channel_relay_mark_busy(struct downstream *downstream);
bool channel_relay_mark_intact(struct downstream *downstream);
