#include "broker/upstream/http/sse.h"

#include "broker/mcp/header_lines.h"

constexpr size_t MAX_ID_BYTES = 4 * KIB;
constexpr uint64_t MAX_RETRY = 3600 * SECOND;
constexpr size_t SCAN_BYTES = KIB; /* bounds the search for LF in a stream whose lines end with CR */

void sse_deinit(struct sse_parser *parser) {
        buffer_deinit(&parser->last_id);
        buffer_deinit(&parser->id);
}

void sse_restart(struct sse_parser *parser) {
        parser->position = (struct sse_position){};
}

static bool read_line(struct sse_position *position, const struct buffer *input, struct span *line) {
        if (position->is_after_cr && position->line_start < input->size) {
                position->is_after_cr = false;
                position->scan_end = position->line_start += input->data[position->line_start] == '\n';
        }
        while (position->scan_end < input->size) {
                const char *window = input->data + position->scan_end;
                size_t size = MIN(input->size - position->scan_end, SCAN_BYTES);
                const char *lf = memchr(window, '\n', size);
                const char *cr = memchr(window, '\r', lf ? (size_t)(lf - window) : size);
                const char *end = cr ? cr : lf;

                if (end) {
                        const char *start = input->data + position->line_start;

                        *line = (struct span){ start, (size_t)(end - start) };
                        position->scan_end = position->line_start += line->size + 1;
                        position->is_after_cr = cr != nullptr;
                        return true;
                }
                position->scan_end += size;
        }
        return false;
}

/* Joins an event's data lines in place, by moving each over the field names that precede it. */
static void append_data(struct sse_position *position, struct buffer *input, struct span value) {
        if (position->has_data) {
                input->data[position->data_end++] = '\n';
                memmove(input->data + position->data_end, value.data, value.size);
        } else {
                position->data_start = position->data_end = (size_t)(value.data - input->data);
        }
        position->data_end += value.size;
        position->has_data = true;
}

static void parse_retry(struct sse_parser *parser, struct span value) {
        uint64_t retry = 0;

        for (size_t i = 0; i < value.size; i++) {
                if (!isdigit((unsigned char)value.data[i]))
                        return;
                retry = MIN(retry * 10 + (uint64_t)(value.data[i] - '0') * MILLISECOND, MAX_RETRY);
        }
        if (value.size)
                parser->retry = MAX(retry, MILLISECOND);
}

static enum sse_type parse_event_type(struct span name) {
        if (!name.size || span_equal(name, SPAN("message")))
                return SSE_MESSAGE;
        return span_equal(name, SPAN("endpoint")) ? SSE_ENDPOINT : SSE_OTHER;
}

static void parse_field(struct sse_parser *parser, struct buffer *input, struct span line) {
        struct span name = span_split(&line, ':');
        struct span value = span_skip(line, span_starts_with(line, SPAN(" ")));

        if (span_equal(name, SPAN("data"))) {
                append_data(&parser->position, input, value);
        } else if (span_equal(name, SPAN("event"))) {
                parser->position.type = parse_event_type(value);
        } else if (span_equal(name, SPAN("retry"))) {
                parse_retry(parser, value);
        } else if (span_equal(name, SPAN("id"))) {
                bool is_valid = value.size <= MAX_ID_BYTES && header_value_is_safe(value);

                buffer_assign(&parser->id, is_valid ? value : SPAN_NONE);
                parser->position.has_id = true;
        }
}

static bool finish_event(struct sse_parser *parser, struct buffer *input, struct sse_event *event) {
        struct sse_position *position = &parser->position;

        if (position->has_id)
                buffer_assign(&parser->last_id, buffer_to_span(&parser->id));
        *event = (struct sse_event){ position->type, input->data + position->data_start,
                                     position->data_end - position->data_start };
        position->type = SSE_MESSAGE;
        position->data_start = position->data_end = 0;
        position->has_data = position->has_id = false;
        return event->size > 0;
}

static void drop_consumed_input(struct sse_position *position, struct buffer *input) {
        size_t consumed_size = position->has_data ? position->data_start : position->line_start;

        buffer_drop(input, consumed_size);
        position->line_start -= consumed_size;
        position->scan_end -= consumed_size;
        position->data_end -= position->data_start;
        position->data_start = 0;
}

bool sse_next_event(struct sse_parser *parser, struct buffer *input, struct sse_event *event) {
        struct span line;

        while (read_line(&parser->position, input, &line)) {
                if (!parser->position.is_after_first_line)
                        line = span_skip_bom(line);
                parser->position.is_after_first_line = true;

                if (line.size)
                        parse_field(parser, input, line);
                else if (finish_event(parser, input, event))
                        return true;
        }
        drop_consumed_input(&parser->position, input);
        return false;
}
