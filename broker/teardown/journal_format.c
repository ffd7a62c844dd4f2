#include "broker/teardown/journal_format.h"

#include <ctype.h>
#include <inttypes.h>
#include <sodium.h>

#include "broker/base/string_set.h"
#include "broker/key/display_name.h"

#define MAGIC "mcpool-journal"
#define NO_URL "-"

constexpr uint32_t FORMAT_VERSION = 1;

/* In the order of enum journal_record_type and enum teardown_kind. */
static const char *const type_names[] = { "live", "owed", "done" };
static const char *const kind_names[TEARDOWN_KIND_COUNT] = { "on-stop", "delete" };

struct checksum {
        char hex[2 * crypto_shorthash_BYTES + 1];
};

static struct checksum compute_checksum(struct span text) {
        static const uint8_t key[crypto_shorthash_KEYBYTES]; /* zero: detects corruption, not forgery */
        uint8_t sum[crypto_shorthash_BYTES];
        struct checksum checksum;

        crypto_shorthash(sum, (const uint8_t *)text.data, text.size, key);
        sodium_bin2hex(checksum.hex, sizeof(checksum.hex), sum, sizeof(sum));
        return checksum;
}

void journal_format_header(struct buffer *out) {
        buffer_printf(out, MAGIC " %u\n", FORMAT_VERSION);
}

void journal_format_record(struct buffer *out, const struct journal_record *record) {
        struct span url = record->url.size ? record->url : SPAN(NO_URL);
        char key[2 * sizeof(record->key.bytes) + 1];
        size_t start = out->size;

        sodium_bin2hex(key, sizeof(key), record->key.bytes, sizeof(record->key.bytes));
        buffer_printf(out, "%*s%s %" PRIu32 " %.*s %s %s %.*s", (int)sizeof(struct checksum), "",
                      type_names[record->type], record->created_at, SPAN_ARGS(url), kind_names[record->kind],
                      key, SPAN_ARGS(record->id));
        if (out->failed)
                return;

        struct checksum checksum = compute_checksum(span_skip(buffer_to_span(out), start + sizeof(checksum)));
        memcpy(out->data + start, checksum.hex, sizeof(checksum.hex) - 1);
        buffer_append(out, SPAN("\n"));
}

static int find_name(struct span name, const char *const *names, size_t name_count) {
        for (size_t i = 0; i < name_count; i++)
                if (span_equal(name, span_from_string(names[i])))
                        return (int)i;
        return -1;
}

static bool parse_number(struct span text, uint32_t *out) {
        uint32_t number = 0;

        for (size_t i = 0; i < text.size; i++)
                if (!isdigit((uint8_t)text.data[i]) || ckd_mul(&number, number, 10) ||
                    ckd_add(&number, number, text.data[i] - '0'))
                        return false;
        *out = number;
        return text.size > 0;
}

/* Sets `identity` to the fields KIND KEY ID, which a "done" record shares with the one it cancels. */
static bool parse_record(struct span line, struct journal_record *record, struct span *identity) {
        struct span stored_checksum = span_split(&line, ' ');
        struct checksum checksum = compute_checksum(line);
        int type = find_name(span_split(&line, ' '), type_names, ARRAY_SIZE(type_names));
        struct span created_at = span_split(&line, ' ');
        struct span url = span_split(&line, ' ');
        *identity = line;
        int kind = find_name(span_split(&line, ' '), kind_names, ARRAY_SIZE(kind_names));
        struct span key = span_split(&line, ' ');

        if (!span_equal(stored_checksum, span_from_string(checksum.hex)) || type < 0 || kind < 0 ||
            !line.size || line.size > TEARDOWN_MAX_ID_BYTES || key.size != 2 * sizeof(record->key.bytes))
                return false;
        record->type = (enum journal_record_type)type;
        record->kind = (enum teardown_kind)kind;
        record->url = span_equal(url, SPAN(NO_URL)) ? SPAN_NONE : url;
        record->id = line;
        return parse_number(created_at, &record->created_at) &&
               sodium_hex2bin(record->key.bytes, sizeof(record->key.bytes), key.data, key.size, nullptr,
                              nullptr, nullptr) == 0;
}

