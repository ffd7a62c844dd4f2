#include "client/lib/confinement.h"

#include <linux/securebits.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "common/error.h"

enum {
        CLIENT,
        BROKER,
        SIDE_COUNT
};

/* A process attribute that must be equal in the client and the broker. */
struct attribute {
        char key[24]; /* a path under /proc/PID, or a label in its status file */
        char name[32];
};

static const struct attribute namespaces[] = {
        { "ns/user", "user namespace" },     { "ns/mnt", "mount namespace" },
        { "ns/net", "network namespace" },   { "ns/pid_for_children", "PID namespace" },
        { "ns/ipc", "IPC namespace" },       { "ns/uts", "UTS namespace" },
        { "ns/cgroup", "cgroup namespace" }, { "ns/time_for_children", "time namespace" },
};

static const struct attribute status_lines[] = {
        { "\nUid:", "user ids" },
        { "\nGid:", "group id" },
        { "\nCapBnd:", "capability bounding set" },
        { "\nNoNewPrivs:", "no_new_privs" },
        { "\nSeccomp:", "seccomp mode" },
        { "\nSeccomp_filters:", "seccomp filters" },
};

static int report_mismatch(const char *attribute, struct buffer *error_message) {
        return error_format(error_message, -EPERM, "this process and the broker differ in %s", attribute);
}

/* A read error counts as a mismatch: some mechanisms, such as Landlock, are visible only by denying reads. */
static int report_read_error(int side, const char *attribute, struct buffer *error_message) {
        if (side == BROKER && (errno == ENOENT || errno == ESRCH))
                return error_format(error_message, -ESRCH, "the broker's process is not in /proc");
        error_format_errno(error_message,
                           "this process counts as confined, since it cannot read %s %s under /proc",
                           side == CLIENT ? "its own" : "the broker's", attribute);
        return -EPERM;
}

/* Returns the rest of the line that starts with `label`. */
static struct span find_value(struct buffer *status, const char *label) {
        const char *line = strstr(buffer_to_string(status), label), *value = line ? line + strlen(label) : "";

        return (struct span){ value, strcspn(value, "\n") };
}

/* Whether each group in `list` is in `superset` or is the primary group. */
static bool are_groups_included(struct span list, struct span superset) {
        while (list.size) {
                struct span group = span_split_any(&list, " \t");
                bool is_included = group.size == 0 || strtoul(group.data, nullptr, 10) == getegid();

                for (struct span remaining = superset; !is_included && remaining.size;)
                        is_included = span_equal(span_split_any(&remaining, " \t"), group);
                if (!is_included)
                        return false;
        }
        return true;
}

static uint64_t parse_hex_value(struct buffer *status, const char *label) {
        return strtoull(find_value(status, label).data, nullptr, 16);
}

/* The permitted set of a child of the calling thread, after it executes a file without capabilities. */
static uint64_t predict_permitted_set(struct buffer *status) {
        int securebits = prctl(PR_GET_SECUREBITS);

        if ((getuid() != 0 && geteuid() != 0) || (securebits > 0 && securebits & SECBIT_NOROOT))
                return parse_hex_value(status, "\nCapAmb:");

        uint64_t permitted = parse_hex_value(status, "\nCapBnd:") | parse_hex_value(status, "\nCapInh:");
        return parse_hex_value(status, "\nNoNewPrivs:") ? permitted & parse_hex_value(status, "\nCapPrm:")
                                                        : permitted;
}

static int compare_status(const int *proc_fds, bool includes_capabilities, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer client = {};
        CLEANUP(buffer_deinit) struct buffer broker = {};

        if (buffer_read_file(&client, proc_fds[CLIENT], "status", SIZE_MAX) < 0)
                return report_read_error(CLIENT, "status", error_message);
        if (buffer_read_file(&broker, proc_fds[BROKER], "status", SIZE_MAX) < 0)
                return report_read_error(BROKER, "status", error_message);
        for (size_t i = 0; i < ARRAY_SIZE(status_lines); i++)
                if (!span_equal(find_value(&client, status_lines[i].key),
                                find_value(&broker, status_lines[i].key)))
                        return report_mismatch(status_lines[i].name, error_message);

        struct span client_groups = find_value(&client, "\nGroups:");
        struct span broker_groups = find_value(&broker, "\nGroups:");
        if (!are_groups_included(client_groups, broker_groups) ||
            !are_groups_included(broker_groups, client_groups))
                return report_mismatch("groups", error_message);
        if (!includes_capabilities)
                return 0;
        if (parse_hex_value(&client, "\nCapAmb:") != parse_hex_value(&broker, "\nCapAmb:"))
                return report_mismatch("ambient capabilities", error_message);
        /* The broker never changes its capabilities, so its permitted set is the one that its servers get. */
        if (predict_permitted_set(&client) != parse_hex_value(&broker, "\nCapPrm:"))
                return report_mismatch("permitted capabilities", error_message);
        return 0;
}

