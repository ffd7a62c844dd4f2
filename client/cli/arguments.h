#pragma once

#include "client/cli/cli.h"
#include "client/lib/target.h"
#include "common/endpoint.h"

/* The command line parser. Each command describes its syntax in a struct command_spec. */

struct parsed_arguments {
        const struct command_spec *command;
        bool has_flag; /* the command's `flag` was given */
        char **operands;
        size_t operand_count;
        const char *socket_path;      /* nullptr for the default */
        struct endpoint endpoint;     /* COMMAND_BROKER only */
        struct mcpool_target *target; /* of a TARGET, with no process context yet; the caller frees it */
        bool has_protocol;
};

struct command_spec {
        char name[8];
        enum : uint8_t {
                COMMAND_LOCAL,
                COMMAND_BROKER,     /* takes --socket */
                COMMAND_SHIM,       /* also a TARGET and the pool options */
                COMMAND_MCP_CLIENT, /* also --protocol */
        } kind;
        size_t max_operands;
        const char *flag; /* the name of one more option, which takes no value; or nullptr */
        char short_flag;
        int (*execute)(const struct parsed_arguments *arguments); /* returns the exit status */

        const char *help; /* the usage line, from after the command's name, and the description */
        const char *flag_help;
        const char *examples;
};

extern const struct command_spec run_command, call_command, tools_command, wrap_command, unwrap_command,
        status_command, top_command, logs_command, metrics_command, doctor_command, end_command,
        restart_command, reload_command, stop_command;

/* Returns STATUS_CONTINUE, or an exit status after printing help or an error. argv[0] is the command. */
[[nodiscard]] int arguments_parse(struct parsed_arguments *arguments, const struct command_spec *command,
                                  int argc, char **argv);

/* Resolves the target, after target_inherit(). Returns 0, or an exit status after printing an error. */
[[nodiscard]] int arguments_resolve_target(const struct parsed_arguments *arguments);
