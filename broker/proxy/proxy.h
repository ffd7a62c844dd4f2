#pragma once

#include "broker/key/key.h"
#include "broker/mcp/splice.h"
#include "broker/pool/request.h"
#include "broker/store/store.h"

/* The proxy layer, as the frontends see it. A lease is one client's connection to one server. It acquires a
 * session when it needs one, and may use several over its lifetime. */
struct downstream;
struct lease;
struct router;
struct scope_file;
struct shim_connection;

/* What a lease needs in order to continue under another broker. */
struct lease_recovery_state {
        struct span handshake; /* the initialize request, once it has succeeded */
        int log_level;         /* 0 if the client has set none */
        bool is_stateful;
        bool was_loss_reported; /* by an error on a request that was in flight when the broker died */
        bool is_opaque;         /* dedicated: its messages are no longer observed */
        bool is_intact;         /* dedicated: the server still runs, and no byte was lost */
};

/*
 * The frontend's side of a lease. `context` is the frontend's own pointer for a request. For each request the
 * frontend gets exactly one of send_response() and on_request_discarded(), before on_closed(). No operation
 * may call into the lease.
 */
struct downstream_ops {
        void (*send_response)(struct downstream *downstream, const struct splice *splice, void *context);
        void (*on_request_discarded)(struct downstream *downstream, void *context);

        /* A notification or a request. `context` is that of the request that it belongs to, or nullptr. */
        void (*send)(struct downstream *downstream, const struct splice *splice, void *context);

        /* The next four are optional. on_drained() follows a half-close or a stop, once all is answered; the
         * frontend then flushes its output and calls lease_close(). */
        void (*pause)(struct downstream *downstream, bool is_paused);
        void (*on_stderr)(struct downstream *downstream, struct span text); /* of a private server */
        void (*persist_state)(struct downstream *downstream, const struct lease_recovery_state *state);
        void (*on_drained)(struct downstream *downstream);

        /* For a named server: its key and spec in the current config. The caller takes both. */
        int (*resolve)(struct downstream *downstream, struct key **key, struct spec **spec,
                       struct buffer *error_message);

        /* For a dedicated lease. on_response_relayed() replaces send_response() if relay() follows. */
        void (*relay)(struct downstream *downstream, struct span bytes);
        void (*on_response_relayed)(struct downstream *downstream, void *context);
        void (*close_input)(struct downstream *downstream);
        void (*close_output)(struct downstream *downstream); /* after the bytes that have been relayed */
        void (*mark_busy)(struct downstream *downstream);    /* another broker could not resume from here */
        bool (*mark_intact)(struct downstream *downstream);  /* it could; false if the frontend holds bytes */
        void (*suspend)(struct downstream *downstream); /* it will, so discarded requests stay recorded */

        /* Called once, from the loop, whatever has closed the lease. The lease is freed afterwards. */
        void (*on_closed)(struct downstream *downstream, enum error_code code, const char *error_message);
};

struct downstream {
        const struct downstream_ops *ops;
};

struct lease_request {
        struct downstream *downstream;
        struct client_id client;
        struct key *key;
        const struct spec *spec;        /* for its options, and the environment of a single-use server */
        const struct spec *client_spec; /* a local client's own for a named server; outlives the lease */
        int scope_owner;                /* a pidfd, or -1; taken even on failure */
        bool is_stateless_client; /* it may continue on another lease, so its tasks have no single owner */
        const struct lease_recovery_state *recovery_state; /* from an earlier broker, or nullptr */
        struct shim_connection *shim; /* makes the lease dedicated, and outlives it; or nullptr */
};

enum {
        LEASE_E_CLIENT_DEAD = 1,
        LEASE_E_FULL, /* no lease record or pool record is free */
        LEASE_E_STOPPING,
};

/* All lease functions run on the key's home worker. Returns 0, LEASE_E_* or -errno. */
[[nodiscard]] int lease_open(struct lease **out, struct router *router, const struct lease_request *request);

/* One validated message, never a batch. A request may be answered before this returns. */
void lease_submit(struct lease *lease, const struct message *message, void *request_context);
void lease_cancel(struct lease *lease, void *request_context); /* as notifications/cancelled does */
void lease_cancel_requests(struct lease *lease);               /* likewise, all but listens and initialize */
void lease_set_congested(struct lease *lease, bool is_congested); /* the client reads slowly */
void lease_half_close(struct lease *lease); /* at EOF: answers the open requests, then closes */
void lease_close(struct lease *lease);      /* cancels them; may be repeated until on_closed() */
void lease_return(struct lease *lease);     /* the same, at the request of a live client */

/* False once the client is marked dead. The lease then sends nothing; reclamation may lag by a second. */
bool lease_has_client(const struct lease *lease);

/* For a dedicated lease. A line that can be relayed is observed and then relayed; any other goes to
 * lease_submit(). Once the lease is no longer observed, all bytes are relayed. */
bool lease_is_observed(const struct lease *lease);
void lease_stop_observing(struct lease *lease, const char *reason);
bool lease_can_relay(struct lease *lease, const struct message *message); /* nullptr: a partial line */
bool lease_observe(struct lease *lease, const struct message *message,
                   void *request_context);                                 /* false: limit */
void lease_relay(struct lease *lease, struct span line, bool is_complete); /* the line from its start */
void lease_record_activity(struct lease *lease); /* before each read, and after each write */
void lease_close_output(struct lease *lease);    /* the host has stopped reading */

/* Borrows all arguments. `background_loop` may block; `main_loop` gets the results of admin commands. */
[[nodiscard]] int router_new(struct router **out, struct store *store, struct scope_file *scope_file,
                             struct loop *main_loop, struct loop *background_loop);
struct router *router_free(struct router *router);
struct loop *router_get_loop(struct router *router, unsigned worker_index);

/* The rest are for the main thread only. Returns 0 or -ENOSPC. */
[[nodiscard]] int router_register_client(struct router *router, pid_t pid, pid_t host_pid,
                                         struct client_id *out);
void router_mark_dead(struct router *router, struct client_id client);      /* it is granted nothing more */
void router_reclaim_client(struct router *router, struct client_id client); /* its leases are revoked */

enum admin_command_type {
        ADMIN_END_SCOPE, /* by the scope's name */
        ADMIN_RESTART,   /* by a pool's name or id: closes each session once it has no active request */
        ADMIN_SUPERSEDE, /* by a name in the config file: lets its sessions drain, and starts no more */
        ADMIN_STOP,      /* drains and closes everything; done when no pool is left */
        ADMIN_HAND_OVER, /* as ADMIN_STOP, but dedicated servers keep running for the next broker */
};

/* If this returns 0, `on_done` (or nullptr) runs on the main thread once all workers have finished. */
int router_broadcast(struct router *router, enum admin_command_type type, struct span name,
                     void (*on_done)(void *context, unsigned affected_count), void *context);
