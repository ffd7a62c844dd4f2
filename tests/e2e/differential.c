/*
 * Several clients call, cancel and are killed in a seeded random order: once with a direct server each, and
 * once through the broker. All use the same ids and progress tokens, and each must receive the same bytes in
 * both runs. The environment variable SEED sets the first seed.
 */

#include "tests/e2e/scripted_server.h"

constexpr int CLIENT_COUNT = 4;
constexpr int STEP_COUNT = 300;
constexpr int SEED_COUNT = 3;
#define SERVER "mock_server --cancel drop"

struct client {
        struct host *host;
        int request_count;
        int pending_count;
        int completed_count;              /* all requests below this number are complete or cancelled */
        const char *received[STEP_COUNT]; /* the messages for each request */
};

struct run {
        const char *command;
        bool is_modern;
        unsigned short random[3];
        struct client *clients[CLIENT_COUNT];
        struct client *blocked_client; /* has the only blocked call, which a cancellation or kill ends */
        int blocked_number;
        struct buffer transcript;
};

static int draw_random(struct run *run, int limit) {
        return (int)(nrand48(run->random) % limit);
}

/* Formats the id, which is also the progress token, of a client's request `number`. */
static const char *format_request_id(int number) {
        static const char *const prefixes[] = { "", "'", "'call ", "9007199254740" };
        const char *prefix = prefixes[number % ARRAY_SIZE(prefixes)];

        return format_string("%s%d%s", prefix, 1000 + number, prefix[0] == '\'' ? "'" : "");
}

static int parse_request_number(const char *id) {
        return (int)strtol(id + strlen(id) - 3, nullptr, 10);
}

static struct client *client_new(struct run *run) {
        struct client *client = track_allocation(calloc(1, sizeof(*client)));

        client->host = host_start_script("exec %s", run->command);
        if (run->is_modern)
                host_use_modern_protocol(client->host, "{}");
        else
                client->received[client->request_count++] =
                        get_json_source(host_initialize(client->host, "{}"));
        return client;
}

static int client_request(struct client *client, const char *method, const char *params) {
        const char *meta = client->host->meta, *id = format_request_id(client->request_count);

        host_send(client->host,
                  "{'jsonrpc':'2.0','id':%s,'method':'%s','params':{%s'_meta':{%s%s'progressToken':%s}}}", id,
                  method, params, meta ? meta : "", meta ? "," : "", id);
        client->received[client->request_count] = "";
        client->pending_count++;
        return client->request_count++;
}

static int client_call(struct client *client, const char *tool, const char *arguments) {
        return client_request(client, "tools/call",
                              format_string("'name':'%s','arguments':%s,", tool, arguments));
}

static void client_receive(struct client *client) {
        json_object *message = host_read_message(client->host);

        cr_assert_not_null(message, "EOF before all responses arrived");
        bool is_response = has_json_value(message, "/id");
        int number =
                parse_request_number(get_json_string(message, is_response ? "/id" : "/params/progressToken"));

        cr_assert(number >= client->completed_count && number < client->request_count,
                  "message for no pending request: %s", get_json_source(message));
        client->received[number] =
                format_string("%s%s\n", client->received[number], get_json_source(message));
        client->pending_count -= is_response;
}

/*
 * Appends the responses to the transcript in request order, since calls overlap. The order of messages within
 * each call is preserved.
 */
static void client_wait_for_responses(struct run *run, struct client *client) {
        while (client->pending_count > 0)
                client_receive(client);
        for (; client->completed_count < client->request_count; client->completed_count++)
                buffer_printf(&run->transcript, "%s\n", client->received[client->completed_count]);
}

static void cancel_blocked_call(struct run *run) {
        if (!run->blocked_client)
                return;
        send_notification(run->blocked_client->host, "cancelled", "{'requestId':%s}",
                          format_request_id(run->blocked_number));
        run->blocked_client->pending_count--;
        run->blocked_client = nullptr;
}

