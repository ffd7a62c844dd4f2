/*
 * The main() of every test program. Criterion runs in a child. This process is the subreaper of the processes
 * that a crashed or timed-out test leaves, and kills them.
 */

#include "tests/support/runner.h"

#include <criterion/hooks.h>
#include <criterion/options.h>
#include <criterion/stats.h>
#include <ftw.h>
#include <glob.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "tests/support/process.h"
#include "tests/support/sandbox.h"

constexpr int TEST_TIMEOUT_SECONDS = 300;
constexpr int EXIT_NO_TEST_RAN = 5;
constexpr size_t MAX_PRINTED_LOGS = 6;
constexpr size_t MAX_PRINTED_BYTES = 3000;

static size_t executed_test_count;

/* Each test is a new execution of this program that skips main(). Criterion's timeouts are unreliable. */
[[gnu::constructor]] static void set_test_timeout(void) {
        alarm(TEST_TIMEOUT_SECONDS);
}

const char *get_sandbox_prefix(const struct criterion_test *test) {
        uint32_t hash = 0; /* the names would exceed the length limit of a socket path */

        for (const char *c = format_string("%s/%s", test->category, test->name); *c; c++)
                hash = hash * 31 + (unsigned char)*c;
        return format_string("%s/%08x", getenv(RUN_DIRECTORY_VARIABLE), hash);
}

static void for_each_file(const struct criterion_test *test, const char *pattern, size_t limit,
                          bool (*visit)(const char *path)) {
        glob_t found;

        if (glob(format_string("%s%s", get_sandbox_prefix(test), pattern), 0, nullptr, &found) != 0)
                return;
        for (size_t i = 0; i < found.gl_pathc && limit > 0; i++)
                limit -= visit(found.gl_pathv[i]);
        globfree(&found);
}

static bool print_log(const char *path) {
        const char *text = file_read(path);
        size_t size = strlen(text);

        if (size > 0)
                fprintf(stderr, "------ %s\n%s\n", basename(path),
                        text + size - MIN(size, MAX_PRINTED_BYTES));
        return size > 0;
}

static bool remove_file(const char *path) {
        return unlink(path) == 0;
}

ReportHook(TEST_CRASH)(struct criterion_test_stats *stats) {
        for_each_file(stats->test, "*/*.stderr", MAX_PRINTED_LOGS, print_log);
}

/* Criterion does not run .fini for a skipped test, so its marker file is removed here. */
ReportHook(POST_TEST)(struct criterion_test_stats *stats) {
        if (stats->test_status == CR_STATUS_FAILED)
                for_each_file(stats->test, "*/*.stderr", MAX_PRINTED_LOGS, print_log);
        if (stats->test_status == CR_STATUS_SKIPPED)
                for_each_file(stats->test, "*.open", 1, remove_file);
}

ReportHook(POST_ALL)(struct criterion_global_stats *stats) {
        executed_test_count = stats->tests_passed + stats->tests_failed;
}

/* Criterion only warns about a test that crashes in .init or .fini. Such a test leaves its marker file. */
static bool are_all_sandboxes_closed(void) {
        glob_t found;

        if (glob(format_string("%s/*.open", getenv(RUN_DIRECTORY_VARIABLE)), 0, nullptr, &found) != 0)
                return true;
        for (size_t i = 0; i < found.gl_pathc; i++)
                fprintf(stderr, "%s crashed in set-up or clean-up, or its broker did not stop cleanly\n",
                        file_read(found.gl_pathv[i]));
        globfree(&found);
        return false;
}

static int run_tests(int argc, char **argv) {
        struct criterion_test_set *tests = criterion_initialize();
        int status = EXIT_SUCCESS;

        if (criterion_handle_args(argc, argv, true)) {
                bool have_passed = criterion_run_all_tests(tests);

                if (!are_all_sandboxes_closed() || !have_passed)
                        status = EXIT_FAILURE;
                else if (executed_test_count == 0)
                        status = EXIT_NO_TEST_RAN;
        }
        criterion_finalize(tests);
        return status;
}

static int supervise_runner(pid_t runner, const sigset_t *signals) {
        int status;

        while (sigwaitinfo(signals, nullptr) == SIGCHLD)
                for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
                        if (pid == runner)
                                return WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE;
        return EXIT_FAILURE;
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *) {
        remove(path);
        return 0;
}

/* Criterion needs this symbol to be visible, to intercept main() in each test's process. */
[[gnu::visibility("default")]] int main(int argc, char **argv) {
        char directory[] = "/tmp/mcpool-test-XXXXXX";
        sigset_t signals, original;
        pid_t runner;
        int status;

        alarm(0);
        sigemptyset(&signals);
        sigaddset(&signals, SIGCHLD);
        sigaddset(&signals, SIGHUP);
        sigaddset(&signals, SIGINT);
        sigaddset(&signals, SIGTERM);
        sigprocmask(SIG_BLOCK, &signals, &original);

        /* Other users need search permission, since some tests act as a second user. */
        INVARIANT(mkdtemp(directory) && chmod(directory, 0711) == 0);
        INVARIANT(setenv(RUN_DIRECTORY_VARIABLE, directory, true) == 0);
        INVARIANT(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
        runner = fork();
        INVARIANT(runner >= 0);
        if (runner == 0) {
                sigprocmask(SIG_SETMASK, &original, nullptr);
                return run_tests(argc, argv);
        }

        status = supervise_runner(runner, &signals);
        process_kill_descendants();
        if (getenv("KEEP_SANDBOXES"))
                fprintf(stderr, "The sandboxes are in %s\n", directory);
        else
                nftw(directory, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
        return status;
}
