#include "broker/config/config.h"

#include "tests/support/host_files.h"
#include "tests/support/support.h"

static struct config *config;
static struct spec *spec; /* the result of the last try_resolve() */
static struct buffer error_message;

static void tear_down(void) {
        config_free(config);
        spec_free(spec);
        buffer_deinit(&error_message);
        sandbox_close();
}

TestSuite(config_file, .init = sandbox_open, .fini = tear_down);

static int load_config(const char *path) {
        CLEANUP(spec_freep) struct spec *base = nullptr;

        CHECK_SYSCALL(setenv("TOKEN", "t0ken", 1) == 0 && setenv("EMPTY", "", 1) == 0);
        CHECK_SYSCALL(spec_new(&base) == 0 && spec_inherit(base) == 0);
        config = config_free(config);
        buffer_clear(&error_message);
        return config_new(&config, path, base, "/our/socket", &error_message);
}

static void write_servers(const char *servers) {
        file_write("mcp.json", "{\"mcpServers\": {\n%s\n}}",
                   replace_single_quotes(format_string("%s", servers)));
}

static void load_servers(const char *servers) {
        write_servers(servers);
        cr_assert_eq(load_config("mcp.json"), 0, "%s", buffer_to_string(&error_message));
}

static int try_resolve(const char *name, const struct spec *client) {
        spec = spec_free(spec);
        buffer_clear(&error_message);
        return config_resolve(config, name, client, &spec, &error_message);
}

static void resolve_server(const char *name) {
        cr_assert_eq(try_resolve(name, nullptr), 0, "%s", buffer_to_string(&error_message));
}

static const char *join_list(const struct string_list *list) {
        const char *text = "";

        for (size_t i = 0; i < list->count; i++)
                text = format_string("%s%s%s", text, i ? "|" : "", list->items[i]);
        return text;
}

static const char *get_variable(const char *name) {
        return string_list_get_variable(&spec->environment, name) ?: "(unset)";
}

Test(config_file, loads_each_host_format_in_each_encoding) {
        /* The entries are resolved but not run, so this test does not need the built mock_server. */
        script_write("mock_server", "true");
        CHECK_SYSCALL(setenv("PATH", format_string("%s:%s", get_sandbox_path(""), getenv("PATH")), 1) == 0);
        for (size_t i = 0; i < HOST_FIXTURE_COUNT * FILE_FORMAT_COUNT; i++) {
                const struct host_fixture *fixture = &host_fixtures[i / FILE_FORMAT_COUNT];

                host_fixture_install(fixture, i % FILE_FORMAT_COUNT);
                cr_assert_eq(load_config(fixture->path), 0, "%s", buffer_to_string(&error_message));
                resolve_server("mock");
                ASSERT_TEXT(join_list(&spec->arguments), "mock_server|first|two words");
                ASSERT_TEXT(get_variable("GREETING"), "hello");
                if (!fixture->has_remote)
                        continue;
                resolve_server("remote");
                ASSERT_TEXT(spec->url, "http://127.0.0.1:1/mcp");
                ASSERT_TEXT(join_list(&spec->headers), "Authorization: Bearer t0ken");
        }
}

Test(config_file, expands_variables_except_in_shell_commands) {
        load_servers(
                "'s': {'command': 'sh', 'args': ['${TOKEN}', '${env:TOKEN}', '{env:TOKEN}', '${EMPTY:-a}',"
                "'${NOPE:-}', '$TOKEN', '${TOKEN%x}', '${OWN}', '{a}${', 8080],"
                "'env': {'OWN': '$TOKEN pa$word', 'PORT': 1.50, 'ON': true, 'EMPTY': null},"
                "'pool': {'onStop': 'kill ${MCPOOL_SERVER_PID}'}}");
        resolve_server("s");
        ASSERT_TEXT(join_list(&spec->arguments),
                    "sh|t0ken|t0ken|t0ken|a||$TOKEN|${TOKEN%x}|${OWN}|{a}${|8080");
        ASSERT_TEXT(get_variable("OWN"), "t0ken pa$word");
        ASSERT_TEXT(get_variable("PORT"), "1.50");
        ASSERT_TEXT(get_variable("ON"), "true");
        ASSERT_TEXT(get_variable("EMPTY"), "(unset)");
        ASSERT_TEXT(spec->options.on_stop, "kill ${MCPOOL_SERVER_PID}");
}

