/* The public API of libmcpool. */

#include <libgen.h>
#include <mcpool.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "common/protocol.h"
#include "tests/support/support.h"

static struct mcpool *pool;
static struct mcpool_target *target;
static struct mcpool_reply reply;

/* The values that the callbacks received. */
static struct {
        int response_count, notification_count;
        int status;
        const char *json, *method, *id;
} observed;

static void set_target_command(const char *flag, const char *value) {
        mcpool_target_free(target);
        ASSERT_OK(mcpool_target_command(&target, (const char *[]){ "mock_server", flag, value, nullptr }));
}

static void set_up(void) {
        sandbox_open_with_daemon();
        ASSERT_OK(mcpool_connect(&pool, nullptr));
        set_target_command(nullptr, nullptr);
}

static void tear_down(void) {
        mcpool_target_free(target);
        mcpool_disconnect(pool);
        sandbox_close();
}

TestSuite(library, .init = set_up, .fini = tear_down);
TestSuite(library_alone, .init = sandbox_open, .fini = tear_down);

static struct mcpool_lease *check_out_lease(const struct mcpool_handlers *handlers) {
        struct mcpool_lease *lease = nullptr;

        ASSERT_OK(mcpool_checkout(&lease, pool, target, handlers, WAIT_TIMEOUT_MS));
        return lease;
}

static const char *to_json(const char *text) {
        return replace_single_quotes(format_string("%s", text));
}

static const char *get_result_text(const char *result) {
        return get_json_string(parse_json(result), "/content/0/text");
}

static const char *call_tool(struct mcpool_lease *lease, const char *tool, const char *arguments) {
        ASSERT_OK(mcpool_call_tool(lease, tool, to_json(arguments), WAIT_TIMEOUT_MS, &reply));
        ASSERT_EQUAL(strlen(reply.json), reply.size);
        return get_result_text(format_string("%s", reply.json));
}

static void record_response(struct mcpool_lease *lease, int status, const struct mcpool_reply *response,
                            void *context) {
        observed.response_count++;
        observed.status = status;
        observed.json = format_string("%s", response->json ?: "");
        if (context)
                mcpool_return(lease);
}

static uint64_t start_call(struct mcpool_lease *lease, const char *tool, const char *arguments,
                           void *context) {
        uint64_t id = 0;

        ASSERT_OK(mcpool_send(lease, "tools/call",
                              to_json(format_string("{'name':'%s','arguments':%s}", tool, arguments)),
                              record_response, context, &id));
        return id;
}

/* Dispatches only once the descriptor is readable, as an event loop would. */
static int poll_and_dispatch(void) {
        ASSERT_EQUAL(poll(&(struct pollfd){ .fd = mcpool_fd(pool), .events = POLLIN }, 1, WAIT_TIMEOUT_MS),
                     1);
        return mcpool_dispatch(pool, 0);
}

static void dispatch_until_response_count(int count) {
        while (observed.response_count < count)
                poll_and_dispatch();
}

Test(library, returned_session_is_reused_without_second_handshake) {
        ASSERT_OK(mcpool_target_set(target, "mode", "reuse"));
        struct mcpool_lease *lease = check_out_lease(nullptr);

        ASSERT_TEXT(get_json_string(parse_json(mcpool_server_info(lease)), "/serverInfo/name"), "mock");
        ASSERT_TEXT(call_tool(lease, "counter", "{}"), "1");
        mcpool_return(lease);
        WAIT_UNTIL(count_sessions_in(SESSION_IDLE) == 1);
        ASSERT_TEXT(call_tool(check_out_lease(nullptr), "counter", "{}"), "2");
        ASSERT_EQUAL(mock_log_count("notifications/initialized"), 1);
}

