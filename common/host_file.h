#pragma once

#include "common/document.h"

/* Finds the server entries in the configuration files of MCP hosts, whose schemas differ. */

#define SHIM_NAME "mcpool"

struct host_server {
        const struct document *document;
        const struct node *entry;   /* an object; its key is the server's name */
        const struct node *project; /* its project in ~/.claude.json, keyed by directory */

        const struct node *command;   /* a string, or nullptr */
        const struct node *arguments; /* an array of scalars, or nullptr. It may begin with the command. */
        const struct node *launch;    /* the object that contains both, and the environment */
        const struct node *url;       /* a string, or nullptr */
        bool is_disabled;
};

/* Returns 0 to continue, or -errno with a description appended to `error_message`. */
typedef int host_visitor(const struct host_server *server, void *context, struct buffer *error_message);

/* Calls `visitor` for each server. Returns -ENODATA if there is no server table, -EINVAL for a bad entry. */
[[nodiscard]] int host_file_visit(const struct document *document, host_visitor *visitor, void *context,
                                  struct buffer *error_message);

/* As document_fail() at `node`, with the name of the server as a prefix. */
#define host_server_fail(server, node, error_message, format, ...)                                           \
        document_fail((server)->document, (node)->source.data, error_message, "server \"%s\": " format,      \
                      (server)->entry->key.data __VA_OPT__(, ) __VA_ARGS__)

/* The command-line argument after `argument`, or nullptr. The first is `server->command`. */
const struct node *host_next_argument(const struct host_server *server, const struct node *argument);

/* Whether the command line from `argument` starts with `mcpool run`. Accepts nullptr. */
bool host_argument_is_shim(const struct host_server *server, const struct node *argument);

static inline bool node_is_scalar(const struct node *node) {
        return node_is(node, NODE_STRING) || node_is(node, NODE_NUMBER) || node_is(node, NODE_BOOLEAN);
}
