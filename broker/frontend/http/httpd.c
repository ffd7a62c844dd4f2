#include "broker/frontend/http/httpd.h"

#include <event2/listener.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#include "broker/base/log.h"

constexpr unsigned MAX_CONNECTIONS = 16384;
constexpr size_t CONNECTION_MEMORY = 32 * KIB; /* for headers; cleared for each request, so more is slower */
constexpr uint64_t HEADER_TIMEOUT = 10 * SECOND; /* for a new connection's first headers */
constexpr uint64_t IDLE_TIMEOUT = 120 * SECOND;  /* between requests, and for a stalled reader */
constexpr uint64_t FLUSH_TIMEOUT = SECOND;
constexpr uint64_t ACCEPT_PAUSE = 100 * MILLISECOND;
constexpr uint64_t WARNING_INTERVAL = 60 * SECOND;
constexpr uint64_t POLL_INTERVAL = MILLISECOND;
constexpr int RUNS_PER_ITERATION = 16;

struct httpd {
        struct loop *loop;
        const struct httpd_events *events;
        void *context;

        struct evconnlistener *acceptor;
        struct timer accept_pause;
        uint64_t next_warning_at;
        unsigned connection_count;
        unsigned max_connections;

        struct MHD_Daemon *daemon;
        struct event daemon_ready;
        struct timer daemon_timeout;
        struct deferred daemon_run;

        /*
         * Suspending and resuming nearly double the system calls of a request. So a single pending request
         * stays on the daemon's ready list, and MHD_run() waits for its response, another event, or
         * POLL_INTERVAL.
         */
        struct httpd_connection *polled_connection; /* compared, never dereferenced */
        bool is_idle;                               /* the daemon has no work that polling would delay */

        /* A separate epoll set: libevent's EV_CLOSED never fires for a reset, and busy-loops on it. */
        int disconnect_epoll_fd;
        struct event disconnect_ready;
        LIST_HEAD(, httpd_connection) connections;
};

/* Returns the timeout until the next run. */
static uint64_t run_daemon_once(struct httpd *httpd) {
        MHD_UNSIGNED_LONG_LONG milliseconds;

        httpd->polled_connection = nullptr;
        MHD_run(httpd->daemon);
        if (httpd->polled_connection)
                return POLL_INTERVAL;

        uint64_t timeout = MHD_get_timeout(httpd->daemon, &milliseconds) == MHD_YES
                                   ? milliseconds * MILLISECOND
                                   : TIMEOUT_INFINITE;
        httpd->is_idle = timeout > 0;
        return timeout;
}

static void run_daemon(struct httpd *httpd) {
        uint64_t timeout = 0;

        loop_cancel_deferred(httpd->loop, &httpd->daemon_run);
        for (int i = 0; i < RUNS_PER_ITERATION && timeout == 0; i++)
                timeout = run_daemon_once(httpd);
        timer_arm(&httpd->daemon_timeout, timeout);
}

static void on_daemon_ready(evutil_socket_t, short, void *httpd) {
        run_daemon(httpd);
}

static void on_daemon_timeout(struct timer *timer) {
        run_daemon(CONTAINER_OF(timer, struct httpd, daemon_timeout));
}

static void on_daemon_run(struct deferred *deferred) {
        run_daemon(CONTAINER_OF(deferred, struct httpd, daemon_run));
}

void httpd_suspend(struct httpd_connection *connection) {
        connection->is_suspended = true;
        MHD_suspend_connection(connection->handle);
}

void httpd_await_response(struct httpd_connection *connection) {
        struct httpd *httpd = connection->httpd;

        if (httpd->is_idle)
                httpd->polled_connection = connection;
        else
                httpd_suspend(connection);
        httpd->is_idle = false;
}

void httpd_resume(struct httpd_connection *connection) {
        struct httpd *httpd = connection->httpd;

        if (!connection->is_suspended && connection != httpd->polled_connection)
                return;
        if (connection->is_suspended)
                MHD_resume_connection(connection->handle);
        connection->is_suspended = false;
        httpd->is_idle = false;
        loop_defer(httpd->loop, &httpd->daemon_run, on_daemon_run);
}

static void mark_disconnected(struct httpd_connection *connection) {
        connection->is_disconnected = true;
        httpd_resume(connection);
}

void httpd_abort(struct httpd_connection *connection) {
        shutdown(connection->fd, SHUT_RDWR);
        mark_disconnected(connection);
}

static void on_deadline(struct timer *timer) {
        httpd_abort(CONTAINER_OF(timer, struct httpd_connection, deadline));
}

static void on_disconnect_ready(evutil_socket_t fd, short, void *) {
        struct epoll_event events[64];
        int count = epoll_wait(fd, events, ARRAY_SIZE(events), 0);

        for (int i = 0; i < count; i++)
                mark_disconnected(events[i].data.ptr);
}

