/* Parking: a private server that holds no state is stopped while its host stays connected. */

#include "tests/e2e/scripted_server.h"

#define SHORT_PARK_OPTIONS "--park-after 100ms"
#define TOOLS "{'tools':[{'name':'old','weight':1.10}]}"
#define NEW_TOOLS "{'tools':[{'name':'new'}]}"
#define MODERN_TOOLS "{'tools':[{'name':'%s'}],'resultType':'complete','ttlMs':%d,'cacheScope':'%s'}"
constexpr int ONE_HOUR_MS = 3600000;
constexpr uint64_t STARTUP_WINDOW = 3 * SECOND; /* unsolicited messages within it do not prevent parking */

static struct host *server;
static json_object *first_handshake;

/* The broker can sample a server only after its keeper has reported its pid, or that of its wrapper shell. */
static bool is_server_registered(void) {
        return get_session_state(server->pid) != SESSION_FREE ||
               get_session_state(process_get_parent(server->pid)) != SESSION_FREE;
}

/*
 * Returns a host with tools/list in flight, which prevents parking until the test responds to it. For the
 * same reason, these tests send requests before they respond to earlier ones.
 */
static struct host *start_listing(const char *capabilities, const char *arguments,
                                  const char *server_capabilities) {
        struct host *host = host_start_handshake(capabilities, "%s", arguments);

        host_request(host, "tools/list", "{}");
        server = scripted_server_accept();
        WAIT_UNTIL(is_server_registered());
        first_handshake = scripted_server_complete_handshake(server, server_capabilities);
        expect_response(host, 1);
        return host;
}

static void wait_until_parked(void) {
        cr_assert_null(host_read_message(server), "the server received a message instead of EOF");
        WAIT_UNTIL_EXITED(server->pid);
}

static struct host *start_parked(const char *capabilities) {
        struct host *host = start_listing(capabilities, SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER,
                                          SCRIPTED_SERVER_CAPABILITIES);

        serve_request(server, "tools/list", TOOLS);
        expect_response(host, 2);
        wait_until_parked();
        return host;
}

static json_object *accept_unparked_server(void) {
        server = scripted_server_accept();
        return scripted_server_complete_handshake(server, SCRIPTED_SERVER_CAPABILITIES);
}

/* An unparked server receives the host's call and the broker's tools/list in either order. */
static void serve_call_and_list(const char *tools) {
        host_respond(server, host_wait_for_method(server, "tools/list"), tools);
        serve_request(server, "tools/call", NO_CONTENT);
}

/* The control is a host that connects later and is parked: `server` would have been parked before it. */
static void assert_never_parks(void) {
        host_connect(SHORT_PARK_OPTIONS " -- mock_server");
        WAIT_UNTIL(mock_log_count("exited") == 1);
        ASSERT_HOLDS_FOR(process_is_alive(server->pid), 3 * NEGATIVE_CHECK_DURATION);
}

static void assert_lists_and_never_parks(const char *arguments, const char *server_capabilities) {
        start_listing("{}", arguments, server_capabilities);
        serve_request(server, "tools/list", TOOLS);
        assert_never_parks();
}

static struct host *start_parked_modern(int ttl) {
        struct host *host = host_start_modern(SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER);

        host_request(host, "tools/list", "{}");
        server = scripted_server_accept();
        serve_request(server, "tools/list", format_string(MODERN_TOOLS, "old", ttl, "private"));
        expect_response(host, 1);
        wait_until_parked();
        return host;
}

static json_object *acknowledge_listen(void) {
        json_object *listen = expect_method(server, "subscriptions/listen");

        send_notification(server, "subscriptions/acknowledged", "{" SUBSCRIPTION_META "}",
                          get_message_id(listen));
        return listen;
}

SCRIPTED_SERVER_SUITE(parking);

