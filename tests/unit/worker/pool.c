/* broker/pool on a fake binding. */

#include "broker/pool/scope.h"
#include "tests/unit/worker/fake_binding.h"

#define DISCOVER_REQUEST                                                                                     \
        "{'id':1,'method':'server/discover','params':{'_meta':{'" META_PREFIX                                \
        "protocolVersion':'2026-07-28'}}}"

static uint64_t count_closes(enum close_reason reason) {
        return fixture.counters->close_count[reason];
}

WORKER_TEST(pool, policy_decides_which_clients_share_a_session) {
        static const struct {
                const char *options;
                bool is_shared_at_once, is_passed_on;
        } cases[] = {
                { "mode=private", false, false },
                { "mode=reuse", false, true },
                { "mode=shared", true, true },
                { "mode=serial", true, true },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                struct fake_binding *first = open_binding(cases[i].options),
                                    *second = open_binding(cases[i].options);

                ASSERT_EQUAL(first->binding.session == second->binding.session, cases[i].is_shared_at_once);
                close_binding(first);
                close_binding(second);

                size_t server_count = fixture.server_count;
                open_binding(cases[i].options);
                ASSERT_EQUAL(fixture.server_count == server_count, cases[i].is_passed_on);
        }
}

WORKER_TEST(pool, waiters_are_served_in_order_until_the_wait_timeout) {
        const char *options = "mode=reuse max=1 wait-timeout=7s";
        struct fake_binding *holder = open_binding(options), *first = open_binding(options),
                            *second = open_binding(options);

        close_binding(holder);
        cr_assert_eq(first->binding.session, get_server(0)->session);
        ASSERT_EQUAL(second->binding.state, BINDING_WAITING);
        ASSERT_BECOMES_TRUE_AFTER(7 * SECOND, second->error_code == ERROR_WAIT_TIMEOUT);
        ASSERT_CONTAINS(second->error_message, "--max");
        ASSERT_EQUAL(fixture.server_count, 1);
}

WORKER_TEST(pool, dead_client_is_granted_no_session) {
        struct fake_binding *holder = open_binding("mode=reuse max=1"),
                            *dead = open_binding("mode=reuse max=1");

        router_mark_dead(fixture.router, dead->binding.config.client);
        close_binding(holder);
        cr_assert_null(dead->binding.session);
        cr_assert_eq(open_binding("mode=reuse max=1")->binding.session, get_server(0)->session);
}

WORKER_TEST(pool, idle_timeout_counts_from_the_last_release) {
        const char *options = "mode=reuse idle-timeout=10s";

        close_binding(open_binding(options));
        advance_clock(9 * SECOND);

        struct fake_binding *holder = open_binding(options);
        advance_clock(30 * SECOND);
        close_binding(holder);
        ASSERT_BECOMES_TRUE_AFTER(10 * SECOND, count_closes(CLOSE_IDLE_TIMEOUT) == 1);
        ASSERT_EQUAL(fixture.server_count, 1);
}

WORKER_TEST(pool, expired_shared_session_pauses_admission_until_it_can_close) {
        struct fake_binding *client = open_binding("mode=shared max-lifetime=60s");
        const struct session *session = client->binding.session;

        send_call(client);
        ASSERT_BECOMES_TRUE_AFTER(60 * SECOND, session->deadlines.is_admission_paused);
        ASSERT_BECOMES_TRUE_AFTER(250 * MILLISECOND, !session->deadlines.is_admission_paused);
        ASSERT_BECOMES_TRUE_AFTER(5 * SECOND, session->deadlines.is_admission_paused);
        ASSERT_EQUAL(count_closes(CLOSE_LIFETIME), 0);
        server_respond(get_server(0), server_receive(get_server(0), "tools/call"), "{}");
        ASSERT_EQUAL(count_closes(CLOSE_LIFETIME), 1);
}

WORKER_TEST(pool, restart_delay_doubles_with_each_crash_and_resets_after_healthy_uptime) {
        struct fake_binding *client = open_binding("mode=reuse");

        server_fail(get_server(0), UPSTREAM_CONNECTION_FAILED);
        acquire_session(client);
        for (uint64_t delay = 200 * MILLISECOND; delay <= 800 * MILLISECOND; delay *= 2) {
                server_fail(get_server(fixture.server_count - 1), UPSTREAM_CONNECTION_FAILED);
                acquire_session(client);
                ASSERT_BECOMES_TRUE_AFTER(delay, client->binding.session);
        }

        advance_clock(10 * SECOND);
        server_fail(get_server(fixture.server_count - 1), UPSTREAM_CONNECTION_FAILED);
        acquire_session(client);
        cr_assert_not_null(client->binding.session);
}

