#include "bench/echo/server.h"
#include "bench/wire/fail.h"
#include "bench/wire/stream.h"
#include "bench/wire/workload.h"

/* Responses up to this size are buffered, so that the requests of one read() cost one write(). */
constexpr size_t MAX_BATCHED_SIZE = 4 * KIB;

struct stdout_responder {
        struct responder responder;
        struct buffer batch;
};

static void flush_batch(struct buffer *batch) {
        struct span bytes = get_span_or_fail(batch);

        write_parts(STDOUT_FILENO, &bytes, 1);
        buffer_clear(batch);
}

static void send_line(struct responder *responder, const struct span parts[MESSAGE_PART_COUNT],
                      bool is_response) {
        struct buffer *batch = &CONTAINER_OF(responder, struct stdout_responder, responder)->batch;
        struct span line[] = { parts[0], parts[1], parts[2], parts[3], SPAN("\n") };

        if (is_response && get_total_size(parts, MESSAGE_PART_COUNT) <= MAX_BATCHED_SIZE) {
                for (size_t i = 0; i < ARRAY_SIZE(line); i++)
                        buffer_append(batch, line[i]);
        } else {
                flush_batch(batch);
                write_parts(STDOUT_FILENO, line, ARRAY_SIZE(line));
        }
}

void serve_stdio(struct server *server) {
        CLEANUP(stream_deinit) struct stream input = { .fd = STDIN_FILENO };
        struct stdout_responder output = { .responder.send = send_line };
        struct span line;

        while (stream_fill(&input)) {
                while (stream_read_line(&input, &line))
                        server_handle_message(server, line, &output.responder);
                flush_batch(&output.batch);
        }
        server_record_event(server, EVENT_EOF);
        buffer_deinit(&output.batch);
}
