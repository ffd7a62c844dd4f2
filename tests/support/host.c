#include "tests/support/host.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "common/shim_link.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

constexpr size_t READ_SIZE = 64 * KIB;

static struct host *host_new(const char *script, const int input[2], const int output[2]) {
        struct host *host = track_allocation(malloc(sizeof(*host)));

        *host = (struct host){ .pid = process_start_on(input[0], output[1], script),
                               .input = input[1],
                               .output = output[0],
                               .unread = track_allocation(json_object_new_array()) };
        close(input[0]);
        close(output[1]);
        CHECK_SYSCALL(fcntl(host->input, F_SETFL, O_NONBLOCK) == 0);
        return host;
}

struct host *host_start_script(const char *script, ...) {
        const char *text = FORMAT_ARGUMENTS(script);
        int input[2], output[2];

        CHECK_SYSCALL(pipe2(input, O_CLOEXEC) == 0 && pipe2(output, O_CLOEXEC) == 0);
        return host_new(text, input, output);
}

struct host *host_start_on_sockets(const char *script) {
        int input[2], output[2];

        CHECK_SYSCALL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, input) == 0);
        CHECK_SYSCALL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, output) == 0);
        return host_new(script, input, output);
}

struct host *host_start(const char *arguments, ...) {
        return host_start_script("exec mcpool run %s", FORMAT_ARGUMENTS(arguments));
}

struct host *host_connect_script(const char *script, ...) {
        struct host *host = host_start_script("%s", FORMAT_ARGUMENTS(script));

        get_json_value(host_initialize(host, "{}"), "/result");
        return host;
}

struct host *host_connect(const char *arguments, ...) {
        return host_connect_script("exec mcpool run %s", FORMAT_ARGUMENTS(arguments));
}

int host_start_initialize(struct host *host, const char *capabilities) {
        return host_request(host, "initialize",
                            "{'protocolVersion':'2025-11-25','capabilities':%s,"
                            "'clientInfo':{'name':'test','version':'1'}}",
                            capabilities);
}

json_object *host_initialize(struct host *host, const char *capabilities) {
        json_object *response = host_wait_for_response(host, host_start_initialize(host, capabilities));

        if (has_json_value(response, "/result"))
                host_send(host, INITIALIZED_LINE);
        return response;
}

void host_use_modern_protocol(struct host *host, const char *capabilities) {
        host->meta = format_string("'io.modelcontextprotocol/protocolVersion':'2026-07-28',"
                                   "'io.modelcontextprotocol/clientCapabilities':%s",
                                   capabilities);
}

static void read_messages(struct host *host) {
        struct buffer *pending = &host->partial_line;
        char *cursor = buffer_reserve(pending, READ_SIZE), *line = pending->data, *end;
        ssize_t size;

        CHECK_SYSCALL(cursor);
        size = read(host->output, cursor, READ_SIZE);
        CHECK_SYSCALL(size >= 0 || errno == ECONNRESET);
        host->is_at_eof = size <= 0;
        pending->size += (size_t)MAX(size, 0);
        while ((end = memchr(cursor, '\n', (size_t)(pending->data + pending->size - cursor)))) {
                *end = '\0';
                CHECK_SYSCALL(json_object_array_add(host->unread, json_object_get(parse_json(line))) == 0);
                line = cursor = end + 1;
        }
        buffer_drop(pending, (size_t)(line - pending->data));
}

/*
 * Waits until output is readable, and reads it, or, if `is_writing`, until the input is writable. Returns
 * false at `deadline`.
 */
static bool poll_streams(struct host *host, bool is_writing, uint64_t deadline) {
        struct pollfd fds[] = { { .fd = host->is_at_eof ? -1 : host->output, .events = POLLIN },
                                { .fd = is_writing ? host->input : -1, .events = POLLOUT } };
        uint64_t now = get_monotonic_time();
        int ready_count =
                poll(fds, ARRAY_SIZE(fds), deadline > now ? (int)((deadline - now) / MILLISECOND) : 0);

        CHECK_SYSCALL(ready_count >= 0 || errno == EINTR);
        if (fds[0].revents)
                read_messages(host);
        return ready_count != 0;
}

[[noreturn]] static void fail_wait(struct host *host, const char *description) {
        fail_test("%s while waiting for %s\nunread: %.1500s\nstderr: %s",
                  host->is_at_eof ? "EOF" : "timed out", description, get_json_source(host->unread),
                  process_read_stderr(host->pid));
}

void host_write(struct host *host, struct span bytes) {
        sighandler_t old_sigpipe_handler = signal(SIGPIPE, SIG_IGN);

        while (bytes.size > 0) {
                ssize_t size = write(host->input, bytes.data, bytes.size);

                if (size >= 0)
                        bytes = span_skip(bytes, (size_t)size);
                else if (errno != EAGAIN)
                        break; /* the process has exited, which the next read reports */
                else if (!poll_streams(host, true, get_monotonic_time() + WAIT_TIMEOUT))
                        fail_wait(host, "the input to become writable");
        }
        signal(SIGPIPE, old_sigpipe_handler);
}

void host_send(struct host *host, const char *message, ...) {
        host_write(host,
                   span_from_string(replace_single_quotes(format_string("%s\n", FORMAT_ARGUMENTS(message)))));
}

