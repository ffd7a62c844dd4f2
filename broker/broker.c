#include "broker/broker.h"

#include <malloc.h>
#include <signal.h>
#include <sys/signalfd.h>

#include "broker/base/log.h"
#include "broker/endpoint_monitor.h"
#include "broker/frontend/control/control.h"
#include "broker/process/command.h"
#include "broker/process/spawner.h"
#include "broker/store/reclaimer.h"
#include "broker/store/scope_file.h"
#include "broker/teardown/teardown_jobs.h"
#include "broker/upstream/upstream.h"
#include "common/deadline.h"
#include "common/error.h"

constexpr uint64_t TRIM_DELAY = 2 * SECOND; /* from the last disconnect to malloc_trim() */

struct broker {
        const struct settings *settings;
        struct instance instance;
        struct loop *main;
        struct loop *background; /* runs teardown, the journal and /proc sampling */
        struct loop *workers[SEGMENT_MAX_WORKERS];

        struct store *store;
        struct scope_file *scopes;
        struct config *config;
        struct router *router;
        struct control *control;
        struct listener *listener;
        struct endpoint_monitor monitor;
        bool is_teardown_started;

        int signal_fd;
        struct event signal_event;
        struct timer idle_timer;
        struct timer trim_timer;
        bool had_work; /* sessions or teardown jobs existed when `idle_timer` last fired */
        bool is_stopping;
};

static void on_stopped(void *main_loop, unsigned) {
        loop_quit(main_loop);
}

static void begin_shutdown(struct broker *broker, enum admin_command_type command) {
        if (broker->is_stopping)
                return;
        broker->is_stopping = true;
        log_info(nullptr, "stopping");
        notify_service_manager("STOPPING=1");
        endpoint_monitor_deinit(&broker->monitor);
        instance_unbind(&broker->instance);
        control_stop_accepting(broker->control);
        if (broker->listener)
                listener_stop(broker->listener);
        /* Draining needs memory. Without it, exit, and the keepers terminate the servers. */
        if (router_broadcast(broker->router, command, SPAN_NONE, on_stopped, broker->main) < 0)
                _exit(EXIT_FAILURE);
}

static void on_stop_requested(void *context) {
        begin_shutdown(context, ADMIN_STOP);
}

static void on_handover_requested(void *context) {
        begin_shutdown(context, ADMIN_HAND_OVER);
}

static bool is_client_started(const struct broker *broker) {
        return settings_are_autostart(broker->settings) && !broker->instance.is_activated;
}

static bool should_reclaim_endpoint(void *context) {
        const struct broker *broker = context;

        return !is_client_started(broker) || control_has_clients(broker->control) ||
               ck_pr_load_32(&broker->store->segment->session_count) > 0;
}

static void on_flush_task(struct task *task) {
        teardown_jobs_flush();
        free(task);
}

static int restore_endpoint_files(void *context, struct buffer *error_message) {
        struct broker *broker = context;
        struct instance *instance = &broker->instance;
        struct task *flush_task = malloc(sizeof(*flush_task));

        /* A flush rewrites a journal whose file was removed. If malloc() failed, the next flush does. */
        if (flush_task)
                loop_post(broker->background, flush_task, on_flush_task);
        log_reopen();

        int r = scope_file_reopen(broker->scopes, &instance->endpoint, error_message)
                        ?: instance_write_segment_path(instance, broker->store->fd, error_message);
        if (r < 0 || instance_owns_socket(instance))
                return r;

        int socket = instance_listen(instance, error_message);
        if (socket >= 0)
                control_replace_socket(broker->control, socket);
        return MIN(socket, 0);
}

static int reload_config(void *context, unsigned *changed_count, struct buffer *error_message) {
        CLEANUP(string_list_deinit) struct string_list changed = {};
        struct broker *broker = context;
        int r = broker->settings->config || broker->listener
                        ? config_reload(broker->config, &changed, error_message)
                        : error_format(error_message, -ENOENT,
                                       "nothing to reload: mcpoold was started without --config");

        /* Reload the listener first, so that it never opens a lease with a superseded key. */
        if (r == 0 && broker->listener) {
                r = listener_reload(broker->listener, error_message);
                if (r < 0)
                        buffer_append(error_message, SPAN("; config file reloaded, tokens unchanged"));
        }
        for (size_t i = 0; i < changed.count; i++)
                r = router_broadcast(broker->router, ADMIN_SUPERSEDE, span_from_string(changed.items[i]),
                                     nullptr, nullptr)
                            ?: r;
        if (r < 0 && error_message->size == 0)
                buffer_append(error_message, span_from_string(strerror(-r)));
        if (r < 0)
                log_warning(nullptr, "reload failed: %s", buffer_to_string(error_message));
        else
                log_info(nullptr, "reloaded; %zu servers changed or were removed", changed.count);
        *changed_count = (unsigned)changed.count;
        return r;
}

