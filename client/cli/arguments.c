#include "client/cli/arguments.h"

#include <getopt.h>
#include <locale.h>

#include "client/cli/recursion_guard.h"
#include "client/lib/error.h"

/* Results of getopt_long(). That of a pool option is KEY_FIRST_POOL_OPTION plus its enum pool_option. */
constexpr int KEY_OPERAND = 1;
constexpr int KEY_HELP = 'h';
enum {
        KEY_FLAG = 0x100,
        KEY_SOCKET,
        KEY_URL,
        KEY_HEADER,
        KEY_SERVER,
        KEY_PROTOCOL,
        KEY_FIRST_POOL_OPTION,
};

constexpr size_t MAX_LONG_OPTIONS =
        KEY_FIRST_POOL_OPTION - KEY_FLAG + OPTION_COUNT + 2; /* with --help and the terminator */

static const char target_help[] =
        "\n"
        "TARGET is one of:\n"
        "  -- COMMAND [ARG...]        a stdio server\n"
        "  --url URL                  an HTTP server, with any of:\n"
        "    --header 'Name: value'     send this header with each request; repeatable\n"
        "    --header-command COMMAND   get more headers, such as a rotating token, from COMMAND\n"
        "    --ca-file FILE             trust the CA certificates in FILE\n"
        "    --keep-remote-sessions     do not send DELETE when a session closes\n"
        "  --server NAME              a server in the broker's config file\n"
        "\n"
        "Pool options, with defaults in parentheses (TIME is 500ms, 30s, 5m, 2h, seconds, or none):\n"
        "  --mode MODE            private: the session serves only this client (default)\n"
        "                         reuse: one client at a time; the session returns to the pool\n"
        "                         shared: many clients, with concurrent calls\n"
        "                         serial: many clients, one process, one call at a time\n"
        "  --tenant TEXT          never share a session with clients of another tenant\n"
        "  --scope ID             keep one private session across connections\n"
        "  --scope-owner PID      end the scope when process PID exits\n"
        "  --max N                maximum number of sessions (reuse: 64; shared and serial: 1)\n"
        "  --spares N             number of processes to start in advance (0)\n"
        "  --idle-timeout TIME    close a session that has had no client for TIME (5m)\n"
        "  --wait-timeout TIME    maximum wait for a session when the pool is full (30s)\n"
        "  --call-timeout TIME    cancel a call after TIME (none)\n"
        "  --drain-timeout TIME   maximum wait for a cancelled call to finish (5s)\n"
        "  --max-lifetime TIME    close an idle session that is older than TIME (1h)\n"
        "  --park-after TIME      stop a stateless private server that has only been listed (none)\n"
        "  --eager                disable --park-after\n"
        "  --keep-env NAME        pass a per-terminal variable to the server; repeatable\n"
        "  --keep-detached        never terminate descendants in another process session\n"
        "  --on-stop COMMAND      run COMMAND after each session has closed\n";

static int print_help(const struct command_spec *command) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        buffer_printf(&text, "Usage: mcpool %s %s%s\nOptions:\n%s", command->name, command->help,
                      command->kind >= COMMAND_SHIM ? target_help : "", command->flag_help ?: "");
        if (command->kind == COMMAND_MCP_CLIENT)
                buffer_printf(&text, "  --protocol DATE the MCP revision (default: " MCPOOL_PROTOCOL_LEGACY
                                     ", then " MCPOOL_PROTOCOL_MODERN " if that is rejected)\n");
        if (command->kind >= COMMAND_BROKER)
                buffer_printf(&text, "  --socket PATH   the broker's socket (default: $MCPOOL_SOCKET, or "
                                     "/tmp/mcpool-UID/socket)\n");
        buffer_printf(&text, "  -h, --help      show this help\n\nExamples:\n%s", command->examples);
        return cli_print_buffer(&text);
}

static void list_long_options(struct option *out, const struct command_spec *command) {
        *out++ = (struct option){ "help", no_argument, nullptr, KEY_HELP };
        if (command->flag)
                *out++ = (struct option){ command->flag, no_argument, nullptr, KEY_FLAG };
        if (command->kind >= COMMAND_BROKER)
                *out++ = (struct option){ "socket", required_argument, nullptr, KEY_SOCKET };
        if (command->kind == COMMAND_MCP_CLIENT)
                *out++ = (struct option){ "protocol", required_argument, nullptr, KEY_PROTOCOL };
        if (command->kind < COMMAND_SHIM)
                return;
        *out++ = (struct option){ "url", required_argument, nullptr, KEY_URL };
        *out++ = (struct option){ "header", required_argument, nullptr, KEY_HEADER };
        *out++ = (struct option){ "server", required_argument, nullptr, KEY_SERVER };
        for (int option = 0; option < OPTION_COUNT; option++)
                *out++ = (struct option){ option_get_name(option),
                                          option_is_flag(option) ? optional_argument : required_argument,
                                          nullptr, KEY_FIRST_POOL_OPTION + option };
}

