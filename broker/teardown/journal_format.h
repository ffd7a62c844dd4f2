#pragma once

#include "broker/key/key.h"

/* Serializes and parses the teardown journal, as docs/remote.md specifies it. No I/O. */

constexpr size_t TEARDOWN_MAX_ID_BYTES = 8 * KIB;

enum teardown_kind : uint8_t {
        TEARDOWN_ON_STOP, /* the id is the server's pid */
        TEARDOWN_DELETE,  /* the id identifies a remote session */
        TEARDOWN_KIND_COUNT,
};

enum journal_record_type {
        JOURNAL_RECORD_OPEN,    /* "live": the session is open, and will need this teardown */
        JOURNAL_RECORD_PENDING, /* "owed": the teardown is pending */
        JOURNAL_RECORD_DONE,    /* "done": cancels one earlier record with the same kind, key and id */
};

struct journal_record {
        enum journal_record_type type;
        enum teardown_kind kind;
        struct digest key;
        uint32_t created_at; /* Unix time in seconds */
        struct span url;     /* from journal_storable_url() */
        struct span id;      /* contains no newline */
};

void journal_format_header(struct buffer *out);
void journal_format_record(struct buffer *out, const struct journal_record *record);

constexpr int JOURNAL_E_NEWER = 1;

/* Visits the records that are not cancelled, oldest first. Counts and skips truncated or corrupt lines.
 * Returns 0, JOURNAL_E_NEWER for a newer format version, -ENOMEM, or the visitor's first nonzero result. */
typedef int (*journal_visitor)(void *context, const struct journal_record *record);
[[nodiscard]] int journal_replay(struct span bytes, journal_visitor visit, void *context,
                                 size_t *corrupt_count);

/* Returns the spec's URL if a DELETE needs nothing else and no part could be a credential, else SPAN_NONE. */
struct span journal_storable_url(const struct spec *spec);
