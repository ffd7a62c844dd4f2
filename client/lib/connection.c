#include "client/lib/connection.h"

#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "common/deadline.h"

constexpr size_t MAX_EVENTS_PER_DISPATCH = 64;

/* The broker closes a channel and sends FRAME_ENDED at nearly the same time, in either order. */
constexpr uint64_t ENDED_FRAME_TIMEOUT = 5 * SECOND;

int connection_check_process(const struct mcpool *pool) {
        if (!*pool->is_owner_process)
                return error_set(MCPOOL_E_INVALID,
                                 "the connection belongs to the parent process: connect again after fork");
        return MCPOOL_OK;
}

static int check_usable(const struct mcpool *pool) {
        return connection_check_process(pool) ?: (pool->is_lost ? error_set_broker_lost() : MCPOOL_OK);
}

int connection_enter(struct mcpool *pool) {
        int r = connection_check_process(pool);

        if (r < 0)
                return r;
        if (pool->is_dispatching)
                return error_set(MCPOOL_E_INVALID, "a callback may not wait or dispatch on its connection");
        pool->is_dispatching = true;
        return MCPOOL_OK;
}

void connection_leave(struct mcpool *pool) {
        for (struct mcpool_lease *lease = TAILQ_FIRST(&pool->returned_leases), *next; lease; lease = next) {
                next = TAILQ_NEXT(lease, link);
                lease_deallocate(lease);
        }
        TAILQ_INIT(&pool->returned_leases);
        pool->is_dispatching = false;
}

/* Sends a frame that has no response. It does not change mcpool_error(), so cleanup code can use it. */
static bool send_best_effort(struct mcpool *pool, enum frame_type type, uint64_t tag) {
        struct frame frame = { .type = type, .tag = tag };

        return *pool->is_owner_process && !pool->is_lost &&
               frame_send(pool->control.fd, &frame, get_monotonic_time() + CONTROL_TIMEOUT) == 0;
}

static void remove_cached_channel(struct channel_cache *cache, size_t index) {
        struct cached_channel *entry = &cache->entries[index];

        channel_deinit(&entry->channel);
        cache->count--;
        memmove(entry, entry + 1, (cache->count - index) * sizeof(*entry));
}

/* Moves the newest channel with `cache_key` to `out`. Returns its tag, or 0 if there is none. */
static uint64_t acquire_cached_channel(struct channel_cache *cache, uint64_t cache_key, struct channel *out) {
        for (size_t i = cache->count; i-- > 0;) {
                uint64_t tag = cache->entries[i].tag;

                if (cache->entries[i].cache_key == cache_key) {
                        *out = channel_move_pipes(&cache->entries[i].channel);
                        remove_cached_channel(cache, i);
                        return tag;
                }
        }
        return 0;
}

/* Returns the oldest cached channels to the broker, until at most `max_count` remain. */
static void trim_channel_cache(struct mcpool *pool, size_t max_count) {
        while (pool->channel_cache.count > max_count) {
                send_best_effort(pool, FRAME_RETURN, pool->channel_cache.entries[0].tag);
                remove_cached_channel(&pool->channel_cache, 0);
        }
}

/* Fails every lease. A forked child may hold a copy of the socket, so close() would not disconnect it. */
static void shut_down_connection(struct mcpool *pool) {
        struct mcpool_lease *lease = nullptr;

        shutdown(pool->control.fd, SHUT_RDWR);
        pool->is_lost = true;
        trim_channel_cache(pool, 0);
        TAILQ_FOREACH(lease, &pool->leases, link)
                lease_set_error(lease, MCPOOL_E_BROKER_LOST, ERROR_BROKER_LOST, SPAN(BROKER_LOST_MESSAGE));
}

static void handle_ended_frame(struct mcpool *pool, const struct frame *frame) {
        struct span reason = frame->text.size ? frame->text : SPAN("the broker ended the lease");
        struct mcpool_lease *lease = nullptr;

        for (size_t i = pool->channel_cache.count; i-- > 0;)
                if (pool->channel_cache.entries[i].tag == frame->tag)
                        remove_cached_channel(&pool->channel_cache, i);
        TAILQ_FOREACH(lease, &pool->leases, link)
                if (lease->tag == frame->tag)
                        lease_set_error(lease, MCPOOL_E_ENDED, frame->code, reason);
}

