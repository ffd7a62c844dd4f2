/* `mcpool wrap` and `unwrap`, which edit the config files of hosts. */

#include "common/host_file.h"
#include "tests/support/host_files.h"
#include "tests/support/support.h"

SANDBOX_SUITE(wrap);

static const char *write_json(const char *path, const char *text) {
        file_write(path, "%s", replace_single_quotes(format_string("%s", text)));
        return file_read(path);
}

/* `expected` has SHIM for the program's path, and ' for each double quote. */
static void assert_round_trip(const char *path, const char *original, const char *expected) {
        original = write_json(path, original);
        run_and_get_stdout("mcpool wrap %s", path);
        ASSERT_TEXT(run_and_get_stdout("sed 's|%s|SHIM|g' %s; echo .", get_program_path("mcpool"), path),
                    run_and_get_stdout("cat <<'END'\n%s.\nEND",
                                       replace_single_quotes(format_string("%s", expected))));
        run_and_get_stdout("mcpool unwrap %s", path);
        ASSERT_TEXT(file_read(path), original);
}

Test(wrap, unwrap_restores_each_host_file_byte_for_byte) {
        for (size_t i = 0; i < HOST_FIXTURE_COUNT * FILE_FORMAT_COUNT; i++) {
                const struct host_fixture *fixture = &host_fixtures[i / FILE_FORMAT_COUNT];
                const char *original = host_fixture_install(fixture, i % FILE_FORMAT_COUNT);

                ASSERT_CONTAINS(run_and_get_stdout("mcpool wrap %s", fixture->path),
                                format_string("wrapped %d server", fixture->stdio_server_count));
                const char *wrapped = file_read(fixture->path);
                ASSERT_EQUAL(count_occurrences(wrapped, get_program_path("mcpool")),
                             fixture->stdio_server_count);
                ASSERT_EQUAL(count_occurrences(wrapped, "\r\n"), i % FILE_FORMAT_COUNT == FILE_FORMAT_WINDOWS
                                                                         ? count_occurrences(wrapped, "\n")
                                                                         : 0);

                ASSERT_CONTAINS(run_and_get_stdout("mcpool wrap %s", fixture->path), "nothing to wrap");
                ASSERT_TEXT(file_read(fixture->path), wrapped);
                run_and_get_stdout("mcpool unwrap %s", fixture->path);
                ASSERT_TEXT(file_read(fixture->path), original);
        }
}

static int quote_mock_command(const struct host_server *server, void *line, struct buffer *) {
        if (span_equal(server->entry->key, SPAN("mock")))
                for (const struct node *argument = server->command; argument;
                     argument = host_next_argument(server, argument))
                        buffer_printf(line, " '%s'", argument->text.data);
        return 0;
}

Test(wrap, wrapped_command_starts_server_without_mcpool_on_path) {
        daemon_start("%s", "");

        run_and_get_stdout("mkdir bin && ln -s \"$(command -v mock_server)\" bin");
        for (size_t i = 0; i < HOST_FIXTURE_COUNT; i++) {
                CLEANUP(document_deinit) struct document document = {};
                CLEANUP(buffer_deinit) struct buffer line = {};

                host_fixture_install(&host_fixtures[i], FILE_FORMAT_PLAIN);
                run_and_get_stdout("mcpool wrap %s", host_fixtures[i].path);
                CHECK_SYSCALL(document_read(&document, host_fixtures[i].path, &line) == 0);
                CHECK_SYSCALL(host_file_visit(&document, quote_mock_command, &line, &line) == 0);

                struct host *host = host_connect_script("PATH=%s exec %s", get_sandbox_path("bin"),
                                                        buffer_to_string(&line));
                pid_t server = host_get_server_pid(host);
                ASSERT_EQUAL(process_get_parent(process_get_parent(server)), host->pid);
                WAIT_UNTIL(get_session_state(server) == SESSION_LEASED);
                ASSERT_CONTAINS(run_and_get_stdout("tr '\\0' '|' < /proc/%d/cmdline", server),
                                "mock_server|first|two words|");
                ASSERT_EQUAL(host_finish(host), 0);
        }
}

