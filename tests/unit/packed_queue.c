#include "broker/teardown/packed_queue.h"

#include "tests/support/assertions.h"

static struct span make_id(unsigned number) {
        static const char *letters;

        if (!letters)
                letters = repeat_string("abcdefg", 6000);
        return (struct span){ letters + number % 7, number % 500 == 0 ? 40000 : number % 90 };
}

static void check_entry(void *context, const void *header, struct span id) {
        unsigned *expected = context;

        CHECK_SYSCALL(memcmp(header, expected, sizeof(*expected)) == 0 && span_equal(id, make_id(*expected)));
        ++*expected;
}

Test(packed_queue, preserves_order_across_push_pop_and_concat) {
        struct packed_queue queue, source;
        unsigned pushed_count = 0, popped_count = 0, number, seed = 1;

        packed_queue_init(&queue, sizeof(number));
        packed_queue_init(&source, sizeof(number));
        for (int round = 0; round < 300; round++) {
                struct packed_queue *target = round % 2 ? &queue : &source;

                for (int n = rand_r(&seed) % 200; n > 0; n--, pushed_count++)
                        ASSERT_EQUAL(packed_queue_push(target, &pushed_count, make_id(pushed_count)), 0);
                packed_queue_concat(&queue, &source);

                unsigned expected = popped_count;
                packed_queue_visit(&queue, check_entry, &expected);
                ASSERT_EQUAL(expected, pushed_count);

                for (int n = rand_r(&seed) % 200; n > 0 && queue.count; n--, packed_queue_pop(&queue))
                        check_entry(&popped_count, &number, packed_queue_peek(&queue, &number));
        }
        packed_queue_deinit(&queue);
}