int connection_receive(struct mcpool *pool, struct frame *out, uint64_t deadline) {
        int r = check_usable(pool) ?: control_socket_receive(&pool->control, out, deadline);

        if (r < 0 && r != MCPOOL_E_TIMEOUT) {
                shut_down_connection(pool);
                return check_usable(pool);
        }
        if (r == MCPOOL_OK && out->type == FRAME_ENDED)
                handle_ended_frame(pool, out);
        return r;
}

static void receive_available_frames(struct mcpool *pool) {
        for (struct frame frame; connection_receive(pool, &frame, 0) == MCPOOL_OK;)
                continue;
}

int connection_send(struct mcpool *pool, const struct frame *frame) {
        int r = check_usable(pool) ?: control_socket_send(&pool->control, frame);

        if (r != MCPOOL_E_BROKER_LOST)
                return r;
        receive_available_frames(pool); /* the broker may have sent FRAME_ENDED before it exited */
        shut_down_connection(pool);
        return check_usable(pool);
}

int connection_run_command(struct mcpool *pool, enum frame_type type, const char *text, uint64_t deadline) {
        int r = connection_enter(pool);

        if (r < 0)
                return r;

        struct frame frame = { .type = type, .tag = ++pool->last_tag, .text = span_from_string(text) };
        r = connection_send(pool, &frame);
        while (r == MCPOOL_OK && (frame.type != FRAME_DONE || frame.tag != pool->last_tag))
                r = connection_receive(pool, &frame, deadline);
        connection_leave(pool);
        if (r < 0 || frame.code == ERROR_NONE)
                return r ?: (int)MIN(frame.count, INT_MAX);
        error_record(frame.code, "%.*s", SPAN_ARGS(frame.text));
        return MCPOOL_E_REPLY;
}

static void on_lease_failed(struct mcpool *pool) {
        pool->has_failed_leases = true;
}

/* Writes the initial request before it sends the frame, so that the broker wakes once for both. */
static int send_checkout(struct mcpool *pool, struct channel *channel, const struct mcpool_target *target,
                         struct span initial_request) {
        CLEANUP(fd_closep) int broker_output = -1;
        CLEANUP(fd_closep) int owner_pidfd = -1;
        int r = channel_open(channel, &broker_output);

        if (r == -EMFILE || r == -ENFILE) {
                channel_close(channel);
                trim_channel_cache(pool, 0);
                r = channel_open(channel, &broker_output);
        }
        r = r ?: channel_write(channel, (struct line){ initial_request, SPAN_NONE, SPAN_NONE }, 0);
        r = r < 0 ? error_set_system(r, "open a channel") : target_open_owner(target, &owner_pidfd);

        struct frame frame = {
                .type = FRAME_CHECKOUT,
                .tag = pool->last_tag + 1,
                .spec = target->spec,
                .fds = { channel->sigpipe_guard_fd, broker_output, -1, owner_pidfd, -1 },
        };
        return r ?: connection_send(pool, &frame);
}

/* Gives `lease` a cached channel and renews that, or else opens a new channel. */
static int start_lease(struct mcpool *pool, struct mcpool_lease *lease, struct mcpool_target *target) {
        CLEANUP(channel_deinit) struct channel channel = CHANNEL_CLOSED;
        struct span initial_request = buffer_to_span(&lease->builder.prefix);
        /* FRAME_RENEW carries the initial request, and limits its size more than a pipe does. */
        uint64_t cache_key = initial_request.size <= LIMIT_HANDSHAKE_BYTES ? target_get_cache_key(target) : 0;
        uint64_t cached_tag = acquire_cached_channel(&pool->channel_cache, cache_key, &channel);
        int r = cached_tag ? MCPOOL_OK : send_checkout(pool, &channel, target, initial_request);

        if (r < 0)
                return r;
        lease_attach(lease, &channel, cached_tag ?: ++pool->last_tag, cache_key);
        lease_set_epoll_fd(lease, pool->epoll_fd);

        struct frame renewal = { .type = FRAME_RENEW, .tag = cached_tag, .text = initial_request };
        return lease_get_error(lease) ?: (cached_tag ? connection_send(pool, &renewal) : MCPOOL_OK);
}

