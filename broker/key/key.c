#include "broker/key/key.h"

#include <ck_pr.h>
#include <pthread.h>
#include <sodium.h>

#include "broker/base/string_set.h"
#include "broker/key/display_name.h"
#include "common/environment_filter.h"
#include "common/segment.h"

constexpr int MAX_COMPARED_SIBLINGS = 8;

/* The lock is acquired to look up or free a key: once for each checkout, and never for a request. */
static struct {
        pthread_mutex_t lock;
        struct key *by_identity;
        LIST_HEAD(, key) by_command[UINT8_MAX + 1]; /* indexed by the first byte of `command`; newest first */
        unsigned key_count[SEGMENT_MAX_WORKERS];
        unsigned worker_count;
        struct process_settings broker_settings;
} registry = { .lock = PTHREAD_MUTEX_INITIALIZER, .worker_count = 1 };

void keys_init(unsigned worker_count) {
        registry.worker_count = worker_count;
        process_settings_read(&registry.broker_settings);
}

struct digest digest_compute(struct span bytes) {
        struct digest digest;

        crypto_generichash(digest.bytes, sizeof(digest.bytes), (const uint8_t *)bytes.data, bytes.size,
                           nullptr, 0);
        return digest;
}

/* Fields are delimited, so different specs never have the same serialization. Its digest is persisted. */
static void serialize_number(struct buffer *out, uint64_t number) {
        buffer_append(out, (struct span){ (const char *)&number, sizeof(number) });
}

static void serialize_string(struct buffer *out, const char *text) {
        buffer_append(out, text ? (struct span){ text, strlen(text) + 1 } : SPAN_NONE);
        buffer_append(out, text ? SPAN("+") : SPAN("\0-"));
}

static void serialize_list(struct buffer *out, const struct string_list *list) {
        serialize_number(out, list->count);
        for (size_t i = 0; i < list->count; i++)
                serialize_string(out, list->items[i]);
}

static void serialize_helper_options(struct buffer *out, const struct options *options) {
        serialize_string(out, options->on_stop);
        serialize_string(out, options->header_command);
        serialize_string(out, options->ca_file);
        serialize_number(out, options->keep_remote_sessions);
}

static void serialize_process_attributes(struct buffer *out, const struct spec *spec) {
        bool is_multiplexed = spec->options.mode == MODE_SHARED || spec->options.mode == MODE_SERIAL;

        serialize_number(out, spec->options.mode);
        serialize_string(out, spec->options.tenant);
        serialize_number(out, (uint64_t)spec->nice);
        for (int i = 0; i < SPEC_LIMIT_COUNT; i++) {
                /* Runtimes raise their soft RLIMIT_NOFILE, which would give each kind of host its own key. */
                serialize_number(out, i == RLIMIT_NOFILE && is_multiplexed ? 0 : spec->limits[i].rlim_cur);
                serialize_number(out, spec->limits[i].rlim_max);
        }
}

int key_get_scope_identity(struct digest *out, const struct key *key, const struct spec *client_spec) {
        CLEANUP(buffer_deinit) struct buffer serialized = {};
        const struct options *client_options = client_spec ? &client_spec->options : &(struct options){};

        if (!key->is_named) {
                *out = key->digest;
                return 0;
        }
        serialize_string(&serialized,
                         string_list_get_variable(&key->spec->environment, SERVER_CHAIN_VARIABLE));
        serialize_helper_options(&serialized, client_options);
        serialize_list(&serialized, &client_options->keep_env);
        serialize_process_attributes(&serialized, key->spec);
        *out = digest_compute(buffer_to_span(&serialized));
        return serialized.failed ? -ENOMEM : 0;
}

static bool is_script(const char *path, const struct stat *file) {
        return (file->st_mode & S_IXUSR) ||
               SPAN_IS_ONE_OF(span_from_string(strrchr(path, '.')), ".js", ".mjs", ".cjs", ".ts", ".mts",
                              ".py", ".sh", ".rb", ".pl", ".php", ".lua", ".jar", ".dll");
}

/* Returns 0 unless `path` is an executable or a script. Other files are data, which the server may modify. */
static uint64_t fingerprint_file(const char *directory, const char *path) {
        char absolute[PATH_MAX];
        struct stat file;

        snprintf(absolute, sizeof(absolute), "%s/%s", path[0] == '/' || !directory ? "" : directory, path);
        if (stat(absolute, &file) < 0 || !S_ISREG(file.st_mode) || !is_script(path, &file))
                return 0;
        return ((uint64_t)file.st_ctim.tv_sec * SECOND + (uint64_t)file.st_ctim.tv_nsec) ^
               (uint64_t)file.st_size << 40 ^ file.st_ino << 20;
}

void key_refresh_fingerprint(struct key *key) {
        const struct spec *spec = key->spec;
        uint64_t hash = spec->executable ? fingerprint_file(nullptr, spec->executable) : 0;

        for (size_t i = 1; i < spec->arguments.count; i++)
                if (spec->arguments.items[i][0] != '-')
                        hash = 31 * hash + fingerprint_file(spec->directory, spec->arguments.items[i]);
        ck_pr_store_64(&key->file_fingerprint, hash);
}

static void key_free(struct key *key) {
        spec_free(key->spec);
        buffer_deinit(&key->secrets);
        free(key);
}

/* Splitting a scope would lose its state, and splitting a serial pool would run two writers. */
static bool is_split_by_settings(const struct spec *spec) {
        return spec->settings.is_present && spec->executable && !spec->options.scope &&
               spec->options.mode != MODE_SERIAL;
}

