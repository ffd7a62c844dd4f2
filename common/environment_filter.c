#include "common/environment_filter.h"

/* Variables that identify a terminal or login. None selects credentials or a target, as KUBECONFIG does. */
/* clang-format off */
static const char *const volatile_names[] = {
        "_", "OLDPWD", "SHLVL", "FNM_MULTISHELL_PATH",
        "TMUX", "TMUX_PANE", "STY", "WINDOW", "ZELLIJ_PANE_ID",
        "WINDOWID", "TERM_SESSION_ID", "ITERM_SESSION_ID", "KITTY_WINDOW_ID", "KITTY_PID", "WEZTERM_PANE",
        "ALACRITTY_WINDOW_ID", "GNOME_TERMINAL_SCREEN", "KONSOLE_DBUS_SESSION", "WT_SESSION",
        "SSH_TTY", "SSH_CLIENT", "SSH_CONNECTION", "GPG_TTY",
        "XDG_SESSION_ID", "INVOCATION_ID", "JOURNAL_STREAM", "SYSTEMD_EXEC_PID",
        "VSCODE_PID", "CLAUDE_CODE_SESSION_ID",
};
/* clang-format on */

/* fnm creates a separate symlink to the same Node.js installation for each shell. */
#define PER_SHELL_DIRECTORY "/fnm_multishells/"

static bool is_volatile(const char *variable, const struct string_list *keep_env) {
        struct span name = { variable, strcspn(variable, "=") };

        for (size_t i = 0; i < ARRAY_SIZE(volatile_names); i++)
                if (volatile_names[i][0] == variable[0] &&
                    span_equal(span_from_string(volatile_names[i]), name))
                        return !string_list_contains(keep_env, name);
        return false;
}

/* Appends `path` with its per-shell symlink resolved. Other components are unchanged. */
static void append_resolved_path(struct buffer *out, struct span path) {
        const char *marker = memmem(path.data, path.size, PER_SHELL_DIRECTORY, strlen(PER_SHELL_DIRECTORY));

        if (marker) {
                size_t size = (size_t)(marker - path.data) + strlen(PER_SHELL_DIRECTORY);
                while (size < path.size && path.data[size] != '/')
                        size++;

                char link[PATH_MAX], target[PATH_MAX];
                snprintf(link, sizeof(link), "%.*s", (int)size, path.data);
                if (realpath(link, target)) {
                        buffer_append(out, span_from_string(target));
                        path = span_skip(path, size);
                }
        }
        buffer_append(out, path);
}

static int resolve_shell_links(struct spec *spec) {
        const char *path = string_list_get_variable(&spec->environment, "PATH");
        CLEANUP(buffer_deinit) struct buffer resolved = {};

        if (!path || !strstr(path, PER_SHELL_DIRECTORY) ||
            string_list_contains(&spec->options.keep_env, SPAN("PATH")))
                return 0;
        for (size_t size; *path; path += size) {
                size = strcspn(path, ":");
                size += path[size] == ':';
                append_resolved_path(&resolved, (struct span){ path, size });
        }
        if (string_list_set_variable(&spec->environment, "PATH", buffer_to_string(&resolved)) < 0 ||
            resolved.failed)
                return -ENOMEM;
        if (!spec->executable)
                return 0;

        buffer_clear(&resolved);
        append_resolved_path(&resolved, span_from_string(spec->executable));
        free(spec->executable);
        spec->executable = strdup(buffer_to_string(&resolved));
        return spec->executable && !resolved.failed ? 0 : -ENOMEM;
}

static int compare_variables(const void *a, const void *b) {
        return strcmp(*(char *const *)a, *(char *const *)b);
}

int filter_volatile_variables(struct spec *spec) {
        struct string_list *environment = &spec->environment;
        int r = resolve_shell_links(spec);

        if (r < 0 || environment->count == 0)
                return r;
        for (size_t i = environment->count; i-- > 0;)
                if (is_volatile(environment->items[i], &spec->options.keep_env))
                        string_list_remove_at(environment, i);
        qsort(environment->items, environment->count, sizeof(*environment->items), compare_variables);
        return 0;
}
