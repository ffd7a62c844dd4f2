#include "tests/e2e/scripted_server.h"

#include <sys/socket.h>

const char *const all_modes[] = { "private", "reuse", "shared", "serial", nullptr };
/* With a scope, a private session is pooled. */
const char *const pooled_modes[] = { "private --scope run", "reuse", "shared", "serial", nullptr };

static int listener;

void scripted_server_listen(void) {
        listener = bind_unix_socket("scripted_server.socket", SOCK_STREAM);
}

void scripted_server_open(void) {
        sandbox_open_with_daemon();
        scripted_server_listen();
}

struct host *scripted_server_accept(void) {
        struct host *server = track_allocation(malloc(sizeof(*server)));
        struct ucred peer;
        socklen_t size = sizeof(peer);
        int fd;

        WAIT_UNTIL((fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0);
        CHECK_SYSCALL(getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0);
        *server = (struct host){ .pid = peer.pid,
                                 .input = fd,
                                 .output = fd,
                                 .unread = track_allocation(json_object_new_array()) };
        return server;
}

json_object *scripted_server_complete_handshake(struct host *server, const char *capabilities) {
        json_object *request = expect_method(server, "initialize");

        host_respond(server, request,
                     format_string("{'protocolVersion':'%s','capabilities':%s,"
                                   "'serverInfo':{'name':'scripted_server','version':'1'}}",
                                   get_json_string(request, "/params/protocolVersion"), capabilities));
        expect_method(server, "notifications/initialized");
        return request;
}

struct host *host_start_handshake(const char *capabilities, const char *arguments, ...) {
        struct host *host = host_start("%s", FORMAT_ARGUMENTS(arguments));

        host_start_initialize(host, capabilities);
        host_send(host, "{'jsonrpc':'2.0','method':'notifications/initialized'}");
        return host;
}

struct host *host_connect_scripted(struct host **server, const char *capabilities, const char *options) {
        struct host *host = host_start_handshake(capabilities, "%s -- " SCRIPTED_SERVER, options);

        if (!*server) {
                *server = scripted_server_accept();
                scripted_server_complete_handshake(*server, SCRIPTED_SERVER_CAPABILITIES);
        }
        get_json_value(expect_response(host, 1), "/result/serverInfo");
        assert_no_pending_messages(host, *server);
        return host;
}

struct host *host_start_modern(const char *arguments, ...) {
        struct host *host = host_start("%s", FORMAT_ARGUMENTS(arguments));

        host_use_modern_protocol(host, "{'elicitation':{}}");
        return host;
}

void host_initialize_with_root(struct host *host, const char *uri) {
        get_json_value(host_initialize(host, "{'roots':{}}"), "/result");
        serve_request(host, "roots/list", format_string("{'roots':[{'uri':'%s'}]}", uri));
}

static json_object *read_next_message(struct host *peer, const char *description) {
        json_object *message = host_read_message(peer);

        if (!message)
                fail_test("expected %s, received EOF", description);
        return message;
}

json_object *expect_method(struct host *peer, const char *method) {
        json_object *message = read_next_message(peer, method);

        if (!has_json_value(message, "/method") || strcmp(get_json_string(message, "/method"), method) != 0)
                fail_test("expected %s, received %s", method, get_json_source(message));
        return message;
}

json_object *expect_response(struct host *peer, int id) {
        json_object *message = read_next_message(peer, "a response");

        if (has_json_value(message, "/method") ||
            strcmp(get_message_id(message), format_string("%d", id)) != 0)
                fail_test("expected the response to request %d, received %s", id, get_json_source(message));
        return message;
}

json_object *serve_request(struct host *peer, const char *method, const char *result) {
        json_object *request = expect_method(peer, method);

        host_respond(peer, request, result);
        return request;
}

void send_notification(struct host *peer, const char *method, const char *params, ...) {
        host_send(peer, "{'jsonrpc':'2.0','method':'notifications/%s','params':%s}", method,
                  FORMAT_ARGUMENTS(params));
}

json_object *exchange_request(struct host *host, struct host *server, const char *method, const char *params,
                              const char *result) {
        int id = host_request(host, method, "%s", params);
        json_object *response;

        serve_request(server, method, result);
        response = expect_response(host, id);
        get_json_value(response, "/result");
        return response;
}

void assert_no_pending_messages(struct host *host, struct host *server) {
        exchange_request(host, server, "tools/call", "{'name':'barrier'}", NO_CONTENT);
}

const char *get_message_id(json_object *message) {
        return get_json_source(get_json_value(message, "/id"));
}
