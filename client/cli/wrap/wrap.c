/* `mcpool wrap` and `mcpool unwrap`. */

#include <sys/auxv.h>

#include "client/cli/arguments.h"
#include "client/cli/wrap/rewrite.h"
#include "common/error.h"
#include "common/host_file.h"

/* The environment variable that names a directory, and the default relative to $HOME. */
static const struct base_directory {
        const char *variable;
        const char *home_suffix;
} in_home = { "HOME", "" }, in_config = { "XDG_CONFIG_HOME", "/.config" },
  in_codex = { "CODEX_HOME", "/.codex" };

static const struct known_file {
        const char *host;
        const struct base_directory *base; /* nullptr for the current directory */
        const char *name;
} known_files[] = {
        { "Claude Code", nullptr, ".mcp.json" },
        { "Claude Code", &in_home, ".claude.json" },
        { "Claude Desktop", &in_config, "Claude/claude_desktop_config.json" },
        { "Codex", nullptr, ".codex/config.toml" },
        { "Codex", &in_codex, "config.toml" },
        { "Cursor", nullptr, ".cursor/mcp.json" },
        { "Cursor", &in_home, ".cursor/mcp.json" },
        { "Gemini CLI", nullptr, ".gemini/settings.json" },
        { "Gemini CLI", &in_home, ".gemini/settings.json" },
        { "opencode", nullptr, "opencode.json" },
        { "opencode", nullptr, "opencode.jsonc" },
        { "opencode", &in_config, "opencode/opencode.json" },
        { "opencode", &in_config, "opencode/opencode.jsonc" },
        { "VS Code", nullptr, ".vscode/mcp.json" },
        { "VS Code", &in_config, "Code/User/mcp.json" },
        { "VS Code", &in_config, "Code/User/settings.json" },
        { "Windsurf", &in_home, ".codeium/windsurf/mcp_config.json" },
        { "Zed", nullptr, ".zed/settings.json" },
        { "Zed", &in_config, "zed/settings.json" },
};

/* Returns false if the base directory is unknown, as when HOME is unset. */
static bool get_config_path(const struct known_file *file, struct buffer *path) {
        const char *directory = file->base ? getenv(file->base->variable) : ".";
        const char *home = getenv("HOME");

        if (directory && *directory)
                buffer_printf(path, "%s/%s", directory, file->name);
        else if (home)
                buffer_printf(path, "%s%s/%s", home, file->base->home_suffix, file->name);
        buffer_to_string(path);
        return path->size > 0 && !path->failed;
}

/* Returns false, and prints nothing, if the file has no servers. */
static bool print_file(const char *host, const char *path) {
        CLEANUP(document_deinit) struct document document = {};
        CLEANUP(rewrite_deinit) struct rewrite rewrite = {};
        CLEANUP(buffer_deinit) struct buffer text = {};
        CLEANUP(buffer_deinit) struct buffer printable = {};
        int r = document_read(&document, path, &text) ?: rewrite_plan(&rewrite, &document, &text);

        if (r == -ENODATA)
                return false;
        if (r == 0)
                buffer_printf(&text, "%s: %zu of %zu stdio servers wrapped", path, rewrite.wrapped_count,
                              rewrite.stdio_count);
        buffer_append_printable(&printable, span_from_string(buffer_to_string(&text)));
        printf("%-15s %s\n", host, buffer_to_string(&printable));
        return true;
}

/* Prints the known host config files that exist, with their counts of wrapped servers. */
static void print_config_files(void) {
        CLEANUP(string_list_deinit) struct string_list seen_paths = {};
        bool has_found_file = false;

        for (size_t i = 0; i < ARRAY_SIZE(known_files); i++) {
                CLEANUP(buffer_deinit) struct buffer path = {};
                char real_path[PATH_MAX];

                /* In the home directory, the project's file and the user's file are the same. */
                if (!get_config_path(&known_files[i], &path) || !realpath(path.data, real_path) ||
                    string_list_contains(&seen_paths, span_from_string(real_path)))
                        continue;
                has_found_file |= print_file(known_files[i].host, path.data);
                (void)string_list_add(&seen_paths, span_from_string(real_path)); /* a failure is harmless */
        }
        puts(has_found_file ? "\nTo wrap one: mcpool wrap [--dry-run] FILE"
                            : "No host's config file found in . or $HOME. Specify one: mcpool wrap FILE");
}

