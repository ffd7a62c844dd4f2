#include "client/cli/recursion_guard.h"

#include <inttypes.h>

#include "client/cli/cli.h"
#include "client/cli/segment_map.h"
#include "common/keeper.h"
#include "common/proctree.h"

#define CHAIN_VARIABLE "MCPOOL_NESTED"
constexpr size_t CHAIN_ENTRY_SIZE = sizeof("0123456789abcdef,") - 1;
constexpr size_t MAX_DEPTH = 8;

/* Returns the pid of the keeper whose server's process session contains this process, or 0. */
static pid_t find_keeper(void) {
        pid_t session = getsid(0);

        for (pid_t ancestor = getppid(); ancestor > 0; ancestor = proctree_get_parent(ancestor)) {
                if (proctree_has_name(ancestor, KEEPER_PROGRAM))
                        return ancestor;
                if (getsid(ancestor) != session)
                        break;
        }
        return 0;
}

/* Hashes `text` with its NUL. A collision would only reject one nested server. */
static uint64_t fnv1a_update(uint64_t hash, const char *text) {
        do
                hash = (hash ^ (uint8_t)*text) * UINT64_C(0x100000001b3);
        while (*text++);
        return hash;
}

static int report_recursion(void) {
        return cli_fail(EXIT_FAILURE, "recursive invocation: this server invokes itself through "
                                      "mcpool; remove mcpool from its command or script");
}

int recursion_guard_mark(struct spec *spec) {
        const char *command_chain = getenv(CHAIN_VARIABLE) ?: "";
        uint64_t hash = fnv1a_update(fnv1a_update(UINT64_C(0xcbf29ce484222325), spec->directory ?: ""),
                                     spec->executable ?: "");
        char command_hash[CHAIN_ENTRY_SIZE + 1], extended_chain[MAX_DEPTH * CHAIN_ENTRY_SIZE + 1];

        for (size_t i = 0; i < spec->arguments.count; i++)
                hash = fnv1a_update(hash, spec->arguments.items[i]);
        snprintf(command_hash, sizeof(command_hash), "%016" PRIx64 ",", hash);
        if (strstr(command_chain, command_hash) ||
            (size_t)snprintf(extended_chain, sizeof(extended_chain), "%s%s", command_chain, command_hash) >=
                    sizeof(extended_chain))
                return report_recursion();
        if (string_list_set_variable(&spec->environment, CHAIN_VARIABLE, extended_chain) < 0)
                return cli_fail(EXIT_FAILURE, "out of memory");
        return 0;
}

/* A named server gets none of its client's environment, so CHAIN_VARIABLE cannot reveal its recursion. */
static bool is_keeper_of_server(pid_t keeper_pid, const char *name, const char *socket_path) {
        CLEANUP(snapshot_deinit) struct snapshot snapshot = {};

        if (!segment_read_snapshot(&snapshot, socket_path))
                return false;
        for (uint32_t i = 1; i < snapshot.sessions_end; i++)
                if (snapshot.sessions[i].keeper_pid == (uint32_t)keeper_pid)
                        return !strcmp(snapshot.pools[snapshot.sessions[i].pool].name, name);
        return false;
}

int recursion_guard_check(struct spec *spec, const char *socket_path) {
        if (spec->executable)
                return getenv(CHAIN_VARIABLE) || find_keeper() ? recursion_guard_mark(spec) : 0;

        pid_t keeper_pid = spec->server ? find_keeper() : 0;
        return keeper_pid && is_keeper_of_server(keeper_pid, spec->server, socket_path) ? report_recursion()
                                                                                        : 0;
}
