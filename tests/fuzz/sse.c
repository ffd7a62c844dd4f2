/* The events of a stream are the same however it is split. */

#include "broker/upstream/http/sse.h"
#include "tests/fuzz/fuzz.h"

static void parse_and_log_events(struct span stream, size_t chunk_size, struct buffer *out) {
        CLEANUP(sse_deinit) struct sse_parser parser = {};
        SCRATCH input = {};
        struct sse_event event;

        while (stream.size) {
                struct span chunk = { stream.data, MIN(chunk_size, stream.size) };

                buffer_append(&input, chunk);
                stream = span_skip(stream, chunk.size);
                while (sse_next_event(&parser, &input, &event)) {
                        INVARIANT(event.size > 0);
                        buffer_printf(out, "\n%d %zu %zu ", event.type, parser.last_id.size, event.size);
                        buffer_append(out, buffer_to_span(&parser.last_id));
                        buffer_append(out, (struct span){ event.data, event.size });
                }
        }
        /* The id goes into a header. */
        INVARIANT(!contains_text(buffer_to_span(&parser.last_id), "\r") &&
                  !contains_text(buffer_to_span(&parser.last_id), "\n"));
        buffer_append(out, buffer_to_span(&parser.last_id));
        buffer_printf(out, " %ju", (uintmax_t)parser.retry);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
        const size_t chunk_sizes[] = { 1, 2 + size % 13 };
        SCRATCH expected = {};

        parse_and_log_events(make_input_span(data, size), size, &expected);
        for (size_t i = 0; i < ARRAY_SIZE(chunk_sizes); i++) {
                SCRATCH actual = {};

                parse_and_log_events(make_input_span(data, size), chunk_sizes[i], &actual);
                INVARIANT(buffers_equal(&expected, &actual));
        }
        return 0;
}