Test(library, target_has_own_environment_and_directory) {
        run_and_get_stdout("mkdir project");
        ASSERT_OK(mcpool_target_set_env(target, "COLOUR", "green"));
        ASSERT_OK(mcpool_target_set_env(target, "HOME", nullptr));
        ASSERT_OK(mcpool_target_set_directory(target, "project"));
        struct mcpool_lease *lease = check_out_lease(nullptr);

        ASSERT_TEXT(call_tool(lease, "env", "{'name':'COLOUR'}"), "green");
        ASSERT_TEXT(call_tool(lease, "env", "{'name':'HOME'}"), "(unset)");
        ASSERT_TEXT(call_tool(lease, "cwd", "{}"), get_sandbox_path("project"));
        cr_assert_null(getenv("COLOUR"));
}

Test(library, large_messages_pass_in_blocking_and_nonblocking_calls) {
        struct mcpool_lease *lease = check_out_lease(nullptr);
        const char *text = repeat_string("0123456789abcdef", 400000),
                   *arguments = format_string("{'text':'%s'}", text);

        cr_assert(!strcmp(call_tool(lease, "echo", arguments), text));
        ASSERT_OK(mcpool_call_tool(lease, "echo", to_json(arguments), MCPOOL_FOREVER, &reply));
        cr_assert(!strcmp(get_result_text(format_string("%s", reply.json)), text));
        start_call(lease, "echo", arguments, nullptr);
        start_call(lease, "echo", arguments, nullptr);
        dispatch_until_response_count(2);
        cr_assert(!strcmp(get_result_text(observed.json), text));
        ASSERT_TEXT(call_tool(lease, "echo", "{'text':'small'}"), "small");
}

Test(library, invalid_json_of_any_size_fails_only_its_call) {
        struct mcpool_lease *lease = check_out_lease(nullptr);

        ASSERT_EQUAL(mcpool_call_tool(lease, "echo", "{},\"name\":\"crash\"", WAIT_TIMEOUT_MS, &reply),
                     MCPOOL_E_INVALID);
        ASSERT_CONTAINS(mcpool_error(), "at byte 2");
        ASSERT_EQUAL(mcpool_call_tool(lease, "echo", "[]", WAIT_TIMEOUT_MS, &reply), MCPOOL_E_INVALID);
        ASSERT_EQUAL(mcpool_call_tool(lease, "echo", format_string("{\"a\":\"%s", repeat_string("x", MIB)),
                                      WAIT_TIMEOUT_MS, &reply),
                     MCPOOL_E_REPLY);
        ASSERT_EQUAL(reply.error_code, ERROR_PARSE);
        ASSERT_TEXT(call_tool(lease, "echo", "\r\n{\r\n 'text': 'a b'\r\n}\r\n"), "a b");
}

Test(library, errors_report_code_and_message) {
        struct mcpool_lease *lease = check_out_lease(nullptr);

        ASSERT_EQUAL(mcpool_call(lease, "no/such", nullptr, WAIT_TIMEOUT_MS, &reply), MCPOOL_E_REPLY);
        ASSERT_EQUAL(reply.error_code, ERROR_METHOD_NOT_FOUND);
        ASSERT_TEXT(mcpool_error(), get_json_string(parse_json(format_string("%s", reply.json)), "/message"));
        ASSERT_EQUAL(mcpool_target_set(target, "colour", "green"), MCPOOL_E_INVALID);

        set_target_command("--fail-while", "/");
        ASSERT_EQUAL(mcpool_checkout(&lease, pool, target, nullptr, WAIT_TIMEOUT_MS), MCPOOL_E_REPLY);
        cr_assert_null(lease);
        ASSERT_EQUAL(mcpool_error_code(), MCPOOL_CODE_START_FAILED);
        ASSERT_CONTAINS(mcpool_error(), "status 3");

        mcpool_target_free(target);
        ASSERT_OK(mcpool_target_server(&target, "nameless"));
        ASSERT_EQUAL(mcpool_checkout(&lease, pool, target, nullptr, WAIT_TIMEOUT_MS), MCPOOL_E_ENDED);
        ASSERT_CONTAINS(mcpool_error(), "nameless");
}

