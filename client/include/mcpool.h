#ifndef MCPOOL_H
#define MCPOOL_H

/*
 * libmcpool, the client library of the mcpool broker.
 *
 * Connect, describe a server as a target, check out a lease on it, make calls, and return the lease:
 *
 *      mcpool_connect(&pool, NULL);
 *      mcpool_target_command(&target, (const char *[]){ "npx", "-y", "some-server", NULL });
 *      mcpool_target_set(target, "mode", "reuse");
 *      mcpool_checkout(&lease, pool, target, NULL, 30000);
 *      mcpool_call_tool(lease, "echo", "{\"message\":\"hello\"}", 5000, &reply);
 *      mcpool_return(lease);
 *
 * The library starts no thread, installs no signal handler, raises no SIGPIPE, prints nothing and leaves no
 * child process. Its descriptors are close-on-exec. A signal does not interrupt a wait.
 *
 * Threads. Only one thread at a time may use a connection with its leases, or a target. Different
 * connections share no state. Callbacks run in the thread that called the library.
 *
 * Fork. A connection and its leases belong to the process that connected. A child may only pass them to
 * mcpool_return() and mcpool_disconnect(), which then free the child's copies and send nothing to the broker.
 * A child may use its parent's targets on a connection of its own.
 *
 * JSON arguments and results are NUL-terminated UTF-8. Timeouts are in milliseconds, or MCPOOL_FOREVER.
 */

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MCPOOL_EXPORT __attribute__((visibility("default")))
#define MCPOOL_FOREVER (-1)

/* Unless documented otherwise, a function that returns int returns one of these. */
enum mcpool_status {
        MCPOOL_OK = 0,
        MCPOOL_E_REPLY = -1,       /* the server or the broker responded with a JSON-RPC error */
        MCPOOL_E_TIMEOUT = -2,     /* the request was cancelled; it may or may not have run */
        MCPOOL_E_BROKER_LOST = -3, /* persists until mcpool_reconnect(); calls in flight may have run */
        MCPOOL_E_ENDED = -4,       /* the broker rejected or ended this lease; permanent for the lease */
        MCPOOL_E_NO_BROKER = -5,   /* no broker could be reached or started */
        MCPOOL_E_CONFINED = -6,    /* the broker's user or confinement differs from this process's */
        MCPOOL_E_VERSION = -7,     /* the broker uses another version of the control protocol */
        MCPOOL_E_INVALID = -8,     /* an invalid argument, or a call that is not allowed in this context */
        MCPOOL_E_SYSTEM = -9,      /* a system error, such as lack of memory or descriptors */
};

/* The JSON-RPC error codes of responses that the broker generates. */
enum mcpool_code {
        MCPOOL_CODE_START_FAILED = -31001, /* the server did not become ready */
        MCPOOL_CODE_SESSION_LOST = -31002, /* session state was lost; the next call gets a new session */
        MCPOOL_CODE_SCOPE_LOST = -31003,   /* the same, for the session of a scope */
        MCPOOL_CODE_WAIT_TIMEOUT = -31004, /* no session became available; the request was not sent */
        MCPOOL_CODE_CALL_TIMEOUT = -31005, /* the "call-timeout" expired */
        MCPOOL_CODE_LIMIT = -31006,        /* a documented limit was exceeded, or a resource exhausted */
        MCPOOL_CODE_STOPPING = -31008,     /* the broker is shutting down */
        MCPOOL_CODE_UPSTREAM = -31009,     /* one HTTP exchange failed; the session is still usable */
        MCPOOL_CODE_REFUSED = -31010,      /* the broker rejected a checkout or command */
};

struct mcpool;        /* a connection to the broker */
struct mcpool_target; /* a server specification and its pool options */
struct mcpool_lease;  /* the use of a server, from checkout to return */

MCPOOL_EXPORT const char *mcpool_version(void);

/* The calling thread's last error: its message, and its JSON-RPC error code or 0. */
MCPOOL_EXPORT const char *mcpool_error(void);
MCPOOL_EXPORT int mcpool_error_code(void);

/* Connections */

/*
 * Connects to the broker at `socket`, or if that is NULL at $MCPOOL_SOCKET, or else at the user's default
 * path. If no broker runs, starts the mcpoold in this executable's directory or on PATH. Drop privileges
 * first, because this function compares the confinement of the caller and the broker.
 */
MCPOOL_EXPORT int mcpool_connect(struct mcpool **out, const char *socket);

/* Reconnects. Existing leases keep failing with MCPOOL_E_BROKER_LOST until they are returned. */
MCPOOL_EXPORT int mcpool_reconnect(struct mcpool *pool);

/* Returns the remaining leases and frees the connection. Accepts NULL. Not allowed in a callback. */
MCPOOL_EXPORT void mcpool_disconnect(struct mcpool *pool);

/* Closes the sessions of a scope. Returns the number of scopes that ended, or a negative status. */
MCPOOL_EXPORT int mcpool_end_scope(struct mcpool *pool, const char *scope, int timeout_ms);

/* Targets */

/*
 * A target copies the process's working directory, environment, umask, nice value and limits when it is
 * created, and resolves its command at its first checkout. Repeated checkouts of an unchanged target are
 * faster. A target may be freed before its leases are returned.
 */
MCPOOL_EXPORT int mcpool_target_command(struct mcpool_target **out, const char *const *argv);
MCPOOL_EXPORT int mcpool_target_url(struct mcpool_target **out, const char *url);
MCPOOL_EXPORT int mcpool_target_server(struct mcpool_target **out, const char *name); /* from the config */
MCPOOL_EXPORT void mcpool_target_free(struct mcpool_target *target);                  /* accepts NULL */

