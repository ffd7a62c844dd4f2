/* Tests the teardown queue on one thread, with a manual clock and a fake handler. */
#include "broker/teardown/teardown.h"

#include "broker/base/log.h"
#include "tests/support/support.h"
#include "tests/unit/manual_clock.h"

#define JOURNAL "socket" ENDPOINT_JOURNAL
#define URL "http://127.0.0.1:1/mcp"

constexpr int SECONDS_PER_DAY = 24 * 60 * 60;

/* The handler fails ids that start with "bad" or "denied", blocks those with "slow", and completes others. */
static struct {
        bool is_down; /* all attempts fail */
        int attempt_count, success_count, bad_count, authorized_count;
        uint64_t timeout;
        struct teardown_attempt *blocked[TEARDOWN_MAX_IN_FLIGHT];
        int blocked_count;
} fake;

static struct endpoint endpoint;
static struct segment segment;
static struct loop *loop;
static struct key *key;

static void finish_attempt(struct teardown_attempt *attempt, bool should_fail) {
        fake.success_count += !should_fail;
        teardown_finish(attempt, should_fail ? "server is down" : nullptr);
}

static void on_attempt(struct teardown_attempt *attempt, struct loop *, struct key *job_key, struct span id,
                       uint64_t timeout) {
        bool is_bad = span_starts_with(id, SPAN("bad")), is_denied = span_starts_with(id, SPAN("denied"));

        fake.timeout = timeout;
        fake.attempt_count++;
        fake.bad_count += is_bad;
        fake.authorized_count += job_key->spec->headers.count > 0;
        if (is_denied)
                teardown_mark_permanent_failure(attempt);
        if (span_starts_with(id, SPAN("slow")))
                fake.blocked[fake.blocked_count++] = attempt;
        else
                finish_attempt(attempt, is_bad || is_denied || fake.is_down);
}

static void run_pending_work(void) {
        loop_advance_clock(loop, 0);
}

static void finish_blocked_attempts(void) {
        while (fake.blocked_count > 0)
                finish_attempt(fake.blocked[--fake.blocked_count], fake.is_down);
        run_pending_work();
}

static struct key *make_key(const char *url, const char *header) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        CLEANUP(spec_freep) struct spec *spec = nullptr;
        struct key *result;

        CHECK_SYSCALL(spec_new(&spec) == 0 && (spec->url = strdup(url)) &&
                      (spec->directory = strdup(get_sandbox_path(""))));
        CHECK_SYSCALL(!header || spec_add_header(spec, span_from_string(header), &error_message) == 0);
        CHECK_SYSCALL(key_intern(&result, spec, nullptr) == 0);
        return result;
}

static void start_queue(void) {
        static const teardown_handler handlers[TEARDOWN_KIND_COUNT] = { on_attempt, on_attempt };
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        CHECK_SYSCALL(loop_new(&loop) == 0);
        loop_use_manual_clock(loop, SECOND);
        CHECK_SYSCALL(teardown_start(loop, &endpoint, &segment, handlers, &error_message) == 0);
        run_pending_work();
}

static void stop_queue(void) {
        teardown_request_stop();
        loop_advance_clock(loop, SECOND);
        finish_blocked_attempts();
        loop = loop_free(loop);
        fake.attempt_count = fake.success_count = fake.bad_count = 0;
}

/* Stops the queue, and leaves the journal as SIGKILL would. */
static void crash_queue(void) {
        const char *journal = file_read(JOURNAL);

        stop_queue();
        file_write(JOURNAL, "%s", journal);
}

static void start_log(void) {
        CHECK_SYSCALL(log_start(&endpoint, &segment.dropped_log_line_count) == 0);
}

static void set_up(void) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        sandbox_open();
        CHECK_SYSCALL(endpoint_init(&endpoint, nullptr, &error_message) == 0 &&
                      freopen("stderr", "w", stderr));
        start_log();
        key = make_key(URL, nullptr);
        start_queue();
}

static void tear_down(void) {
        if (loop)
                stop_queue();
        log_stop();
        sandbox_close();
}

TestSuite(teardown, .init = set_up, .fini = tear_down);

