/* Reuse of one channel for successive leases, tested through the library and with raw control frames. */

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "client/lib/connection.h"
#include "client/lib/target.h"
#include "common/deadline.h"
#include "tests/e2e/scripted_server.h"
#include "tests/support/http_client.h"

static struct mcpool *pool;
static struct mcpool_target *target;

/* The library caches a channel only for a target that was checked out before. */
static void mark_target_as_used(void) {
        ASSERT_OK(target_resolve(target));
        target_get_cache_key(target);
}

static void set_target_command(const char *command, const char *mode) {
        mcpool_target_free(target);
        ASSERT_OK(mcpool_target_command(&target, (const char *[]){ command, nullptr }));
        ASSERT_OK(mcpool_target_set(target, "mode", mode));
        mark_target_as_used();
}

static void set_up(void) {
        sandbox_open();
        config_write("'mock':{'command':'mock_server','env':{'VERSION':'1'}}");
        daemon_start("--config config.json");
        ASSERT_OK(mcpool_connect(&pool, nullptr));
        set_target_command("mock_server", "shared");
}

static void tear_down(void) {
        mcpool_target_free(target);
        mcpool_disconnect(pool);
        sandbox_close();
}

TestSuite(channel_reuse, .init = set_up, .fini = tear_down);

static const char *checkout_and_call(const char *tool, const char *arguments) {
        mark_target_as_used();
        return get_json_string(library_checkout_and_call(pool, target, tool, arguments), "/content/0/text");
}

static const char *get_server_version(void) {
        return checkout_and_call("env", "{'name':'VERSION'}");
}

static uint64_t count_created_channels(void) {
        return pool->last_tag;
}

Test(channel_reuse, channel_is_reused_in_every_mode_and_session_reuse_follows_mode) {
        const char *const eras[] = { MCPOOL_PROTOCOL_LEGACY, MCPOOL_PROTOCOL_MODERN };

        for (size_t i = 0; all_modes[i]; i++) {
                set_target_command("mock_server", all_modes[i]);
                ASSERT_OK(mcpool_target_set(target, "max", "1"));
                for (size_t era = 0; era < ARRAY_SIZE(eras); era++) {
                        ASSERT_OK(mcpool_target_set_protocol(target, eras[era], nullptr));
                        for (int n = 1; n <= 3; n++)
                                ASSERT_TEXT(checkout_and_call("counter", "{}"),
                                            format_string("%d", i == 0 ? 1 : n));
                }
                ASSERT_EQUAL(count_created_channels(), i + 1);
        }
        WAIT_UNTIL(count_leases() == 0);
}

Test(channel_reuse, single_use_target_caches_no_channel) {
        int fd_count = process_count_fds(getpid());

        for (int i = 0; i < 3; i++) {
                ASSERT_OK(mcpool_target_set(target, "tenant", format_string("%d", i)));
                library_checkout_and_call(pool, target, "counter", "{}");
        }
        ASSERT_EQUAL(process_count_fds(getpid()), fd_count);
        for (int i = 0; i < 5; i++)
                library_checkout_and_call(pool, target, "counter", "{}");
        ASSERT_EQUAL(count_created_channels(), 4);
}

Test(channel_reuse, cached_channels_are_closed_at_descriptor_limit) {
        struct rlimit limit;
        int last = -1;

        checkout_and_call("counter", "{}");
        set_target_command("mock_server", "reuse");
        CHECK_SYSCALL(getrlimit(RLIMIT_NOFILE, &limit) == 0);
        CHECK_SYSCALL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 256, limit.rlim_max }) == 0);
        for (int fd; (fd = dup(STDERR_FILENO)) >= 0;)
                last = fd;
        CHECK_SYSCALL(close(last) == 0);
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "1");
        CHECK_SYSCALL(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

Test(channel_reuse, initial_request_can_exceed_frame_size) {
        const char *capabilities = format_string("{\"pad\":\"%s\"}", repeat_string("x", LIMIT_FRAME_BYTES));

        ASSERT_OK(mcpool_target_set_protocol(target, MCPOOL_PROTOCOL_MODERN, capabilities));
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "1");
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "2");
}

