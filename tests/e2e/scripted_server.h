#pragma once

#include "tests/support/support.h"

/*
 * Servers whose messages the test reads and writes itself, where the order and the bytes on both sides
 * matter. A scripted server is represented by a struct host, which receives requests and sends responses.
 */

#define SCRIPTED_SERVER_SUITE(name) TestSuite(name, .init = scripted_server_open, .fini = sandbox_close)
#define SCRIPTED_SERVER "scripted_server scripted_server.socket" /* the command */

#define SCRIPTED_SERVER_CAPABILITIES                                                                         \
        "{'tools':{'listChanged':true},'resources':{'subscribe':true},'logging':{}}"
#define ELICITATION_CAPABILITY "{'elicitation':{}}"
#define NO_CONTENT "{'content':[]}"
/* In the messages of a listen. */
#define SUBSCRIPTION_META "'_meta':{'io.modelcontextprotocol/subscriptionId':%s}"
#define SUBSCRIPTION_ID_POINTER "/_meta/io.modelcontextprotocol~1subscriptionId"

extern const char *const all_modes[];    /* ends with nullptr */
extern const char *const pooled_modes[]; /* the same, for the modes with pooled sessions */

void scripted_server_open(void);           /* opens a sandbox with a daemon, and listens */
void scripted_server_listen(void);         /* for a test that starts its own daemon */
struct host *scripted_server_accept(void); /* waits for the next scripted server to start */

/* Responds to initialize and waits for notifications/initialized. Returns the initialize request. */
json_object *scripted_server_complete_handshake(struct host *server, const char *capabilities);

/* Starts a host that sends initialize and notifications/initialized without waiting for the response. */
struct host *host_start_handshake(const char *capabilities, const char *arguments, ...) PRINTF_LIKE(2);

/*
 * Connects a legacy host and makes one call. If `*server` is nullptr, accepts a new scripted server and
 * stores it there. Otherwise the host must share `*server`.
 */
struct host *host_connect_scripted(struct host **server, const char *capabilities, const char *options);

/* Starts a host of revision 2026-07-28, which has sent no message yet. */
struct host *host_start_modern(const char *arguments, ...) PRINTF_LIKE(1);

/* Initializes with the roots capability, and responds to roots/list with `uri`. */
void host_initialize_with_root(struct host *host, const char *uri);

/* `peer` is a host or a scripted server. Its next message must be the expected one. */
json_object *expect_method(struct host *peer, const char *method);
json_object *expect_response(struct host *peer, int id);
/* Responds to the next message, which must be a request with `method`, and returns that request. */
json_object *serve_request(struct host *peer, const char *method, const char *result);
void send_notification(struct host *peer, const char *method, const char *params, ...) PRINTF_LIKE(3);

/*
 * Sends a request from `host` to `server`, and `result` back. Returns the response. Fails if either receives
 * another message first.
 */
json_object *exchange_request(struct host *host, struct host *server, const char *method, const char *params,
                              const char *result);
void assert_no_pending_messages(struct host *host, struct host *server);

const char *get_message_id(json_object *message); /* as JSON */

#define ASSERT_LINE(message, ...)                                                                            \
        ASSERT_TEXT(get_json_source(message), replace_single_quotes(format_string(__VA_ARGS__)))

/* The duration of a check that a message is not sent. */
constexpr uint64_t NEGATIVE_CHECK_DURATION = 200 * MILLISECOND;
#define ASSERT_NO_MESSAGE(peer) ASSERT_HOLDS_FOR(host_count_unread(peer) == 0, NEGATIVE_CHECK_DURATION)