static int set_target_name(char **field, const char *value) {
        if (*field)
                return error_set(MCPOOL_E_INVALID, "give only one TARGET");
        *field = strdup(value);
        return *field ? MCPOOL_OK : error_set_system(ENOMEM, "copy an argument");
}

/* Returns an enum mcpool_status. */
static int apply_target_option(struct mcpool_target *target, int key, const char *value) {
        if (key == KEY_URL || key == KEY_SERVER)
                return set_target_name(key == KEY_URL ? &target->spec->url : &target->spec->server, value);
        if (key == KEY_HEADER)
                return mcpool_target_add_header(target, value);
        if (key == KEY_PROTOCOL)
                return mcpool_target_set_protocol(target, value, nullptr);
        return mcpool_target_set(target, option_get_name(key - KEY_FIRST_POOL_OPTION), value);
}

/* Parses up to "--". The operands are collected at the start of argv, which getopt_long() has passed. */
static int parse_options(struct parsed_arguments *arguments, int argc, char **argv) {
        const struct command_spec *command = arguments->command;
        struct option long_options[MAX_LONG_OPTIONS] = {};
        const char short_options[] = { '-', ':', KEY_HELP, command->short_flag, '\0' };
        int r = command->kind >= COMMAND_SHIM ? target_new(&arguments->target) : MCPOOL_OK;

        list_long_options(long_options, command);
        while (r == MCPOOL_OK) {
                const char *argument = argv[optind];
                int key = getopt_long(argc, argv, short_options, long_options, nullptr);

                if (key == -1)
                        return STATUS_CONTINUE;
                if (key == KEY_HELP)
                        return print_help(command);
                if (key == '?')
                        return cli_fail_usage(command->name, "unknown option", argument);
                if (key == ':' || (arguments->target && optarg && !strcmp(optarg, "--")))
                        return cli_fail_usage(command->name, "no value for", argument);
                if (key == KEY_OPERAND && arguments->target &&
                    arguments->operand_count == command->max_operands)
                        return cli_fail(EXIT_USAGE,
                                        "too many arguments; a server's command goes after \"--\", and a "
                                        "value with spaces needs quotes; see 'mcpool %s --help'",
                                        command->name);
                arguments->has_protocol |= key == KEY_PROTOCOL;
                if (key == KEY_OPERAND)
                        arguments->operands[arguments->operand_count++] = optarg;
                else if (key == KEY_FLAG || key == command->short_flag)
                        arguments->has_flag = true;
                else if (key == KEY_SOCKET)
                        arguments->socket_path = optarg;
                else if (arguments->target)
                        r = apply_target_option(arguments->target, key, optarg ?: "true");
        }
        return cli_fail_library(r);
}

static int parse_server_command(struct spec *spec, const char *command_name, char **server_argv) {
        int target_count = !!spec->url + !!spec->server + !!server_argv[0];

        if (target_count != 1)
                return cli_fail(
                        EXIT_USAGE,
                        "give %s TARGET: -- COMMAND, --url URL or --server NAME; see 'mcpool %s --help'",
                        target_count ? "only one" : "a", command_name);
        if (string_list_add_all(&spec->arguments, server_argv) < 0)
                return cli_fail(EXIT_FAILURE, "out of memory");
        return STATUS_CONTINUE;
}

int arguments_parse(struct parsed_arguments *arguments, const struct command_spec *command, int argc,
                    char **argv) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        *arguments = (struct parsed_arguments){ .command = command, .operands = argv + 1 };

        int status = parse_options(arguments, argc, argv);
        if (status != STATUS_CONTINUE)
                return status;
        if (arguments->target)
                return parse_server_command(arguments->target->spec, command->name, argv + optind);
        while (optind < argc)
                arguments->operands[arguments->operand_count++] = argv[optind++];
        if (arguments->operand_count > command->max_operands)
                return cli_fail_usage(command->name, "unexpected argument",
                                      arguments->operands[command->max_operands]);
        if (command->kind == COMMAND_LOCAL)
                return STATUS_CONTINUE;
        setlocale(LC_CTYPE, ""); /* for wcwidth() */

        int r = endpoint_init(&arguments->endpoint, arguments->socket_path, &error_message);
        return r < 0 ? cli_fail_monitor(r, &error_message) : STATUS_CONTINUE;
}

int arguments_resolve_target(const struct parsed_arguments *arguments) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct spec *spec = arguments->target->spec;
        int r = spec_resolve(spec, &error_message);

        if (r < 0 && spec->arguments.count)
                return cli_fail(r == -ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "%s",
                                buffer_to_string(&error_message));
        if (r < 0 || spec_check(spec, &error_message) < 0)
                return cli_fail(EXIT_USAGE, "%s", buffer_to_string(&error_message));
        target_mark_resolved(arguments->target);
        return recursion_guard_check(spec, arguments->socket_path);
}
