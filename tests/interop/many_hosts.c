/* Several hosts on the official servers: parking, sharing, and isolation between the hosts. */

#include <sys/stat.h>

#include "tests/support/support.h"

#define EVERYTHING "mcp-server-everything"
#define FILESYSTEM "mcp-server-filesystem"
#define MEMORY "mcp-server-memory"
#define THINKING "mcp-server-sequential-thinking"

#define ALL_CAPABILITIES "{'roots':{},'sampling':{},'elicitation':{'form':{},'url':{}}}"
#define DOCUMENT "{'uri':'demo://resource/static/document/architecture.md'}"
#define HOST_COUNT 6

static struct host *connect_with_capabilities(const char *capabilities, const char *arguments) {
        struct host *host = host_start("%s", arguments);

        get_json_value(host_initialize(host, capabilities), "/result");
        return host;
}

/* Returns the response to request `id`. Meanwhile responds to each roots/list with `root`. */
static json_object *wait_for_response_serving_root(struct host *host, int id, const char *root) {
        for (json_object *message; (message = host_read_message(host));) {
                if (!has_json_value(message, "/method") && get_json_integer(message, "/id") == id)
                        return message;
                if (strcmp(get_json_string(message, "/method"), "roots/list") == 0)
                        host_respond(
                                host, message,
                                format_string("{'roots':[{'uri':'file://%s'}]}", get_sandbox_path(root)));
        }
        fail_test("EOF before the response to request %d", id);
}

static const char *read_secret(struct host *host, const char *root) {
        int id = host_start_call(host, "read_text_file", "{'path':'%s'}", get_sandbox_path("a/secret"));

        return get_response_text(wait_for_response_serving_root(host, id, root));
}

static void make_roots(void) {
        CHECK_SYSCALL(mkdir("a", 0700) == 0 && mkdir("b", 0700) == 0);
        file_write("a/secret", "the secret");
}

static void assert_roots_are_isolated(const char *mode) {
        const char *arguments = format_string("--mode %s -- " FILESYSTEM " b", mode);

        make_roots();
        struct host *owner = connect_with_capabilities("{'roots':{}}", arguments);
        WAIT_UNTIL(strcmp(read_secret(owner, "a"), "the secret") == 0);
        ASSERT_EQUAL(host_finish(owner), 0);

        struct host *rootless = connect_with_capabilities("{}", arguments);
        ASSERT_CONTAINS(read_secret(rootless, "b"), "Access denied");
        ASSERT_EQUAL(host_finish(rootless), 0);
        ASSERT_CONTAINS(read_secret(connect_with_capabilities("{'roots':{}}", arguments), "b"),
                        "Access denied");
}

static size_t count_tools(const char *mode, const char *capabilities) {
        struct host *host =
                connect_with_capabilities(capabilities, format_string("--mode %s -- " EVERYTHING, mode));
        size_t count = get_array_length(
                wait_for_response_serving_root(host, host_request(host, "tools/list", "{}"), ""),
                "/result/tools");

        host_kill(host); /* the server ignores EOF while its roots/list request is pending */
        return count;
}

static const char *add_thought(struct host *host, const char *branch) {
        json_object *response = host_call(host, "sequentialthinking",
                                          "{'thought':'hm','thoughtNumber':1,'totalThoughts':1,"
                                          "'nextThoughtNeeded':false,'branchFromThought':1,'branchId':'%s'}",
                                          branch);

        return get_json_string(response, "/result/structuredContent/branches");
}

static size_t count_servers(void) {
        return process_count_by_name("mcpool-keeper");
}

DAEMON_SUITE(many_hosts);

