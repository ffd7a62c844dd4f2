#include <fcntl.h>
#include <getopt.h>
#include <signal.h>

#include "bench/echo/server.h"
#include "bench/wire/fail.h"

int main(int argc, char **argv) {
        static const struct option flags[] = {
                { "modern", no_argument, nullptr, 'm' },
                { "many-tools", no_argument, nullptr, 't' },
                { "events", required_argument, nullptr, 'e' },
                { "http", required_argument, nullptr, 'h' },
                {},
        };
        static struct server server = { .events_fd = -1 };
        uint16_t port = 0;

        for (int flag; (flag = getopt_long(argc, argv, "", flags, nullptr)) != -1;) {
                if (flag == 'm')
                        server.is_modern = true;
                else if (flag == 't')
                        server.lists_many_tools = true;
                else if (flag == 'e')
                        server.events_fd = CHECK_SYSCALL(open(optarg, O_WRONLY | O_APPEND));
                else if (flag == 'h')
                        port = (uint16_t)strtoul(optarg, nullptr, 10);
                else
                        fail("usage: %s [--modern] [--many-tools] [--events FILE] [--http PORT]", argv[0]);
        }

        signal(SIGPIPE, SIG_IGN);
        if (port)
                serve_http(&server, port);
        serve_stdio(&server);
        return EXIT_SUCCESS;
}
