/* `make install` and `make uninstall`, and the installed programs, libraries and systemd units. */

#include <sys/socket.h>

#include "tests/support/support.h"

SANDBOX_SUITE(install);

/* Installs the build under test: `-o all` keeps make from rebuilding it. */
static const char *format_make_command(void) {
        return format_string("env -u MAKEFLAGS -u MAKELEVEL make -s -o all -C '%s' BUILD='%s'",
                             get_source_path(""), get_program_path(""));
}

static const char *install_in_sandbox(const char *name) {
        const char *prefix = get_sandbox_path(name);

        run_and_get_stdout("%s install PREFIX='%s'", format_make_command(), prefix);
        return prefix;
}

Test(install, uninstall_removes_all_installed_files_under_destdir) {
        const char *settings = format_string("DESTDIR='%s' PREFIX=/opt/pool", get_sandbox_path("stage"));

        run_and_get_stdout("umask 077 && %s install %s", format_make_command(), settings);
        ASSERT_TEXT(run_and_get_stdout("ls stage/opt/pool/bin"), "mcpool\nmcpool-keeper\nmcpoold\n");
        ASSERT_TEXT(run_and_get_stdout("find stage -xtype l -o ! -type l ! -perm -444"), "");
        ASSERT_TEXT(run_shell("grep -rIlE '@[A-Z]+@|%s' stage", get_sandbox_path("stage")).out, "");
        ASSERT_CONTAINS(file_read("stage/opt/pool/share/systemd/user/mcpool.service"),
                        "/opt/pool/bin/mcpoold");

        file_touch("stage/opt/pool/bin/neighbour");
        run_and_get_stdout("%s uninstall %s", format_make_command(), settings);
        ASSERT_TEXT(run_and_get_stdout("find stage ! -type d"), "stage/opt/pool/bin/neighbour\n");
}

Test(install, prefix_accepts_tilde_and_rejects_relative_path) {
        run_and_get_stdout("%s install 'PREFIX=~/.local'", format_make_command());
        cr_assert(file_exists(".local/bin/mcpool"));
        ASSERT_CONTAINS(run_shell("%s install PREFIX=here", format_make_command()).err,
                        "must be an absolute path");
}

Test(install, libraries_export_only_declared_symbols) {
        install_in_sandbox("usr");
        const char *declared = run_and_get_stdout(
                "sed -n 's/^MCPOOL_EXPORT.*[ *]\\(mcpool_[a-z_]*\\)(.*/\\1/p' usr/include/mcpool.h | sort");

        ASSERT_CONTAINS(declared, "mcpool_connect\n");
        ASSERT_TEXT(run_and_get_stdout(
                            "nm -D --defined-only -j --without-symbol-versions usr/lib/libmcpool.so | grep "
                            "-v ^MCPOOL_ | sort"),
                    declared);
        ASSERT_TEXT(run_and_get_stdout(
                            "nm -g --defined-only usr/lib/libmcpool.a | awk 'NF == 3 { print $3 }' | sort"),
                    declared);
        ASSERT_CONTAINS(run_and_get_stdout("readelf -d usr/lib/libmcpool.so"), "soname: [libmcpool.so.0]");
}

Test(install, example_builds_with_pkg_config_and_uses_installed_broker) {
        const char *prefix = install_in_sandbox("my tools");
        const char *sanitizers =
                run_shell("nm '%s' | grep -q __asan_", get_program_path("mcpoold")).status == 0
                        ? "-fsanitize=address,undefined"
                        : "";

        run_and_get_stdout("export PKG_CONFIG_PATH='%s/lib/pkgconfig'; eval \"cc %s "
                           "'%s/share/doc/mcpool/examples/call_tool.c' "
                           "$(pkg-config --cflags --libs mcpool) -o example\"",
                           prefix, sanitizers, prefix);
        CHECK_SYSCALL(setenv("PATH", format_string("%s/bin:%s", prefix, getenv("PATH")), true) == 0);

        ASSERT_CONTAINS(run_and_get_stdout("./example echo '{\"text\":\"installed\"}' mock_server"),
                        "installed");
        ASSERT_TEXT(run_and_get_stdout("readlink /proc/%d/exe", daemon_get_pid()),
                    format_string("%s/bin/mcpoold\n", prefix));
        run_and_get_stdout("mcpool stop");
}

Test(install, systemd_accepts_unit_files) {
        require_command("systemd-analyze");
        const char *prefix = install_in_sandbox("my tools");
        struct shell_result result = run_shell(
                "XDG_RUNTIME_DIR=$PWD systemd-analyze --user --man=no verify '%s'/share/systemd/user/*",
                prefix);

        ASSERT_EQUAL(result.status, 0);
        ASSERT_NOT_CONTAINS(result.err, "mcpool.");
}

Test(install, socket_activation_starts_broker_and_notifies_readiness) {
        CLEANUP(fd_closep) int manager = bind_unix_socket("notify", SOCK_DGRAM);
        char message[256] = "";

        require_command("systemd-socket-activate");
        pid_t broker = process_start("exec systemd-socket-activate -l \"$MCPOOL_SOCKET\" -E MCPOOL_SOCKET -E "
                                     "NOTIFY_SOCKET='%s' '%s'",
                                     get_sandbox_path("notify"), get_program_path("mcpoold"));
        WAIT_UNTIL(strstr(process_read_stderr(broker), "Listening on"));
        ASSERT_EQUAL(run_shell("mcpool status").status, 69);

        ASSERT_CONTAINS(
                run_and_get_stdout("mcpool call --mode reuse env '{\"name\":\"LISTEN_FDS\"}' -- mock_server"),
                "(unset)");
        ASSERT_EQUAL(daemon_get_pid(), broker);
        WAIT_UNTIL(recv(manager, message, sizeof(message) - 1, 0) > 0);
        ASSERT_CONTAINS(message, "READY=1");

        /* The service manager owns the socket, which must remain for the next activation. */
        run_and_get_stdout("mcpool stop");
        ASSERT_EQUAL(process_wait(broker), 0);
        cr_assert(file_exists(getenv("MCPOOL_SOCKET")));
}
