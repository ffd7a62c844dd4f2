#include "broker/teardown/journal_format.h"

#include "tests/support/assertions.h"

static const struct digest digest = { { 7 } };

static void append_record(struct buffer *journal, enum journal_record_type type, const char *id) {
        if (!journal->size)
                journal_format_header(journal);
        journal_format_record(journal,
                              &(struct journal_record){ type, TEARDOWN_DELETE, digest, 1700000000,
                                                        SPAN("http://localhost/mcp"), span_from_string(id) });
}

static int collect_id(void *ids, const struct journal_record *record) {
        cr_assert(record->key.bytes[0] == 7 && record->created_at == 1700000000);
        cr_assert(span_equal(record->url, SPAN("http://localhost/mcp")));
        buffer_printf(ids, "[%.*s]", SPAN_ARGS(record->id));
        return 0;
}

static const char *replay_ids(const struct buffer *journal, size_t size) {
        CLEANUP(buffer_deinit) struct buffer ids = {};
        size_t corrupt_count;

        ASSERT_EQUAL(journal_replay((struct span){ journal->data, size }, collect_id, &ids, &corrupt_count),
                     0);
        return format_string("%s", buffer_to_string(&ids));
}

#define KEY_HEX "0700000000000000000000000000000000000000000000000000000000000000"

Test(journal_format, stored_bytes_match_format_version_1) {
        CLEANUP(buffer_deinit) struct buffer journal = {};

        append_record(&journal, JOURNAL_RECORD_OPEN, "a b");
        journal_format_record(&journal,
                              &(struct journal_record){ JOURNAL_RECORD_PENDING, TEARDOWN_ON_STOP, digest,
                                                        1700000000, SPAN_NONE, SPAN("a b") });
        journal_format_record(&journal,
                              &(struct journal_record){ JOURNAL_RECORD_DONE, TEARDOWN_DELETE, digest,
                                                        1700000000, SPAN_NONE, SPAN("a b") });
        ASSERT_TEXT(buffer_to_string(&journal),
                    "mcpool-journal 1\n"
                    "5a78ac51897e9060 live 1700000000 http://localhost/mcp delete " KEY_HEX " a b\n"
                    "01607d5f7e588881 owed 1700000000 - on-stop " KEY_HEX " a b\n"
                    "c2c52ed2b237a174 done 1700000000 - delete " KEY_HEX " a b\n");
}

Test(journal_format, done_record_cancels_one_earlier_record) {
        CLEANUP(buffer_deinit) struct buffer journal = {};

        append_record(&journal, JOURNAL_RECORD_DONE, "z");
        append_record(&journal, JOURNAL_RECORD_OPEN, "z");
        append_record(&journal, JOURNAL_RECORD_PENDING, "with spaces ");
        append_record(&journal, JOURNAL_RECORD_PENDING, "twice");
        append_record(&journal, JOURNAL_RECORD_PENDING, "cancelled");
        append_record(&journal, JOURNAL_RECORD_PENDING, "twice");
        append_record(&journal, JOURNAL_RECORD_DONE, "twice");
        append_record(&journal, JOURNAL_RECORD_DONE, "cancelled");
        ASSERT_TEXT(replay_ids(&journal, journal.size), "[z][with spaces ][twice]");
}

Test(journal_format, truncation_at_any_offset_loses_only_the_last_record) {
        CLEANUP(buffer_deinit) struct buffer journal = {};

        append_record(&journal, JOURNAL_RECORD_PENDING, "first");

        size_t first_end = journal.size - 1;
        append_record(&journal, JOURNAL_RECORD_PENDING, "second");
        for (size_t size = 0; size < journal.size - 1; size++)
                ASSERT_TEXT(replay_ids(&journal, size), size < first_end ? "" : "[first]");
}

Test(journal_format, corruption_at_any_offset_loses_only_that_record) {
        CLEANUP(buffer_deinit) struct buffer journal = {};

        append_record(&journal, JOURNAL_RECORD_PENDING, "first");

        size_t start = journal.size;
        append_record(&journal, JOURNAL_RECORD_PENDING, "second");

        size_t end = journal.size - 1;
        append_record(&journal, JOURNAL_RECORD_PENDING, "third");
        for (size_t i = start; i < end; i++) {
                journal.data[i] ^= 1;
                ASSERT_TEXT(replay_ids(&journal, journal.size), "[first][third]");
                journal.data[i] ^= 1;
        }
}

static bool is_url_storable(const char *url, const char *variable) {
        char *environment[] = { (char *)variable, nullptr };
        struct spec spec = { .url = (char *)url, .environment = { environment, variable != nullptr } };

        return journal_storable_url(&spec).size > 0;
}

Test(journal_format, url_that_may_contain_a_secret_is_not_storable) {
        cr_assert(is_url_storable("https://example.com", nullptr));
        cr_assert(is_url_storable("https://example.com:8443/api/v1/mcp/", nullptr));
        cr_assert(!is_url_storable("https://user:secret@example.com/mcp", nullptr));
        cr_assert(!is_url_storable("https://example.com/mcp?key=secret", nullptr));
        cr_assert(!is_url_storable("https://example.com/mcp#secret", nullptr));
        cr_assert(!is_url_storable("https://example.com/secret/mcp", nullptr));
        cr_assert(!is_url_storable("https://example.com/secret/../mcp", nullptr));
}

Test(journal_format, url_that_needs_a_proxy_is_not_storable) {
        cr_assert(!is_url_storable("https://example.com/mcp", "HTTPS_PROXY=http://proxy.example.com"));
        cr_assert(is_url_storable("http://127.0.0.1:80/mcp", "http_proxy=http://proxy.example.com"));
        cr_assert(is_url_storable("https://example.com/mcp", "no_proxy=example.com"));
}
