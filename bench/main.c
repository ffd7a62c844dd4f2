/* Runs each selected scenario in its own process and directory, with a timeout, and cleans up after it. */

#include <errno.h>
#include <ftw.h>
#include <getopt.h>
#include <libgen.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "bench/scenarios/scenarios.h"
#include "common/proctree.h"

constexpr int SCENARIO_TIMEOUT_SECONDS = 600; /* only detects hangs; scenarios take far less */
constexpr long LOG_TAIL_SIZE = 1500;

struct settings settings;

static const struct scenario {
        const char *name;
        void (*run)(void);
        const char *title;
} scenarios[] = {
        { "calls", scenario_calls, "the cost of a call" },
        { "startup", scenario_startup, "start to first result on server-everything" },
        { "real", scenario_real, "calls to server-everything" },
        { "adk", scenario_adk, "Google ADK, which starts a server for each call" },
        { "many_hosts", scenario_many_hosts, "many hosts with three real servers each" },
        { "http", scenario_http, "both HTTP sides, and the npm peers" },
        { "interfaces", scenario_interfaces, "each interface in each mode and era" },
        { "payloads", scenario_payloads, "large and escape-heavy messages" },
        { "checkout", scenario_checkout, "checkout and return through the library" },
        { "clients", scenario_clients, "more clients on one shared server" },
        { "hosts", scenario_hosts, "thousands of hosts on one shared server" },
        { "keys", scenario_keys, "more keys" },
        { "threads", scenario_threads, "more worker threads" },
        { "idle", scenario_idle, "memory and wake-ups while idle" },
        { "cancel", scenario_cancel, "a client killed during a call" },
        { "reclaim", scenario_reclaim, "many clients killed at once" },
        { "teardown", scenario_teardown, "a backlog of teardowns" },
};

[[noreturn]] static void print_usage(FILE *output, int status) {
        fputs("usage: bench [--quick] [--peers] [SCENARIO...]    from the root of the repository\n"
              "       make bench [QUICK=1] [PEERS=1] [ONLY=SCENARIO,...]\n\n",
              output);
        for (size_t i = 0; i < ARRAY_SIZE(scenarios); i++)
                fprintf(output, "  %-11s %s\n", scenarios[i].name, scenarios[i].title);
        exit(status);
}

static void parse_flags(int argc, char **argv) {
        static const struct option flags[] = {
                { "quick", no_argument, nullptr, 'q' },
                { "peers", no_argument, nullptr, 'p' },
                { "help", no_argument, nullptr, 'h' },
                {},
        };

        for (int flag; (flag = getopt_long(argc, argv, "", flags, nullptr)) != -1;) {
                if (flag == 'q')
                        settings.is_quick = true;
                else if (flag == 'p')
                        settings.includes_peers = true;
                else
                        print_usage(flag == 'h' ? stdout : stderr, flag == 'h' ? EXIT_SUCCESS : EXIT_FAILURE);
        }
}

static const struct scenario *find_scenario(const char *name) {
        for (size_t i = 0; i < ARRAY_SIZE(scenarios); i++)
                if (strcmp(scenarios[i].name, name) == 0)
                        return &scenarios[i];
        fprintf(stderr, "bench: unknown scenario \"%s\"\n", name);
        print_usage(stderr, EXIT_FAILURE);
}

static char *resolve_path(const char *path) {
        char *resolved = realpath(path, nullptr);

        if (!resolved)
                fail("%s: %s", path, strerror(errno));
        return resolved;
}

/* Returns the signals that the runner keeps blocked and receives with sigwaitinfo(). */
static sigset_t get_runner_signals(void) {
        static const int numbers[] = { SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGALRM };
        sigset_t signals;

        sigemptyset(&signals);
        for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
                sigaddset(&signals, numbers[i]);
        return signals;
}

static void prepare_runner(void) {
        sigset_t signals = get_runner_signals();
        struct rlimit files;

        settings.build_directory = dirname(dirname(resolve_path("/proc/self/exe")));
        settings.source_directory = resolve_path(".");
        /* A shim that timed out would be measured without the broker. */
        CHECK_SYSCALL(setenv("MCPOOL_BROKER_TIMEOUT", "20s", true));
        CHECK_SYSCALL(getrlimit(RLIMIT_NOFILE, &files));
        files.rlim_cur = files.rlim_max;
        CHECK_SYSCALL(setrlimit(RLIMIT_NOFILE, &files));
        CHECK_SYSCALL(prctl(PR_SET_CHILD_SUBREAPER, 1));
        CHECK_SYSCALL(sigprocmask(SIG_BLOCK, &signals, nullptr));
}

