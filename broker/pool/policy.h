#pragma once

#include "common/options.h"

/* How sessions are selected, shared and released. Other modules read these properties, never the mode. */
struct pool_policy {
        enum : uint8_t {
                SELECTION_NEW,          /* a spare or a new session, or the session of the client's scope */
                SELECTION_IDLE,         /* a compatible idle session, else a new one */
                SELECTION_LEAST_LOADED, /* the compatible session with the fewest clients */
        } selection;
        enum : uint8_t {
                CONCURRENCY_UNLIMITED,
                CONCURRENCY_ONE_CLIENT, /* only if a server's request could not be attributed otherwise */
                CONCURRENCY_ONE_REQUEST,
        } concurrency;
        bool is_exclusive;        /* a session has one client at a time */
        bool is_private;          /* and never passes to another client, except within a scope */
        bool is_single_use;       /* and has the client's own environment and progress tokens */
        bool is_relayed;          /* and is started by the client's shim; its bytes are relayed unedited */
        bool limits_each_profile; /* max_sessions applies to each group of compatible sessions */
        bool is_singleton;        /* one process serves all clients, whatever their capabilities */
        bool defers_cancellation; /* a cancelled request gets the drain timeout to finish undisturbed */
};

/* The numeric pool options, with their defaults resolved. A duration may be TIMEOUT_INFINITE. */
struct pool_limits {
        uint32_t max_sessions;
        uint32_t spare_count;
        uint64_t idle_timeout;
        uint64_t wait_timeout;
        uint64_t lock_timeout; /* of a wait for the execution lock */
        uint64_t call_timeout;
        uint64_t drain_timeout;
        uint64_t max_lifetime;
        uint64_t max_scope_lifetime;
        uint64_t park_after;
        bool allows_parking;
        bool keeps_detached;
};

const struct pool_policy *get_pool_policy(const struct options *options, bool has_shim);
struct pool_limits get_pool_limits(const struct options *options);
