#include "broker/process/spawner.h"

#include <search.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "broker/process/keeper/exec_parameters.h"
#include "common/error.h"
#include "common/fd_passing.h"
#include "common/proctree.h"

constexpr uint64_t START_TIMEOUT = 2 * SECOND;        /* how long a start may hold a slot */
constexpr uint64_t FIRST_START_TIMEOUT = 20 * SECOND; /* how long a first start may block its command */
constexpr size_t READY_COMMAND_CACHE_SIZE = 256;

enum launch_state {
        LAUNCH_UNLISTED,
        LAUNCH_QUEUED,           /* in `spawner.queued` */
        LAUNCH_HOLDING_SLOT,     /* in `spawner.starting` */
        LAUNCH_SLOW_FIRST_START, /* also in `spawner.starting`, but without a slot after START_TIMEOUT */
};

/* Shared by a worker and the spawner thread. Each of the two tasks holds one reference. */
struct launch {
        struct task start_task;   /* posted to the spawner, and then back with the result */
        struct task release_task; /* posted to the spawner */
        unsigned reference_count;
        bool is_ready;

        struct loop *loop;
        launch_callback on_launched;
        void *context;
        bool is_limited;
        struct digest command;
        struct buffer exec_parameters;
        struct launch_result result;

        /* Used by the spawner thread only. */
        TAILQ_ENTRY(launch) link;
        enum launch_state state;
        struct timer timeout;
};

/* Used by the spawner thread only, except for `loop`. */
static struct {
        struct loop *loop;
        int keeper_program_fd; /* opened once, so that an upgrade cannot change this broker's keeper */
        int signal_fd;
        struct event signal_event;
        void *keeper_pids; /* a tsearch() tree of the running keepers; each key is a pid cast to a pointer */

        TAILQ_HEAD(, launch) queued, starting;
        unsigned used_slot_count, slot_count;
        struct digest ready_commands[READY_COMMAND_CACHE_SIZE]; /* those whose first start has ended */
} spawner = { .keeper_program_fd = -1, .signal_fd = -1 };

static void launch_unref(struct launch *launch) {
        ck_pr_fence_release();
        if (ck_pr_faa_uint(&launch->reference_count, -1U) == 1) {
                ck_pr_fence_acquire();
                buffer_deinit(&launch->exec_parameters);
                free(launch);
        }
}

/* Takes `fd` and returns a number of at least KEEPER_FD_COUNT, which the child's dup2() cannot overwrite. */
static int move_above_keeper_fds(int fd) {
        if (fd < 0 || fd >= KEEPER_FD_COUNT)
                return fd;

        int moved_fd = fcntl(fd, F_DUPFD_CLOEXEC, KEEPER_FD_COUNT);
        close(fd);
        return moved_fd;
}

/* `child_fds` is indexed by the keeper's descriptor numbers. Returns 0 or a positive errno. */
static int open_keeper_fds(struct span parameters, int parent_fds[LAUNCH_FD_COUNT],
                           int child_fds[KEEPER_FD_COUNT]) {
        for (int i = 0; i < LAUNCH_FD_COUNT; i++) {
                int pair[2];

                if ((i == LAUNCH_CONTROL ? socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair)
                                         : pipe2(pair, O_CLOEXEC)) < 0)
                        return errno;
                parent_fds[i] = pair[i == LAUNCH_STDIN];
                child_fds[i] = move_above_keeper_fds(pair[i != LAUNCH_STDIN]);
                if (child_fds[i] < 0 || fcntl(parent_fds[i], F_SETFL, O_NONBLOCK) < 0)
                        return errno;
        }

        int fd = move_above_keeper_fds(memfd_create("mcpool-exec-parameters", MFD_CLOEXEC));
        child_fds[KEEPER_PARAMETERS_FD] = fd;
        if (fd < 0 || write(fd, parameters.data, parameters.size) != (ssize_t)parameters.size)
                return -get_errno_or_default(ENOMEM);
        return 0;
}

/* Returns 0 or a positive errno. */
static int spawn_keeper(pid_t *pid, const int fds[KEEPER_FD_COUNT]) {
        char *const arguments[] = { (char *)KEEPER_PROGRAM, nullptr }, *const environment[] = { nullptr };
        posix_spawn_file_actions_t actions;
        posix_spawnattr_t attributes;
        sigset_t all_signals;
        char path[32];
        int error = 0;

        sigfillset(&all_signals);
        posix_spawnattr_init(&attributes);
        posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF);
        posix_spawnattr_setsigdefault(&attributes, &all_signals);
        posix_spawn_file_actions_init(&actions);
        for (int i = 0; i < KEEPER_FD_COUNT && !error; i++)
                error = posix_spawn_file_actions_adddup2(&actions, fds[i], i);
        snprintf(path, sizeof(path), "/proc/self/fd/%d", spawner.keeper_program_fd);
        if (!error)
                error = posix_spawn(pid, path, &actions, &attributes, arguments, environment);
        posix_spawn_file_actions_destroy(&actions);
        posix_spawnattr_destroy(&attributes);
        return error;
}

