#include "broker/mcp/framing.h"

constexpr size_t LOOKAHEAD_BYTES = 4 * KIB;
constexpr size_t BINARY_PREFIX_BYTES = 16;

static struct span skip_bytes(struct span text, const char *set) {
        while (text.size && text.data[0] && strchr(set, text.data[0]))
                text = span_skip(text, 1);
        return text;
}

static bool starts_with_header(struct span text, const char *name) {
        return text.size >= strlen(name) && strncasecmp(text.data, name, strlen(name)) == 0;
}

/* Scans past newlines, to distinguish pretty-printed JSON from an object that console.log() has printed. */
static enum line_kind classify_container(struct span text) {
        if (text.data[0] == '[')
                text = skip_bytes(span_skip(text, 1), " \t\r\n");
        if (text.size && text.data[0] != '{')
                return LINE_TEXT;
        if (text.size)
                text = skip_bytes(span_skip(text, 1), " \t\r\n");
        if (text.size == 0)
                return LINE_UNDECIDED;
        return text.data[0] == '"' ? LINE_JSON : LINE_TEXT;
}

enum line_kind framing_classify_line(struct span bytes) {
        if (span_starts_with(bytes, SPAN("{\"")))
                return LINE_JSON;

        struct span prefix = { bytes.data, MIN(bytes.size, LOOKAHEAD_BYTES) };
        struct span text = skip_bytes(span_skip_bom(prefix), " \t\r");
        enum line_kind kind = LINE_TEXT;

        if (text.size == 0 || span_starts_with(SPAN(UTF8_BOM), prefix))
                kind = LINE_UNDECIDED;
        else if (text.data[0] == '\n')
                kind = LINE_JSON;
        else if (memchr(text.data, '\0', MIN(text.size, BINARY_PREFIX_BYTES)) ||
                 starts_with_header(text, "Content-Length:") || starts_with_header(text, "Content-Type:"))
                kind = LINE_FOREIGN;
        else if (text.data[0] == '{' || text.data[0] == '[')
                kind = classify_container(text);
        return kind == LINE_UNDECIDED && prefix.size == LOOKAHEAD_BYTES ? LINE_JSON : kind;
}

bool framing_mentions_jsonrpc(struct span text) {
        return memmem(text.data, text.size, "\"jsonrpc\"", strlen("\"jsonrpc\""));
}

bool framing_is_log_line(struct span line) {
        return json_validate(span_skip_bom(line), nullptr) && !framing_mentions_jsonrpc(line);
}

bool framing_parse_line(struct message *message, struct span line) {
        struct span text = span_trim(span_skip_bom(line));
        struct parse_error error;

        if (message_parse_lenient(message, text, &error))
                return true;
        if (text.size && error.code != ERROR_INVALID_REQUEST)
                return false;

        /* A JSON log line may also have an "id" member. */
        bool has_message_id = message->id.size && framing_mentions_jsonrpc(text);
        message->text = text;
        message->kind = message->method_name.size ? MESSAGE_REQUEST : MESSAGE_RESULT;
        if (!has_message_id)
                *message = (struct message){ .text = text, .kind = MESSAGE_NOTIFICATION };
        return true;
}
