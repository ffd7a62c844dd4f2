/*
 * A legacy server's request does not identify its related call. On a shared process it must still reach that
 * call's client.
 */

#include "tests/e2e/scripted_server.h"

#define CLIENT_CAPABILITIES "{'elicitation':{'form':{},'url':{}},'sampling':{}}"

static struct host *server, *alice, *bob;

static void connect_both_clients(void) {
        alice = host_connect_scripted(&server, CLIENT_CAPABILITIES, "--mode shared --drain-timeout 1m");
        bob = host_connect_scripted(&server, CLIENT_CAPABILITIES, "--mode shared --drain-timeout 1m");
}

static json_object *start_call(struct host *host) {
        host_start_call(host, "t", "{}");
        return expect_method(server, "tools/call");
}

static void finish_call(struct host *host, json_object *call) {
        host_respond(server, call, NO_CONTENT);
        get_json_value(expect_response(host, host->last_id), "/result");
}

static void assert_request_reaches_only_caller(const char *method) {
        connect_both_clients();
        json_object *call = start_call(alice);

        host_start_call(bob, "t", "{}");
        ASSERT_NO_MESSAGE(server);
        host_send(server, "{'jsonrpc':'2.0','id':'\\u0071','method':'%s','params':{}}", method);
        serve_request(alice, method, "{'from':'alice'}");
        ASSERT_LINE(host_read_message(server), "{'jsonrpc':'2.0','id':'\\u0071','result':{'from':'alice'}}");
        finish_call(alice, call);
        finish_call(bob, expect_method(server, "tools/call"));
}

SCRIPTED_SERVER_SUITE(server_request_routing);

Test(server_request_routing, elicitation_reaches_only_caller) {
        assert_request_reaches_only_caller("elicitation/create");
}

Test(server_request_routing, sampling_request_reaches_only_caller) {
        assert_request_reaches_only_caller("sampling/createMessage");
}

Test(server_request_routing, calls_of_one_client_overlap) {
        connect_both_clients();
        json_object *first = start_call(alice), *second = start_call(alice);

        finish_call(alice, second);
        host_respond(server, first, NO_CONTENT);
        expect_response(alice, alice->last_id - 1);
}

Test(server_request_routing, server_request_without_related_call_is_rejected) {
        connect_both_clients();
        ASSERT_ERROR(host_request_and_wait(server, "elicitation/create", "{}"), ERROR_NO_CLIENT);
        assert_no_pending_messages(alice, server);
        assert_no_pending_messages(bob, server);
}

Test(server_request_routing, server_request_of_cancelled_call_does_not_reach_next_caller) {
        connect_both_clients();
        json_object *call = start_call(alice);

        host_cancel(alice, alice->last_id);
        expect_method(server, "notifications/cancelled");
        host_start_call(bob, "t", "{}");
        ASSERT_NO_MESSAGE(server);
        ASSERT_ERROR(host_request_and_wait(server, "elicitation/create", "{}"), ERROR_NO_CLIENT);
        host_respond(server, call, NO_CONTENT);
        finish_call(bob, expect_method(server, "tools/call"));
}

Test(server_request_routing, response_from_other_client_is_dropped) {
        connect_both_clients();
        start_call(alice);
        int id = host_request(server, "elicitation/create", "{}");
        json_object *server_request = expect_method(alice, "elicitation/create");

        host_respond(bob, server_request, "{'from':'bob'}");
        ASSERT_NO_MESSAGE(server);
        host_respond(alice, server_request, "{'from':'alice'}");
        ASSERT_TEXT(get_json_string(expect_response(server, id), "/result/from"), "alice");
}

Test(server_request_routing, malformed_response_to_server_request_fails_that_request) {
        struct host *host = host_connect_scripted(&server, ELICITATION_CAPABILITY, "--mode reuse");

        host_send(server, "{'jsonrpc':'2.0','id':5,'method':'elicitation/create','params':{}}");
        expect_method(host, "elicitation/create");
        host_send(host, "{'jsonrpc':'2.0','id':5,'result':{'a':'caf\xe9'}}");
        ASSERT_ERROR(expect_response(server, 5), ERROR_PARSE);
        cr_assert_not(has_json_value(host_read_message(host), "/id"));
}

Test(server_request_routing, server_request_fails_when_target_client_dies) {
        connect_both_clients();
        json_object *call = start_call(alice);
        int id = host_request(server, "elicitation/create", "{}");

        expect_method(alice, "elicitation/create");
        host_start_call(bob, "t", "{}");
        host_kill(alice);
        ASSERT_ERROR(host_wait_for_response(server, id), ERROR_NO_CLIENT);
        expect_method(server, "notifications/cancelled");
        host_respond(server, call, NO_CONTENT);
        finish_call(bob, expect_method(server, "tools/call"));
}

Test(server_request_routing, server_cancellation_reaches_target_client) {
        connect_both_clients();
        json_object *call = start_call(alice);
        int id = host_request(server, "sampling/createMessage", "{}");
        json_object *server_request = expect_method(alice, "sampling/createMessage");

        host_cancel(server, id);
        ASSERT_TEXT(get_json_source(get_json_value(expect_method(alice, "notifications/cancelled"),
                                                   "/params/requestId")),
                    get_message_id(server_request));
        finish_call(alice, call);
        assert_no_pending_messages(bob, server);
}

Test(server_request_routing, url_elicitation_completion_reaches_original_client) {
        connect_both_clients();
        json_object *call = start_call(alice);
        int id = host_request(server, "elicitation/create", "{'mode':'url','elicitationId':'login'}");

        serve_request(alice, "elicitation/create", "{'action':'accept'}");
        expect_response(server, id);
        finish_call(alice, call);

        call = start_call(bob);
        send_notification(server, "elicitation/complete", "{'elicitationId':'login'}");
        finish_call(bob, call);
        expect_method(alice, "notifications/elicitation/complete");
}