Test(wrap, inserted_arguments_follow_file_layout) {
        assert_round_trip("a.json", "{'servers': {'s': {'command': 'npx', 'args': [\n\t\t'-y'\n\t]}}}",
                          "{'servers': {'s': {'command': 'SHIM', 'args': "
                          "[\n\t\t'run',\n\t\t'--',\n\t\t'npx',\n\t\t'-y'\n\t]}}}");
        assert_round_trip("a.json", "{'mcp': {'s': {'command': ['npx']}}}",
                          "{'mcp': {'s': {'command': ['SHIM', 'run', '--', 'npx']}}}");
        assert_round_trip(
                "a.json", "{'mcp': {'servers': {'s': {'command': '${env:X}\\/x', 'args': []}}}}",
                "{'mcp': {'servers': {'s': {'command': 'SHIM', 'args': ['run', '--', '${env:X}\\/x']}}}}");
        assert_round_trip("a.json", "{'servers': {'s': {\n  'command': 'x'\n}}}",
                          "{'servers': {'s': {\n  'command': 'SHIM',\n  'args': [ 'run', '--', 'x' ]\n}}}");
        assert_round_trip("a.toml", "[mcp_servers]\ns.command = 'x'\nt = {command = 'y'}\n",
                          "[mcp_servers]\ns.command = 'SHIM'\ns.args = [ 'run', '--', 'x' ]\n"
                          "t = {command = 'SHIM', args = [ 'run', '--', 'y' ]}\n");
}

Test(wrap, pool_object_in_host_file_gives_warning) {
        write_json("a.json", "{'servers': {'s': {'command': 'x', 'pool': {'mode': 'serial'}}}}");
        ASSERT_CONTAINS(run_shell("mcpool wrap a.json").err, "put those options before");
}

Test(wrap, unwrap_removes_added_options_and_keeps_added_comments) {
        write_json("a.json", "{'servers': {'s': {'args': ['run', '--mode', 'shared', /* mine */ '--', 'x', "
                             "'y'], 'command': 'mcpool'}}}");
        ASSERT_CONTAINS(run_shell("mcpool unwrap a.json").err, "its pool options were removed");
        ASSERT_TEXT(file_read("a.json"),
                    write_json("b.json", "{'servers': {'s': {'args': [/* mine */ 'y'], 'command': 'x'}}}"));
}

Test(wrap, stale_mcpool_path_is_updated_and_options_are_kept) {
        write_json("a.json", "{'servers': {'s': {'command': '/gone/mcpool', 'args': ['run', '--mode', "
                             "'serial', '--', 'x']}}}");
        run_and_get_stdout("mcpool wrap a.json");
        ASSERT_TEXT(get_json_string(parse_json(file_read("a.json")), "/servers/s/command"),
                    get_program_path("mcpool"));
        ASSERT_TEXT(get_json_string(parse_json(file_read("a.json")), "/servers/s/args/2"), "serial");
}

Test(wrap, unsupported_or_already_wrapped_entries_are_skipped) {
        const char *original =
                write_json("a.json", "{'mcpServers': {\n'line': {'command': 'npx -y name'},\n"
                                     "'named': {'command': 'mcpool', 'args': ['run', '--server', 'x']},\n"
                                     "'script': {'command': 'sh', 'args': ['-c', 'exec mcpool run -- x']}}}");

        ASSERT_CONTAINS(run_shell("mcpool wrap a.json").err, "line 2: server \"line\": skipped");
        ASSERT_CONTAINS(run_shell("mcpool unwrap a.json").err, "line 3: server \"named\": skipped");
        ASSERT_TEXT(file_read("a.json"), original);
}

