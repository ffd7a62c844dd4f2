#include "tests/support/mock_log.h"

#include "tests/support/sandbox.h"

struct entry {
        pid_t server;
        const char *event;
};

const char *read_mock_log(void) {
        return file_read(get_sandbox_path(MOCK_LOG_FILE));
}

/* Advances `cursor` past the next complete line whose event contains `part`. Overwrites newlines with NUL. */
static bool read_next_entry(char **cursor, const char *part, struct entry *out) {
        for (char *end; (end = strchr(*cursor, '\n'));) {
                char *event;

                *end = '\0';
                out->server = (pid_t)strtol(*cursor, &event, 10);
                out->event = event + 1;
                *cursor = end + 1;
                if (strstr(out->event, part))
                        return true;
        }
        return false;
}

int mock_log_count_for_server(pid_t server, const char *part) {
        char *cursor = (char *)read_mock_log();
        int count = 0;

        for (struct entry entry; read_next_entry(&cursor, part, &entry);)
                count += server == 0 || entry.server == server;
        return count;
}

int mock_log_count(const char *part) {
        return mock_log_count_for_server(0, part);
}

static json_object *find_received(const char *part) {
        static const char prefix[] = "received ";
        char *cursor = (char *)read_mock_log();

        for (struct entry entry; read_next_entry(&cursor, part, &entry);)
                if (strncmp(entry.event, prefix, strlen(prefix)) == 0)
                        return parse_json(entry.event + strlen(prefix));
        return nullptr;
}

json_object *mock_wait_for_message(const char *part) {
        uint64_t deadline = get_monotonic_time() + WAIT_TIMEOUT;
        json_object *message;

        while (!(message = find_received(part)))
                if (!sleep_before_deadline(deadline))
                        fail_test("no server received %s:\n%s", part, read_mock_log());
        return message;
}

struct pids mock_list_servers(void) {
        char *cursor = (char *)read_mock_log();
        struct pids pids = {
                track_allocation(calloc((size_t)count_occurrences(cursor, "\n") + 1, sizeof(pid_t))), 0
        };

        for (struct entry entry; read_next_entry(&cursor, "started", &entry);)
                if (strcmp(entry.event, "started") == 0)
                        pids.items[pids.count++] = entry.server;
        return pids;
}

pid_t mock_wait_for_server(size_t number) {
        WAIT_UNTIL(mock_list_servers().count >= number);
        return mock_list_servers().items[number - 1];
}

int start_blocked_call(struct host *host, const char *tool, const char *release_file) {
        const char *member = format_string("\"after\":\"%s\"", release_file);
        int initial_count = mock_log_count(member);
        int id = host_start_call(host, tool, "{%s}", member);

        WAIT_UNTIL(mock_log_count(member) > initial_count);
        return id;
}