Test(config_file, expands_variables_nested_in_a_default) {
        load_servers("'s': {'command': 'sh', 'args': ['${NOPE:-${TOKEN}/x}', '${TOKEN:-${NOPE}}y', "
                     "'${NOPE:-${EMPTY:-z}}'],"
                     "'env': {'A': '${NOPE:-pa$TOKEN}'}}");
        resolve_server("s");
        ASSERT_TEXT(join_list(&spec->arguments), "sh|t0ken/x|t0keny|z");
        ASSERT_TEXT(get_variable("A"), "pa$TOKEN");

        load_servers(format_string("'open': {'command': 'sh', 'args': ['${NOPE:-${TOKEN}']},"
                                   "'deep': {'command': 'sh', 'args': ['%s%s']}",
                                   repeat_string("${NOPE:-", 9), repeat_string("}", 9)));
        ASSERT_EQUAL(try_resolve("open", nullptr), -EINVAL);
        ASSERT_CONTAINS(buffer_to_string(&error_message), "closing brace");
        ASSERT_EQUAL(try_resolve("deep", nullptr), -EINVAL);
        ASSERT_CONTAINS(buffer_to_string(&error_message), "more than 8 deep");
}

Test(config_file, websocket_entry_does_not_affect_other_servers) {
        load_servers("'w': {'type': 'ws', 'url': 'wss://example.com'}, 's': {'command': 'sh'}");
        resolve_server("s");
        ASSERT_EQUAL(try_resolve("w", nullptr), -EINVAL);
        ASSERT_CONTAINS(buffer_to_string(&error_message), "WebSocket");
}

Test(config_file, resolves_relative_paths_against_the_workspace) {
        run_and_get_stdout("mkdir -p app/.vscode app/sub");
        script_write("app/sub/server", "true");
        file_write("app/.env", "\xef\xbb\xbf# a comment\r\nexport A = one two # "
                               "note\r\nB=\"x\\n#y\"\r\nC='$A'\r\nD=a#b=\r\nE=file");
        file_write("app/.vscode/mcp.json", "%s",
                   replace_single_quotes(format_string(
                           "{'servers': {'s': {'command': './server', 'cwd': 'sub', 'envFile': '.env',"
                           "'env': {'E': '${workspaceFolder}'}}}}")));
        cr_assert_eq(load_config("app/.vscode/mcp.json"), 0, "%s", buffer_to_string(&error_message));
        resolve_server("s");
        ASSERT_TEXT(spec->executable, get_sandbox_path("app/sub/server"));
        ASSERT_TEXT(format_string("%s|%s|%s|%s", get_variable("A"), get_variable("B"), get_variable("C"),
                                  get_variable("D")),
                    "one two|x\n#y|$A|a#b=");
        ASSERT_TEXT(get_variable("E"), get_sandbox_path("app"));
}

Test(config_file, project_server_overrides_the_user_server) {
        file_write("c.json", "%s",
                   replace_single_quotes(
                           format_string("{'projects': {'%s': {'mcpServers': {'s': {'command': 'true'}}},"
                                         "'/other': {'mcpServers': {'t': {'command': 'true'}}}},"
                                         "'mcpServers': {'s': {'command': 'false'}}}",
                                         (char *)track_allocation(getcwd(nullptr, 0)))));
        ASSERT_EQUAL(load_config("c.json"), 0);
        resolve_server("s");
        ASSERT_TEXT(join_list(&spec->arguments), "true");
        ASSERT_EQUAL(try_resolve("t", nullptr), -ENOENT);
}

