/*
 * THE PERMITTED DIFFERENCES between a direct connection and `mcpool run` with no options. The manual lists
 * the same ones. Each function edits the direct run's observation into the expected one, which is then
 * compared byte for byte, so a permitted difference is also a required one. The few values that cannot be
 * predicted are copied from `brokered`.
 */

#include "tests/e2e/transparency/permitted.h"

#include "common/endpoint.h"
#include "tests/fixtures/probe/report.h"
#include "tests/support/support.h"

static struct span concatenate(struct span first, struct span second) {
        char *data = track_allocation(calloc(first.size + second.size + 1, 1));

        memcpy(mempcpy(data, first.data, first.size), second.data, second.size);
        return (struct span){ data, first.size + second.size };
}

/* 1. The host's child is the shim. The server is its grandchild, through the keeper. */
static void insert_ancestors(struct span *context) {
        observation_set_value(context, "pid", "other");
        observation_set_value(context, "ancestors",
                              format_string("mcpool-keeper (other), mcpool (child), %s",
                                            observation_get_value(*context, "ancestors")));
}

/* 2. Descriptors 0 to 2 are new, except for a terminal. A file becomes a pipe. */
static void replace_standard_streams(const struct scenario *scenario, struct span *context) {
        for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
                if (scenario->stream_types[fd] != STREAM_TERMINAL)
                        observation_set_value(context, format_string("fd %d identity", fd), "other");
                if (scenario->stream_types[fd] == STREAM_FILE)
                        observation_set_value(context, format_string("fd %d type", fd), "pipe");
        }
}

/* 3. A signal to the shim's pid is forwarded, so its si_pid is not the host's. */
static void count_forwarded_signals(const struct scenario *scenario, struct span *report) {
        unsigned count = 0;

        for (size_t i = 0; i < scenario->step_count; i++) {
                const struct step *step = &scenario->steps[i];

                count += step->type == STEP_HOST_SIGNAL &&
                         (step->target == TARGET_PID || step->target == TARGET_PID_WITH_VALUE);
                if (step->type == STEP_SERVER_REPORT_SIGNALS)
                        observation_set_value(report, format_string("forwarded signals at step %zu", i),
                                              format_string("%u", count));
        }
}

/* 4. While both directions carry one message per line, non-JSON lines on stdout go to the log instead. */
static void remove_non_json_lines(const struct scenario *scenario, struct span *output) {
        for (size_t i = 0; i < scenario->step_count; i++) {
                struct span line = buffer_to_span(&scenario->steps[i].bytes);

                if (!scenario->steps[i].is_non_json_line)
                        continue;
                const char *match = memmem(output->data, output->size, line.data, line.size);
                CHECK_SYSCALL(match);
                size_t offset = (size_t)(match - output->data);
                *output = concatenate((struct span){ output->data, offset },
                                      span_skip(*output, offset + line.size));
        }
}

static bool is_logged(const char *text) {
        return strstr(daemon_read_log(), text) ||
               strstr(file_read(format_string("%s" ENDPOINT_OLD_LOG, getenv("MCPOOL_SOCKET"))), text);
}

void permitted_wait_for_logged_lines(const struct scenario *scenario) {
        for (size_t i = 0; i < scenario->step_count; i++) {
                if (!scenario->steps[i].is_non_json_line)
                        continue;
                const char *line = format_string(
                        "%.*s", SPAN_ARGS(span_trim(buffer_to_span(&scenario->steps[i].bytes))));
                for (uint64_t deadline = get_monotonic_time() + WAIT_TIMEOUT; !is_logged(line);)
                        if (!sleep_before_deadline(deadline))
                                fail_test("the broker's log lacks the stdout line \"%s\"", line);
        }
}

/* 5. A request in flight at a crash gets an error response with `code`. Its message is not compared. */
static void append_error_response(struct span *output, struct span brokered_output, int code) {
        const char *remaining = span_skip(brokered_output, MIN(output->size, brokered_output.size)).data;
        const char *line = format_string("%.*s\n", (int)strcspn(remaining, "\n"), remaining);

        if (!strstr(line, format_string("\"code\":%d,", code)) ||
            !strstr(line, "\"id\":\"" CRASH_REQUEST_ID "\""))
                line = format_string("(error %d for id " CRASH_REQUEST_ID ")\n", code);
        *output = concatenate(*output, span_from_string(line));
}

/* 6. After the handshake, a crash does not end the connection: the next request starts a new server. */
static void add_restarted_server(struct observation *expected) {
        struct span *files = expected->files;

        files[FILE_RESTARTED_SERVER_CONTEXT] = files[FILE_SERVER_CONTEXT];
        files[FILE_HOST_OUTPUT] = concatenate(files[FILE_HOST_OUTPUT], SPAN(RESTART_RESPONSE));
        observation_set_value(&files[FILE_HOST_REPORT], "exit", "status 0");
}

static void copy_host_value(struct observation *expected, const struct observation *brokered,
                            const char *key) {
        observation_set_value(&expected->files[FILE_HOST_REPORT], key,
                              observation_get_value(brokered->files[FILE_HOST_REPORT], key) ?: "");
}

/*
 * 7. After SIGKILL the shim cannot wait, so the server may still exist, and its stderr may be in transit,
 * when the host's wait returns. Nor can the shim forward it: unless its group was the target, the server gets
 * EOF.
 */
static void apply_sigkill(const struct scenario *scenario, struct observation *expected,
                          const struct observation *brokered) {
        const struct step *step = scenario->steps;

        while (step->type != STEP_HOST_SIGNAL || step->signal != SIGKILL)
                step++;
        copy_host_value(expected, brokered, "server at exit");
        copy_host_value(expected, brokered, "fd 2 bytes after exit");
        if (step->target == TARGET_GROUP)
                return;
        copy_host_value(expected, brokered, "saved at exit");
        expected->files[FILE_SERVER_REPORT] =
                concatenate(expected->files[FILE_SERVER_REPORT], SPAN("stdin: EOF\n" SERVER_LAST_LINE));
}

struct observation permitted_apply_differences(const struct scenario *scenario, struct observation direct,
                                               const struct observation *brokered) {
        struct observation expected = direct;
        struct span *output = &expected.files[FILE_HOST_OUTPUT];

        insert_ancestors(&expected.files[FILE_SERVER_CONTEXT]);
        replace_standard_streams(scenario, &expected.files[FILE_SERVER_CONTEXT]);
        count_forwarded_signals(scenario, &expected.files[FILE_SERVER_REPORT]);
        remove_non_json_lines(scenario, output);
        if (scenario->end_condition == END_CRASH_IN_HANDSHAKE)
                append_error_response(output, brokered->files[FILE_HOST_OUTPUT], ERROR_START_FAILED);
        if (scenario->end_condition == END_CRASH) {
                append_error_response(output, brokered->files[FILE_HOST_OUTPUT], ERROR_SESSION_LOST);
                add_restarted_server(&expected);
        }
        if (scenario->end_condition == END_SIGKILL)
                apply_sigkill(scenario, &expected, brokered);
        return expected;
}
