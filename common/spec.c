#include "common/spec.h"

#include <ctype.h>

#include "common/error.h"

#define DEFAULT_PATH "/bin:/usr/bin"
#define HEADER_NAME_CHARACTERS "!#$%&'*+-.^_`|~0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

int spec_new(struct spec **out) {
        *out = calloc(1, sizeof(**out));
        if (!*out)
                return -ENOMEM;
        options_init(&(*out)->options);
        return 0;
}

struct spec *spec_free(struct spec *spec) {
        if (!spec)
                return nullptr;
        free(spec->executable);
        string_list_deinit(&spec->arguments);
        free(spec->url);
        string_list_deinit(&spec->headers);
        free(spec->server);
        string_list_deinit(&spec->environment);
        free(spec->directory);
        options_deinit(&spec->options);
        free(spec);
        return nullptr;
}

static bool copy_string(char **out, const char *text) {
        *out = text ? strdup(text) : nullptr;
        return *out || !text;
}

int spec_copy(struct spec **out, const struct spec *spec) {
        struct spec *copy = nullptr;

        if (spec_new(&copy) < 0 || !copy_string(&copy->executable, spec->executable) ||
            !copy_string(&copy->url, spec->url) || !copy_string(&copy->server, spec->server) ||
            !copy_string(&copy->directory, spec->directory) ||
            string_list_add_all(&copy->arguments, spec->arguments.items) < 0 ||
            string_list_add_all(&copy->headers, spec->headers.items) < 0 ||
            string_list_add_all(&copy->environment, spec->environment.items) < 0 ||
            options_overlay(&copy->options, &spec->options) < 0) {
                spec_free(copy);
                return -ENOMEM;
        }
        copy->directory_inode = spec->directory_inode;
        copy->umask = spec->umask;
        copy->nice = spec->nice;
        memcpy(copy->limits, spec->limits, sizeof(copy->limits));
        copy->settings = spec->settings;
        *out = copy;
        return 0;
}

/* umask() reads the mask only by changing it, which races with other threads. */
static int read_umask(uint32_t *out) {
        static const char label[] = "\nUmask:";
        CLEANUP(fd_closep) int fd = open("/proc/thread-self/status", O_RDONLY | O_CLOEXEC);
        char text[256] = {};

        if (fd < 0 || read(fd, text, sizeof(text) - 1) < 0)
                return -errno;

        const char *line = strstr(text, label);
        if (!line)
                return -ENOTSUP;
        *out = (uint32_t)strtoul(line + strlen(label), nullptr, 8);
        return 0;
}

int spec_inherit(struct spec *spec) {
        return spec_inherit_as(spec, nullptr);
}

int spec_inherit_as(struct spec *spec, const char *directory_name) {
        struct stat directory;

        free(spec->directory);
        spec->directory = directory_name ? strdup(directory_name) : getcwd(nullptr, 0);
        if (!spec->directory || fstatat(AT_FDCWD, "", &directory, AT_EMPTY_PATH) < 0)
                return -errno;
        spec->directory_inode = directory.st_ino;
        spec->nice = getpriority(PRIO_PROCESS, 0);
        for (int resource = 0; resource < SPEC_LIMIT_COUNT; resource++)
                if (getrlimit(resource, &spec->limits[resource]) < 0)
                        return -errno;
        process_settings_read(&spec->settings);
        string_list_deinit(&spec->environment);
        return string_list_add_all(&spec->environment, environ) < 0 ? -ENOMEM : read_umask(&spec->umask);
}

/* Sets `path` to `name`, resolved against `spec->directory`. */
static void build_absolute_path(struct buffer *path, const struct spec *spec, struct span name) {
        buffer_clear(path);
        if (!span_starts_with(name, SPAN("/"))) {
                buffer_append(path, span_from_string(spec->directory));
                while (span_starts_with(name, SPAN("./")) || span_starts_with(name, SPAN("/")))
                        name = span_skip(name, 1);
                if (span_equal(name, SPAN(".")))
                        name = SPAN_NONE;
                if (name.size && !span_equal(buffer_to_span(path), SPAN("/")))
                        buffer_append(path, SPAN("/"));
        }
        buffer_append(path, name);
}

