#include "common/snapshot.h"

#include "common/metrics.h"
#include "tests/support/support.h"

SANDBOX_SUITE(snapshot);

static struct segment *make_segment(uint32_t used_count) {
        struct segment *segment = track_allocation(aligned_alloc(alignof(struct segment), sizeof(*segment)));

        memset(segment, 0, sizeof(*segment));
        segment->client_table.used_count = used_count;
        segment->pool_table.used_count = used_count;
        segment->session_table.used_count = used_count;
        segment->lease_table.used_count = used_count;
        return segment;
}

static void add_pool(struct segment *segment, uint32_t index, const char *name) {
        segment->pools[index].record.state_word = state_word_make(1, 0, RECORD_LIVE);
        snprintf(segment->pools[index].name, sizeof(segment->pools[index].name), "%s", name);
        segment->sessions[index].record.state_word = state_word_make(1, 0, SESSION_IDLE);
        segment->sessions[index].pool = index;
}

static const char *format_metrics(const struct segment *segment) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        metrics_write(segment, &text);
        cr_assert(!text.failed);
        return format_string("%s", buffer_to_string(&text));
}

static void assert_promtool_accepts(const char *metrics) {
        require_command("promtool");
        file_write("metrics.txt", "%s", metrics);
        run_and_get_stdout("promtool check metrics <metrics.txt");
}

Test(snapshot, random_segment_yields_valid_indexes_and_metrics) {
        struct segment *segment = make_segment(0);
        CLEANUP(snapshot_deinit) struct snapshot snapshot = {};
        unsigned short seed[3] = { 7 };

        for (size_t i = 0; i < sizeof(*segment); i++)
                ((unsigned char *)segment)[i] = (unsigned char)nrand48(seed);
        segment->pool_table.used_count = UINT32_MAX;
        ASSERT_EQUAL(snapshot_take(&snapshot, segment), 0);

        ASSERT_EQUAL(snapshot.pools_end, SEGMENT_MAX_POOLS);
        size_t violation_count = 0;
        for (uint32_t i = 0; i < snapshot.pools_end; i++)
                violation_count += !memchr(snapshot.pools[i].name, '\0', sizeof(snapshot.pools[i].name)) ||
                                   !memchr(snapshot.pools[i].key_difference, '\0',
                                           sizeof(snapshot.pools[i].key_difference));
        for (uint32_t i = 0; i < snapshot.sessions_end; i++)
                violation_count +=
                        snapshot.sessions[i].pool >= snapshot.pools_end ||
                        state_word_get_owner(snapshot.sessions[i].record.state_word) >= snapshot.clients_end;
        for (uint32_t i = 0; i < snapshot.leases_end; i++)
                violation_count +=
                        snapshot.leases[i].pool >= snapshot.pools_end ||
                        snapshot.leases[i].session >= snapshot.sessions_end ||
                        state_word_get_owner(snapshot.leases[i].record.state_word) >= snapshot.clients_end;
        ASSERT_EQUAL(violation_count, 0);
        assert_promtool_accepts(format_metrics(segment));
}

Test(snapshot, free_record_is_zeroed) {
        struct segment *segment = make_segment(1);
        CLEANUP(snapshot_deinit) struct snapshot snapshot = {};

        add_pool(segment, 1, "gone");
        segment->pools[1].record.state_word = state_word_make(2, 0, RECORD_FREE);
        ASSERT_EQUAL(snapshot_take(&snapshot, segment), 0);
        ASSERT_TEXT(snapshot.pools[1].name, "");
}

Test(snapshot, percentile_is_upper_bound_of_bucket) {
        uint64_t buckets[SEGMENT_LATENCY_BUCKETS] = {};

        ASSERT_EQUAL(latency_get_percentile(buckets, 50), 0);
        buckets[3] = 50;
        buckets[10] = 49;
        buckets[SEGMENT_LATENCY_BUCKETS - 1] = 1;
        ASSERT_EQUAL(latency_get_percentile(buckets, 50), 8 * MICROSECOND);
        ASSERT_EQUAL(latency_get_percentile(buckets, 51), 1024 * MICROSECOND);
        ASSERT_EQUAL(latency_get_percentile(buckets, 99), 1024 * MICROSECOND);
        ASSERT_EQUAL(latency_get_percentile(buckets, 100), TIMEOUT_INFINITE);
}

Test(snapshot, histogram_is_cumulative_and_summed_over_workers) {
        struct segment *segment = make_segment(0);

        segment->counters[0] = (struct shared_counters){ .latency[1] = 2, .latency_sum = SECOND };
        segment->counters[5] = (struct shared_counters){ .latency[10] = 3, .latency_sum = SECOND / 2 };
        segment->counters[5].latency[SEGMENT_LATENCY_BUCKETS - 1] = 1;

        const char *metrics = format_metrics(segment);
        ASSERT_CONTAINS(metrics, "_bucket{le=\"0.000001\"} 0\n");
        ASSERT_CONTAINS(metrics, "_bucket{le=\"0.000512\"} 2\n");
        ASSERT_CONTAINS(metrics, "_bucket{le=\"0.001024\"} 5\n");
        ASSERT_CONTAINS(metrics, "_bucket{le=\"+Inf\"} 6\n");
        ASSERT_CONTAINS(metrics, "_seconds_sum 1.500000\nmcpool_call_duration_seconds_count 6\n");
}

Test(snapshot, labels_are_escaped_and_equal_pool_names_share_a_series) {
        struct segment *segment = make_segment(3);

        add_pool(segment, 1, "a\"} 1\nb\\\xff");
        add_pool(segment, 2, "twin");
        add_pool(segment, 3, "twin");

        const char *metrics = format_metrics(segment);
        ASSERT_CONTAINS(metrics, "mcpool_pool_sessions{pool=\"a\\\"} 1\\\\x0ab\\\\\\\\xff\"} 1\n");
        ASSERT_CONTAINS(metrics, "mcpool_pool_sessions{pool=\"twin\"} 2\n");
        assert_promtool_accepts(metrics);
}

Test(snapshot, pool_names_above_limit_are_summed) {
        struct segment *segment = make_segment(METRICS_MAX_POOL_NAMES + 10);

        for (uint32_t i = 1; i <= METRICS_MAX_POOL_NAMES + 10; i++)
                add_pool(segment, i, format_string("server-%u", i));

        const char *metrics = format_metrics(segment);
        ASSERT_EQUAL(count_occurrences(metrics, "mcpool_pool_sessions{"), METRICS_MAX_POOL_NAMES + 1);
        ASSERT_CONTAINS(metrics, "mcpool_pool_sessions{pool=\"(other)\"} 10\n");
}
