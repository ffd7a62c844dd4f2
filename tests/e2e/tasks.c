/* Tasks: work that continues after the response that created it, and is owned by the requesting client. */

#include "tests/e2e/scripted_server.h"

#define SHARED "--mode shared"
#define TASK(id, status) "{'taskId':'" id "','status':'" status "'}"

static struct host *server, *alice, *bob;

/* Returns the progress token that the server received. */
static const char *start_task(struct host *host, const char *task) {
        int id = host_request(host, "tools/call", "{'name':'t','task':{},'_meta':{'progressToken':'mine'}}");
        json_object *call = serve_request(server, "tools/call", format_string("{'task':%s}", task));

        get_json_value(expect_response(host, id), "/result/task/taskId");
        return get_json_source(get_json_value(call, "/params/_meta/progressToken"));
}

static void connect_both_clients(void) {
        alice = host_connect_scripted(&server, "{'elicitation':{}}", SHARED);
        bob = host_connect_scripted(&server, "{'elicitation':{}}", SHARED);
}

static void start_modern_task(void) {
        alice = host_start_modern(SHARED " -- " SCRIPTED_SERVER);
        bob = host_start_modern(SHARED " -- " SCRIPTED_SERVER);
        host_start_call(alice, "t", "{}");
        server = scripted_server_accept();
        serve_request(server, "tools/call", "{'resultType':'task','taskId':'a','status':'working'}");
        ASSERT_TEXT(get_json_string(expect_response(alice, 1), "/result/taskId"), "a");
}

SCRIPTED_SERVER_SUITE(tasks);

Test(tasks, status_and_progress_reach_owner_after_response) {
        connect_both_clients();
        const char *token = start_task(alice, TASK("a", "working"));

        start_task(bob, TASK("b", "working"));
        send_notification(server, "progress", "{'progressToken':%s,'progress':1}", token);
        send_notification(server, "tasks/status", TASK("a", "completed"));
        ASSERT_TEXT(get_json_string(expect_method(alice, "notifications/progress"), "/params/progressToken"),
                    "mine");
        ASSERT_TEXT(get_json_string(expect_method(alice, "notifications/tasks/status"), "/params/taskId"),
                    "a");
        exchange_request(alice, server, "tasks/result", "{'taskId':'a'}", NO_CONTENT);
        assert_no_pending_messages(bob, server);
}

Test(tasks, client_cannot_read_or_cancel_task_of_other_client) {
        connect_both_clients();
        start_task(alice, TASK("a", "working"));
        ASSERT_ERROR(host_request_and_wait(bob, "tasks/get", "{'taskId':'a'}"), ERROR_INVALID_PARAMS);
        ASSERT_ERROR(host_request_and_wait(bob, "tasks/result", "{'taskId':'\\u0061'}"),
                     ERROR_INVALID_PARAMS);
        ASSERT_ERROR(host_request_and_wait(bob, "tasks/cancel", "{'taskId':'a'}"), ERROR_INVALID_PARAMS);
        exchange_request(alice, server, "tasks/get", "{'taskId':'a'}", TASK("a", "working"));
}

Test(tasks, task_limit_evicts_finished_tasks_first_and_denies_access) {
        connect_both_clients();
        start_task(alice, TASK("running", "working"));
        for (int i = 0; i < 4096; i++)
                start_task(alice, format_string(TASK("%d", "completed"), i));
        ASSERT_ERROR(host_request_and_wait(bob, "tasks/get", "{'taskId':'0'}"), ERROR_INVALID_PARAMS);
        ASSERT_ERROR(host_request_and_wait(alice, "tasks/get", "{'taskId':'0'}"), ERROR_INVALID_PARAMS);
        exchange_request(alice, server, "tasks/get", "{'taskId':'1'}", TASK("1", "completed"));
        exchange_request(alice, server, "tasks/get", "{'taskId':'running'}", TASK("running", "working"));
}

Test(tasks, task_list_shows_only_own_tasks) {
        connect_both_clients();
        start_task(alice, TASK("a", "working"));
        start_task(bob, TASK("b", "working"));

        json_object *list =
                exchange_request(bob, server, "tasks/list", "{}",
                                 "{'tasks':[" TASK("a", "working") "," TASK("b", "working") "," TASK(
                                         "c", "failed") "],'nextCursor':''}");
        ASSERT_LINE(get_json_value(list, "/result"), "{'tasks':[" TASK("b", "working") "],'nextCursor':''}");
}

Test(tasks, task_related_server_request_reaches_owner_and_not_current_caller) {
        connect_both_clients();
        start_task(alice, TASK("a", "working"));
        host_start_call(bob, "t", "{}");
        json_object *call = expect_method(server, "tools/call");
        int id = host_request(server, "elicitation/create",
                              "{'_meta':{'io.modelcontextprotocol/related-task':{'taskId':'a'}}}");

        serve_request(alice, "elicitation/create", "{'action':'decline'}");
        ASSERT_TEXT(get_json_string(expect_response(server, id), "/result/action"), "decline");
        host_respond(server, call, NO_CONTENT);
        expect_response(bob, bob->last_id);
}

Test(tasks, only_running_tasks_of_dead_client_are_cancelled) {
        connect_both_clients();
        start_task(alice, TASK("running", "working"));
        start_task(alice, TASK("done", "working"));
        start_task(bob, TASK("b", "working"));
        exchange_request(alice, server, "tasks/get", "{'taskId':'done'}", TASK("done", "completed"));

        host_kill(alice);
        ASSERT_TEXT(get_json_string(serve_request(server, "tasks/cancel", "{}"), "/params/taskId"),
                    "running");
        assert_no_pending_messages(bob, server);
}

Test(tasks, reused_process_hides_earlier_tasks_from_next_client) {
        alice = host_connect_scripted(&server, "{}", "--mode reuse");
        start_task(alice, TASK("a", "working"));
        exchange_request(alice, server, "tasks/get", "{'taskId':'a'}", TASK("a", "completed"));
        ASSERT_EQUAL(host_finish(alice), 0);
        WAIT_UNTIL(get_session_state(server->pid) == SESSION_IDLE);

        bob = host_connect_scripted(&server, "{}", "--mode reuse");
        ASSERT_ERROR(host_request_and_wait(bob, "tasks/result", "{'taskId':'a'}"), ERROR_INVALID_PARAMS);
        json_object *list =
                exchange_request(bob, server, "tasks/list", "{}", "{'tasks':[" TASK("a", "completed") "]}");
        ASSERT_EQUAL(get_array_length(list, "/result/tasks"), 0);
}

Test(tasks, modern_task_belongs_to_caller) {
        start_modern_task();
        ASSERT_ERROR(host_request_and_wait(bob, "tasks/get", "{'taskId':'a'}"), ERROR_INVALID_PARAMS);
        ASSERT_ERROR(host_request_and_wait(bob, "tasks/update", "{'taskId':'a','inputResponses':{}}"),
                     ERROR_INVALID_PARAMS);
        exchange_request(alice, server, "tasks/update", "{'taskId':'a','inputResponses':{}}", "{}");
        exchange_request(alice, server, "tasks/get", "{'taskId':'a'}", TASK("a", "working"));
}

Test(tasks, modern_task_is_cancelled_when_caller_dies) {
        start_modern_task();
        host_kill(alice);

        json_object *cancel = expect_method(server, "tasks/cancel");
        ASSERT_TEXT(get_json_string(cancel, "/params/taskId"), "a");
        ASSERT_TEXT(get_json_string(cancel, "/params/_meta/io.modelcontextprotocol~1protocolVersion"),
                    "2026-07-28");
}
