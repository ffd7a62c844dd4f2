#pragma once

#include "broker/base/loop.h"
#include "common/buffer.h"
#include "common/segment.h"

struct binding;
struct pool;
struct session;

/* server/discover can crash a legacy server or lock it into an era, and hosts send it on connections that
 * they then discard. So a pool sends it to a separate session, the probe, and caches the response. */
struct probe {
        struct session *session; /* or nullptr */
        enum : uint8_t {
                PROBE_AWAITING_DISCOVER,
                PROBE_AWAITING_ANY, /* initialize has been sent as well */
                PROBE_INITIALIZED,  /* initialize has succeeded, and server/discover has no response yet */
        } state;
        struct timer timer;
        struct buffer request;
        struct buffer response;
};

/* Sends the first queued request of `binding` to `session`, which is new. */
void probe_start(struct session *session, const struct binding *binding);
bool probe_has_waiters(const struct pool *pool);
void probe_on_closing(struct pool *pool, enum close_reason reason, const char *error_message);

/* Only now is the response cached: the client's own server might need a lock that the probe has held. */
void probe_on_exited(struct pool *pool);

/* The era of a session that `binding` must use whatever a probe would find, or ERA_UNKNOWN. */
enum era probe_get_required_era(const struct binding *binding);
