/* The filters of broker/proxy, where they depend on time. */

#include "tests/unit/worker/fake_client.h"

#define CALL "{'id':'a','method':'tools/call'}"
#define LIST "{'id':'t','method':'tools/list'}"
#define PARKING "park-after=10s"

static void respond_with_roots(struct fake_client *client) {
        json_object *request = client_receive(client);

        ASSERT_TEXT(get_json_string(request, "/method"), "roots/list");
        client_send(client, "{'id':'%s','result':{'roots':[]}}", get_json_string(request, "/id"));
}

static bool is_coalesced(const struct fake_client *client) {
        return client->lease->binding.coalesced_session;
}

WORKER_TEST(filters, first_call_after_unparking_waits_until_the_server_has_applied_its_roots) {
        struct fake_client *client = connect_client(PARKING, ROOTS_CAPABILITY);

        advance_clock(10 * SECOND);
        client_send(client, CALL);
        server_complete_handshake(get_server(1));
        server_send(get_server(1), "{'id':'r','method':'roots/list'}");
        advance_clock(2 * SECOND);
        respond_with_roots(client);
        pop_message(get_server(1)->received);
        ASSERT_BECOMES_TRUE_AFTER(300 * MILLISECOND, server_count_received(get_server(1)) == 1);
        server_receive(get_server(1), "tools/call");
}

WORKER_TEST(filters, silent_client_gets_a_session_without_roots_after_the_roots_timeout) {
        struct fake_client *client = connect_client("mode=shared", ROOTS_CAPABILITY);

        advance_clock(60 * SECOND);
        client_send(client, CALL);
        ASSERT_BECOMES_TRUE_AFTER(5 * SECOND, server_count_received(get_server(0)) == 1);
        server_receive(get_server(0), "tools/call");
}

WORKER_TEST(filters, late_roots_delay_requests_again) {
        struct fake_client *client = connect_client("mode=shared", ROOTS_CAPABILITY);
        struct fake_server *server = get_server(0);

        server_send(server, "{'id':'r','method':'roots/list'}");
        advance_clock(6 * SECOND);
        ASSERT_EQUAL(server->session->state, PROTOCOL_READY);
        respond_with_roots(client);
        cr_assert(has_json_value(pop_message(server->received), "/result/roots"));
        client_send(client, CALL);
        ASSERT_BECOMES_TRUE_AFTER(300 * MILLISECOND, server_count_received(server) == 1);
}

WORKER_TEST(filters, session_that_awaits_roots_can_fail_or_expire) {
        struct fake_client *client = connect_client("mode=shared", ROOTS_CAPABILITY);

        ASSERT_EQUAL(get_server(0)->session->state, PROTOCOL_AWAITING_ROOTS);
        server_fail(get_server(0), UPSTREAM_CONNECTION_FAILED);
        cr_assert(get_server(0)->is_closed && !client->lease->binding.session);

        /* Expiry needs a request in flight, so the test sets the state after it has sent one. */
        struct fake_client *other = connect_client("mode=reuse", ROOTS_CAPABILITY);
        respond_with_roots(other);
        advance_clock(SECOND);
        client_send(other, CALL);
        session_set_state(get_server(1)->session, PROTOCOL_AWAITING_ROOTS);
        server_reject_as_expired(get_server(1), server_receive(get_server(1), "tools/call"));
        advance_clock(SECOND);
        ASSERT_EQUAL(get_server(1)->session->state, PROTOCOL_EXPIRING);
}

WORKER_TEST(filters, ping_neither_postpones_parking_nor_unparks) {
        struct fake_client *client = connect_client(PARKING, NO_CAPABILITIES);

        advance_clock(9 * SECOND);
        client_send(client, "{'id':1,'method':'ping'}");
        server_respond(get_server(0), server_receive(get_server(0), "ping"), "{}");
        ASSERT_BECOMES_TRUE_AFTER(SECOND, get_server(0)->is_closed);
        client_send(client, "{'id':2,'method':'ping'}");
        cr_assert(client_count_received(client) == 2 && fixture.server_count == 1);
}

WORKER_TEST(filters, unsolicited_message_postpones_parking_at_startup_and_disables_it_later) {
        connect_client(PARKING " tenant=early", NO_CAPABILITIES);
        connect_client(PARKING " tenant=late", NO_CAPABILITIES);

        advance_clock(3 * SECOND);
        server_send(get_server(0), "{'method':'notifications/message'}");
        advance_clock(1);
        server_send(get_server(1), "{'method':'notifications/message'}");
        ASSERT_BECOMES_TRUE_AFTER(10 * SECOND - 1, get_server(0)->is_closed);
        advance_clock(600 * SECOND);
        cr_assert_not(get_server(1)->is_closed);
}

