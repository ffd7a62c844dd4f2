#include "broker/upstream/http/sse.h"

#include "tests/support/assertions.h"

/* Parses `stream` in chunks, and formats each event as the initial of its type followed by [data]. */
static const char *parse_and_format(struct span stream, size_t chunk_size) {
        CLEANUP(buffer_deinit) struct buffer input = {}, actual = {};
        CLEANUP(sse_deinit) struct sse_parser parser = {};
        struct sse_event event;

        for (size_t offset = 0; offset < stream.size; offset += chunk_size) {
                buffer_append(&input,
                              (struct span){ stream.data + offset, MIN(chunk_size, stream.size - offset) });
                while (sse_next_event(&parser, &input, &event))
                        buffer_printf(&actual, "%c[%.*s]", "meo"[event.type], (int)event.size, event.data);
        }
        if (parser.last_id.size)
                buffer_printf(&actual, " id=%s", buffer_to_string(&parser.last_id));
        if (parser.retry)
                buffer_printf(&actual, " retry=%u", (unsigned)(parser.retry / MILLISECOND));
        return format_string("%s", buffer_to_string(&actual));
}

static void assert_parses_as(const char *stream, const char *expected) {
        for (size_t chunk_size = 1; chunk_size <= strlen(stream); chunk_size += 1 + chunk_size / 64)
                ASSERT_TEXT(parse_and_format(span_from_string(stream), chunk_size), expected);
}

Test(sse, accepts_lf_crlf_and_cr_line_ends) {
        assert_parses_as("data: a\n\ndata: b\r\n\r\ndata: c\r\rdata: d\r\n\n", "m[a]m[b]m[c]m[d]");
}

Test(sse, joins_data_lines_across_other_fields) {
        assert_parses_as("data: a\n: note\nid: 7\ndata:b\ndata\ndata:  c\n\n", "m[a\nb\n\n c] id=7");
}

Test(sse, skips_bom_comments_and_empty_events) {
        assert_parses_as("\xef\xbb\xbf"
                         "data: a\n\n: ping\n\ndata:\n\nwhat: ever\n\n",
                         "m[a]");
}

Test(sse, event_type_resets_after_each_event) {
        assert_parses_as(
                "event: endpoint\ndata: /x\n\ndata: a\n\nevent: ping\ndata: b\n\nevent: ping\n\ndata: c\n\n",
                "e[/x]m[a]o[b]m[c]");
}

Test(sse, ignores_data_and_id_of_incomplete_event) {
        assert_parses_as("id: 1\ndata: a\n\nid: 2\ndata: b\n", "m[a] id=1");
}

Test(sse, event_without_data_sets_id_and_retry) {
        assert_parses_as("id: 1\nretry: 250\ndata:\n\nretry: soon\n\n", " id=1 retry=250");
        assert_parses_as("retry: 99999999999999999999999999\n\n", " retry=3600000");
}

Test(sse, clears_id_that_is_invalid_in_a_header) {
        assert_parses_as("id: 1\n\nid: a\x1b[2J\n\n", "");
        assert_parses_as("id: 1\n\nid\n\n", "");
}

Test(sse, parses_line_longer_than_scan_window) {
        const char *text = repeat_string("x", 3000);

        assert_parses_as(format_string("data: %s\r\ndata: %s\r\r", text, text),
                         format_string("m[%s\n%s]", text, text));
}

Test(sse, drops_comment_lines_from_input) {
        CLEANUP(buffer_deinit) struct buffer input = {};
        CLEANUP(sse_deinit) struct sse_parser parser = {};
        struct sse_event event;

        buffer_append(&input, span_from_string(repeat_string(": ping\n", 100)));
        cr_assert(!sse_next_event(&parser, &input, &event));
        ASSERT_EQUAL(input.size, 0);
}
