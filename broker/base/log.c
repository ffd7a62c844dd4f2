#include "broker/base/log.h"

#include "broker/base/endpoint_lock.h"
#include "broker/base/loop.h"

constexpr size_t MAX_FILE_BYTES = 4 * MIB; /* the rotated file has the same limit */
constexpr unsigned MAX_QUEUED_LINES = 4096;
constexpr size_t MAX_TEXT_BYTES = 4 * KIB;

struct line {
        struct task task;
        struct buffer text;
};

static struct {
        struct loop *loop;       /* set while no other thread runs */
        uint64_t *dropped_count; /* any thread */
        unsigned queued_count;   /* any thread */
        unsigned must_reopen;    /* any thread */
        struct endpoint endpoint;
        int fd; /* log thread only, as is `size` */
        size_t size;
} sink = { .fd = -1 };

static int open_file(void) {
        struct stat file;

        fd_close(sink.fd);
        sink.fd = endpoint_open(&sink.endpoint, ENDPOINT_LOG, O_WRONLY | O_CREAT | O_APPEND);
        sink.size = sink.fd >= 0 && fstat(sink.fd, &file) == 0 ? (size_t)file.st_size : 0;
        return MIN(sink.fd, 0);
}

/* Returns false to drop the line. Only the holder of the endpoint lock may rotate or create the file. */
static bool prepare_file(size_t line_size) {
        bool is_full = sink.size + line_size > MAX_FILE_BYTES;

        if (sink.fd >= 0 && !is_full && !ck_pr_load_uint(&sink.must_reopen))
                return true;
        if (endpoint_lock_is_lost())
                return false;
        ck_pr_fas_uint(&sink.must_reopen, 0);
        if (is_full && endpoint_matches_fd(&sink.endpoint, ENDPOINT_LOG, sink.fd))
                rename(endpoint_get_path(&sink.endpoint, ENDPOINT_LOG).text,
                       endpoint_get_path(&sink.endpoint, ENDPOINT_OLD_LOG).text);
        return open_file() == 0;
}

static void on_line_posted(struct task *task) {
        struct line *line = CONTAINER_OF(task, struct line, task);

        if (line->text.failed || !prepare_file(line->text.size) ||
            write(sink.fd, line->text.data, line->text.size) < 0)
                ck_pr_inc_64(sink.dropped_count);
        sink.size += line->text.size;

        /* A full stderr pipe must not block the log file or the broker's exit. */
        if (!line->text.failed && fd_is_ready(STDERR_FILENO, POLLOUT))
                fwrite(line->text.data, 1, line->text.size, stderr);
        buffer_deinit(&line->text);
        free(line);
        ck_pr_dec_uint(&sink.queued_count);
}

static void format_line(struct buffer *out, enum log_level level, const char *name, struct span text) {
        static const char *const level_names[] = { "info", "warning", "server" }; /* by enum log_level */
        struct timespec now;
        struct tm calendar;
        char date[32];

        clock_gettime(CLOCK_REALTIME, &now);
        strftime(date, sizeof(date), "%FT%T", gmtime_r(&now.tv_sec, &calendar));
        buffer_printf(out, "%s.%03ldZ %s %s: ", date, now.tv_nsec / (long)MILLISECOND, level_names[level],
                      name ? name : "mcpoold");
        buffer_append_printable(out, text);
        buffer_append(out, SPAN("\n"));
}

bool log_is_congested(void) {
        if (ck_pr_load_uint(&sink.queued_count) < MAX_QUEUED_LINES)
                return false;
        ck_pr_inc_64(sink.dropped_count);
        return true;
}

void log_line(enum log_level level, const char *name, const char *format, ...) {
        char text[MAX_TEXT_BYTES];
        va_list arguments;

        if (!sink.loop || log_is_congested())
                return;

        struct line *line = calloc(1, sizeof(*line));
        if (!line) {
                ck_pr_inc_64(sink.dropped_count);
                return;
        }
        va_start(arguments, format);
        vsnprintf(text, sizeof(text), format, arguments);
        va_end(arguments);
        format_line(&line->text, level, name, span_from_string(text));
        ck_pr_inc_uint(&sink.queued_count);
        loop_post(sink.loop, &line->task, on_line_posted);
}

int log_start(const struct endpoint *endpoint, uint64_t *dropped_count) {
        sink.endpoint = *endpoint;
        sink.dropped_count = dropped_count;

        int r = open_file() ?: loop_new(&sink.loop) ?: loop_start(sink.loop, "log");
        if (r < 0)
                log_stop();
        return r;
}

void log_reopen(void) {
        /* The file is created here, so that the caller can watch it. */
        fd_close(endpoint_open(&sink.endpoint, ENDPOINT_LOG, O_WRONLY | O_CREAT));
        ck_pr_store_uint(&sink.must_reopen, 1);
}

void log_stop(void) {
        loop_join(sink.loop);
        sink.loop = loop_free(sink.loop);
        sink.fd = fd_close(sink.fd);
}