static bool write_all(int fd, struct span text) {
        while (text.size) {
                ssize_t size = TEMP_FAILURE_RETRY(write(fd, text.data, text.size));

                if (size < 0)
                        return false;
                text = span_skip(text, (size_t)size);
        }
        return true;
}

static bool copy_ownership(int fd, const struct stat *original) {
        struct stat created;

        if (fstat(fd, &created) < 0)
                return false;
        if ((created.st_uid != original->st_uid || created.st_gid != original->st_gid) &&
            fchown(fd, original->st_uid, original->st_gid) < 0)
                return false;
        return fchmod(fd, original->st_mode & ALLPERMS) == 0;
}

/* A running host may write its file at any time. This check narrows that race but cannot eliminate it. */
static int check_unchanged(const struct document *document, const char *path, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer current_text = {};
        int r = document_read_text(&current_text, path, error_message);

        if (r == 0 && !span_equal(buffer_to_span(&current_text), buffer_to_span(&document->source)))
                return error_format(error_message, -EAGAIN, "another program changed %s; try again", path);
        return r;
}

/* Replaces the file atomically, unless it has changed. Preserves its mode, owner and symlinks. */
static int replace_file(const struct document *document, struct span text, struct buffer *error_message) {
        CLEANUP(freep) char *path = realpath(document->path, nullptr);
        char temporary[PATH_MAX + sizeof(".XXXXXX")];
        struct stat status;

        if (!path || stat(path, &status) < 0)
                return error_format_errno(error_message, "cannot write %s", document->path);
        if (!S_ISREG(status.st_mode))
                return error_format(error_message, -EINVAL, "%s is not a regular file", document->path);

        snprintf(temporary, sizeof(temporary), "%s.XXXXXX", path);
        CLEANUP(fd_closep) int fd = mkostemp(temporary, O_CLOEXEC);
        if (fd < 0)
                return error_format_errno(error_message, "cannot write in the directory of %s", path);

        int r = write_all(fd, text) && copy_ownership(fd, &status) && fsync(fd) == 0
                        ? check_unchanged(document, path, error_message)
                        : error_format_errno(error_message, "cannot write %s", path);
        if (r == 0 && rename(temporary, path) < 0)
                r = error_format_errno(error_message, "cannot replace %s", path);
        if (r < 0)
                unlink(temporary);
        return r;
}

/* Gets this program's absolute path, which works with any PATH of the host. The caller frees `*out`. */
static int get_shim_path(char **out, struct buffer *error_message) {
        /* Prefer the invoked path: a symlink on PATH stays valid across upgrades, unlike its target. */
        const char *invoked_path = (const char *)getauxval(AT_EXECFN);
        bool is_usable =
                invoked_path && invoked_path[0] == '/' && strcmp(basename(invoked_path), SHIM_NAME) == 0;

        *out = is_usable ? strdup(invoked_path) : realpath("/proc/self/exe", nullptr);
        if (!*out)
                return error_format_errno(error_message, "cannot find this program's path");
        if (strcmp(basename(*out), SHIM_NAME) != 0)
                return error_format(error_message, -EINVAL,
                                    "%s must be named " SHIM_NAME ", or unwrap would not recognize it", *out);
        return 0;
}

/* Whether the file is in a Git work tree, other than one that covers the whole home directory. */
static bool is_in_repository(const char *path) {
        CLEANUP(freep) char *directory = realpath(path, nullptr);
        char marker[PATH_MAX + sizeof("/.git")];
        char *slash;

        while (directory && (slash = strrchr(directory, '/'))) {
                *slash = '\0';
                if (span_equal(span_from_string(directory), span_from_string(getenv("HOME"))))
                        return false;
                snprintf(marker, sizeof(marker), "%s/.git", directory);
                if (access(marker, F_OK) == 0)
                        return true;
        }
        return false;
}

