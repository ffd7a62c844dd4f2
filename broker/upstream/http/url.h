#pragma once

#include "common/buffer.h"

/* URL resolution for redirects and HTTP+SSE endpoints. */

/* Resolves `reference` against `base`, whose user and password are kept, into the NUL-terminated `out`.
 * Returns false, and appends to `error_message`, if the result is invalid or has a different origin. */
[[nodiscard]] bool url_resolve_same_origin(struct buffer *out, const char *base, const char *reference,
                                           struct buffer *error_message);
