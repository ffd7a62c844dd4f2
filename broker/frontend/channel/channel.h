#pragma once

#include "broker/config/config.h"
#include "broker/proxy/proxy.h"
#include "common/frame.h"

/* A lease over two descriptors of newline-delimited JSON-RPC. It runs on its key's home worker. These
 * functions and events run on the main thread. */
struct channel;

struct channel_request {
        struct router *router;
        struct loop *main_loop;
        struct client_id client;
        struct key *key;
        struct spec *spec;
        struct spec *client_spec; /* the client's own spec if it named a server, else nullptr */
        struct config *config;    /* resolves that name */
        int fds[FRAME_FD_COUNT];
        bool is_piped; /* the writer of the input does not read the responses */
        void (*on_stderr)(void *owner, struct span text);
        void (*on_ended)(void *owner, enum error_code code, const char *error_message); /* must release it */
        void *owner;
};

/* Any thread. Gets the current key and spec of the server that `client_spec` names. Returns 0 or -errno. */
[[nodiscard]] int resolve_named_server(struct config *config, const struct spec *client_spec,
                                       struct key **key, struct spec **spec, struct buffer *error_message);

/* On success, takes the key's reference, the specs and the descriptors. */
[[nodiscard]] int channel_new(struct channel **out, const struct channel_request *request);

/*
 * Creating pipes and interning a key are most of a checkout, so a channel without a ledger can be reused.
 * channel_cache() ends its lease, and channel_reopen() opens the next, whose input starts with
 * `initial_request`. Calls must alternate. Both return 0 or -ENOMEM.
 *
 * No data passes between leases. The client writes nothing until the new lease has sent output, so all
 * earlier input is discarded, and the new lease's output starts after an empty line.
 */
[[nodiscard]] int channel_cache(struct channel *channel);
[[nodiscard]] int channel_reopen(struct channel *channel, struct span initial_request);

/* Both drop the owner's reference, and no event follows. channel_return() also ends the lease. */
void channel_release(struct channel *channel);
void channel_return(struct channel *channel);
