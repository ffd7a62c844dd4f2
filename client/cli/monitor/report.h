#pragma once

#include "common/endpoint.h"
#include "common/snapshot.h"

/* The data of status, top and doctor: a snapshot, plus measurements from /proc and derived totals. */

struct totals {
        uint32_t session_count;
        uint32_t in_flight_count;
        uint32_t lease_count;
        uint32_t waiting_count;
        uint32_t parked_count;
        uint32_t avoided_count; /* processes saved: one per parked lease, and per extra lease of a session */
        uint32_t unknown_size_count; /* the avoided processes whose size is unknown */
        uint64_t memory;             /* PSS of the servers' trees */
        uint64_t memory_unleased;    /* the part used by spare, idle and held sessions */
        uint64_t memory_saved;       /* the avoided processes, each at its pool's server size */
};

struct pool_report {
        struct totals totals;
        uint32_t measured_count; /* sessions included in totals.memory */
        double call_rate;        /* calls per second since the previous report */
};

struct session_report {
        uint32_t lease_count;
        uint64_t memory;
        uint64_t measured_at;
};

struct report {
        struct snapshot snapshot;
        const char *socket_path;
        bool is_stopped; /* by a signal or a debugger */
        struct totals total;
        struct pool_report *pools; /* indexed as in the snapshot */
        struct session_report *sessions;
};

/*
 * `previous` is an earlier report or nullptr. It provides the baseline for rates, and recent memory
 * measurements, which are slow to repeat. Returns as segment_map(). The report always needs report_deinit().
 */
[[nodiscard]] int report_collect(struct report *report, const struct endpoint *endpoint,
                                 const struct report *previous, struct buffer *error_message);
void report_deinit(struct report *report);

bool report_has_same_broker(const struct report *report, const struct report *previous);
uint64_t report_get_age(const struct report *report, uint64_t created_at);

/* Returns `count` divided by the seconds between the two reports. */
double report_get_rate(const struct report *report, const struct report *previous, uint64_t count);

/* Returns how long the session has had no call in flight, or TIMEOUT_INFINITE if it has one. */
uint64_t report_get_idle_time(const struct report *report, const struct shared_session *session);

/* Returns the client that owns a session or lease; a zeroed record if there is none. */
const struct shared_client *report_get_owner(const struct report *report, const struct record *record);

struct process_info {
        char name[16]; /* the kernel's short name, never the command line; not escaped */
        bool is_stopped;
};

/* Returns zeros for pid 0, and for a process that has exited. */
struct process_info read_process_info(uint32_t pid);

/* A program that links the library is its own host. */
static inline uint32_t get_host_pid(const struct shared_client *client) {
        return client->host_pid ? client->host_pid : client->pid;
}
