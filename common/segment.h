#pragma once

#include <stdint.h>

/*
 * The layout of the shared memory segment. Only broker threads write it; clients map it read-only.
 *
 * Records refer to each other by index, and index 0 means none. A record's state is one 64-bit state word.
 * Its other fields are written before that word is published or, where marked "live", later by one thread
 * with atomic stores. A reader copies a record, and discards the copy if the generation has changed.
 */

constexpr uint64_t SEGMENT_MAGIC = 0x316c6f6f70636d00;
constexpr int SEGMENT_VERSION = 1;

constexpr int SEGMENT_MAX_WORKERS = 64;
constexpr int SEGMENT_MAX_CLIENTS = 32768;
constexpr int SEGMENT_MAX_POOLS = 32768;
constexpr int SEGMENT_MAX_SESSIONS = 32768;
constexpr int SEGMENT_MAX_LEASES = 65536;

/* A state word is generation:32, owner:24, state:8. The owner is a client index. State 0 is a free record. */
static inline uint64_t state_word_make(uint32_t generation, uint32_t owner, unsigned state) {
        return (uint64_t)generation << 32 | (uint64_t)owner << 8 | state;
}

static inline unsigned state_word_get_state(uint64_t state_word) {
        return state_word & 0xff;
}

static inline uint32_t state_word_get_owner(uint64_t state_word) {
        return (uint32_t)state_word >> 8;
}

static inline uint32_t state_word_get_generation(uint64_t state_word) {
        return (uint32_t)(state_word >> 32);
}

/* The states of client, pool and lease records. */
enum record_state : uint8_t {
        RECORD_FREE,
        RECORD_LIVE,
        RECORD_DEAD, /* a client that has died, or a lease that the reclaimer has marked */
};

enum session_state : uint8_t {
        SESSION_FREE,
        SESSION_STARTING, /* counted but unowned: about to be granted, or an era probe */
        SESSION_SPARE,    /* started, with no handshake */
        SESSION_LEASED,   /* exclusive to one client */
        SESSION_SHARED,
        SESSION_DRAINING,
        SESSION_IDLE,
        SESSION_HELD, /* reserved for a scope that has no connection */
        SESSION_CLOSING,
        SESSION_STATE_COUNT,
};

enum lease_status : uint32_t {
        LEASE_STATUS_UNBOUND, /* needs no session at the moment */
        LEASE_STATUS_WAITING,
        LEASE_STATUS_BOUND,
        LEASE_STATUS_PARKED,
};

enum era : uint8_t {
        ERA_UNKNOWN,
        ERA_LEGACY, /* up to 2025-11-25: starts with `initialize` */
        ERA_MODERN,
        ERA_BARE, /* legacy requests with no preceding `initialize` */
};

enum close_reason : uint32_t {
        CLOSE_RELEASED,
        CLOSE_CLIENT_DIED,
        CLOSE_ABANDONED_CALL,
        CLOSE_PARKED,
        CLOSE_IDLE_TIMEOUT,
        CLOSE_LIFETIME,
        CLOSE_EVICTED,
        CLOSE_STALE,
        CLOSE_RESTARTED,
        CLOSE_SCOPE_ENDED,
        CLOSE_PROBED,
        CLOSE_START_FAILED,
        CLOSE_SERVER_LOST,
        CLOSE_EXPIRED,
        CLOSE_SHUTDOWN,
        CLOSE_REASON_COUNT,
};

const char *session_state_get_name(enum session_state state);
const char *close_reason_get_name(enum close_reason reason); /* lower_snake_case */
const char *era_get_name(enum era era);
const char *lease_status_get_name(enum lease_status status);

struct record {
        uint64_t state_word; /* any broker thread, by compare-and-swap */
        uint32_t next_free;  /* the free and retired stacks */
        uint32_t worker;     /* the home worker */
};