static int compare_pids(const void *a, const void *b) {
        return (int)((intptr_t)a - (intptr_t)b);
}

static void on_result_task(struct task *task) {
        struct launch *launch = CONTAINER_OF(task, struct launch, start_task);

        launch->on_launched(launch->context, &launch->result);
        launch_unref(launch);
}

/* Spawns the keeper and posts the result. After an error, the keeper exits at EOF on its control socket. */
static void run_launch(struct launch *launch) {
        struct launch_result *result = &launch->result;
        int child_fds[KEEPER_FD_COUNT] = { -1, -1, -1, -1, -1 };

        result->error = open_keeper_fds(buffer_to_span(&launch->exec_parameters), result->fds, child_fds)
                                ?: spawn_keeper(&result->keeper_pid, child_fds);
        if (!result->error &&
            !tsearch((void *)(intptr_t)result->keeper_pid, &spawner.keeper_pids, compare_pids))
                result->error = ENOMEM;
        fd_close_all(child_fds, KEEPER_FD_COUNT);
        if (result->error)
                fd_close_all(result->fds, LAUNCH_FD_COUNT);
        buffer_deinit(&launch->exec_parameters);
        loop_post(launch->loop, &launch->start_task, on_result_task);
}

static struct digest *get_ready_command_entry(const struct launch *launch) {
        return &spawner.ready_commands[launch->command.bytes[0] % READY_COMMAND_CACHE_SIZE];
}

/* A command with no start in progress never waits, so that one slow server cannot delay another. */
static bool can_start(const struct launch *launch) {
        const struct launch *other;

        TAILQ_FOREACH(other, &spawner.starting, link)
                if (digest_equal(&other->command, &launch->command) &&
                    (other->result.is_first_start || spawner.used_slot_count >= spawner.slot_count))
                        return false;
        return true;
}

static void set_launch_state(struct launch *launch, enum launch_state state) {
        spawner.used_slot_count -= launch->state == LAUNCH_HOLDING_SLOT;
        spawner.used_slot_count += state == LAUNCH_HOLDING_SLOT;
        launch->state = state;
}

static void start_limited_launch(struct launch *launch) {
        set_launch_state(launch, LAUNCH_HOLDING_SLOT);
        launch->result.is_first_start = !digest_equal(get_ready_command_entry(launch), &launch->command);
        TAILQ_INSERT_TAIL(&spawner.starting, launch, link);
        timer_arm(&launch->timeout, START_TIMEOUT);
        run_launch(launch);
}

static void start_queued_launches(void) {
        FOREACH_SAFE(launch, &spawner.queued, link) {
                if (can_start(launch)) {
                        TAILQ_REMOVE(&spawner.queued, launch, link);
                        start_limited_launch(launch);
                }
        }
}

static void finish_limited_launch(struct launch *launch, bool is_command_ready) {
        if (is_command_ready)
                *get_ready_command_entry(launch) = launch->command;
        set_launch_state(launch, LAUNCH_UNLISTED);
        timer_disarm(&launch->timeout);
        TAILQ_REMOVE(&spawner.starting, launch, link);
}

static void on_start_timeout(struct timer *timer) {
        struct launch *launch = CONTAINER_OF(timer, struct launch, timeout);

        if (launch->result.is_first_start && launch->state == LAUNCH_HOLDING_SLOT) {
                set_launch_state(launch, LAUNCH_SLOW_FIRST_START);
                timer_arm(timer, FIRST_START_TIMEOUT - START_TIMEOUT);
        } else {
                finish_limited_launch(launch, true);
        }
        start_queued_launches();
}

static void on_start_task(struct task *task) {
        struct launch *launch = CONTAINER_OF(task, struct launch, start_task);

        timer_init(&launch->timeout, spawner.loop, on_start_timeout);
        if (!launch->is_limited) {
                run_launch(launch);
        } else if (can_start(launch)) {
                start_limited_launch(launch);
        } else {
                set_launch_state(launch, LAUNCH_QUEUED);
                TAILQ_INSERT_TAIL(&spawner.queued, launch, link);
        }
}

static void on_release_task(struct task *task) {
        struct launch *launch = CONTAINER_OF(task, struct launch, release_task);

        if (launch->state == LAUNCH_QUEUED) {
                TAILQ_REMOVE(&spawner.queued, launch, link);
                launch->result.error = ECANCELED;
                loop_post(launch->loop, &launch->start_task, on_result_task);
        } else if (launch->state != LAUNCH_UNLISTED) {
                finish_limited_launch(launch, launch->is_ready);
                start_queued_launches();
        }
        launch_unref(launch);
}