static void on_signal(int fd, short, void *context) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct broker *broker = context;
        struct signalfd_siginfo signal;
        unsigned changed_count;

        if (read(fd, &signal, sizeof(signal)) != sizeof(signal))
                return;
        if (signal.ssi_signo == SIGHUP)
                reload_config(broker, &changed_count, &error_message);
        else if (broker->is_stopping && signal.ssi_signo == SIGINT)
                _exit(EXIT_FAILURE);        /* Ctrl-C during a shutdown skips the drain; keepers clean up */
        else if (is_client_started(broker)) /* the signal may target all of that client's processes */
                begin_shutdown(broker, ADMIN_HAND_OVER);
        else
                begin_shutdown(broker, ADMIN_STOP);
}

static void on_idle_timer(struct timer *timer) {
        struct broker *broker = CONTAINER_OF(timer, struct broker, idle_timer);
        const struct segment *segment = broker->store->segment;
        bool has_work = ck_pr_load_32(&segment->session_count) > 0 ||
                        ck_pr_load_32(&segment->pending_teardown_count) > 0;

        if (control_has_clients(broker->control))
                return;
        if (has_work || broker->had_work)
                timer_arm(timer, broker->settings->exit_when_idle);
        else
                begin_shutdown(broker, ADMIN_STOP);
        broker->had_work = has_work;
}

static void on_trim_timer(struct timer *) {
        malloc_trim(0);
}

static void on_client_disconnected(void *context) {
        struct broker *broker = context;

        timer_arm(&broker->trim_timer, TRIM_DELAY);
        if (!control_has_clients(broker->control))
                timer_arm(&broker->idle_timer, broker->settings->exit_when_idle);
}

/* Call before any thread starts, so that all threads inherit the signal mask. */
static int setup_signals(struct broker *broker) {
        sigset_t handled, blocked;

        sigemptyset(&handled);
        sigaddset(&handled, SIGTERM);
        sigaddset(&handled, SIGINT);
        sigaddset(&handled, SIGHUP);
        blocked = handled;
        sigaddset(&blocked, SIGCHLD);
        pthread_sigmask(SIG_SETMASK, &blocked, nullptr);
        signal(SIGCHLD, SIG_DFL);
        signal(SIGPIPE, SIG_IGN);
        signal(SIGXFSZ, SIG_IGN);

        broker->signal_fd = signalfd(-1, &handled, SFD_CLOEXEC | SFD_NONBLOCK);
        if (broker->signal_fd < 0)
                return -errno;
        event_assign(&broker->signal_event, loop_get_base(broker->main), broker->signal_fd,
                     EV_READ | EV_PERSIST, on_signal, broker);
        return event_add(&broker->signal_event, nullptr) < 0 ? get_errno_or_default(ENOMEM) : 0;
}

static int create_loops(struct broker *broker) {
        int r = loop_new(&broker->main) ?: loop_new(&broker->background);

        for (unsigned i = 0; r == 0 && i < broker->settings->thread_count; i++)
                r = loop_new(&broker->workers[i]);
        if (r < 0)
                return r;
        timer_init(&broker->idle_timer, broker->main, on_idle_timer);
        timer_init(&broker->trim_timer, broker->main, on_trim_timer);
        return setup_signals(broker);
}

/* Named servers inherit the broker's initial context, which is captured before RLIMIT_NOFILE is raised. */
static int load_config(struct broker *broker, struct buffer *error_message) {
        static const char *const manager_variables[] = { "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES",
                                                         "NOTIFY_SOCKET" };
        CLEANUP(spec_freep) struct spec *base = nullptr;
        int r = spec_new(&base) ?: spec_inherit(base);

        for (size_t i = 0; r == 0 && i < ARRAY_SIZE(manager_variables); i++)
                r = string_list_set_variable(&base->environment, manager_variables[i], nullptr);
        if (r < 0)
                return r;

        rlim_t hard_limit = base->limits[RLIMIT_NOFILE].rlim_max;
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){ hard_limit, hard_limit });
        return config_new(&broker->config, broker->settings->config, base,
                          broker->instance.endpoint.address.sun_path, error_message);
}

/* Takes the instance lock. A takeover is requested only if the settings are valid. */
static int claim_endpoint(struct broker *broker, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer settings_error = {};
        struct instance *instance = &broker->instance;
        bool is_configured = settings_are_configured(broker->settings);
        int r = instance_lock(instance, error_message);

        if (r != -EBUSY && r != -EAGAIN)
                return r;

        bool is_valid = settings_check_resources(broker->settings, &instance->endpoint, &settings_error) == 0;
        struct takeover takeover = { .instance = instance, .can_displace = is_valid && is_configured };
        while ((r = takeover_poll(&takeover, error_message)) == -EAGAIN)
                deadline_poll(nullptr, 0, get_monotonic_time() + TAKEOVER_POLL_INTERVAL);
        if (r < 0 && !is_valid)
                buffer_printf(error_message, "; no takeover was requested: %s",
                              buffer_to_string(&settings_error));
        return r;
}