struct shared_client {
        struct record record;
        uint64_t created_at;
        uint32_t pid;
        uint32_t host_pid; /* 0 unless the client is a shim */
};

struct shared_pool {
        struct record record;
        uint64_t call_count;          /* live */
        uint64_t start_count;         /* live */
        uint64_t avoided_start_count; /* live: leases served with no process started for them */
        uint32_t first_session;       /* live */
        uint32_t waiting_count;       /* live */
        uint32_t parked_kib;          /* live: the PSS of the last session to be parked */
        uint16_t mode;                /* enum pool_mode */
        uint16_t is_remote;
        char name[72];            /* printable, null-terminated, and free of secrets */
        char key_difference[128]; /* likewise: how its key differs from an earlier pool of the same command */
};

struct shared_session {
        struct record record;
        uint64_t created_at;
        uint64_t idle_started_at; /* live */
        uint64_t call_count;      /* live */
        uint32_t pool;
        uint32_t next_in_pool; /* live, as are all fields below */
        uint32_t pid;          /* 0 while it starts, and for a remote session */
        uint32_t keeper_pid;   /* the server's process tree is this process's descendants */
        uint32_t in_flight_count;
        enum era era;
        uint8_t is_ready; /* the server has sent output */
        uint8_t is_scoped;
        uint8_t is_stateful; /* it has received requests other than `initialize` and lists */
};

struct shared_lease {
        struct record record;
        uint64_t created_at;
        uint32_t pool;
        uint32_t session;         /* live */
        enum lease_status status; /* live */
        uint8_t padding[28];
};

/* Bucket i counts requests that took at most 2^i microseconds. The last bucket has no upper bound. */
constexpr int SEGMENT_LATENCY_BUCKETS = 28;

/* Monotonic counters. Each worker has one instance, and is its only writer. */
struct [[gnu::aligned(64)]] shared_counters {
        uint64_t checkout_count;
        uint64_t call_count;  /* requests that a server responded to */
        uint64_t error_count; /* requests that the broker failed */
        uint64_t cancel_count;
        uint64_t start_count;
        uint64_t avoided_start_count;
        uint64_t unpark_count;
        uint64_t reclaimed_count; /* leases of dead clients */
        uint64_t close_count[CLOSE_REASON_COUNT];
        uint64_t latency_sum;
        uint64_t latency[SEGMENT_LATENCY_BUCKETS];
};

struct [[gnu::aligned(64)]] shared_table {
        uint64_t free_top;    /* tag:32, index:32 */
        uint32_t retired_top; /* freed, and waiting for an epoch grace period */
        uint32_t used_count;  /* no record above this index has ever been used */
};

struct segment {
        uint64_t magic;
        uint32_t version;
        uint32_t broker_pid;
        uint64_t created_at;
        uint32_t worker_count;
        uint32_t max_sessions;
        uint32_t session_count; /* any worker, by compare-and-swap */
        uint32_t pending_teardown_count;
        uint64_t completed_teardown_count;
        uint64_t teardown_failure_count;
        uint64_t dropped_log_line_count;

        struct shared_table client_table, pool_table, session_table, lease_table;
        struct shared_counters counters[SEGMENT_MAX_WORKERS];
        struct shared_client clients[SEGMENT_MAX_CLIENTS];
        struct shared_pool pools[SEGMENT_MAX_POOLS];
        struct shared_session sessions[SEGMENT_MAX_SESSIONS];
        struct shared_lease leases[SEGMENT_MAX_LEASES];
};

static_assert(sizeof(struct shared_client) == 32, "shared layout changed");
static_assert(sizeof(struct shared_pool) == 256, "shared layout changed");
static_assert(sizeof(struct shared_session) == 64, "shared layout changed");
static_assert(sizeof(struct shared_lease) == 64, "shared layout changed");
static_assert(sizeof(struct shared_counters) == 448, "shared layout changed");
static_assert(sizeof(struct segment) == 15757632, "shared layout changed");
