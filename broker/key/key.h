#pragma once

#include <sys/queue.h>

#include "broker/key/secrets.h"
#include "common/hash.h"

/* Pool keys. A key identifies a server by all attributes that can affect its behaviour. */

struct digest {
        uint8_t bytes[32];
};

struct digest digest_compute(struct span bytes);

static inline bool digest_equal(const struct digest *a, const struct digest *b) {
        return memcmp(a, b, sizeof(*a)) == 0;
}

/* Keys are interned, so each has one pool, on one worker. Any thread may reference and read a key. */
struct key {
        struct digest digest;         /* the same in every broker process */
        struct digest identity;       /* of `digest` and the spec's process settings; never persisted */
        struct digest command;        /* of the configured name, else of the command line or URL */
        struct spec *spec;            /* of the first client, without volatile environment variables */
        unsigned worker;              /* index of the home worker */
        char name[72];                /* display name; never a secret */
        char difference_summary[128]; /* compared with an earlier key of the same command */
        struct buffer secrets;        /* from secrets_find() */
        bool is_named;                /* defined in the config file */

        uint64_t file_fingerprint; /* atomic: of the executable and scripts, at the latest checkout */

        unsigned reference_count; /* atomic; reaches 0 only under the registry lock */
        UT_hash_handle hh;
        LIST_ENTRY(key) command_link; /* guarded by the registry lock, as is `hh` */
};

/* The worker of all named servers and of the HTTP listener, so that no request crosses threads. */
constexpr unsigned KEY_NAMED_WORKER = 0;

/* Reads the broker's process settings, which replace those of a spec whose pool they must not split. */
void keys_init(unsigned worker_count);

/* Returns a reference to the key of `spec`, which has an executable or a URL. `name` is the name in the
 * config file, or nullptr. This and key_refresh_fingerprint() call stat(), so avoid them on workers. */
[[nodiscard]] int key_intern(struct key **out, const struct spec *spec, const char *name);
void key_refresh_fingerprint(struct key *key);
struct key *key_ref(struct key *key);
struct key *key_unref(struct key *key); /* accepts and returns nullptr */

/* In a named server's environment: that server, followed by the named servers that it descends from. */
#define SERVER_CHAIN_VARIABLE "MCPOOL_SERVING"

/* Computes the digest that distinguishes scopes of the same name. For a named server, it omits what a reload
 * may change, except the tenant. `client_spec` is the local client's spec for that server, or nullptr. */
[[nodiscard]] int key_get_scope_identity(struct digest *out, const struct key *key,
                                         const struct spec *client_spec);

static inline void key_redact(const struct key *key, struct span text, struct buffer *out) {
        secrets_redact(&key->secrets, text, out);
}