static int create_pools(struct broker *broker, struct buffer *error_message) {
        static const teardown_handler hooks[TEARDOWN_KIND_COUNT] = { [TEARDOWN_ON_STOP] = command_run_on_stop,
                                                                     [TEARDOWN_DELETE] =
                                                                             http_delete_session };
        const struct endpoint *endpoint = &broker->instance.endpoint;
        const struct settings *settings = broker->settings;

        keys_init(settings->thread_count);

        int r = store_new(&broker->store, broker->workers, settings->thread_count, settings->max_sessions);
        r = r ?: log_start(endpoint, &broker->store->segment->dropped_log_line_count);
        r = r ?: scope_file_open(&broker->scopes, endpoint, error_message);
        r = r ?: router_new(&broker->router, broker->store, broker->scopes, broker->main, broker->background);
        r = r ?: spawner_start(error_message);
        r = r ?: teardown_start(broker->background, endpoint, broker->store->segment, hooks, error_message);
        r = r ?: loop_start(broker->background, "background");
        broker->is_teardown_started = r == 0;
        return r;
}

static int start_frontends(struct broker *broker, struct buffer *error_message) {
        const struct control_hooks hooks = { reload_config, on_stop_requested,
                                             is_client_started(broker) ? on_handover_requested : nullptr,
                                             on_client_disconnected, broker };
        const struct settings *settings = broker->settings;
        int r = 0;

        if (settings->listener.address)
                r = listener_new(&broker->listener, &settings->listener, broker->router, broker->config,
                                 broker->store->segment, error_message);
        for (unsigned i = 0; r == 0 && i < settings->thread_count; i++)
                r = loop_start(broker->workers[i], "worker");
        if (r == 0)
                r = instance_write_segment_path(&broker->instance, broker->store->fd, error_message);
        if (r < 0)
                return r;

        int fd = instance_listen(&broker->instance, error_message);
        if (fd < 0)
                return fd;
        return control_new(&broker->control, fd, broker->main, broker->router, broker->config, &hooks);
}

static void on_cleanup_task(struct task *) {
        http_cleanup_thread();
}

static void stop_thread(struct loop *loop) {
        struct task cleanup_task = {};

        if (loop && loop_is_started(loop)) {
                loop_post(loop, &cleanup_task, on_cleanup_task);
                loop_join(loop);
        }
}

static void broker_deinit(struct broker *broker) {
        endpoint_monitor_deinit(&broker->monitor);
        if (broker->is_teardown_started)
                teardown_stop();
        if (broker->store)
                reclaimer_stop(broker->store);
        stop_thread(broker->background);
        for (size_t i = 0; i < ARRAY_SIZE(broker->workers); i++)
                stop_thread(broker->workers[i]);
        spawner_stop();
        listener_free(broker->listener);
        log_stop();

        /* `mcpool stop` returns when its connection closes, so release the endpoint before that. */
        scope_file_free(broker->scopes);
        instance_release(&broker->instance);
        control_free(broker->control);

        router_free(broker->router);
        config_free(broker->config);
        store_free(broker->store);
        for (size_t i = 0; i < ARRAY_SIZE(broker->workers); i++)
                loop_free(broker->workers[i]);
        loop_free(broker->background);
        loop_free(broker->main);
        fd_close(broker->signal_fd);
}

int broker_run(const struct settings *settings, struct buffer *error_message) {
        CLEANUP(broker_deinit) struct broker broker = { .settings = settings, .signal_fd = -1 };
        const struct endpoint_monitor_hooks hooks = { should_reclaim_endpoint, restore_endpoint_files,
                                                      on_handover_requested, &broker };
        int r = instance_init(&broker.instance, settings->socket, error_message);
        r = r ?: claim_endpoint(&broker, error_message);
        r = r ?: create_loops(&broker);
        r = r ?: create_pools(&broker, error_message);
        r = r ?: load_config(&broker, error_message);
        r = r ?: start_frontends(&broker, error_message);

        if (r < 0)
                return r;
        r = endpoint_monitor_init(&broker.monitor, broker.main, &broker.instance,
                                  settings_are_configured(settings), &hooks);
        if (r < 0)
                log_warning(nullptr, "cannot detect removal of the socket: inotify: %s", strerror(-r));
        write_ready_fd(settings->ready_fd, "");
        log_info(nullptr, "version " MCPOOL_VERSION " is ready on %s, with %u workers",
                 broker.instance.endpoint.address.sun_path, settings->thread_count);
        notify_service_manager("READY=1");
        timer_arm(&broker.idle_timer, settings->exit_when_idle);
        loop_run(broker.main);
        return 0;
}
