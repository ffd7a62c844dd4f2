#include "tests/support/http_mock.h"

#include "tests/support/sandbox.h"

static void start_process(struct http_mock *mock, const char *flags) {
        int initial_count = http_mock_count(mock, "listening");

        mock->pid = process_start("exec node %s %d %s", get_source_path("tests/fixtures/http_mock.mjs"),
                                  mock->port, flags);
        WAIT_UNTIL(http_mock_count(mock, "listening") > initial_count);
}

struct http_mock http_mock_start(const char *flags) {
        struct http_mock mock = { .port = reserve_free_port() };

        mock.url =
                format_string("%s://127.0.0.1:%d/mcp", strstr(flags, "--tls") ? "https" : "http", mock.port);
        start_process(&mock, flags);
        return mock;
}

void http_mock_restart(struct http_mock *mock) {
        process_signal(mock->pid, SIGKILL);
        process_wait(mock->pid);
        start_process(mock, "");
}

void http_mock_set_response(const struct http_mock *mock, const char *request_name, const char *response) {
        const char *path = format_string("%d.%s", mock->port, request_name);

        if (response) {
                file_write("script", "%s", replace_single_quotes(format_string("%s", response)));
                CHECK_SYSCALL(rename("script", path) == 0);
        } else {
                CHECK_SYSCALL(unlink(path) == 0);
        }
}

const char *http_mock_read_log(const struct http_mock *mock) {
        return file_read(format_string("%d.log", mock->port));
}

int http_mock_count(const struct http_mock *mock, const char *part) {
        return count_occurrences(http_mock_read_log(mock), part);
}