static int compare_namespace(const int *proc_fds, const struct attribute *attribute,
                             struct buffer *error_message) {
        char link[SIDE_COUNT][48] = {};

        for (int side = 0; side < SIDE_COUNT; side++) {
                if (readlinkat(proc_fds[side], attribute->key, link[side], sizeof(link[side]) - 1) >= 0)
                        continue;
                /* The kernel may lack this type, and a new PID namespace has no link until first use. */
                if (side == CLIENT && errno == ENOENT)
                        return faccessat(proc_fds[BROKER], attribute->key, F_OK, 0) < 0
                                       ? 0
                                       : report_mismatch(attribute->name, error_message);
                return report_read_error(side, attribute->name, error_message);
        }
        return strcmp(link[CLIENT], link[BROKER]) == 0 ? 0 : report_mismatch(attribute->name, error_message);
}

static int compare_root(const int *proc_fds, struct buffer *error_message) {
        struct statx root[SIDE_COUNT];

        if (statx(AT_FDCWD, "/", 0, STATX_INO | STATX_MNT_ID, &root[CLIENT]) < 0)
                return report_read_error(CLIENT, "root directory", error_message);
        if (statx(proc_fds[BROKER], "root", 0, STATX_INO | STATX_MNT_ID, &root[BROKER]) < 0)
                return report_read_error(BROKER, "root directory", error_message);
        if (root[CLIENT].stx_mnt_id != root[BROKER].stx_mnt_id ||
            root[CLIENT].stx_ino != root[BROKER].stx_ino)
                return report_mismatch("root directory", error_message);
        return 0;
}

static int compare_label(const int *proc_fds, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer client = {};
        CLEANUP(buffer_deinit) struct buffer broker = {};
        const char *name = "security label";

        /* These two errors mean that no security module provides labels. */
        if (buffer_read_file(&client, proc_fds[CLIENT], "attr/current", SIZE_MAX) < 0)
                return errno == EINVAL || errno == ENOENT ? 0
                                                          : report_read_error(CLIENT, name, error_message);
        if (buffer_read_file(&broker, proc_fds[BROKER], "attr/current", SIZE_MAX) < 0)
                return report_read_error(BROKER, name, error_message);
        if (!span_equal(buffer_to_span(&client), buffer_to_span(&broker)))
                return report_mismatch(name, error_message);
        return 0;
}

/* Only root can give a server a lower nice value than the broker's own. */
static int compare_nice(pid_t broker_pid, struct buffer *error_message) {
        if (geteuid() == 0)
                return 0;

        errno = 0;
        int client = getpriority(PRIO_PROCESS, 0), broker = getpriority(PRIO_PROCESS, (id_t)broker_pid);
        if (errno)
                return report_read_error(BROKER, "nice value", error_message);
        if (broker > client)
                return error_format(error_message, -EPERM,
                                    "the broker runs at nice %d, and cannot start a server at %d", broker,
                                    client);
        return 0;
}

static int compare_process(pid_t broker_pid, bool is_credentials_only, struct buffer *error_message) {
        char path[32];

        if (broker_pid == 0)
                return report_mismatch("PID namespace", error_message);

        CLEANUP(fd_closep) int client = open("/proc/thread-self", O_PATH | O_DIRECTORY | O_CLOEXEC);
        if (client < 0)
                return report_read_error(CLIENT, "directory", error_message);
        snprintf(path, sizeof(path), "/proc/%d", broker_pid);
        CLEANUP(fd_closep) int broker = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
        if (broker < 0)
                return report_read_error(BROKER, "directory", error_message);

        const int proc_fds[SIDE_COUNT] = { client, broker };
        int r = compare_status(proc_fds, !is_credentials_only, error_message);
        if (is_credentials_only)
                return r;
        for (size_t i = 0; i < ARRAY_SIZE(namespaces) && r == 0; i++)
                r = compare_namespace(proc_fds, &namespaces[i], error_message);
        r = r ?: compare_root(proc_fds, error_message);
        r = r ?: compare_label(proc_fds, error_message);
        return r ?: compare_nice(broker_pid, error_message);
}

int confinement_compare(pid_t broker_pid, struct buffer *error_message) {
        return compare_process(broker_pid, false, error_message);
}

int confinement_compare_credentials(pid_t pid, struct buffer *error_message) {
        return compare_process(pid, true, error_message);
}
