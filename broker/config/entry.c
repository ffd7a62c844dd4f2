#include "broker/config/entry.h"

#include "broker/base/string_set.h"
#include "broker/config/variables.h"
#include "common/error.h"

/* The use of a value, which determines how it is expanded. */
enum usage {
        USAGE_SETTING, /* the default: of a variable, a header or an option */
        USAGE_ARGUMENT,
        USAGE_PATH,     /* may start with ~/ */
        USAGE_VERBATIM, /* a shell command, which is not expanded */
};

/* A function that takes a builder returns false on failure, after it has set `result`. */
struct builder {
        const struct entry_context *context;
        const struct host_server *server;
        const char *workspace;
        struct spec *spec;
        struct buffer text;   /* the last expanded value, NUL-terminated */
        struct buffer reason; /* of the failure, whose location is `error_node` */
        const struct node *error_node;
        int result;
};

/* `r` is the result of a function that was passed the builder's `reason` for its error message. */
static bool check_result(struct builder *builder, const struct node *node, int r) {
        builder->error_node = node;
        builder->result = r;
        return r == 0;
}

#define FAIL(builder, node, result, ...)                                                                     \
        check_result(builder, node, error_format(&(builder)->reason, result, __VA_ARGS__))

static bool check_memory(struct builder *builder, bool succeeded) {
        return succeeded || FAIL(builder, builder->server->entry, -ENOMEM, "out of memory");
}

/* As check_result(), but an error other than -ENOMEM makes only this entry unavailable. */
static bool check_available(struct builder *builder, const struct node *node, int r) {
        return check_result(builder, node, r < 0 && r != -ENOMEM ? ENTRY_E_UNAVAILABLE : r);
}

/* Appends to builder->text. Claude Desktop and Codex have no variables; only Gemini has $NAME everywhere. */
static bool append_expanded(struct builder *builder, const struct node *node, const char *text,
                            enum usage usage) {
        const struct host_server *server = builder->server;
        const char *file_name = basename(server->document->path);
        bool is_gemini = strcmp(file_name, "settings.json") == 0 &&
                         span_equal(server->entry->parent->key, SPAN("mcpServers"));
        struct variables variables = {
                .environment = &builder->context->base->environment,
                .server_environment = &builder->spec->environment,
                .workspace = builder->workspace,
                .expands_unbraced_names = is_gemini || usage == USAGE_SETTING,
                .keeps_server_variables = usage == USAGE_ARGUMENT,
        };
        const char *home = string_list_get_variable(variables.environment, "HOME");

        if (usage == USAGE_PATH && home && text[0] == '~' && (text[1] == '/' || !text[1])) {
                buffer_append(&builder->text, span_from_string(home));
                text++;
        }
        if (usage == USAGE_VERBATIM || server->document->syntax == SYNTAX_TOML ||
            strcmp(file_name, "claude_desktop_config.json") == 0)
                buffer_append(&builder->text, span_from_string(text));
        else if (!check_available(builder, node,
                                  variables_expand(&variables, text, &builder->text, &builder->reason)))
                return false;
        buffer_to_string(&builder->text);
        return check_memory(builder, !builder->text.failed);
}

static bool check_scalar(struct builder *builder, const struct node *node) {
        const struct node *named_node = node->key.data ? node : node->parent;

        if (!node_is_scalar(node))
                return FAIL(builder, node, -EINVAL, "\"%s\" must be a string", named_node->key.data);
        if (strlen(node->text.data) != node->text.size)
                return FAIL(builder, node, -EINVAL, "\"%s\" contains a NUL character", named_node->key.data);
        return true;
}

static bool expand_node(struct builder *builder, const struct node *node, enum usage usage) {
        buffer_clear(&builder->text);
        return check_scalar(builder, node) && append_expanded(builder, node, node->text.data, usage);
}

