#include "client/lib/channel.h"

#include "tests/support/support.h"

static struct channel channel;
static int broker_output;

static void open_channel(void) {
        CHECK_SYSCALL(channel_open(&channel, &broker_output) == 0);
}

static void close_channel(void) {
        channel_deinit(&channel);
}

TestSuite(channel, .init = open_channel, .fini = close_channel);

/* Writes `bytes` to the channel, and returns the lines that they complete, each followed by `|`. */
static const char *receive_lines(struct span bytes) {
        const char *lines = "";

        CHECK_SYSCALL(write(broker_output, bytes.data, bytes.size) == (ssize_t)bytes.size &&
                      channel_read(&channel) == 0);
        for (struct span line; channel_extract_line(&channel, &line);)
                lines = format_string("%s%.*s|", lines, SPAN_ARGS(line));
        return lines;
}

Test(channel, is_not_idle_with_a_partial_input_line) {
        ASSERT_TEXT(receive_lines(SPAN("a\nb")), "a|");
        cr_assert_not(channel_is_idle(&channel));
        ASSERT_TEXT(receive_lines(SPAN("\n")), "b|");
        cr_assert(channel_is_idle(&channel));
}

Test(channel, is_not_idle_with_queued_output) {
        CHECK_SYSCALL(channel_write(&channel,
                                    (struct line){ .body = span_from_string(repeat_string("x", 2 * MIB)) },
                                    0) == 0);
        cr_assert_not(channel_is_idle(&channel));
}

Test(channel, is_not_idle_after_the_broker_closes_it) {
        close(broker_output);
        cr_assert_not(channel_is_idle(&channel));
}

Test(channel, a_cached_channel_discards_input_up_to_an_empty_line_across_reads) {
        channel = channel_move_pipes(&channel);
        ASSERT_TEXT(receive_lines(SPAN("old")), "");
        ASSERT_TEXT(receive_lines(SPAN("\n")), "");
        ASSERT_TEXT(receive_lines(SPAN("older\n\nnew\nne")), "new|");
        ASSERT_TEXT(receive_lines(SPAN("wer\n")), "newer|");
}
