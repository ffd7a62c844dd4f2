/* The commands that send a command frame to the broker: end, restart, reload and stop. */

#include <sys/pidfd.h>

#include "client/cli/arguments.h"
#include "client/lib/connection.h"
#include "client/lib/launch.h"
#include "common/deadline.h"

static void disconnect_pool(struct mcpool **pool) {
        mcpool_disconnect(*pool);
}

static int send_command(const struct parsed_arguments *arguments) {
        const struct command_spec *command = arguments->command;
        enum frame_type type = command == &end_command       ? FRAME_END_SCOPE
                               : command == &restart_command ? FRAME_RESTART
                                                             : FRAME_RELOAD;
        CLEANUP(disconnect_pool) struct mcpool *pool = nullptr;
        const char *operand = arguments->operand_count ? arguments->operands[0] : "";

        if (command->max_operands && !*operand)
                return cli_fail(EXIT_USAGE, "missing operand: specify what to %s; see 'mcpool %s --help'",
                                command->name, command->name);

        /* A scope stays recorded as lost after its broker is killed, and only a broker can remove it. */
        int r = connection_open(&pool, arguments->socket_path,
                                (struct connect_options){ .can_start_broker = type == FRAME_END_SCOPE });
        r = r ?: connection_run_command(pool, type, operand, get_monotonic_time() + CONTROL_TIMEOUT);
        if (r == MCPOOL_E_REPLY)
                return cli_fail(EXIT_FAILURE, "%s", mcpool_error());
        if (r == 0 && type == FRAME_RESTART)
                return cli_fail(EXIT_FAILURE, "no pool is called '%s'; see 'mcpool status'", operand);
        return r < 0 ? cli_fail_library(r) : EXIT_SUCCESS;
}

static int execute_stop(const struct parsed_arguments *arguments) {
        CLEANUP(disconnect_pool) struct mcpool *pool = nullptr;
        int r = connection_open(&pool, arguments->socket_path, (struct connect_options){});

        if (r == MCPOOL_E_NO_BROKER && !launch_is_running(&arguments->endpoint))
                return cli_fail(EXIT_SUCCESS, "no broker is running");
        if (r < 0)
                return cli_fail_library(r);

        CLEANUP(fd_closep) int broker_pidfd = pidfd_open(pool->control.broker_pid, 0);
        r = connection_run_command(pool, FRAME_STOP, nullptr, get_monotonic_time() + CONTROL_TIMEOUT);
        for (struct frame frame; r >= 0;)
                r = connection_receive(pool, &frame, TIMEOUT_INFINITE);
        if (r != MCPOOL_E_BROKER_LOST)
                return cli_fail_library(r);
        if (broker_pidfd >= 0)
                deadline_wait(broker_pidfd, POLLIN, get_monotonic_time() + CONTROL_TIMEOUT);
        return EXIT_SUCCESS;
}

const struct command_spec end_command = {
        .name = "end",
        .kind = COMMAND_BROKER,
        .max_operands = 1,
        .execute = send_command,
        .help = "[OPTION...] SCOPE\n\nEnd SCOPE and close its sessions. It is not an error if SCOPE does not "
                "exist.\n",
        .examples = "  mcpool end run-7\n",
};

const struct command_spec restart_command = {
        .name = "restart",
        .kind = COMMAND_BROKER,
        .max_operands = 1,
        .execute = send_command,
        .help = "[OPTION...] NAME\n\n"
                "Restart the servers of each pool whose name or id, as `mcpool status` shows it, is NAME.\n",
        .examples = "  mcpool restart server-memory\n",
};

const struct command_spec reload_command = {
        .name = "reload",
        .kind = COMMAND_BROKER,
        .execute = send_command,
        .help = "[OPTION...]\n\nReload the broker's config file. If the file is invalid, nothing changes.\n",
        .examples = "  mcpool reload\n",
};

const struct command_spec stop_command = {
        .name = "stop",
        .kind = COMMAND_BROKER,
        .execute = execute_stop,
        .help = "[OPTION...]\n\n"
                "Wait up to --drain-timeout for the calls in flight, stop every server, and wait until the\n"
                "broker exits. Hosts stay connected, and their next message starts a new broker.\n",
        .examples = "  mcpool stop\n",
};