[[noreturn]] static void exec_scenario(const struct scenario *scenario, const char *directory) {
        sigset_t signals = get_runner_signals();

        signal(SIGPIPE, SIG_IGN);
        CHECK_SYSCALL(sigprocmask(SIG_UNBLOCK, &signals, nullptr));
        CHECK_SYSCALL(prctl(PR_SET_PDEATHSIG, SIGKILL));
        CHECK_SYSCALL(chdir(directory));
        scenario->run();
        _exit(EXIT_SUCCESS);
}

enum outcome {
        OUTCOME_DONE,
        OUTCOME_FAILED,
        OUTCOME_INTERRUPTED,
};

static enum outcome wait_for_scenario(pid_t pid) {
        sigset_t signals = get_runner_signals();
        int received, status;

        while ((received = sigwaitinfo(&signals, nullptr)) == SIGCHLD || received < 0) {
                if (CHECK_SYSCALL(waitpid(pid, &status, WNOHANG)) != pid)
                        continue;
                if (WIFSIGNALED(status))
                        fprintf(stderr, "bench: %s\n", strsignal(WTERMSIG(status)));
                return status == 0 ? OUTCOME_DONE : OUTCOME_FAILED;
        }
        if (received != SIGALRM)
                return OUTCOME_INTERRUPTED;
        fprintf(stderr, "bench: the scenario timed out after %d s\n", SCENARIO_TIMEOUT_SECONDS);
        return OUTCOME_FAILED;
}

/* Returns true if no child remains. The runner is a subreaper, so then no descendant remains either. */
static bool kill_descendants(void) {
        pid_t reaped;

        proctree_signal_descendants(SIGKILL);
        do
                reaped = waitpid(-1, nullptr, WNOHANG);
        while (reaped > 0);
        return reaped < 0;
}

static void print_log_tail(const char *directory) {
        FILE *log = fopen(format_string("%s/" SCENARIO_LOG, directory), "re");
        char tail[LOG_TAIL_SIZE];

        if (!log)
                return;
        fseek(log, -LOG_TAIL_SIZE, SEEK_END); /* a shorter log is read from its start */
        fputs("bench: the scenario failed. The end of its processes' stderr:\n", stderr);
        fwrite(tail, 1, fread(tail, 1, sizeof(tail), log), stderr);
        fclose(log);
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *) {
        return remove(path);
}

static enum outcome run_scenario(const struct scenario *scenario) {
        char directory[] = "/tmp/mcpool-bench-XXXXXX";

        if (!mkdtemp(directory))
                fail("%s: %s", directory, strerror(errno));

        pid_t pid = CHECK_SYSCALL(fork());
        if (pid == 0)
                exec_scenario(scenario, directory);
        alarm(SCENARIO_TIMEOUT_SECONDS);

        enum outcome outcome = wait_for_scenario(pid);
        alarm(0);
        if (outcome == OUTCOME_FAILED)
                print_log_tail(directory);
        WAIT_UNTIL(kill_descendants());
        CHECK_SYSCALL(nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS));
        return outcome;
}

int main(int argc, char **argv) {
        enum outcome outcome = OUTCOME_DONE;
        size_t failed_count = 0;

        parse_flags(argc, argv);

        char **names = argv + optind;
        size_t name_count = (size_t)(argc - optind), selected_count = name_count ?: ARRAY_SIZE(scenarios);
        bool is_full_run = !name_count && !settings.is_quick;
        for (size_t i = 0; i < name_count; i++)
                find_scenario(names[i]);

        prepare_runner();
        report_open(get_build_path(is_full_run ? "bench.tsv" : "bench-partial.tsv"));
        for (size_t i = 0; i < selected_count && outcome != OUTCOME_INTERRUPTED; i++) {
                const struct scenario *scenario = name_count ? find_scenario(names[i]) : &scenarios[i];

                report_begin_scenario(scenario->name, scenario->title, i + 1, selected_count);
                outcome = run_scenario(scenario);
                failed_count += outcome != OUTCOME_DONE;
        }
        report_close(is_full_run && !failed_count, failed_count);
        return failed_count ? EXIT_FAILURE : EXIT_SUCCESS;
}
