/* A record that is appended to a journal is replayed, however corrupt the preceding content is. */

#include <sodium.h>

#include "broker/teardown/journal_format.h"
#include "tests/fuzz/fuzz.h"

static int store_last_id(void *context, const struct journal_record *record) {
        INVARIANT(record->type < JOURNAL_RECORD_DONE && record->kind < TEARDOWN_KIND_COUNT);
        INVARIANT(record->id.size > 0 && record->id.size <= TEARDOWN_MAX_ID_BYTES);
        buffer_assign(context, record->id);
        return 0;
}

/* A mutation would not produce a valid checksum, so each line gets one, and reaches the field parser. */
static void append_with_checksums(struct buffer *journal, struct span text) {
        static const uint8_t key[crypto_shorthash_KEYBYTES];

        while (text.size) {
                struct span line = span_split(&text, '\n');
                uint8_t sum[crypto_shorthash_BYTES];
                char hex[2 * sizeof(sum) + 1];

                crypto_shorthash(sum, (const uint8_t *)line.data, line.size, key);
                buffer_printf(journal, "%s ", sodium_bin2hex(hex, sizeof(hex), sum, sizeof(sum)));
                buffer_append(journal, line);
                buffer_append(journal, SPAN("\n"));
        }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
        const struct journal_record last = { .type = JOURNAL_RECORD_PENDING,
                                             .kind = TEARDOWN_DELETE,
                                             .id = SPAN("last") };
        SCRATCH journal = {};
        SCRATCH id = {};
        size_t damaged_count;

        INVARIANT(journal_replay(make_input_span(data, size), store_last_id, &id, &damaged_count) >= 0);

        journal_format_header(&journal);
        append_with_checksums(&journal, make_input_span(data, size));
        journal_format_record(&journal, &last);
        INVARIANT(journal_replay(buffer_to_span(&journal), store_last_id, &id, &damaged_count) == 0);
        INVARIANT(span_equal(buffer_to_span(&id), last.id));
        return 0;
}
