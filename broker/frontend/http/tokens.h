#pragma once

#include "broker/key/key.h"

/* The bearer tokens of a token file: one on each line, then an optional tenant. Only a keyed digest of each
 * is kept, so the duration of a lookup reveals nothing about any token. */
struct tokens;

struct token {
        struct digest identity; /* stable for a token until the broker exits */
        char *tenant;           /* or nullptr */
        unsigned line;
};

/* The main thread only. Without `path`, every request gets one anonymous token with no tenant. */
[[nodiscard]] int tokens_new(struct tokens **out, const char *path, struct buffer *error_message);
struct tokens *tokens_free(struct tokens *tokens);

/* These return nullptr for an unknown token. `authorization` is that header's value. */
const struct token *tokens_authenticate(const struct tokens *tokens, struct span authorization);
const struct token *tokens_find(const struct tokens *tokens, const struct digest *identity);
