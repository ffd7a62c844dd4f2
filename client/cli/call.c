/* `mcpool call` and `mcpool tools`, which check out a lease, send their requests and exit. */

#include <sys/pidfd.h>

#include "client/cli/arguments.h"
#include "client/cli/segment_map.h"
#include "client/lib/connection.h"
#include "common/deadline.h"
#include "common/json.h"
#include "common/keeper.h"
#include "common/tools_list.h"

constexpr int MAX_PAGES = 10000;

struct client {
        const struct parsed_arguments *arguments;
        struct mcpool *pool;
        struct mcpool_lease *lease;
};

/* Returns a pidfd of the server that this process has checked out, or -1. */
static int open_server_pidfd(const char *socket_path) {
        CLEANUP(snapshot_deinit) struct snapshot snapshot = {};

        if (!segment_read_snapshot(&snapshot, socket_path))
                return -1;
        for (uint32_t i = 1; i < snapshot.sessions_end; i++) {
                const struct shared_session *session = &snapshot.sessions[i];
                uint32_t owner = state_word_get_owner(session->record.state_word);

                if (session->pid && owner < snapshot.clients_end &&
                    snapshot.clients[owner].pid == (uint32_t)getpid())
                        return pidfd_open((pid_t)session->pid, 0);
        }
        return -1;
}

/* A dedicated server may save state at EOF, which the next command must see. Its keeper bounds the wait. */
static void client_deinit(struct client *client) {
        const struct spec *spec = client->arguments->target->spec;
        bool is_dedicated = client->lease && options_is_dedicated(&spec->options) && spec->executable;
        CLEANUP(fd_closep) int server = is_dedicated ? open_server_pidfd(client->arguments->socket_path) : -1;

        mcpool_return(client->lease);
        if (server >= 0)
                deadline_wait(server, POLLIN, get_monotonic_time() + 3 * KEEPER_GRACE_PERIOD);
        mcpool_disconnect(client->pool);
}

static bool is_modern_only_error(int code) {
        return code == ERROR_BAD_VERSION || code == ERROR_METHOD_NOT_FOUND || code == ERROR_INVALID_PARAMS ||
               code == ERROR_INVALID_REQUEST;
}

/* The broker applies --call-timeout to calls. This applies it to the handshake, which could also hang. */
static int checkout_lease(struct client *client) {
        const struct options *options = &client->arguments->target->spec->options;
        uint64_t timeout_ms = time_add_saturating(options->call_timeout, options->wait_timeout) / MILLISECOND;

        return mcpool_checkout(&client->lease, client->pool, client->arguments->target, nullptr,
                               timeout_ms < INT_MAX ? (int)timeout_ms : MCPOOL_FOREVER);
}

/* Returns 0 or an exit status. Without --protocol, retries in the modern era if `initialize` is rejected. */
static int client_open(struct client *client) {
        const struct parsed_arguments *arguments = client->arguments;
        int r = target_inherit(arguments->target);
        int status = r < 0 ? cli_fail_library(r) : arguments_resolve_target(arguments);

        if (status)
                return status;

        struct connect_options options = { .can_start_broker = true,
                                           .needs_configured_broker = arguments->target->spec->server,
                                           .check_confinement = true };
        r = connection_open(&client->pool, arguments->socket_path, options) ?: checkout_lease(client);
        if (r == MCPOOL_E_REPLY && !arguments->has_protocol && is_modern_only_error(mcpool_error_code())) {
                CLEANUP(freep) char *initialize_error = strdup(mcpool_error());

                r = mcpool_target_set_protocol(arguments->target, MCPOOL_PROTOCOL_MODERN, nullptr)
                            ?: checkout_lease(client);
                if (r < 0 && initialize_error)
                        cli_warn("the server rejected initialize: %s", initialize_error);
        }
        return r < 0 ? cli_fail_library(r) : 0;
}

/* Validates the JSON before any server is started. Returns 0 or an exit status. */
static int read_tool_arguments(const char *operand, struct buffer *storage, const char **out) {
        bool is_stdin = !strcmp(operand, "-");
        int r = is_stdin ? buffer_read_fd(storage, STDIN_FILENO, LIMIT_MESSAGE_BYTES) : 0;

        if (r == -EFBIG)
                return cli_fail(EXIT_USAGE, "the arguments exceed %zu MiB", LIMIT_MESSAGE_BYTES / MIB);
        if (r < 0)
                return cli_fail(EXIT_FAILURE, "cannot read stdin: %s", strerror(-r));

        struct span text = span_skip_bom(is_stdin ? (struct span){ buffer_to_string(storage), storage->size }
                                                  : span_from_string(operand));
        *out = span_trim(text).data;
        return validate_json_object("arguments", text) < 0 ? cli_fail_library(MCPOOL_E_INVALID) : 0;
}