Test(config_file, rejects_an_invalid_entry_with_line_number_and_reason) {
        static const char *const cases[][2] = {
                { "'a': {'command': 'sh'}\n'b': {}", "line 3: expected ',' or '}'" },
                { "“a”: {}", "line 2: expected a name in double quotes, but found a curly quote" },
                { "/* open", "line 2: a comment is not closed" },
                { "'a': {'command': 'C:\\tools'}, 'b': '\\q'", "line 2: unknown escape" },
                { "'a': 'sh'", "line 2: server \"a\": expected an object" },
                { "'a': {'comand': 'sh'}", "line 2: server \"a\": the entry has no \"command\"" },
                { "'a': {'command': 'sh',\n'args': '-c s3cret'}",
                  "line 3: server \"a\": \"args\" must be a list" },
                { "'a': {'command': 'sh', 'args': ['s3cret\\u0000']}", "\"args\" contains a NUL" },
                { "'a': {'command': 'sh', 'env': ['A=s3cret']}", "\"env\" must be an object" },
                { "'a': {'command': 'sh', 'url': 'http://s3cret'}", "both a command and a URL" },
                { "'a': {'url': 's3cret'}", "must start with http" },
                { "'a': {'url': 'http://a', 'headers': {'A': 's3cret\\r\\nB: c'}}", "line break" },
                { "'a': {'command': 'sh', 'pool': {\n\n'idle': 1}}",
                  "line 4: server \"a\": \"pool\" has no option \"idle\"" },
                { "'a': {'command': 'sh', 'pool': {'mode': 'fast'}}", "\"fast\" is not" },
                { "'a': {'command': 'sh'},\n'a': {'command': 'sh'}",
                  "line 3: server \"a\": the name is defined twice" },
                { "'\\u001b': {}", "server \"\\x1b\"" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                write_servers(cases[i][0]);
                ASSERT_EQUAL(load_config("mcp.json"), -EINVAL);
                ASSERT_CONTAINS(buffer_to_string(&error_message), cases[i][1]);
                ASSERT_NOT_CONTAINS(buffer_to_string(&error_message), "s3cret");
        }
}

Test(config_file, rejects_a_file_that_is_not_a_config_file) {
        static const char *const cases[][2] = {
                { "true", "the file is empty" },
                { "echo '{\"servres\": {}}'", "no servers" },
                { "echo '{}' | iconv -t UTF-16", "save it as UTF-8" },
                { "yes [ | head -n 1000", "nested more than 128" },
                { "truncate -s 65M mcp.json", "larger than 64 MiB" },
                { "rm mcp.json", "No such file" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                run_and_get_stdout("(%s) > mcp.json", cases[i][0]);
                cr_assert_lt(load_config("mcp.json"), 0);
                ASSERT_CONTAINS(buffer_to_string(&error_message), cases[i][1]);
        }
}

Test(config_file, unavailable_server_reports_its_error_and_does_not_affect_others) {
        static const char *const cases[][2] = {
                { "unset", "line 2: server \"unset\": the variable NOPE is not set" },
                { "input", "${input:key}" },
                { "file", "missing.env" },
                { "off", "the entry is disabled" },
                { "absent", "not found on PATH" },
                { "unknown", "no server is named \"unknown\"" },
        };

        load_servers("'unset': {'command': 'sh', 'args': ['${NOPE}']}, 'input': {'url': '${input:key}'},"
                     "'file': {'command': 'sh', 'envFile': 'missing.env'}, 'off': {'disabled': true},"
                     "'absent': {'command': 'no-such-command'}, 'good': {'command': 'sh'}");
        resolve_server("good");
        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                int r = try_resolve(cases[i][0], nullptr);

                cr_assert_lt(r, 0);
                ASSERT_EQUAL(r == -ENOENT, !strcmp(cases[i][0], "off") || !strcmp(cases[i][0], "unknown"));
                ASSERT_CONTAINS(buffer_to_string(&error_message), cases[i][1]);
        }
}

Test(config_file, wrapped_entry_supplies_its_target_and_options) {
        load_servers("'s': {'command': '/bin/mcpool', 'args': ['run', '--mode', 'reuse', '--eager', "
                     "'--max=3', '--',"
                     "'mcpool', 'run', '--', 'sh', '--', '-x'], 'pool': {'max': 5, 'idleTimeout': 90}},"
                     "'r': {'command': 'mcpool', 'args': ['run', '--url', 'http://a', '--header', 'A: "
                     "${TOKEN}']}");
        resolve_server("s");
        ASSERT_TEXT(join_list(&spec->arguments), "sh|--|-x");
        cr_assert(spec->options.mode == MODE_REUSE && spec->options.eager);
        ASSERT_EQUAL(spec->options.max, 5);
        ASSERT_EQUAL(spec->options.idle_timeout, 90 * SECOND);
        resolve_server("r");
        ASSERT_TEXT(join_list(&spec->headers), "A: t0ken");
}

Test(config_file, rejects_a_recursive_server) {
        write_servers("'s': {'command': 'mcpool', 'args': ['run', '--socket=/our/socket', '--server', 's']}");
        ASSERT_EQUAL(load_config("mcp.json"), -EINVAL);
        ASSERT_CONTAINS(buffer_to_string(&error_message), "`mcpool run --server` would");
        load_servers(
                "'s': {'command': 'mcpool', 'args': ['run', '--socket', '/their/socket', '--server', 's']}");

        /* Indirect recursion: each server is a script that is the client of the next. */
        load_servers("'a': {'command': 'sh'}, 'b': {'command': 'sh'}");
        resolve_server("a");
        CLEANUP(spec_freep) struct spec *spec_of_b = nullptr;
        ASSERT_EQUAL(config_resolve(config, "b", spec, &spec_of_b, &error_message), 0);
        ASSERT_EQUAL(try_resolve("a", spec_of_b), -ELOOP);
}

Test(config_file, applies_client_options_and_limits_but_not_its_environment) {
        struct spec client = { .nice = 7, .limits[RLIMIT_NOFILE] = { 10, 20 } };

        options_init(&client.options);
        CHECK_SYSCALL(options_set(&client.options, OPTION_MAX, SPAN("2"), &error_message) == 0);
        load_servers("'s': {'command': 'sh', 'pool': {'mode': 'shared', 'max': 9}}");
        ASSERT_EQUAL(try_resolve("s", &client), 0);
        cr_assert(spec->options.mode == MODE_SHARED && spec->options.max == 2);
        cr_assert(spec->nice == 7 && spec->limits[RLIMIT_NOFILE].rlim_max == 20);
        ASSERT_TEXT(get_variable("TOKEN"), "t0ken");
}

Test(config_file, reload_lists_changed_servers_and_keeps_all_on_failure) {
        CLEANUP(string_list_deinit) struct string_list changed = {};

        load_servers(
                "'same': {'command': 'sh'}, 'modified': {'command': 'sh'}, 'removed': {'command': 'sh'}");
        write_servers("'same': {");
        ASSERT_EQUAL(config_reload(config, &changed, &error_message), -EINVAL);
        resolve_server("removed");

        write_servers("'new': {'command': 'sh'}, 'modified': {'command': 'sh', 'pool': {'spares': 1}},"
                      "'same': { /* still */ 'command': 'sh', 'args': []}");
        ASSERT_EQUAL(config_reload(config, &changed, &error_message), 0);
        ASSERT_TEXT(join_list(&changed), "removed|modified");
        resolve_server("new");
        ASSERT_EQUAL(try_resolve("removed", nullptr), -ENOENT);
}