Test(library, modern_protocol_merges_meta_with_caller_meta) {
        ASSERT_OK(
                mcpool_target_set_protocol(target, MCPOOL_PROTOCOL_MODERN, to_json("{\n'elicitation':{}}")));
        struct mcpool_lease *lease = check_out_lease(nullptr);
        const char *metas[] = { "", ",'_meta':{ }", ",'_meta':{'mine':1}",
                                ",'_meta':{'io.modelcontextprotocol/protocolVersion':'2026-07-28'}" };

        ASSERT_CONTAINS(call_tool(lease, "echo_request", "{}"),
                        to_json("clientCapabilities':{'elicitation':{}}"));
        ASSERT_OK(mcpool_call(lease, "tools/list", nullptr, WAIT_TIMEOUT_MS, nullptr));
        for (size_t i = 0; i < ARRAY_SIZE(metas); i++) {
                ASSERT_OK(mcpool_call(lease, "tools/call",
                                      to_json(format_string("{'name':'echo_request'%s}", metas[i])),
                                      WAIT_TIMEOUT_MS, &reply));

                const char *line = get_result_text(format_string("%s", reply.json));
                ASSERT_EQUAL(count_occurrences(line, "protocolVersion"), 1);
                ASSERT_EQUAL(count_occurrences(line, "clientCapabilities"), 1);
                ASSERT_EQUAL(count_occurrences(line, "mine"), count_occurrences(metas[i], "mine"));
        }
        ASSERT_EQUAL(mock_log_count("initialize"), 0);
}

static void record_notification(struct mcpool_lease *lease, const char *method, const char *params,
                                void *context) {
        observed.notification_count++;
        observed.method = format_string("%s", method);
        observed.json = format_string("%s", params);
        observed.status = mcpool_call(lease, "ping", nullptr, 0, nullptr);
        if (context)
                mcpool_return(lease);
}

Test(library, notification_callback_cannot_make_blocking_call) {
        struct mcpool_lease *lease =
                check_out_lease(&(struct mcpool_handlers){ .notification = record_notification });

        ASSERT_OK(mcpool_call(
                lease, "tools/call",
                to_json("{'name':'progress','arguments':{'steps':3},'_meta':{'progressToken':'t'}}"),
                WAIT_TIMEOUT_MS, nullptr));
        ASSERT_EQUAL(observed.notification_count, 3);
        ASSERT_TEXT(observed.method, "notifications/progress");
        ASSERT_TEXT(get_json_string(parse_json(observed.json), "/progressToken"), "t");
        ASSERT_EQUAL(observed.status, MCPOOL_E_INVALID);
}

Test(library, callback_can_return_own_lease) {
        struct mcpool_lease *lease = check_out_lease(
                &(struct mcpool_handlers){ .notification = record_notification, .context = &observed });

        ASSERT_EQUAL(mcpool_call_tool(lease, "log", to_json("{'level':'error','text':'x'}"), WAIT_TIMEOUT_MS,
                                      &reply),
                     MCPOOL_E_ENDED);
        cr_assert_null(reply.json);

        lease = check_out_lease(nullptr);
        start_call(lease, "counter", "{}", &observed);
        start_call(lease, "counter", "{}", &observed);
        dispatch_until_response_count(1);
        WAIT_UNTIL(count_leases() == 0);
        ASSERT_OK(mcpool_dispatch(pool, 0));
        ASSERT_EQUAL(observed.response_count, 1);
}

static void record_request(struct mcpool_lease *lease, const char *id, const char *method, const char *params,
                           void *context) {
        observed.id = format_string("%s", id);
        observed.method = format_string("%s", method);
        cr_assert_not_null(params);
        if (context)
                ASSERT_OK(mcpool_respond(lease, id, context));
}

Test(library, server_request_gets_immediate_deferred_or_default_response) {
        ASSERT_OK(mcpool_target_set_protocol(target, nullptr, to_json("{'elicitation':{}}")));
        struct mcpool_handlers handlers = { .request = record_request };
        struct mcpool_lease *lease = check_out_lease(&handlers);

        start_call(lease, "elicit", "{}", nullptr);
        while (!observed.id)
                ASSERT_OK(poll_and_dispatch());
        ASSERT_TEXT(observed.method, "elicitation/create");
        ASSERT_OK(mcpool_respond_error(lease, observed.id, 7, "not \"now\""));
        dispatch_until_response_count(1);
        ASSERT_TEXT(get_json_string(parse_json(get_result_text(observed.json)), "/message"), "not \"now\"");

        handlers.context = (void *)to_json("{'action':'decline'}");
        ASSERT_CONTAINS(call_tool(check_out_lease(&handlers), "elicit", "{}"), "decline");
        ASSERT_CONTAINS(call_tool(check_out_lease(nullptr), "elicit", "{}"), "-32601");
}

