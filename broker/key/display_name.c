#include "broker/key/display_name.h"

#include "broker/base/string_set.h"

/* curl_url() is no substitute: it returns copies, rejects URLs that spec_check() accepts, and normalizes
 * others, as it does /TOKEN/../mcp to /mcp. */
struct span get_url_host(const char *url) {
        const char *scheme_end = strstr(url, "://"), *start = scheme_end ? scheme_end + strlen("://") : url;
        struct span authority = { start, strcspn(start, "/?#") };
        const char *at_sign = memrchr(start, '@', authority.size);

        return at_sign ? span_skip(authority, (size_t)(at_sign + 1 - start)) : authority;
}

static struct span get_base_name(const char *path) {
        const char *slash = strrchr(path, '/');

        return span_from_string(slash && slash[1] ? slash + 1 : path);
}

static bool is_container_command(const struct spec *spec) {
        return SPAN_IS_ONE_OF(get_base_name(spec->executable), "docker", "podman") &&
               spec->arguments.count > 1 && strcmp(spec->arguments.items[1], "run") == 0;
}

/* Returns the index of the image. Returns 0 after an unknown flag, which may or may not have a value. */
static size_t find_image(const struct string_list *arguments) {
        for (size_t i = 2; i < arguments->count; i++) {
                struct span argument = span_from_string(arguments->items[i]);

                if (argument.data[0] != '-')
                        return i;
                if (SPAN_IS_ONE_OF(argument, "-e", "-v", "-p", "-w", "-u", "-l", "--env", "--env-file",
                                   "--volume", "--mount", "--publish", "--workdir", "--user", "--label",
                                   "--name", "--network", "--add-host", "--pull", "--platform", "--cap-drop"))
                        i++; /* skips the flag's value */
                else if (!SPAN_IS_ONE_OF(argument, "-i", "-t", "-it", "-q", "--interactive", "--tty",
                                         "--quiet", "--rm", "--init", "--read-only") &&
                         !strchr(argument.data, '='))
                        return 0;
        }
        return 0;
}

/* The type of positional argument that a launcher such as npx or uv expects next. */
enum launcher_state {
        LAUNCHER_NONE, /* the program is not a launcher */
        LAUNCHER_SUBCOMMAND,
        LAUNCHER_COMMAND, /* which may be another launcher */
        LAUNCHER_SCRIPT,
};

static enum launcher_state get_initial_state(struct span program) {
        while (program.size && strchr("0123456789.", program.data[program.size - 1]))
                program.size--;
        if (SPAN_IS_ONE_OF(program, "uv", "npm", "pnpm", "pipx", "deno", "bun"))
                return LAUNCHER_SUBCOMMAND;
        if (SPAN_IS_ONE_OF(program, "npx", "bunx", "uvx", "env"))
                return LAUNCHER_COMMAND;
        if (SPAN_IS_ONE_OF(program, "node", "tsx", "python", "ruby", "java", "sh", "bash"))
                return LAUNCHER_SCRIPT;
        return LAUNCHER_NONE;
}

/* Returns LAUNCHER_NONE if `argument` is not a known flag, a subcommand or another launcher. */
static enum launcher_state get_next_state(enum launcher_state state, struct span argument) {
        if (SPAN_IS_ONE_OF(argument, "-y", "--yes", "-q", "--quiet", "-u", "-A", "--allow-all", "-jar",
                           "--no-install", "--offline") ||
            (argument.data[0] == '-' && memchr(argument.data, '=', argument.size)))
                return state;
        if (span_equal(argument, SPAN("-m")))
                return LAUNCHER_SCRIPT;
        if (state == LAUNCHER_SUBCOMMAND && span_equal(argument, SPAN("tool")))
                return state;
        if (state == LAUNCHER_SUBCOMMAND && SPAN_IS_ONE_OF(argument, "run", "dlx", "exec"))
                return LAUNCHER_COMMAND;
        return state == LAUNCHER_COMMAND ? get_initial_state(argument) : LAUNCHER_NONE;
}

/* Stops at an unknown flag, because the argument after it may be a secret. */
size_t find_program_argument(const struct spec *spec) {
        const struct string_list *arguments = &spec->arguments;
        struct span launcher = get_base_name(spec->executable);
        size_t i = 1;

        if (is_container_command(spec))
                return find_image(arguments);
        while (span_equal(launcher, SPAN("env")) && i < arguments->count && strchr(arguments->items[i], '='))
                i++;
        for (enum launcher_state state = get_initial_state(launcher); state && i < arguments->count; i++) {
                struct span argument = span_from_string(arguments->items[i]);

                if (SPAN_IS_ONE_OF(argument, "--directory", "--project", "--from", "--with", "--python",
                                   "--package"))
                        i++; /* skips the flag's value */
                else
                        state = get_next_state(state, argument);
                if (state == LAUNCHER_NONE)
                        return argument.data[0] == '-' || strpbrk(argument.data, ":= ") ? 0 : i;
        }
        return 0;
}