Test(parking, ping_and_cached_list_do_not_unpark) {
        struct host *host = start_parked("{}");

        ASSERT_TEXT(get_json_string(host_request_and_wait(host, "ping", "{}"), "/result"), "{}");
        host_send(host, "{'jsonrpc':'2.0','id':'again','method':'tools/list'}");
        ASSERT_LINE(host_read_message(host), "{'jsonrpc':'2.0','id':'again','result':" TOOLS "}");
        ASSERT_EQUAL(host_finish(host), 0);
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(parking, pings_do_not_prevent_parking) {
        struct host *host = host_connect("--park-after 300ms -- mock_server");

        WAIT_UNTIL(has_json_value(host_request_and_wait(host, "ping", "{}"), "/result") &&
                   mock_log_count("exited") == 1);
}

Test(parking, list_pages_are_cached_by_cursor) {
        struct host *host =
                start_listing("{}", SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER, SCRIPTED_SERVER_CAPABILITIES);

        host_request(host, "tools/list", "{'cursor':''}");
        json_object *first = expect_method(server, "tools/list"),
                    *second = expect_method(server, "tools/list");
        host_respond(server, first, "{'tools':[],'nextCursor':''}");
        host_respond(server, second, TOOLS);
        wait_until_parked();

        ASSERT_TEXT(get_json_string(host_request_and_wait(host, "tools/list", "{'cursor':''}"),
                                    "/result/tools/0/name"),
                    "old");
        ASSERT_TEXT(get_json_string(host_request_and_wait(host, "tools/list", "{}"), "/result/nextCursor"),
                    "");
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(parking, uncached_list_unparks_server_until_next_timeout) {
        struct host *host = host_connect(SHORT_PARK_OPTIONS " -- mock_server");

        WAIT_UNTIL(mock_log_count("exited") == 1);
        ASSERT_TEXT(get_json_string(host_request_and_wait(host, "tools/list", "{}"), "/result/tools/0/name"),
                    "get_pid");
        WAIT_UNTIL(mock_log_count("exited") == 2);
}

Test(parking, list_changed_invalidates_cached_list) {
        struct host *host =
                start_listing("{}", SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER, SCRIPTED_SERVER_CAPABILITIES);

        host_request(host, "prompts/list", "{}");
        serve_request(server, "tools/list", TOOLS);
        send_notification(server, "tools/list_changed", "{}");
        serve_request(server, "prompts/list", "{'prompts':[]}");
        host_wait_for_method(host, "notifications/tools/list_changed");
        wait_until_parked();

        int id = host_request(host, "tools/list", "{}");
        accept_unparked_server();
        while (!host_has_response(host, id))
                if (host_count_unread(server) > 0)
                        host_respond(server, host_read_message(server), NEW_TOOLS);
        ASSERT_TEXT(get_json_string(host_wait_for_response(host, id), "/result/tools/0/name"), "new");
}

Test(parking, unpark_replays_handshake_and_log_level_before_call) {
        struct host *host = start_listing("{'sampling':{'x':1}}", SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER,
                                          SCRIPTED_SERVER_CAPABILITIES);

        host_request(host, "logging/setLevel", "{'level':'error'}");
        json_object *list = expect_method(server, "tools/list");
        serve_request(server, "logging/setLevel", "{}");
        host_respond(server, list, TOOLS);
        host_wait_for_response(host, 2);
        host_wait_for_response(host, 3);
        wait_until_parked();

        int id = host_start_call(host, "t", "{}");
        ASSERT_TEXT(get_json_string(accept_unparked_server(), "/params"),
                    get_json_string(first_handshake, "/params"));
        ASSERT_TEXT(get_json_string(serve_request(server, "logging/setLevel", "{}"), "/params/level"),
                    "error");
        serve_call_and_list(TOOLS);
        expect_response(host, id);
        assert_no_pending_messages(host, server);
        ASSERT_EQUAL(COUNTER(unpark_count), 1);
}

Test(parking, log_level_set_while_parked_is_sent_on_unpark) {
        struct host *host = host_connect(SHORT_PARK_OPTIONS " -- mock_server");

        WAIT_UNTIL(mock_log_count("exited") == 1);
        get_json_value(host_request_and_wait(host, "logging/setLevel", "{'level':'alert'}"), "/result");
        ASSERT_EQUAL(mock_log_count_for_server(host_get_server_pid(host), "\"alert\""), 1);
}

Test(parking, host_is_notified_when_list_differs_after_unpark) {
        struct host *host = start_parked("{}");
        int id = host_start_call(host, "t", "{}");

        accept_unparked_server();
        serve_call_and_list(NEW_TOOLS);
        host_wait_for_response(host, id);
        expect_method(host, "notifications/tools/list_changed");
        ASSERT_TEXT(get_json_string(exchange_request(host, server, "tools/list", "{}", NEW_TOOLS),
                                    "/result/tools/0/name"),
                    "new");
}

Test(parking, first_call_after_unpark_waits_for_roots_delay) {
        struct host *host = start_parked("{'roots':{}}");

        host_start_call(host, "t", "{}");
        server = scripted_server_accept();
        uint64_t initialized_at = get_monotonic_time();
        scripted_server_complete_handshake(server, SCRIPTED_SERVER_CAPABILITIES);
        int id = host_request(server, "roots/list", "{}");

        serve_request(host, "roots/list", "{'roots':[{'uri':'file:///a'}]}");
        ASSERT_TEXT(get_json_string(host_wait_for_response(server, id), "/result/roots/0/uri"), "file:///a");
        host_wait_for_method(server, "tools/call");
        cr_assert_geq(get_monotonic_time() - initialized_at, 250 * MILLISECOND);
}

Test(parking, calls_queued_during_unpark_keep_order_and_can_be_cancelled) {
        file_touch("go");

        struct host *host = host_connect(SHORT_PARK_OPTIONS " -- mock_server --start-after go");
        WAIT_UNTIL(mock_log_count("exited") == 1);
        CHECK_SYSCALL(unlink("go") == 0);
        int first = host_start_call(host, "counter", "{}");
        host_cancel(host, host_start_call(host, "get_pid", "{'after':'never'}"));
        int second = host_start_call(host, "counter", "{}");
        host_wait_until_input_is_read(host);
        file_touch("go");

        ASSERT_EQUAL(get_response_number(expect_response(host, first)), 1);
        ASSERT_EQUAL(get_response_number(expect_response(host, second)), 2);
        ASSERT_EQUAL(host_finish(host), 0);
        cr_assert_null(host_read_message(host));
}

Test(parking, failed_unpark_fails_only_its_call) {
        struct host *host = host_connect(SHORT_PARK_OPTIONS " -- mock_server --fail-while broken");

        WAIT_UNTIL(mock_log_count("exited") == 1);
        file_touch("broken");
        json_object *response = host_call(host, "counter", "{}");
        ASSERT_ERROR(response, ERROR_START_FAILED);
        ASSERT_CONTAINS(get_error_message(response), "simulated start failure");

        CHECK_SYSCALL(unlink("broken") == 0);
        ASSERT_EQUAL(get_response_number(host_call(host, "counter", "{}")), 1);
}

Test(parking, startup_notifications_and_empty_experimental_allow_parking) {
        start_listing("{}", SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER, "{'experimental':{ }}");
        send_notification(server, "message", "{'level':'info','data':'starting'}");
        send_notification(server, "tools/list_changed", "{}");
        serve_request(server, "tools/list", TOOLS);
        wait_until_parked();
}

Test(parking, is_prevented_by_tool_call) {
        struct host *host =
                start_listing("{}", SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER, SCRIPTED_SERVER_CAPABILITIES);
        json_object *list = expect_method(server, "tools/list");

        assert_no_pending_messages(host, server);
        host_respond(server, list, TOOLS);
        assert_never_parks();
}

Test(parking, is_prevented_by_in_flight_list) {
        start_listing("{}", SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER, SCRIPTED_SERVER_CAPABILITIES);
        assert_never_parks();
}

Test(parking, is_prevented_by_resource_subscription) {
        struct host *host =
                start_listing("{}", SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER, SCRIPTED_SERVER_CAPABILITIES);
        json_object *list = expect_method(server, "tools/list");

        exchange_request(host, server, "resources/subscribe", "{'uri':'test://note'}", "{}");
        host_respond(server, list, TOOLS);
        assert_never_parks();
}

Test(parking, is_prevented_by_listen_for_resources) {
        host_request(host_start_modern(SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER), "subscriptions/listen",
                     "{'notifications':{'resourceSubscriptions':['test://note']}}");
        server = scripted_server_accept();
        acknowledge_listen();
        assert_never_parks();
}

Test(parking, is_prevented_by_eager_option) {
        assert_lists_and_never_parks(SHORT_PARK_OPTIONS " --eager -- " SCRIPTED_SERVER,
                                     SCRIPTED_SERVER_CAPABILITIES);
}

Test(parking, is_prevented_by_experimental_capabilities) {
        assert_lists_and_never_parks(SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER,
                                     "{'experimental':{'x/channel':{}}}");
}

Test(parking, is_prevented_by_child_with_listening_socket) {
        assert_lists_and_never_parks(SHORT_PARK_OPTIONS " -- sh -c '" SCRIPTED_SERVER " listen; exit'",
                                     SCRIPTED_SERVER_CAPABILITIES);
}

/* With 1 s between two samples, 2% of a CPU counts as busy. A shorter interval requires a larger share. */
Test(parking, is_prevented_by_child_using_cpu) {
        assert_lists_and_never_parks("--park-after 2s -- sh -c '" SCRIPTED_SERVER " spin; exit'",
                                     SCRIPTED_SERVER_CAPABILITIES);
        ASSERT_HOLDS_FOR(process_is_alive(server->pid), 2 * SECOND);
}

Test(parking, is_prevented_by_unsolicited_message_after_startup) {
        start_listing("{}", SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER, SCRIPTED_SERVER_CAPABILITIES);
        ASSERT_HOLDS_FOR(process_is_alive(server->pid), STARTUP_WINDOW + NEGATIVE_CHECK_DURATION);
        send_notification(server, "x-mail/arrived", "{}");
        serve_request(server, "tools/list", TOOLS);
        assert_never_parks();
}

Test(parking, modern_list_is_cached_until_ttl) {
        struct host *host = start_parked_modern(ONE_HOUR_MS);
        json_object *response = host_request_and_wait(host, "tools/list", "{}");

        ASSERT_TEXT(get_json_string(response, "/result/tools/0/name"), "old");
        ASSERT_EQUAL(COUNTER(start_count), 1);
}

Test(parking, modern_list_is_fetched_again_after_ttl) {
        struct host *host = start_parked_modern(50);
        int id = host_request(host, "tools/list", "{}");

        server = scripted_server_accept();
        while (!host_has_response(host, id))
                if (host_count_unread(server) > 0)
                        serve_request(server, "tools/list",
                                      format_string(MODERN_TOOLS, "new", 50, "private"));
        ASSERT_TEXT(get_json_string(host_wait_for_response(host, id), "/result/tools/0/name"), "new");
}

Test(parking, public_list_is_not_shared_between_keys) {
        struct host *first = host_start_modern("--park-after 1h --tenant a -- " SCRIPTED_SERVER);
        struct host *second = host_start_modern("--park-after 1h --tenant b -- " SCRIPTED_SERVER);

        host_request(first, "tools/list", "{}");
        serve_request(scripted_server_accept(), "tools/list",
                      format_string(MODERN_TOOLS, "a", ONE_HOUR_MS, "public"));
        expect_response(first, 1);
        host_request(second, "tools/list", "{}");
        serve_request(scripted_server_accept(), "tools/list",
                      format_string(MODERN_TOOLS, "b", ONE_HOUR_MS, "public"));
        ASSERT_TEXT(get_json_string(expect_response(second, 1), "/result/tools/0/name"), "b");
}

Test(parking, listen_for_list_changes_survives_parking_and_is_acknowledged_once) {
        struct host *host = host_start_modern(SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER);
        int listen =
                host_request(host, "subscriptions/listen", "{'notifications':{'toolsListChanged':true}}");

        server = scripted_server_accept();
        json_object *first = acknowledge_listen();
        expect_method(host, "notifications/subscriptions/acknowledged");
        wait_until_parked();

        int id = host_start_call(host, "t", "{}");
        server = scripted_server_accept();
        json_object *replayed = acknowledge_listen();
        ASSERT_TEXT(get_json_string(replayed, "/params"), get_json_string(first, "/params"));
        serve_request(server, "tools/call", NO_CONTENT);
        expect_response(host, id);
        send_notification(server, "tools/list_changed", "{" SUBSCRIPTION_META "}", get_message_id(replayed));
        ASSERT_EQUAL(get_json_integer(expect_method(host, "notifications/tools/list_changed"),
                                      "/params" SUBSCRIPTION_ID_POINTER),
                     listen);
}

Test(parking, modern_host_is_notified_of_changed_list_through_listen) {
        struct host *host = host_start_modern(SHORT_PARK_OPTIONS " -- " SCRIPTED_SERVER);
        int listen =
                host_request(host, "subscriptions/listen", "{'notifications':{'toolsListChanged':true}}");

        host_request(host, "tools/list", "{}");
        server = scripted_server_accept();
        acknowledge_listen();
        serve_request(server, "tools/list", format_string(MODERN_TOOLS, "old", ONE_HOUR_MS, "private"));
        wait_until_parked();

        host_start_call(host, "t", "{}");
        server = scripted_server_accept();
        acknowledge_listen();
        serve_call_and_list(format_string(MODERN_TOOLS, "new", ONE_HOUR_MS, "private"));
        ASSERT_EQUAL(get_json_integer(host_wait_for_method(host, "notifications/tools/list_changed"),
                                      "/params" SUBSCRIPTION_ID_POINTER),
                     listen);
}
