#include "tests/unit/worker/fixture.h"

#include "broker/store/scope_file.h"
#include "common/endpoint.h"
#include "tests/unit/manual_clock.h"

struct fixture fixture;

static void (*registered_tests[64])(void);
static size_t registered_test_count;

static struct {
        const uint8_t *transitions;
        uint8_t reached_states[8];
} machines[4];

/* See unit.mk. */
void __real_check_transition(const uint8_t *transitions, unsigned from_state, unsigned to_state);
void __wrap_check_transition(const uint8_t *transitions, unsigned from_state, unsigned to_state);
void __real_teardown_on_key_available(struct key *key), __wrap_teardown_on_key_available(struct key *key);
uint64_t __real_proctree_get_cpu_time(pid_t root), __wrap_proctree_get_cpu_time(pid_t root);
bool __real_proctree_is_listening(pid_t root), __wrap_proctree_is_listening(pid_t root);

static uint8_t *find_reached_states(const uint8_t *transitions) {
        size_t i = 0;

        while (machines[i].transitions && machines[i].transitions != transitions)
                INVARIANT(++i < ARRAY_SIZE(machines));
        machines[i].transitions = transitions;
        return machines[i].reached_states;
}

void __wrap_check_transition(const uint8_t *transitions, unsigned from_state, unsigned to_state) {
        __real_check_transition(transitions, from_state, to_state);
        find_reached_states(transitions)[from_state] |= BIT(to_state);
}

uint8_t get_reached_states(const uint8_t *transitions, unsigned from_state) {
        return find_reached_states(transitions)[from_state];
}

void __wrap_teardown_on_key_available(struct key *key) {
        if (!fixture.loop)
                __real_teardown_on_key_available(key);
}

uint64_t __wrap_proctree_get_cpu_time(pid_t root) {
        static uint64_t cpu_time;

        return fixture.loop ? cpu_time += fixture.cpu_time_step : __real_proctree_get_cpu_time(root);
}

bool __wrap_proctree_is_listening(pid_t root) {
        return fixture.loop ? fixture.is_listening : __real_proctree_is_listening(root);
}

void advance_clock(uint64_t duration) {
        loop_advance_clock(fixture.loop, duration);
}

void run_pending_work(void) {
        advance_clock(0);
}

void run_admin_command(enum admin_command_type type, const char *name) {
        CHECK_SYSCALL(router_broadcast(fixture.router, type, span_from_string(name), nullptr, nullptr) == 0);
        run_pending_work();
}

struct spec *create_spec(const char *options) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct span remaining = span_from_string(options);
        struct spec *spec;

        CHECK_SYSCALL(spec_new(&spec) == 0 && string_list_add(&spec->arguments, SPAN("server")) == 0);
        spec->executable = strdup("/nonexistent/server");
        while (remaining.size) {
                struct span value = span_split(&remaining, ' '), name = span_split(&value, '=');

                if (option_find(name) < 0 ||
                    options_set(&spec->options, option_find(name), value, &error_message) < 0)
                        fail_test("bad option %.*s: %s", SPAN_ARGS(name), buffer_to_string(&error_message));
        }
        return track_allocation(spec);
}

struct key *intern_key(const struct spec *spec, const char *name) {
        struct key *key;

        CHECK_SYSCALL(key_intern(&key, spec, name) == 0);
        return key;
}

struct client_id register_client(void) {
        struct client_id client;

        CHECK_SYSCALL(router_register_client(fixture.router, getpid(), 0, &client) == 0);
        return client;
}

struct message *parse_message(const char *format, ...) {
        struct message *message = track_allocation(malloc(sizeof(*message)));
        const char *text = replace_single_quotes(FORMAT_ARGUMENTS(format));
        struct parse_error error;

        if (!message_parse(message, span_from_string(text), &error))
                fail_test("not a message: %s", text);
        return message;
}

json_object *splice_to_json(const struct splice *splice) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        splice_append(splice, &text);
        return parse_json(format_string("%s", buffer_to_string(&text)));
}

json_object *pop_message(json_object *messages) {
        if (json_object_array_length(messages) == 0)
                fail_test("no message has been received");

        json_object *message = json_object_get(json_object_array_get_idx(messages, 0));
        json_object_array_del_idx(messages, 0, 1);
        return message;
}

static struct fake_server *server_from_upstream(struct upstream *upstream) {
        return CONTAINER_OF(upstream, struct fake_server, upstream);
}

static void record_message(struct upstream *upstream, const struct splice *splice, uint64_t) {
        json_object_array_add(server_from_upstream(upstream)->received,
                              json_object_get(splice_to_json(splice)));
}

