#include "broker/config/config.h"

#include <pthread.h>

#include "broker/base/log.h"
#include "broker/base/string_set.h"
#include "broker/config/entry.h"
#include "broker/key/key.h"
#include "common/error.h"
#include "common/frame.h"

constexpr size_t MAX_SERVERS = 4096;

struct server_entry {
        struct spec *spec;           /* nullptr if it cannot be started */
        struct buffer error_message; /* why `spec` is nullptr */
        bool is_disabled;
        bool is_project_scoped;
        SLIST_ENTRY(server_entry) link;
        char name[];
};

SLIST_HEAD(server_list, server_entry);

struct config {
        char *path;
        char *socket;
        struct spec *base;

        pthread_mutex_t lock;       /* held only to copy a spec or to replace `servers` */
        struct server_list servers; /* the main thread writes under the lock; others read under it */
};

struct loader {
        struct entry_context context;
        struct server_list servers;
        size_t server_count;
};

static void server_list_deinit(struct server_list *list) {
        for (struct server_entry *server; (server = SLIST_FIRST(list));) {
                SLIST_REMOVE_HEAD(list, link);
                spec_free(server->spec);
                buffer_deinit(&server->error_message);
                free(server);
        }
}

/* Returns the match that was loaded last, so that a project's server overrides the user's. */
static struct server_entry *find_server(const struct server_list *list, const char *name) {
        struct server_entry *server;

        SLIST_FOREACH(server, list, link)
                if (strcmp(server->name, name) == 0)
                        break;
        return server;
}

static int load_server(const struct host_server *entry, void *context, struct buffer *error_message) {
        struct loader *loader = context;
        const struct node *node = entry->entry;
        const char *name = node->key.data;

        if (entry->project &&
            !span_equal(entry->project->key, span_from_string(loader->context.base->directory)))
                return 0;
        if (!*name || strlen(name) != node->key.size)
                return host_server_fail(entry, node, error_message, "the name is empty or contains a NUL");
        if (++loader->server_count > MAX_SERVERS)
                return host_server_fail(entry, node, error_message, "more than %zu servers", MAX_SERVERS);

        const struct server_entry *duplicate = find_server(&loader->servers, name);
        if (duplicate && duplicate->is_project_scoped == (entry->project != nullptr))
                return host_server_fail(entry, node, error_message, "the name is defined twice");

        struct server_entry *server = calloc(1, sizeof(*server) + strlen(name) + 1);
        if (!server)
                return error_format(error_message, -ENOMEM, "out of memory");
        SLIST_INSERT_HEAD(&loader->servers, server, link);
        memcpy(server->name, name, strlen(name) + 1);
        server->is_project_scoped = entry->project;
        server->is_disabled = entry->is_disabled;
        if (server->is_disabled) {
                host_server_fail(entry, node, &server->error_message, "the entry is disabled");
                return 0;
        }

        int r = entry_to_spec(&loader->context, entry, &server->spec, &server->error_message);
        return r < 0 ? error_format(error_message, r, "%s", buffer_to_string(&server->error_message)) : 0;
}

/* Returns the directory of the absolute `path`, or its parent if it is a host's settings directory. */
static char *find_workspace(const char *path) {
        char *directory = strndup(path, (size_t)(basename(path) - path));
        char *workspace = directory ? realpath(directory, nullptr) : nullptr;
        char *slash = workspace ? strrchr(workspace, '/') : nullptr;

        free(directory);
        if (slash &&
            SPAN_IS_ONE_OF(span_from_string(slash + 1), ".vscode", ".cursor", ".gemini", ".zed", ".codex"))
                slash[slash == workspace] = '\0'; /* keeps the slash of the root directory */
        return workspace;
}

static int load_servers(const struct config *config, struct server_list *out, struct buffer *error_message) {
        CLEANUP(document_deinit) struct document document = {};
        int r = document_read(&document, config->path, error_message);

        if (r < 0)
                return r;

        CLEANUP(freep) char *workspace = find_workspace(config->path);
        if (!workspace)
                return error_format_errno(error_message, "cannot find the directory of %s", config->path);

        struct loader loader = { .context = { config->base, config->socket, workspace } };
        r = host_file_visit(&document, load_server, &loader, error_message);
        *out = loader.servers;
        return r;
}

/* Compares the wire encodings, so that a new field of struct spec is included automatically. */
static bool is_same_spec(struct spec *a, struct spec *b) {
        CLEANUP(buffer_deinit) struct buffer first = {}, second = {};

        return a && b && frame_encode(&(struct frame){ .type = FRAME_CHECKOUT, .spec = a }, &first) == 0 &&
               frame_encode(&(struct frame){ .type = FRAME_CHECKOUT, .spec = b }, &second) == 0 &&
               span_equal(buffer_to_span(&first), buffer_to_span(&second));
}

/* Returns whether `server`, of the list `old`, was in use and is modified or absent in the list `new`. */
static bool has_changed(const struct server_entry *server, const struct server_list *old,
                        const struct server_list *new) {
        const struct server_entry *successor = find_server(new, server->name);

        return server->spec && server == find_server(old, server->name) &&
               !(successor && is_same_spec(server->spec, successor->spec));
}

