#include "common/endpoint.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "tests/support/support.h"

SANDBOX_SUITE(endpoint);

static struct endpoint make_endpoint(const char *path) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct endpoint endpoint;

        ASSERT_EQUAL(endpoint_init(&endpoint, path, &error_message), 0);
        return endpoint;
}

static int prepare_endpoint(const struct endpoint *endpoint) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        return endpoint_prepare(endpoint, &error_message);
}

Test(endpoint, path_precedence_is_argument_then_variable_then_default) {
        struct endpoint endpoint = make_endpoint("relative");

        ASSERT_TEXT(endpoint.address.sun_path, get_sandbox_path("relative"));
        endpoint = make_endpoint(nullptr);
        ASSERT_TEXT(endpoint.address.sun_path, get_sandbox_path("socket"));
        cr_assert_not(endpoint.is_default);
        CHECK_SYSCALL(setenv("MCPOOL_SOCKET", "", true) == 0);
        endpoint = make_endpoint(nullptr);
        ASSERT_TEXT(endpoint.address.sun_path, format_string("/tmp/mcpool-%u/socket", geteuid()));
        cr_assert(endpoint.is_default);
}

Test(endpoint, overlong_path_is_rejected) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct endpoint endpoint;

        ASSERT_EQUAL(endpoint_init(&endpoint, format_string("/%s", repeat_string("a", 106)), &error_message),
                     0);
        ASSERT_EQUAL(endpoint_init(&endpoint, format_string("/%s", repeat_string("a", 107)), &error_message),
                     -ENAMETOOLONG);
        ASSERT_CONTAINS(buffer_to_string(&error_message), "107");
}

Test(endpoint, default_directory_must_be_private_and_not_a_symlink) {
        struct endpoint endpoint = make_endpoint("run/socket");

        endpoint.is_default = true;
        ASSERT_EQUAL(prepare_endpoint(&endpoint), 0);
        ASSERT_TEXT(run_and_get_stdout("stat --printf %%a run"), "700");
        CHECK_SYSCALL(chmod("run", 0750) == 0);
        ASSERT_EQUAL(prepare_endpoint(&endpoint), -EPERM);
        run_and_get_stdout("chmod 700 run && mv run real && ln -s real run");
        ASSERT_EQUAL(prepare_endpoint(&endpoint), -ENOTDIR);
        endpoint.is_default = false;
        ASSERT_EQUAL(prepare_endpoint(&endpoint), 0);
}

Test(endpoint, open_accepts_only_regular_files_and_creates_mode_0600) {
        struct endpoint endpoint = make_endpoint("socket");

        file_write("target", "text");
        CHECK_SYSCALL(symlink("target", "socket.log") == 0 && mkfifo("socket.scopes", 0600) == 0);
        ASSERT_EQUAL(endpoint_open(&endpoint, ENDPOINT_LOG, O_WRONLY | O_CREAT | O_TRUNC), -ELOOP);
        ASSERT_TEXT(file_read("target"), "text");
        ASSERT_EQUAL(endpoint_open(&endpoint, ENDPOINT_SCOPES, O_RDONLY), -EPERM);
        cr_assert_geq(endpoint_open(&endpoint, ENDPOINT_LOCK, O_RDWR | O_CREAT), 0);
        ASSERT_TEXT(run_and_get_stdout("stat --printf %%a socket.lock"), "600");
}
