/* The entry point of mcpoold. */
#include <curl/curl.h>
#include <malloc.h>
#include <sodium.h>
#include <sysexits.h>

#include "broker/base/inherited_context.h"
#include "broker/broker.h"
#include "broker/instance.h"

/* Opens /dev/null on each closed descriptor from 0 to 2, so that no socket receives diagnostics. */
static void open_missing_standard_streams(void) {
        int fd;

        do
                fd = open("/dev/null", O_RDWR);
        while (fd >= 0 && fd <= STDERR_FILENO);
        fd_close(fd);
}

static int run_broker(const struct settings *settings, struct buffer *error_message) {
        /* Only a broker that a client has spawned resets its context. */
        if (settings_are_autostart(settings) && settings->ready_fd >= 0 && !getenv("NOTIFY_SOCKET"))
                inherited_context_reset();

        /* The heap retains buffers below 2 MiB for reuse. Larger ones are unmapped when freed. */
        mallopt(M_MMAP_THRESHOLD, 2 * MIB);
        mallopt(M_TRIM_THRESHOLD, 8 * MIB);
        /* malloc_trim() shrinks only the first arena. The hot path uses per-thread caches anyway. */
        mallopt(M_ARENA_MAX, 1);

        if (sodium_init() < 0)
                return -ENOSYS;
        if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
                return -ENOMEM;

        int r = broker_run(settings, error_message);
        curl_global_cleanup();
        return r;
}

int main(int argc, char **argv) {
        CLEANUP(settings_deinit) struct settings settings = {};
        CLEANUP(buffer_deinit) struct buffer error_message = {};

        open_missing_standard_streams();

        int r = settings_parse(&settings, argc, argv, &error_message);
        bool is_usage_error = r < 0;
        if (r == 0)
                r = run_broker(&settings, &error_message);
        if (r >= 0)
                return EXIT_SUCCESS;

        if (is_usage_error)
                buffer_append(&error_message, SPAN("; see `mcpoold --help`"));
        else if (error_message.size == 0)
                buffer_printf(&error_message, "cannot start: %s", strerror(-r));
        fprintf(stderr, "mcpoold: %s\n", buffer_to_string(&error_message));
        write_ready_fd(settings.ready_fd, buffer_to_string(&error_message));
        if (is_usage_error)
                return 2;
        return r == -EBUSY ? EX_TEMPFAIL : EXIT_FAILURE;
}
