#include "broker/pool/policy.h"

/* The table is indexed by mode. Private mode without spares or a scope has two further policies. */
constexpr int POLICY_SINGLE_USE = MODE_SERIAL + 1;
constexpr int POLICY_DEDICATED = MODE_SERIAL + 2;

/* clang-format off */
static const struct pool_policy policies[] = {
        [MODE_PRIVATE]      = { .is_exclusive = true, .is_private = true },
        [MODE_REUSE]        = { .selection = SELECTION_IDLE, .is_exclusive = true },
        [MODE_SHARED]       = { .selection = SELECTION_LEAST_LOADED, .concurrency = CONCURRENCY_ONE_CLIENT,
                                .limits_each_profile = true },
        [MODE_SERIAL]       = { .selection = SELECTION_LEAST_LOADED, .concurrency = CONCURRENCY_ONE_REQUEST,
                                .is_singleton = true, .defers_cancellation = true },
        [POLICY_SINGLE_USE] = { .is_exclusive = true, .is_private = true, .is_single_use = true },
        [POLICY_DEDICATED]  = { .is_exclusive = true, .is_private = true, .is_single_use = true,
                                .is_relayed = true },
};
/* clang-format on */

const struct pool_policy *get_pool_policy(const struct options *options, bool has_shim) {
        if (options_is_dedicated(options))
                return &policies[has_shim ? POLICY_DEDICATED : POLICY_SINGLE_USE];
        return &policies[options->mode];
}

struct pool_limits get_pool_limits(const struct options *options) {
        /* Another client's call may take minutes, and a scope holds the state of a whole run. So the default
         * wait timeout does not apply to the lock, nor the default lifetime to a scope. */
        bool has_wait_timeout = options_is_set(options, OPTION_WAIT_TIMEOUT);
        bool has_lifetime = options_is_set(options, OPTION_MAX_LIFETIME);

        return (struct pool_limits){
                .max_sessions = options_get_max(options),
                .spare_count = options->spares,
                .idle_timeout = options->idle_timeout,
                .wait_timeout = options->wait_timeout,
                .lock_timeout = MIN(options->call_timeout,
                                    has_wait_timeout ? options->wait_timeout : TIMEOUT_INFINITE),
                .call_timeout = options->call_timeout,
                .drain_timeout = options->drain_timeout,
                .max_lifetime = options->max_lifetime,
                .max_scope_lifetime = has_lifetime ? options->max_lifetime : TIMEOUT_INFINITE,
                .park_after = options->park_after,
                .allows_parking = options_allow_parking(options),
                .keeps_detached = options->keep_detached,
        };
}