Test(wrap, invalid_file_is_not_modified) {
        static const char *const cases[][3] = {
                { "a.json", "{'mcpServers': {'a': {'command': 'x'},\n'b': {'command' 'x'}}}",
                  "a.json: line 2: expected ':'" },
                { "a.json", "{'mcpServers': {'a': {'command': 'x'},\n'b': {'command': 7}}}",
                  "line 2: server \"b\"" },
                { "a.json", "{'name': 'a package'}", "no servers" },
                { "a.toml", "[mcp_servers.a]\ncommand = npx\n", "a.toml: line 2: expected a value" },
                { "a.toml", "[mcp_servers.a]\n\ncommand = 'npx\n", "line 3: a string is not closed" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                const char *original = write_json(cases[i][0], cases[i][1]);
                struct shell_result result = run_shell("mcpool wrap %s", cases[i][0]);

                ASSERT_EQUAL(result.status, 1);
                ASSERT_CONTAINS(result.err, cases[i][2]);
                ASSERT_TEXT(file_read(cases[i][0]), original);
        }
        ASSERT_EQUAL(run_shell("mcpool unwrap").status, 2);
        ASSERT_EQUAL(run_shell("mcpool wrap --dry a.json --nonsense").status, 2);
}

Test(wrap, file_mode_and_symlink_are_preserved) {
        run_and_get_stdout("mkdir dotfiles && ln -s dotfiles/a.json link.json");
        write_json("dotfiles/a.json", "{'mcpServers': {'s': {'command': 'x'}}}");
        run_and_get_stdout("chmod 640 dotfiles/a.json && mcpool wrap link.json && test -L link.json");
        ASSERT_CONTAINS(file_read("dotfiles/a.json"), "\"run\"");
        ASSERT_EQUAL(run_shell("test \"$(stat -c '%%n %%a' dotfiles/*)\" = 'dotfiles/a.json 640'").status, 0);
}

Test(wrap, failed_write_preserves_original_file) {
        run_and_get_stdout("mkdir small");
        const char *original =
                write_json("small/a.json",
                           format_string("{'servers': {'s': {'command': 'x'}}}%s", repeat_string(" ", 8000)));
        struct shell_result result = run_shell("trap '' XFSZ; ulimit -f 4; mcpool wrap small/a.json");

        ASSERT_EQUAL(result.status, 1);
        ASSERT_CONTAINS(result.err, "File too large");
        ASSERT_TEXT(file_read("small/a.json"), original);
        ASSERT_NOT_CONTAINS(run_and_get_stdout("ls small"), "a.json.");
}

Test(wrap, dry_run_prints_redacted_diff_and_writes_nothing) {
        const char *original = write_json("a.json", "{'mcpServers': {\n'r': {'url': 'http://s3cret'},\n"
                                                    "'s': {'command': 'npx', 'args': ['--key', 's3cret', "
                                                    "'--key=s3cret'], 'env': {'PIN': 73737}} // s3cret\n}}");
        const char *output = run_and_get_stdout("mcpool wrap --dry-run a.json");

        ASSERT_CONTAINS(output,
                        replace_single_quotes(format_string(
                                "@@ -3,1 +3,1 @@\n-'s': {'command': 'npx', 'args': ['--key', '***',")));
        ASSERT_CONTAINS(output, replace_single_quotes(format_string(
                                        "\n+'s': {'command': '%s', 'args': ['run', '--', 'npx', '--key',",
                                        get_program_path("mcpool"))));
        ASSERT_NOT_CONTAINS(output, "s3cret");
        ASSERT_NOT_CONTAINS(output, "73737");
        ASSERT_TEXT(file_read("a.json"), original);
}

Test(wrap, without_file_argument_lists_each_config_file_once) {
        const char *list = "env -u XDG_CONFIG_HOME -u CODEX_HOME mcpool wrap";

        ASSERT_CONTAINS(run_and_get_stdout("%s", list), "No host's config file");
        for (size_t i = 0; i < HOST_FIXTURE_COUNT; i++)
                host_fixture_install(&host_fixtures[i], FILE_FORMAT_PLAIN);
        run_and_get_stdout("mcpool wrap .codex/config.toml");
        file_write(".mcp.json", "{\n");

        const char *output = run_and_get_stdout("%s", list);
        ASSERT_EQUAL(count_occurrences(output, "stdio servers wrapped"), HOST_FIXTURE_COUNT);
        ASSERT_CONTAINS(output, "config.toml: 4 of 4");
        ASSERT_CONTAINS(output, ".mcp.json: line 2");
}
