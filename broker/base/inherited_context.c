#include "broker/base/inherited_context.h"

#include <linux/keyctl.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "common/document.h"
#include "common/error.h"

constexpr int32_t MIN_OOM_SCORE_ADJ = -1000;
constexpr rlim_t DEFAULT_STACK_LIMIT = 8 * MIB;
#define DEFAULT_COREDUMP_FILTER "0x33"

static struct {
        bool is_inherited;
        int keyring_error; /* errno, if the first client's session keyring could not be replaced */
        int32_t min_oom_score_adj;
        int nice;
        struct process_settings settings; /* after the reset */
        rlim_t hard_limits[SPEC_LIMIT_COUNT];
} context;

/* As pam_keyinit does. Where keyctl() is absent or filtered, no server can read a key either. */
static void replace_session_keyring(void) {
        if (syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, nullptr) < 0) {
                context.keyring_error = errno == EDQUOT || errno == ENOMEM ? errno : 0;
                return;
        }
        syscall(SYS_keyctl, KEYCTL_LINK, KEY_SPEC_USER_KEYRING, KEY_SPEC_SESSION_KEYRING);
        syscall(SYS_keyctl, KEYCTL_SET_REQKEY_KEYRING, KEY_REQKEY_DEFL_DEFAULT);
}

static rlim_t get_kernel_maximum(int resource) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        if (resource == RLIMIT_NOFILE && buffer_read_file(&text, AT_FDCWD, "/proc/sys/fs/nr_open", KIB) == 0)
                return strtoull(buffer_to_string(&text), nullptr, 10);
        return RLIM_INFINITY;
}

static void set_limit(int resource, rlim_t hard_limit) {
        rlim_t soft_limit = resource == RLIMIT_STACK ? DEFAULT_STACK_LIMIT : RLIM_INFINITY;

        if (resource == RLIMIT_CORE)
                soft_limit = 0;
        if (setrlimit(resource, &(struct rlimit){ MIN(soft_limit, hard_limit), hard_limit }) == 0)
                context.hard_limits[resource] = hard_limit;
}

/* Only a privileged broker can raise a hard limit. Each keeper lowers them to its client's. */
static void reset_limits(void) {
        for (int resource = 0; resource < SPEC_LIMIT_COUNT; resource++) {
                struct rlimit inherited = {};

                getrlimit(resource, &inherited);
                context.hard_limits[resource] = inherited.rlim_max;
                set_limit(resource, inherited.rlim_max);
                set_limit(resource, MAX(get_kernel_maximum(resource), inherited.rlim_max));
        }
}

/* The kernel does not expose this minimum, so it is found by bisection, which also applies it. */
static int32_t find_min_oom_score_adj(void) {
        struct process_settings settings;
        int32_t low = MIN_OOM_SCORE_ADJ;

        process_settings_read(&settings);
        for (int32_t high = settings.oom_score_adj; low < high;) {
                settings.oom_score_adj = low + (high - low) / 2;
                if (process_settings_apply_one(&settings, SETTING_OOM_SCORE_ADJ) == 0)
                        high = settings.oom_score_adj;
                else
                        low = settings.oom_score_adj + 1;
        }
        return low;
}

/* A negative nice value is kept, because the broker could not set it again for the client that has it. */
static void reset_nice(void) {
        for (int nice = 0; nice < getpriority(PRIO_PROCESS, 0); nice++)
                setpriority(PRIO_PROCESS, 0, nice);
        context.nice = getpriority(PRIO_PROCESS, 0);
}

static void reset_memory_settings(void) {
        CLEANUP(fd_closep) int filter = open("/proc/self/coredump_filter", O_WRONLY | O_CLOEXEC);

        if (filter >= 0)
                dprintf(filter, DEFAULT_COREDUMP_FILTER);
        syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0L);
        prctl(PR_SET_THP_DISABLE, 0L, 0L, 0L, 0L);
        prctl(PR_MCE_KILL, PR_MCE_KILL_CLEAR, 0L, 0L, 0L);
}

void inherited_context_reset(void) {
        context.is_inherited = true;
        umask(022);
        replace_session_keyring();
        reset_limits();
        reset_nice();
        reset_memory_settings();
        context.min_oom_score_adj = find_min_oom_score_adj();
        process_settings_apply(&PROCESS_SETTINGS_DEFAULT);
        process_settings_read(&context.settings);
}

/* Appends the error for a client whose context the broker cannot reproduce, and evaluates to -EPERM. */
#define REPORT_MISMATCH(error_message, format, ...)                                                          \
        error_format(error_message, -EPERM,                                                                  \
                     "cannot serve this client in its own context: the broker (pid %d) was started by "      \
                     "another client, and " format "; give this client its own MCPOOL_SOCKET, or start "     \
                     "mcpoold as a service, or manually after `mcpool stop`, which stops every server",      \
                     getpid(), __VA_ARGS__)

static int check_cgroup(pid_t peer_pid, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer broker_text = {}, peer_text = {};
        char path[40];

        if (access("/proc/self/cgroup", F_OK) < 0 && errno == ENOENT)
                return 0;
        snprintf(path, sizeof(path), "/proc/%d/cgroup", peer_pid);

        int r = document_read_text(&broker_text, "/proc/self/cgroup", error_message)
                        ?: document_read_text(&peer_text, path, error_message);
        if (r < 0)
                return r;

        /* Both files list the same hierarchies in the same order, one on each line. */
        struct span broker_lines = buffer_to_span(&broker_text), peer_lines = buffer_to_span(&peer_text);
        while (broker_lines.size) {
                struct span actual = span_split(&broker_lines, '\n'),
                            expected = span_split(&peer_lines, '\n');

                if (!span_equal(actual, expected))
                        return REPORT_MISMATCH(error_message, "is in cgroup %.*s, not %.*s",
                                               SPAN_ARGS(actual), SPAN_ARGS(expected));
        }
        return 0;
}

