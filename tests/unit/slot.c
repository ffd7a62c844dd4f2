#include "broker/store/slot.h"

#include <sys/mman.h>

#include "broker/store/reclaimer.h"
#include "tests/support/support.h"

static struct loop *loop;
static struct store *store;
static struct store_worker *worker;
static uint32_t pool;

static void open_store(void) {
        CHECK_SYSCALL(loop_new(&loop) == 0 && store_new(&store, &loop, 1, 2) == 0);
        worker = &store->workers[0];
        pool = store_allocate(store, &store->pools, 0);
}

static void close_store(void) {
        store_free(store);
        loop_free(loop);
}

TestSuite(slot, .init = open_store, .fini = close_store);

static enum session_state get_state(const struct record_ref *record_ref) {
        return state_word_get_state(slot_get_state_word(store, record_ref->index));
}

static void on_revoked(struct task *) {
        loop_quit(loop);
}

Test(slot, busy_session_cannot_be_evicted_or_granted) {
        const enum session_state busy_states[] = { SESSION_LEASED, SESSION_SHARED, SESSION_DRAINING,
                                                   SESSION_CLOSING };

        for (size_t i = 0; i < ARRAY_SIZE(busy_states); i++) {
                ASSERT_EQUAL(slot_next_state[busy_states[i]][SLOT_EVICT], SESSION_FREE);
                ASSERT_EQUAL(slot_next_state[busy_states[i]][SLOT_GRANT], SESSION_FREE);
        }
}

Test(slot, every_state_can_close_and_closing_is_terminal) {
        for (int state = SESSION_STARTING; state < SESSION_CLOSING; state++)
                ASSERT_EQUAL(slot_next_state[state][SLOT_CLOSE], SESSION_CLOSING);
        for (int event = 0; event < SLOT_EVENT_COUNT; event++) {
                ASSERT_EQUAL(slot_next_state[SESSION_CLOSING][event], SESSION_FREE);
                ASSERT_EQUAL(slot_next_state[SESSION_FREE][event], SESSION_FREE);
        }
}

Test(slot, client_death_drains_its_session_and_revokes_its_lease) {
        struct record_ref session = {}, lease = { .on_revoked = on_revoked }, late_lease = {};
        struct client_id client, other_client;

        CHECK_SYSCALL(store_register_client(store, 1, 0, &client) == 0 &&
                      store_register_client(store, 2, 0, &other_client) == 0);
        CHECK_SYSCALL(slot_create(worker, pool, &session) == 0 &&
                      slot_open_lease(worker, pool, client, &lease) == 0);
        ASSERT_EQUAL(slot_grant(worker, session.index, client), 0);
        ASSERT_EQUAL(slot_grant(worker, session.index, other_client), SLOT_E_CONFLICT);

        reclaimer_submit_client(store, client);
        loop_run(loop);
        ASSERT_EQUAL(get_state(&session), SESSION_DRAINING);
        cr_assert_not(slot_end_lease(worker, &lease));
        ASSERT_EQUAL(slot_open_lease(worker, pool, client, &late_lease), SLOT_E_CLIENT_DEAD);
}

Test(slot, eviction_prefers_a_newer_spare_to_a_held_session) {
        struct record_ref held = { .on_revoked = on_revoked }, spare = { .on_revoked = on_revoked },
                          third = {};

        CHECK_SYSCALL(slot_create(worker, pool, &held) == 0 && slot_create(worker, pool, &spare) == 0);
        CHECK_SYSCALL(slot_apply(worker, held.index, SLOT_SHARE) &&
                      slot_apply(worker, held.index, SLOT_RELEASE) &&
                      slot_apply(worker, held.index, SLOT_RESERVE) &&
                      slot_apply(worker, spare.index, SLOT_MARK_SPARE));
        ASSERT_EQUAL(slot_create(worker, pool, &third), SLOT_E_FULL);

        slot_evict_lru(worker, 1);
        slot_evict_lru(worker, 1);
        loop_run(loop);
        ASSERT_EQUAL(get_state(&spare), SESSION_CLOSING);
        ASSERT_EQUAL(get_state(&held), SESSION_HELD);
        slot_destroy(worker, &spare);
        ASSERT_EQUAL(slot_create(worker, pool, &third), 0);
}

Test(slot, full_table_rejects_allocation_until_a_record_is_recycled) {
        uint32_t last = pool;

        for (uint32_t index; (index = store_allocate(store, &store->pools, 0)) != 0;)
                last = index;
        ASSERT_EQUAL(last, SEGMENT_MAX_POOLS - 1);
        store_retire(store, &store->pools, last);
        WAIT_UNTIL(store_allocate(store, &store->pools, 0) == last);
        ASSERT_EQUAL(state_word_get_generation(store->segment->pools[last].record.state_word), 1);
}

Test(slot, client_above_the_limit_is_rejected_until_one_is_reclaimed) {
        struct client_id client, rejected;

        for (int i = 0; i < 32767; i++)
                ASSERT_EQUAL(store_register_client(store, 1, 0, &client), 0);
        ASSERT_EQUAL(store_register_client(store, 1, 0, &rejected), -ENOSPC);
        reclaimer_submit_client(store, client);
        WAIT_UNTIL(store_register_client(store, 1, 0, &rejected) == 0);
}

Test(slot, lease_above_the_limit_is_rejected_until_one_is_destroyed) {
        struct record_ref lease = {}, rejected = {};
        struct client_id client;

        CHECK_SYSCALL(store_register_client(store, 1, 0, &client) == 0);
        for (int i = 0; i < 65535; i++)
                ASSERT_EQUAL(slot_open_lease(worker, pool, client, &lease), 0);
        ASSERT_EQUAL(slot_open_lease(worker, pool, client, &rejected), SLOT_E_FULL);
        CHECK_SYSCALL(slot_end_lease(worker, &lease));
        slot_destroy_lease(worker, &lease);
        WAIT_UNTIL(slot_open_lease(worker, pool, client, &rejected) == 0);
}

Test(slot, segment_is_read_only_through_its_descriptor) {
        cr_assert_eq(mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED, store->fd, 0), MAP_FAILED);
        cr_assert(write(store->fd, "x", 1) < 0);
        cr_assert(ftruncate(store->fd, 0) < 0);
}