static void ignore_pause(struct upstream *, bool) {
}

static bool is_first_start_pending(struct upstream *upstream) {
        return server_from_upstream(upstream)->is_first_start_pending;
}

static void on_server_exit(struct deferred *exit) {
        struct fake_server *server = CONTAINER_OF(exit, struct fake_server, exit);

        server->session = nullptr;
        server->upstream.events->on_closed(&server->upstream);
}

static void close_server(struct upstream *upstream, enum upstream_close_mode) {
        struct fake_server *server = server_from_upstream(upstream);

        cr_assert_not(server->is_closed);
        server->is_closed = true;
        loop_defer(fixture.loop, &server->exit, on_server_exit);
}

static int open_server(struct upstream **out, const struct upstream_request *request, struct binding *) {
        static const struct upstream_ops ops = {
                .send = record_message,
                .cancel = record_message,
                .pause = ignore_pause,
                .is_first_start_pending = is_first_start_pending,
                .close = close_server,
        };

        cr_assert_lt(fixture.server_count, ARRAY_SIZE(fixture.servers));
        struct fake_server *server = &fixture.servers[fixture.server_count++];
        *server = (struct fake_server){
                .upstream = { .ops = &ops, .events = request->events, .owner = request->owner },
                .session = request->owner,
                .received = parse_json("[]"),
        };
        *out = &server->upstream;
        return 0;
}

struct fake_server *get_server(size_t index) {
        if (index >= fixture.server_count)
                fail_test("server %zu has not been started", index);
        return &fixture.servers[index];
}

size_t server_count_received(const struct fake_server *server) {
        return json_object_array_length(server->received);
}

json_object *server_receive(struct fake_server *server, const char *method) {
        json_object *message = pop_message(server->received);

        ASSERT_TEXT(get_json_string(message, "/method"), method);
        return message;
}

void server_send(struct fake_server *server, const char *format, ...) {
        server->upstream.events->on_message(&server->upstream, parse_message("%s", FORMAT_ARGUMENTS(format)),
                                            0);
        run_pending_work();
}

void server_respond(struct fake_server *server, json_object *request, const char *result) {
        server_send(server, "{'id':%s,'result':%s}", get_json_string(request, "/id"), result);
}

void server_fail(struct fake_server *server, enum upstream_failure failure) {
        server->upstream.events->on_failed(&server->upstream, failure, "injected failure");
        run_pending_work();
}

void server_reject_as_expired(struct fake_server *server, json_object *request) {
        server->upstream.events->on_request_unprocessed(&server->upstream,
                                                        (uint64_t)get_json_integer(request, "/id"),
                                                        span_from_string(get_json_source(request)));
        run_pending_work();
}

static void open_fixture(void) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        static unsigned fixture_count;
        struct endpoint endpoint;

        fixture = (struct fixture){};
        CHECK_SYSCALL(loop_new(&fixture.loop) == 0);
        loop_use_manual_clock(fixture.loop, 1000 * SECOND);
        CHECK_SYSCALL(store_new(&fixture.store, &fixture.loop, 1, ARRAY_SIZE(fixture.servers)) == 0);
        CHECK_SYSCALL(endpoint_init(&endpoint, get_sandbox_path(format_string("socket%u", fixture_count++)),
                                    &error_message) == 0);
        CHECK_SYSCALL(scope_file_open(&fixture.scope_file, &endpoint, &error_message) == 0);
        CHECK_SYSCALL(router_new(&fixture.router, fixture.store, fixture.scope_file, fixture.loop,
                                 fixture.loop) == 0);
        fixture.router->session_handler.open_upstream = open_server;
        fixture.worker = router_get_worker(fixture.router, 0);
        fixture.counters = fixture.worker->counters;
}

void run_worker_test(void (*test)(void)) {
        open_fixture();
        test();

        if (!fixture.worker->is_stopping)
                run_admin_command(ADMIN_STOP, "");
        advance_clock(600 * SECOND);
        cr_assert_null(fixture.worker->pools);
        ASSERT_EQUAL(fixture.store->segment->session_count, 0);

        store_free(fixture.store);
        router_free(fixture.router);
        scope_file_free(fixture.scope_file);
        fixture.loop = loop_free(fixture.loop);
}

void register_worker_test(void (*test)(void)) {
        INVARIANT(registered_test_count < ARRAY_SIZE(registered_tests));
        registered_tests[registered_test_count++] = test;
}

void run_all_worker_tests(void) {
        for (size_t i = 0; i < registered_test_count; i++)
                run_worker_test(registered_tests[i]);
}
