#include "broker/upstream/http/credentials.h"

#include <pthread.h>

#include "broker/mcp/header_lines.h"
#include "broker/process/command.h"
#include "common/json.h"

constexpr uint64_t COMMAND_TIMEOUT = 30 * SECOND;
constexpr uint64_t ENTRY_IDLE_TIMEOUT = 300 * SECOND;

/* The last output for one key. It outlives the key, which is freed between short-lived connections. */
struct credentials_entry {
        struct digest key;
        UT_hash_handle hh;
        TAILQ_ENTRY(credentials_entry) link;
        uint64_t used_at;
        uint64_t generation; /* 0 while there is no valid output */
        struct buffer lines;
        bool is_running;
        TAILQ_HEAD(, credentials_waiter) waiters;
};

struct credentials_waiter {
        struct credentials *credentials; /* used on `loop` only; nullptr after credentials_deinit() */
        struct loop *loop;
        struct credentials_entry *entry; /* nullptr once `task` is posted with the result */
        TAILQ_ENTRY(credentials_waiter) link;

        struct task task;
        struct buffer lines;
        uint64_t generation;
        char error_message[256]; /* empty on success */
};

static struct {
        pthread_mutex_t lock; /* guards the cache, its entries and their waiters */
        struct credentials_entry *by_key;
        TAILQ_HEAD(, credentials_entry) by_use; /* least recently used first */
        uint64_t last_generation;
} cache = { .lock = PTHREAD_MUTEX_INITIALIZER, .by_use = TAILQ_HEAD_INITIALIZER(cache.by_use) };

/* Validates `line` as --header does. The error message is discarded, since it could quote a token. */
static bool append_line(struct buffer *lines, struct span line) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct spec checked = {};
        bool is_valid = spec_add_header(&checked, line, &error_message) == 0;

        if (is_valid)
                buffer_printf(lines, "%s%c", checked.headers.items[0], '\0');
        string_list_deinit(&checked.headers);
        return is_valid;
}

static bool parse_object(struct span object, struct buffer *lines) {
        CLEANUP(buffer_deinit) struct buffer line = {};
        struct span name, value;
        size_t offset;

        if (json_validate(object, &offset))
                return false;
        for (struct json_cursor cursor = json_enter(object); json_next_member(&cursor, &name, &value);) {
                buffer_clear(&line);
                json_decode_string(&line, name);
                buffer_append(&line, SPAN(":"));
                json_decode_string(&line, value);
                if (!json_is_string(value) || line.failed || !append_line(lines, buffer_to_span(&line)))
                        return false;
        }
        return true;
}

static bool parse_lines(struct span text, struct buffer *lines) {
        while (text.size) {
                if (!append_line(lines, span_trim(span_split(&text, '\n'))))
                        return false;
                text = span_trim(text);
        }
        return true;
}

static bool parse_token(struct span token, struct buffer *lines) {
        if (token.size > strlen("Bearer ") && strncasecmp(token.data, "Bearer ", strlen("Bearer ")) == 0)
                token = span_skip(token, strlen("Bearer "));
        buffer_printf(lines, "Authorization: Bearer %.*s%c", SPAN_ARGS(token), '\0');
        return header_value_is_safe(token) && !span_contains(token, ' ');
}

const char *credentials_parse(struct span output, struct buffer *lines) {
        bool is_valid;

        output = span_trim(span_skip_bom(output));
        if (!output.size)
                return "its output is empty";
        if (json_is_object(output))
                is_valid = parse_object(output, lines);
        else if (span_contains(output, ':'))
                is_valid = parse_lines(output, lines);
        else
                is_valid = parse_token(output, lines);

        if (!is_valid)
                return "it must print \"Name: value\" lines, a JSON object of headers, or one token";
        return lines->failed ? strerror(ENOMEM) : nullptr;
}

static void on_result_task(struct task *task) {
        struct credentials_waiter *waiter = CONTAINER_OF(task, struct credentials_waiter, task);
        struct credentials *credentials = waiter->credentials;

        if (credentials) {
                credentials->waiter = nullptr;
                credentials->generation = waiter->generation;
                credentials->lines = waiter->lines;
                credentials->on_ready(credentials,
                                      waiter->error_message[0] ? waiter->error_message : nullptr);
        } else {
                buffer_deinit(&waiter->lines);
        }
        free(waiter);
}

