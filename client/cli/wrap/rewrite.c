/*
 * Wrapping moves the source text of the command into the arguments, and unwrapping moves it back. No state is
 * stored, so the two must be exact inverses. Whitespace encodes whether the entry had "args": a list that
 * wrapping adds is padded, as in [ "run", ... ].
 */

#include "client/cli/wrap/rewrite.h"

#include <ctype.h>

#include "common/error.h"
#include "common/host_file.h"
#include "common/json_scan.h"

static const char *get_span_end(struct span span) {
        return span.data + span.size;
}

static bool is_command_in_list(const struct host_server *server) {
        return server->command->parent == server->arguments;
}

/* Appends the whitespace for a new item before `item`: its newline and indent, or else one space. */
static void append_separator(struct buffer *out, const struct document *document, const char *item) {
        const char *start = span_skip_bom(buffer_to_span(&document->source)).data;
        const char *indent = item;

        while (indent > start && isblank((uint8_t)indent[-1]))
                indent--;
        if (indent == start) {
                buffer_append(out, SPAN("\n"));
        } else if (is_line_break(indent[-1])) {
                bool is_crlf = indent - start >= 2 && indent[-2] == '\r' && indent[-1] == '\n';
                buffer_append(out, span_from_range(indent - 1 - is_crlf, item));
        } else {
                buffer_append(out, SPAN(" "));
        }
}

/* Whether `member` needs a comma after it. All members do, except TOML members outside braces. */
static bool is_in_braces(const struct node *member) {
        for (const struct node *table = member->parent; table; table = table->parent)
                if (table->source.size)
                        return true;
        return false;
}

/* Appends the "args" member for an entry that has none. It is inserted after the command's value. */
static void append_arguments_member(struct buffer *out, const struct host_server *server,
                                    struct span command_source) {
        const struct node *command = server->command;

        buffer_append(out, is_in_braces(command) ? SPAN(",") : SPAN_NONE);
        append_separator(out, server->document, command->key_source.data);
        buffer_append(out, (struct span){ command->key_source.data, command->key_prefix_size });
        buffer_append(out, server->document->syntax == SYNTAX_TOML ? SPAN("args = ") : SPAN("\"args\": "));
        buffer_append(out, SPAN("[ \"run\", \"--\", "));
        buffer_append(out, command_source);
        buffer_append(out, SPAN(" ]"));
}

static void prepend_arguments(struct buffer *out, const struct host_server *server,
                              const struct span *arguments, size_t count) {
        const struct node *first = node_get_first_child(server->arguments);

        for (size_t i = 0; i < count; i++) {
                buffer_append(out, arguments[i]);
                if (first) {
                        buffer_append(out, SPAN(","));
                        append_separator(out, server->document, first->source.data);
                } else if (i + 1 < count) {
                        buffer_append(out, SPAN(", "));
                }
        }
}

static void wrap_server(struct rewrite *rewrite, const struct host_server *server) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        struct span shim = buffer_to_span(&rewrite->quoted_shim), command = server->command->source;
        const char *position = get_span_end(command);
        const struct span arguments[] = { shim, SPAN("\"run\""), SPAN("\"--\""), command };

        if (!server->arguments) {
                append_arguments_member(&text, server, command);
        } else {
                const struct node *first = node_get_first_child(server->arguments);

                prepend_arguments(&text, server, is_command_in_list(server) ? arguments : arguments + 1, 3);
                position = first ? first->source.data : server->arguments->source.data + 1;
        }
        if (!is_command_in_list(server))
                patch_replace(&rewrite->patch, command, shim);
        patch_replace(&rewrite->patch, span_from_range(position, position), buffer_to_span(&text));
        rewrite->is_out_of_memory |= text.failed;
}

/* Keeps the comments around the element. */
static void remove_element(struct rewrite *rewrite, const struct node *element) {
        const struct node *next = node_get_next_sibling(element);

        patch_replace(&rewrite->patch, element->source, SPAN_NONE);
        if (element->comma) {
                const char *end = element->comma + 1;

                if (next)
                        end = json_skip_space(end, next->source.data);
                patch_replace(&rewrite->patch, span_from_range(element->comma, end), SPAN_NONE);
        }
}