static struct httpd_connection *add_connection(struct httpd *httpd, struct MHD_Connection *handle) {
        int fd = MHD_get_connection_info(handle, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
        struct httpd_connection *connection = malloc(sizeof(*connection));
        struct epoll_event event = { .events = EPOLLRDHUP | EPOLLONESHOT, .data.ptr = connection };

        if (!connection || epoll_ctl(httpd->disconnect_epoll_fd, EPOLL_CTL_ADD, fd, &event) < 0) {
                shutdown(fd, SHUT_RDWR);
                free(connection);
                return nullptr;
        }
        *connection = (struct httpd_connection){ .httpd = httpd, .handle = handle, .fd = fd };
        timer_init(&connection->deadline, httpd->loop, on_deadline);
        timer_arm(&connection->deadline, HEADER_TIMEOUT);
        LIST_INSERT_HEAD(&httpd->connections, connection, link);
        httpd->connection_count++;
        return connection;
}

static void on_connection(void *context, struct MHD_Connection *handle, void **socket_context,
                          enum MHD_ConnectionNotificationCode code) {
        struct httpd *httpd = context;
        struct httpd_connection *connection = *socket_context;

        if (code == MHD_CONNECTION_NOTIFY_STARTED) {
                *socket_context = add_connection(httpd, handle);
        } else if (connection) {
                /* close() is not enough: a server that is being started may briefly hold a duplicate. */
                epoll_ctl(httpd->disconnect_epoll_fd, EPOLL_CTL_DEL, connection->fd, nullptr);
                timer_disarm(&connection->deadline);
                LIST_REMOVE(connection, link);
                httpd->connection_count--;
                free(connection);
        }
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *handle, const char *path,
                                  const char *method, const char *, const char *part, size_t *part_size,
                                  void **request_state) {
        struct httpd *httpd = context;
        struct httpd_connection *connection = *request_state;

        if (!connection) {
                connection =
                        MHD_get_connection_info(handle, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
                *request_state = connection;
                return connection && httpd->events->on_headers(httpd->context, connection, method, path,
                                                               &connection->transaction);
        }
        if (*part_size == 0)
                return httpd->events->on_body_complete(httpd->context, connection->transaction);

        httpd->events->on_body(connection->transaction, (struct span){ part, *part_size });
        *part_size = 0;
        return MHD_YES;
}

static void on_request_ended(void *context, struct MHD_Connection *, void **request_state,
                             enum MHD_RequestTerminationCode) {
        struct httpd *httpd = context;
        struct httpd_connection *connection = *request_state;

        if (!connection || !connection->transaction)
                return;
        httpd->events->on_ended(connection->transaction);
        connection->transaction = nullptr;
        timer_arm(&connection->deadline, IDLE_TIMEOUT);
}

static void log_rate_limited(struct httpd *httpd, const char *reason) {
        if (get_monotonic_time() < httpd->next_warning_at)
                return;
        httpd->next_warning_at = get_monotonic_time() + WARNING_INTERVAL;
        log_warning(nullptr, "cannot accept an HTTP connection: %s", reason);
}

static void on_accepted(struct evconnlistener *, evutil_socket_t fd, struct sockaddr *peer, int peer_size,
                        void *context) {
        static const char overload_response[] = "HTTP/1.1 503 Too Many Connections\r\nRetry-After: 1\r\n"
                                                "Connection: close\r\nContent-Length: 0\r\n\r\n";
        struct httpd *httpd = context;

        if (httpd->connection_count >= httpd->max_connections) {
                log_rate_limited(httpd, "connection limit reached");
                send(fd, overload_response, sizeof(overload_response) - 1, MSG_NOSIGNAL);
                close(fd);
        } else if (MHD_add_connection(httpd->daemon, fd, peer, (socklen_t)peer_size) == MHD_YES) {
                loop_defer(httpd->loop, &httpd->daemon_run, on_daemon_run);
        } else {
                log_rate_limited(httpd, strerror(errno));
        }
}

/* The socket stays readable while accept() fails for lack of descriptors. */
static void on_accept_failed(struct evconnlistener *acceptor, void *context) {
        struct httpd *httpd = context;

        log_rate_limited(httpd, strerror(errno));
        evconnlistener_disable(acceptor);
        timer_arm(&httpd->accept_pause, ACCEPT_PAUSE);
}

static void on_accept_pause_ended(struct timer *timer) {
        if (evconnlistener_enable(CONTAINER_OF(timer, struct httpd, accept_pause)->acceptor) < 0)
                timer_arm(timer, ACCEPT_PAUSE);
}

static int start_accepting(struct httpd *httpd, union address *address) {
        unsigned flags = LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE;
        socklen_t size = sizeof(*address);
        int enable = 1;

        httpd->acceptor = evconnlistener_new_bind(loop_get_base(httpd->loop), on_accepted, httpd, flags,
                                                  SOMAXCONN, &address->any, (int)size);
        if (!httpd->acceptor)
                return -errno;
        evconnlistener_set_error_cb(httpd->acceptor, on_accept_failed);

        /* Accepted sockets inherit the option. */
        int fd = evconnlistener_get_fd(httpd->acceptor);
        if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &enable, sizeof(enable)) < 0 ||
            getsockname(fd, &address->any, &size) < 0)
                return -errno;
        return 0;
}