Test(library, cancelled_call_is_cancelled_upstream_without_callback) {
        struct mcpool_lease *lease = check_out_lease(nullptr);
        uint64_t id = start_call(lease, "counter", "{'after':'go'}", nullptr);
        json_object *request = mock_wait_for_message("\"go\"");

        ASSERT_OK(mcpool_cancel(lease, id));
        ASSERT_EQUAL(get_json_integer(mock_wait_for_message("notifications/cancelled"), "/params/requestId"),
                     get_json_integer(request, "/id"));
        file_touch("go");
        ASSERT_TEXT(call_tool(lease, "counter", "{'after':'go','delay':20}"), "2");
        ASSERT_EQUAL(observed.response_count, 0);
}

static void ignore_signal(int) {
}

Test(library, timeout_cancels_call_and_signals_do_not_shorten_wait) {
        struct mcpool_lease *lease = check_out_lease(nullptr);
        struct itimerval every_millisecond = { { 0, 1000 }, { 0, 1000 } };
        uint64_t start = get_monotonic_time();

        CHECK_SYSCALL(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore_signal }, nullptr) == 0);
        CHECK_SYSCALL(setitimer(ITIMER_REAL, &every_millisecond, nullptr) == 0);
        int timed_status = mcpool_call_tool(lease, "get_pid", to_json("{'after':'never'}"), 50, &reply);
        uint64_t elapsed = get_monotonic_time() - start;
        int untimed_status =
                mcpool_call_tool(lease, "get_pid", to_json("{'delay':30}"), MCPOOL_FOREVER, nullptr);
        CHECK_SYSCALL(setitimer(ITIMER_REAL, &(struct itimerval){}, nullptr) == 0);

        ASSERT_EQUAL(timed_status, MCPOOL_E_TIMEOUT);
        cr_assert_geq(elapsed, 50 * MILLISECOND);
        ASSERT_EQUAL(untimed_status, MCPOOL_OK);
        mock_wait_for_message("notifications/cancelled");
}

Test(library, requests_queue_behind_handshake_and_checkout_times_out) {
        struct mcpool_lease *lease = nullptr;

        set_target_command("--start-after", "go");
        ASSERT_OK(mcpool_checkout_start(&lease, pool, target, nullptr));
        start_call(lease, "counter", "{}", nullptr);
        cr_assert_null(mcpool_server_info(lease));
        ASSERT_EQUAL(mcpool_checkout(&lease, pool, target, nullptr, 20), MCPOOL_E_TIMEOUT);
        file_touch("go");
        dispatch_until_response_count(1);
        ASSERT_TEXT(get_result_text(observed.json), "1");

        const char *mock_log = read_mock_log(), *initialized = strstr(mock_log, "notifications/initialized");
        cr_assert(initialized && initialized < strstr(mock_log, "tools/call"));
}

Test(library, queued_requests_fail_when_handshake_fails) {
        struct mcpool_lease *lease = nullptr;

        set_target_command("--fail-while", "/");
        ASSERT_OK(mcpool_checkout_start(&lease, pool, target, nullptr));
        start_call(lease, "counter", "{}", nullptr);
        dispatch_until_response_count(1);
        ASSERT_EQUAL(observed.status, MCPOOL_E_REPLY);
        ASSERT_EQUAL(mcpool_notify(lease, "anything", nullptr), MCPOOL_E_REPLY);
        ASSERT_EQUAL(mcpool_error_code(), MCPOOL_CODE_START_FAILED);
}

