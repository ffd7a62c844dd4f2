/* `mcpool top`: redraws the status every second, with curses. */

#include <curses.h>
#include <langinfo.h>

#include "client/cli/arguments.h"
#include "client/cli/monitor/format.h"
#include "client/cli/monitor/table.h"
#include "client/cli/monitor/view.h"

constexpr uint64_t REFRESH_INTERVAL = SECOND;
constexpr size_t HISTORY_LENGTH = 256;
constexpr size_t LEVEL_COUNT = 8;
constexpr size_t LABEL_WIDTH = 18;
constexpr size_t PEAK_WIDTH = 13;
constexpr size_t MIN_WIDTH_WITH_PEAK = 50;

/* Represents the histogram's last bucket, which has no upper bound. */
constexpr double OVERFLOW_LATENCY = (double)(MICROSECOND << SEGMENT_LATENCY_BUCKETS);

enum series {
        SERIES_RATE,
        SERIES_P50,
        SERIES_P99,
        SERIES_COUNT,
};

/* The broker's recent call rate and latency, with one sample per refresh. */
struct history {
        double samples[HISTORY_LENGTH][SERIES_COUNT]; /* the oldest first */
        size_t count;
};

struct top {
        struct report report; /* empty while `error_message` is set */
        const struct endpoint *endpoint;
        struct buffer error_message;
        struct history history;
        int scroll_offset; /* of the session table, in rows */
};

static double get_latency_sample(const uint64_t *buckets, unsigned percent) {
        return MIN((double)latency_get_percentile(buckets, percent), OVERFLOW_LATENCY);
}

static void history_add(struct history *history, const struct report *report, const struct report *previous) {
        const struct shared_counters *counters = &report->snapshot.counters;
        const struct shared_counters *baseline = &previous->snapshot.counters;
        uint64_t buckets[SEGMENT_LATENCY_BUCKETS];

        if (!report_has_same_broker(report, previous)) {
                history->count = 0;
                return;
        }
        if (history->count == HISTORY_LENGTH)
                memmove(history->samples, history->samples + 1, --history->count * sizeof(*history->samples));
        for (unsigned i = 0; i < SEGMENT_LATENCY_BUCKETS; i++)
                buckets[i] = counters->latency[i] - baseline->latency[i];

        double *sample = history->samples[history->count++];
        sample[SERIES_RATE] = report_get_rate(report, previous, counters->call_count - baseline->call_count);
        sample[SERIES_P50] = get_latency_sample(buckets, 50);
        sample[SERIES_P99] = get_latency_sample(buckets, 99);
}

static struct formatted_value format_sample(enum series series, double sample) {
        if (series == SERIES_RATE)
                return format_rate(sample);
        return format_latency(sample < OVERFLOW_LATENCY ? (uint64_t)sample : TIMEOUT_INFINITE);
}

/* A zero sample is a space. Any other sample is at least the lowest bar. */
static void append_bar(struct buffer *out, double sample, double peak) {
        static const char unicode_bars[LEVEL_COUNT][4] = { "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" };
        static const char ascii_bars[LEVEL_COUNT][4] = { "_", ".", "-", "~", "=", "+", "*", "#" };
        const char (*bars)[4] = strcmp(nl_langinfo(CODESET), "UTF-8") == 0 ? unicode_bars : ascii_bars;

        buffer_append(out, sample > 0 ? span_from_string(bars[(int)(sample / peak * (LEVEL_COUNT - 1) + 0.5)])
                                      : SPAN(" "));
}

/* Appends one line: the last value, a sparkline that fills `width`, and the peak. */
static void render_series(const struct history *history, enum series series, size_t width,
                          struct buffer *out) {
        static const char labels[SERIES_COUNT][8] = { "Calls/s", "p50", "p99" };
        size_t margins = LABEL_WIDTH + (width >= MIN_WIDTH_WITH_PEAK ? PEAK_WIDTH : 0);
        size_t sparkline_width = MIN(width - MIN(width, margins), HISTORY_LENGTH);
        size_t shown_count = MIN(sparkline_width, history->count);
        const double (*samples)[SERIES_COUNT] = history->samples + history->count - shown_count;
        double peak = 0;

        for (size_t i = 0; i < shown_count; i++)
                peak = MAX(peak, samples[i][series]);
        buffer_printf(out, "%-10s%-8s%*s", labels[series],
                      format_sample(series, shown_count ? samples[shown_count - 1][series] : 0).text,
                      (int)(sparkline_width - shown_count), "");
        for (size_t i = 0; i < shown_count; i++)
                append_bar(out, samples[i][series], peak);
        if (width >= MIN_WIDTH_WITH_PEAK)
                buffer_printf(out, " peak %s", format_sample(series, peak).text);
        buffer_append(out, SPAN("\n"));
}

static void collect_sample(struct top *top) {
        struct report previous = top->report;

        buffer_clear(&top->error_message);
        if (report_collect(&top->report, top->endpoint, &previous, &top->error_message) == 0)
                history_add(&top->history, &top->report, &previous);
        report_deinit(&previous);
}

