/* The entry point of `mcpool`: selects a command, parses its arguments and executes it. */

#include "client/cli/arguments.h"

static const char help[] =
        "Usage: mcpool COMMAND [ARGUMENT...]\n"
        "\n"
        "A connection pool for MCP servers. To use it, prefix a server's command with `mcpool run --`.\n"
        "\n"
        "Commands:\n"
        "  run       serve an MCP server on stdin and stdout\n"
        "  call      call one tool and print its result\n"
        "  tools     list a server's tools\n"
        "  wrap      add `mcpool run --` to the servers in a host's config file\n"
        "  unwrap    remove `mcpool run --` from a host's config file\n"
        "  status    show the pools and their sessions\n"
        "  top       show the status, refreshed every second\n"
        "  logs      show the broker's events and the servers' stderr\n"
        "  metrics   print Prometheus metrics\n"
        "  doctor    check the installation and the broker\n"
        "  end       end a scope\n"
        "  restart   restart the servers of a pool\n"
        "  reload    reload the broker's config file\n"
        "  stop      stop the broker\n"
        "\n"
        "Options:\n"
        "  -h, --help   show this help; `mcpool COMMAND --help` shows the help for COMMAND\n"
        "  --version    show the version\n"
        "\n"
        "Examples:\n"
        "  mcpool run -- npx -y @modelcontextprotocol/server-memory\n"
        "  mcpool call --mode reuse echo '{\"message\":\"hi\"}' -- mcp-server-everything\n"
        "  mcpool wrap ~/.cursor/mcp.json\n"
        "\n"
        "Exit status: 0 success, 1 failure, 2 usage error, 69 no usable broker,\n"
        "126 the server's command cannot be executed, 127 it was not found.\n"
        "With a dedicated server, `mcpool run` exits with that server's status.\n";

static const struct command_spec *const commands[] = {
        &run_command,    &call_command,    &tools_command,  &wrap_command,    &unwrap_command,
        &status_command, &top_command,     &logs_command,   &metrics_command, &doctor_command,
        &end_command,    &restart_command, &reload_command, &stop_command,
};

/* Opens /dev/null on each closed standard stream, so that no later descriptor gets its number. */
static bool open_standard_streams(void) {
        struct pollfd streams[] = { { .fd = 0 }, { .fd = 1 }, { .fd = 2 } };

        poll(streams, ARRAY_SIZE(streams), 0);
        for (size_t i = 0; i < ARRAY_SIZE(streams); i++)
                if (streams[i].revents & POLLNVAL && open("/dev/null", O_RDWR) < 0)
                        return false;
        return true;
}

static int execute_command(const struct command_spec *command, int argc, char **argv) {
        struct parsed_arguments arguments;
        int status = arguments_parse(&arguments, command, argc, argv);

        if (status == STATUS_CONTINUE)
                status = command->execute(&arguments);
        mcpool_target_free(arguments.target);
        return status;
}

int main(int argc, char **argv) {
        if (!open_standard_streams())
                return EXIT_FAILURE;
        if (argc < 2) {
                fputs(help, stderr);
                return EXIT_USAGE;
        }
        process_title_init(argv[argc - 1]);

        bool is_help = !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help");
        if (is_help && argc == 2)
                return cli_print(span_from_string(help));
        if (!strcmp(argv[1], "--version"))
                return cli_print(SPAN("mcpool " MCPOOL_VERSION "\n"));
        if (is_help) {
                argv[1] = argv[2];
                argv[2] = (char *)"--help";
        }
        for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
                if (!strcmp(argv[1], commands[i]->name))
                        return execute_command(commands[i], argc - 1, argv + 1);
        return cli_fail_usage("", argv[1][0] == '-' ? "expected a command before" : "unknown command",
                              argv[1]);
}