/* Resolves a relative path against the workspace. */
static bool expand_path(struct builder *builder, const struct node *node, struct buffer *path) {
        if (!expand_node(builder, node, USAGE_PATH))
                return false;
        if (builder->text.data[0] != '/')
                buffer_printf(path, "%s/", builder->workspace);
        buffer_append(path, buffer_to_span(&builder->text));
        buffer_to_string(path);
        return check_memory(builder, !path->failed);
}

/* Calls `set` for each member of `object`, which may be absent. */
static bool set_members(struct builder *builder, const struct node *object,
                        bool (*set)(struct builder *builder, const struct node *member)) {
        if (object && object->type != NODE_OBJECT)
                return FAIL(builder, object, -EINVAL, "\"%s\" must be an object", object->key.data);
        FOREACH_CHILD(member, object) {
                if (strlen(member->key.data) != member->key.size)
                        return FAIL(builder, member, -EINVAL, "a name in \"%s\" contains a NUL character",
                                    object->key.data);
                if (!set(builder, member))
                        return false;
        }
        return true;
}

static bool set_variable(struct builder *builder, const struct node *member) {
        bool is_removal = member->type == NODE_NULL;

        if (!member->key.size || strchr(member->key.data, '='))
                return FAIL(builder, member, -EINVAL, "a variable name is empty or contains '='");
        return (is_removal || expand_node(builder, member, USAGE_SETTING)) &&
               check_memory(builder,
                            string_list_set_variable(&builder->spec->environment, member->key.data,
                                                     is_removal ? nullptr : builder->text.data) == 0);
}

static bool read_environment_file(struct builder *builder, const struct node *node) {
        CLEANUP(buffer_deinit) struct buffer path = {}, text = {};

        if (!expand_path(builder, node, &path) ||
            !check_available(builder, node, document_read_text(&text, path.data, &builder->reason)))
                return false;
        if (strlen(buffer_to_string(&text)) != text.size)
                return FAIL(builder, node, -EINVAL, "%s is UTF-16 or binary: save it as UTF-8", path.data);
        return check_result(
                builder, node,
                variables_parse_file(&builder->spec->environment, path.data, text.data, &builder->reason));
}

static bool set_environment_and_directory(struct builder *builder) {
        CLEANUP(buffer_deinit) struct buffer path = {};
        const struct host_server *server = builder->server;
        const struct node *file = node_get(server->entry, "envFile");
        const struct node *directory = node_get(server->entry, "cwd");

        if ((file && !read_environment_file(builder, file)) ||
            !set_members(builder, node_get(server->launch, "env"), set_variable) ||
            !set_members(builder, node_get(server->launch, "environment"), set_variable))
                return false;
        if (!directory || node_equals(directory, ""))
                return true;
        return expand_path(builder, directory, &path) &&
               check_available(builder, directory,
                               spec_set_directory(builder->spec, path.data, &builder->reason));
}

/* `node` is the location for errors. */
static bool set_option(struct builder *builder, const struct node *node, enum pool_option option,
                       const char *value) {
        static const enum usage usages[OPTION_COUNT] = { [OPTION_ON_STOP] = USAGE_VERBATIM,
                                                         [OPTION_HEADER_COMMAND] = USAGE_VERBATIM,
                                                         [OPTION_CA_FILE] = USAGE_PATH };

        buffer_clear(&builder->text);
        return append_expanded(builder, node, value, usages[option]) &&
               check_result(builder, node,
                            options_set(&builder->spec->options, option, buffer_to_span(&builder->text),
                                        &builder->reason));
}

static bool set_pool_option(struct builder *builder, const struct node *member) {
        int option = option_find(member->key);

        if (option < 0)
                return FAIL(builder, member, -EINVAL, "\"pool\" has no option \"%s\"", member->key.data);
        if (member->type == NODE_NULL)
                return true;
        if (option != OPTION_KEEP_ENV || member->type != NODE_ARRAY)
                return check_scalar(builder, member) &&
                       set_option(builder, member, option, member->text.data);
        FOREACH_CHILD(name, member)
                if (!check_scalar(builder, name) || !set_option(builder, name, option, name->text.data))
                        return false;
        return true;
}

