#include "broker/pool/discover_cache.h"

#include "broker/mcp/message_builder.h"

constexpr int MAX_ENTRIES = 8;

struct discover_key {
        struct digest version;
        struct digest client; /* of its capabilities and clientInfo */
};

struct discover_entry {
        struct discover_entry *next;
        struct discover_key key;
        bool is_error;
        bool is_client_specific; /* an error that may concern what the client declared */
        uint64_t file_fingerprint;
        size_t response_size;
        char response[] __attribute__((counted_by(response_size)));
};

static struct discover_key compute_key(struct span request_text) {
        CLEANUP(buffer_deinit) struct buffer client = {};
        AUTO_MESSAGE(request);

        INVARIANT(message_wrap_text(&request, request_text));
        buffer_append(&client, request.message.client_capabilities);
        buffer_append(&client, json_get(request.message.meta, META_PREFIX "clientInfo"));
        return (struct discover_key){ digest_compute(request.message.protocol_version),
                                      digest_compute(buffer_to_span(&client)) };
}

/* Whether a server's `error` says that it lacks the method or the protocol version, whoever asks. */
static bool is_version_error(struct span error) {
        int code = message_get_error_code(error);

        return code == ERROR_METHOD_NOT_FOUND || code == ERROR_BAD_VERSION;
}

static void remove_entry(struct discover_entry **link) {
        struct discover_entry *entry = *link;

        *link = entry->next;
        free(entry);
}

void discover_cache_clear(struct discover_cache *cache) {
        buffer_deinit(&cache->initialize_error);
        while (cache->entries)
                remove_entry(&cache->entries);
}

/* If the allocation fails, the next request starts another probe. */
void discover_cache_add(struct discover_cache *cache, struct span request, struct span response,
                        uint64_t file_fingerprint) {
        struct discover_entry *entry = malloc(sizeof(*entry) + response.size), **link = &cache->entries;
        struct span error = json_get(response, "error");

        if (!entry)
                return;
        *entry = (struct discover_entry){
                .next = cache->entries,
                .key = compute_key(request),
                .is_error = !json_get(response, "result").size,
                .is_client_specific = message_get_error_code(error) != 0 && !is_version_error(error),
                .file_fingerprint = file_fingerprint,
                .response_size = response.size,
        };
        memcpy(entry->response, response.data, response.size);
        cache->entries = entry;

        for (int i = 0; i < MAX_ENTRIES && *link; i++)
                link = &(*link)->next;
        if (*link)
                remove_entry(link);
}

struct span discover_cache_find(const struct discover_cache *cache, struct span request,
                                uint64_t file_fingerprint) {
        struct discover_key key = compute_key(request);

        for (const struct discover_entry *entry = cache->entries; entry; entry = entry->next)
                if (entry->file_fingerprint == file_fingerprint &&
                    digest_equal(&entry->key.version, &key.version) &&
                    (!entry->is_client_specific || digest_equal(&entry->key.client, &key.client)))
                        return (struct span){ entry->response, entry->response_size };
        return SPAN_NONE;
}

void discover_cache_remove_errors(struct discover_cache *cache) {
        for (struct discover_entry **link = &cache->entries; *link;) {
                if ((*link)->is_error)
                        remove_entry(link);
                else
                        link = &(*link)->next;
        }
}

void discover_cache_add_initialize_error(struct discover_cache *cache, const struct profile *profile,
                                         const struct message *response, uint64_t file_fingerprint) {
        if (is_version_error(response->error) && buffer_assign(&cache->initialize_error, response->text)) {
                cache->capabilities_digest = profile->capabilities_digest;
                cache->file_fingerprint = file_fingerprint;
        }
}

struct span discover_cache_find_initialize_error(const struct discover_cache *cache,
                                                 const struct profile *profile, uint64_t file_fingerprint) {
        bool is_match = cache->file_fingerprint == file_fingerprint &&
                        digest_equal(&cache->capabilities_digest, &profile->capabilities_digest);

        return is_match ? buffer_to_span(&cache->initialize_error) : SPAN_NONE;
}
