#pragma once

#include "common/spec.h"

/* Finds the values in a spec that may be secrets, and removes them from text that is shown or logged. */

/* Appends to `secrets` one struct span for each possible secret. The spans point into `spec`. */
void secrets_find(const struct spec *spec, struct buffer *secrets);

/* Appends `text` to `out`, with "[hidden]" instead of each secret. */
void secrets_redact(const struct buffer *secrets, struct span text, struct buffer *out);