/* Adds builder->text, which has the form "Name: value". */
static bool add_header(struct builder *builder, const struct node *node) {
        return check_memory(builder, !builder->text.failed) &&
               check_result(builder, node,
                            spec_add_header(builder->spec, buffer_to_span(&builder->text), &builder->reason));
}

static bool set_header(struct builder *builder, const struct node *member) {
        if (member->type == NODE_NULL)
                return true;
        buffer_clear(&builder->text);
        buffer_printf(&builder->text, "%s: ", member->key.data);
        return check_scalar(builder, member) &&
               append_expanded(builder, member, member->text.data, USAGE_SETTING) &&
               add_header(builder, member);
}

/* For Codex: the text of `node` is the name of the variable that contains the header value or token. */
static bool set_header_from_variable(struct builder *builder, const struct node *node) {
        if (!check_scalar(builder, node))
                return false;

        bool is_token = node->parent == builder->server->entry;
        const char *value = string_list_get_variable(&builder->spec->environment, node->text.data);
        if (!value)
                return !is_token || FAIL(builder, node, ENTRY_E_UNAVAILABLE,
                                         "the token variable is not set in mcpoold's environment");
        buffer_clear(&builder->text);
        buffer_printf(&builder->text, "%s: %s%s", is_token ? "Authorization" : node->key.data,
                      is_token ? "Bearer " : "", value);
        return add_header(builder, node);
}

/* Sets the URL to builder->text. */
static bool set_url(struct builder *builder) {
        free(builder->spec->url);
        builder->spec->url = strdup(builder->text.data);
        return check_memory(builder, builder->spec->url);
}

static bool set_remote(struct builder *builder) {
        const struct node *entry = builder->server->entry, *url = builder->server->url;
        const struct node *token = node_get(entry, "bearer_token_env_var");

        if (!expand_node(builder, url, USAGE_SETTING) || !set_url(builder))
                return false;
        /* Some hosts support WebSocket, so such an entry is unavailable, not invalid. */
        if (SPAN_HAS_PREFIX_NOCASE(buffer_to_span(&builder->text), "ws://", "wss://"))
                return FAIL(builder, url, ENTRY_E_UNAVAILABLE, "mcpool does not support WebSocket");
        return set_members(builder, node_get(entry, "headers"), set_header) &&
               set_members(builder, node_get(entry, "http_headers"), set_header) &&
               set_members(builder, node_get(entry, "env_http_headers"), set_header_from_variable) &&
               (!token || set_header_from_variable(builder, token));
}

/* Parses one --NAME[=VALUE] of a wrapped entry, and advances `argument` past the flag and its value. */
static bool parse_shim_flag(struct builder *builder, const struct node **argument) {
        const struct node *flag = *argument;
        const char *equals = strchrnul(flag->text.data, '=');
        struct span name = span_from_range(flag->text.data + 2, equals);
        int option = option_find(name);
        const char *value = *equals ? equals + 1 : "true";

        *argument = node_get_next_sibling(flag);
        if (!*equals && (option < 0 || !option_is_flag(option))) {
                if (!*argument)
                        return FAIL(builder, flag, -EINVAL, "--%.*s requires a value", SPAN_ARGS(name));
                value = (*argument)->text.data;
                *argument = node_get_next_sibling(*argument);
        }
        if (option >= 0)
                return set_option(builder, flag, option, value);
        if (span_equal(name, SPAN("socket")))
                return true;
        if (span_equal(name, SPAN("server")))
                return FAIL(builder, flag, -EINVAL,
                            "`mcpool run --server` would call this broker recursively");

        buffer_clear(&builder->text);
        if (span_equal(name, SPAN("url")))
                return append_expanded(builder, flag, value, USAGE_SETTING) && set_url(builder);
        if (span_equal(name, SPAN("header")))
                return append_expanded(builder, flag, value, USAGE_SETTING) && add_header(builder, flag);
        return FAIL(builder, flag, -EINVAL, "`mcpool run` has no option --%.*s", SPAN_ARGS(name));
}