WORKER_TEST(pool, spare_is_granted_and_replaced_until_one_is_lost) {
        open_binding("spares=1");
        ASSERT_BECOMES_TRUE_AFTER(25 * MILLISECOND, fixture.server_count == 2);
        cr_assert_eq(open_binding("spares=1")->binding.session, get_server(1)->session);
        ASSERT_BECOMES_TRUE_AFTER(25 * MILLISECOND, fixture.server_count == 3);

        server_fail(get_server(2), UPSTREAM_NEVER_STARTED);
        advance_clock(60 * SECOND);
        ASSERT_EQUAL(fixture.server_count, 3);
}

WORKER_TEST(pool, cancelled_request_keeps_its_session_from_others_until_the_response) {
        const char *options = "mode=reuse max=1";
        struct fake_binding *holder = open_binding(options), *waiter = open_binding(options);

        cancel_call(send_call(holder));
        close_binding(holder);

        json_object *call = server_receive(get_server(0), "tools/call");
        server_receive(get_server(0), "notifications/cancelled");
        cr_assert_null(waiter->binding.session);
        server_respond(get_server(0), call, "{}");
        cr_assert_eq(waiter->binding.session, get_server(0)->session);
}

WORKER_TEST(pool, error_response_does_not_end_a_drain_before_the_drain_timeout) {
        struct fake_binding *holder = open_binding("mode=reuse drain-timeout=3s");

        cancel_call(send_call(holder));
        close_binding(holder);
        server_send(get_server(0), "{'id':1,'error':{'code':0,'message':'cancelled'}}");
        ASSERT_BECOMES_TRUE_AFTER(3 * SECOND, count_closes(CLOSE_ABANDONED_CALL) == 1);
}

WORKER_TEST(pool, serial_lock_passes_in_order_of_arrival) {
        struct fake_binding *first = open_binding("mode=serial"), *second = open_binding("mode=serial"),
                            *third = open_binding("mode=serial");

        cr_assert(send_call(first) && !send_call(second) && !send_call(third) && !send_call(first));
        second->update_count = third->update_count = 0;
        server_respond(get_server(0), server_receive(get_server(0), "tools/call"), "{}");
        cr_assert(second->update_count == 1 && third->update_count == 0);
        cr_assert(!send_call(third) && !send_call(first) && send_call(second));
}

WORKER_TEST(pool, serial_cancellation_is_deferred_until_the_drain_timeout) {
        struct fake_binding *client = open_binding("mode=serial drain-timeout=3s");

        cancel_call(send_call(client));
        server_receive(get_server(0), "tools/call");
        ASSERT_BECOMES_TRUE_AFTER(3 * SECOND, server_count_received(get_server(0)) == 1);
        server_receive(get_server(0), "notifications/cancelled");
        ASSERT_EQUAL(count_closes(CLOSE_ABANDONED_CALL), 1);
}

static void abandon_first_start(void) {
        struct fake_binding *client = open_binding("drain-timeout=10s");

        get_server(0)->is_first_start_pending = true;
        fixture.cpu_time_step = 200 * MILLISECOND;
        close_binding(client);
}

WORKER_TEST(pool, unused_first_start_is_closed_at_the_first_idle_sample) {
        abandon_first_start();
        advance_clock(30 * SECOND);
        fixture.cpu_time_step--;
        ASSERT_BECOMES_TRUE_AFTER(10 * SECOND, get_server(0)->is_closed);
}

WORKER_TEST(pool, busy_first_start_is_closed_after_five_minutes) {
        abandon_first_start();
        ASSERT_BECOMES_TRUE_AFTER(300 * SECOND, get_server(0)->is_closed);
}

WORKER_TEST(pool, scope_reports_an_expired_session_until_a_live_client_has_been_told) {
        const char *options = "scope=run idle-timeout=10s";
        struct fake_binding *first = open_binding(options);

        send_call(first);
        close_binding(first);
        ASSERT_BECOMES_TRUE_AFTER(10 * SECOND, get_server(0)->is_closed);

        for (int is_live = 0; is_live <= 1; is_live++) {
                struct fake_binding *next = open_binding(options);

                ASSERT_CONTAINS(next->loss_message, "idle timeout");
                if (!is_live)
                        router_mark_dead(fixture.router, next->binding.config.client);
                scope_on_loss_reported(&next->binding);
                close_binding(next);
        }
        cr_assert_null(open_binding(options)->loss_message);
}

WORKER_TEST(pool, idle_timer_of_an_ended_scope_does_not_close_its_successor) {
        const char *options = "scope=run idle-timeout=10s";

        close_binding(open_binding(options));
        advance_clock(9 * SECOND);
        run_admin_command(ADMIN_END_SCOPE, "run");
        ASSERT_EQUAL(count_closes(CLOSE_SCOPE_ENDED), 1);
        close_binding(open_binding(options));
        ASSERT_BECOMES_TRUE_AFTER(10 * SECOND, get_server(1)->is_closed);
}