Test(library, scope_keeps_session_until_end_scope) {
        ASSERT_OK(mcpool_target_set(target, "scope", "run-7"));
        ASSERT_OK(mcpool_target_set(target, "scope-owner", format_string("%d", getpid())));
        for (int i = 1; i <= 3; i++) {
                struct mcpool_lease *lease = check_out_lease(nullptr);

                ASSERT_TEXT(call_tool(lease, "counter", "{}"), format_string("%d", i));
                mcpool_return(lease);
        }
        ASSERT_EQUAL(mcpool_end_scope(pool, "run-7", WAIT_TIMEOUT_MS), 1);
        ASSERT_EQUAL(mcpool_end_scope(pool, "run-8", WAIT_TIMEOUT_MS), 0);
        ASSERT_TEXT(call_tool(check_out_lease(nullptr), "counter", "{}"), "1");
}

Test(library, forked_child_cannot_use_parent_lease) {
        struct mcpool_lease *lease = check_out_lease(nullptr);

        CHECK_SYSCALL(mcpool_fd(pool) >= 0);
        pid_t child = fork();
        if (child == 0) {
                int call_status = mcpool_call_tool(lease, "counter", nullptr, WAIT_TIMEOUT_MS, nullptr);

                mcpool_return(lease);
                mcpool_disconnect(pool);
                _exit(call_status != MCPOOL_E_INVALID || mcpool_connect(&pool, nullptr) < 0 ||
                      mcpool_checkout(&lease, pool, target, nullptr, WAIT_TIMEOUT_MS) < 0);
        }
        ASSERT_EQUAL(process_wait(child), 0);
        start_call(lease, "counter", "{}", nullptr);
        dispatch_until_response_count(1);
        ASSERT_TEXT(get_result_text(observed.json), "1");
}

Test(library, broker_loss_error_persists_until_reconnect) {
        struct mcpool_lease *busy = check_out_lease(nullptr), *idle = check_out_lease(nullptr),
                            *failed_lease = nullptr;
        int fd = mcpool_fd(pool);

        signal(SIGPIPE, SIG_DFL);
        start_call(busy, "counter", "{'after':'never'}", nullptr);
        mock_wait_for_message("never");
        daemon_kill(daemon_get_pid());

        ASSERT_EQUAL(mcpool_call_tool(idle, "echo",
                                      to_json(format_string("{'text':'%s'}", repeat_string("x", 2 * MIB))),
                                      MCPOOL_FOREVER, &reply),
                     MCPOOL_E_BROKER_LOST);
        ASSERT_EQUAL(observed.response_count, 0);
        ASSERT_EQUAL(poll_and_dispatch(), MCPOOL_E_BROKER_LOST);
        ASSERT_EQUAL(observed.response_count, 1);
        ASSERT_EQUAL(observed.status, MCPOOL_E_BROKER_LOST);
        daemon_start("%s", "");
        ASSERT_EQUAL(mcpool_checkout(&failed_lease, pool, target, nullptr, WAIT_TIMEOUT_MS),
                     MCPOOL_E_BROKER_LOST);

        ASSERT_OK(mcpool_reconnect(pool));
        ASSERT_EQUAL(mcpool_fd(pool), fd);
        ASSERT_EQUAL(poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, 0), 0);
        ASSERT_EQUAL(mcpool_call(busy, "ping", nullptr, WAIT_TIMEOUT_MS, nullptr), MCPOOL_E_BROKER_LOST);
        mcpool_return(busy);
        ASSERT_TEXT(call_tool(check_out_lease(nullptr), "counter", "{}"), "1");
}

Test(library, response_received_before_broker_loss_is_delivered) {
        start_call(check_out_lease(nullptr), "counter", "{}", nullptr);
        ASSERT_EQUAL(poll(&(struct pollfd){ .fd = mcpool_fd(pool), .events = POLLIN }, 1, WAIT_TIMEOUT_MS),
                     1);
        daemon_kill(daemon_get_pid());

        ASSERT_EQUAL(mcpool_end_scope(pool, "any", WAIT_TIMEOUT_MS), MCPOOL_E_BROKER_LOST);
        dispatch_until_response_count(1);
        ASSERT_EQUAL(observed.status, MCPOOL_OK);
}

