#include "bench/load/transport.h"
#include "bench/wire/envelope.h"

#define PROGRESS_TOKEN "7"
#define MODERN_META                                                                                          \
        "\"io.modelcontextprotocol/protocolVersion\":\"" MODERN_PROTOCOL_VERSION "\","                       \
        "\"io.modelcontextprotocol/clientCapabilities\":{}"
#define INITIALIZE_MEMBERS                                                                                   \
        "\"protocolVersion\":\"" LEGACY_PROTOCOL_VERSION "\",\"capabilities\":{},"                           \
        "\"clientInfo\":{\"name\":\"bench\",\"version\":\"1\"}"

static const struct transport *get_transport(const struct client *client) {
        static const struct transport *const transports[] = {
                [TRANSPORT_DIRECT] = &stdio_transport,
                [TRANSPORT_SHIM] = &stdio_transport,
                [TRANSPORT_LIBRARY] = &library_transport,
                [TRANSPORT_HTTP] = &http_transport,
        };

        return transports[client->target.transport_type];
}

void client_open(struct client *client, const struct target *target) {
        static uint32_t opened_count;

        *client = (struct client){
                .target = *target,
                .input.fd = -1,
                .output_fd = -1,
                .number = ++opened_count,
                .workload = WORKLOAD_COUNT,
        };
        get_transport(client)->open(client);
}

void client_close(struct client *client) {
        get_transport(client)->close(client);
        client_release(client);
}

void client_release(struct client *client) {
        client->output_fd = fd_close(client->output_fd);
        stream_deinit(&client->input);
        http_message_deinit(&client->response);
        buffer_deinit(&client->prefix);
        buffer_deinit(&client->params);
}

/* Requests */

void client_write_prefix(const struct client *client, const struct outgoing_message *message,
                         struct buffer *out) {
        char id[32] = "";

        if (message->is_request)
                snprintf(id, sizeof(id), "\"id\":%u,", client->request_count);
        buffer_append(out, SPAN(JSONRPC_PREFIX));
        buffer_append(out, span_from_string(id));
        buffer_append(out, SPAN("\"method\":\""));
        buffer_append(out, span_from_string(message->method));
        buffer_append(out, SPAN("\",\"params\":"));
}

static void end_params(const struct client *client, struct buffer *params, bool requests_progress) {
        bool is_modern = client->target.is_modern && !get_transport(client)->performs_handshake;

        if (is_modern || requests_progress)
                buffer_printf(params, "%s\"_meta\":{%s%s%s}", params->size > 1 ? "," : "",
                              is_modern ? MODERN_META : "", is_modern && requests_progress ? "," : "",
                              requests_progress ? "\"progressToken\":" PROGRESS_TOKEN : "");
        buffer_append(params, SPAN("}"));
        buffer_to_string(params); /* the library requires a null-terminated string */
}

static void send_request(struct client *client, struct outgoing_message message, bool is_workload_request) {
        INVARIANT(!client->is_waiting);
        message.is_request = true;
        client->request_count++;
        client->progress_count = 0;
        client->is_waiting = true;
        client->is_workload_request = is_workload_request;
        client->sent_at = get_monotonic_time();
        get_transport(client)->send(client, &message);
}

void client_send(struct client *client, const char *method, const char *members) {
        CLEANUP(buffer_deinit) struct buffer params = {};

        buffer_printf(&params, "{%s", members);
        end_params(client, &params, false);
        send_request(client,
                     (struct outgoing_message){ .method = method, .params = get_span_or_fail(&params) },
                     false);
}

static void prepare_workload(struct client *client, enum workload workload) {
        struct buffer *params = &client->params;
        size_t marker_offset = 0;

        buffer_assign(params, SPAN("{"));
        if (workload_get_tool(workload)) {
                buffer_printf(params, "\"name\":\"%s\",\"arguments\":" CONTENT_START,
                              workload_get_tool(workload));
                marker_offset = params->size;
                buffer_printf(params, "%0*x", STAMP_SIZE, 0);
                buffer_append(params,
                              workload_get_payload(workload == WORKLOAD_FILE ? WORKLOAD_SMALL : workload));
                buffer_append(params, SPAN(CONTENT_END));
        }
        end_params(client, params, workload == WORKLOAD_PROGRESS);
        get_span_or_fail(params);
        client->workload = workload;
        client->marker_field = marker_offset ? params->data + marker_offset : nullptr;
}

static void write_marker(char *marker_field, uint64_t value) {
        for (int i = STAMP_SIZE - 1; i >= 0; i--, value >>= 4)
                marker_field[i] = "0123456789abcdef"[value & 0xf];
}