/* Landlock denies readlink() in /proc/PID/ns for each process outside the caller's domain. */
static int check_security_domain(pid_t peer_pid, struct buffer *error_message) {
        char path[40], target[48];
        struct stat link;

        snprintf(path, sizeof(path), "/proc/%d/ns/mnt", peer_pid);
        if (readlink(path, target, sizeof(target)) >= 0 || errno != EACCES)
                return 0;
        /* The links of a process that is not dumpable are unreadable too, and belong to root. */
        if (lstat(path, &link) < 0 || link.st_uid != geteuid())
                return 0;
        return REPORT_MISMATCH(
                error_message,
                "is in a Landlock or other security domain that excludes this client (cannot read %s)", path);
}

int inherited_context_check_peer(pid_t peer_pid, struct buffer *error_message) {
        if (!context.is_inherited)
                return 0;
        if (context.keyring_error)
                return REPORT_MISMATCH(error_message, "could not replace that client's session keyring (%s)",
                                       strerror(context.keyring_error));
        return check_security_domain(peer_pid, error_message) ?: check_cgroup(peer_pid, error_message);
}

/* `resource_mask` has bit N set for each resource N to check. */
static int check_hard_limits(const struct spec *spec, unsigned resource_mask, struct buffer *error_message) {
        static const char names[SPEC_LIMIT_COUNT][12] = {
                [RLIMIT_CPU] = "CPU",           [RLIMIT_FSIZE] = "FSIZE",
                [RLIMIT_DATA] = "DATA",         [RLIMIT_STACK] = "STACK",
                [RLIMIT_CORE] = "CORE",         [RLIMIT_RSS] = "RSS",
                [RLIMIT_NPROC] = "NPROC",       [RLIMIT_NOFILE] = "NOFILE",
                [RLIMIT_MEMLOCK] = "MEMLOCK",   [RLIMIT_AS] = "AS",
                [RLIMIT_LOCKS] = "LOCKS",       [RLIMIT_SIGPENDING] = "SIGPENDING",
                [RLIMIT_MSGQUEUE] = "MSGQUEUE", [RLIMIT_NICE] = "NICE",
                [RLIMIT_RTPRIO] = "RTPRIO",     [RLIMIT_RTTIME] = "RTTIME",
        };

        for (int i = 0; context.is_inherited && i < SPEC_LIMIT_COUNT; i++)
                if ((resource_mask & 1U << i) && spec->limits[i].rlim_max > context.hard_limits[i])
                        return REPORT_MISMATCH(error_message,
                                               "its hard RLIMIT_%s of %ju is below this client's", names[i],
                                               (uintmax_t)context.hard_limits[i]);
        return 0;
}

int inherited_context_check_relay(const struct spec *spec, struct buffer *error_message) {
        return check_hard_limits(spec, 1U << RLIMIT_CPU | 1U << RLIMIT_AS | 1U << RLIMIT_DATA, error_message);
}

/* Applies the spec to the calling thread. Returns the name of the first setting that fails, or nullptr. */
static void *find_denied_setting(void *argument) {
        const struct spec *spec = argument;

        if (spec->nice != context.nice && setpriority(PRIO_PROCESS, 0, spec->nice) < 0)
                return (void *)"nice value";
        for (enum process_setting setting = 0; spec->settings.is_present && setting < SETTING_OOM_SCORE_ADJ;
             setting++)
                if (process_settings_differ(&spec->settings, &context.settings, setting) &&
                    process_settings_apply_one(&spec->settings, setting) < 0)
                        return (void *)process_settings_get_name(setting);
        return nullptr;
}

/* Whether these are permitted depends on capabilities, limits and LSMs, so a temporary thread tries them. */
static int check_thread_settings(const struct spec *spec, struct buffer *error_message) {
        void *denied_setting = nullptr;
        bool is_different = spec->nice != context.nice;
        pthread_t thread;

        for (enum process_setting setting = 0; setting < SETTING_OOM_SCORE_ADJ; setting++)
                is_different |= process_settings_differ(&spec->settings, &context.settings, setting);
        if (!is_different)
                return 0;

        int error = pthread_create(&thread, nullptr, find_denied_setting, (void *)spec);
        if (error)
                return error_format(error_message, -ENOMEM, "cannot create a thread: %s", strerror(error));
        pthread_join(thread, &denied_setting);
        if (denied_setting)
                return REPORT_MISMATCH(error_message, "is not permitted to apply this client's %s",
                                       (const char *)denied_setting);
        return 0;
}

int inherited_context_check_spec(const struct spec *spec, struct buffer *error_message) {
        if (!context.is_inherited)
                return 0;
        if (spec->settings.is_present && spec->settings.oom_score_adj < context.min_oom_score_adj)
                return REPORT_MISMATCH(error_message,
                                       "cannot lower oom_score_adj below %d to this client's %d",
                                       context.min_oom_score_adj, spec->settings.oom_score_adj);
        return check_hard_limits(spec, UINT_MAX, error_message) ?: check_thread_settings(spec, error_message);
}