static void add_jobs_for_key(struct key *job_key, const char *prefix, int count) {
        for (int i = 0; i < count; i++) {
                char id[64];

                snprintf(id, sizeof(id), "%s-%d", prefix, i);
                teardown_add(TEARDOWN_DELETE, job_key, span_from_string(id));
        }
        run_pending_work();
}

static void add_jobs(const char *prefix, int count) {
        add_jobs_for_key(key, prefix, count);
}

/* Restarts the log thread first, so that it has written all queued lines. */
static int count_in_log(const char *substring) {
        log_stop();
        start_log();
        return count_occurrences(file_read("socket" ENDPOINT_LOG), substring);
}

static void write_journal(const char *id, int age_seconds, const char *url) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        journal_format_header(&text);
        journal_format_record(&text,
                              &(struct journal_record){ JOURNAL_RECORD_PENDING, TEARDOWN_DELETE, key->digest,
                                                        (uint32_t)(time(nullptr) - age_seconds),
                                                        span_from_string(url), span_from_string(id) });
        file_write(JOURNAL, "%s", buffer_to_string(&text));
}

/* Asserts that the next attempts, `count` of them, start exactly after `delay`. */
static void assert_attempts_after(uint64_t delay, int count) {
        int initial_count = fake.attempt_count;

        loop_advance_clock(loop, delay - 1);
        ASSERT_EQUAL(fake.attempt_count, initial_count);
        loop_advance_clock(loop, 1);
        ASSERT_EQUAL(fake.attempt_count, initial_count + count);
}

static const uint64_t backoff_seconds[] = { 1, 2, 4, 8, 16, 30, 30 };

Test(teardown, limits_attempts_to_eight_in_flight_with_a_ten_second_timeout) {
        add_jobs("slow", 20);
        ASSERT_EQUAL(segment.pending_teardown_count, 20);
        ASSERT_EQUAL(fake.attempt_count, 8);
        ASSERT_EQUAL(fake.timeout, 10 * SECOND);
}

Test(teardown, round_includes_jobs_added_during_it) {
        add_jobs("slow", 1);
        add_jobs("good", 500);
        ASSERT_EQUAL(fake.success_count, 500);
        finish_blocked_attempts();
        ASSERT_EQUAL(segment.pending_teardown_count, 0);
        ASSERT_EQUAL(fake.attempt_count, 501);
        ASSERT_EQUAL(segment.completed_teardown_count, 501);
}

/* Sequential failures are the worst case: each one before the circuit opens starts another attempt. */
Test(teardown, outage_causes_at_most_fifteen_attempts_and_one_warning) {
        add_jobs("slow", 200);
        while (fake.blocked_count > 0) {
                finish_attempt(fake.blocked[--fake.blocked_count], true);
                run_pending_work();
        }
        ASSERT_EQUAL(count_in_log("200 jobs pending, next round in 1 s"), 1);
        ASSERT_EQUAL(count_in_log("warning"), 1);
        ASSERT_EQUAL(segment.teardown_failure_count, 15);
}

Test(teardown, retry_backoff_doubles_from_one_second_to_thirty) {
        add_jobs("bad", 1);
        for (size_t i = 0; i < ARRAY_SIZE(backoff_seconds); i++)
                assert_attempts_after(backoff_seconds[i] * SECOND, 1);
}

Test(teardown, outage_backoff_doubles_from_one_second_to_thirty) {
        add_jobs("bad", 200);
        for (size_t i = 0; i < ARRAY_SIZE(backoff_seconds); i++)
                assert_attempts_after(backoff_seconds[i] * SECOND, 8);
}

Test(teardown, jobs_added_during_an_outage_wait_for_the_backoff) {
        fake.is_down = true;
        add_jobs("good", 200);
        assert_attempts_after(SECOND, 8);
        fake.is_down = false;
        add_jobs("late", 1);
        ASSERT_EQUAL(fake.success_count, 0);
        assert_attempts_after(2 * SECOND, 201);
        ASSERT_EQUAL(segment.pending_teardown_count, 0);
}