Test(channel_reuse, later_checkout_does_not_overtake_channel_reopen) {
        set_target_command("mock_server", "reuse");
        ASSERT_OK(mcpool_target_set(target, "max", "1"));
        ASSERT_OK(mcpool_target_set(target, "wait-timeout", "none"));
        for (int i = 0; i < 100; i++) {
                struct mcpool_lease *first, *second;

                checkout_and_call("counter", "{}");
                if (i % 2)
                        WAIT_UNTIL(count_leases() == 0);
                ASSERT_OK(mcpool_checkout_start(&first, pool, target, nullptr));
                ASSERT_OK(mcpool_checkout_start(&second, pool, target, nullptr));
                while (!mcpool_server_info(first) && !mcpool_server_info(second))
                        ASSERT_OK(mcpool_dispatch(pool, WAIT_TIMEOUT_MS));
                cr_assert_null(mcpool_server_info(second));
                mcpool_return(second);
                mcpool_return(first);
        }
}

Test(channel_reuse, modified_target_gets_separate_server) {
        ASSERT_TEXT(get_server_version(), "(unset)");
        ASSERT_OK(mcpool_target_set_env(target, "VERSION", "1"));
        ASSERT_TEXT(get_server_version(), "1");

        const char *server = checkout_and_call("get_pid", "{}");
        ASSERT_OK(mcpool_target_set(target, "tenant", "another"));
        cr_assert_str_neq(checkout_and_call("get_pid", "{}"), server);
}

Test(channel_reuse, edited_script_replaces_spare) {
        script_write("server", "VERSION=1 exec mock_server");
        set_target_command("./server", "private");
        ASSERT_OK(mcpool_target_set(target, "spares", "1"));
        ASSERT_TEXT(get_server_version(), "1");
        mock_wait_for_server(2);
        WAIT_UNTIL(count_sessions_in(SESSION_SPARE) == 1);

        script_write("server", "VERSION=22 exec mock_server");
        ASSERT_TEXT(get_server_version(), "22");
        ASSERT_EQUAL(count_created_channels(), 1);
}

Test(channel_reuse, server_name_is_resolved_at_each_checkout) {
        mcpool_target_free(target);
        ASSERT_OK(mcpool_target_server(&target, "mock"));
        ASSERT_TEXT(get_server_version(), "1");
        config_write("'mock':{'command':'mock_server','env':{'VERSION':'2'}}");
        run_and_get_stdout("mcpool reload");
        ASSERT_TEXT(get_server_version(), "2");
}

Test(channel_reuse, scope_ends_with_owner_after_repeated_checkouts) {
        pid_t owner = process_start("exec sleep 300");

        set_target_command("mock_server", "private");
        ASSERT_OK(mcpool_target_set(target, "scope", "run"));
        ASSERT_OK(mcpool_target_set(target, "scope-owner", format_string("%d", owner)));
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "1");
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "2");
        ASSERT_EQUAL(mcpool_end_scope(pool, "run", WAIT_TIMEOUT_MS), 1);
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "1");
        process_signal(owner, SIGKILL);
        WAIT_UNTIL(count_sessions() == 0);
}

static void store_response(struct mcpool_lease *, int, const struct mcpool_reply *reply, void *context) {
        *(const char **)context = format_string("%s", reply->json);
}

/* Both requests have the id 1, and the broker responds to the first before it reads the lease's return. */
Test(channel_reuse, response_to_previous_lease_does_not_reach_next_lease) {
        const char *response_json = nullptr;
        struct mcpool_lease *lease;

        ASSERT_OK(mcpool_checkout(&lease, pool, target, nullptr, WAIT_TIMEOUT_MS));
        process_stop(daemon_get_pid());
        ASSERT_OK(mcpool_send(lease, "initialize", nullptr, store_response, &response_json, nullptr));
        mcpool_return(lease);
        ASSERT_OK(mcpool_checkout_start(&lease, pool, target, nullptr));
        ASSERT_OK(mcpool_send(lease, "tools/call", "{\"name\":\"counter\"}", store_response, &response_json,
                              nullptr));
        process_signal(daemon_get_pid(), SIGCONT);

        while (!response_json)
                ASSERT_OK(mcpool_dispatch(pool, WAIT_TIMEOUT_MS));
        ASSERT_TEXT(get_json_string(parse_json(response_json), "/content/0/text"), "1");
        ASSERT_EQUAL(count_created_channels(), 1);
}