static void send_workload(struct client *client, enum workload workload, bool can_block) {
        const char *tool = workload_get_tool(workload);

        if (client->workload != workload)
                prepare_workload(client, workload);
        if (client->marker_field)
                write_marker(client->marker_field, (uint64_t)client->number << 32 | client->request_count);

        struct outgoing_message message = {
                .method = tool ? "tools/call" : "tools/list",
                .tool = tool,
                .params = buffer_to_span(&client->params),
                .can_block = can_block,
        };
        send_request(client, message, true);
}

void client_send_workload(struct client *client, enum workload workload) {
        send_workload(client, workload, false);
}

/* Responses */

[[noreturn]] static void fail_on_message(const struct client *client, const char *description,
                                         struct span text) {
        struct buffer excerpt = {};

        buffer_append_printable(&excerpt, (struct span){ text.data, MIN(text.size, 400) });
        fail("request %u of client %u got %s: %s", client->request_count, client->number, description,
             buffer_to_string(&excerpt));
}

static bool is_number_equal(struct span text, unsigned expected) {
        return text.size && strtoul(text.data, nullptr, 10) == expected;
}

static void check_workload(const struct client *client, struct span result) {
        struct span marker =
                client->marker_field ? (struct span){ client->marker_field, STAMP_SIZE } : SPAN("\"tools\":");

        if (!span_starts_with(find_text_after(result, marker), workload_get_payload(client->workload)))
                fail_on_message(client, "the wrong content", result);
        if (client->workload == WORKLOAD_PROGRESS && client->progress_count != WORKLOAD_PROGRESS_STEPS)
                fail_on_message(client, "its result before all of its progress", result);
}

static void complete_request(struct client *client, struct span result) {
        if (!client->is_waiting)
                fail_on_message(client, "a duplicate response", result);
        client->is_waiting = false;
        if (client->is_workload_request)
                check_workload(client, result);
        else if (memmem(result.data, result.size, "\"isError\":true", strlen("\"isError\":true")))
                fail_on_message(client, "a tool error", result);
}

void client_handle_result(struct client *client, struct span result) {
        client->responded_at = get_monotonic_time();
        complete_request(client, result);
}

/* Ignores notifications other than progress: real servers also send list changes and log messages. */
void client_handle_notification(struct client *client, struct span params) {
        struct envelope envelope = envelope_parse(params);
        struct span step = ENVELOPE_GET(&envelope, "progress");

        if (step.size && !(is_number_equal(step, ++client->progress_count) &&
                           span_equal(ENVELOPE_GET(&envelope, "progressToken"), SPAN(PROGRESS_TOKEN))))
                fail_on_message(client, "a progress notification with an unexpected step or token", params);
}

void client_handle_message(struct client *client, struct span message) {
        uint64_t now = get_monotonic_time();
        struct envelope envelope = envelope_parse(message);
        struct span id = ENVELOPE_GET(&envelope, "id"),
                    result = find_text_after(message, SPAN("\"result\":"));

        if (!id.size) {
                client_handle_notification(client, message);
                return;
        }
        if (!result.size)
                fail_on_message(client, "no result", message);
        if (!is_number_equal(id, client->request_count))
                fail_on_message(client, "the wrong id", message);
        client->responded_at = now;
        complete_request(client, result);
}

int client_get_fd(const struct client *client) {
        return get_transport(client)->get_fd ? get_transport(client)->get_fd(client) : client->input.fd;
}

bool client_receive(struct client *client) {
        bool was_waiting = client->is_waiting;

        get_transport(client)->receive(client);
        return was_waiting && !client->is_waiting;
}

void client_wait_for_response(struct client *client) {
        while (client->is_waiting)
                client_receive(client);
}

/* Handshakes and blocking calls */

static bool needs_handshake(const struct client *client) {
        return !client->target.is_modern && !get_transport(client)->performs_handshake;
}

void client_begin_handshake(struct client *client) {
        if (needs_handshake(client))
                client_send(client, "initialize", INITIALIZE_MEMBERS);
}

void client_finish_handshake(struct client *client) {
        const struct outgoing_message initialized = { .method = "notifications/initialized",
                                                      .params = SPAN("{}") };

        client_wait_for_response(client);
        if (needs_handshake(client))
                get_transport(client)->send(client, &initialized);
}

void client_connect(struct client *client, const struct target *target) {
        client_open(client, target);
        client_begin_handshake(client);
        client_finish_handshake(client);
}

double client_call(struct client *client, enum workload workload) {
        send_workload(client, workload, true);
        client_wait_for_response(client);
        return (double)(client->responded_at - client->sent_at);
}

double client_measure_first_result(struct client *client, const struct target *target) {
        uint64_t start = get_monotonic_time();

        client_connect(client, target);
        client_call(client, WORKLOAD_SMALL);
        return (double)(client->responded_at - start);
}