static void on_command_done(void *context, const char *error_message, struct span output) {
        struct credentials_entry *entry = context;
        struct credentials_waiter *waiter;

        pthread_mutex_lock(&cache.lock);
        buffer_clear(&entry->lines);
        if (!error_message)
                error_message = credentials_parse(output, &entry->lines);
        entry->generation = error_message ? 0 : ++cache.last_generation;
        entry->is_running = false;
        while ((waiter = TAILQ_FIRST(&entry->waiters))) {
                TAILQ_REMOVE(&entry->waiters, waiter, link);
                waiter->entry = nullptr;
                waiter->generation = entry->generation;
                if (!error_message && !buffer_assign(&waiter->lines, buffer_to_span(&entry->lines)))
                        error_message = strerror(ENOMEM);
                snprintf(waiter->error_message, sizeof(waiter->error_message), "%s", error_message ?: "");
                loop_post(waiter->loop, &waiter->task, on_result_task);
        }
        pthread_mutex_unlock(&cache.lock);
}

static void evict_idle_entries(uint64_t now) {
        FOREACH_SAFE(entry, &cache.by_use, link) {
                if (entry->is_running || entry->used_at + ENTRY_IDLE_TIMEOUT > now)
                        break;
                TAILQ_REMOVE(&cache.by_use, entry, link);
                HASH_DEL(cache.by_key, entry);
                buffer_deinit(&entry->lines);
                free(entry);
        }
}

static struct credentials_entry *find_or_add_entry(const struct digest *key) {
        uint64_t now = get_monotonic_time();
        struct credentials_entry *entry;

        evict_idle_entries(now);
        HASH_FIND(hh, cache.by_key, key, sizeof(*key), entry);
        if (entry) {
                TAILQ_REMOVE(&cache.by_use, entry, link);
        } else {
                entry = calloc(1, sizeof(*entry));
                if (!entry)
                        return nullptr;
                entry->key = *key;
                TAILQ_INIT(&entry->waiters);
                HASH_ADD(hh, cache.by_key, key, sizeof(*key), entry);
        }
        if (!entry->hh.tbl) {
                free(entry);
                return nullptr;
        }
        entry->used_at = now;
        TAILQ_INSERT_TAIL(&cache.by_use, entry, link);
        return entry;
}

static int get_credentials_locked(struct credentials *credentials, struct loop *loop, struct key *key,
                                  bool force_refresh) {
        struct credentials_entry *entry = find_or_add_entry(&key->digest);

        if (!entry)
                return -ENOMEM;
        if (force_refresh && entry->generation == credentials->generation)
                entry->generation = 0;
        if (entry->generation) {
                credentials->generation = entry->generation;
                return buffer_assign(&credentials->lines, buffer_to_span(&entry->lines)) ? 0 : -ENOMEM;
        }

        if (!entry->is_running) {
                int result = command_run(loop, key, key->spec->options.header_command, nullptr,
                                         COMMAND_TIMEOUT, on_command_done, entry);
                if (result < 0)
                        return result;
                entry->is_running = true;
        }
        struct credentials_waiter *waiter = credentials->waiter = malloc(sizeof(*waiter));
        if (!waiter)
                return -ENOMEM;
        *waiter = (struct credentials_waiter){ .credentials = credentials, .loop = loop, .entry = entry };
        TAILQ_INSERT_TAIL(&entry->waiters, waiter, link);
        return CREDENTIALS_E_PENDING;
}

int credentials_get(struct credentials *credentials, struct loop *loop, struct key *key, bool force_refresh) {
        pthread_mutex_lock(&cache.lock);
        int result = get_credentials_locked(credentials, loop, key, force_refresh);
        pthread_mutex_unlock(&cache.lock);
        return result;
}

void credentials_deinit(struct credentials *credentials) {
        struct credentials_waiter *waiter = credentials->waiter;

        buffer_deinit(&credentials->lines);
        credentials->waiter = nullptr;
        if (!waiter)
                return;

        pthread_mutex_lock(&cache.lock);
        waiter->credentials = nullptr;
        if (waiter->entry) {
                TAILQ_REMOVE(&waiter->entry->waiters, waiter, link);
                free(waiter);
        }
        pthread_mutex_unlock(&cache.lock);
}