Test(channel_reuse, channel_with_unread_data_is_not_cached) {
        const char *response_json = nullptr;
        struct mcpool_lease *lease;

        ASSERT_OK(mcpool_checkout(&lease, pool, target, nullptr, WAIT_TIMEOUT_MS));
        ASSERT_OK(mcpool_send(lease, "ping", nullptr, store_response, &response_json, nullptr));
        WAIT_UNTIL(fd_is_ready(mcpool_fd(pool), POLLIN));
        mcpool_return(lease);
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "1");
        ASSERT_EQUAL(count_created_channels(), 2);
}

Test(channel_reuse, channel_is_not_cached_before_reopen_is_acknowledged) {
        struct mcpool_lease *lease;

        checkout_and_call("counter", "{}");
        process_stop(daemon_get_pid());
        ASSERT_OK(mcpool_checkout_start(&lease, pool, target, nullptr));
        mcpool_return(lease);
        process_signal(daemon_get_pid(), SIGCONT);
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "2");
        ASSERT_EQUAL(count_created_channels(), 2);
}

Test(channel_reuse, lease_return_cancels_in_flight_requests) {
        const char *response_json = nullptr;
        struct mcpool_lease *lease;

        ASSERT_OK(mcpool_checkout(&lease, pool, target, nullptr, WAIT_TIMEOUT_MS));
        ASSERT_OK(mcpool_send(lease, "tools/call", "{\"name\":\"get_pid\",\"arguments\":{\"after\":\"go\"}}",
                              store_response, &response_json, nullptr));
        mock_wait_for_message("get_pid");
        mcpool_return(lease);
        mock_wait_for_message("notifications/cancelled");
        file_touch("go");
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "1");
        ASSERT_EQUAL(count_created_channels(), 1);
        cr_assert_null(response_json);
}

static void return_and_check_out_again(struct mcpool_lease *lease, int status,
                                       const struct mcpool_reply *reply, void *context) {
        int *count = context;

        ASSERT_OK(status);
        mcpool_return(lease);
        ASSERT_TEXT(get_json_string(parse_json(reply->json), "/content/0/text"),
                    format_string("%d", ++*count));
        ASSERT_OK(mcpool_checkout_start(&lease, pool, target, nullptr));
        ASSERT_OK(mcpool_send(lease, "tools/call", "{\"name\":\"counter\"}", return_and_check_out_again,
                              count, nullptr));
}

Test(channel_reuse, callback_can_return_lease_and_check_out_again) {
        struct mcpool_lease *lease;
        int count = 0;

        ASSERT_OK(mcpool_checkout_start(&lease, pool, target, nullptr));
        ASSERT_OK(mcpool_send(lease, "tools/call", "{\"name\":\"counter\"}", return_and_check_out_again,
                              &count, nullptr));
        while (count < 100)
                ASSERT_OK(mcpool_dispatch(pool, WAIT_TIMEOUT_MS));
        ASSERT_EQUAL(count_created_channels(), 1);
}

Test(channel_reuse, cached_channel_count_is_bounded_in_client_and_broker) {
        struct mcpool_lease *leases[3 * CHANNEL_CACHE_SIZE];

        checkout_and_call("counter", "{}");

        int client_fd_count = process_count_fds(getpid()) - 3,
            broker_fd_count = process_count_fds(daemon_get_pid()) - 2;
        for (size_t i = 0; i < ARRAY_SIZE(leases); i++)
                ASSERT_OK(mcpool_checkout(&leases[i], pool, target, nullptr, WAIT_TIMEOUT_MS));
        for (size_t i = 0; i < ARRAY_SIZE(leases); i++)
                mcpool_return(leases[i]);
        ASSERT_EQUAL(process_count_fds(getpid()), client_fd_count + 3 * CHANNEL_CACHE_SIZE);
        WAIT_UNTIL(process_count_fds(daemon_get_pid()) <= broker_fd_count + 2 * CHANNEL_CACHE_SIZE);
}

