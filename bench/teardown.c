/*
 * Queues 100,000 teardown jobs while the handler is blocked, then drains them, with the journal enabled.
 * Prints the job count, the peak memory in bytes excluding the ids, and the drain time in nanoseconds.
 */
#include "broker/teardown/teardown.h"

#include <err.h>
#include <inttypes.h>
#include <semaphore.h>

constexpr int JOB_COUNT = 100000;
constexpr int ID_BYTES = 36; /* a UUID */

static struct segment segment;
static sem_t drained;

/* The queue's thread only. */
static struct teardown_attempt *blocked[TEARDOWN_MAX_IN_FLIGHT];
static size_t blocked_count, done_count;
static bool is_draining;

static void finish_attempt(struct teardown_attempt *attempt) {
        teardown_finish(attempt, nullptr);
        if (++done_count == JOB_COUNT)
                sem_post(&drained);
}

static void on_attempt(struct teardown_attempt *attempt, struct loop *, struct key *, struct span, uint64_t) {
        if (is_draining)
                finish_attempt(attempt);
        else
                blocked[blocked_count++] = attempt;
}

static void on_drain(struct task *) {
        is_draining = true;
        while (blocked_count)
                finish_attempt(blocked[--blocked_count]);
}

static int64_t read_status_bytes(const char *field) {
        FILE *status = fopen("/proc/self/status", "re");
        char line[256];
        int64_t kibibytes = -1;

        while (status && fgets(line, sizeof(line), status))
                if (strncmp(line, field, strlen(field)) == 0)
                        kibibytes = strtoll(line + strlen(field), nullptr, 10);
        if (kibibytes < 0)
                errx(1, "no %s in /proc/self/status", field);
        fclose(status);
        return kibibytes * (int64_t)KIB;
}

static struct key *start_queue(struct loop **loop, const char *directory) {
        static const teardown_handler handlers[TEARDOWN_KIND_COUNT] = { [TEARDOWN_DELETE] = on_attempt };
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        CLEANUP(spec_freep) struct spec *spec = nullptr;
        struct endpoint endpoint;
        struct key *key;

        if (chdir(directory) < 0 || sem_init(&drained, 0, 0) < 0 || loop_new(loop) < 0 || spec_new(&spec) < 0)
                err(1, "cannot set up");
        spec->url = strdup("http://localhost/mcp");
        if (!spec->url || key_intern(&key, spec, nullptr) < 0)
                errx(1, "cannot create the key");
        if (endpoint_init(&endpoint, "socket", &error_message) < 0 ||
            teardown_start(*loop, &endpoint, &segment, handlers, &error_message) < 0 ||
            loop_start(*loop, "teardown") < 0)
                errx(1, "cannot start the queue: %s", buffer_to_string(&error_message));
        return key;
}

int main(int argc, char **argv) {
        struct loop *loop;
        struct task drain;

        if (argc != 2)
                errx(2, "usage: teardown EMPTY-DIRECTORY");

        struct key *key = start_queue(&loop, argv[1]);
        int64_t initial_rss = read_status_bytes("VmRSS:"), initial_file_rss = read_status_bytes("RssFile:");
        for (int i = 0; i < JOB_COUNT; i++) {
                char id[ID_BYTES + 1];

                snprintf(id, sizeof(id), "%0*d", ID_BYTES, i);
                teardown_add(TEARDOWN_DELETE, key, span_from_string(id));
        }
        while (__atomic_load_n(&segment.pending_teardown_count, __ATOMIC_RELAXED) < JOB_COUNT)
                usleep(1000);

        uint64_t start_time = get_monotonic_time();
        loop_post(loop, &drain, on_drain);
        sem_wait(&drained);

        uint64_t elapsed = get_monotonic_time() - start_time;
        int64_t code_size = read_status_bytes("RssFile:") - initial_file_rss; /* paged in on first use */
        printf("%zu %" PRId64 " %" PRIu64 "\n", done_count,
               read_status_bytes("VmHWM:") - initial_rss - code_size - (int64_t)JOB_COUNT * ID_BYTES,
               elapsed);

        teardown_stop();
        loop_join(loop);
        loop_free(loop);
        key_unref(key);
        return 0;
}