struct line {
        struct span text;
        struct span identity;
        bool is_done;
};

static int compare_position(const void *a, const void *b) {
        const struct line *left = a, *right = b;

        return (left->text.data > right->text.data) - (left->text.data < right->text.data);
}

static int compare_identity(const void *a, const void *b) {
        struct span left = ((const struct line *)a)->identity, right = ((const struct line *)b)->identity;

        if (left.size != right.size)
                return left.size < right.size ? -1 : 1;
        return memcmp(left.data, right.data, left.size) ?: compare_position(a, b);
}

/* Moves the lines that are not cancelled to the front, in file order, and returns their count. */
static size_t remove_cancelled_lines(struct line *lines, size_t line_count) {
        size_t kept_count = 0;

        qsort(lines, line_count, sizeof(*lines), compare_identity);
        for (size_t i = 0; i < line_count; i++) {
                if (!lines[i].is_done)
                        lines[kept_count++] = lines[i];
                else if (kept_count && span_equal(lines[kept_count - 1].identity, lines[i].identity))
                        kept_count--;
        }
        qsort(lines, kept_count, sizeof(*lines), compare_position);
        return kept_count;
}

int journal_replay(struct span bytes, journal_visitor visit, void *context, size_t *corrupt_count) {
        CLEANUP(buffer_deinit) struct buffer storage = {};
        struct journal_record record;
        uint32_t version = 0;

        *corrupt_count = 0;
        if (!bytes.size)
                return 0;

        struct span header = span_split(&bytes, '\n');
        if (!span_equal(span_split(&header, ' '), SPAN(MAGIC)) ||
            !parse_number(span_split(&header, ' '), &version))
                ++*corrupt_count;
        if (version > FORMAT_VERSION)
                return JOURNAL_E_NEWER;

        while (bytes.size) {
                struct line line = { .text = span_split(&bytes, '\n') };

                if (parse_record(line.text, &record, &line.identity)) {
                        line.is_done = record.type == JOURNAL_RECORD_DONE;
                        buffer_append(&storage, (struct span){ (const char *)&line, sizeof(line) });
                } else {
                        ++*corrupt_count;
                }
        }
        if (storage.failed)
                return -ENOMEM;

        struct line *lines = (struct line *)(void *)storage.data;
        size_t line_count = lines ? remove_cancelled_lines(lines, storage.size / sizeof(*lines)) : 0;
        int r = 0;
        for (size_t i = 0; i < line_count && r == 0; i++)
                if (parse_record(lines[i].text, &record, &lines[i].identity))
                        r = visit(context, &record);
        return r;
}

/* Some services put tokens in the URL path, where they cannot be recognized, so this uses an allowlist. */
static bool is_allowlisted_path(struct span path) {
        while (path.size)
                if (!SPAN_IS_ONE_OF(span_split(&path, '/'), "", "api", "http", "mcp", "rpc", "sse", "stream",
                                    "v1", "v2", "v3"))
                        return false;
        return true;
}

static bool can_use_proxy(const struct string_list *environment, struct span host) {
        if (span_starts_with(host, SPAN("[::1]")) ||
            SPAN_IS_ONE_OF(span_split(&host, ':'), "localhost", "127.0.0.1"))
                return false;
        for (size_t i = 0; i < environment->count; i++)
                if (SPAN_HAS_PREFIX_NOCASE(span_from_string(environment->items[i]),
                                           "http_proxy=", "https_proxy=", "all_proxy="))
                        return true;
        return false;
}

struct span journal_storable_url(const struct spec *spec) {
        if (!spec->url || !strstr(spec->url, "://") || strpbrk(spec->url, "@?#; \n") || spec->headers.count ||
            spec->options.header_command || spec->options.ca_file)
                return SPAN_NONE;

        struct span host = get_url_host(spec->url);
        bool is_storable = !can_use_proxy(&spec->environment, host) &&
                           is_allowlisted_path(span_from_string(host.data + host.size));
        return is_storable ? span_from_string(spec->url) : SPAN_NONE;
}