Test(many_hosts, list_only_servers_park_and_one_call_starts_one) {
        static const char *const commands[] = { THINKING, EVERYTHING, MEMORY, FILESYSTEM " .",
                                                FILESYSTEM " .." };
        struct host *hosts[ARRAY_SIZE(commands)][HOST_COUNT];

        for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
                for (int j = 0; j < HOST_COUNT; j++) {
                        hosts[i][j] = host_start("--park-after 1s -- %s", commands[i]);
                        host_start_initialize(hosts[i][j], "{}");
                        host_send(hosts[i][j], "{'jsonrpc':'2.0','method':'notifications/initialized'}");
                        host_request(hosts[i][j], "tools/list", "{}");
                }
        }
        for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
                for (int j = 0; j < HOST_COUNT; j++)
                        get_json_value(host_wait_for_response(hosts[i][j], 2), "/result/tools/0");
        WAIT_UNTIL(count_servers() == 0);
        for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
                for (int j = 0; j < HOST_COUNT; j++)
                        get_json_value(host_request_and_wait(hosts[i][j], "tools/list", "{}"),
                                       "/result/tools/0");
        ASSERT_EQUAL(count_servers(), 0);

        ASSERT_TEXT(add_thought(hosts[0][3], "one"), "[\"one\"]");
        ASSERT_EQUAL(count_servers(), 1);
}

Test(many_hosts, idle_host_keeps_server_only_after_stateful_request) {
        struct host *caller = host_connect("--park-after 300ms -- " THINKING);

        add_thought(caller, "one");
        for (int i = 0; i < 2; i++)
                host_request_and_wait(host_connect("--park-after 300ms -- " THINKING), "tools/list", "{}");
        WAIT_UNTIL(count_servers() == 1);

        json_object *status = parse_json(run_and_get_stdout("mcpool status --json"));
        ASSERT_EQUAL(get_json_integer(status, "/totals/parked"), 2);
        ASSERT_TEXT(get_json_string(status, "/sessions/0/holds_state"), "true");
        cr_assert_not_null(get_json_value(status, "/sessions/0/idle_seconds"));
        ASSERT_TEXT(add_thought(caller, "two"), "[\"one\",\"two\"]");
}

Test(many_hosts, unparked_filesystem_server_has_roots_before_first_call) {
        make_roots();
        struct host *host =
                connect_with_capabilities("{'roots':{}}", "--park-after 500ms -- " FILESYSTEM " b");

        /* A slow server is parked before it sends roots/list. */
        WAIT_UNTIL(host_count_unread(host) > 0 || count_servers() == 0);
        if (host_count_unread(host) > 0)
                host_respond(host, host_wait_for_method(host, "roots/list"),
                             format_string("{'roots':[{'uri':'file://%s'}]}", get_sandbox_path("a")));
        WAIT_UNTIL(count_servers() == 0);
        ASSERT_TEXT(read_secret(host, "a"), "the secret");
}

Test(many_hosts, roots_are_isolated_in_reuse_mode) {
        assert_roots_are_isolated("reuse");
}

Test(many_hosts, roots_are_isolated_in_shared_mode) {
        assert_roots_are_isolated("shared");
}

Test(many_hosts, roots_are_isolated_in_serial_mode) {
        assert_roots_are_isolated("serial");
}

Test(many_hosts, tool_list_depends_on_host_capabilities) {
        static const char *const modes[] = { "private", "reuse", "shared" };

        for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
                ASSERT_EQUAL(count_tools(modes[i], "{}"), 13);
                ASSERT_EQUAL(count_tools(modes[i], ALL_CAPABILITIES), 17);
        }
}

Test(many_hosts, elicitation_reaches_only_caller_and_its_kill_unblocks_others) {
        struct host *alice = connect_with_capabilities("{'elicitation':{}}",
                                                       "--mode shared --drain-timeout 200ms -- " EVERYTHING);
        struct host *bob = connect_with_capabilities("{'elicitation':{}}",
                                                     "--mode shared --drain-timeout 200ms -- " EVERYTHING);

        host_start_call(alice, "trigger-elicitation-request", "{}");
        int id = host_start_call(bob, "echo", "{'message':'mine'}");
        host_wait_for_method(alice, "elicitation/create");
        host_kill(alice);

        ASSERT_TEXT(get_response_text(host_wait_for_response(bob, id)), "Echo: mine");
        ASSERT_NOT_CONTAINS(get_json_source(bob->unread), "elicitation");
}