Test(teardown, outage_backoff_is_reset_after_recovery) {
        for (int outage = 1; outage <= 2; outage++) {
                fake.is_down = true;
                add_jobs("good", 20);
                fake.is_down = false;
                assert_attempts_after(SECOND, 20);
                ASSERT_EQUAL(fake.success_count, 20 * outage);
        }
}

Test(teardown, failing_job_does_not_delay_other_jobs) {
        add_jobs("bad", 1);
        for (int i = 1; i <= 50; i++) {
                add_jobs("good", 1);
                ASSERT_EQUAL(fake.success_count, i);
        }
        ASSERT_EQUAL(fake.bad_count, 1);
        assert_attempts_after(SECOND, 1);
        ASSERT_EQUAL(count_in_log("will be retried"), 1);
        ASSERT_EQUAL(count_in_log("circuit breaker"), 0);
        ASSERT_EQUAL(segment.pending_teardown_count, 1);
}

Test(teardown, failed_job_is_retried_during_a_long_round_without_opening_the_circuit) {
        add_jobs("slow", 1);
        add_jobs("bad", 1);
        loop_advance_clock(loop, 600 * SECOND);
        cr_assert_gt(fake.bad_count, 8);
        ASSERT_EQUAL(count_in_log("circuit breaker"), 0);
}

Test(teardown, permanent_failure_is_dropped_at_the_third_attempt) {
        add_jobs("denied", 1);
        loop_advance_clock(loop, 600 * SECOND);
        ASSERT_EQUAL(fake.attempt_count, 3);
        ASSERT_EQUAL(segment.pending_teardown_count, 0);
}

Test(teardown, backlog_of_a_failing_key_does_not_starve_another_key) {
        add_jobs("bad", 2000);
        ASSERT_EQUAL(count_in_log("circuit breaker"), 1);
        add_jobs_for_key(make_key("http://127.0.0.1:2/mcp", nullptr), "good", 1000);
        loop_advance_clock(loop, SECOND);
        ASSERT_EQUAL(fake.success_count, 1000);
}

Test(teardown, stop_leaves_unfinished_jobs_for_the_next_broker) {
        add_jobs("slow", 3);
        fake.is_down = true;
        add_jobs("good", 100);
        stop_queue();

        fake.is_down = false;
        start_queue();
        ASSERT_EQUAL(fake.success_count, 100);
        ASSERT_EQUAL(fake.blocked_count, 3);
        finish_blocked_attempts();
        ASSERT_EQUAL(segment.pending_teardown_count, 0);
        stop_queue();
        cr_assert(!file_exists(JOURNAL));
}

Test(teardown, registered_sessions_are_torn_down_only_after_a_crash) {
        teardown_register(TEARDOWN_DELETE, key, SPAN("unregistered"));
        teardown_register(TEARDOWN_DELETE, key, SPAN("finished"));
        teardown_register(TEARDOWN_DELETE, key, SPAN("slow-first"));
        teardown_unregister(TEARDOWN_DELETE, key, SPAN("unregistered"));
        teardown_add(TEARDOWN_DELETE, key, SPAN("finished"));
        run_pending_work();
        teardown_register(TEARDOWN_DELETE, key, SPAN("slow-last"));
        run_pending_work();
        ASSERT_EQUAL(fake.attempt_count, 1);
        ASSERT_EQUAL(segment.pending_teardown_count, 0);
        crash_queue();

        start_queue();
        ASSERT_EQUAL(fake.blocked_count, 2);
        ASSERT_EQUAL(fake.attempt_count, 2);
}

Test(teardown, restored_job_that_needs_a_credential_waits_for_its_key) {
        struct key *secret_key = make_key(URL, "Authorization: Bearer hunter2");
        struct stat status;

        teardown_register(TEARDOWN_DELETE, secret_key, SPAN("session"));
        run_pending_work();
        CHECK_SYSCALL(stat(JOURNAL, &status) == 0);
        ASSERT_EQUAL(status.st_mode & 0777, 0600);
        ASSERT_CONTAINS(file_read(JOURNAL), " session\n");
        ASSERT_NOT_CONTAINS(file_read(JOURNAL), "hunter2");
        crash_queue();

        start_queue();
        teardown_on_key_available(make_key(URL, "Authorization: Bearer another"));
        loop_advance_clock(loop, 600 * SECOND);
        ASSERT_EQUAL(fake.attempt_count, 0);
        ASSERT_EQUAL(segment.pending_teardown_count, 0);
        stop_queue();

        start_queue();
        teardown_on_key_available(secret_key);
        run_pending_work();
        ASSERT_EQUAL(fake.success_count, 1);
        ASSERT_EQUAL(fake.authorized_count, 1);
}