static void append_terminated_string(struct buffer *out, const char *text) {
        buffer_printf(out, "%s%c", text ?: "", '\0');
}

static void serialize_exec_parameters(struct buffer *out, const struct spec *spec) {
        struct exec_parameters parameters = { .argument_count = (uint32_t)spec->arguments.count,
                                              .variable_count = (uint32_t)spec->environment.count,
                                              .umask = spec->umask,
                                              .nice = spec->nice,
                                              .settings = spec->settings };

        memcpy(parameters.limits, spec->limits, sizeof(parameters.limits));
        buffer_append(out, (struct span){ (const char *)&parameters, sizeof(parameters) });
        append_terminated_string(out, spec->executable);
        append_terminated_string(out, spec->directory);
        append_terminated_string(out, spec->options.on_stop);
        for (size_t i = 0; i < spec->arguments.count; i++)
                append_terminated_string(out, spec->arguments.items[i]);
        for (size_t i = 0; i < spec->environment.count; i++)
                append_terminated_string(out, spec->environment.items[i]);
}

int launch_new(struct launch **out, const struct launch_request *request, launch_callback on_launched,
               void *context) {
        struct buffer parameters = {};

        serialize_exec_parameters(&parameters, request->spec);

        struct launch *launch = parameters.failed ? nullptr : malloc(sizeof(*launch));
        if (!launch) {
                buffer_deinit(&parameters);
                return -ENOMEM;
        }
        *launch = (struct launch){ .reference_count = 2,
                                   .loop = request->loop,
                                   .on_launched = on_launched,
                                   .context = context,
                                   .is_limited = request->command != nullptr,
                                   .command = request->command ? *request->command : (struct digest){},
                                   .exec_parameters = parameters,
                                   .result.fds = { -1, -1, -1, -1 } };
        loop_post(spawner.loop, &launch->start_task, on_start_task);
        *out = launch;
        return 0;
}

struct launch *launch_release(struct launch *launch, bool is_ready) {
        if (launch) {
                launch->is_ready = is_ready;
                loop_post(spawner.loop, &launch->release_task, on_release_task);
        }
        return nullptr;
}

/* Only this thread reaps children, so `pid` cannot be reused before kill(). */
static void kill_orphan(pid_t pid, pid_t, void *) {
        if (!tfind((void *)(intptr_t)pid, &spawner.keeper_pids, compare_pids))
                kill(pid, SIGKILL);
}

/* A killed keeper's descendants are reparented to the broker, and killed one generation per SIGCHLD. */
static void on_child_signal(int fd, short, void *) {
        struct signalfd_siginfo signal;
        bool should_scan_children = false;
        int status;

        while (read(fd, &signal, sizeof(signal)) > 0)
                continue;
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
                bool was_keeper = tdelete((void *)(intptr_t)pid, &spawner.keeper_pids, compare_pids);

                should_scan_children |= !was_keeper || status != 0;
        }
        if (should_scan_children)
                proctree_visit_children(getpid(), kill_orphan, nullptr);
}

static int open_keeper_program(struct buffer *error_message) {
        CLEANUP(freep) char *self = realpath("/proc/self/exe", nullptr);
        char path[PATH_MAX];

        if (!self)
                return -errno;
        snprintf(path, sizeof(path), "%.*s/" KEEPER_PROGRAM, (int)(strrchr(self, '/') - self), self);
        spawner.keeper_program_fd = move_above_keeper_fds(open(path, O_PATH | O_CLOEXEC));
        if (spawner.keeper_program_fd < 0)
                return error_format_errno(error_message, "cannot open %s in the directory of mcpoold", path);
        return 0;
}

int spawner_start(struct buffer *error_message) {
        sigset_t signals;

        TAILQ_INIT(&spawner.queued);
        TAILQ_INIT(&spawner.starting);
        spawner.slot_count = (unsigned)MAX(4, 2 * sysconf(_SC_NPROCESSORS_ONLN));
        sigemptyset(&signals);
        sigaddset(&signals, SIGCHLD);
        spawner.signal_fd = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
        if (spawner.signal_fd < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) < 0)
                return -errno;

        int r = open_keeper_program(error_message) ?: loop_new(&spawner.loop);
        if (r < 0)
                return r;
        event_assign(&spawner.signal_event, loop_get_base(spawner.loop), spawner.signal_fd,
                     EV_READ | EV_PERSIST, on_child_signal, nullptr);
        return event_add(&spawner.signal_event, nullptr) < 0 ? get_errno_or_default(ENOMEM)
                                                             : loop_start(spawner.loop, "spawner");
}

void spawner_stop(void) {
        loop_join(spawner.loop);
        spawner.loop = loop_free(spawner.loop);
        spawner.signal_fd = fd_close(spawner.signal_fd);
        spawner.keeper_program_fd = fd_close(spawner.keeper_program_fd);
}
