#include "broker/settings.h"

#include <getopt.h>

#include "broker/frontend/http/address.h"
#include "broker/frontend/http/tokens.h"
#include "common/error.h"

constexpr unsigned DEFAULT_MAX_SESSIONS = 2048;
constexpr long DEFAULT_MAX_THREADS = 4;

static const char usage[] =
        "Usage: mcpoold [OPTIONS]\n"
        "\n"
        "The mcpool broker. It stays in the foreground. Clients start one when they need\n"
        "it, so run it yourself only to give it options. With --config or --listen, it\n"
        "takes over from a broker that a client started.\n"
        "\n"
        "  --socket PATH              control socket ($MCPOOL_SOCKET, /tmp/mcpool-UID/socket)\n"
        "  --config FILE              named servers, as an mcpServers file; SIGHUP reloads it\n"
        "  --threads N                worker threads (one per CPU, at most 4)\n"
        "  --max-sessions N           session limit across all pools (2048)\n"
        "  --listen ADDR:PORT         serve named servers over HTTP, at /mcp/NAME\n"
        "  --token-file FILE          bearer tokens for --listen\n"
        "  --no-auth                  disable authentication; loopback addresses only\n"
        "  --allow-host NAME          extra Host header to accept; may be repeated\n"
        "  --allow-origin ORIGIN      extra Origin header to accept; may be repeated\n"
        "  --exit-when-idle DURATION  exit after DURATION with no client and no session\n"
        "  --ready-fd N               write a newline to descriptor N when ready, or an error\n"
        "  --help, --version\n"
        "\n"
        "Examples:\n"
        "  mcpoold --config ~/.cursor/mcp.json\n"
        "  mcpoold --config servers.json --listen 127.0.0.1:8808 --token-file tokens\n";

static const struct option long_options[] = {
        { "socket", required_argument, nullptr, 's' },
        { "config", required_argument, nullptr, 'c' },
        { "threads", required_argument, nullptr, 't' },
        { "max-sessions", required_argument, nullptr, 'm' },
        { "listen", required_argument, nullptr, 'l' },
        { "token-file", required_argument, nullptr, 'f' },
        { "no-auth", no_argument, nullptr, 'n' },
        { "allow-host", required_argument, nullptr, 'H' },
        { "allow-origin", required_argument, nullptr, 'O' },
        { "exit-when-idle", required_argument, nullptr, 'i' },
        { "ready-fd", required_argument, nullptr, 'r' },
        { "help", no_argument, nullptr, 'h' },
        { "version", no_argument, nullptr, 'V' },
        {},
};

static int parse_number(const char *name, unsigned min, unsigned max, unsigned *out,
                        struct buffer *error_message) {
        char *end;
        long number = strtol(optarg, &end, 10);

        if (end == optarg || *end || number < min || number > max)
                return error_format(error_message, -EINVAL, "--%s must be from %u to %u", name, min, max);
        *out = (unsigned)number;
        return 0;
}

static int apply_option(struct settings *settings, int code, const char *name, struct buffer *error_message) {
        struct listener_settings *listener = &settings->listener;

        switch (code) {
        case 's':
                settings->socket = optarg;
                return 0;
        case 'c':
                settings->config = optarg;
                return 0;
        case 't':
                return parse_number(name, 1, SEGMENT_MAX_WORKERS, &settings->thread_count, error_message);
        case 'm':
                /* Half of the slots are reserved for closed sessions that await an epoch grace period. */
                return parse_number(name, 1, SEGMENT_MAX_SESSIONS / 2, &settings->max_sessions,
                                    error_message);
        case 'l':
                listener->address = optarg;
                return 0;
        case 'f':
                listener->token_file = optarg;
                return 0;
        case 'n':
                listener->no_auth = true;
                return 0;
        case 'H':
                return string_list_add(&listener->allowed_hosts, span_from_string(optarg));
        case 'O':
                return string_list_add(&listener->allowed_origins, span_from_string(optarg));
        case 'i':
                return duration_parse(span_from_string(optarg), &settings->exit_when_idle, error_message);
        case 'r':
                return parse_number(name, 1, INT_MAX, (unsigned *)&settings->ready_fd, error_message);
        default:
                fputs(code == 'h' ? usage : "mcpoold " MCPOOL_VERSION "\n", stdout);
                return SETTINGS_E_DONE;
        }
}

