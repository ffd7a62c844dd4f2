/* `mcpool doctor`: runs read-only checks and prints one line for each result. */

#include <dirent.h>
#include <inttypes.h>
#include <libgen.h>
#include <sys/mman.h>
#include <sys/pidfd.h>

#include "client/cli/arguments.h"
#include "client/cli/monitor/format.h"
#include "client/cli/monitor/report.h"
#include "client/lib/confinement.h"
#include "client/lib/control_socket.h"
#include "client/lib/launch.h"

enum severity {
        CHECK_OK,
        CHECK_WARN,
        CHECK_FAIL,
};

struct doctor {
        const struct endpoint *endpoint;
        struct buffer output;
        bool has_failed;
};

PRINTF_LIKE(4)
static void add_result(struct doctor *doctor, enum severity severity, const char *subject, const char *format,
                       ...) {
        static const char labels[][5] = { [CHECK_OK] = "ok", [CHECK_WARN] = "warn", [CHECK_FAIL] = "FAIL" };
        CLEANUP(buffer_deinit) struct buffer text = {};
        va_list arguments;

        va_start(arguments, format);
        buffer_vprintf(&text, format, arguments);
        va_end(arguments);
        buffer_printf(&doctor->output, "%-4s  %-11s  ", labels[severity], subject);
        buffer_append_printable(&doctor->output, span_from_string(buffer_to_string(&text)));
        buffer_append(&doctor->output, SPAN("\n"));
        doctor->has_failed |= severity == CHECK_FAIL;
}

static void check_programs(struct doctor *doctor) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        CLEANUP(spec_freep) struct spec *command = nullptr;
        char broker[PATH_MAX];

        if (launch_find_broker(&command, doctor->endpoint, &text) < 0 ||
            !realpath(command->executable, broker)) {
                add_result(doctor, CHECK_FAIL, "programs", "no mcpoold next to mcpool or on PATH");
                return;
        }
        const char *directory = dirname(broker);
        buffer_printf(&text, "%s/mcpool-keeper", directory);
        if (access(buffer_to_string(&text), X_OK) < 0)
                add_result(doctor, CHECK_FAIL, "programs", "no mcpool-keeper in %s", directory);
        else
                add_result(doctor, CHECK_OK, "programs", "mcpoold and its keeper are in %s", directory);
}

static void check_kernel(struct doctor *doctor) {
        CLEANUP(fd_closep) int pidfd = pidfd_open(getpid(), 0);
        CLEANUP(fd_closep) int memfd = memfd_create("doctor", MFD_CLOEXEC | MFD_ALLOW_SEALING);

        if (pidfd < 0)
                add_result(doctor, CHECK_FAIL, "kernel",
                           "no pidfd_open: mcpool needs Linux 5.10, with that call allowed");
        else if (memfd < 0 || fcntl(memfd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE) < 0)
                add_result(doctor, CHECK_FAIL, "kernel", "cannot seal a memfd: %s", strerror(errno));
        else if (access("/proc/thread-self/children", R_OK) < 0)
                add_result(doctor, CHECK_FAIL, "kernel",
                           "cannot list child processes: mount /proc, on a kernel with CONFIG_PROC_CHILDREN");
        else
                add_result(doctor, CHECK_OK, "kernel", "has pidfds, sealed memfds and child lists in /proc");
}

static void check_directory(struct doctor *doctor) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct endpoint_path socket_path = endpoint_get_path(doctor->endpoint, "");
        const char *directory = dirname(socket_path.text);
        struct stat status;

        if (lstat(directory, &status) < 0 && errno == ENOENT)
                add_result(doctor, CHECK_OK, "directory", "%s will be created at broker start", directory);
        else if (endpoint_prepare(doctor->endpoint, &error_message) < 0)
                add_result(doctor, CHECK_FAIL, "directory", "%s", buffer_to_string(&error_message));
        else if (access(directory, W_OK | X_OK) < 0 || stat(directory, &status) < 0)
                add_result(doctor, CHECK_FAIL, "directory", "%s: %s", directory, strerror(errno));
        else if (status.st_mode & (S_IWGRP | S_IWOTH))
                add_result(doctor, CHECK_WARN, "directory",
                           "other users can write in %s; move the socket to a private directory", directory);
        else
                add_result(doctor, CHECK_OK, "directory", "only its owner can write in %s", directory);
}

/* Does not connect to a broker that is known to be unresponsive, since that would take CONTROL_TIMEOUT. */
static void check_connection(struct doctor *doctor, const struct report *report) {
        uint32_t pid = report->snapshot.broker_pid;
        struct connect_options options = { .endpoint = *doctor->endpoint };
        struct control_socket control;

        if (report->is_stopped) {
                add_result(doctor, CHECK_FAIL, "broker", "pid %u is stopped; run 'kill -CONT %u'", pid, pid);
        } else if (access(report->socket_path, F_OK) < 0) {
                add_result(doctor, CHECK_FAIL, "broker",
                           "pid %u has no socket: unless it is stopping, run 'kill %u'", pid, pid);
        } else if (control_socket_open(&control, &options) < 0) {
                add_result(doctor, CHECK_FAIL, "broker", "%s", mcpool_error());
        } else {
                control_socket_close(&control);
                add_result(doctor, CHECK_OK, "broker", "pid %u responds; uptime %s", pid,
                           format_age(report_get_age(report, report->snapshot.created_at)).text);
        }
}