Test(teardown, restored_commands_wait_for_their_key) {
        teardown_add(TEARDOWN_ON_STOP, key, SPAN("slow"));
        teardown_add(TEARDOWN_ON_STOP, key, SPAN("slow")); /* a pid can be reused */
        run_pending_work();
        ASSERT_EQUAL(count_occurrences(file_read(JOURNAL), "on-stop"), 2);
        crash_queue();

        start_queue();
        loop_advance_clock(loop, 600 * SECOND);
        ASSERT_EQUAL(fake.attempt_count, 0);
        teardown_on_key_available(key);
        run_pending_work();
        ASSERT_EQUAL(fake.blocked_count, 2);
}

Test(teardown, delete_job_expires_after_seven_days) {
        stop_queue();
        write_journal("bad", 6 * SECONDS_PER_DAY, URL);
        start_queue();
        ASSERT_EQUAL(count_in_log("will be retried"), 1);
        stop_queue();
        ASSERT_CONTAINS(file_read(JOURNAL), " bad\n");

        write_journal("bad", 8 * SECONDS_PER_DAY, URL);
        start_queue();
        ASSERT_EQUAL(count_in_log("dropped a teardown job: server is down"), 1);
        ASSERT_EQUAL(segment.pending_teardown_count, 0);
        stop_queue();

        write_journal("keyless", 8 * SECONDS_PER_DAY, nullptr);
        start_queue();
        ASSERT_EQUAL(count_in_log("dropped 1 expired teardown jobs"), 1);
        ASSERT_NOT_CONTAINS(file_read(JOURNAL), "keyless");
}

Test(teardown, record_is_not_appended_to_a_truncated_line) {
        stop_queue();
        write_journal("slow-complete", 0, URL);
        file_write(JOURNAL, "%s0123456789abcdef owed 17", file_read(JOURNAL));
        start_queue();
        add_jobs("slow", 1);
        crash_queue();

        start_queue();
        ASSERT_EQUAL(fake.blocked_count, 2);
        ASSERT_EQUAL(count_in_log("truncated or corrupt"), 1);
}

Test(teardown, compaction_bounds_the_journal_and_keeps_outstanding_records) {
        add_jobs("slow", 1);
        teardown_register(TEARDOWN_DELETE, key, SPAN("slow-registered"));
        add_jobs("good", 20000);
        ASSERT_EQUAL(fake.success_count, 20000);
        cr_assert(count_occurrences(file_read(JOURNAL), "\n") < 1100);
        crash_queue();

        start_queue();
        ASSERT_EQUAL(fake.blocked_count, 2);
        ASSERT_EQUAL(fake.attempt_count, 2);
}

Test(teardown, journal_with_a_newer_version_is_not_modified) {
        stop_queue();
        file_write(JOURNAL, "mcpool-journal 2\nunknown format\n");
        start_queue();
        add_jobs("good", 1);
        add_jobs("bad", 1);
        ASSERT_EQUAL(fake.success_count, 1);
        ASSERT_EQUAL(count_in_log("format version is too new"), 1);
        stop_queue();
        ASSERT_TEXT(file_read(JOURNAL), "mcpool-journal 2\nunknown format\n");
}

Test(teardown, journal_is_rewritten_one_second_after_a_write_error) {
        CHECK_SYSCALL(mkdir(JOURNAL ".new", 0700) == 0);
        add_jobs("bad", 1);
        ASSERT_EQUAL(count_in_log("cannot write the teardown journal"), 1);
        CHECK_SYSCALL(rmdir(JOURNAL ".new") == 0);
        add_jobs("good", 1);
        cr_assert(!file_exists(JOURNAL));
        loop_advance_clock(loop, SECOND);
        ASSERT_CONTAINS(file_read(JOURNAL), " bad-0\n");
}