int host_request(struct host *host, const char *method, const char *params, ...) {
        const char *text = FORMAT_ARGUMENTS(params);

        if (host->meta)
                text = format_string("{'_meta':{%s}%s%s", host->meta, text[1] == '}' ? "" : ",", text + 1);
        host_send(host, "{'jsonrpc':'2.0','id':%d,'method':'%s','params':%s}", ++host->last_id, method, text);
        return host->last_id;
}

int host_start_call(struct host *host, const char *tool, const char *arguments, ...) {
        return host_request(host, "tools/call", "{'name':'%s','arguments':%s}", tool,
                            FORMAT_ARGUMENTS(arguments));
}

void host_cancel(struct host *host, int id) {
        host_send(host, "{'jsonrpc':'2.0','method':'notifications/cancelled','params':{'requestId':%d}}", id);
}

void host_respond(struct host *host, json_object *request, const char *result) {
        host_send(host, "{'jsonrpc':'2.0','id':%s,'result':%s}",
                  get_json_source(get_json_value(request, "/id")), result);
}

/*
 * Returns the index of the first unread message with `method` or, if that is nullptr, of the response to
 * `id`. Returns -1 if there is none.
 */
static ssize_t find_unread(struct host *host, const char *method, int id) {
        for (size_t i = 0; i < json_object_array_length(host->unread); i++) {
                json_object *message = json_object_array_get_idx(host->unread, i), *message_id = nullptr,
                            *message_method;

                json_object_object_get_ex(message, "id", &message_id);
                if (json_object_object_get_ex(message, "method", &message_method)) {
                        if (method && strcmp(json_object_get_string(message_method), method) == 0)
                                return (ssize_t)i;
                } else if (!method && json_object_is_type(message_id, json_type_int) &&
                           json_object_get_int64(message_id) == id) {
                        return (ssize_t)i;
                }
        }
        return -1;
}

static json_object *dequeue_unread(struct host *host, size_t index) {
        json_object *message = json_object_array_get_idx(host->unread, index);

        json_object_array_del_idx(host->unread, index, 1);
        return message;
}

static json_object *wait_for_message(struct host *host, const char *method, int id) {
        uint64_t deadline = get_monotonic_time() + WAIT_TIMEOUT;
        ssize_t index;

        while ((index = find_unread(host, method, id)) < 0)
                if (host->is_at_eof || !poll_streams(host, false, deadline))
                        fail_wait(host, method ? method : format_string("the response to request %d", id));
        return dequeue_unread(host, (size_t)index);
}

json_object *host_wait_for_response(struct host *host, int id) {
        return wait_for_message(host, nullptr, id);
}

json_object *host_wait_for_method(struct host *host, const char *method) {
        return wait_for_message(host, method, 0);
}

json_object *host_read_message(struct host *host) {
        while (json_object_array_length(host->unread) == 0) {
                if (host->is_at_eof)
                        return nullptr;
                if (!poll_streams(host, false, get_monotonic_time() + WAIT_TIMEOUT))
                        fail_wait(host, "a message");
        }
        return dequeue_unread(host, 0);
}

size_t host_count_unread(struct host *host) {
        while (poll_streams(host, false, 0))
                continue;
        return json_object_array_length(host->unread);
}

bool host_has_response(struct host *host, int id) {
        return host_count_unread(host) > 0 && find_unread(host, nullptr, id) >= 0;
}

json_object *host_request_and_wait(struct host *host, const char *method, const char *params, ...) {
        return host_wait_for_response(host, host_request(host, method, "%s", FORMAT_ARGUMENTS(params)));
}

json_object *host_call(struct host *host, const char *tool, const char *arguments, ...) {
        return host_wait_for_response(host, host_start_call(host, tool, "%s", FORMAT_ARGUMENTS(arguments)));
}

pid_t host_get_server_pid(struct host *host) {
        return get_response_number(host_call(host, "get_pid", "{}"));
}

json_object *host_call_once(const char *arguments, const char *tool) {
        struct host *host = host_connect("%s", arguments);
        json_object *response = host_call(host, tool, "{}");

        ASSERT_EQUAL(host_finish(host), 0);
        return response;
}

void host_close_input(struct host *host) {
        host->input = fd_close(host->input);
}

void host_close_output(struct host *host) {
        host->output = fd_close(host->output);
        host->is_at_eof = true;
}

int host_finish(struct host *host) {
        host_close_input(host);
        while (!host->is_at_eof)
                if (!poll_streams(host, false, get_monotonic_time() + WAIT_TIMEOUT))
                        fail_wait(host, "EOF");
        host_close_output(host);
        return process_wait(host->pid);
}

void host_kill(struct host *host) {
        process_signal(host->pid, SIGKILL);
        process_wait(host->pid);
}

void host_wait_until_input_is_read(const struct host *host) {
        int unread_size = 1;

        WAIT_UNTIL(ioctl(host->input, FIONREAD, &unread_size) == 0 && unread_size == 0);
}

void host_wait_until_broker_buffers_are_empty(const struct host *host) {
        const char *ledger =
                run_and_get_stdout("for fd in /proc/%d/fd/*; do "
                                   "case $(readlink $fd) in *mcpool-ledger*) printf %%s $fd ;; esac; done",
                                   host->pid);
        CLEANUP(fd_closep) int fd = open(ledger, O_RDONLY | O_CLOEXEC);
        uint32_t flags;

        host_wait_until_input_is_read(host);
        WAIT_UNTIL(pread(fd, &flags, sizeof(flags), SHIM_LEDGER_FLAGS_OFFSET) == sizeof(flags) &&
                   !(flags & SHIM_LEDGER_BUSY));
}