Test(channel_reuse, cached_channel_of_dead_client_is_closed_while_pipes_stay_open) {
        int fd_count = process_count_fds(daemon_get_pid());
        pid_t client = host_start_script("exec library_client 3 mock_server")->pid;

        WAIT_UNTIL(mock_log_count("exited") == 3);
        for (int fd = 3; fd < 16; fd++)
                open(format_string("/proc/%d/fd/%d", client, fd), O_RDWR | O_CLOEXEC);
        process_signal(client, SIGKILL);
        WAIT_UNTIL(process_count_fds(daemon_get_pid()) <= fd_count);
}

Test(channel_reuse, stopping_broker_rejects_reopen_and_next_broker_serves) {
        struct host *busy = host_connect("--drain-timeout 300 -- mock_server");
        struct mcpool_lease *lease;
        pid_t daemon = daemon_get_pid();

        checkout_and_call("counter", "{}");
        start_blocked_call(busy, "get_pid", "go");
        process_signal(daemon, SIGTERM);
        WAIT_UNTIL(!file_exists(getenv("MCPOOL_SOCKET")));
        ASSERT_EQUAL(mcpool_checkout(&lease, pool, target, nullptr, WAIT_TIMEOUT_MS), MCPOOL_E_ENDED);
        ASSERT_EQUAL(mcpool_error_code(), MCPOOL_CODE_STOPPING);
        file_touch("go");
        ASSERT_EQUAL(daemon_wait(daemon), 0);

        daemon_start("%s", "");
        ASSERT_OK(mcpool_reconnect(pool));
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "1");
}

Test(channel_reuse, channels_of_killed_broker_are_discarded) {
        checkout_and_call("counter", "{}");
        daemon_kill(daemon_get_pid());
        daemon_start("%s", "");
        ASSERT_OK(mcpool_reconnect(pool));
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "1");
}

/* The remaining tests act as a client without libmcpool: it sends raw frames, and its channel is a socket. */

constexpr int RAW_CHANNEL_TAG = 1000;

static void send_frame(enum frame_type type, const char *text) {
        ASSERT_OK(connection_send(pool, &(struct frame){ .type = type,
                                                         .tag = RAW_CHANNEL_TAG,
                                                         .text = span_from_string(replace_single_quotes(
                                                                 format_string("%s", text))) }));
}

static struct host *check_out_raw_channel(void) {
        struct host *host = track_allocation(malloc(sizeof(*host)));
        int ends[2];

        ASSERT_OK(target_resolve(target));
        CHECK_SYSCALL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) == 0);
        *host = (struct host){ .input = ends[0],
                               .output = ends[0],
                               .unread = track_allocation(json_object_new_array()) };
        ASSERT_OK(connection_send(pool, &(struct frame){ .type = FRAME_CHECKOUT,
                                                         .tag = RAW_CHANNEL_TAG,
                                                         .spec = target->spec,
                                                         .fds = { ends[1], ends[1], -1, -1, -1 } }));
        close(ends[1]);
        return host;
}

static void wait_for_empty_line(struct host *host) {
        char last = '\n', byte = 0;

        for (; deadline_wait(host->output, POLLIN, get_monotonic_time() + WAIT_TIMEOUT) == 0; last = byte) {
                CHECK_SYSCALL(read(host->output, &byte, 1) == 1);
                if (last == '\n' && byte == '\n')
                        return;
        }
        fail_test("timed out waiting for an empty line on the channel");
}

static int get_unread_size(int socket) {
        int size;

        CHECK_SYSCALL(ioctl(socket, TIOCOUTQ, &size) == 0);
        return size;
}

static void assert_ended(const char *expected_message) {
        struct frame frame;

        ASSERT_OK(connection_receive(pool, &frame, get_monotonic_time() + WAIT_TIMEOUT));
        ASSERT_EQUAL(frame.type, FRAME_ENDED);
        ASSERT_EQUAL(frame.code, ERROR_REFUSED);
        ASSERT_CONTAINS(format_string("%.*s", SPAN_ARGS(frame.text)), expected_message);
}

