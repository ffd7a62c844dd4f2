#include "tests/support/sandbox.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <libgen.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "tests/support/daemon.h"
#include "tests/support/mock_log.h"
#include "tests/support/process.h"
#include "tests/support/runner.h"

#define BROKER_TIMEOUT_VARIABLE "MCPOOL_BROKER_TIMEOUT"
constexpr int FIRST_PORT = 10000;
constexpr int PORT_COUNT = 20000; /* stays below the kernel's ephemeral port range */

static const char *sandbox;

static const char *get_build_path(const char *name) {
        return format_string("%s/%s", dirname(dirname(track_allocation(realpath("/proc/self/exe", nullptr)))),
                             name);
}

const char *get_sandbox_path(const char *name) {
        if (!sandbox)
                fail_test("this test needs SANDBOX_SUITE or DAEMON_SUITE");
        return format_string("%s/%s", sandbox, name);
}

const char *get_program_path(const char *name) {
        const char *directory = getenv("MCPOOL_TEST_PROGRAMS");

        return directory ? format_string("%s/%s", directory, name) : get_build_path(name);
}

const char *get_source_path(const char *name) {
        return format_string("%s/%s", SOURCE_DIRECTORY, name);
}

static void set_variable(const char *name, const char *value) {
        CHECK_SYSCALL(setenv(name, value, true) == 0);
}

void sandbox_open(void) {
        const struct criterion_test *test = criterion_current_test;

        sandbox = mkdtemp(format_string("%sXXXXXX", get_sandbox_prefix(test)));
        CHECK_SYSCALL(sandbox && chdir(sandbox) == 0);
        file_write(format_string("%s.open", sandbox), "%s::%s", test->category, test->name);
        CHECK_SYSCALL(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
        umask(022);

        unsetenv("BXFI_MAP"); /* Criterion sets it in its worker processes */
        set_variable("HOME", sandbox);
        set_variable("PWD", sandbox);
        set_variable("XDG_RUNTIME_DIR", sandbox); /* so that no client reaches the real user manager */
        set_variable("MCPOOL_SOCKET", get_sandbox_path("socket"));
        set_variable(BROKER_TIMEOUT_VARIABLE, "20s");
        set_variable("MOCK_LOG", get_sandbox_path(MOCK_LOG_FILE));
        set_variable("PATH", format_string("%s:%s:%s:%s:%s:/usr/sbin",
                                           dirname(format_string("%s", get_program_path("mcpool"))),
                                           get_build_path("tests/fixtures"),
                                           get_source_path("tests/node_modules/.bin"),
                                           get_source_path(".tools/bin"), getenv("PATH")));
}

void sandbox_open_with_daemon(void) {
        sandbox_open();
        daemon_start("%s", "");
}

void sandbox_use_default_broker_timeout(void) {
        CHECK_SYSCALL(unsetenv(BROKER_TIMEOUT_VARIABLE) == 0);
}

void sandbox_close(void) {
        bool is_clean;

        process_kill_started();
        is_clean = daemon_stop_all();
        process_kill_descendants();
        if (is_clean)
                unlink(format_string("%s.open", sandbox));
}

void require(bool is_met, const char *requirement) {
        if (is_met)
                return;
        if (getenv("CI"))
                fail_test("CI requires %s", requirement);
        cr_skip_test("requires %s", requirement);
}

const char *require_tool(const char *name) {
        const char *path = get_source_path(format_string(".tools/bin/%s", name));

        require(file_exists(path), format_string("%s, which `make setup` installs with micromamba", name));
        return path;
}

void require_command(const char *name) {
        require(run_shell("command -v %s", name).status == 0,
                format_string("%s, which `make setup-all` installs", name));
}

static void write_with_mode(const char *path, const char *text, mode_t mode) {
        CLEANUP(fd_closep) int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode);

        if (fd < 0 || write(fd, text, strlen(text)) != (ssize_t)strlen(text))
                fail_test("cannot write %s: %m", path);
}

void file_write(const char *path, const char *format, ...) {
        write_with_mode(path, FORMAT_ARGUMENTS(format), 0644);
}

void script_write(const char *path, const char *format, ...) {
        write_with_mode(path, format_string("#!/bin/sh\n%s\n", FORMAT_ARGUMENTS(format)), 0755);
}

void file_touch(const char *path) {
        write_with_mode(path, "", 0644);
}

bool file_exists(const char *path) {
        return access(path, F_OK) == 0;
}

const char *file_read(const char *path) {
        FILE *file = fopen(path, "re");
        char *text = nullptr;
        size_t capacity = 0;
        ssize_t size;

        if (!file)
                return "";
        size = getdelim(&text, &capacity, '\0', file);
        fclose(file);
        track_allocation(text);
        return size < 0 ? "" : text;
}

pid_t file_wait_for_pid(const char *path) {
        WAIT_UNTIL(strchr(file_read(path), '\n'));
        return (pid_t)strtol(file_read(path), nullptr, 10);
}

/* NOLINTNEXTLINE(readability-redundant-parentheses): typeof requires them */
static bool try_port(int port, typeof(connect) *operation) {
        CLEANUP(fd_closep) int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        struct sockaddr_in address = { .sin_family = AF_INET,
                                       .sin_port = htons((uint16_t)port),
                                       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };

        CHECK_SYSCALL(fd >= 0);
        return operation(fd, (struct sockaddr *)&address, sizeof(address)) == 0;
}

int reserve_free_port(void) {
        for (int attempt = 0; attempt < 1000; attempt++) {
                int port = FIRST_PORT + (int)arc4random_uniform(PORT_COUNT);
                const char *reservation_path =
                        format_string("%s/port-%d", getenv(RUN_DIRECTORY_VARIABLE), port);

                if (mkdir(reservation_path, 0700) == 0 && try_port(port, bind))
                        return port;
        }
        fail_test("no free port");
}

bool port_is_open(int port) {
        return try_port(port, connect);
}

int bind_unix_socket(const char *path, int type) {
        struct sockaddr_un address = { .sun_family = AF_UNIX };
        int fd = socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

        snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
        CHECK_SYSCALL(fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0);
        CHECK_SYSCALL(type != SOCK_STREAM || listen(fd, SOMAXCONN) == 0);
        return fd;
}

bool sleep_before_deadline(uint64_t deadline) {
        usleep(5000);
        return get_monotonic_time() < deadline;
}

bool sleep_before_next_check(uint64_t *deadline) {
        if (*deadline == 0)
                return false;
        if (!sleep_before_deadline(*deadline)) {
                process_wait_until_quiescent();
                *deadline = 0;
        }
        return true;
}
