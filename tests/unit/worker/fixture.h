#pragma once

/*
 * One worker on a manual clock, for the tests of broker/pool and broker/proxy. The store, the scope file and
 * the reclaimer are real. Servers are fakes that record what they are sent, and answer only when a test does.
 * In the JSON that these functions take, each ' stands for ".
 */

#include "broker/proxy/lease.h"
#include "broker/proxy/router.h"
#include "tests/support/support.h"

struct fake_server {
        struct upstream upstream;
        struct session *session; /* nullptr once it has exited */
        json_object *received;   /* an array of the messages that no test has taken */
        bool is_closed;
        bool is_first_start_pending;
        struct deferred exit;
};

struct fixture {
        struct loop *loop;
        struct store *store;
        struct scope_file *scope_file;
        struct router *router;
        struct worker *worker;
        const struct shared_counters *counters;
        struct fake_server servers[16]; /* in order of their start */
        size_t server_count;

        /* What the process sampler finds. */
        uint64_t cpu_time_step; /* added at each sample */
        bool is_listening;
};

extern struct fixture fixture;

/* Defines a test that runs in a new fixture. The test of transition coverage runs them all again. */
#define WORKER_TEST(suite, name)                                                                             \
        static void run_##name(void);                                                                        \
        [[gnu::constructor]] static void register_##name(void) {                                             \
                register_worker_test(run_##name);                                                            \
        }                                                                                                    \
        Test(suite, name, .init = sandbox_open, .fini = sandbox_close) {                                     \
                run_worker_test(run_##name);                                                                 \
        }                                                                                                    \
        static void run_##name(void)

void register_worker_test(void (*test)(void));
void run_worker_test(void (*test)(void)); /* afterwards stops the worker, and asserts that no pool is left */
void run_all_worker_tests(void);
uint8_t get_reached_states(const uint8_t *transitions, unsigned from_state); /* their BIT()s, so far */

void advance_clock(uint64_t duration);
void run_pending_work(void);
void run_admin_command(enum admin_command_type type, const char *name);

/* `options` is a list such as "mode=reuse max=1". */
struct spec *create_spec(const char *options);
struct key *intern_key(const struct spec *spec, const char *name);
struct client_id register_client(void);
struct message *parse_message(const char *format, ...) PRINTF_LIKE(1);
json_object *splice_to_json(const struct splice *splice);
json_object *pop_message(json_object *messages); /* fails the test if there is none */

struct fake_server *get_server(size_t index); /* fails the test if it has not been started */
size_t server_count_received(const struct fake_server *server);
json_object *server_receive(struct fake_server *server, const char *method); /* asserts the next method */

/* Each of these then runs the pending work. */
void server_send(struct fake_server *server, const char *format, ...) PRINTF_LIKE(2);
void server_respond(struct fake_server *server, json_object *request, const char *result);
void server_fail(struct fake_server *server, enum upstream_failure failure);
void server_reject_as_expired(struct fake_server *server, json_object *request);

/* Asserts that `condition` is false until one nanosecond before `duration` has passed, and true then. */
#define ASSERT_BECOMES_TRUE_AFTER(duration, condition)                                                       \
        do {                                                                                                 \
                advance_clock((duration) - 1);                                                               \
                cr_assert(!(condition), "true too early: " #condition);                                      \
                advance_clock(1);                                                                            \
                cr_assert(condition, "still false: " #condition);                                            \
        } while (0)
