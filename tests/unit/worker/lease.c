/* The lifecycle of leases and requests in broker/proxy. */

#include "tests/unit/worker/fake_client.h"

#define CALL "{'id':'a','method':'tools/call'}"
#define LISTEN                                                                                               \
        "{'id':'l','method':'subscriptions/"                                                                 \
        "listen','params':{'notifications':{'toolsListChanged':true}," MODERN_META "}}"

WORKER_TEST(lease, half_close_answers_open_requests_and_then_flushes) {
        struct fake_client *client = connect_client("", NO_CAPABILITIES);

        client_send(client, CALL);
        lease_half_close(client->lease);
        advance_clock(600 * SECOND);
        cr_assert_not(client->is_drained);

        server_respond(get_server(0), server_receive(get_server(0), "tools/call"), "{}");
        ASSERT_TEXT(get_json_string(client_receive(client), "/id"), "a");
        cr_assert(client->is_drained && get_server(0)->is_closed);
        lease_close(client->lease);
        run_pending_work();
        cr_assert(!client->lease && client->close_code == ERROR_NONE);
}

WORKER_TEST(lease, close_while_draining_discards_and_cancels_the_open_request) {
        struct fake_client *client = connect_client("mode=shared", NO_CAPABILITIES);

        client_send(client, CALL);
        lease_half_close(client->lease);
        lease_close(client->lease);
        run_pending_work();
        server_receive(get_server(0), "tools/call");
        server_receive(get_server(0), "notifications/cancelled");
        cr_assert(!client->lease && client->discarded_count == 1 && client_count_received(client) == 0);
}

WORKER_TEST(lease, stop_fails_a_request_at_the_drain_timeout_and_closes_after_the_flush_timeout) {
        struct fake_client *client = connect_client("drain-timeout=3s", NO_CAPABILITIES);

        client_send(client, CALL);
        run_admin_command(ADMIN_STOP, "");
        ASSERT_BECOMES_TRUE_AFTER(3 * SECOND, client_count_received(client) == 1);
        ASSERT_ERROR(client_receive(client), ERROR_STOPPING);
        ASSERT_BECOMES_TRUE_AFTER(SECOND, !client->lease);
        ASSERT_EQUAL(client->close_code, ERROR_STOPPING);
}

WORKER_TEST(lease, dead_client_sends_no_queued_request_and_is_reclaimed) {
        struct fake_client *holder = connect_client("mode=serial", NO_CAPABILITIES),
                           *dead = connect_client("mode=serial", NO_CAPABILITIES);

        client_send(holder, CALL);
        client_send(dead, CALL);
        router_mark_dead(fixture.router, dead->id);
        server_respond(get_server(0), server_receive(get_server(0), "tools/call"), "{}");
        ASSERT_EQUAL(server_count_received(get_server(0)), 0);
        client_send(holder, CALL);
        server_receive(get_server(0), "tools/call");

        router_reclaim_client(fixture.router, dead->id);
        WAIT_UNTIL((run_pending_work(), !dead->lease));
        cr_assert(fixture.counters->reclaimed_count == 1 && dead->discarded_count == 1);
}

WORKER_TEST(lease, call_timeout_counts_from_sending_and_drops_the_late_response) {
        struct fake_client *client = connect_client("call-timeout=5s", NO_CAPABILITIES);

        advance_clock(60 * SECOND);
        client_send(client, CALL);
        ASSERT_BECOMES_TRUE_AFTER(5 * SECOND, client_count_received(client) == 1);
        ASSERT_ERROR(client_receive(client), ERROR_CALL_TIMEOUT);
        server_respond(get_server(0), server_receive(get_server(0), "tools/call"), "{}");
        ASSERT_EQUAL(client_count_received(client), 0);
}

