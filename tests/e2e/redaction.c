/* The commands and the log show no secrets and no terminal control characters. */

#include <sys/prctl.h>

#include "tests/support/support.h"

SANDBOX_SUITE(redaction);

/* Every secret contains this, so that one search finds any of them. */
#define SECRET_MARKER "q7Zx"

static void wait_for_log(const char *text) {
        WAIT_UNTIL(strstr(daemon_read_log(), text));
}

/*
 * Returns the output of each command and of the broker. Also asserts that the broker's files and segment
 * contain no secret.
 */
static const char *collect_all_output(pid_t broker) {
        struct shell_result output =
                run_shell("for command in status 'status --json' metrics logs doctor; do "
                          "mcpool $command 2>&1; done; cat \"$MCPOOL_SOCKET\".log");

        ASSERT_CONTAINS(output.out, "mcpool_build_info");
        ASSERT_TEXT(run_shell("grep -l " SECRET_MARKER " \"$MCPOOL_SOCKET\".*").out, "");
        cr_assert_null(
                memmem(daemon_get_segment(), sizeof(struct segment), SECRET_MARKER, strlen(SECRET_MARKER)));
        return format_string("%s%s", output.out, process_read_stderr(broker));
}

Test(redaction, secrets_in_printed_arguments_and_environment_are_redacted) {
        pid_t broker = daemon_start("%s", "");

        script_write("verbose",
                     "echo \"arguments: $*\" >&2\nenv >&2\necho \"not JSON: $API_TOKEN\"\n"
                     "echo \"bare: ${2#*=} ${6#*Bearer }\" >&2\necho finished >&2\nexec mock_server");
        for (int i = 0; i < 2; i++)
                host_get_server_pid(host_connect_script(
                        "API_TOKEN=" SECRET_MARKER "%d DATABASE_URL=postgres://app:pw-" SECRET_MARKER
                        "-1%d@db/x "
                        "CERTIFICATE='line-one-" SECRET_MARKER "\nline-two-" SECRET_MARKER
                        "' exec mcpool run --mode reuse "
                        "--tenant tenant-" SECRET_MARKER "%d -- ./verbose positional-" SECRET_MARKER
                        " --password=" SECRET_MARKER "p --api-key " SECRET_MARKER
                        "k --header 'Authorization: Bearer bearer-" SECRET_MARKER "'",
                        i, i, i));
        WAIT_UNTIL(count_occurrences(daemon_read_log(), "verbose: finished") == 2);

        const char *output = collect_all_output(broker);
        ASSERT_CONTAINS(output, "API_TOKEN=[hidden]");
        ASSERT_CONTAINS(output, "$API_TOKEN");
        ASSERT_NOT_CONTAINS(output, SECRET_MARKER);
}

Test(redaction, secrets_in_start_failure_are_redacted) {
        pid_t broker = daemon_start("%s", "");

        script_write("broken", "echo \"bad key $2, bad token $TOKEN\" >&2\nexit 3");
        struct shell_result call = run_shell("TOKEN=env-" SECRET_MARKER
                                             " mcpool call get_pid -- ./broken --key arg-" SECRET_MARKER);

        cr_assert_neq(call.status, 0);
        wait_for_log("bad key [hidden], bad token [hidden]");
        ASSERT_CONTAINS(call.err, "bad key");
        ASSERT_NOT_CONTAINS(collect_all_output(broker), SECRET_MARKER);
}

Test(redaction, secrets_in_url_and_headers_are_redacted) {
        pid_t broker = daemon_start("%s", "");
        int port = reserve_free_port();
        struct host *host = host_start("--url 'http://user:pw" SECRET_MARKER
                                       "@127.0.0.1:%d/path-" SECRET_MARKER "/mcp?key=query-" SECRET_MARKER
                                       "' --header 'Authorization: Bearer header-" SECRET_MARKER "'",
                                       port);
        const char *error_message =
                get_error_message(host_wait_for_response(host, host_start_initialize(host, "{}")));

        const char *output = collect_all_output(broker);
        ASSERT_CONTAINS(output, format_string("127.0.0.1:%d", port));
        ASSERT_NOT_CONTAINS(output, SECRET_MARKER);
        ASSERT_NOT_CONTAINS(error_message, SECRET_MARKER);
}

Test(redaction, secrets_of_named_server_are_redacted) {
        script_write("verbose", "echo \"$1 $SETTING\" >&2\nexec mock_server");
        file_write("config.json", "%s",
                   replace_single_quotes(format_string(
                           "{'mcpServers':{'notes':{'command':'./verbose','args':['argument-" SECRET_MARKER
                           "'],'env':{'SETTING':'variable-" SECRET_MARKER "'}}}}")));
        pid_t broker = daemon_start("--config config.json");

        host_get_server_pid(host_connect("--server notes"));
        wait_for_log("notes: [hidden] [hidden]");
        ASSERT_NOT_CONTAINS(collect_all_output(broker), SECRET_MARKER);
}

Test(redaction, secret_spanning_line_split_is_redacted) {
        pid_t broker = daemon_start("%s", "");

        script_write("long_lines",
                     "for cut in 1024 2048 4096 8192; do for back in 6 10 14 18; do\n"
                     "printf \"%%$((cut - back))s%%s\\n\" '' \"$TOKEN\" | tr ' ' . >&2\ndone; done\n"
                     "echo finished >&2\nexec mock_server");
        host_get_server_pid(host_connect_script("TOKEN=" SECRET_MARKER
                                                "-0123456789-0123456789 exec mcpool run -- ./long_lines"));
        wait_for_log("long_lines: finished");
        ASSERT_NOT_CONTAINS(collect_all_output(broker), SECRET_MARKER);
}

Test(redaction, control_characters_in_names_and_stderr_are_escaped) {
        static const char name[] = "a\033[2J\"\\\n\xff\xc2\x9b%s";
        pid_t broker = daemon_start("%s", "");

        /* `name` is used for the server, for a variable that distinguishes two pools, and for the host. */
        script_write(name, "printf 'title \\033]0;owned\\007\\rforged\\n' >&2\nexec mock_server");
        CHECK_SYSCALL(prctl(PR_SET_NAME, name) == 0);
        host_get_server_pid(host_connect("--mode reuse -- './%s'", name));
        host_get_server_pid(
                host_connect_script("exec env '%s=1' mcpool run --mode reuse -- './%s'", name, name));
        wait_for_log("title \\x1b]0;owned\\x07\\x0dforged\n");

        const char *output = collect_all_output(broker);
        for (const char *cursor = output; *cursor; cursor++)
                cr_assert(*cursor == '\n' || (*cursor >= ' ' && *cursor <= '~'), "byte %#x in: %s",
                          *cursor & 0xff, output);

        json_object *session =
                get_json_value(parse_json(run_and_get_stdout("mcpool status --json")), "/sessions/0");
        ASSERT_TEXT(get_json_string(session, "/name"), "a\\x1b[2J\"\\\\x0a\\xff\\xc2\\x9b%s");
        ASSERT_TEXT(get_json_string(session, "/host"), get_json_string(session, "/name"));
        require_command("promtool");
        run_and_get_stdout("mcpool metrics | promtool check metrics");
}