int config_reload(struct config *config, struct string_list *changed, struct buffer *error_message) {
        CLEANUP(server_list_deinit) struct server_list servers = {};
        struct server_entry *server;
        int r = config->path ? load_servers(config, &servers, error_message) : 0;

        if (r < 0)
                return r;
        SLIST_FOREACH(server, &config->servers, link)
                if (has_changed(server, &config->servers, &servers) &&
                    string_list_add(changed, span_from_string(server->name)) < 0)
                        return error_format(error_message, -ENOMEM, "out of memory");
        SLIST_FOREACH(server, &servers, link)
                if (!server->spec && !server->is_disabled)
                        log_warning(nullptr, "%.*s", SPAN_ARGS(buffer_to_span(&server->error_message)));

        struct server_list loaded = servers;
        pthread_mutex_lock(&config->lock);
        servers = config->servers; /* freed on return */
        config->servers = loaded;
        pthread_mutex_unlock(&config->lock);
        return 0;
}

int config_new(struct config **out, const char *path, const struct spec *base, const char *socket,
               struct buffer *error_message) {
        struct config *config = malloc(sizeof(*config));

        if (!config)
                return error_format(error_message, -ENOMEM, "out of memory");
        *config = (struct config){ .socket = strdup(socket), .lock = PTHREAD_MUTEX_INITIALIZER };

        /* Make the path absolute, because the broker may change its working directory. */
        bool is_relative = path && path[0] != '/';
        if (path && asprintf(&config->path, "%s%s%s", is_relative ? base->directory : "",
                             is_relative ? "/" : "", path) < 0)
                config->path = nullptr;

        int r = config->socket && (config->path || !path) && spec_copy(&config->base, base) == 0
                        ? config_reload(config, &(struct string_list){}, error_message)
                        : error_format(error_message, -ENOMEM, "out of memory");
        *out = r < 0 ? config_free(config) : config;
        return r;
}

struct config *config_free(struct config *config) {
        if (!config)
                return nullptr;
        server_list_deinit(&config->servers);
        pthread_mutex_destroy(&config->lock);
        spec_free(config->base);
        free(config->socket);
        free(config->path);
        free(config);
        return nullptr;
}

static int copy_server(const struct config *config, const char *name, struct spec **out,
                       struct buffer *error_message) {
        const struct server_entry *server = find_server(&config->servers, name);

        if (!server) {
                buffer_append(error_message, SPAN("no server is named \""));
                buffer_append_printable(error_message, span_from_string(name));
                if (config->path)
                        return error_format(error_message, -ENOENT, "\" in %s", config->path);
                return error_format(error_message, -ENOENT, "\": mcpoold was started without --config");
        }
        if (!server->spec)
                return error_format(error_message, server->is_disabled ? -ENOENT : -EINVAL, "%.*s",
                                    SPAN_ARGS(buffer_to_span(&server->error_message)));
        return spec_copy(out, server->spec) < 0 ? error_format(error_message, -ENOMEM, "out of memory") : 0;
}

/* Prepends "<SOCKET NAME>" to the client's chain. If the chain already contains it, the client is a
 * descendant of the server that it requests, which would recurse without limit. */
static int extend_server_chain(const struct config *config, const char *name, const struct spec *client,
                               struct spec *spec, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer chain = {};
        const char *inherited =
                client ? string_list_get_variable(&client->environment, SERVER_CHAIN_VARIABLE) : nullptr;

        buffer_printf(&chain, "<%s %s>", config->socket, name);
        if (inherited && strstr(inherited, buffer_to_string(&chain)))
                return error_format(error_message, -ELOOP,
                                    "the server invokes itself through `mcpool run --server`");
        buffer_append(&chain, span_from_string(inherited));

        int r = string_list_set_variable(&spec->environment, SERVER_CHAIN_VARIABLE, buffer_to_string(&chain));
        return r < 0 || chain.failed ? error_format(error_message, -ENOMEM, "out of memory") : 0;
}

int config_resolve(struct config *config, const char *name, const struct spec *client, struct spec **out,
                   struct buffer *error_message) {
        CLEANUP(spec_freep) struct spec *spec = nullptr;

        pthread_mutex_lock(&config->lock);
        int r = copy_server(config, name, &spec, error_message);
        pthread_mutex_unlock(&config->lock);

        if (r == 0)
                r = extend_server_chain(config, name, client, spec, error_message);
        if (r < 0)
                return r;
        if (client) {
                spec->nice = client->nice;
                spec->settings = client->settings;
                memcpy(spec->limits, client->limits, sizeof(spec->limits));
                if (options_overlay(&spec->options, &client->options) < 0)
                        return error_format(error_message, -ENOMEM, "out of memory");
        }

        r = spec_resolve(spec, error_message) ?: spec_check(spec, error_message);
        if (r < 0)
                return r == -ENOENT ? -ENOEXEC : r; /* -ENOENT is reserved for an unknown server name */
        *out = spec;
        spec = nullptr;
        return 0;
}
