#pragma once

#include "tests/support/process.h"

/*
 * Controls fixtures/http_mock.mjs: a legacy HTTP server with sessions, unless it has --modern or
 * --sessionless. A request's NAME is its JSON-RPC method with each slash replaced by a dot, or GET or DELETE.
 * The server logs "got NAME PATH HEADERS BODY", "ran TOOL in SESSION", "opened SESSION", "deleted SESSION"
 * and "disconnected". It reads these files:
 *
 *   hold.NAME   requests with this name block while the file exists
 *   token       the bearer token that every request must have
 *   go          completes calls of the tool `hold`
 *   param       the name of the header that the tool `routed` requires for its argument
 */
struct http_mock {
        pid_t pid;
        int port;
        const char *url;
};

struct http_mock http_mock_start(const char *flags);
void http_mock_restart(struct http_mock *mock);

/*
 * Makes the server respond to later requests named `request_name` with `response`, a JSON object with status,
 * headers and body, unless their path ends in a slash. nullptr restores the default.
 */
void http_mock_set_response(const struct http_mock *mock, const char *request_name, const char *response);

const char *http_mock_read_log(const struct http_mock *mock);
int http_mock_count(const struct http_mock *mock, const char *part);