/* The first lease waits for a session with so many queued calls that the broker stops reading its channel. */
Test(channel_reuse, unread_input_of_previous_lease_is_discarded) {
        struct mcpool_lease *lease_holder;

        set_target_command("mock_server", "reuse");
        ASSERT_OK(mcpool_target_set(target, "max", "1"));
        ASSERT_OK(mcpool_target_set(target, "wait-timeout", "none"));
        ASSERT_OK(mcpool_checkout(&lease_holder, pool, target, nullptr, WAIT_TIMEOUT_MS));

        struct host *host = check_out_raw_channel();
        host_start_initialize(host, "{}");
        for (int i = 1; i < 1024; i++)
                host_start_call(host, "get_pid", "{}");
        WAIT_UNTIL(get_unread_size(host->input) == 0);
        host_write(host, span_from_string(repeat_string(
                                 replace_single_quotes(format_string(CALL_LINE("0", "get_pid", "{}") "\n")),
                                 1000)));
        host_write(host, SPAN("{\"half of a line"));
        process_stop(daemon_get_pid());
        send_frame(FRAME_KEEP, "");
        send_frame(FRAME_RENEW, INITIALIZE_LINE "\n");
        process_signal(daemon_get_pid(), SIGCONT);

        wait_for_empty_line(host);
        mcpool_return(lease_holder);
        get_json_value(expect_response(host, 0), "/result/serverInfo");
        ASSERT_EQUAL(get_response_number(expect_response(host, host_start_call(host, "counter", "{}"))), 1);
        ASSERT_EQUAL(mock_log_count("get_pid"), 0);
}

Test(channel_reuse, unterminated_oversize_line_does_not_affect_next_lease) {
        struct host *host = check_out_raw_channel();

        host_write(host, span_from_string(repeat_string("x", LIMIT_MESSAGE_BYTES + MIB)));
        send_frame(FRAME_KEEP, "");
        send_frame(FRAME_RENEW, INITIALIZE_LINE "\n");
        wait_for_empty_line(host);
        get_json_value(expect_response(host, 0), "/result/serverInfo");
}

Test(channel_reuse, pipelined_keep_and_renew_frames_leak_no_lease) {
        check_out_raw_channel();
        for (int i = 0; i < 1000; i++) {
                send_frame(FRAME_KEEP, "");
                send_frame(FRAME_RENEW, "");
        }
        send_frame(FRAME_RETURN, "");
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "1");
        WAIT_UNTIL(count_leases() == 0);
}

Test(channel_reuse, renew_frame_requires_cached_channel) {
        send_frame(FRAME_RENEW, "");
        assert_ended("no channel is kept");
        check_out_raw_channel();
        send_frame(FRAME_RENEW, "");
        assert_ended("no channel is kept");
        WAIT_UNTIL(count_leases() == 0);
}

Test(channel_reuse, named_server_channel_is_not_cached) {
        mcpool_target_free(target);
        ASSERT_OK(mcpool_target_server(&target, "mock"));
        check_out_raw_channel();
        send_frame(FRAME_KEEP, "");
        assert_ended("cannot be kept");
        WAIT_UNTIL(count_leases() == 0);
}

Test(channel_reuse, half_closed_channel_is_not_cached) {
        struct host *host = check_out_raw_channel();

        start_blocked_call(host, "get_pid", "never");
        process_stop(daemon_get_pid());
        CHECK_SYSCALL(shutdown(host->input, SHUT_WR) == 0);
        send_frame(FRAME_KEEP, "");
        process_signal(daemon_get_pid(), SIGCONT);
        assert_ended("has been closed");
}

Test(channel_reuse, library_discards_cached_channel_ended_by_broker) {
        checkout_and_call("counter", "{}");
        WAIT_UNTIL(count_leases() == 0);
        pool->channel_cache.entries[0].channel.to_broker =
                fd_close(pool->channel_cache.entries[0].channel.to_broker);
        assert_ended("has been closed");
        ASSERT_TEXT(checkout_and_call("counter", "{}"), "2");
}

Test(channel_reuse, cached_channel_ends_when_client_closes_socket) {
        struct host *host = check_out_raw_channel();

        host_initialize(host, "{}");
        send_frame(FRAME_KEEP, "");
        WAIT_UNTIL(count_leases() == 0);
        close(host->input);
        assert_ended("has been closed");
}
