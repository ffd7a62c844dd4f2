#include "client/lib/target.h"

#include <sys/pidfd.h>

#include "client/lib/error.h"
#include "common/json.h"

void mcpool_target_free(struct mcpool_target *target) {
        if (!target)
                return;
        spec_free(target->spec);
        buffer_deinit(&target->version);
        buffer_deinit(&target->capabilities);
        free(target);
}

int target_new(struct mcpool_target **out) {
        struct mcpool_target *target = calloc(1, sizeof(*target));

        if (!target || spec_new(&target->spec) < 0 ||
            mcpool_target_set_protocol(target, MCPOOL_PROTOCOL_LEGACY, "{}") < 0) {
                mcpool_target_free(target);
                return error_set_system(ENOMEM, "allocate a target");
        }
        *out = target;
        return MCPOOL_OK;
}

int target_inherit(struct mcpool_target *target) {
        int r = spec_inherit(target->spec);

        if (r < 0 && !target->spec->directory)
                return error_set_system(r, "find the current directory");
        return r < 0 ? error_set_system(r, "read the process context") : MCPOOL_OK;
}

/* At most one of `argv`, `url` and `server` is non-null. */
static int create_target(struct mcpool_target **out, const char *const *argv, const char *url,
                         const char *server) {
        struct mcpool_target *target = nullptr;

        *out = nullptr;
        if (!(argv && argv[0]) && !url && !server)
                return error_set(MCPOOL_E_INVALID, "a target needs a command, a URL or a server name");

        int r = target_new(&target);
        if (r < 0)
                return r;

        struct spec *spec = target->spec;
        spec->url = url ? strdup(url) : nullptr;
        spec->server = server ? strdup(server) : nullptr;
        if (argv ? string_list_add_all(&spec->arguments, (char *const *)argv) < 0
                 : !spec->url && !spec->server)
                r = error_set_system(ENOMEM, "allocate a target");
        else
                r = target_inherit(target);
        if (r < 0)
                mcpool_target_free(target);
        else
                *out = target;
        return r;
}

int mcpool_target_command(struct mcpool_target **out, const char *const *argv) {
        return create_target(out, argv, nullptr, nullptr);
}

int mcpool_target_url(struct mcpool_target **out, const char *url) {
        return create_target(out, nullptr, url, nullptr);
}

int mcpool_target_server(struct mcpool_target **out, const char *name) {
        return create_target(out, nullptr, nullptr, name);
}

int mcpool_target_set(struct mcpool_target *target, const char *option, const char *value) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        int option_index = option_find(span_from_string(option));

        if (option_index < 0)
                return error_set(MCPOOL_E_INVALID, "unknown option \"%s\"", option ?: "");
        target->is_resolved = false;
        int r = options_set(&target->spec->options, option_index, span_from_string(value), &error_message);
        return error_set_from_result(r, &error_message);
}

int mcpool_target_set_env(struct mcpool_target *target, const char *name, const char *value) {
        if (!name || !*name || strchr(name, '='))
                return error_set(MCPOOL_E_INVALID, "a variable name must not be empty or contain \"=\"");
        target->is_resolved = false;
        if (string_list_set_variable(&target->spec->environment, name, value) < 0)
                return error_set_system(ENOMEM, "set a variable");
        return MCPOOL_OK;
}

int mcpool_target_set_directory(struct mcpool_target *target, const char *directory) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        if (!directory || !*directory)
                return error_set(MCPOOL_E_INVALID, "the directory is empty");
        target->is_resolved = false;
        return error_set_from_result(spec_set_directory(target->spec, directory, &error_message),
                                     &error_message);
}

int mcpool_target_add_header(struct mcpool_target *target, const char *name_and_value) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        int r = spec_add_header(target->spec, span_from_string(name_and_value), &error_message);

        target->is_resolved = false;
        return error_set_from_result(r, &error_message);
}

static bool is_date(const char *text) {
        static const char pattern[] = "0000-00-00";

        for (size_t i = 0; i < sizeof(pattern); i++)
                if (pattern[i] == '0' ? text[i] < '0' || text[i] > '9' : text[i] != pattern[i])
                        return false;
        return true;
}

static int check_protocol_buffers(const struct mcpool_target *target) {
        if (target->version.failed || target->capabilities.failed)
                return error_set_system(ENOMEM, "set the protocol");
        return MCPOOL_OK;
}

int mcpool_target_set_protocol(struct mcpool_target *target, const char *version, const char *capabilities) {
        if (version && !is_date(version))
                return error_set(MCPOOL_E_INVALID,
                                 "the protocol version must be a date, such as " MCPOOL_PROTOCOL_LEGACY
                                 " or " MCPOOL_PROTOCOL_MODERN);
        if (capabilities) {
                if (validate_json_object("capabilities", span_from_string(capabilities)) < 0)
                        return MCPOOL_E_INVALID;
                buffer_clear(&target->capabilities);
                json_append_compact(&target->capabilities, span_trim(span_from_string(capabilities)));
        }
        if (version) {
                buffer_clear(&target->version);
                json_encode_string(&target->version, span_from_string(version));
                target->is_modern = strcmp(version, MCPOOL_PROTOCOL_MODERN) >= 0;
        }
        return check_protocol_buffers(target);
}

int target_resolve(struct mcpool_target *target) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        if (target->is_resolved)
                return check_protocol_buffers(target);

        int r = spec_resolve(target->spec, &error_message) ?: spec_check(target->spec, &error_message);
        if (r == 0)
                target_mark_resolved(target);
        return error_set_from_result(r, &error_message) ?: check_protocol_buffers(target);
}

int target_open_owner(const struct mcpool_target *target, int *out) {
        pid_t owner_pid = (pid_t)target->spec->options.scope_owner;

        *out = owner_pid ? pidfd_open(owner_pid, 0) : -1;
        if (*out >= 0 || !owner_pid)
                return MCPOOL_OK;
        if (errno == ESRCH || errno == EINVAL)
                return error_set(MCPOOL_E_INVALID, "scope-owner: there is no process %d", owner_pid);
        return error_set_system(errno, "open a pidfd of the scope owner");
}

/* The first checkout is not cached, because many targets are checked out only once. */
uint64_t target_get_cache_key(struct mcpool_target *target) {
        static uint64_t last_generation; /* shared by all threads */

        if (target->generation)
                return target->spec->server || target->spec->options.scope_owner ? 0 : target->generation;
        target->generation = __atomic_add_fetch(&last_generation, 1, __ATOMIC_RELAXED);
        return 0;
}
