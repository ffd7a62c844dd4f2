#include "common/host_file.h"

struct traversal {
        const struct document *document;
        host_visitor *visitor;
        void *context;
        struct buffer *error_message;
        bool found_table;
};

const struct node *host_next_argument(const struct host_server *server, const struct node *argument) {
        return argument->parent == server->arguments ? node_get_next_sibling(argument)
                                                     : node_get_first_child(server->arguments);
}

bool host_argument_is_shim(const struct host_server *server, const struct node *argument) {
        return argument && strcmp(basename(argument->text.data), SHIM_NAME) == 0 &&
               node_equals(host_next_argument(server, argument), "run");
}

static int parse_command(struct host_server *server, struct buffer *error_message) {
        const struct node *command = node_get(server->entry, "command");

        /* Zed's older form is "command": { "path", "args", "env" }. */
        server->launch = node_is(command, NODE_OBJECT) ? command : server->entry;
        if (server->launch == command)
                command = node_get(command, "path");
        if (!command)
                return 0;

        /* In opencode, "command" is an array that includes the arguments. */
        bool has_arguments = command->type == NODE_ARRAY;
        const struct node *arguments = has_arguments ? command : node_get(server->launch, "args");
        const struct node *first = has_arguments ? node_get_first_child(command) : command;
        if (!node_is(first, NODE_STRING))
                return host_server_fail(server, command, error_message, "the command must be a string");
        if (arguments && arguments->type != NODE_ARRAY)
                return host_server_fail(server, arguments, error_message,
                                        "\"args\" must be a list, as [\"-y\", \"name\"]");
        FOREACH_CHILD(argument, arguments)
                if (!node_is_scalar(argument))
                        return host_server_fail(server, argument, error_message,
                                                "each argument must be a string");

        server->command = first->text.size ? first : nullptr;
        server->arguments = arguments;
        return 0;
}

static int parse_url(struct host_server *server, struct buffer *error_message) {
        static const char *const url_keys[] = { "httpUrl", "url", "serverUrl" };

        for (size_t i = 0; i < ARRAY_SIZE(url_keys) && !server->url; i++) {
                const struct node *url = node_get(server->entry, url_keys[i]);

                if (url && url->type != NODE_STRING)
                        return host_server_fail(server, url, error_message, "\"%s\" must be a string",
                                                url_keys[i]);
                if (url && url->text.size)
                        server->url = url;
        }
        return 0;
}

/* JSON has no comments, so members such as "//" and "_comment" are used in their place. */
static bool is_comment_key(const struct node *member) {
        return member->type != NODE_OBJECT && member->key.size && strchr("/_#$", member->key.data[0]);
}

static int visit_entry(struct traversal *traversal, const struct node *entry, const struct node *project) {
        struct host_server server = { .document = traversal->document, .entry = entry, .project = project };
        struct buffer *error_message = traversal->error_message;

        if (entry->type != NODE_OBJECT)
                return host_server_fail(&server, entry, error_message,
                                        "expected an object with a command or a url");

        int r = parse_command(&server, error_message) ?: parse_url(&server, error_message);
        if (r < 0)
                return r;

        /* An entry may have both a command and a URL after a change of transport. Then "type" decides. */
        const struct node *type = node_get(entry, "type");
        if (type && server.command && server.url)
                *(node_equals(type, "stdio") || node_equals(type, "local") ? &server.url : &server.command) =
                        nullptr;
        server.is_disabled = node_equals(node_get(entry, "disabled"), "true") ||
                             node_equals(node_get(entry, "enabled"), "false");
        return traversal->visitor(&server, traversal->context, error_message);
}

static int visit_table(struct traversal *traversal, const struct node *table, const struct node *project) {
        if (!table)
                return 0;
        if (table->type != NODE_OBJECT)
                return document_fail(traversal->document, table->source.data, traversal->error_message,
                                     "\"%s\" must be an object with a member for each server",
                                     table->key.data);

        traversal->found_table = true;
        int r = 0;
        FOREACH_CHILD(entry, table)
                if (r == 0 && entry->type != NODE_NULL && !is_comment_key(entry))
                        r = visit_entry(traversal, entry, project);
        return r;
}

/* "mcp" contains the servers in opencode, other settings in Gemini, and "servers" in VS Code. */
static const struct node *find_table_under_mcp(const struct node *root) {
        const struct node *mcp = node_get(root, "mcp");
        const struct node *servers = node_get(mcp, "servers");

        if (servers && !node_is(node_get(servers, "type"), NODE_STRING))
                return servers;
        FOREACH_CHILD(member, mcp)
                if (member->type != NODE_OBJECT && !is_comment_key(member))
                        return nullptr;
        return mcp;
}

int host_file_visit(const struct document *document, host_visitor *visitor, void *context,
                    struct buffer *error_message) {
        static const char *const table_keys[] = { "mcpServers", "servers", "context_servers", "mcp_servers",
                                                  "mcp.servers" };
        struct traversal traversal = { document, visitor, context, error_message, false };
        const struct node *root = document->root;
        int r = visit_table(&traversal, find_table_under_mcp(root), nullptr);

        for (size_t i = 0; i < ARRAY_SIZE(table_keys) && r == 0; i++)
                r = visit_table(&traversal, node_get(root, table_keys[i]), nullptr);
        FOREACH_CHILD(project, node_get(root, "projects"))
                if (r == 0 && project->key.size)
                        r = visit_table(&traversal, node_get(project, "mcpServers"), project);

        if (r < 0 || traversal.found_table)
                return r;
        document_fail(document, root->source.data, error_message, "no servers: expected %s",
                      document->syntax == SYNTAX_TOML
                              ? "[mcp_servers.NAME]"
                              : "\"mcpServers\", \"servers\", \"context_servers\" or \"mcp\" at the top");
        return -ENODATA;
}
