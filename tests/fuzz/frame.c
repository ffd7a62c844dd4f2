/* A control frame either decodes and survives a round trip, or is rejected with an error message. */

#include "common/frame.h"
#include "tests/fuzz/fuzz.h"

static void deinit_decoded_frame(struct frame *frame) {
        /* frame_decode() stores positions in `fds`, not descriptors. */
        for (size_t i = 0; i < FRAME_FD_COUNT; i++)
                frame->fds[i] = -1;
        frame_deinit(frame);
}

static void check_round_trip(const struct frame *frame) {
        CLEANUP(deinit_decoded_frame) struct frame decoded = {};
        SCRATCH first = {};
        SCRATCH second = {};
        SCRATCH error_message = {};

        INVARIANT(frame_encode(frame, &first) == 0);
        INVARIANT(frame_decode(span_skip(buffer_to_span(&first), FRAME_LENGTH_BYTES), &decoded,
                               &error_message) == 0);
        INVARIANT(frame_encode(&decoded, &second) == 0 && buffers_equal(&first, &second));
}

/* Parses the input as a stream of length-prefixed frames. */
static void read_stream(struct span bytes) {
        CLEANUP(frame_reader_deinit) struct frame_reader reader = {};
        SCRATCH error_message = {};
        struct frame frame;
        int r;

        buffer_append(&reader.bytes, bytes);
        do {
                r = frame_reader_next(&reader, &frame, &error_message);
                frame_deinit(&frame);
        } while (r == 0 || r == FRAME_E_BAD_SPEC);
        INVARIANT(r == FRAME_E_INCOMPLETE || (r == FRAME_E_MALFORMED && error_message.size));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
        CLEANUP(deinit_decoded_frame) struct frame frame = {};
        SCRATCH error_message = {};
        int r = frame_decode(make_input_span(data, size), &frame, &error_message);

        INVARIANT(r == 0 || (r > 0 && error_message.size));
        if (r == 0)
                check_round_trip(&frame);
        read_stream(make_input_span(data, size));
        return 0;
}
