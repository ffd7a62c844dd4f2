#pragma once

#include "common/keeper.h"
#include "common/spec.h"

/* What the broker passes to the keeper of a pooled server. Descriptors 0 to 2 are the server's. */

constexpr int KEEPER_CONTROL_FD = 3;    /* a SOCK_SEQPACKET socket to the broker */
constexpr int KEEPER_PARAMETERS_FD = 4; /* a memfd, so that no secret appears in the keeper's arguments */
constexpr int KEEPER_FD_COUNT = 5;

/* Followed by NUL-terminated strings: executable, directory, on-stop command, arguments, environment. */
struct exec_parameters {
        uint32_t argument_count;
        uint32_t variable_count;
        uint32_t umask;
        int32_t nice;
        struct rlimit limits[SPEC_LIMIT_COUNT];
        struct process_settings settings;
};
