#include "common/frame.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>

#include "common/fd_passing.h"
#include "tests/support/process.h"

static int sockets[2];
static struct frame_reader reader;
static struct frame received;
static struct buffer error_message;
static struct spec *spec;

static void set_up(void) {
        CHECK_SYSCALL(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
        CHECK_SYSCALL(spec_new(&spec) == 0 && spec_inherit(spec) == 0);
        CHECK_SYSCALL(string_list_add(&spec->arguments, SPAN("sh")) == 0 &&
                      spec_resolve(spec, &error_message) == 0);
}

static void tear_down(void) {
        frame_deinit(&received);
        frame_reader_deinit(&reader);
        buffer_deinit(&error_message);
        spec_free(spec);
}

TestSuite(frame, .init = set_up, .fini = tear_down);

static int receive_frame(void) {
        int r = 0;

        frame_deinit(&received);
        while ((r = frame_reader_next(&reader, &received, &error_message)) == FRAME_E_INCOMPLETE)
                if (frame_reader_fill(&reader, sockets[1]) <= 0)
                        break;
        return r;
}

static int decode_frame(struct span body) {
        frame_deinit(&received);
        return frame_decode(body, &received, &error_message);
}

/* Sends a checkout whose input is a pipe that contains `marker`. */
static void send_checkout(uint64_t tag, char marker) {
        int pipe_fds[2];

        CHECK_SYSCALL(pipe(pipe_fds) == 0 && write(pipe_fds[1], &marker, 1) == 1);

        struct frame frame = { .type = FRAME_CHECKOUT,
                               .tag = tag,
                               .spec = spec,
                               .fds = { pipe_fds[0], pipe_fds[1], -1, pipe_fds[1], -1 } };
        ASSERT_EQUAL(frame_send(sockets[0], &frame, TIMEOUT_INFINITE), 0);
        close(pipe_fds[0]);
        close(pipe_fds[1]);
}

static char read_received_marker(void) {
        char marker = 0;

        CHECK_SYSCALL(read(received.fds[FRAME_FD_INPUT], &marker, 1) == 1);
        return marker;
}

Test(frame, checkout_round_trip_preserves_spec) {
        const char *values[OPTION_COUNT] = { "private", "t", "s",    "7", "9",    "2",   "1",    "2",
                                             "3",       "4", "none", "6", "true", "A,B", "true", "x" };
        CLEANUP(buffer_deinit) struct buffer expected = {};
        CLEANUP(buffer_deinit) struct buffer actual = {};

        for (int option = 0; option < OPTION_COUNT && values[option]; option++)
                CHECK_SYSCALL(options_set(&spec->options, option, span_from_string(values[option]),
                                          &error_message) == 0);
        CHECK_SYSCALL(string_list_add(&spec->arguments, SPAN("")) == 0 &&
                      string_list_add(&spec->arguments, SPAN("\xff")) == 0);
        spec->nice = -3;
        spec->settings = (struct process_settings){ .timer_slack = 1,
                                                    .scheduling_policy = 2,
                                                    .scheduling_priority = 3,
                                                    .io_priority = 4,
                                                    .personality = 5,
                                                    .oom_score_adj = -6,
                                                    .is_present = 1 };
        CPU_SET(CPU_SETSIZE - 1, &spec->settings.cpu_affinity);
        send_checkout(UINT64_MAX, 'a');

        ASSERT_EQUAL(receive_frame(), 0);
        cr_assert_eq(received.tag, UINT64_MAX);
        ASSERT_TEXT(received.spec->executable, spec->executable);
        ASSERT_TEXT(received.spec->arguments.items[1], "");
        ASSERT_TEXT(received.spec->arguments.items[2], "\xff");
        ASSERT_EQUAL(received.spec->environment.count, spec->environment.count);
        ASSERT_EQUAL(received.spec->nice, -3);
        ASSERT_EQUAL(received.spec->directory_inode, spec->directory_inode);
        cr_assert_arr_eq(received.spec->limits, spec->limits, sizeof(spec->limits));
        cr_assert_arr_eq(&received.spec->settings, &spec->settings, sizeof(spec->settings));
        ASSERT_EQUAL(received.spec->options.explicit_mask, spec->options.explicit_mask);
        for (int option = 0; option < OPTION_COUNT; option++) {
                options_format(&spec->options, option, &expected);
                options_format(&received.spec->options, option, &actual);
        }
        ASSERT_TEXT(buffer_to_string(&actual), buffer_to_string(&expected));
        ASSERT_EQUAL(received.fds[FRAME_FD_LEDGER], -1);
        ASSERT_EQUAL(fcntl(received.fds[FRAME_FD_OWNER], F_GETFD), FD_CLOEXEC);
}

Test(frame, process_settings_are_optional) {
        spec->settings.is_present = 0;
        send_checkout(1, 'a');
        ASSERT_EQUAL(receive_frame(), 0);
        ASSERT_EQUAL(received.spec->settings.is_present, 0);
}

Test(frame, reader_waits_for_last_byte_then_frees_its_buffer) {
        CLEANUP(buffer_deinit) struct buffer bytes = {};

        CHECK_SYSCALL(
                frame_encode(
                        &(struct frame){ .type = FRAME_ENDED, .code = ERROR_LIMIT, .text = SPAN("a\0b") },
                        &bytes) == 0);
        for (size_t i = 0; i < bytes.size; i++) {
                ASSERT_EQUAL(receive_frame(), FRAME_E_INCOMPLETE);
                CHECK_SYSCALL(write(sockets[0], bytes.data + i, 1) == 1);
        }
        ASSERT_EQUAL(receive_frame(), 0);
        ASSERT_EQUAL(received.code, ERROR_LIMIT);
        cr_assert(span_equal(received.text, SPAN("a\0b")));
        ASSERT_EQUAL(receive_frame(), FRAME_E_INCOMPLETE);
        cr_assert_null(reader.bytes.data);
}

Test(frame, rejected_checkout_closes_its_descriptors) {
        int fd_count = process_count_fds(getpid());

        spec->executable[0] = 'x';
        send_checkout(1, 'a');
        spec->executable[0] = '/';
        send_checkout(2, 'b');

        ASSERT_EQUAL(receive_frame(), FRAME_E_BAD_SPEC);
        ASSERT_EQUAL(received.tag, 1);
        ASSERT_EQUAL(process_count_fds(getpid()), fd_count);
        ASSERT_EQUAL(receive_frame(), 0);
        ASSERT_EQUAL(read_received_marker(), 'b');
}

Test(frame, lost_descriptors_are_reported_for_their_own_frame) {
        struct rlimit limit;

        CHECK_SYSCALL(string_list_add(&spec->arguments, span_from_string(repeat_string("x", 20 * KIB))) ==
                      0); /* more than one read */
        send_checkout(1, 'a');
        send_checkout(2, 'b');
        CHECK_SYSCALL(getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
                      setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, limit.rlim_max }) == 0);
        ssize_t size = frame_reader_fill(&reader, sockets[1]);
        CHECK_SYSCALL(setrlimit(RLIMIT_NOFILE, &limit) == 0 && size > 0);

        ASSERT_EQUAL(receive_frame(), 0);
        cr_assert(received.fds_lost);
        ASSERT_EQUAL(received.fds[FRAME_FD_INPUT], -1);
        ASSERT_EQUAL(receive_frame(), 0);
        cr_assert_not(received.fds_lost);
        ASSERT_EQUAL(read_received_marker(), 'b');
}