WORKER_TEST(lease, lost_state_is_reported_exactly_once) {
        struct fake_client *client = connect_client("", NO_CAPABILITIES);

        client_send(client, CALL);
        server_respond(get_server(0), server_receive(get_server(0), "tools/call"), "{}");
        client_receive(client);
        server_fail(get_server(0), UPSTREAM_CONNECTION_FAILED);

        client_send(client, "{'method':'notifications/custom'}");
        client_send(client, CALL);
        ASSERT_ERROR(client_receive(client), ERROR_SESSION_LOST);
        ASSERT_EQUAL(fixture.server_count, 1);
        client_send(client, CALL);
        server_complete_handshake(get_server(1));
        server_receive(get_server(1), "tools/call");
}

WORKER_TEST(lease, unprocessed_request_is_sent_again_only_once) {
        struct fake_client *client = connect_client("mode=shared", NO_CAPABILITIES);

        client_send(client, CALL);
        server_reject_as_expired(get_server(0), server_receive(get_server(0), "tools/call"));
        server_fail(get_server(0), UPSTREAM_EXPIRED);
        server_complete_handshake(get_server(1));
        ASSERT_EQUAL(client_count_received(client), 0);
        server_reject_as_expired(get_server(1), server_receive(get_server(1), "tools/call"));
        ASSERT_ERROR(client_receive(client), ERROR_UPSTREAM);
}

WORKER_TEST(lease, failure_during_initialize_fails_the_queued_requests) {
        struct fake_client *client = open_client("mode=reuse");

        for (size_t i = 0; i < 2; i++) {
                client_send_initialize(client, NO_CAPABILITIES);
                if (i == 1)
                        server_reject_as_expired(get_server(i), server_receive(get_server(i), "initialize"));
                server_fail(get_server(i), UPSTREAM_NEVER_STARTED);
                ASSERT_ERROR(client_receive(client), ERROR_START_FAILED);
        }
}

WORKER_TEST(lease, private_client_keeps_its_process_after_a_rejected_initialize) {
        struct fake_client *client = open_client("");

        for (int id = 1; id <= 2; id++) {
                client_send_initialize(client, NO_CAPABILITIES);
                server_receive(get_server(0), "initialize");
                server_send(get_server(0), "{'id':%d,'error':{'code':-32601,'message':'no'}}", id);
                ASSERT_ERROR(client_receive(client), ERROR_METHOD_NOT_FOUND);
        }
        ASSERT_EQUAL(fixture.server_count, 1);
        ASSERT_EQUAL(get_server(0)->session->state, PROTOCOL_NEW);
}

WORKER_TEST(lease, listen_is_sent_to_the_next_session_and_acknowledged_once) {
        struct fake_client *client = open_client("mode=shared");

        client_send(client, LISTEN);
        for (size_t i = 0; i < 2; i++) {
                server_receive(get_server(i), "subscriptions/listen");
                server_send(get_server(i),
                            "{'method':'notifications/subscriptions/"
                            "acknowledged','params':{'_meta':{'" META_PREFIX "subscriptionId':1}}}");
                if (i == 0)
                        run_admin_command(ADMIN_RESTART, client->lease->binding.pool->key->name);
        }
        ASSERT_CONTAINS(get_json_source(client_receive(client)), "subscriptionId\":\"l\"");
        ASSERT_EQUAL(client_count_received(client), 0);
}

WORKER_TEST(lease, listen_of_a_parked_client_ends_with_a_result_at_eof) {
        struct fake_client *client = open_client("park-after=10s");

        client_send(client, LISTEN);
        server_send(get_server(0),
                    "{'method':'notifications/subscriptions/acknowledged','params':{'_meta':{'" META_PREFIX
                    "subscriptionId':1}}}");
        client_receive(client);
        ASSERT_BECOMES_TRUE_AFTER(10 * SECOND, get_server(0)->is_closed);
        lease_half_close(client->lease);
        run_pending_work();
        ASSERT_TEXT(get_json_string(client_receive(client), "/result/resultType"), "complete");
}