static int move_path(char **field, struct buffer *path, struct buffer *error_message) {
        buffer_to_string(path);
        if (path->failed)
                return error_format(error_message, -ENOMEM, "out of memory");
        free(*field);
        *field = path->data;
        *path = (struct buffer){};
        return 0;
}

static int report_path_error(int error, const char *prefix, const char *path, struct buffer *error_message) {
        buffer_printf(error_message, "%s ", prefix);
        buffer_append_printable(error_message, span_from_string(path));
        return error_format(error_message, error, ": %s", strerror(-error));
}

static int stat_directory(const char *directory, uint64_t *inode, struct buffer *error_message) {
        struct stat status;
        int r = stat(directory, &status) < 0 ? -errno : 0;

        if (r < 0 || !S_ISDIR(status.st_mode))
                return report_path_error(r ?: -ENOTDIR, "cannot use the directory", directory, error_message);
        *inode = status.st_ino;
        return 0;
}

int spec_set_directory(struct spec *spec, const char *directory, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer path = {};

        build_absolute_path(&path, spec, span_from_string(directory));
        const char *text = buffer_to_string(&path);
        int r = path.failed ? 0 : stat_directory(text, &spec->directory_inode, error_message);
        return r < 0 ? r : move_path(&spec->directory, &path, error_message);
}

static int check_executable(struct buffer *path) {
        const char *text = buffer_to_string(path);
        struct stat status;

        if (path->failed)
                return -ENOMEM;
        if (stat(text, &status) < 0)
                return -errno;
        if (!S_ISREG(status.st_mode))
                return S_ISDIR(status.st_mode) ? -EISDIR : -EACCES;
        return access(text, X_OK) < 0 ? -errno : 0;
}

/* As in execvp(), a non-executable file is skipped, and reported only if no executable is found. */
static int search_path(struct buffer *path, const struct spec *spec, const char *name) {
        const char *entry = string_list_get_variable(&spec->environment, "PATH") ?: DEFAULT_PATH;
        int result = -ENOENT;

        do {
                const char *end = strchrnul(entry, ':');

                build_absolute_path(path, spec, span_from_range(entry, end));
                buffer_printf(path, "%s%s", path->size && path->data[path->size - 1] != '/' ? "/" : "", name);

                int r = check_executable(path);
                if (r == 0 || r == -ENOMEM)
                        return r;
                if (r == -EACCES && access(path->data, F_OK) == 0)
                        result = r;
                entry = *end ? end + 1 : nullptr;
        } while (entry);
        return result;
}

/* `name` is often a whole command line or an assignment, which may contain a secret, so it is truncated. */
static int report_command_error(int error, const char *name, struct buffer *error_message) {
        size_t size = strcspn(name, " \t=");
        bool is_not_on_path = error == -ENOENT && !strchr(name, '/');

        buffer_append(error_message, SPAN("cannot run "));
        buffer_append_printable(error_message, (struct span){ name, size });
        buffer_printf(error_message, "%s: %s", name[size] ? "..." : "",
                      is_not_on_path ? "command not found on PATH" : strerror(-error));
        if (name[size] && error == -ENOENT)
                buffer_printf(error_message, " (no shell parses the command: pass each argument on its own)");
        return error;
}

static int resolve_executable(struct spec *spec, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer path = {};
        const char *name = spec->arguments.items[0];

        if (!*name)
                return error_format(error_message, -ENOENT, "the command is empty");
        build_absolute_path(&path, spec, span_from_string(name));

        int r = strchr(name, '/') ? check_executable(&path) : search_path(&path, spec, name);
        return r < 0 ? report_command_error(r, name, error_message)
                     : move_path(&spec->executable, &path, error_message);
}

static int resolve_ca_file(struct spec *spec, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer path = {};
        char **ca_file = &spec->options.ca_file;

        build_absolute_path(&path, spec, span_from_string(*ca_file));
        int r = move_path(ca_file, &path, error_message);
        if (r == 0 && access(*ca_file, R_OK) < 0)
                return report_path_error(-errno, "cannot read the CA file", *ca_file, error_message);
        return r;
}