Test(frame, excess_descriptors_are_closed) {
        int fd_count = process_count_fds(getpid());
        int fds[FRAME_FD_COUNT + 1];

        for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
                fds[i] = STDERR_FILENO;
        ASSERT_EQUAL(send_with_fds(sockets[0], SPAN("\0"), fds, ARRAY_SIZE(fds)), 1);
        ASSERT_EQUAL(frame_reader_fill(&reader, sockets[1]), 1);
        frame_reader_deinit(&reader);
        ASSERT_EQUAL(process_count_fds(getpid()), fd_count);
}

Test(frame, unknown_keys_of_any_type_are_ignored) {
        ASSERT_EQUAL(decode_frame(SPAN(
                             "\x84\xa1x\x94\xca\0\0\0\0\xd4\1\1\xc7\2\1zz\xc3\x01\xde\0\0\xa4type\xa4stop"
                             "\xa3tag\xcd\1\0")),
                     0);
        ASSERT_EQUAL(received.type, FRAME_STOP);
        ASSERT_EQUAL(received.tag, 256);
}

Test(frame, malformed_body_is_rejected_with_error_message) {
        const struct span bodies[] = {
                SPAN(""),
                SPAN("\xdd\xff\xff\xff\xff"),
                SPAN("\xdf\x7f\xff\xff\xff"),
                SPAN("\xdb\xff\xff\xff\xff"),
                SPAN("\xdc\0"),
                SPAN("\xc1"),
                SPAN("\x90"),
                SPAN("\x81\xa4type\xa4what"),
                SPAN("\x81\xa4type\xa4stop\xc0"),
                SPAN("\x82\xa4type\xa4stop\xa3tag\xff"),
                span_from_string(format_string("%s\x01", repeat_string("\x91", 100))),
        };

        for (size_t i = 0; i < ARRAY_SIZE(bodies); i++) {
                buffer_clear(&error_message);
                cr_assert_eq(decode_frame(bodies[i]), FRAME_E_MALFORMED, "body %zu", i);
                cr_assert_gt(error_message.size, 0);
        }
}

Test(frame, size_limit_applies_to_encoding_and_reading) {
        CLEANUP(buffer_deinit) struct buffer bytes = {};

        ASSERT_EQUAL(frame_encode(&(struct frame){ .text = span_from_string(
                                                           repeat_string("x", LIMIT_FRAME_BYTES)) },
                                  &bytes),
                     -EMSGSIZE);
        ASSERT_EQUAL(bytes.size, 0);
        CHECK_SYSCALL(write(sockets[0], "\0\x40\0\1", FRAME_LENGTH_BYTES) == FRAME_LENGTH_BYTES);
        ASSERT_EQUAL(receive_frame(), FRAME_E_MALFORMED);
}

Test(frame, send_fails_on_deadline_or_disconnect_without_sigpipe) {
        struct frame large = { .text = span_from_string(repeat_string("x", 3 * MIB)) };

        ASSERT_EQUAL(frame_send(sockets[0], &large, get_monotonic_time() + MILLISECOND), -ETIMEDOUT);
        close(sockets[1]);
        cr_assert_lt(frame_send(sockets[0], &large, TIMEOUT_INFINITE), 0);
        ASSERT_EQUAL(frame_send(sockets[0], &large, TIMEOUT_INFINITE), -EPIPE);
}