WORKER_TEST(filters, parked_client_stays_parked_after_a_wait_timeout) {
        const char *options = PARKING " max=1 wait-timeout=5s";
        struct fake_client *parked = connect_client(options, NO_CAPABILITIES);

        advance_clock(10 * SECOND);
        client_send(connect_client(options, NO_CAPABILITIES), CALL);
        client_send(parked, CALL);
        ASSERT_BECOMES_TRUE_AFTER(5 * SECOND, parked->lease->binding.state == BINDING_PARKED);
        ASSERT_ERROR(client_receive(parked), ERROR_WAIT_TIMEOUT);
}

WORKER_TEST(filters, log_level_of_a_parked_client_is_sent_to_its_next_server) {
        struct fake_client *client = connect_client(PARKING, NO_CAPABILITIES);

        advance_clock(10 * SECOND);
        client_send(client, "{'id':1,'method':'logging/setLevel','params':{'level':'error'}}");
        cr_assert(has_json_value(client_receive(client), "/result") && fixture.server_count == 1);
        client_send(client, CALL);
        server_complete_handshake(get_server(1));
        ASSERT_TEXT(get_json_string(server_receive(get_server(1), "logging/setLevel"), "/params/level"),
                    "error");
        server_receive(get_server(1), "tools/call");
}

WORKER_TEST(filters, modern_list_is_served_from_the_cache_until_its_time_to_live) {
        struct fake_client *client = open_client(PARKING);
        const char *list = "{'id':1,'method':'tools/list','params':{" MODERN_META "}}";

        client_send(client, "%s", list);
        server_respond(get_server(0), server_receive(get_server(0), "tools/list"),
                       "{'tools':[],'ttlMs':60000}");
        advance_clock(60 * SECOND - 1);
        client_send(client, "%s", list);
        cr_assert(client_count_received(client) == 2 && fixture.server_count == 1);
        advance_clock(1);
        client_send(client, "%s", list);
        cr_assert(client_count_received(client) == 2 && fixture.server_count == 2);
}

WORKER_TEST(filters, clients_coalesce_within_two_seconds_of_the_first) {
        connect_client(PARKING, NO_CAPABILITIES);
        advance_clock(2 * SECOND - 1);
        cr_assert(is_coalesced(connect_client(PARKING, NO_CAPABILITIES)));
        advance_clock(1);
        cr_assert_not(is_coalesced(connect_client(PARKING, NO_CAPABILITIES)));
}

WORKER_TEST(filters, clients_coalesce_with_a_slow_initialize_until_the_wait_timeout) {
        const char *options = PARKING " wait-timeout=5s";
        struct fake_client *first = open_client(options);

        client_send_initialize(first, NO_CAPABILITIES);
        advance_clock(60 * SECOND);

        struct fake_client *second = open_client(options);
        client_send_initialize(second, NO_CAPABILITIES);
        ASSERT_BECOMES_TRUE_AFTER(5 * SECOND, fixture.server_count == 2);
}

WORKER_TEST(filters, changed_executable_prevents_coalescing) {
        struct key *key = connect_client(PARKING, NO_CAPABILITIES)->lease->binding.pool->key;
        struct fake_client *second = open_client(PARKING);

        key->file_fingerprint++;
        client_send_initialize(second, NO_CAPABILITIES);
        ASSERT_EQUAL(fixture.server_count, 2);
}

/* Returns a coalesced client whose list waits for the session's own client to finish its handshake. */
static struct fake_client *block_coalesced_list(struct fake_client *holder, const char *options) {
        client_send_initialize(holder, NO_CAPABILITIES);
        server_respond(get_server(0), server_receive(get_server(0), "initialize"), "{}");

        struct fake_client *client = connect_client(options, NO_CAPABILITIES);
        client_send(client, LIST);
        cr_assert(is_coalesced(client) && client_count_received(client) == 0);
        return client;
}

WORKER_TEST(filters, coalesced_list_waits_one_second_for_the_holder) {
        block_coalesced_list(open_client(PARKING), PARKING);
        ASSERT_BECOMES_TRUE_AFTER(SECOND, fixture.server_count == 2);
}

WORKER_TEST(filters, coalesced_list_gets_the_full_wait_timeout_if_the_holder_leaves) {
        const char *options = PARKING " wait-timeout=5s";
        struct fake_client *holder = open_client(options), *client = block_coalesced_list(holder, options);

        lease_close(holder->lease);
        ASSERT_BECOMES_TRUE_AFTER(5 * SECOND, client_count_received(client) == 1);
        ASSERT_ERROR(client_receive(client), ERROR_WAIT_TIMEOUT);
}