static void draw_line(int row, struct span line, attr_t style) {
        size_t width;

        line = truncate_to_width(line, (size_t)COLS, &width);
        mvaddnstr(row, 0, line.data, (int)line.size);
        if (style != A_NORMAL)
                mvchgat(row, 0, -1, style, 0, nullptr);
}

/* These draw from `row` up to, but excluding, `end`. They return the first unused row. */

static int draw_text(int row, int end, struct span text) {
        while (text.size && row < end)
                draw_line(row++, span_split(&text, '\n'), A_NORMAL);
        return row;
}

/* Clamps `*scroll_offset` to the valid range. */
static int draw_table(int row, int end, struct span text, int *scroll_offset) {
        int hidden_count = (int)span_count_lines(text) - (end - row);
        char footer[32];

        if (text.size == 0 || end - row < 2)
                return row;
        *scroll_offset = MAX(MIN(*scroll_offset, hidden_count), 0);
        draw_line(row++, span_split(&text, '\n'), A_REVERSE);
        for (int i = 0; i < *scroll_offset; i++)
                span_split(&text, '\n');
        if (hidden_count <= *scroll_offset || end - row < 2)
                return draw_text(row, end, text);

        row = draw_text(row, end - 1, text);
        snprintf(footer, sizeof(footer), "... %d more", hidden_count - *scroll_offset + 1);
        draw_line(row, span_from_string(footer), A_DIM);
        return end;
}

static void draw_report(struct top *top) {
        CLEANUP(buffer_deinit) struct buffer summary = {};
        CLEANUP(buffer_deinit) struct buffer pools = {};
        CLEANUP(buffer_deinit) struct buffer sessions = {};

        render_summary(&top->report, &summary);
        for (enum series series = 0; series < SERIES_COUNT; series++)
                render_series(&top->history, series, (size_t)COLS, &summary);
        render_pools(&top->report, true, (size_t)COLS, &pools);
        render_differences(&top->report, &pools);
        render_sessions(&top->report, (size_t)COLS, &sessions);
        if (summary.failed || pools.failed || sessions.failed) {
                draw_line(0, span_from_string(strerror(ENOMEM)), A_BOLD);
                return;
        }

        /* The pools get a third of the remaining rows, plus those that the sessions do not need. */
        int row = draw_text(0, LINES, buffer_to_span(&summary)) + 1;
        int pools_end = MAX(row + MAX((LINES - row) / 3, 2),
                            LINES - (int)span_count_lines(buffer_to_span(&sessions)) - 1);
        row = draw_table(row, MIN(pools_end, LINES), buffer_to_span(&pools), &(int){}) + 1;
        draw_table(row, LINES, buffer_to_span(&sessions), &top->scroll_offset);
}

static void draw_error(struct top *top) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        buffer_append_printable(&text, span_from_string(buffer_to_string(&top->error_message)));
        buffer_append(&text, SPAN("\nWaiting for a broker; q quits."));
        draw_text(0, LINES, buffer_to_span(&text));
}

static int get_scroll_delta(int key) {
        if (key == KEY_DOWN || key == 'j')
                return 1;
        if (key == KEY_UP || key == 'k')
                return -1;
        if (key == KEY_NPAGE || key == ' ')
                return LINES / 2;
        return key == KEY_PPAGE ? -(LINES / 2) : 0;
}

static void run_event_loop(struct top *top) {
        uint64_t next_sample = 0;

        /* After a terminal hangup with SIGHUP ignored, every getch() fails immediately. */
        for (int key = ERR; key != 'q' && key != 'Q' && isatty(STDIN_FILENO); key = getch()) {
                if (get_monotonic_time() >= next_sample) {
                        collect_sample(top);
                        next_sample = get_monotonic_time() + REFRESH_INTERVAL;
                }
                top->scroll_offset = MAX(top->scroll_offset + get_scroll_delta(key), 0);
                erase();
                (top->report.pools ? draw_report : draw_error)(top);
                refresh();

                uint64_t now = get_monotonic_time();
                timeout((int)howmany(next_sample - MIN(now, next_sample), MILLISECOND));
        }
}

static int execute_top(const struct parsed_arguments *arguments) {
        if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
                return cli_fail(EXIT_FAILURE, "top needs a terminal; use 'mcpool status' instead");

        SCREEN *screen = newterm(nullptr, stdout, stdin);
        if (!screen)
                return cli_fail(EXIT_FAILURE, "the terminal type in TERM is unknown; try TERM=xterm");
        cbreak();
        noecho();
        curs_set(0);
        keypad(stdscr, true);

        struct top top = { .endpoint = &arguments->endpoint };
        run_event_loop(&top);
        endwin();
        delscreen(screen);
        report_deinit(&top.report);
        buffer_deinit(&top.error_message);
        return EXIT_SUCCESS;
}

const struct command_spec top_command = {
        .name = "top",
        .kind = COMMAND_BROKER,
        .execute = execute_top,
        .help = "[OPTION...]\n\n"
                "Show the output of `mcpool status`, with call rates and latency, refreshed every second.\n"
                "The arrow and page keys scroll the sessions, and q quits.\n",
        .examples = "  mcpool top\n",
};
