#include "client/lib/launch.h"

#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "client/lib/confinement.h"
#include "common/deadline.h"
#include "common/error.h"
#include "common/frame.h"

#define BROKER_NAME "mcpoold"
constexpr int READY_FD = 3;
#define READY_FD_TEXT "3"
constexpr uint64_t USER_MANAGER_TIMEOUT = 5 * SECOND;
constexpr uint64_t BROKER_EXIT_TIMEOUT = 2 * SECOND;
constexpr size_t STACK_SIZE = 256 * KIB;

/* The broker outlives its first client and serves others, so it gets only the variables needed to load it. */
static const char passed_variables[][16] = {
        "PATH", "LD_LIBRARY_PATH", "ASAN_OPTIONS", "LSAN_OPTIONS", "TSAN_OPTIONS", "UBSAN_OPTIONS",
};

/* The properties of mcpool.service, except Restart=: clients start the next broker. It writes its own log. */
static const char service_arguments[][40] = {
        "systemd-run",
        "--user",
        "--quiet",
        "--collect",
        "--description=MCP server pool",
        "--property=Type=notify",
        "--property=KillMode=process",
        "--property=OOMPolicy=continue",
        "--property=TasksMax=infinity",
        "--property=WorkingDirectory=/",
        "--property=StandardOutput=null",
        "--property=StandardError=null",
};

struct launch {
        struct spec *command;
        posix_spawn_file_actions_t actions;
        posix_spawnattr_t attributes;
};

bool launch_is_running(const struct endpoint *endpoint) {
        CLEANUP(fd_closep) int lock_fd = endpoint_open(endpoint, ENDPOINT_LOCK, O_RDONLY);

        if (lock_fd < 0)
                return false;
        if (flock(lock_fd, LOCK_SH | LOCK_NB) < 0)
                return errno == EWOULDBLOCK;
        flock(lock_fd, LOCK_UN); /* close() would not unlock it if another thread has just forked */
        return false;
}

static int build_broker_command(struct spec *command, const struct endpoint *endpoint) {
        const char *arguments[] = { BROKER_NAME,        "--socket", endpoint->address.sun_path,
                                    "--exit-when-idle", "60s",      nullptr };
        int r = string_list_add_all(&command->arguments, (char *const *)arguments);

        for (size_t i = 0; i < ARRAY_SIZE(passed_variables) && r == 0; i++)
                r = string_list_set_variable(&command->environment, passed_variables[i],
                                             getenv(passed_variables[i]));
        command->directory = strdup("/");
        return command->directory ? r : -ENOMEM;
}

int launch_find_broker(struct spec **out, const struct endpoint *endpoint, struct buffer *error_message) {
        char path[PATH_MAX + sizeof(BROKER_NAME)] = {};
        char *slash = readlink("/proc/self/exe", path, PATH_MAX) > 0 ? strrchr(path, '/') : nullptr;

        if (spec_new(out) < 0 || build_broker_command(*out, endpoint) < 0)
                return error_format(error_message, -ENOMEM, "out of memory");
        if (slash)
                memcpy(slash + 1, BROKER_NAME, sizeof(BROKER_NAME));
        if (!slash || access(path, X_OK) < 0)
                return spec_resolve(*out, error_message);
        (*out)->executable = strdup(path);
        return (*out)->executable ? 0 : error_format_errno(error_message, "cannot copy the broker's path");
}