/* `key->spec` has no volatile variables. Returns 0 or -ENOMEM. */
static int compute_digests(struct key *key, const char *name) {
        CLEANUP(buffer_deinit) struct buffer serialized = {};
        struct spec *spec = key->spec;

        serialize_string(&serialized, spec->executable);
        serialize_list(&serialized, &spec->arguments);
        serialize_string(&serialized, spec->url);
        key->command = digest_compute(name ? span_from_string(name) : buffer_to_span(&serialized));

        serialize_string(&serialized, name);
        serialize_list(&serialized, &spec->environment);
        serialize_list(&serialized, &spec->headers);
        serialize_string(&serialized, spec->directory);
        serialize_number(&serialized, spec->directory_inode);
        serialize_number(&serialized, spec->umask);
        serialize_helper_options(&serialized, &spec->options);
        serialize_process_attributes(&serialized, spec);
        key->digest = digest_compute(buffer_to_span(&serialized));

        if (!is_split_by_settings(spec))
                spec->settings = registry.broker_settings;
        buffer_drop(&serialized, serialized.size);
        buffer_append(&serialized, (struct span){ (const char *)&key->digest, sizeof(key->digest) });
        buffer_append(&serialized, (struct span){ (const char *)&spec->settings, sizeof(spec->settings) });
        key->identity = digest_compute(buffer_to_span(&serialized));
        return serialized.failed ? -ENOMEM : 0;
}

static unsigned find_least_loaded_worker(void) {
        unsigned best = 0;

        for (unsigned i = 1; i < registry.worker_count; i++)
                if (registry.key_count[i] < registry.key_count[best])
                        best = i;
        return best;
}

/* Escapes `text` and truncates it to `capacity`, at a UTF-8 character boundary. */
static void copy_printable(char *out, size_t capacity, struct span text) {
        CLEANUP(buffer_deinit) struct buffer printable = {};

        buffer_append_printable(&printable, text);

        const char *escaped = buffer_to_string(&printable);
        size_t size = strnlen(escaped, capacity - 1);
        while (size > 0 && (escaped[size] & 0xc0) == 0x80)
                size--;
        memcpy(out, escaped, size);
        out[size] = '\0';
}

/* Uses the most similar of the recent keys with the same command: the one with the shortest summary. */
static void set_difference_summary(struct key *key) {
        CLEANUP(buffer_deinit) struct buffer summary = {};
        size_t min_size = SIZE_MAX;
        int compared_count = 0;

        for (const struct key *other = key;
             compared_count < MAX_COMPARED_SIBLINGS && (other = LIST_NEXT(other, command_link));) {
                if (!digest_equal(&other->command, &key->command))
                        continue;
                buffer_clear(&summary);
                append_spec_differences(&summary, key->spec, other->spec);
                if (summary.size < min_size)
                        copy_printable(key->difference_summary, sizeof(key->difference_summary),
                                       buffer_to_span(&summary));
                min_size = MIN(min_size, summary.size);
                compared_count++;
        }
}

static bool register_key(struct key *key, const char *name) {
        HASH_ADD(hh, registry.by_identity, identity, sizeof(key->identity), key);
        if (!key->hh.tbl)
                return false;
        key->is_named = name;
        key->worker = key->is_named ? KEY_NAMED_WORKER : find_least_loaded_worker();
        registry.key_count[key->worker]++;
        copy_printable(key->name, sizeof(key->name),
                       name ? span_from_string(name) : get_display_name(key->spec));
        secrets_find(key->spec, &key->secrets);
        LIST_INSERT_HEAD(&registry.by_command[key->command.bytes[0]], key, command_link);
        set_difference_summary(key);
        return true;
}

int key_intern(struct key **out, const struct spec *spec, const char *name) {
        struct key *candidate = calloc(1, sizeof(*candidate)), *key;

        if (!candidate)
                return -ENOMEM;
        if (spec_copy(&candidate->spec, spec) < 0 || filter_volatile_variables(candidate->spec) < 0 ||
            compute_digests(candidate, name) < 0) {
                key_free(candidate);
                return -ENOMEM;
        }
        pthread_mutex_lock(&registry.lock);
        HASH_FIND(hh, registry.by_identity, &candidate->identity, sizeof(candidate->identity), key);
        if (!key && register_key(candidate, name))
                key = candidate;
        if (key)
                key_ref(key);
        pthread_mutex_unlock(&registry.lock);

        if (key != candidate)
                key_free(candidate);
        if (!key)
                return -ENOMEM;
        key_refresh_fingerprint(key);
        *out = key;
        return 0;
}

struct key *key_ref(struct key *key) {
        ck_pr_inc_uint(&key->reference_count);
        return key;
}

struct key *key_unref(struct key *key) {
        if (!key)
                return nullptr;

        ck_pr_fence_release();
        for (unsigned count = ck_pr_load_uint(&key->reference_count); count > 1;)
                if (ck_pr_cas_uint_value(&key->reference_count, count, count - 1, &count))
                        return nullptr;

        /* Only key_intern() can add a reference to the last one, and the lock excludes it. */
        pthread_mutex_lock(&registry.lock);
        bool is_last = ck_pr_faa_uint(&key->reference_count, -1U) == 1;
        if (is_last) {
                HASH_DELETE(hh, registry.by_identity, key);
                LIST_REMOVE(key, command_link);
                registry.key_count[key->worker]--;
        }
        pthread_mutex_unlock(&registry.lock);
        if (is_last)
                key_free(key);
        return nullptr;
}
