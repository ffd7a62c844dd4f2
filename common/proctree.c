#include "common/proctree.h"

#include <dirent.h>
#include <signal.h>
#include <sys/pidfd.h>

#include "common/buffer.h"

constexpr int PROC_PATH_SIZE = 320;

static FILE *open_proc_file(pid_t pid, const char *name) {
        char path[PROC_PATH_SIZE];

        snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
        return fopen(path, "re");
}

static DIR *open_proc_directory(pid_t pid, const char *name) {
        char path[PROC_PATH_SIZE];

        snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
        return opendir(path);
}

static void fclosep(FILE **file) {
        if (*file)
                fclose(*file);
}

static void closedirp(DIR **directory) {
        if (*directory)
                closedir(*directory);
}

/* Skips the first `index` space-separated fields of `text`. */
static const char *skip_fields(const char *text, unsigned index) {
        text += strspn(text, " ");
        while (index-- > 0) {
                text += strcspn(text, " ");
                text += strspn(text, " ");
        }
        return text;
}

/* The sum of `count` fields of /proc/PID/stat from `first` on, numbered as in proc(5). */
static uint64_t sum_stat_fields(pid_t pid, unsigned first, unsigned count) {
        CLEANUP(fclosep) FILE *file = open_proc_file(pid, "stat");
        char line[1024] = "";
        uint64_t sum = 0;

        /* Field 2 is the process name in parentheses, which may contain any byte. */
        const char *name_end = file && fread(line, 1, sizeof(line) - 1, file) ? strrchr(line, ')') : nullptr;
        for (unsigned field = first; name_end && field < first + count; field++)
                sum += strtoull(skip_fields(name_end, field - 2), nullptr, 10);
        return sum;
}

pid_t proctree_get_parent(pid_t pid) {
        return (pid_t)sum_stat_fields(pid, 4, 1);
}

bool proctree_has_name(pid_t pid, const char *name) {
        CLEANUP(fclosep) FILE *file = open_proc_file(pid, "comm");
        char line[32];

        return file && fgets(line, sizeof(line), file) &&
               span_equal(span_trim(span_from_string(line)), span_from_string(name));
}

void proctree_visit_children(pid_t parent, proctree_visitor visit, void *context) {
        CLEANUP(closedirp) DIR *threads = open_proc_directory(parent, "task");
        CLEANUP(freep) char *token = nullptr;
        size_t capacity = 0;

        for (const struct dirent *thread; threads && (thread = readdir(threads));) {
                char name[PROC_PATH_SIZE - 32];

                if (thread->d_name[0] == '.')
                        continue;
                snprintf(name, sizeof(name), "task/%s/children", thread->d_name);
                CLEANUP(fclosep) FILE *children = open_proc_file(parent, name);
                while (children && getdelim(&token, &capacity, ' ', children) > 0)
                        visit((pid_t)strtol(token, nullptr, 10), parent, context);
        }
}

struct traversal {
        proctree_visitor visit;
        void *context;
};

static void visit_subtree(pid_t pid, pid_t parent, void *context) {
        const struct traversal *traversal = context;

        proctree_visit_children(pid, visit_subtree, context);
        traversal->visit(pid, parent, traversal->context);
}

void proctree_visit_descendants(pid_t root, proctree_visitor visit, void *context) {
        proctree_visit_children(root, visit_subtree, &(struct traversal){ visit, context });
}

void proctree_signal_process(pid_t pid, pid_t parent, int signal) {
        /* A pidfd refers to one process. If its parent is `parent` or the caller, the pid was not reused. */
        CLEANUP(fd_closep) int pidfd = pidfd_open(pid, 0);
        pid_t current_parent = proctree_get_parent(pid);

        if (pidfd >= 0 && (current_parent == parent || current_parent == getpid()))
                pidfd_send_signal(pidfd, signal, nullptr, 0);
}

static void signal_descendant(pid_t pid, pid_t parent, void *context) {
        proctree_signal_process(pid, parent, *(const int *)context);
}

void proctree_signal_descendants(int signal) {
        proctree_visit_descendants(getpid(), signal_descendant, &signal);
}

static void add_cpu_ticks(pid_t pid, pid_t, void *context) {
        *(uint64_t *)context += sum_stat_fields(pid, 14, 4);
}

uint64_t proctree_get_cpu_time(pid_t root) {
        uint64_t ticks = 0;

        proctree_visit_descendants(root, add_cpu_ticks, &ticks);
        return ticks * (SECOND / (uint64_t)sysconf(_SC_CLK_TCK));
}

static void add_memory(pid_t pid, pid_t, void *context) {
        CLEANUP(fclosep) FILE *file = open_proc_file(pid, "smaps_rollup");
        char line[256];

        while (file && fgets(line, sizeof(line), file))
                if (strncmp(line, "Pss:", 4) == 0)
                        *(uint64_t *)context += strtoull(line + 4, nullptr, 10) * KIB;
}

uint64_t proctree_get_memory(pid_t root) {
        uint64_t bytes = 0;

        proctree_visit_descendants(root, add_memory, &bytes);
        return bytes;
}

/* Appends the inode numbers as " 12 34 ", for strstr(). */
static void append_socket_inodes(pid_t pid, pid_t, void *context) {
        CLEANUP(closedirp) DIR *fds = open_proc_directory(pid, "fd");
        const struct span prefix = SPAN("socket:[");
        int directory_fd = fds ? dirfd(fds) : -1;

        for (const struct dirent *fd; directory_fd >= 0 && (fd = readdir(fds));) {
                char target[64] = "";

                if (readlinkat(directory_fd, fd->d_name, target, sizeof(target) - 1) > 0 &&
                    span_starts_with(span_from_string(target), prefix))
                        buffer_printf(context, " %llu ", strtoull(target + prefix.size, nullptr, 10));
        }
}

bool proctree_is_listening(pid_t root) {
        static const struct {
                const char *file;
                const char *marker; /* field 3, the state or flags, of a listening socket */
                unsigned inode_field;
        } tables[] = { { "net/tcp", "0A ", 9 }, { "net/tcp6", "0A ", 9 }, { "net/unix", "00010000 ", 6 } };
        CLEANUP(buffer_deinit) struct buffer sockets = {};

        proctree_visit_descendants(root, append_socket_inodes, &sockets);
        for (size_t i = 0; sockets.size && i < ARRAY_SIZE(tables); i++) {
                CLEANUP(fclosep) FILE *file = open_proc_file(root, tables[i].file);
                char row[512], inode[32];

                while (file && fgets(row, sizeof(row), file)) {
                        if (strncmp(skip_fields(row, 3), tables[i].marker, strlen(tables[i].marker)) != 0)
                                continue;
                        snprintf(inode, sizeof(inode), " %llu ",
                                 strtoull(skip_fields(row, tables[i].inode_field), nullptr, 10));
                        if (strstr(buffer_to_string(&sockets), inode))
                                return true;
                }
        }
        return false;
}