/* Returns 0 or a positive errno value, like the posix_spawn functions. */
static int set_spawn_attributes(struct launch *launch, int ready_fd) {
        posix_spawn_file_actions_t *actions = &launch->actions;
        sigset_t no_signals, all_signals;

        sigemptyset(&no_signals);
        sigfillset(&all_signals);
        posix_spawnattr_setsigmask(&launch->attributes, &no_signals);
        posix_spawnattr_setsigdefault(&launch->attributes, &all_signals);
        posix_spawnattr_setflags(&launch->attributes,
                                 POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

        int error = posix_spawn_file_actions_adddup2(actions, ready_fd, READY_FD);
        for (int fd = 0; fd < READY_FD && !error; fd++)
                error = posix_spawn_file_actions_addopen(actions, fd, "/dev/null", O_RDWR, 0);
        error = error ?: posix_spawn_file_actions_addclosefrom_np(actions, READY_FD + 1);
        return error ?: posix_spawn_file_actions_addchdir_np(actions, "/");
}

static int spawn_and_exit(void *context) {
        const struct launch *launch = context;
        const struct spec *command = launch->command;

        return posix_spawn(nullptr, command->executable, &launch->actions, &launch->attributes,
                           command->arguments.items, command->environment.items);
}

/* An intermediate process spawns the broker and exits, so that the broker is not the caller's child. Unlike
 * fork(), this clone() runs no atfork handler, sends no SIGCHLD, and is invisible to the caller's wait(). */
static int spawn_detached(struct launch *launch) {
        CLEANUP(freep) char *stack = malloc(STACK_SIZE);
        sigset_t all_signals, saved_mask;
        int status = 0;

        if (!stack)
                return ENOMEM;
        sigfillset(&all_signals);
        pthread_sigmask(SIG_SETMASK, &all_signals, &saved_mask);
        pid_t pid = clone(spawn_and_exit, stack + STACK_SIZE, 0, launch);
        int error = pid < 0 || waitpid(pid, &status, (int)__WCLONE) < 0 ? errno : 0;
        pthread_sigmask(SIG_SETMASK, &saved_mask, nullptr);
        if (error)
                return error;
        return WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
}

static int wait_until_ready(const struct spec *command, int ready_fd, uint64_t deadline,
                            struct buffer *error_message) {
        char text[PIPE_BUF];

        if (deadline_wait(ready_fd, POLLIN, deadline) < 0)
                return error_format(error_message, -ETIMEDOUT, "startup of %s timed out",
                                    command->executable);

        ssize_t size = read(ready_fd, text, sizeof(text));
        if (size <= 0)
                return error_format(error_message, -EIO,
                                    "%s exited during startup; run it manually to see the error",
                                    command->executable);
        if (text[0] == '\n')
                return 0;
        buffer_append(error_message, (struct span){ text, (size_t)size - (text[size - 1] == '\n') });
        return -EIO;
}

/* Spawns `command` with a pipe as READY_FD, and waits for its first line or for EOF. */
static int run_until_ready(struct spec *command, uint64_t deadline, struct buffer *error_message) {
        int ready_pipe[2];

        if (pipe2(ready_pipe, O_CLOEXEC) < 0)
                return error_format_errno(error_message, "cannot create a pipe");

        struct launch launch = { .command = command };
        CLEANUP(fd_closep) int ready_fd = ready_pipe[0];
        posix_spawnattr_init(&launch.attributes);
        posix_spawn_file_actions_init(&launch.actions);

        int error = set_spawn_attributes(&launch, ready_pipe[1]) ?: spawn_detached(&launch);
        posix_spawn_file_actions_destroy(&launch.actions);
        posix_spawnattr_destroy(&launch.attributes);
        close(ready_pipe[1]);
        if (error)
                return error_format(error_message, -error, "cannot run %s: %s", command->executable,
                                    strerror(error));
        return wait_until_ready(command, ready_fd, deadline, error_message);
}

/* Returns the connected socket or -1. `*peer_pid` is 0 for a peer outside this PID namespace. */
static int connect_to_peer(const struct sockaddr_un *address, pid_t *peer_pid) {
        int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        struct ucred peer;

        if (fd < 0 || connect(fd, (const struct sockaddr *)address, sizeof(*address)) < 0 ||
            getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }) < 0)
                return fd_close(fd);
        *peer_pid = peer.pid;
        return fd;
}

/* A sandboxed caller must not start a process outside its sandbox, and could not use that broker. */
static bool can_use_manager(const char *runtime_directory, struct buffer *error_message) {
        struct sockaddr_un address = { .sun_family = AF_UNIX };
        const size_t capacity = sizeof(address.sun_path);
        pid_t manager_pid = 0;

        if ((size_t)snprintf(address.sun_path, capacity, "%s/systemd/private", runtime_directory) >= capacity)
                return false;

        CLEANUP(fd_closep) int fd = connect_to_peer(&address, &manager_pid);
        return fd >= 0 && confinement_compare_credentials(manager_pid, error_message) == 0;
}

static int set_service_arguments(struct spec *command, const struct spec *broker) {
        CLEANUP(buffer_deinit) struct buffer text = {}; /* null-terminated arguments */

        for (size_t i = 0; i < ARRAY_SIZE(service_arguments); i++)
                buffer_printf(&text, "%s%c", service_arguments[i], '\0');
        buffer_printf(&text, "--unit=mcpool-broker-%d-%" PRIx64 "%c", getpid(), get_monotonic_time(), '\0');
        for (size_t i = 0; i < broker->environment.count; i++)
                buffer_printf(&text, "--setenv=%s%c", broker->environment.items[i], '\0');
        buffer_printf(&text, "--%c%s%c", '\0', broker->executable, '\0');
        /* systemd expands $NAME in a service's arguments, and reads $$ as $. */
        for (size_t i = 1; i < broker->arguments.count; i++) {
                for (const char *cursor = broker->arguments.items[i]; *cursor; cursor++)
                        buffer_append(&text, *cursor == '$' ? SPAN("$$") : (struct span){ cursor, 1 });
                buffer_append(&text, SPAN("\0"));
        }

        int r = text.failed ? -ENOMEM : 0;
        string_list_deinit(&command->arguments);
        for (struct span remaining = buffer_to_span(&text); r == 0 && remaining.size;)
                r = string_list_add(&command->arguments, span_split(&remaining, '\0'));
        return r;
}