static bool is_flag(const struct node *argument) {
        return argument && span_starts_with(argument->text, SPAN("--")) && argument->text.size > 2;
}

/* Returns whether the `mcpool run` at `argument` has --server, and a --socket other than this broker's. */
static bool uses_another_broker(const struct builder *builder, const struct node *argument) {
        bool has_server = false;
        const char *socket = nullptr;

        for (; argument && !node_equals(argument, "--");
             argument = host_next_argument(builder->server, argument)) {
                has_server |= node_equals(argument, "--server") ||
                              span_starts_with(argument->text, SPAN("--server="));
                if (span_starts_with(argument->text, SPAN("--socket=")))
                        socket = argument->text.data + strlen("--socket=");
                if (node_equals(argument, "--socket") && node_get_next_sibling(argument))
                        socket = node_get_next_sibling(argument)->text.data;
        }
        return has_server && socket &&
               !span_equal(span_from_string(socket), span_from_string(builder->context->socket));
}

/* For a wrapped entry, applies the flags and the target of `mcpool run`, and omits the shim itself. */
static bool set_command(struct builder *builder) {
        const struct host_server *server = builder->server;
        const struct node *argument = server->command;
        struct string_list *arguments = &builder->spec->arguments;

        while (host_argument_is_shim(server, argument) && !uses_another_broker(builder, argument)) {
                argument = node_get_next_sibling(host_next_argument(server, argument));
                while (is_flag(argument))
                        if (!parse_shim_flag(builder, &argument))
                                return false;
                if (node_equals(argument, "--"))
                        argument = node_get_next_sibling(argument);
        }
        for (; argument; argument = host_next_argument(server, argument))
                if (!expand_node(builder, argument, arguments->count ? USAGE_ARGUMENT : USAGE_PATH) ||
                    !check_memory(builder, string_list_add(arguments, buffer_to_span(&builder->text)) == 0))
                        return false;
        return true;
}

static bool set_target(struct builder *builder) {
        const struct host_server *server = builder->server;

        if (server->command && server->url)
                return FAIL(builder, server->entry, -EINVAL, "the entry has both a command and a URL");
        if (server->command || server->url)
                return server->url ? set_remote(builder) : set_command(builder);

        /* Zed's extensions, and entries that only enable a server that is defined elsewhere. */
        bool is_defined_by_host = span_equal(server->entry->parent->key, SPAN("context_servers")) ||
                                  node_get(server->entry, "enabled");
        return FAIL(builder, server->entry, is_defined_by_host ? ENTRY_E_UNAVAILABLE : -EINVAL,
                    "the entry has no \"command\" and no \"url\"");
}

/* The executable may be installed later, so it is resolved at each start. This check uses a placeholder. */
static bool check_spec(struct builder *builder) {
        struct spec unresolved = *builder->spec;
        char root[] = "/";

        unresolved.executable = unresolved.arguments.count ? root : nullptr;
        return check_result(builder, builder->server->url ?: builder->server->entry,
                            spec_check(&unresolved, &builder->reason));
}

int entry_to_spec(const struct entry_context *context, const struct host_server *server, struct spec **out,
                  struct buffer *error_message) {
        struct builder builder = {
                .context = context,
                .server = server,
                .workspace = server->project ? server->project->key.data : context->workspace,
        };

        if (check_memory(&builder, spec_copy(&builder.spec, context->base) == 0) &&
            set_environment_and_directory(&builder) && set_target(&builder) &&
            set_members(&builder, node_get(server->entry, "pool"), set_pool_option) && check_spec(&builder)) {
                *out = builder.spec;
        } else {
                host_server_fail(server, builder.error_node, error_message, "%s",
                                 buffer_to_string(&builder.reason));
                spec_free(builder.spec);
        }
        buffer_deinit(&builder.text);
        buffer_deinit(&builder.reason);
        return builder.result;
}