static bool watch_fd(struct httpd *httpd, struct event *event, int fd, event_callback_fn on_ready) {
        event_assign(event, loop_get_base(httpd->loop), fd, EV_READ | EV_PERSIST, on_ready, httpd);
        return event_add(event, nullptr) == 0;
}

static int get_daemon_fd(const struct httpd *httpd) {
        return MHD_get_daemon_info(httpd->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
}

static int start_daemon(struct httpd *httpd) {
        unsigned flags = MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_ALLOW_SUSPEND_RESUME | MHD_USE_TURBO;
        struct MHD_OptionItem options[] = {
                { MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_MEMORY, nullptr },
                { MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS, nullptr },
                { MHD_OPTION_CONNECTION_TIMEOUT, IDLE_TIMEOUT / SECOND, nullptr },
                { MHD_OPTION_NOTIFY_CONNECTION, (intptr_t)on_connection, httpd },
                { MHD_OPTION_NOTIFY_COMPLETED, (intptr_t)on_request_ended, httpd },
                { MHD_OPTION_END, 0, nullptr },
        };
        struct rlimit fd_limit;

        httpd->disconnect_epoll_fd = epoll_create1(EPOLL_CLOEXEC);
        if (httpd->disconnect_epoll_fd < 0 || getrlimit(RLIMIT_NOFILE, &fd_limit) < 0)
                return -errno;
        /* Servers and local clients need descriptors too. */
        httpd->max_connections = (unsigned)MIN(fd_limit.rlim_cur / 2, MAX_CONNECTIONS);

        httpd->daemon = MHD_start_daemon(flags, 0, nullptr, nullptr, on_request, httpd, MHD_OPTION_ARRAY,
                                         options, MHD_OPTION_END);
        if (!httpd->daemon)
                return -ENOMEM;
        bool is_watched = watch_fd(httpd, &httpd->daemon_ready, get_daemon_fd(httpd), on_daemon_ready);
        is_watched &=
                watch_fd(httpd, &httpd->disconnect_ready, httpd->disconnect_epoll_fd, on_disconnect_ready);
        return is_watched ? 0 : -ENOMEM;
}

int httpd_new(struct httpd **out, struct loop *loop, union address *address,
              const struct httpd_events *events, void *context) {
        struct httpd *httpd = malloc(sizeof(*httpd));

        if (!httpd)
                return -ENOMEM;
        *httpd = (struct httpd){ .loop = loop, .events = events, .context = context };
        timer_init(&httpd->accept_pause, loop, on_accept_pause_ended);
        timer_init(&httpd->daemon_timeout, loop, on_daemon_timeout);

        int r = start_daemon(httpd) ?: start_accepting(httpd, address);
        if (r < 0) {
                httpd_free(httpd);
                return r;
        }
        *out = httpd;
        return 0;
}

void httpd_stop_accepting(struct httpd *httpd) {
        timer_disarm(&httpd->accept_pause);
        if (httpd->acceptor)
                evconnlistener_free(httpd->acceptor);
        httpd->acceptor = nullptr;
}

static bool has_transactions(const struct httpd *httpd) {
        const struct httpd_connection *connection;

        LIST_FOREACH(connection, &httpd->connections, link)
                if (connection->transaction)
                        return true;
        return false;
}

/* Sends the last responses for up to FLUSH_TIMEOUT. MHD_stop_daemon() allows no suspended connection. */
static void stop_daemon(struct httpd *httpd) {
        struct pollfd ready = { .fd = get_daemon_fd(httpd), .events = POLLIN };
        uint64_t deadline = get_monotonic_time() + FLUSH_TIMEOUT;
        struct httpd_connection *connection;

        event_del(&httpd->daemon_ready);
        event_del(&httpd->disconnect_ready);
        for (MHD_run(httpd->daemon); has_transactions(httpd) && get_monotonic_time() < deadline;
             MHD_run(httpd->daemon))
                poll(&ready, 1, 1);
        LIST_FOREACH(connection, &httpd->connections, link)
                mark_disconnected(connection);
        MHD_stop_daemon(httpd->daemon);
}

struct httpd *httpd_free(struct httpd *httpd) {
        if (!httpd)
                return nullptr;
        httpd_stop_accepting(httpd);
        if (httpd->daemon)
                stop_daemon(httpd);
        loop_cancel_deferred(httpd->loop, &httpd->daemon_run);
        timer_disarm(&httpd->daemon_timeout);
        fd_close(httpd->disconnect_epoll_fd);
        free(httpd);
        return nullptr;
}
