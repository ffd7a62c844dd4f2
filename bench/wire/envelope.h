#pragma once

#include "common/protocol.h"
#include "common/span.h"

/*
 * Reads the members of the benchmark's own messages without parsing their content. Using the broker's JSON
 * scanner would slow down the direct baseline, and make it depend on the code under measurement.
 *
 * The content is one object between these markers. It starts with a stamp: the client and request numbers.
 */
#define CONTENT_START "{\"message\":\""
#define CONTENT_END ",\"end\":true}"
constexpr int STAMP_SIZE = 16;

#define LEGACY_PROTOCOL_VERSION "2025-11-25"

struct envelope {
        struct span head;
        struct span content; /* includes its markers; empty if the message has no content */
        struct span tail;
};

struct envelope envelope_parse(struct span message);

/* Returns the value of the first `key` outside the content: a number, or a simple string with its quotes. */
#define ENVELOPE_GET(envelope, key) envelope_find_value(envelope, SPAN("\"" key "\":"))
struct span envelope_find_value(const struct envelope *envelope, struct span prefix);

/* Returns the text after the first `marker` in the first EDGE_SIZE bytes of `text`, or an empty span. */
struct span find_text_after(struct span text, struct span marker);
