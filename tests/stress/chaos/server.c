/* The mock server. It ignores cancellation, as real servers may, and reports which hosts it has served. */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/mman.h>

#include "common/keeper.h"
#include "common/proctree.h"
#include "tests/stress/chaos/chaos.h"

constexpr unsigned MAX_RUNNING = 256;

struct running_call {
        int64_t id;
        int64_t nonce;
        int64_t host;
        uint64_t due_at;
};

static struct running_call running_calls[MAX_RUNNING];
static size_t running_count;
static struct server_report statistics;
static int64_t last_caller;

_Atomic uint8_t *map_execution_counts(void) {
        CLEANUP(fd_closep) int fd = open(EXECUTION_COUNT_FILE, O_RDWR | O_CREAT, 0600);
        INVARIANT(fd >= 0 && ftruncate(fd, MAX_NONCES) == 0);

        void *execution_counts = mmap(nullptr, MAX_NONCES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        INVARIANT(execution_counts != MAP_FAILED);
        return execution_counts;
}

static int64_t get_integer_argument(const struct message *call, const char *name) {
        int64_t value;

        INVARIANT(json_to_integer(json_get(json_get(call->params, "arguments"), name), &value));
        return value;
}

static void begin_call(_Atomic uint8_t *execution_counts, const struct message *message) {
        struct running_call call = { .nonce = get_integer_argument(message, "nonce"),
                                     .host = get_integer_argument(message, "host") };

        INVARIANT(json_to_integer(message->id, &call.id) && running_count < MAX_RUNNING);
        atomic_fetch_add(&execution_counts[call.nonce], 1);
        call.due_at =
                get_monotonic_time() + (uint64_t)get_integer_argument(message, "delay_ms") * MILLISECOND;
        statistics.caller_count += get_integer_argument(message, "caller") != last_caller;
        last_caller = get_integer_argument(message, "caller");
        statistics.overlap_count += running_count > 0;
        for (size_t i = 0; i < running_count; i++)
                statistics.cross_client_count += running_calls[i].host != call.host;
        running_calls[running_count++] = call;
}

static void handle_line(_Atomic uint8_t *execution_counts, struct span line) {
        struct message message;
        struct parse_error error;

        INVARIANT(message_parse(&message, line, &error));
        if (message.method == METHOD_TOOLS_CALL)
                begin_call(execution_counts, &message);
        else if (message.kind == MESSAGE_REQUEST)
                printf("{\"jsonrpc\":\"2.0\",\"id\":%.*s,\"result\":{\"protocolVersion\":\"2025-11-25\","
                       "\"capabilities\":{}}}\n",
                       SPAN_ARGS(message.id));
}

/* Some responses exceed the pipe capacity, so that a kill can truncate them. */
static void finish_due_calls(void) {
        for (size_t i = running_count; i-- > 0;) {
                struct running_call call = running_calls[i];

                if (call.due_at > get_monotonic_time())
                        continue;
                running_calls[i] = running_calls[--running_count];
                printf("{\"jsonrpc\":\"2.0\",\"id\":%" PRId64 ",\"result\":{\"report\":[%" PRId64
                       ",%d,%s,%" PRId64 ",%" PRId64 ",%" PRId64 "],\"pad\":\"%*s\"}}\n",
                       call.id, call.nonce, getpid(), getenv("TENANT"), statistics.caller_count,
                       statistics.overlap_count, statistics.cross_client_count, call.nonce % 64 ? 0 : 200000,
                       "");
        }
}

static void spawn_orphan(void) {
        if (fork() == 0) {
                setsid();
                if (fork() == 0)
                        pause();
                _exit(0);
        }
}

int server_main(void) {
        CLEANUP(buffer_deinit) struct buffer input = {};
        _Atomic uint8_t *execution_counts = map_execution_counts();
        bool is_supervised = !getenv(CLEAN_EXIT_VARIABLE) && proctree_has_name(getppid(), KEEPER_PROGRAM);

        if (is_supervised && getpid() % 16 == 0)
                spawn_orphan();
        for (;;) {
                finish_due_calls();
                fflush(stdout);
                if (poll(&(struct pollfd){ .fd = STDIN_FILENO, .events = POLLIN }, 1,
                         running_count ? 1 : -1) <= 0)
                        continue;

                ssize_t count = read(STDIN_FILENO, buffer_reserve(&input, 4 * KIB), 4 * KIB);
                if (count <= 0)
                        break;
                input.size += (size_t)count;
                for (const char *end; (end = memchr(input.data, '\n', input.size));
                     buffer_drop(&input, (size_t)(end - input.data) + 1))
                        handle_line(execution_counts,
                                    (struct span){ input.data, (size_t)(end - input.data) });
        }
        /* Some servers ignore both EOF and SIGTERM. */
        if (is_supervised && getpid() % 256 == 1 && signal(SIGTERM, SIG_IGN) != SIG_ERR)
                for (;;)
                        pause();
        return 0;
}
