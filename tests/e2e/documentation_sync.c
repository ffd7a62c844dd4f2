/* The man pages and the shell completions cover everything in --help and mcpool.h. */

#include "common/options.h"
#include "tests/support/support.h"

SANDBOX_SUITE(documentation_sync);

/* Returns the completions of the last argument of `command_line`, each followed by a space. */
typedef const char *(*completion_function)(const char *command_line);

static const char *get_completion_path(const char *name) {
        return get_source_path(format_string("client/packaging/completion/%s", name));
}

static const char *get_bash_completions(const char *command_line) {
        return run_and_get_stdout(
                "bash -c 'source \"$0\"; COMP_WORDS=(\"$@\") COMP_CWORD=$(($# - 1)); \"_$1\" \"$1\"; "
                "printf \"%%s \" \"${COMPREPLY[@]}\"' '%s' %s",
                get_completion_path("mcpool.bash"), command_line);
}

static const char *get_fish_completions(const char *command_line) {
        return run_and_get_stdout(
                "fish --no-config -c 'source $argv[1]; source $argv[2]; complete -C \"$argv[3..]\"' -- "
                "'%s' '%s' %s | cut -f 1 | tr '\\n' ' '",
                get_completion_path("mcpool.fish"), get_completion_path("mcpoold.fish"), command_line);
}

/* zsh completes only at a prompt, so this prints the arguments that the function passes to its helpers. */
static const char *get_zsh_completions(const char *command_line) {
        return run_and_get_stdout(
                "zsh -f -c '_arguments() { print -l -- $@ }; _describe() { print -l -- ${(P)2} }; "
                "words=(\"$@\") CURRENT=$# service=$1; source $0' '%s' %s | "
                "sed 's/^([^)]*)//; s/[=:[].*//' | tr '\\n' ' '",
                get_completion_path("mcpool.zsh"), command_line);
}

static const char *get_man_page_entries(const char *command_line) {
        const char *page = strncmp(command_line, "mcpoold", strlen("mcpoold")) == 0 ? "mcpoold" : "mcpool";

        /* The line after each .TP request is the tag of a list entry. */
        return run_and_get_stdout("sed -n '/^.TP/{n;p}' '%s/%s.1' | tr -d '\\\\' | tr '\\n' ' '",
                                  get_source_path("docs/man"), page);
}

/* Returns the long options that begin a line of the help, or follow a short option there, one per line. */
static char *get_help_options(const char *command) {
        return format_string(
                "%s", run_and_get_stdout("%s --help | sed -nE 's/^ +(-[a-z], )?(--[a-z][a-z-]*).*/\\2/p'",
                                         command));
}

static char *get_help_commands(void) {
        return format_string("%s",
                             run_and_get_stdout("mcpool --help | sed -nE 's/^  ([a-z]+)( .*)?  .*/\\1/p'"));
}

static size_t assert_completes(completion_function get_completions, const char *command_line,
                               char *expected) {
        const char *completions = get_completions(command_line);
        size_t count = 0;

        for (const char *item; (item = strtok_r(nullptr, "\n", &expected)); count++)
                cr_assert(strstr(completions, format_string("%s ", item)), "%s: no %s in: %s", command_line,
                          item, completions);
        return count;
}

static void assert_covers_help(completion_function get_completions) {
        char *commands = get_help_commands();

        cr_assert_geq(assert_completes(get_completions, "mcpool ''", get_help_commands()), 14);
        cr_assert_geq(assert_completes(get_completions, "mcpool run --", get_help_options("mcpool run")),
                      OPTION_COUNT);
        cr_assert_geq(assert_completes(get_completions, "mcpoold --", get_help_options("mcpoold")), 10);
        for (const char *command; (command = strtok_r(nullptr, "\n", &commands));)
                assert_completes(get_completions, format_string("mcpool %s --", command),
                                 get_help_options(format_string("mcpool %s", command)));
}

Test(documentation_sync, man_pages_list_every_command_and_option) {
        assert_covers_help(get_man_page_entries);
}

Test(documentation_sync, bash_completes_every_command_and_option) {
        assert_covers_help(get_bash_completions);
}

Test(documentation_sync, fish_completes_every_command_and_option) {
        require_command("fish");
        assert_covers_help(get_fish_completions);
}

Test(documentation_sync, zsh_completes_every_command_and_option) {
        require_command("zsh");
        assert_covers_help(get_zsh_completions);
}

Test(documentation_sync, bash_completes_pool_names_without_command_substitution) {
        daemon_start("%s", "");
        script_write("$(touch ran)", "exec mock_server");
        host_get_server_pid(host_connect("-- './$(touch ran)'"));
        host_get_server_pid(host_connect("-- mock_server"));

        ASSERT_TEXT(get_bash_completions("mcpool restart ''"), "mock_server ");
        ASSERT_TEXT(get_bash_completions("mcpool run --mode = s"), "shared serial ");
        cr_assert_not(file_exists("ran"));
}

Test(documentation_sync, library_man_page_lists_every_function) {
        const char *page = file_read(get_source_path("docs/man/libmcpool.3"));
        char *functions =
                format_string("%s", run_and_get_stdout("grep -oE 'mcpool_[a-z_]+\\(' '%s' | tr -d '('",
                                                       get_source_path("client/include/mcpool.h")));

        for (const char *function; (function = strtok_r(nullptr, "\n", &functions));)
                ASSERT_CONTAINS(page, format_string(".BR %s ()", function));
}

Test(documentation_sync, man_pages_pass_mandoc_lint) {
        require_command("mandoc");
        ASSERT_TEXT(run_and_get_stdout("mandoc -T lint -W warning '%s'/*", get_source_path("docs/man")), "");
}
