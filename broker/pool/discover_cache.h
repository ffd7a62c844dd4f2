#pragma once

#include "broker/pool/profile.h"

/* What a pool has learned about the protocol versions of its server. Each entry is valid only while the
 * executable has the `file_fingerprint` that it had when the entry was made. Zero is an empty cache. */
struct discover_cache {
        struct discover_entry *entries; /* responses to server/discover, newest first */

        /* A modern-only server's rejection of initialize, cached so that a retry starts no process. */
        struct buffer initialize_error;
        struct digest capabilities_digest;
        uint64_t file_fingerprint;
};

/* The response that stands for a server without server/discover. */
#define METHOD_NOT_FOUND_RESPONSE                                                                            \
        JSONRPC_PREFIX "\"id\":0,\"error\":{\"code\":-32601,\"message\":\"Method not found\"}}"

void discover_cache_clear(struct discover_cache *cache);

/* These take the text of a server/discover request. A response that is not cached is empty. */
void discover_cache_add(struct discover_cache *cache, struct span request, struct span response,
                        uint64_t file_fingerprint);
struct span discover_cache_find(const struct discover_cache *cache, struct span request,
                                uint64_t file_fingerprint);

/* After a rejected initialize: the cached errors that made clients fall back to it were wrong. */
void discover_cache_remove_errors(struct discover_cache *cache);

void discover_cache_add_initialize_error(struct discover_cache *cache, const struct profile *profile,
                                         const struct message *response, uint64_t file_fingerprint);
struct span discover_cache_find_initialize_error(const struct discover_cache *cache,
                                                 const struct profile *profile, uint64_t file_fingerprint);

static inline bool discover_cache_is_empty(const struct discover_cache *cache) {
        return !cache->entries && !cache->initialize_error.size;
}