int mcpool_checkout_start(struct mcpool_lease **out, struct mcpool *pool, struct mcpool_target *target,
                          const struct mcpool_handlers *handlers) {
        struct mcpool_lease *lease = nullptr;
        int r = check_usable(pool) ?: target_resolve(target);

        *out = nullptr;
        r = r ?: lease_allocate(&lease, pool, on_lease_failed, target, handlers);
        if (r < 0)
                return r;
        TAILQ_INSERT_TAIL(&pool->leases, lease, link);
        r = start_lease(pool, lease, target);
        if (r < 0)
                mcpool_return(lease);
        else
                *out = lease;
        return r;
}

void mcpool_return(struct mcpool_lease *lease) {
        if (!lease || lease->state == CLIENT_LEASE_RETURNED)
                return;

        struct mcpool *pool = lease->pool;
        if (!*pool->is_owner_process)
                lease_set_epoll_fd(lease, -1); /* the epoll instance is shared with the parent */

        /* If a frame cannot be sent, the broker still ends the lease when the channel closes. */
        if (!lease_mark_returned(lease)) {
                if (lease->tag && lease->error.status != MCPOOL_E_BROKER_LOST)
                        send_best_effort(pool, FRAME_RETURN, lease->tag);
        } else if (send_best_effort(pool, FRAME_KEEP, lease->tag)) {
                trim_channel_cache(pool, CHANNEL_CACHE_SIZE - 1);
                pool->channel_cache.entries[pool->channel_cache.count++] =
                        (struct cached_channel){ lease->tag, lease->cache_key,
                                                 channel_move_pipes(&lease->channel) };
        }
        channel_close(&lease->channel);
        TAILQ_REMOVE(&pool->leases, lease, link);
        if (pool->is_dispatching)
                TAILQ_INSERT_TAIL(&pool->returned_leases, lease, link);
        else
                lease_deallocate(lease);
}

static int init_fork_guard(struct mcpool *pool) {
        void *page = mmap(nullptr, sizeof(bool), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

        if (page != MAP_FAILED) {
                pool->is_owner_process = page;
                *pool->is_owner_process = true;
        }
        if (page == MAP_FAILED || madvise(page, sizeof(bool), MADV_WIPEONFORK) < 0)
                return error_set_system(errno, "map a MADV_WIPEONFORK page");
        return MCPOOL_OK;
}

int connection_open(struct mcpool **out, const char *path, struct connect_options options) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct mcpool *pool = malloc(sizeof(*pool));

        *out = nullptr;
        if (!pool)
                return error_set_system(ENOMEM, "allocate a connection");
        *pool = (struct mcpool){ .options = options, .control = CONTROL_SOCKET_CLOSED, .epoll_fd = -1 };
        TAILQ_INIT(&pool->leases);
        TAILQ_INIT(&pool->returned_leases);

        int r = endpoint_init(&pool->options.endpoint, path, &error_message);
        r = error_set_from_result(r, &error_message) ?: init_fork_guard(pool);
        r = r ?: control_socket_open(&pool->control, &pool->options);
        if (r == MCPOOL_OK)
                *out = pool;
        else
                mcpool_disconnect(pool);
        return r == MCPOOL_E_TIMEOUT ? MCPOOL_E_NO_BROKER : r;
}

int mcpool_connect(struct mcpool **out, const char *socket) {
        struct connect_options options = { .can_start_broker = true, .check_confinement = true };

        return connection_open(out, socket, options);
}

void mcpool_disconnect(struct mcpool *pool) {
        if (!pool)
                return;
        pool->is_dispatching = true; /* so that connection_leave() frees all leases */
        while (!TAILQ_EMPTY(&pool->leases))
                mcpool_return(TAILQ_FIRST(&pool->leases));
        connection_leave(pool);
        trim_channel_cache(pool, 0);
        if (pool->control.fd >= 0 && *pool->is_owner_process)
                shut_down_connection(pool);
        if (pool->is_owner_process)
                munmap(pool->is_owner_process, sizeof(bool));
        control_socket_close(&pool->control);
        fd_close(pool->epoll_fd);
        free(pool);
}

/* The event data of the control socket is nullptr. That of a channel is its lease. */
static int watch_control_socket(const struct mcpool *pool, int fd) {
        struct epoll_event event = { .events = EPOLLIN, .data.ptr = nullptr };

        if (pool->epoll_fd >= 0 && epoll_ctl(pool->epoll_fd, EPOLL_CTL_ADD, fd, &event) < 0)
                return error_set_system(errno, "add the control socket to epoll");
        return MCPOOL_OK;
}

