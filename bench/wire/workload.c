#include "bench/wire/workload.h"

#include "bench/wire/envelope.h"
#include "bench/wire/fail.h"

constexpr size_t MEGABYTE = (size_t)1000 * 1000;
constexpr unsigned LISTED_TOOL_COUNT = 500;

/* Tokens are selected pseudo-randomly with a fixed seed: the branch predictor would learn a periodic text. */
static const char *const prose_tokens[] = {
        "the ",  "session ",  "of ",  "a ",      "server ", "answers ",
        "each ", "request, ", "and ", "waits. ", nullptr,
};
static const char *const source_code_tokens[] = {
        "\\n",        "\\n\\t",   "\\t", "\\\"",   "\\\"name\\\": ", "C:\\\\",
        "\\u001b[0m", "if (x) {", "}",   "\\r\\n", nullptr,
};
static const char *const non_ascii_tokens[] = {
        "größer ", "déjà ", "сервер ", "会话", "の応答。", "서버 ", "خادم ", "🙂", "→ ", "id ", nullptr,
};

static uint32_t generate_random(uint32_t *state) {
        *state = *state * 1664525 + 1013904223;
        return *state >> 16;
}

/* Completes the JSON string that starts with the stamp. `size` includes STAMP_SIZE. */
static void append_text(struct buffer *out, const char *const *tokens, size_t size) {
        size_t token_count = 1;
        uint32_t random = 1;

        while (tokens[token_count])
                token_count++;
        for (size_t remaining_size = size - STAMP_SIZE; remaining_size > 0;) {
                struct span token = span_from_string(tokens[generate_random(&random) % token_count]);

                if (token.size > remaining_size)
                        token = SPAN(".");
                buffer_append(out, token);
                remaining_size -= token.size;
        }
        buffer_append(out, SPAN("\""));
}

static void make_small(struct buffer *out) {
        append_text(out, prose_tokens, 100);
}

static void make_text(struct buffer *out) {
        append_text(out, prose_tokens, MEGABYTE);
}

static void make_escapes(struct buffer *out) {
        append_text(out, source_code_tokens, MEGABYTE);
}

static void make_unicode(struct buffer *out) {
        append_text(out, non_ascii_tokens, MEGABYTE);
}

static void make_file(struct buffer *out) {
        append_text(out, prose_tokens, 12 * MEGABYTE);
}

static void make_rows(struct buffer *out) {
        uint32_t random = 1;

        buffer_append(out, SPAN("\",\"rows\":["));
        for (unsigned i = 0; get_span_or_fail(out).size < MEGABYTE; i++) {
                uint32_t value = generate_random(&random);

                buffer_printf(
                        out, "%s{\"id\":%u,\"name\":\"user %u\",\"score\":%u.%u,\"active\":%s,\"tags\":[%s]}",
                        i ? "," : "", i, value, value % 1000, value % 9 + 1, value % 3 ? "true" : "false",
                        value % 2 ? "\"new\",null" : "");
        }
        buffer_append(out, SPAN("]"));
}

static void make_list(struct buffer *out) {
        for (unsigned i = 0; i < LISTED_TOOL_COUNT; i++)
                buffer_printf(
                        out,
                        "%s{\"name\":\"search_%u\",\"description\":\"Searches collection %u and returns the "
                        "best matches, each with its title, its score and an excerpt.\\nPut a \\\"phrase\\\" "
                        "in "
                        "quotes.\",\"inputSchema\":{\"type\":\"object\",\"properties\":{\"query\":{\"type\""
                        ":\"string\",\"description\":\"What to look for\"},\"limit\":{\"type\":\"integer\","
                        "\"minimum\":1,\"maximum\":100},\"order\":{\"enum\":[\"score\",\"date\"]}},"
                        "\"required\":[\"query\"]},\"annotations\":{\"readOnlyHint\":true}}",
                        i ? "," : "[", i, i);
        buffer_append(out, SPAN("]"));
}

static const struct {
        const char *label;
        const char *tool;
        void (*make)(struct buffer *out);
} workloads[WORKLOAD_COUNT] = {
        [WORKLOAD_SMALL] = { "100 B", "echo", make_small },
        [WORKLOAD_TEXT] = { "1 MB", "echo", make_text },
        [WORKLOAD_ESCAPES] = { "1 MB of escapes", "echo", make_escapes },
        [WORKLOAD_UNICODE] = { "1 MB of non-ASCII", "echo", make_unicode },
        [WORKLOAD_ROWS] = { "1 MB of small rows", "echo", make_rows },
        [WORKLOAD_FILE] = { "12 MB reply", "read", make_file },
        [WORKLOAD_LIST] = { "list of 500 tools", nullptr, make_list },
        [WORKLOAD_PROGRESS] = { "1,000 progress reports", "count", make_small },
        [WORKLOAD_HOLD] = { "held call", "hold", make_small },
};

const char *workload_get_label(enum workload workload) {
        return workloads[workload].label;
}

const char *workload_get_tool(enum workload workload) {
        return workloads[workload].tool;
}

struct span workload_get_payload(enum workload workload) {
        static struct buffer payloads[WORKLOAD_COUNT];

        if (!payloads[workload].size)
                workloads[workload].make(&payloads[workload]);
        return get_span_or_fail(&payloads[workload]);
}
