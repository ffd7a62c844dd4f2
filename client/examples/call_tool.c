/*
 * Calls one tool of a pooled server. A second run finds the server already started.
 *
 *      cc call_tool.c $(pkg-config --cflags --libs mcpool) -o call-tool
 *      ./call-tool echo '{"message":"hello"}' npx -y @modelcontextprotocol/server-everything
 */

#include <mcpool.h>
#include <stdio.h>

#define TIMEOUT_MS 60000

int main(int argc, char **argv) {
        struct mcpool *pool = NULL;
        struct mcpool_target *target = NULL;
        struct mcpool_lease *lease = NULL;
        struct mcpool_reply reply;

        if (argc < 4) {
                fprintf(stderr, "usage: %s TOOL JSON COMMAND [ARG...]\n", argv[0]);
                return 2;
        }

        int has_failed = mcpool_connect(&pool, NULL) < 0 ||
                         mcpool_target_command(&target, (const char *const *)&argv[3]) < 0 ||
                         mcpool_target_set(target, "mode", "reuse") < 0 ||
                         mcpool_checkout(&lease, pool, target, NULL, TIMEOUT_MS) < 0 ||
                         mcpool_call_tool(lease, argv[1], argv[2], TIMEOUT_MS, &reply) < 0;
        if (has_failed)
                fprintf(stderr, "%s\n", mcpool_error());
        else
                puts(reply.json);

        mcpool_return(lease);
        mcpool_target_free(target);
        mcpool_disconnect(pool);
        return has_failed;
}
