/* The keeper of a pooled server. It applies the client's process settings, and outlives a killed broker. */
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "broker/process/keeper/exec_parameters.h"

struct program {
        const struct exec_parameters *parameters;
        const char *executable;
        const char *directory;
        const char *on_stop;
        char **arguments;
        char **environment; /* has one unused element, for KEEPER_PID_VARIABLE */
};

static char *read_string(char **cursor) {
        char *string = *cursor;

        *cursor += strlen(string) + 1;
        return string;
}

static bool load_program(struct program *program) {
        struct stat file;

        if (fstat(KEEPER_PARAMETERS_FD, &file) < 0)
                return false;
        struct exec_parameters *header =
                mmap(nullptr, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, KEEPER_PARAMETERS_FD, 0);
        if (header == MAP_FAILED)
                return false;
        closefrom(KEEPER_PARAMETERS_FD); /* also closes the descriptors that the broker inherited */

        char *cursor = (char *)(header + 1);
        size_t pointer_count = (size_t)header->argument_count + header->variable_count + 3;
        program->parameters = header;
        program->executable = read_string(&cursor);
        program->directory = read_string(&cursor);
        program->on_stop = read_string(&cursor);
        program->arguments = calloc(pointer_count, sizeof(char *));
        if (!program->arguments)
                return false;
        program->environment = program->arguments + header->argument_count + 1;
        for (uint32_t i = 0; i < header->argument_count; i++)
                program->arguments[i] = read_string(&cursor);
        for (uint32_t i = 0; i < header->variable_count; i++)
                program->environment[i] = read_string(&cursor);
        return true;
}

/* A requested limit above the broker's hard limit is reduced to that hard limit. */
static void apply_limits(const struct exec_parameters *parameters) {
        setpriority(PRIO_PROCESS, 0, parameters->nice);
        for (int i = 0; i < SPEC_LIMIT_COUNT; i++) {
                struct rlimit requested = parameters->limits[i], limit;

                if (setrlimit(i, &requested) < 0 && getrlimit(i, &limit) == 0) {
                        limit.rlim_cur = MIN(requested.rlim_cur, limit.rlim_max);
                        setrlimit(i, &limit);
                }
        }
}

static struct keeper_status exec_program(const void *context) {
        const struct program *program = context;
        sigset_t empty_mask;

        setsid(); /* a signal from the server to its own process group must not reach the keeper */
        sigemptyset(&empty_mask);
        sigprocmask(SIG_SETMASK, &empty_mask, nullptr);
        umask(program->parameters->umask);
        process_settings_apply(&program->parameters->settings);
        apply_limits(program->parameters);
        if (chdir(program->directory) < 0)
                return (struct keeper_status){ KEEPER_BAD_DIRECTORY, errno };
        execvpe(program->executable, program->arguments, program->environment);
        return (struct keeper_status){ KEEPER_BAD_PROGRAM, errno };
}

/* Waits for KEEPER_START, or a client's exit could abort an installation that its worker has not recorded. */
static struct keeper_status start_on_command(struct keeper *keeper, const struct program *program) {
        char command = KEEPER_STOP;

        if (recv(KEEPER_CONTROL_FD, &command, 1, 0) < 0)
                return (struct keeper_status){ KEEPER_NO_PROCESS, errno };
        if (command == KEEPER_KEEP_DETACHED) {
                keeper_keep_detached(keeper);
                return start_on_command(keeper, program);
        }
        return command == KEEPER_START ? keeper_spawn(exec_program, program)
                                       : (struct keeper_status){ KEEPER_NO_PROCESS, ECANCELED };
}

static void run_on_stop_command(struct keeper *keeper, struct program program) {
        const char *arguments[] = { "sh", "-c", program.on_stop, nullptr };
        char variable[64];

        snprintf(variable, sizeof(variable), KEEPER_PID_VARIABLE "=%d", keeper->server_pid);
        program.executable = "/bin/sh";
        program.arguments = (char **)arguments;
        program.environment[program.parameters->variable_count] = variable;
        keeper_run_on_stop(keeper, exec_program, &program);
}

int main(void) {
        static struct program program;
        struct keeper keeper = {};

        if (fcntl(KEEPER_CONTROL_FD, F_SETFD, FD_CLOEXEC) < 0) {
                fputs(KEEPER_PROGRAM " must be started by mcpoold\n", stderr);
                return 2;
        }
        if (!load_program(&program) || keeper_init(&keeper, KEEPER_CONTROL_FD) < 0) {
                keeper_send_status(KEEPER_CONTROL_FD, (struct keeper_status){ KEEPER_NO_PROCESS, errno });
                return 0;
        }

        struct keeper_status status = start_on_command(&keeper, &program);
        if (status.kind == KEEPER_STARTED)
                keeper_set_server(&keeper, status.value, status.value);
        keeper_send_status(keeper.control_fd, status);
        /* The broker must get EOF and EPIPE when the server closes its pipes, so no copy stays open here. */
        for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
                fd_replace_with_null(fd);
        keeper_supervise_tree(&keeper);
        keeper_send_status(keeper.control_fd, (struct keeper_status){ KEEPER_DONE, 0 });
        if (keeper.server_pid && program.on_stop[0])
                run_on_stop_command(&keeper, program);

        /* Kept detached descendants would otherwise be reparented to the broker, which kills orphans. */
        keeper_close_control_socket(&keeper);
        while (waitpid(-1, nullptr, __WALL) > 0)
                continue;
        return 0;
}
