#include "common/segment.h"

#include "common/util.h"

#define LOOK_UP_NAME(names, value) ((size_t)(value) < ARRAY_SIZE(names) ? (names)[value] : "unknown")

const char *session_state_get_name(enum session_state state) {
        static const char *const names[SESSION_STATE_COUNT] = {
                [SESSION_FREE] = "free",     [SESSION_STARTING] = "starting", [SESSION_SPARE] = "spare",
                [SESSION_LEASED] = "leased", [SESSION_SHARED] = "shared",     [SESSION_DRAINING] = "draining",
                [SESSION_IDLE] = "idle",     [SESSION_HELD] = "held",         [SESSION_CLOSING] = "closing",
        };

        return LOOK_UP_NAME(names, state);
}

const char *close_reason_get_name(enum close_reason reason) {
        static const char *const names[CLOSE_REASON_COUNT] = {
                [CLOSE_RELEASED] = "released",
                [CLOSE_CLIENT_DIED] = "client_died",
                [CLOSE_ABANDONED_CALL] = "abandoned_call",
                [CLOSE_PARKED] = "parked",
                [CLOSE_IDLE_TIMEOUT] = "idle_timeout",
                [CLOSE_LIFETIME] = "lifetime",
                [CLOSE_EVICTED] = "evicted",
                [CLOSE_STALE] = "stale",
                [CLOSE_RESTARTED] = "restarted",
                [CLOSE_SCOPE_ENDED] = "scope_ended",
                [CLOSE_PROBED] = "probed",
                [CLOSE_START_FAILED] = "start_failed",
                [CLOSE_SERVER_LOST] = "server_lost",
                [CLOSE_EXPIRED] = "expired",
                [CLOSE_SHUTDOWN] = "shutdown",
        };

        return LOOK_UP_NAME(names, reason);
}

const char *era_get_name(enum era era) {
        static const char *const names[] = { "unknown", "legacy", "modern", "bare" };

        return LOOK_UP_NAME(names, era);
}

const char *lease_status_get_name(enum lease_status status) {
        static const char *const names[] = { "unbound", "waiting", "bound", "parked" };

        return LOOK_UP_NAME(names, status);
}
