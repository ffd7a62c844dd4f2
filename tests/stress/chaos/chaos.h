#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "common/message.h"
#include "common/options.h"

constexpr unsigned MAX_NONCES = 1 << 24;
#define EXECUTION_COUNT_FILE "execution_counts" /* one byte for each nonce, incremented by servers */

/* Set for a server whose host waits for its exit. Its detached descendants would not be terminated. */
#define CLEAN_EXIT_VARIABLE "CLEAN_EXIT"

_Atomic uint8_t *map_execution_counts(void);

/* The statistics that a server includes in each result. */
struct server_report {
        int64_t nonce;
        int64_t pid;
        int64_t tenant;
        int64_t caller_count;       /* changes of host or scope between consecutive calls */
        int64_t overlap_count;      /* calls that began while another was running */
        int64_t cross_client_count; /* the same, where the other was another host's */
};

int server_main(void);

constexpr unsigned MAX_CALLS = 6;

struct chaos_call {
        uint32_t nonce;
        enum {
                CALL_PENDING,
                CALL_CANCELLED,
                CALL_COMPLETED
        } state;
};

/* One `mcpool run` process, and the state of its simulated host. */
struct chaos_host {
        pid_t pid;
        int input;
        int output;
        struct buffer output_buffer;
        enum pool_mode mode;
        unsigned tenant;
        unsigned scope; /* 0 for none */
        uint32_t serial;

        unsigned total_call_count;
        unsigned call_count;
        struct chaos_call calls[MAX_CALLS];
        bool will_be_killed; /* it ends by SIGKILL instead of EOF */
        bool is_dedicated;
        bool is_piping;         /* it sends all its requests and EOF without waiting */
        bool was_server_killed; /* its dedicated server or keeper has been killed */
        bool is_initialized;
        uint64_t last_output_at;
        uint64_t started_at;
        uint64_t broker_kill_count; /* when it started */

        pid_t server; /* the server with its session state; 0 after an error */
};

struct chaos {
        unsigned short random[3];
        _Atomic uint8_t *execution_counts;
        uint32_t last_nonce;
        uint32_t last_serial;
        const char *program;

        uint64_t client_kill_count, server_kill_count, keeper_kill_count, broker_kill_count, stop_count;
        uint64_t keeper_killed_at;
        uint64_t result_count, error_count, violation_count;
        uint64_t killed_at[1 << 16]; /* indexed by a server's pid modulo the size, so old entries may collide
                                      */
};

static inline unsigned get_random_index(struct chaos *chaos, unsigned count) {
        return (unsigned)nrand48(chaos->random) % count;
}

void report_violation(struct chaos *chaos, const struct chaos_host *host, const char *format, ...)
        PRINTF_LIKE(3);

void host_start(struct chaos *chaos, struct chaos_host *host);
void host_read(struct chaos *chaos, struct chaos_host *host);
void host_kill(struct chaos_host *host); /* sends SIGKILL; the process is reaped later */

/* Fault injection. These act only on descendants of this process. */
pid_t find_broker(void); /* 0 if none runs */
/* These two select the server of `host` if it is dedicated, and otherwise a pooled server. */
void kill_server(struct chaos *chaos, struct chaos_host *host);
void kill_keeper(struct chaos *chaos, struct chaos_host *host);
void kill_broker(struct chaos *chaos);
void stop_random_process(struct chaos *chaos); /* resumes the previous one first */
void resume_stopped_process(void);
