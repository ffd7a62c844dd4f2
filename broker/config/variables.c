#include "broker/config/variables.h"

#include <ctype.h>

#include "broker/base/string_set.h"
#include "common/document.h"
#include "common/error.h"

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_0123456789"
#define BLANKS " \t"

constexpr int MAX_NESTING = 8;

static size_t get_name_length(const char *text) {
        return isdigit((uint8_t)text[0]) ? 0 : strspn(text, NAME_CHARACTERS);
}

/* The predefined variables of VS Code and Cursor. */
static const char *find_predefined_variable(const struct variables *variables, struct span name) {
        if (SPAN_IS_ONE_OF(name, "workspaceFolder", "workspaceRoot"))
                return variables->workspace;
        if (span_equal(name, SPAN("workspaceFolderBasename")))
                return basename(variables->workspace);
        if (span_equal(name, SPAN("userHome")))
                return string_list_get_variable(variables->environment, "HOME");
        return SPAN_IS_ONE_OF(name, "pathSeparator", "/") ? "/" : nullptr;
}

/* `reference` is a complete ${...}, {env:...} or {file:...}. `content` is the text in its braces. */
static int expand_braces(const struct variables *variables, struct span reference, char *content,
                         struct buffer *out, struct buffer *error_message) {
        const char *value = find_predefined_variable(variables, span_from_string(content));

        if (value) {
                buffer_append(out, span_from_string(value));
                return 0;
        }
        if (strncmp(content, "input:", strlen("input:")) == 0 ||
            strncmp(content, "file:", strlen("file:")) == 0)
                return error_format(error_message, -EINVAL,
                                    "only the host can expand %.*s; use ${NAME} or envFile",
                                    SPAN_ARGS(reference));

        char *name = strncmp(content, "env:", strlen("env:")) == 0 ? content + strlen("env:") : content;
        char *suffix = name + get_name_length(name);
        bool has_default = strncmp(suffix, ":-", strlen(":-")) == 0;
        bool is_known_form = suffix > name && (has_default || !*suffix);
        *suffix = '\0';

        const char *server_value = string_list_get_variable(variables->server_environment, name);
        value = string_list_get_variable(variables->environment, name);
        if (!is_known_form || (!value && server_value && variables->keeps_server_variables)) {
                buffer_append(out, reference);
                return 0;
        }
        value = value ?: server_value;
        if (!value && !has_default)
                return error_format(error_message, -EINVAL,
                                    "the variable %s is not set in mcpoold's environment", name);
        if (!has_default || (value && *value)) {
                buffer_append(out, span_from_string(value));
                return 0;
        }

        /* $NAME is not expanded in a default value, so that the value can be a password that contains "$". */
        struct variables braced = *variables;
        braced.expands_unbraced_names = false;
        return variables_expand(&braced, suffix + strlen(":-"), out, error_message);
}

/* Expands the reference at `*text`, whose default may contain nested references, and advances past it. */
static int expand_reference(const struct variables *variables, const char **text, struct buffer *out,
                            struct buffer *error_message) {
        const char *start = *text, *open_brace = strchr(start, '{'), *cursor = open_brace;

        for (int depth = 1; depth > 0 && (cursor = strpbrk(cursor + 1, "{}"));) {
                depth += *cursor == '}' ? -1 : cursor[-1] == '$';
                if (depth > MAX_NESTING)
                        return error_format(error_message, -EINVAL, "variables are nested more than %d deep",
                                            MAX_NESTING);
        }
        if (!cursor)
                return error_format(error_message, -EINVAL, "a variable reference has no closing brace");
        *text = cursor + 1;

        CLEANUP(freep) char *content = strndup(open_brace + 1, (size_t)(cursor - open_brace - 1));
        return content ? expand_braces(variables, span_from_range(start, *text), content, out, error_message)
                       : error_format(error_message, -ENOMEM, "out of memory");
}