/* Sets any pool option of `mcpool run`, without its dashes: ("scope", "run-7"), ("eager", "true"). */
MCPOOL_EXPORT int mcpool_target_set(struct mcpool_target *target, const char *option, const char *value);

/* A NULL `value` removes the variable. */
MCPOOL_EXPORT int mcpool_target_set_env(struct mcpool_target *target, const char *name, const char *value);
MCPOOL_EXPORT int mcpool_target_set_directory(struct mcpool_target *target, const char *directory);
MCPOOL_EXPORT int mcpool_target_add_header(struct mcpool_target *target, const char *name_and_value);

#define MCPOOL_PROTOCOL_LEGACY "2025-11-25" /* the default */
#define MCPOOL_PROTOCOL_MODERN "2026-07-28"

/*
 * Sets the MCP revision, and the client capabilities as a JSON object ("{}" by default). A NULL argument
 * leaves that setting unchanged. In the modern era, the library adds both to the _meta of each request.
 */
MCPOOL_EXPORT int mcpool_target_set_protocol(struct mcpool_target *target, const char *version,
                                             const char *capabilities);

/* Leases */

/*
 * Callbacks for a server's notifications and requests. `params` is NULL if the message has none. The strings
 * are valid until the callback returns.
 *
 * Any callback may send, cancel, respond and return leases. It may not wait, dispatch, reconnect or
 * disconnect on its own connection.
 */
struct mcpool_handlers {
        void (*notification)(struct mcpool_lease *lease, const char *method, const char *params,
                             void *context);

        /*
         * Pass `id` to mcpool_respond(), now or later. If this callback is NULL, requests get a "method not
         * found" error. The library responds to pings itself.
         */
        void (*request)(struct mcpool_lease *lease, const char *id, const char *method, const char *params,
                        void *context);
        void *context;
};

/*
 * A response. Valid during its callback or, from a blocking call, until the lease is next used or dispatched.
 */
struct mcpool_reply {
        const char *json; /* the result or the error object; NULL if there was no response */
        size_t size;
        int error_code; /* of an error; see enum mcpool_code */
};

/*
 * Checks out a lease and waits for the response to `initialize` or, in the modern era, `server/discover`.
 * `handlers` is copied, and may be NULL.
 */
MCPOOL_EXPORT int mcpool_checkout(struct mcpool_lease **out, struct mcpool *pool,
                                  struct mcpool_target *target, const struct mcpool_handlers *handlers,
                                  int timeout_ms);

/* The same, but does not wait. Requests are queued until that response, and fail if it is an error. */
MCPOOL_EXPORT int mcpool_checkout_start(struct mcpool_lease **out, struct mcpool *pool,
                                        struct mcpool_target *target, const struct mcpool_handlers *handlers);

/* The result of that response, or NULL before it arrives. It is valid until the lease is returned. */
MCPOOL_EXPORT const char *mcpool_server_info(const struct mcpool_lease *lease);

/* Cancels the pending requests, without running their callbacks, and frees the lease. Accepts NULL. */
MCPOOL_EXPORT void mcpool_return(struct mcpool_lease *lease);

/* Blocking calls. They run their own lease's callbacks while they wait, and cancel the request on timeout. */

/* `params` is a JSON object or NULL. `reply` may be NULL. */
MCPOOL_EXPORT int mcpool_call(struct mcpool_lease *lease, const char *method, const char *params,
                              int timeout_ms, struct mcpool_reply *reply);

/* tools/call. `arguments` is a JSON object or NULL. A result with "isError" is still MCPOOL_OK. */
MCPOOL_EXPORT int mcpool_call_tool(struct mcpool_lease *lease, const char *tool, const char *arguments,
                                   int timeout_ms, struct mcpool_reply *reply);

/* Non-blocking calls. Output that cannot be written immediately is queued for later dispatches. */

typedef void (*mcpool_reply_callback)(struct mcpool_lease *lease, int status,
                                      const struct mcpool_reply *reply, void *context);

/*
 * Sends a request. If this succeeds, `callback` runs exactly once, unless the request is cancelled or the
 * lease returned first. `id` may be NULL. For a timeout, set the target's "call-timeout".
 */
MCPOOL_EXPORT int mcpool_send(struct mcpool_lease *lease, const char *method, const char *params,
                              mcpool_reply_callback callback, void *context, uint64_t *id);

/* Does nothing if the request `id` already has its response. */
MCPOOL_EXPORT int mcpool_cancel(struct mcpool_lease *lease, uint64_t id);
MCPOOL_EXPORT int mcpool_notify(struct mcpool_lease *lease, const char *method, const char *params);
MCPOOL_EXPORT int mcpool_respond(struct mcpool_lease *lease, const char *id, const char *result);
MCPOOL_EXPORT int mcpool_respond_error(struct mcpool_lease *lease, const char *id, int code,
                                       const char *message);

/*
 * Returns a descriptor that is readable whenever mcpool_dispatch() has events to handle, or a negative
 * status. The descriptor stays the same until mcpool_disconnect(), even across reconnects.
 */
MCPOOL_EXPORT int mcpool_fd(struct mcpool *pool);

/* Waits up to `timeout_ms`, which may be 0, for events on any lease, handles them and runs the callbacks. */
MCPOOL_EXPORT int mcpool_dispatch(struct mcpool *pool, int timeout_ms);

#ifdef __cplusplus
}
#endif

#endif