static void check_confinement(struct doctor *doctor, uint32_t broker_pid) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        if (confinement_compare((pid_t)broker_pid, &error_message) == 0)
                add_result(doctor, CHECK_OK, "confinement", "same as the broker's");
        else
                add_result(doctor, CHECK_FAIL, "confinement",
                           "%s; clients with this confinement need a separate socket",
                           buffer_to_string(&error_message));
}

static void check_release(struct doctor *doctor, uint32_t broker_pid) {
        char path[32];
        struct stat program;

        snprintf(path, sizeof(path), "/proc/%u/exe", broker_pid);
        if (stat(path, &program) == 0 && program.st_nlink == 0)
                add_result(
                        doctor, CHECK_WARN, "release",
                        "the running mcpoold was replaced or removed; run 'mcpool stop' to use the new one");
}

static void check_descriptors(struct doctor *doctor, uint32_t broker_pid) {
        char path[32];
        struct rlimit limit;
        uint64_t open_count = 0;

        snprintf(path, sizeof(path), "/proc/%u/fd", broker_pid);
        DIR *directory =
                prlimit((pid_t)broker_pid, RLIMIT_NOFILE, nullptr, &limit) == 0 ? opendir(path) : nullptr;
        if (!directory) {
                add_result(doctor, CHECK_WARN, "descriptors", "cannot list them: %s", strerror(errno));
                return;
        }
        for (const struct dirent *entry; (entry = readdir(directory));)
                open_count += entry->d_name[0] != '.';
        closedir(directory);

        bool is_near_limit = open_count >= limit.rlim_cur - limit.rlim_cur / 5;
        add_result(doctor, is_near_limit ? CHECK_WARN : CHECK_OK, "descriptors",
                   "%" PRIu64 " of %" PRIu64 " open%s", open_count, (uint64_t)limit.rlim_cur,
                   is_near_limit ? "; raise 'ulimit -Hn', then restart the broker" : "");
}

static void check_pools(struct doctor *doctor, const struct report *report) {
        const struct snapshot *snapshot = &report->snapshot;
        bool is_full = report->total.session_count >= snapshot->max_sessions - snapshot->max_sessions / 10;

        add_result(doctor, is_full ? CHECK_WARN : CHECK_OK, "sessions", "%u of at most %u%s",
                   report->total.session_count, snapshot->max_sessions,
                   is_full ? "; see mcpoold --max-sessions" : "");
        for (uint32_t i = 1; i < snapshot->pools_end; i++)
                if (report->pools[i].totals.waiting_count)
                        add_result(doctor, CHECK_WARN, "waiting", "%u waiting for a session of %s; see --max",
                                   report->pools[i].totals.waiting_count, snapshot->pools[i].name);
}

static void check_count(struct doctor *doctor, const char *subject, uint64_t count, const char *label) {
        if (count)
                add_result(doctor, CHECK_WARN, subject, "%s: %" PRIu64 "; see 'mcpool logs'", label, count);
}

static void check_broker(struct doctor *doctor) {
        CLEANUP(report_deinit) struct report report = {};
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        int r = report_collect(&report, doctor->endpoint, nullptr, &error_message);
        if (r == -ESRCH && launch_is_running(doctor->endpoint))
                add_result(doctor, CHECK_FAIL, "broker",
                           "a broker holds the lock, but is starting or in another PID namespace");
        else if (r == -ESRCH)
                add_result(doctor, CHECK_OK, "broker", "%s; the first client will start one",
                           buffer_to_string(&error_message));
        else if (r < 0)
                add_result(doctor, CHECK_FAIL, "broker", "%s", buffer_to_string(&error_message));
        if (r < 0)
                return;

        const struct snapshot *snapshot = &report.snapshot;
        check_connection(doctor, &report);
        check_confinement(doctor, snapshot->broker_pid);
        check_release(doctor, snapshot->broker_pid);
        check_descriptors(doctor, snapshot->broker_pid);
        check_pools(doctor, &report);
        check_count(doctor, "servers", snapshot->counters.close_count[CLOSE_START_FAILED], "failed starts");
        check_count(doctor, "servers", snapshot->counters.close_count[CLOSE_SERVER_LOST], "lost in use");
        check_count(doctor, "teardown", snapshot->teardown_failure_count,
                    "failed DELETEs and --on-stop commands");
        check_count(doctor, "log", snapshot->dropped_log_line_count, "lines dropped on overflow");
}

static int execute_doctor(const struct parsed_arguments *arguments) {
        struct doctor doctor = { .endpoint = &arguments->endpoint };

        check_programs(&doctor);
        check_kernel(&doctor);
        check_directory(&doctor);
        check_broker(&doctor);

        int status = cli_print_buffer(&doctor.output);
        buffer_deinit(&doctor.output);
        return doctor.has_failed ? EXIT_FAILURE : status;
}

const struct command_spec doctor_command = {
        .name = "doctor",
        .kind = COMMAND_BROKER,
        .execute = execute_doctor,
        .help = "[OPTION...]\n\n"
                "Check the installation, the kernel, the socket and the broker, and suggest a fix for each\n"
                "problem. Nothing is modified. The exit status is 1 if a check fails, but 0 for warnings.\n",
        .examples = "  mcpool doctor\n",
};
