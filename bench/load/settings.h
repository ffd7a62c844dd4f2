#pragma once

#include "common/util.h"

/* The runner sets these before a scenario starts. A scenario runs in its own empty directory. */
struct settings {
        const char *build_directory;
        const char *source_directory;
        bool is_quick; /* fewer rounds, shorter rounds and fewer clients */
        bool includes_peers;
};

extern struct settings settings;

/* The file that receives the stderr of a scenario's child processes. */
#define SCENARIO_LOG "stderr.log"

static inline unsigned select_by_run_length(unsigned full, unsigned quick) {
        return settings.is_quick ? quick : full;
}