static int execute_call(const struct parsed_arguments *arguments) {
        CLEANUP(client_deinit) struct client client = { .arguments = arguments };
        CLEANUP(buffer_deinit) struct buffer storage = {};
        const char *operand = arguments->operand_count > 1 ? arguments->operands[1] : "{}", *json = nullptr;
        struct mcpool_reply reply;

        if (arguments->operand_count == 0)
                return cli_fail(EXIT_USAGE, "missing operand TOOL; see 'mcpool call --help'");

        int status = read_tool_arguments(operand, &storage, &json) ?: client_open(&client);
        if (status)
                return status;

        int r = mcpool_call_tool(client.lease, arguments->operands[0], json, MCPOOL_FOREVER, &reply);
        if (r < 0)
                return cli_fail_library(r);

        struct span result = { reply.json, reply.size };
        return cli_print(result) || cli_print(SPAN("\n")) ||
               span_equal(json_get(result, "isError"), SPAN("true"));
}

static void append_first_line(struct buffer *out, struct span string) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        json_decode_string(&text, string);

        const char *line = buffer_to_string(&text);
        line += strspn(line, " \t\r\n");
        buffer_append_printable(out, (struct span){ line, strcspn(line, "\r\n") });
}

static void append_tools(struct buffer *out, struct span page, bool is_json) {
        struct json_cursor cursor = json_enter(json_get(page, "tools"));
        const size_t name_width = 28;
        struct span tool;

        while (json_next_element(&cursor, &tool)) {
                struct span description = json_get(tool, "description");
                size_t start = out->size;

                if (is_json) {
                        buffer_append(out, out->size ? SPAN(",") : SPAN_NONE);
                        buffer_append(out, tool);
                        continue;
                }
                append_first_line(out, json_get(tool, "name"));
                if (json_is_string(description)) {
                        buffer_printf(out, "%*s  ", (int)(name_width - MIN(out->size - start, name_width)),
                                      "");
                        append_first_line(out, description);
                }
                buffer_append(out, SPAN("\n"));
        }
}

/* Requests are validated strictly, so invalid UTF-8 in `cursor` becomes U+FFFD, as in the TypeScript SDK. */
static void append_cursor_params(struct buffer *params, struct span cursor) {
        CLEANUP(buffer_deinit) struct buffer decoded = {};
        CLEANUP(buffer_deinit) struct buffer encoded = {};

        if (json_validate(cursor, nullptr)) {
                json_decode_string(&decoded, cursor);
                json_encode_string(&encoded, buffer_to_span(&decoded));
                cursor = buffer_to_span(&encoded);
        }
        tools_list_append_params(params, SPAN_NONE, cursor);
        params->failed |= decoded.failed || encoded.failed;
}

static int collect_tools(struct client *client, struct buffer *out) {
        CLEANUP(buffer_deinit) struct buffer params = {};
        struct mcpool_reply reply;

        for (int page_count = 0; page_count < MAX_PAGES && out->size <= LIMIT_MESSAGE_BYTES; page_count++) {
                int r = mcpool_call(client->lease, "tools/list",
                                    page_count ? buffer_to_string(&params) : nullptr, MCPOOL_FOREVER, &reply);
                if (r < 0)
                        return cli_fail_library(r);

                struct span page = { reply.json, reply.size }, cursor = tools_list_get_next_cursor(page);
                append_tools(out, page, client->arguments->has_flag);
                if (cursor.size == 0)
                        return out->failed ? cli_fail(EXIT_FAILURE, "out of memory") : 0;
                buffer_clear(&params);
                append_cursor_params(&params, cursor);
        }
        return cli_fail(EXIT_FAILURE, "tools/list exceeds the limit of %d pages or %zu MiB", MAX_PAGES,
                        LIMIT_MESSAGE_BYTES / MIB);
}

static int execute_tools(const struct parsed_arguments *arguments) {
        CLEANUP(client_deinit) struct client client = { .arguments = arguments };
        CLEANUP(buffer_deinit) struct buffer list = {};
        int status = client_open(&client) ?: collect_tools(&client, &list);

        if (status || !arguments->has_flag)
                return status ?: cli_print(buffer_to_span(&list));
        return cli_print(SPAN("{\"tools\":[")) || cli_print(buffer_to_span(&list)) || cli_print(SPAN("]}\n"));
}

const struct command_spec call_command = {
        .name = "call",
        .kind = COMMAND_MCP_CLIENT,
        .max_operands = 2,
        .flag = "json",
        .execute = execute_call,
        .help = "[OPTION...] TOOL [JSON] TARGET\n\n"
                "Call TOOL and print its result as JSON. JSON is the object of arguments, or - to read that\n"
                "from stdin. The exit status is 1 if the result has \"isError\": true.\n",
        .flag_help = "  --json          no effect; the output is always JSON\n",
        .examples = "  mcpool call --mode reuse echo '{\"message\":\"hi\"}' -- mcp-server-everything\n"
                    "  mcpool call --scope run-7 search - --server docs <query.json\n",
};

const struct command_spec tools_command = {
        .name = "tools",
        .kind = COMMAND_MCP_CLIENT,
        .flag = "json",
        .execute = execute_tools,
        .help = "[OPTION...] TARGET\n\nList the name of each tool and the first line of its description.\n",
        .flag_help = "  --json          print the complete tool definitions as JSON\n",
        .examples = "  mcpool tools -- npx -y @modelcontextprotocol/server-memory\n"
                    "  mcpool tools --json --url https://example.com/mcp\n",
};
