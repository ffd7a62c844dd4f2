#pragma once

#include "bench/load/process.h"
#include "common/segment.h"

/* The listener's bearer token. It protects only a short-lived test server on loopback. */
#define BROKER_TOKEN "bench-0123456789abcdef0123456789abcdef"

/*
 * An mcpoold process with its own socket. The first three fields are the parameters of broker_start(). With
 * `has_listener`, it serves `server` at /mcp/MODE for each mode.
 */
struct broker {
        unsigned thread_count; /* 0 for the default */
        bool has_listener;
        struct command server; /* defaults to the legacy echo server */

        pid_t pid;
        uint16_t port;
        const char *socket;
        const struct segment *segment;
};

void broker_start(struct broker *broker);
void broker_stop(struct broker *broker);

struct record_counts {
        unsigned key_count;
        unsigned session_count;
        unsigned lease_count;
};

struct record_counts broker_count_records(const struct broker *broker);

double broker_get_data_memory(const struct broker *broker);

struct command get_echo_command(bool is_modern);