static void run_random_step(struct run *run, int step) {
        int index = draw_random(run, CLIENT_COUNT), action = draw_random(run, 20),
            delay = draw_random(run, 3) == 0 ? draw_random(run, 6) : 0;
        struct client *client = run->clients[index];

        if (action < 6) {
                client_call(client, "echo",
                            format_string("{'text':'client %d, step %d. ','times':%d,'delay':%d}", index,
                                          step, 1 << draw_random(run, 13), delay));
        } else if (action < 11) {
                client_call(client, "progress",
                            format_string("{'steps':%d,'delay':%d}", draw_random(run, 5), delay));
        } else if (action == 11) {
                client_call(client, "absent", "{}");
        } else if (action == 12) {
                client_request(client, "tools/list", "");
        } else if (action < 16 && !run->blocked_client) {
                run->blocked_client = client;
                run->blocked_number = client_call(client, "progress", "{'after':'never'}");
        } else if (action < 17) {
                cancel_blocked_call(run);
        } else if (action < 19) {
                cancel_blocked_call(run); /* in serial mode, it blocks all other calls */
                client_wait_for_responses(run, client);
        } else {
                host_kill(client->host);
                if (run->blocked_client == client)
                        run->blocked_client = nullptr;
                cancel_blocked_call(run);
                run->clients[index] = client_new(run);
        }
}

static const char *record_transcript(const char *command, bool is_modern, unsigned short seed) {
        struct run run = { .command = command, .is_modern = is_modern, .random = { 0, seed, seed } };

        for (int index = 0; index < CLIENT_COUNT; index++)
                run.clients[index] = client_new(&run);
        for (int step = 0; step < STEP_COUNT; step++)
                run_random_step(&run, step);
        cancel_blocked_call(&run);
        for (int index = 0; index < CLIENT_COUNT; index++) {
                client_wait_for_responses(&run, run.clients[index]);
                ASSERT_EQUAL(host_finish(run.clients[index]->host), 0);
                cr_assert_null(host_read_message(run.clients[index]->host),
                               "a message arrived after the last response");
        }
        return track_allocation((char *)buffer_to_string(&run.transcript));
}

static void assert_matches_direct_run(const char *options) {
        const char *command = format_string("mcpool run %s --drain-timeout 10ms -- " SERVER, options);
        const char *seed_text = getenv("SEED");
        long first_seed = seed_text ? strtol(seed_text, nullptr, 10) : 1;

        for (int i = 0; i < 2 * SEED_COUNT; i++) {
                unsigned short seed = (unsigned short)(first_seed + i / 2);
                const char *direct = record_transcript(SERVER, i % 2, seed);
                const char *pooled = record_transcript(command, i % 2, seed);
                size_t offset = 0;

                cr_assert_gt(count_occurrences(direct, "notifications/progress"), STEP_COUNT / 10);
                while (direct[offset] && direct[offset] == pooled[offset])
                        offset++;
                if (direct[offset] != pooled[offset]) {
                        offset -= MIN(offset, 100);
                        fail_test("seed %u differs\ndirect: %.400s\npooled: %.400s", seed, direct + offset,
                                  pooled + offset);
                }
        }
        WAIT_UNTIL(count_leases() == 0);
}

DAEMON_SUITE(differential);

Test(differential, private_mode_matches_direct_connection) {
        assert_matches_direct_run("");
}

Test(differential, private_mode_with_spares_matches_direct_connection) {
        assert_matches_direct_run("--spares 2");
}

Test(differential, reuse_mode_matches_direct_connection) {
        assert_matches_direct_run("--mode reuse");
}

Test(differential, shared_mode_matches_direct_connection) {
        assert_matches_direct_run("--mode shared");
}

Test(differential, shared_mode_with_two_processes_matches_direct_connection) {
        assert_matches_direct_run("--mode shared --max 2");
}

Test(differential, serial_mode_matches_direct_connection) {
        assert_matches_direct_run("--mode serial");
}