/* Returns the last component of `path` that is not generic: "notes" for notes/dist/index.js. */
static struct span get_significant_component(const char *path) {
        struct span result = get_base_name(path);

        for (struct span remaining = span_from_string(path); remaining.size;) {
                struct span component = span_split(&remaining, '/');

                if (!SPAN_IS_ONE_OF(component, "index.js", "index.mjs", "index.ts", "cli.js", "main.js",
                                    "main.py", "__main__.py", "dist", "build", "lib", "src", "bin", ".", "..",
                                    ""))
                        result = component;
        }
        return result;
}

/* Removes the version. Keeps the npm scope only for a generic name: "stripe/mcp" for @stripe/mcp@latest. */
static struct span get_package_name(const char *package) {
        struct span name = get_base_name(package);

        name.size = strcspn(name.data, "@:");
        if (package[0] == '@' && SPAN_IS_ONE_OF(name, "mcp", "server", "mcp-server"))
                return span_from_range(package + 1, name.data + name.size);
        return name;
}

struct span get_display_name(const struct spec *spec) {
        if (spec->url)
                return get_url_host(spec->url);

        size_t index = find_program_argument(spec);
        const char *path = index ? spec->arguments.items[index] : spec->executable;
        bool is_package = index && (path[0] == '@' || !strchr(path, '/') || is_container_command(spec));
        return is_package ? get_package_name(path) : get_significant_component(path);
}

static void append_label(struct buffer *out, bool condition, const char *label) {
        if (condition)
                buffer_printf(out, "%s%s", out->size ? ", " : "", label);
}

static bool strings_differ(const char *a, const char *b) {
        return !span_equal(span_from_string(a), span_from_string(b));
}

/* Merges the sorted lists, and appends $NAME for each variable that is missing from one or differs. */
static void append_variable_differences(struct buffer *out, const struct string_list *a,
                                        const struct string_list *b) {
        struct span previous_name = SPAN_NONE;

        for (size_t i = 0, j = 0; i < a->count || j < b->count;) {
                int order = i == a->count ? 1 : j == b->count ? -1 : strcmp(a->items[i], b->items[j]);
                const char *variable = order < 0 ? a->items[i] : b->items[j];
                struct span name = { variable, strcspn(variable, "=") };

                if (order != 0 && !span_equal(name, previous_name)) {
                        append_label(out, true, "$");
                        buffer_append(out, name);
                        previous_name = name;
                }
                i += order <= 0;
                j += order >= 0;
        }
}

static bool commands_differ(const struct spec *a, const struct spec *b) {
        bool is_different = a->arguments.count != b->arguments.count;

        for (size_t i = 0; !is_different && i < a->arguments.count; i++)
                is_different = strings_differ(a->arguments.items[i], b->arguments.items[i]);
        return is_different || strings_differ(a->executable, b->executable);
}

void append_spec_differences(struct buffer *out, const struct spec *a, const struct spec *b) {
        bool headers_differ = a->headers.count != b->headers.count ||
                              strings_differ(a->options.header_command, b->options.header_command);

        for (size_t i = 0; i < a->headers.count; i++)
                headers_differ |= !string_list_contains(&b->headers, span_from_string(a->headers.items[i]));
        append_label(out, strings_differ(a->url, b->url), "URL");
        append_label(out, commands_differ(a, b), "command");
        append_label(out, a->options.mode != b->options.mode, "mode");
        append_label(out, strings_differ(a->options.tenant, b->options.tenant), "tenant");
        append_label(out,
                     strings_differ(a->directory, b->directory) || a->directory_inode != b->directory_inode,
                     "directory");
        append_label(out, headers_differ, "headers");
        append_label(out, a->umask != b->umask, "umask");
        append_label(out, a->nice != b->nice, "nice value");
        append_label(out, memcmp(a->limits, b->limits, sizeof(a->limits)) != 0, "resource limits");
        for (enum process_setting setting = 0; setting < PROCESS_SETTING_COUNT; setting++)
                append_label(out, process_settings_differ(&a->settings, &b->settings, setting),
                             process_settings_get_name(setting));
        append_variable_differences(out, &a->environment, &b->environment);
        append_label(out, out->size == 0, "options");
}