/* Whether the endpoint has a broker with the caller's confinement. Asks any other autostarted one to exit. */
static bool verify_broker(const struct endpoint *endpoint, uint64_t deadline) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        const struct frame hello = { .type = FRAME_HELLO, .version = FRAME_VERSION };
        pid_t broker_pid = 0;
        CLEANUP(fd_closep) int fd = connect_to_peer(&endpoint->address, &broker_pid);

        if (fd < 0)
                return false;
        if (confinement_compare(broker_pid, &error_message) == 0)
                return true;
        /* The broker releases its lock before it closes its connections. */
        if (frame_send(fd, &hello, 0) == 0 &&
            frame_send(fd, &(struct frame){ .type = FRAME_TAKE_OVER }, 0) == 0)
                deadline_wait(fd, POLLRDHUP, MIN(deadline, get_monotonic_time() + BROKER_EXIT_TIMEOUT));
        return false;
}

/* Starts `broker` as a transient systemd user service, so that it inherits nothing from the client. Returns 0
 * if the service is usable, -ETIMEDOUT if `deadline` passed first, or another -errno. */
static int start_service(const struct spec *broker, const struct endpoint *endpoint, uint64_t deadline) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        CLEANUP(spec_freep) struct spec *command = nullptr;
        uint64_t manager_deadline = MIN(deadline, get_monotonic_time() + USER_MANAGER_TIMEOUT);
        const char *runtime_directory = getenv("XDG_RUNTIME_DIR");
        char default_directory[32];

        /* Most hosts remove the variable. */
        snprintf(default_directory, sizeof(default_directory), "/run/user/%u", geteuid());
        if (!runtime_directory || runtime_directory[0] != '/')
                runtime_directory = default_directory;
        if (!can_use_manager(runtime_directory, &error_message) || spec_copy(&command, broker) < 0 ||
            set_service_arguments(command, broker) < 0 ||
            string_list_set_variable(&command->environment, "XDG_RUNTIME_DIR", runtime_directory) < 0 ||
            spec_resolve(command, &error_message) < 0)
                return -ENOENT;
        /* systemd-run exits once the broker is ready or has failed. Its exit shows as EOF on the pipe. */
        if (run_until_ready(command, manager_deadline, &error_message) == -ETIMEDOUT &&
            manager_deadline == deadline)
                return -ETIMEDOUT;
        return verify_broker(endpoint, deadline) ? 0 : -EIO;
}

static int start_broker(const struct endpoint *endpoint, uint64_t deadline, struct buffer *error_message) {
        const char *ready_arguments[] = { "--ready-fd", READY_FD_TEXT, nullptr };
        CLEANUP(spec_freep) struct spec *command = nullptr;
        int r = launch_find_broker(&command, endpoint, error_message);

        if (r < 0)
                return r;
        r = start_service(command, endpoint, deadline);
        if (r == -ETIMEDOUT)
                return error_format(error_message, r, "the systemd user manager did not start %s in time",
                                    command->executable);
        if (r == 0)
                return 0;
        if (string_list_add_all(&command->arguments, (char *const *)ready_arguments) < 0)
                return error_format(error_message, -ENOMEM, "out of memory");
        return run_until_ready(command, deadline, error_message);
}

int launch_broker(const struct endpoint *endpoint, uint64_t deadline, struct buffer *error_message) {
        int r = endpoint_prepare(endpoint, error_message);

        if (r < 0)
                return r;

        CLEANUP(fd_closep) int start_lock_fd = endpoint_open(endpoint, ENDPOINT_START, O_RDWR | O_CREAT);
        if (start_lock_fd < 0)
                return error_format(error_message, start_lock_fd, "cannot open %s" ENDPOINT_START ": %s",
                                    endpoint->address.sun_path, strerror(-start_lock_fd));
        if (flock(start_lock_fd, LOCK_EX | LOCK_NB) < 0)
                return errno == EWOULDBLOCK ? -EBUSY
                                            : error_format_errno(error_message, "cannot take the start lock");

        r = launch_is_running(endpoint) ? -EBUSY : start_broker(endpoint, deadline, error_message);
        if (r == -EIO && launch_is_running(endpoint))
                r = -EBUSY; /* a manually started broker took the lock first */
        flock(start_lock_fd, LOCK_UN);
        return r;
}
