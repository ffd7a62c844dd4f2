#include "broker/store/scope_file.h"

#include "tests/support/support.h"

static struct scope_file *file;
static struct scope_id lost_id, live_id; /* the same name under two keys */

static void open_file(void) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct endpoint endpoint;

        file = scope_file_free(file);
        CHECK_SYSCALL(endpoint_init(&endpoint, nullptr, &error_message) == 0 &&
                      scope_file_open(&file, &endpoint, &error_message) == 0);
}

static void set_up(void) {
        sandbox_open();
        open_file();
        lost_id = scope_id_compute(&(struct digest){ { 1 } }, "scope");
        live_id = scope_id_compute(&(struct digest){ { 2 } }, "scope");
        scope_file_mark_lost(file, &lost_id, CLOSE_EVICTED);
        scope_file_mark_live(file, &live_id);
}

static void tear_down(void) {
        file = scope_file_free(file);
        sandbox_close();
}

TestSuite(scope_file, .init = set_up, .fini = tear_down);

/* Returns -1 if the scope is not lost. */
static int get_loss_reason(const struct scope_id *id) {
        enum close_reason reason;

        return scope_file_is_lost(file, id, &reason) ? (int)reason : -1;
}

/* The expected hash is that of a little-endian machine. */
Test(scope_file, stored_bytes_match_format_version_1) {
        ASSERT_CONTAINS(run_and_get_stdout("b2sum -l 256 socket" ENDPOINT_SCOPES),
                        "f1a5f431f33ef405f83d1bdbec0d5dd75716378fd0f28969909b2ae8b95029b5");
}

Test(scope_file, live_scope_is_lost_for_the_next_broker) {
        ASSERT_EQUAL(get_loss_reason(&live_id), -1);
        open_file();
        ASSERT_EQUAL(get_loss_reason(&live_id), CLOSE_SHUTDOWN);
        ASSERT_EQUAL(get_loss_reason(&lost_id), CLOSE_EVICTED);
}

Test(scope_file, removal_by_id_keeps_the_scopes_of_other_keys) {
        scope_file_remove(file, &live_id);
        ASSERT_EQUAL(get_loss_reason(&lost_id), CLOSE_EVICTED);
        ASSERT_EQUAL(scope_file_remove_by_name(file, SPAN("scope")), 1);
}

Test(scope_file, removal_by_name_applies_to_all_keys) {
        ASSERT_EQUAL(scope_file_remove_by_name(file, SPAN("other")), 0);
        ASSERT_EQUAL(scope_file_remove_by_name(file, SPAN("scope")), 2);
        ASSERT_EQUAL(get_loss_reason(&lost_id), -1);
}
