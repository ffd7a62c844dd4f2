#pragma once

#include "broker/config/config.h"
#include "broker/proxy/proxy.h"

/* Accepts clients on the control socket and dispatches their frames, on the main thread. */
struct control;

struct control_hooks {
        int (*reload)(void *context, unsigned *changed_count, struct buffer *error_message);
        void (*stop)(void *context);
        void (*hand_over)(void *context); /* nullptr if no other broker may take over from this one */
        void (*on_client_disconnected)(void *context);
        void *context;
};

/* Both take the listening `socket`. Replacing it keeps the connections open. */
[[nodiscard]] int control_new(struct control **out, int socket, struct loop *loop, struct router *router,
                              struct config *config, const struct control_hooks *hooks);
void control_replace_socket(struct control *control, int socket);
void control_stop_accepting(struct control *control); /* also rejects further checkouts */
struct control *control_free(struct control *control);

bool control_has_clients(const struct control *control);
