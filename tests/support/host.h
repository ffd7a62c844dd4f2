#pragma once

#include <sys/types.h>

#include "common/buffer.h"
#include "tests/support/assertions.h"

/* Message literals, to be passed through replace_single_quotes(). */
#define INITIALIZE_LINE                                                                                      \
        "{'jsonrpc':'2.0','id':0,'method':'initialize','params':{'protocolVersion':'2025-11-25',"            \
        "'capabilities':{},'clientInfo':{'name':'test','version':'1'}}}"
#define INITIALIZED_LINE "{'jsonrpc':'2.0','method':'notifications/initialized'}"
#define CALL_LINE(id, tool, arguments)                                                                       \
        "{'jsonrpc':'2.0','id':" id ",'method':'tools/call','params':{'name':'" tool                         \
        "','arguments':" arguments "}}"

/*
 * An MCP host: it starts a command and exchanges lines of JSON with it. In JSON arguments, each ' is replaced
 * by ". Messages that arrive while the host waits for a different one are queued in `unread`.
 */
struct host {
        pid_t pid;
        int input; /* the host's ends of the command's stdin and stdout */
        int output;
        int last_id;
        const char *meta; /* members for each request's _meta, or nullptr */
        bool is_at_eof;
        struct buffer partial_line;
        json_object *unread; /* a JSON array */
};

/* `arguments` is the shell text after "mcpool run", such as "--mode reuse -- mock_server". */
struct host *host_start(const char *arguments, ...) PRINTF_LIKE(1);
struct host *host_connect(const char *arguments, ...) PRINTF_LIKE(1); /* also initializes */

/* The same for any script, such as "cd a && TOKEN=x exec mcpool run -- ./server", or a direct server. */
struct host *host_start_script(const char *script, ...) PRINTF_LIKE(1);
struct host *host_connect_script(const char *script, ...) PRINTF_LIKE(1);
struct host *host_start_on_sockets(const char *script); /* uses socket pairs, as Node.js hosts do */

int host_start_initialize(struct host *host, const char *capabilities); /* returns the request's id */
/* Sends initialize and, if it succeeds, notifications/initialized. Returns the response. */
json_object *host_initialize(struct host *host, const char *capabilities);
/* Adds the modern era's _meta members to all later requests. */
void host_use_modern_protocol(struct host *host, const char *capabilities);

/* Sending. The functions that return an int return the request's id. */
void host_write(struct host *host, struct span bytes); /* writes `bytes` unchanged */
void host_send(struct host *host, const char *message, ...) PRINTF_LIKE(2);
int host_request(struct host *host, const char *method, const char *params, ...) PRINTF_LIKE(3);
int host_start_call(struct host *host, const char *tool, const char *arguments, ...) PRINTF_LIKE(3);
void host_cancel(struct host *host, int id);
void host_respond(struct host *host, json_object *request, const char *result);

/* Receiving. get_json_source() gives a message's exact line. */
json_object *host_wait_for_response(struct host *host, int id);
json_object *host_wait_for_method(struct host *host, const char *method); /* a request or notification */
json_object *host_read_message(struct host *host);                        /* nullptr at EOF */
bool host_has_response(struct host *host, int id);                        /* these two do not block */
size_t host_count_unread(struct host *host);

/* These send a request and wait for its response. */
json_object *host_request_and_wait(struct host *host, const char *method, const char *params, ...)
        PRINTF_LIKE(3);
json_object *host_call(struct host *host, const char *tool, const char *arguments, ...) PRINTF_LIKE(3);
pid_t host_get_server_pid(struct host *host); /* calls mock_server's get_pid */

/* Runs host_connect(), a call of `tool` without arguments, and host_finish(). Returns the response. */
json_object *host_call_once(const char *arguments, const char *tool);

void host_close_input(struct host *host);
void host_close_output(struct host *host);
/* Closes the input and reads to EOF. Returns the exit status. */
int host_finish(struct host *host);
/* Sends SIGKILL. The pipes stay open, as if a child process had inherited them. */
void host_kill(struct host *host);

void host_wait_until_input_is_read(const struct host *host);

/*
 * Waits until the broker buffers no bytes of the host's dedicated session. Killing the broker before that
 * loses the session.
 */
void host_wait_until_broker_buffers_are_empty(const struct host *host);
