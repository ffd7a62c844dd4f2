#include "bench/load/client.h"

static const char *const option_names[] = { "mode", "tenant", "spares", "park-after" };

static const char *get_option_value(const struct target *target, size_t index) {
        const char *values[] = { target->mode, target->tenant, target->spares, target->park_after };

        static_assert(ARRAY_SIZE(values) == ARRAY_SIZE(option_names),
                      "values and option_names differ in length");
        return values[index];
}

static const char *format_target_url(const struct target *target) {
        return format_string("http://127.0.0.1:%u/mcp", target->port);
}

struct command target_get_server_command(const struct target *target) {
        return target->server.arguments[0] ? target->server : get_echo_command(target->is_modern);
}

struct command target_build_command(const struct target *target, const char *subcommand,
                                    struct command operands) {
        struct command command =
                COMMAND(get_build_path("mcpool"), subcommand, "--socket", target->broker->socket);

        for (size_t i = 0; i < ARRAY_SIZE(option_names); i++)
                if (get_option_value(target, i))
                        command_append(&command, COMMAND(format_string("--%s", option_names[i]),
                                                         get_option_value(target, i)));
        command_append(&command, operands);
        if (target->port) {
                command_append(&command, COMMAND("--url", format_target_url(target)));
        } else {
                command_append(&command, COMMAND("--"));
                command_append(&command, target_get_server_command(target));
        }
        return command;
}

int check_status(int status) {
        if (status < 0)
                fail("libmcpool: %s", mcpool_error());
        return status;
}

struct mcpool_target *target_create_for_library(const struct target *target) {
        struct command server = target_get_server_command(target);
        struct mcpool_target *library_target;

        check_status(target->port ? mcpool_target_url(&library_target, format_target_url(target))
                                  : mcpool_target_command(&library_target, server.arguments));
        for (size_t i = 0; i < ARRAY_SIZE(option_names); i++)
                if (get_option_value(target, i))
                        check_status(mcpool_target_set(library_target, option_names[i],
                                                       get_option_value(target, i)));
        if (target->is_modern)
                check_status(mcpool_target_set_protocol(library_target, MCPOOL_PROTOCOL_MODERN, nullptr));
        return library_target;
}