/* Removes "args" if it is byte for byte what wrapping adds. */
static bool remove_arguments_member(struct rewrite *rewrite, const struct host_server *server,
                                    const struct node *inner) {
        CLEANUP(buffer_deinit) struct buffer added = {};
        const char *start = get_span_end(server->command->source);
        const char *end = get_span_end(server->arguments->source);

        append_arguments_member(&added, server, inner->source);
        rewrite->is_out_of_memory |= added.failed;
        if (start > end || !span_equal(span_from_range(start, end), buffer_to_span(&added)))
                return false;
        patch_replace(&rewrite->patch, span_from_range(start, end), SPAN_NONE);
        return true;
}

/* `inner` is the server's own command. */
static void unwrap_server(struct rewrite *rewrite, const struct host_server *server,
                          const struct node *inner) {
        if (!is_command_in_list(server)) {
                patch_replace(&rewrite->patch, server->command->source, inner->source);
                if (remove_arguments_member(rewrite, server, inner))
                        return;
                remove_element(rewrite, inner);
        }
        for (const struct node *node = node_get_first_child(server->arguments); node != inner;
             node = node_get_next_sibling(node))
                remove_element(rewrite, node);
}

/* Returns the command after all `mcpool run [OPTIONS] --` prefixes; nullptr for another kind of target. */
static const struct node *find_inner_command(const struct host_server *server) {
        const struct node *argument = server->command;

        while (host_argument_is_shim(server, argument)) {
                while (argument && !node_equals(argument, "--"))
                        argument = host_next_argument(server, argument);
                argument = node_get_next_sibling(argument);
        }
        return node_is(argument, NODE_STRING) ? argument : nullptr;
}

/* Also detects the shim after `env`, or in the script of `sh -c`. */
static bool uses_shim(const struct host_server *server) {
        for (const struct node *node = server->command; node; node = host_next_argument(server, node))
                if (host_argument_is_shim(server, node) || strstr(node->text.data, SHIM_NAME " run "))
                        return true;
        return false;
}

/* Some hosts split a command such as "npx -y name" at spaces, but would not split an argument. */
static bool is_whole_command_line(const struct node *command) {
        const char *text = command->text.data;
        const char *space = strchr(text, ' ');

        if (!space || access(text, F_OK) == 0)
                return false;
        return !memchr(text, '/', (size_t)(space - text)) || strstr(space, " -") || strstr(space, " /") ||
               !strchr(space, '/');
}

static void add_warning(struct rewrite *rewrite, const struct host_server *server, const char *action,
                        const char *text) {
        buffer_append(&rewrite->warnings, rewrite->warnings.size ? SPAN("\n") : SPAN_NONE);
        host_server_fail(server, server->command, &rewrite->warnings, "%s: %s", action, text);
}

static char *get_redacted_text(struct rewrite *rewrite, const struct node *node) {
        return rewrite->redacted_source.data + (node->source.data - rewrite->patch.document->source.data);
}

static void unmask_node(struct rewrite *rewrite, const struct node *node) {
        if (node)
                memcpy(get_redacted_text(rewrite, node), node->source.data, node->source.size);
}

static bool is_bare_flag(const struct node *argument) {
        const char *text = argument->text.data;

        if (text[0] != '-')
                return false;
        return argument->text.size == 2 ||
               (text[1] == '-' && strspn(text, "-abcdefghijklmnopqrstuvwxyz") == argument->text.size);
}

static void unmask_safe_arguments(struct rewrite *rewrite, const struct host_server *server) {
        unmask_node(rewrite, node_get(server->entry, "type"));
        for (const struct node *node = server->command; node; node = host_next_argument(server, node))
                if (is_bare_flag(node) || node_equals(node, "run"))
                        unmask_node(rewrite, node);
}