/* A value after "=" may be a secret, so it is not quoted. */
static int reject_argument(struct buffer *error_message, const char *reason, const char *argument) {
        buffer_printf(error_message, "%s: ", reason);
        buffer_append_printable(error_message, (struct span){ argument, strcspn(argument, "=") });
        return -EINVAL;
}

int settings_parse(struct settings *settings, int argc, char **argv, struct buffer *error_message) {
        const struct listener_settings *listener = &settings->listener;
        long cpu_count = sysconf(_SC_NPROCESSORS_ONLN);

        *settings = (struct settings){
                .thread_count = (unsigned)MAX(MIN(cpu_count, DEFAULT_MAX_THREADS), 1),
                .max_sessions = DEFAULT_MAX_SESSIONS,
                .exit_when_idle = TIMEOUT_INFINITE,
                .ready_fd = -1,
        };
        for (int code, index = 0; (code = getopt_long(argc, argv, "+:", long_options, &index)) != -1;) {
                const char *reason = code == '?' ? "unknown option" : "missing value";

                if (code == '?' || code == ':')
                        return reject_argument(error_message, reason, argv[MAX(optind - 1, 1)]);

                int r = apply_option(settings, code, long_options[index].name, error_message);
                if (r != 0)
                        return r;
        }
        if (optind < argc)
                return reject_argument(error_message, "unexpected argument", argv[optind]);
        if (!listener->address && (listener->token_file || listener->no_auth ||
                                   listener->allowed_hosts.count || listener->allowed_origins.count))
                return error_format(error_message, -EINVAL,
                                    "--token-file, --no-auth and --allow-* require --listen");
        return listener->address ? listener_check_settings(listener, error_message) : 0;
}

void settings_deinit(struct settings *settings) {
        string_list_deinit(&settings->listener.allowed_hosts);
        string_list_deinit(&settings->listener.allowed_origins);
}

/* A pipe can be read only once, so it is left unchecked. */
static bool is_checkable(const char *path) {
        struct stat status;

        return path && (stat(path, &status) < 0 || !S_ISFIFO(status.st_mode));
}

static int check_config_file(const char *path, const char *socket_path, struct buffer *error_message) {
        CLEANUP(spec_freep) struct spec *base = nullptr;
        struct config *config = nullptr;
        int r = spec_new(&base) ?: spec_inherit(base);

        if (r < 0)
                return error_format(error_message, r, "cannot read the process context: %s", strerror(-r));
        r = config_new(&config, path, base, socket_path, error_message);
        config_free(config);
        return r;
}

static int check_address(const char *text, struct buffer *error_message) {
        union address address;
        int r = address_parse(&address, text, error_message);

        if (r < 0)
                return r;

        CLEANUP(fd_closep) int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) < 0 ||
            bind(fd, &address.any, sizeof(address)) < 0)
                return error_format_errno(error_message, "cannot listen on %s", text);
        return 0;
}

int settings_check_resources(const struct settings *settings, const struct endpoint *endpoint,
                             struct buffer *error_message) {
        const struct listener_settings *listener = &settings->listener;
        struct tokens *tokens = nullptr;
        int r = 0;

        if (is_checkable(settings->config))
                r = check_config_file(settings->config, endpoint->address.sun_path, error_message);
        if (r == 0 && is_checkable(listener->token_file))
                r = tokens_new(&tokens, listener->token_file, error_message);
        tokens_free(tokens);
        if (r == 0 && listener->address)
                r = check_address(listener->address, error_message);
        return r;
}