int spec_resolve(struct spec *spec, struct buffer *error_message) {
        if (!spec->directory)
                return error_format(error_message, -EINVAL, "the server has no directory");

        int r = stat_directory(spec->directory, &spec->directory_inode, error_message);
        if (r == 0 && spec->options.ca_file)
                r = resolve_ca_file(spec, error_message);
        if (r == 0 && spec->arguments.count)
                r = resolve_executable(spec, error_message);
        return r;
}

static bool is_control(char character) {
        return (unsigned char)character < ' ' || character == 0x7f;
}

static struct span trim_blanks(struct span text) {
        while (text.size && isblank((uint8_t)text.data[0]))
                text = span_skip(text, 1);
        while (text.size && isblank((uint8_t)text.data[text.size - 1]))
                text.size--;
        return text;
}

static int split_header(struct span header, struct span *name, struct span *value,
                        struct buffer *error_message) {
        if (!span_contains(header, ':'))
                return error_format(error_message, -EINVAL,
                                    "a header has no colon; expected \"Name: value\"");
        *name = trim_blanks(span_split(&header, ':'));
        *value = trim_blanks(header);
        if (!name->size)
                return error_format(error_message, -EINVAL, "a header has no name; expected \"Name: value\"");
        for (size_t i = 0; i < name->size; i++)
                if (!name->data[i] || !strchr(HEADER_NAME_CHARACTERS, name->data[i]))
                        return error_format(error_message, -EINVAL, "a header name has an invalid character");
        for (size_t i = 0; i < value->size; i++)
                if (is_control(value->data[i]) && value->data[i] != '\t')
                        return error_format(error_message, -EINVAL,
                                            "header %.*s contains a line break or control character",
                                            SPAN_ARGS(*name));
        return 0;
}

int spec_add_header(struct spec *spec, struct span header, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer line = {};
        struct span name = SPAN_NONE, value = SPAN_NONE;
        int r = split_header(header, &name, &value, error_message);

        if (r < 0)
                return r;
        buffer_printf(&line, "%.*s: %.*s", SPAN_ARGS(name), SPAN_ARGS(value));
        if (line.failed || string_list_add(&spec->headers, buffer_to_span(&line)) < 0)
                return error_format(error_message, -ENOMEM, "out of memory");
        return 0;
}

/* These return a static description of the first error, or nullptr. */
static const char *validate_url(const char *url) {
        if (strncasecmp(url, "http://", strlen("http://")) != 0 &&
            strncasecmp(url, "https://", strlen("https://")) != 0)
                return "the URL must start with http:// or https://";
        if (strcspn(strchr(url, '/') + 2, "/?#") == 0)
                return "the URL has no host";
        for (; *url; url++)
                if (is_control(*url) || *url == ' ')
                        return "the URL has a space or control character";
        return nullptr;
}

static const char *validate_target(const struct spec *spec) {
        const struct options *options = &spec->options;

        if (!!spec->executable + !!spec->url + !!spec->server != 1)
                return "expected exactly one of a command, a URL and a server name";
        if (!spec->directory || spec->directory[0] != '/')
                return "the server's directory must be an absolute path";
        if (spec->url)
                return validate_url(spec->url);
        if (spec->headers.count)
                return "headers are for a URL only";
        if (spec->server)
                return spec->server[0] ? nullptr : "the server's name is empty";
        if (spec->executable[0] != '/' || !spec->arguments.count)
                return "a command needs an absolute path and argv[0]";
        if (options->header_command || options->ca_file || options->keep_remote_sessions)
                return "header-command, ca-file and keep-remote-sessions are for a URL only";
        return nullptr;
}

int spec_check(const struct spec *spec, struct buffer *error_message) {
        const char *description = validate_target(spec);
        int r = description ? error_format(error_message, -EINVAL, "%s", description) : 0;
        struct span name, value;

        for (size_t i = 0; i < spec->headers.count && r == 0; i++)
                r = split_header(span_from_string(spec->headers.items[i]), &name, &value, error_message);
        return r ?: options_check(&spec->options, error_message);
}