/* Expands the $NAME at the start of `text`, or else copies one byte. Returns the number of bytes consumed. */
static size_t expand_unbraced_name(const struct variables *variables, const char *text, struct buffer *out) {
        size_t name_size = *text == '$' && variables->expands_unbraced_names ? get_name_length(text + 1) : 0;
        CLEANUP(freep) char *name = name_size ? strndup(text + 1, name_size) : nullptr;
        const char *value = name ? string_list_get_variable(variables->environment, name) : nullptr;

        out->failed |= name_size && !name;
        buffer_append(out, value ? span_from_string(value) : (struct span){ text, 1 + name_size });
        return 1 + name_size;
}

int variables_expand(const struct variables *variables, const char *text, struct buffer *out,
                     struct buffer *error_message) {
        const char *last_brace = strrchr(text, '}');
        int r = 0;

        while (*text && r == 0) {
                bool is_reference =
                        !strncmp(text, "${", 2) || !strncmp(text, "{env:", 5) || !strncmp(text, "{file:", 6);

                if (is_reference && last_brace && text < last_brace)
                        r = expand_reference(variables, &text, out, error_message);
                else
                        text += expand_unbraced_name(variables, text, out);
        }
        return r;
}

/* Returns the position after the value, or nullptr if its quote is not closed. */
static const char *parse_value(const char *cursor, struct buffer *value) {
        char quote = *cursor;

        if (quote != '"' && quote != '\'') {
                const char *end = cursor;

                while (*end && !is_line_break(*end) && !(*end == '#' && isblank((uint8_t)end[-1])))
                        end++;
                while (end > cursor && isblank((uint8_t)end[-1]))
                        end--;
                buffer_append(value, span_from_range(cursor, end));
                return end;
        }
        for (cursor++; *cursor && *cursor != quote; cursor++) {
                bool is_escape = quote == '"' && cursor[0] == '\\' && (cursor[1] == 'n' || cursor[1] == '"');

                cursor += is_escape;
                if (cursor[0] != '\r' || cursor[1] != '\n')
                        buffer_append(value,
                                      is_escape && *cursor == 'n' ? SPAN("\n") : (struct span){ cursor, 1 });
        }
        return *cursor ? cursor + 1 : nullptr;
}

/* Parses [export] NAME=VALUE. Returns the position after it, or nullptr on a syntax error. */
static const char *parse_assignment(const char *cursor, struct buffer *name, struct buffer *value) {
        if (strncmp(cursor, "export ", strlen("export ")) == 0)
                cursor += strlen("export") + strspn(cursor + strlen("export"), BLANKS);
        buffer_append(name, (struct span){ cursor, strspn(cursor, NAME_CHARACTERS ".-") });
        cursor += strspn(cursor, NAME_CHARACTERS ".-");
        cursor += strspn(cursor, BLANKS);
        if (*cursor != '=' || (!name->size && !name->failed))
                return nullptr;
        cursor = parse_value(cursor + 1 + strspn(cursor + 1, BLANKS), value);
        if (!cursor)
                return nullptr;
        cursor += strspn(cursor, BLANKS);
        return !*cursor || *cursor == '#' || is_line_break(*cursor) ? cursor : nullptr;
}

int variables_parse_file(struct string_list *environment, const char *path, const char *text,
                         struct buffer *error_message) {
        for (const char *cursor = span_skip_bom(span_from_string(text)).data; *cursor;
             cursor += strcspn(cursor, "\r\n")) {
                cursor += strspn(cursor, BLANKS "\r\n");
                if (!*cursor || *cursor == '#')
                        continue;

                CLEANUP(buffer_deinit) struct buffer name = {}, value = {};
                const char *end = parse_assignment(cursor, &name, &value);
                if (!end)
                        return error_format(error_message, -EINVAL, "%s: line %zu: expected NAME=VALUE", path,
                                            get_line_number(text, cursor));

                int r = string_list_set_variable(environment, buffer_to_string(&name),
                                                 buffer_to_string(&value));
                if (r < 0 || name.failed || value.failed)
                        return error_format(error_message, -ENOMEM, "out of memory");
                cursor = end;
        }
        return 0;
}
