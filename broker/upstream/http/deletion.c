/* Sends the DELETE request that ends a remote session, as a job of the teardown queue. */
#include "broker/teardown/teardown.h"
#include "broker/upstream/http/remote_session.h"
#include "broker/upstream/http/transfer.h"

struct deletion {
        LIST_ENTRY(deletion) link;
        struct teardown_attempt *attempt;
        struct transfer transfer;
        struct timer timeout;
};

static thread_local LIST_HEAD(, deletion) deletions;

static void finish_deletion(struct deletion *deletion, const char *error_message) {
        LIST_REMOVE(deletion, link);
        timer_disarm(&deletion->timeout);
        transfer_deinit(&deletion->transfer);
        teardown_finish(deletion->attempt, error_message);
        free(deletion);
}

static void on_deletion_timeout(struct timer *timer) {
        finish_deletion(CONTAINER_OF(timer, struct deletion, timeout), "DELETE timed out");
}

static void on_deletion_progress(struct transfer *transfer) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct deletion *deletion = CONTAINER_OF(transfer, struct deletion, transfer);

        /* A rejection means that the session no longer exists, or that the server does not support DELETE. */
        if (transfer_is_ok(transfer) || transfer->status == HTTP_NOT_IMPLEMENTED ||
            (transfer_is_rejected(transfer) && transfer->status != HTTP_CONFLICT)) {
                finish_deletion(deletion, nullptr);
                return;
        }
        /* An expired static credential never recovers, and retrying it would block the queue for days. */
        if ((transfer->status == HTTP_UNAUTHORIZED || transfer->status == HTTP_FORBIDDEN) &&
            !transfer->key->spec->options.header_command)
                teardown_mark_permanent_failure(deletion->attempt);
        buffer_append(&error_message, SPAN("DELETE: "));
        transfer_format_error(transfer, true, &error_message);
        finish_deletion(deletion, buffer_to_string(&error_message));
}

void http_delete_session(struct teardown_attempt *attempt, struct loop *loop, struct key *key, struct span id,
                         uint64_t timeout) {
        struct deletion *deletion = malloc(sizeof(*deletion));
        struct buffer headers = {};

        if (!deletion) {
                teardown_finish(attempt, "out of memory");
                return;
        }
        LIST_INSERT_HEAD(&deletions, deletion, link);
        deletion->attempt = attempt;
        timer_init(&deletion->timeout, loop, on_deletion_timeout);
        timer_arm(&deletion->timeout, timeout);
        transfer_init(&deletion->transfer, loop, key, on_deletion_progress);
        session_headers_append(id, &headers);
        transfer_start(&deletion->transfer, HTTP_DELETE, SPAN_NONE, headers, SPAN_NONE);
}

void http_cleanup_thread(void) {
        for (struct deletion *deletion = LIST_FIRST(&deletions), *next; deletion; deletion = next) {
                next = LIST_NEXT(deletion, link);
                finish_deletion(deletion, STOPPING_TEXT);
        }
        multi_close();
}
