#include "bench/load/broker.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>

#include "bench/wire/http.h"
#include "common/endpoint.h"
#include "common/json.h"
#include "common/options.h"
#include "common/snapshot.h"

struct command get_echo_command(bool is_modern) {
        return COMMAND(get_build_path("bench/echo"), is_modern ? "--modern" : nullptr);
}

static const char *write_file(const char *socket, const char *suffix, struct span text) {
        const char *path = format_string("%s%s", socket, suffix);
        CLEANUP(fd_closep) int fd = CHECK_SYSCALL(open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));

        write_parts(fd, &text, 1);
        return path;
}

static struct span make_config(struct buffer *out, const struct command *server) {
        buffer_append(out, SPAN("{\"mcpServers\":{"));
        for (enum pool_mode mode = MODE_PRIVATE; mode <= MODE_SERIAL; mode++) {
                buffer_printf(out, "%s\"%s\":{\"pool\":{\"mode\":\"%s\"},\"command\":",
                              mode == MODE_PRIVATE ? "" : ",", mode_get_name(mode), mode_get_name(mode));
                json_encode_string(out, span_from_string(server->arguments[0]));
                buffer_append(out, SPAN(",\"args\":["));
                for (size_t i = 1; server->arguments[i]; i++) {
                        buffer_append(out, i > 1 ? SPAN(",") : SPAN_NONE);
                        json_encode_string(out, span_from_string(server->arguments[i]));
                }
                buffer_append(out, SPAN("]}"));
        }
        buffer_append(out, SPAN("}}"));
        return get_span_or_fail(out);
}

static struct command prepare_listener(struct broker *broker) {
        CLEANUP(buffer_deinit) struct buffer config = {};

        if (!broker->server.arguments[0])
                broker->server = get_echo_command(false);
        broker->port = loopback_find_free_port();
        return COMMAND("--listen", format_string("127.0.0.1:%u", broker->port), "--token-file",
                       write_file(broker->socket, ".token", SPAN(BROKER_TOKEN "\n")), "--config",
                       write_file(broker->socket, ".json", make_config(&config, &broker->server)));
}

static const char *read_line(int fd) {
        CLEANUP(stream_deinit) struct stream stream = { .fd = fd };
        struct span line;

        while (!stream_read_line(&stream, &line))
                if (!stream_fill(&stream))
                        fail("mcpoold did not start: %.*s", SPAN_ARGS(buffer_to_span(&stream.bytes)));
        return format_string("%.*s", SPAN_ARGS(line));
}

static const struct segment *map_segment(const char *socket) {
        const char *path =
                read_line(CHECK_SYSCALL(open(format_string("%s" ENDPOINT_SEGMENT, socket), O_RDONLY)));
        CLEANUP(fd_closep) int fd = CHECK_SYSCALL(open(path, O_RDONLY));
        const struct segment *segment = mmap(nullptr, sizeof(*segment), PROT_READ, MAP_SHARED, fd, 0);

        if (segment == MAP_FAILED)
                fail("cannot map %s", path);
        return segment;
}

void broker_start(struct broker *broker) {
        static unsigned started_count;
        char directory[PATH_MAX];
        int ready[2];

        if (!getcwd(directory, sizeof(directory)))
                fail("getcwd: %s", strerror(errno));
        broker->socket = format_string("%s/broker-%u", directory, ++started_count);

        struct command command =
                COMMAND(get_build_path("mcpoold"), "--socket", broker->socket, "--ready-fd", "1");
        if (broker->thread_count)
                command_append(&command, COMMAND("--threads", format_string("%u", broker->thread_count)));
        if (broker->has_listener)
                command_append(&command, prepare_listener(broker));

        CHECK_SYSCALL(pipe2(ready, O_CLOEXEC));
        broker->pid = process_start(&command, -1, ready[1]);
        close(ready[1]);

        const char *error = read_line(ready[0]);
        if (error[0])
                fail("mcpoold did not start: %s", error);
        broker->segment = map_segment(broker->socket);
}

void broker_stop(struct broker *broker) {
        CHECK_SYSCALL(munmap((void *)broker->segment, sizeof(*broker->segment)));
        CHECK_SYSCALL(kill(broker->pid, SIGTERM));
        process_wait(broker->pid);
}

struct record_counts broker_count_records(const struct broker *broker) {
        CLEANUP(snapshot_deinit) struct snapshot snapshot;
        struct record_counts counts = {};

        if (snapshot_take(&snapshot, broker->segment) < 0)
                fail("out of memory");
        for (uint32_t i = 0; i < snapshot.pools_end; i++)
                counts.key_count += record_is_used(&snapshot.pools[i].record);
        for (uint32_t i = 0; i < snapshot.sessions_end; i++)
                counts.session_count += record_is_used(&snapshot.sessions[i].record);
        for (uint32_t i = 0; i < snapshot.leases_end; i++)
                counts.lease_count += record_is_used(&snapshot.leases[i].record);
        return counts;
}

double broker_get_data_memory(const struct broker *broker) {
        /* Unmaps the pages here, because PSS divides a shared page among the processes that map it. */
        CHECK_SYSCALL(madvise((void *)broker->segment, sizeof(*broker->segment), MADV_DONTNEED));
        return process_get_data_memory(broker->pid);
}
