#include "bench/wire/envelope.h"

#include "common/util.h"

/* Every member that is looked up is within this many bytes of the start or the end of its message. */
constexpr size_t EDGE_SIZE = 768;

struct span find_text_after(struct span text, struct span marker) {
        const char *found = memmem(text.data, MIN(text.size, EDGE_SIZE), marker.data, marker.size);

        return found ? span_skip(text, (size_t)(found - text.data) + marker.size) : SPAN_NONE;
}

struct envelope envelope_parse(struct span message) {
        struct span content_body = find_text_after(message, SPAN(CONTENT_START));
        struct span tail = find_text_after(span_get_suffix(content_body, EDGE_SIZE), SPAN(CONTENT_END));

        if (!tail.size)
                return (struct envelope){ message, SPAN_NONE, span_get_suffix(message, EDGE_SIZE) };

        const char *start = content_body.data - strlen(CONTENT_START);
        return (struct envelope){
                .head = { message.data, (size_t)(start - message.data) },
                .content = { start, (size_t)(tail.data - start) },
                .tail = tail,
        };
}

struct span envelope_find_value(const struct envelope *envelope, struct span prefix) {
        struct span remaining = find_text_after(envelope->head, prefix);
        size_t size = 0;

        if (!remaining.size)
                remaining = find_text_after(envelope->tail, prefix);
        while (size < remaining.size && remaining.data[size] != ',' && remaining.data[size] != '}')
                size++;
        return (struct span){ remaining.data, size };
}