static struct spec *create_edited_spec(const char *options) {
        struct spec *spec = create_spec(options);

        CHECK_SYSCALL(string_list_add(&spec->arguments, SPAN("--edited")) == 0);
        return spec;
}

WORKER_TEST(pool, serial_generations_of_a_named_server_never_run_together) {
        struct fake_binding *old = create_binding(create_spec("mode=serial"), "name");

        acquire_session(old);
        send_call(old);
        run_admin_command(ADMIN_SUPERSEDE, "name");
        old->current_spec = create_edited_spec("mode=serial");

        struct fake_binding *new = create_binding(old->current_spec, "name");
        acquire_session(new);
        ASSERT_EQUAL(fixture.server_count, 1);
        server_respond(get_server(0), server_receive(get_server(0), "tools/call"), "{}");
        cr_assert(get_server(0)->is_closed && new->binding.session == get_server(1)->session);

        acquire_session(old);
        cr_assert_eq(old->binding.pool, new->binding.pool);
        ASSERT_EQUAL(HASH_COUNT(fixture.worker->pools), 1);
}

WORKER_TEST(pool, scope_keeps_its_session_in_a_superseded_generation) {
        struct fake_binding *first = create_binding(create_spec("scope=run"), "name");

        acquire_session(first);
        close_binding(first);
        run_admin_command(ADMIN_SUPERSEDE, "name");

        struct fake_binding *second = create_binding(create_edited_spec("scope=run"), "name");
        acquire_session(second);
        cr_assert_eq(second->binding.session, get_server(0)->session);
}

static struct fake_binding *start_probe(void) {
        struct fake_binding *client = create_binding(create_spec("wait-timeout=20s"), nullptr);

        request_set_needs_probe(queue_request(client, parse_message(DISCOVER_REQUEST)), true);
        acquire_session(client);
        ASSERT_EQUAL(get_server(0)->session->state, PROTOCOL_PROBING);
        return client;
}

WORKER_TEST(pool, silent_probe_is_cached_as_legacy_only_after_initialize_succeeds) {
        const struct pool *pool = start_probe()->binding.pool;
        struct fake_server *server = get_server(0);

        server_receive(server, "server/discover");
        ASSERT_BECOMES_TRUE_AFTER(SECOND, server_count_received(server) == 1);
        advance_clock(10 * SECOND);
        server_respond(server, server_receive(server, "initialize"), "{}");
        ASSERT_BECOMES_TRUE_AFTER(250 * MILLISECOND, !discover_cache_is_empty(&pool->discover_cache));
        ASSERT_EQUAL(count_closes(CLOSE_PROBED), 1);
        cr_assert(span_equal(discover_cache_find(&pool->discover_cache, parse_message(DISCOVER_REQUEST)->text,
                                                 pool_get_fingerprint(pool)),
                             SPAN(METHOD_NOT_FOUND_RESPONSE)));
}

WORKER_TEST(pool, expired_probe_fails_its_waiters_and_caches_nothing) {
        const struct fake_binding *client = start_probe();

        server_reject_as_expired(get_server(0), server_receive(get_server(0), "server/discover"));
        server_fail(get_server(0), UPSTREAM_EXPIRED);
        ASSERT_EQUAL(client->error_code, ERROR_START_FAILED);
        cr_assert(discover_cache_is_empty(&client->binding.pool->discover_cache));
}

WORKER_TEST(pool, busy_sample_postpones_parking_only_while_the_server_is_busy) {
        const struct fake_binding *client = open_binding("park-after=10s");

        fixture.cpu_time_step = SECOND;
        advance_clock(30 * SECOND);
        fixture.cpu_time_step = 0;
        ASSERT_BECOMES_TRUE_AFTER(10 * SECOND, client->binding.state == BINDING_PARKED);
}

WORKER_TEST(pool, server_with_a_listening_socket_is_never_parked) {
        fixture.is_listening = true;
        open_binding("park-after=10s");
        advance_clock(600 * SECOND);
        cr_assert_not(get_server(0)->is_closed);
}

WORKER_TEST(pool, parked_binding_that_is_not_initialized_can_coalesce) {
        struct fake_binding *parked = open_binding("park-after=10s");

        advance_clock(10 * SECOND);
        ASSERT_EQUAL(parked->binding.state, BINDING_PARKED);

        const struct session *session = open_binding("park-after=10s")->binding.session;
        queue_request(parked, parse_message("{'id':0,'method':'initialize'}"));
        acquire_session(parked);
        cr_assert_eq(parked->binding.coalesced_session, session);
}
