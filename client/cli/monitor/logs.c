/* `mcpool logs`: prints the broker's log files, and follows them across rotations. */

#include "client/cli/arguments.h"

constexpr int FOLLOW_INTERVAL_MS = 100;

struct log_reader {
        const struct endpoint *endpoint;
        const char *name;      /* or nullptr for every line */
        int fd;                /* the newest file seen so far, or -1 */
        struct buffer partial; /* an incomplete line */
        struct buffer lines;   /* to be printed */
        bool has_matched;
};

static void log_reader_deinit(struct log_reader *reader) {
        fd_close(reader->fd);
        buffer_deinit(&reader->partial);
        buffer_deinit(&reader->lines);
}

/* A line is "TIME LEVEL NAME: TEXT". */
static bool is_line_from(struct span line, struct span name) {
        span_split(&line, ' ');
        span_split(&line, ' ');
        return span_starts_with(line, name) && span_starts_with(span_skip(line, name.size), SPAN(": "));
}

/* Moves the complete lines out of `partial`, and appends those that match `name` to `lines`. */
static void filter_lines(struct log_reader *reader) {
        struct span remaining = buffer_to_span(&reader->partial);

        while (memchr(remaining.data, '\n', remaining.size)) {
                struct span line = span_split(&remaining, '\n');

                if (!reader->name || is_line_from(line, span_from_string(reader->name))) {
                        buffer_append_printable(&reader->lines, line);
                        buffer_append(&reader->lines, SPAN("\n"));
                        reader->has_matched = true;
                }
        }
        buffer_drop(&reader->partial, reader->partial.size - remaining.size);
}

static int read_to_end(struct log_reader *reader) {
        struct stat status;

        if (reader->fd < 0)
                return 0;
        if (fstat(reader->fd, &status) < 0)
                return -errno;
        if (lseek(reader->fd, 0, SEEK_CUR) > status.st_size) { /* the file was truncated */
                buffer_clear(&reader->partial);
                lseek(reader->fd, 0, SEEK_SET);
        }

        int r = buffer_read_fd(&reader->partial, reader->fd, SIZE_MAX);
        filter_lines(reader);
        return r;
}

static bool is_same_file(int a, int b) {
        struct stat first, second;

        return a >= 0 && b >= 0 && !fstat(a, &first) && !fstat(b, &second) && first.st_ino == second.st_ino;
}

/* If `*fd` is a different file, reads the current file to its end and then takes ownership of `*fd`. */
static int switch_file(struct log_reader *reader, int *fd) {
        if (*fd < 0 || is_same_file(reader->fd, *fd))
                return 0;

        int r = read_to_end(reader);
        fd_close(reader->fd);
        reader->fd = *fd;
        *fd = -1;
        buffer_clear(&reader->partial);
        return r;
}

/* The broker rotates a full log by renaming it. The current file is opened first: if a rotation happens
 * between the two opens, both return the same file, so no file is skipped or read out of order. */
static int read_new_lines(struct log_reader *reader) {
        CLEANUP(fd_closep) int current = endpoint_open(reader->endpoint, ENDPOINT_LOG, O_RDONLY);
        CLEANUP(fd_closep) int old = endpoint_open(reader->endpoint, ENDPOINT_OLD_LOG, O_RDONLY);
        int r = 0;

        if (current < 0 && current != -ENOENT)
                return current;
        if (!is_same_file(reader->fd, current) && (current >= 0 || reader->fd < 0))
                r = switch_file(reader, &old);
        r = r ?: switch_file(reader, &current);
        return r ?: read_to_end(reader);
}

/* Returns false once the reader of stdout has closed it, which no write reveals while the log is idle. */
static bool wait_for_next_poll(void) {
        struct pollfd output = { .fd = STDOUT_FILENO };

        return poll(&output, 1, FOLLOW_INTERVAL_MS) <= 0;
}

static int execute_logs(const struct parsed_arguments *arguments) {
        const struct endpoint *endpoint = &arguments->endpoint;
        const char *name = arguments->operand_count ? arguments->operands[0] : nullptr;
        CLEANUP(log_reader_deinit) struct log_reader reader = { endpoint, name, .fd = -1 };
        bool is_following = arguments->has_flag;
        int status;

        do {
                int r = read_new_lines(&reader);

                if (r < 0)
                        return cli_fail(EXIT_FAILURE, "cannot read %s: %s",
                                        endpoint_get_path(endpoint, ENDPOINT_LOG).text, strerror(-r));
                status = cli_print_buffer(&reader.lines);
                buffer_clear(&reader.lines);
        } while (status == EXIT_SUCCESS && is_following && wait_for_next_poll());
        if (status != EXIT_SUCCESS || is_following)
                return status;
        if (reader.fd < 0)
                return cli_fail(EXIT_NO_BROKER, "no broker has run at %s", endpoint->address.sun_path);
        if (name && !reader.has_matched)
                return cli_fail(EXIT_FAILURE, "the log has no line from '%s'; see 'mcpool status'", name);
        return EXIT_SUCCESS;
}

const struct command_spec logs_command = {
        .name = "logs",
        .kind = COMMAND_BROKER,
        .max_operands = 1,
        .flag = "follow",
        .short_flag = 'f',
        .execute = execute_logs,
        .help = "[OPTION...] [NAME]\n\n"
                "Print the broker's events and its servers' stderr, with secrets redacted. NAME selects the\n"
                "lines of one pool, as `mcpool status` names it; mcpoold selects the broker's own lines.\n",
        .flag_help = "  -f, --follow    keep printing new lines\n",
        .examples = "  mcpool logs -f search\n",
};
