/* `mcpool run`: selects the pooled shim, the dedicated shim, or running the server without a broker. */

#include "client/cli/arguments.h"
#include "client/cli/dedicated/shim.h"
#include "client/cli/recursion_guard.h"

/* Whether no option requires a broker. */
static bool can_run_directly(const struct spec *spec) {
        const struct options *options = &spec->options;

        return spec->arguments.count && options->mode == MODE_PRIVATE && !options->scope &&
               !options->on_stop && !options->max && options->call_timeout == TIMEOUT_INFINITE;
}

static bool is_dedicated(const struct spec *spec) {
        return spec->arguments.count && options_is_dedicated(&spec->options);
}

static bool has_terminal(void) {
        return isatty(STDIN_FILENO) || isatty(STDOUT_FILENO);
}

/* Prints `reason` unless it is nullptr. A pipe cannot replace a terminal, so with one this uses exec. */
static int run_without_broker(struct spec *spec, const char *reason) {
        const char *command = spec->arguments.items[0];

        string_list_deinit(&spec->environment);
        if (string_list_add_all(&spec->environment, environ) < 0)
                return cli_fail(EXIT_FAILURE, "out of memory");

        int status = has_terminal() ? recursion_guard_mark(spec) : recursion_guard_check(spec, nullptr);
        if (status)
                return status;
        if (reason)
                cli_warn("running the server directly, without the pool: %s", reason);
        if (!has_terminal())
                return shim_run_standalone(spec);
        execvpe(command, spec->arguments.items, spec->environment.items);
        return cli_fail_exec(command, errno);
}

/* A dedicated server can inherit even a deleted working directory; its spec only needs a name for it. */
static int inherit_context(struct mcpool_target *target) {
        int r = target_inherit(target);
        char name[32];

        if (r == MCPOOL_OK || target->spec->directory || !is_dedicated(target->spec))
                return r;
        snprintf(name, sizeof(name), "/proc/%d/cwd", getpid());
        return spec_inherit_as(target->spec, name) < 0 ? r : MCPOOL_OK;
}

/* After a timeout, the broker may already have read from stdin, so the server cannot run directly. */
static int handle_failure(struct spec *spec, int status) {
        if (!can_run_directly(spec) || status == MCPOOL_E_INVALID || status == MCPOOL_E_TIMEOUT)
                return cli_fail_library(status);
        return run_without_broker(spec, mcpool_error());
}

static int execute_run(const struct parsed_arguments *arguments) {
        struct spec *spec = arguments->target->spec;
        int r = inherit_context(arguments->target);

        if (r != MCPOOL_OK)
                return handle_failure(spec, r);

        int status = arguments_resolve_target(arguments);
        if (status)
                return status;
        if (is_dedicated(spec) && can_run_directly(spec) && has_terminal())
                return run_without_broker(spec, nullptr);

        struct shim shim;
        r = shim_init(&shim, arguments->target, arguments->socket_path);
        if (r == MCPOOL_OK)
                r = is_dedicated(spec) ? shim_run_dedicated(&shim, can_run_directly(spec), &status)
                                       : shim_run_pooled(&shim, &status);
        shim_deinit(&shim);
        return r == MCPOOL_OK ? status : handle_failure(spec, r);
}

const struct command_spec run_command = {
        .name = "run",
        .kind = COMMAND_SHIM,
        .execute = execute_run,
        .help = "[OPTION...] TARGET\n\n"
                "Serve the MCP server TARGET on stdin and stdout, and start a broker if none is running. If "
                "no\n"
                "broker is usable and no option requires one, print the reason and run the server "
                "directly.\n",
        .examples = "  mcpool run -- npx -y @modelcontextprotocol/server-memory\n"
                    "  mcpool run --spares 2 -- uvx some-server\n"
                    "  mcpool run --scope run-7 --tenant acme -- ./server\n"
                    "  mcpool run --mode shared --url https://example.com/mcp --header \"Authorization: "
                    "Bearer $TOKEN\"\n",
};