int mcpool_reconnect(struct mcpool *pool) {
        struct control_socket control = CONTROL_SOCKET_CLOSED;
        int r = connection_enter(pool);

        if (r < 0)
                return r;
        shut_down_connection(pool);
        r = control_socket_open(&control, &pool->options) ?: watch_control_socket(pool, control.fd);
        if (r == MCPOOL_OK && pool->epoll_fd >= 0)
                epoll_ctl(pool->epoll_fd, EPOLL_CTL_DEL, pool->control.fd, nullptr);
        control_socket_close(r == MCPOOL_OK ? &pool->control : &control);
        if (r == MCPOOL_OK)
                pool->control = control;
        pool->is_lost = r != MCPOOL_OK;
        connection_leave(pool);
        return r == MCPOOL_E_TIMEOUT ? MCPOOL_E_NO_BROKER : r;
}

int mcpool_fd(struct mcpool *pool) {
        struct mcpool_lease *lease = nullptr;
        int r = connection_check_process(pool);

        if (r < 0 || pool->epoll_fd >= 0)
                return r ?: pool->epoll_fd;
        pool->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
        if (pool->epoll_fd < 0)
                return error_set_system(errno, "create an epoll instance");
        r = watch_control_socket(pool, pool->control.fd);
        if (r < 0) {
                pool->epoll_fd = fd_close(pool->epoll_fd);
                return r;
        }
        TAILQ_FOREACH(lease, &pool->leases, link)
                lease_set_epoll_fd(lease, pool->epoll_fd);
        return pool->epoll_fd;
}

static void wait_for_ended_frame(struct mcpool *pool, struct mcpool_lease *lease) {
        uint64_t deadline = get_monotonic_time() + ENDED_FRAME_TIMEOUT;

        for (struct frame frame; lease_is_active(lease);)
                if (connection_receive(pool, &frame, deadline) != MCPOOL_OK)
                        lease_set_error(lease, MCPOOL_E_ENDED, 0, SPAN("the broker closed the channel"));
        receive_available_frames(pool);
}

int connection_poll_lease(struct mcpool *pool, struct mcpool_lease *lease, uint64_t deadline) {
        int r = lease_poll(lease, pool->control.fd, deadline);

        if (r == LEASE_NEEDS_ENDED_FRAME)
                wait_for_ended_frame(pool, lease);
        else if (r == LEASE_CONTROL_READABLE)
                receive_available_frames(pool);
        return MIN(r, MCPOOL_OK);
}

/* Callbacks may change the list, so the search restarts after each lease. */
static void finalize_failed_leases(struct mcpool *pool) {
        while (pool->has_failed_leases) {
                struct mcpool_lease *lease = TAILQ_FIRST(&pool->leases);

                while (lease && lease->state != CLIENT_LEASE_FAILED)
                        lease = TAILQ_NEXT(lease, link);
                if (lease)
                        lease_finalize(lease);
                else
                        pool->has_failed_leases = false;
        }
}

int mcpool_dispatch(struct mcpool *pool, int timeout_ms) {
        struct epoll_event events[MAX_EVENTS_PER_DISPATCH];
        int r = mcpool_fd(pool);

        r = r < 0 ? r : connection_enter(pool);
        if (r < 0)
                return r;

        uint64_t deadline = timeout_to_deadline(pool->has_failed_leases ? 0 : timeout_ms);
        int event_count = (int)TEMP_FAILURE_RETRY(
                epoll_wait(pool->epoll_fd, events, ARRAY_SIZE(events), deadline_to_poll_timeout(deadline)));
        for (int i = 0; i < event_count; i++) {
                struct mcpool_lease *lease = events[i].data.ptr;
                uint32_t mask = events[i].events;

                if (!lease)
                        receive_available_frames(pool);
                else if (lease_handle_io(lease, mask & ~(uint32_t)EPOLLOUT, mask & EPOLLOUT) != MCPOOL_OK)
                        wait_for_ended_frame(pool, lease);
        }
        if (event_count >= 0)
                finalize_failed_leases(pool);
        r = event_count < 0 ? error_set_system(errno, "wait for epoll events") : check_usable(pool);
        connection_leave(pool);
        return r;
}