/* The thought history represents per-user state, such as a browser's login. */
Test(many_hosts, server_state_is_isolated_between_private_hosts) {
        static const char *const options[] = { "", "--park-after 10m", "--spares 1" };

        for (size_t i = 0; i < ARRAY_SIZE(options); i++) {
                struct host *alice = host_connect("%s -- " THINKING, options[i]);
                struct host *bob = host_connect("%s -- " THINKING, options[i]);

                ASSERT_TEXT(add_thought(alice, "login"), "[\"login\"]");
                ASSERT_TEXT(add_thought(bob, "look"), "[\"look\"]");
                ASSERT_EQUAL(host_finish(alice), 0);
                ASSERT_TEXT(add_thought(host_connect("%s -- " THINKING, options[i]), "later"), "[\"later\"]");
        }
}

/* This server logs each resources/unsubscribe that it receives. */
Test(many_hosts, subscription_lasts_until_last_subscriber_is_killed) {
        struct host *alice = host_connect("--mode shared -- " EVERYTHING);
        struct host *bob = host_connect("--mode shared -- " EVERYTHING);

        get_json_value(host_request_and_wait(alice, "resources/subscribe", DOCUMENT), "/result");
        get_json_value(host_request_and_wait(bob, "resources/subscribe", DOCUMENT), "/result");
        get_json_value(host_request_and_wait(bob, "resources/unsubscribe", DOCUMENT), "/result");
        host_call(bob, "toggle-subscriber-updates", "{}");
        host_wait_for_method(alice, "notifications/resources/updated");
        host_call(bob, "toggle-subscriber-updates", "{}");
        ASSERT_NOT_CONTAINS(get_json_source(bob->unread), "Unsubscribe");

        host_kill(alice);
        WAIT_UNTIL(host_count_unread(bob) > 0 && strstr(get_json_source(bob->unread), "Unsubscribe"));
        host_call(bob, "echo", "{'message':'barrier'}");
        ASSERT_EQUAL(count_occurrences(get_json_source(bob->unread), "Unsubscribe"), 1);
        ASSERT_NOT_CONTAINS(get_json_source(bob->unread), "resources/updated");
}

Test(many_hosts, task_on_shared_server_is_visible_only_to_its_creator) {
        struct host *alice = host_connect("--mode shared -- " EVERYTHING);
        struct host *bob = host_connect("--mode shared -- " EVERYTHING);
        json_object *task_response = host_request_and_wait(
                alice, "tools/call",
                "{'name':'simulate-research-query','arguments':{'topic':'pumps'},'task':{'ttl':600000}}");
        const char *task =
                format_string("{'taskId':'%s'}", get_json_string(task_response, "/result/task/taskId"));

        ASSERT_EQUAL(get_array_length(host_request_and_wait(alice, "tasks/list", "{}"), "/result/tasks"), 1);
        ASSERT_EQUAL(get_array_length(host_request_and_wait(bob, "tasks/list", "{}"), "/result/tasks"), 0);
        ASSERT_ERROR(host_request_and_wait(bob, "tasks/cancel", "%s", task), ERROR_INVALID_PARAMS);
        ASSERT_CONTAINS(get_response_text(host_request_and_wait(alice, "tasks/result", "%s", task)), "pumps");
        host_wait_for_method(alice, "notifications/tasks/status");
        ASSERT_NOT_CONTAINS(get_json_source(bob->unread), "tasks/status");
}

Test(many_hosts, serial_mode_loses_no_write_to_memory_server) {
        struct host *hosts[2];

        CHECK_SYSCALL(setenv("MEMORY_FILE_PATH", get_sandbox_path("graph.jsonl"), true) == 0);
        hosts[0] = connect_with_capabilities("{}", "--mode serial -- " MEMORY);
        hosts[1] = connect_with_capabilities("{'sampling':{}}", "--mode serial -- " MEMORY);
        for (int i = 0; i < 40; i++)
                host_start_call(hosts[i % 2], "create_entities",
                                "{'entities':[{'name':'%d','entityType':'number','observations':[]}]}", i);
        for (int i = 0; i < 40; i++)
                get_json_value(host_wait_for_response(hosts[i % 2], 2 + i / 2), "/result/structuredContent");

        ASSERT_EQUAL(count_occurrences(file_read("graph.jsonl"), "\"number\""), 40);
        ASSERT_EQUAL(COUNTER(start_count), 1);
}