Test(library, broker_stop_ends_leases_with_stopping_code) {
        struct mcpool_lease *lease = check_out_lease(nullptr);

        ASSERT_EQUAL(daemon_stop(daemon_get_pid()), 0);
        ASSERT_EQUAL(mcpool_call(lease, "ping", nullptr, MCPOOL_FOREVER, &reply), MCPOOL_E_ENDED);
        ASSERT_EQUAL(mcpool_error_code(), MCPOOL_CODE_STOPPING);
        ASSERT_EQUAL(poll_and_dispatch(), MCPOOL_E_BROKER_LOST);
}

static const char *describe_threads_and_signals(void) {
        const char *status = file_read("/proc/self/status");

        return format_string("%.12s %.24s %.24s", strstr(status, "Threads:"), strstr(status, "SigIgn:"),
                             strstr(status, "SigCgt:"));
}

Test(library_alone, autostart_leaks_no_thread_signal_handler_or_fd) {
        const char *initial_state = describe_threads_and_signals();
        int fd_count = process_count_fds(getpid());
        sigset_t signals;

        CHECK_SYSCALL(sigemptyset(&signals) == 0 && sigaddset(&signals, SIGCHLD) == 0 &&
                      sigprocmask(SIG_SETMASK, &signals, nullptr) == 0);
        ASSERT_OK(mcpool_connect(&pool, nullptr));
        CHECK_SYSCALL(sigpending(&signals) == 0);
        cr_assert_not(sigismember(&signals, SIGCHLD));
        CHECK_SYSCALL(sigprocmask(SIG_SETMASK, nullptr, &signals) == 0);
        cr_assert_not(sigismember(&signals, SIGINT));
        ASSERT_EQUAL(waitpid(-1, nullptr, WNOHANG | (int)__WALL), 0);

        set_target_command(nullptr, nullptr);
        CHECK_SYSCALL(mcpool_fd(pool) >= 0);
        ASSERT_TEXT(call_tool(check_out_lease(nullptr), "counter", "{}"), "1");
        mcpool_return(check_out_lease(nullptr));
        ASSERT_TEXT(describe_threads_and_signals(), initial_state);
        mcpool_disconnect(pool);
        pool = nullptr;
        ASSERT_EQUAL(process_count_fds(getpid()), fd_count);
}

Test(library_alone, less_confined_broker_is_rejected) {
        daemon_start("%s", "");
        require(prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 0, "a process without no_new_privs");
        CHECK_SYSCALL(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);

        ASSERT_EQUAL(mcpool_connect(&pool, nullptr), MCPOOL_E_CONFINED);
        ASSERT_CONTAINS(mcpool_error(), "no_new_privs");
}

/* The programs under test may come from another build, which has no library. */
static const char *get_own_build_path(const char *name) {
        return format_string("%s/../%s", dirname(track_allocation(realpath("/proc/self/exe", nullptr))),
                             name);
}

Test(library_alone, only_public_symbols_are_exported) {
        const char *declared =
                run_and_get_stdout("grep -o '^MCPOOL_EXPORT[^(]*' %s | grep -o 'mcpool_[a-z_]*$' | sort",
                                   get_source_path("client/include/mcpool.h"));

        ASSERT_CONTAINS(declared, "mcpool_checkout\n");
        ASSERT_TEXT(run_and_get_stdout("nm -gj --defined-only %s | grep -v '^$\\|:$' | sort",
                                       get_own_build_path("libmcpool.a")),
                    declared);
        ASSERT_TEXT(run_and_get_stdout("nm -Dj --defined-only %s | sort", get_own_build_path("libmcpool.so")),
                    declared);
}

Test(library, example_reuses_server_on_second_run) {
        ASSERT_TEXT(get_result_text(
                            run_and_get_stdout("%s counter {} mock_server", get_own_build_path("call-tool"))),
                    "1");
        WAIT_UNTIL(count_sessions_in(SESSION_IDLE) == 1);
        ASSERT_TEXT(get_result_text(
                            run_and_get_stdout("%s counter {} mock_server", get_own_build_path("call-tool"))),
                    "2");
}