static void append_summary(const char *path, const struct rewrite *rewrite, bool is_dry_run,
                           struct buffer *out) {
        const char *verb = rewrite->shim ? "wrap" : "unwrap";
        size_t count = rewrite->changed_count;

        buffer_append_printable(out, span_from_string(path));
        if (count == 0) {
                buffer_printf(out, ": nothing to %s; %zu of %zu stdio servers are wrapped\n", verb,
                              rewrite->wrapped_count, rewrite->stdio_count);
                return;
        }
        buffer_printf(out,
                      is_dry_run ? ": would %s %zu server%s\n" : ": %sped %zu server%s; restart the host\n",
                      verb, count, count == 1 ? "" : "s");
        if (rewrite->shim && is_in_repository(path))
                buffer_printf(out, "This file is in a Git repository. If committed, it works only where "
                                   "mcpool is installed at the same path.\n");
}

/* `shim` is nullptr to unwrap. */
static int rewrite_file(const char *path, const char *shim, bool is_dry_run, struct buffer *report,
                        struct buffer *error_message) {
        CLEANUP(document_deinit) struct document document = {};
        CLEANUP(rewrite_deinit) struct rewrite rewrite = { .shim = shim };
        CLEANUP(buffer_deinit) struct buffer changed = {};
        int r = document_read(&document, path, error_message);

        r = r ?: rewrite_plan(&rewrite, &document, error_message);
        if (r < 0)
                return r;
        if (rewrite.warnings.size)
                cli_warn("%.*s", SPAN_ARGS(buffer_to_span(&rewrite.warnings)));

        if (rewrite.changed_count && is_dry_run)
                patch_format_diff(&rewrite.patch, rewrite.redacted_source.data, report);
        else if (rewrite.changed_count)
                patch_apply(&rewrite.patch, &changed);
        append_summary(path, &rewrite, is_dry_run, report);
        if (changed.failed || report->failed)
                return error_format(error_message, -ENOMEM, "out of memory");
        return changed.size ? replace_file(&document, buffer_to_span(&changed), error_message) : 0;
}

static int rewrite_files(const struct parsed_arguments *arguments) {
        CLEANUP(buffer_deinit) struct buffer report = {};
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        CLEANUP(freep) char *shim = nullptr;
        bool is_wrapping = arguments->command == &wrap_command, is_dry_run = arguments->has_flag;
        int status = EXIT_SUCCESS;

        if (!is_wrapping && arguments->operand_count == 0)
                return cli_fail(EXIT_USAGE, "missing operand FILE; see 'mcpool unwrap --help'");
        if (arguments->operand_count == 0)
                print_config_files();
        else if (is_wrapping && get_shim_path(&shim, &error_message) < 0)
                return cli_fail(EXIT_FAILURE, "%s", buffer_to_string(&error_message));
        for (size_t i = 0; i < arguments->operand_count; i++) {
                buffer_clear(&report);
                buffer_clear(&error_message);
                int r = rewrite_file(arguments->operands[i], shim, is_dry_run, &report, &error_message);
                if (r < 0)
                        status = cli_fail(EXIT_FAILURE, "%s", buffer_to_string(&error_message));
                else if (cli_print(buffer_to_span(&report)) != EXIT_SUCCESS)
                        status = EXIT_FAILURE;
        }
        return status;
}

#define DRY_RUN_HELP "  -n, --dry-run   print a diff with values masked, and write nothing\n"

const struct command_spec wrap_command = {
        .name = "wrap",
        .max_operands = SIZE_MAX,
        .flag = "dry-run",
        .short_flag = 'n',
        .execute = rewrite_files,
        .help = "[OPTION...] [FILE...]\n\n"
                "Prefix the command of each stdio server in a host's config file with `mcpool run --`, and\n"
                "change nothing else. Without FILE, list the known config files.\n",
        .flag_help = DRY_RUN_HELP,
        .examples = "  mcpool wrap --dry-run ~/.claude.json\n  mcpool wrap ~/.codex/config.toml\n",
};

const struct command_spec unwrap_command = {
        .name = "unwrap",
        .max_operands = SIZE_MAX,
        .flag = "dry-run",
        .short_flag = 'n',
        .execute = rewrite_files,
        .help = "[OPTION...] FILE...\n\nUndo `mcpool wrap`, restoring the original bytes of FILE.\n",
        .flag_help = DRY_RUN_HELP,
        .examples = "  mcpool unwrap .vscode/mcp.json\n",
};