/* Any value or comment may be a secret. Quotes and newlines are kept, to preserve the layout. */
static void mask_values(struct rewrite *rewrite) {
        const struct node *node;

        SLIST_FOREACH(node, &rewrite->patch.document->nodes, in_document) {
                size_t quote_size = node->type == NODE_STRING;
                char *text = get_redacted_text(rewrite, node);

                if (node->type != NODE_STRING && node->type != NODE_NUMBER && node->type != NODE_COMMENT)
                        continue;
                for (size_t i = quote_size; i + quote_size < node->source.size; i++)
                        if (text[i] != '\n')
                                text[i] = '\0';
        }
}

/* Returns why the server cannot be wrapped, or nullptr. */
static const char *get_skip_reason(const struct host_server *server) {
        if (is_whole_command_line(server->command))
                return "its command contains arguments; move them to \"args\"";
        FOREACH_CHILD(member, server->launch)
                if (!server->arguments && span_equal(member->key, SPAN("args")))
                        return "its \"args\" is null; change it to []";
        return nullptr;
}

/* If mcpool no longer exists at the entry's path, replaces only that path, which keeps the options. */
static void update_shim_path(struct rewrite *rewrite, const struct host_server *server) {
        const char *path = server->command->text.data;

        if (!host_argument_is_shim(server, server->command) || path[0] != '/' || access(path, F_OK) == 0)
                return;
        patch_replace(&rewrite->patch, server->command->source, buffer_to_span(&rewrite->quoted_shim));
        unmask_node(rewrite, server->command);
        rewrite->changed_count++;
}

static bool has_options(const struct host_server *server) {
        return !node_equals(host_next_argument(server, host_next_argument(server, server->command)), "--");
}

static int plan_server(const struct host_server *server, void *context, struct buffer *) {
        struct rewrite *rewrite = context;

        if (!server->command)
                return 0;

        const struct node *inner = find_inner_command(server);
        bool is_wrapped = uses_shim(server);
        rewrite->stdio_count++;
        rewrite->wrapped_count += is_wrapped;
        if (is_wrapped && rewrite->shim)
                update_shim_path(rewrite, server);
        if (is_wrapped == (rewrite->shim != nullptr))
                return 0;

        const char *skip_reason = rewrite->shim ? get_skip_reason(server) : nullptr;
        if (is_wrapped && (!inner || inner == server->command))
                skip_reason = "it is not of the form `mcpool run -- COMMAND`";
        if (skip_reason) {
                add_warning(rewrite, server, "skipped", skip_reason);
                return 0;
        }

        if (is_wrapped && has_options(server))
                add_warning(rewrite, server, "unwrapped", "its pool options were removed");
        if (!is_wrapped && node_get(server->entry, "pool"))
                add_warning(rewrite, server, "wrapped",
                            "only mcpoold --config reads its \"pool\"; put those options before \"--\"");
        if (is_wrapped)
                unwrap_server(rewrite, server, inner);
        else
                wrap_server(rewrite, server);
        unmask_node(rewrite, server->command);
        unmask_node(rewrite, inner);
        unmask_safe_arguments(rewrite, server);
        rewrite->changed_count++;
        return 0;
}

int rewrite_plan(struct rewrite *rewrite, const struct document *document, struct buffer *error_message) {
        rewrite->patch = (struct patch){ .document = document };
        buffer_append(&rewrite->redacted_source, buffer_to_span(&document->source));
        json_encode_string(&rewrite->quoted_shim, span_from_string(rewrite->shim));
        if (!buffer_reserve(&rewrite->redacted_source, 1) || rewrite->quoted_shim.failed)
                return error_format(error_message, -ENOMEM, "out of memory");
        mask_values(rewrite);

        int r = host_file_visit(document, plan_server, rewrite, error_message);
        if (r == 0 &&
            (patch_finish(&rewrite->patch) < 0 || rewrite->warnings.failed || rewrite->is_out_of_memory))
                return error_format(error_message, -ENOMEM, "out of memory");
        return r;
}

void rewrite_deinit(struct rewrite *rewrite) {
        patch_deinit(&rewrite->patch);
        buffer_deinit(&rewrite->redacted_source);
        buffer_deinit(&rewrite->warnings);
        buffer_deinit(&rewrite->quoted_shim);
}
