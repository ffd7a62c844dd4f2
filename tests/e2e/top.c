/* `mcpool top`. tmux is the terminal, and renders the escape sequences into a screen that the tests read. */

#include "tests/support/support.h"

DAEMON_SUITE(top);

#define TMUX "env -u TMUX tmux -u -S tmux.socket -f /dev/null "

static void open_top(const char *locale, int columns, int rows) {
        require_command("tmux");
        run_and_get_stdout(TMUX
                           "new-session -d -x %d -y %d 'LC_ALL=%s mcpool top; echo exited $?; read -r line'",
                           columns, rows, locale);
}

static const char *capture_screen(void) {
        return run_and_get_stdout(TMUX "capture-pane -p");
}

static void wait_for_screen(const char *text) {
        WAIT_UNTIL(strstr(capture_screen(), text));
}

static void quit_top(void) {
        run_and_get_stdout(TMUX "send-keys q");
        wait_for_screen("exited 0");
        run_and_get_stdout(TMUX "kill-server");
}

static bool call_and_search_screen(struct host *host, const char *text) {
        host_call(host, "get_pid", "{}");
        return strstr(capture_screen(), text);
}

Test(top, shows_sessions_and_sparklines_and_handles_resize) {
        struct host *host = host_connect("-- mock_server");
        pid_t server = host_get_server_pid(host);

        open_top("C.UTF-8", 140, 30);
        wait_for_screen(format_string(" %d ", server));
        ASSERT_CONTAINS(capture_screen(), "CALLS/S");
        ASSERT_CONTAINS(capture_screen(), "OWNER");
        WAIT_UNTIL(call_and_search_screen(host, "█"));

        run_and_get_stdout(TMUX "resize-window -x 40 -y 20");
        WAIT_UNTIL(count_occurrences(capture_screen(), "MEMORY") == 2 && !strstr(capture_screen(), "OWNER"));
        ASSERT_CONTAINS(capture_screen(), "leased");

        run_and_get_stdout(TMUX "resize-window -x 2 -y 2 ';' resize-window -x 140 -y 30");
        wait_for_screen("OWNER");
        quit_top();
}

Test(top, draws_ascii_in_non_utf8_locale) {
        struct host *host = host_connect("-- mock_server");

        open_top("C", 80, 24);
        WAIT_UNTIL(call_and_search_screen(host, "#"));
        quit_top();
}

Test(top, scrolls_to_sessions_that_do_not_fit) {
        pid_t last = 0;

        for (int i = 0; i < 8; i++)
                last = host_get_server_pid(host_connect("--mode reuse -- mock_server"));
        open_top("C.UTF-8", 100, 17);
        wait_for_screen(" more");
        ASSERT_NOT_CONTAINS(capture_screen(), format_string(" %d ", last));

        run_and_get_stdout(TMUX "send-keys NPage NPage");
        wait_for_screen(format_string(" %d ", last));
        quit_top();
}

Test(top, waits_for_next_broker) {
        open_top("C.UTF-8", 100, 24);
        wait_for_screen(format_string("pid %d,", daemon_get_pid()));
        daemon_stop(daemon_get_pid());
        wait_for_screen("no broker is running");

        wait_for_screen(format_string("pid %d,", daemon_start("%s", "")));
        quit_top();
}

Test(top, suggests_status_without_terminal) {
        struct shell_result result = run_shell("mcpool top");

        ASSERT_EQUAL(result.status, 1);
        ASSERT_CONTAINS(result.err, "mcpool status");
}
