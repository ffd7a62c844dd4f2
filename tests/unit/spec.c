#include "common/spec.h"

#include <errno.h>
#include <sys/stat.h>

#include "tests/support/support.h"

static struct spec *spec;
static struct buffer error_message;

static void set_up(void) {
        sandbox_open();
        CHECK_SYSCALL(spec_new(&spec) == 0 && spec_inherit(spec) == 0);
}

static void tear_down(void) {
        spec_free(spec);
        buffer_deinit(&error_message);
        sandbox_close();
}

TestSuite(spec, .init = set_up, .fini = tear_down);

static int resolve_command(const char *path, const char *command) {
        buffer_clear(&error_message);
        string_list_deinit(&spec->arguments);
        CHECK_SYSCALL(string_list_add(&spec->arguments, span_from_string(command)) == 0);
        CHECK_SYSCALL(string_list_set_variable(&spec->environment, "PATH", path) == 0);
        return spec_resolve(spec, &error_message);
}

Test(spec, inherit_copies_process_attributes_and_preserves_umask) {
        CHECK_SYSCALL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 100, 200 }) == 0 &&
                      setenv("COLOUR", "green", true) == 0);
        umask(027);

        ASSERT_EQUAL(spec_inherit(spec), 0);
        ASSERT_EQUAL(spec->umask, 027);
        ASSERT_EQUAL(umask(022), 027);
        ASSERT_EQUAL(spec->limits[RLIMIT_NOFILE].rlim_cur, 100);
        ASSERT_EQUAL(spec->limits[RLIMIT_NOFILE].rlim_max, 200);
        ASSERT_TEXT(string_list_get_variable(&spec->environment, "COLOUR"), "green");
        ASSERT_TEXT(spec->directory, getenv("PWD"));
}

Test(spec, path_search_skips_non_executables_and_keeps_symlinks) {
        run_and_get_stdout("mkdir -p a/tool b c && touch b/tool && ln -s /bin/true c/tool");

        ASSERT_EQUAL(resolve_command("missing:a:b:./c/", "tool"), 0);
        ASSERT_TEXT(spec->executable, get_sandbox_path("c/tool"));
        ASSERT_EQUAL(resolve_command("a:b", "tool"), -EACCES);
        ASSERT_CONTAINS(buffer_to_string(&error_message), "tool: Permission denied");
        ASSERT_EQUAL(resolve_command("a:b", "other"), -ENOENT);
        ASSERT_CONTAINS(buffer_to_string(&error_message), "other: command not found");
}

Test(spec, relative_paths_resolve_against_spec_directory) {
        CHECK_SYSCALL(mkdir("project", 0700) == 0);
        script_write("project/tool", "true");
        ASSERT_EQUAL(spec_set_directory(spec, "project", &error_message), 0);

        ASSERT_EQUAL(resolve_command("/bin", "./tool"), 0);
        ASSERT_TEXT(spec->executable, get_sandbox_path("project/tool"));
        ASSERT_EQUAL(resolve_command("/bin:", "tool"), 0);
        ASSERT_TEXT(spec->executable, get_sandbox_path("project/tool"));
        ASSERT_EQUAL(resolve_command(nullptr, "tool"), -ENOENT);
        ASSERT_EQUAL(resolve_command(nullptr, "sh"), 0);
        ASSERT_TEXT(spec->executable, "/bin/sh");
        ASSERT_EQUAL(spec_set_directory(spec, "tool", &error_message), -ENOTDIR);
}

Test(spec, unsplit_command_line_is_diagnosed_and_redacted) {
        const char *commands[] = { "server --key hunter2", "TOKEN=hunter2" };

        for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
                ASSERT_EQUAL(resolve_command("/bin", commands[i]), -ENOENT);
                ASSERT_CONTAINS(buffer_to_string(&error_message), "each argument on its own");
                ASSERT_NOT_CONTAINS(buffer_to_string(&error_message), "hunter2");
        }
}

Test(spec, header_is_trimmed_or_rejected_without_its_value) {
        const struct span invalid[] = {
                SPAN("hunter2"),       SPAN(": hunter2"),          SPAN("A B: hunter2"),
                SPAN("A\n: hunter2"),  SPAN("A: hunter2\r\nB: c"), SPAN("A: hunter2\n"),
                SPAN("A: hunter2\0b"), SPAN("A\0: hunter2"),
        };

        for (size_t i = 0; i < ARRAY_SIZE(invalid); i++)
                ASSERT_EQUAL(spec_add_header(spec, invalid[i], &error_message), -EINVAL);
        ASSERT_NOT_CONTAINS(buffer_to_string(&error_message), "hunter2");
        ASSERT_EQUAL(spec_add_header(spec, SPAN(" X-Key:\ta: b "), &error_message), 0);
        ASSERT_EQUAL(spec->headers.count, 1);
        ASSERT_TEXT(spec->headers.items[0], "X-Key: a: b");
}

Test(spec, check_requires_exactly_one_valid_target) {
        const char *invalid[] = { "example.com", "file:///etc/passwd", "http://",
                                  "http:///a",   "http://a/b c",       "http://a/\r\n" };

        ASSERT_EQUAL(spec_check(spec, &error_message), -EINVAL);
        for (size_t i = 0; i < ARRAY_SIZE(invalid); i++) {
                spec->url = (char *)invalid[i];
                cr_assert_eq(spec_check(spec, &error_message), -EINVAL, "%s", invalid[i]);
        }
        spec->url = strdup("HTTPS://example.com/mcp");
        ASSERT_EQUAL(spec_check(spec, &error_message), 0);
        CHECK_SYSCALL(string_list_add(&spec->headers, SPAN("A: b\r\nC: d")) == 0);
        ASSERT_EQUAL(spec_check(spec, &error_message), -EINVAL);
        string_list_deinit(&spec->headers);
        CHECK_SYSCALL(resolve_command("/bin", "sh") == 0);
        ASSERT_EQUAL(spec_check(spec, &error_message), -EINVAL);
}
