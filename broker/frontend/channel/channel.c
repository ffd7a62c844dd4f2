#include "broker/frontend/channel/channel.h"

#include "broker/frontend/channel/channel_relay.h"
#include "common/fd_passing.h"

constexpr size_t MAX_PENDING_STDERR_BYTES = MIB;

struct channel {
        struct channel_request request; /* only the main thread uses `owner`; the worker owns the rest */
        struct task task;               /* posted to the worker to open, and to the main thread at the end */
        struct task return_task;
        unsigned reference_count;      /* atomic */
        unsigned pending_stderr_bytes; /* atomic */
        struct loop *loop;

        /* The home worker only. */
        enum {
                CHANNEL_LEASED,
                CHANNEL_IDLE,      /* cached: its lease is closing or closed */
                CHANNEL_REOPENING, /* likewise, and the next lease has been requested */
                CHANNEL_ENDED,
        } state;
        bool is_returned;
        struct buffer initial_request; /* of the next lease */
        struct channel_io io;
        struct channel_relay relay;
};

/* Allocated for each use, since several can be pending. Those of one thread run in order. */
struct channel_task {
        struct task task;
        struct channel *channel;
        void (*run)(struct channel *channel, struct span data);
        size_t size;
        char data[] __attribute__((counted_by(size)));
};

static struct channel *channel_from_downstream(struct downstream *downstream) {
        return CONTAINER_OF(downstream, struct channel, io.downstream);
}

static void channel_unref(struct channel *channel) {
        ck_pr_fence_release();
        if (ck_pr_faa_uint(&channel->reference_count, -1U) != 1)
                return;
        ck_pr_fence_acquire();
        buffer_deinit(&channel->io.error_message);
        free(channel);
}

static void run_task(struct task *base) {
        CLEANUP(freep) struct channel_task *task = CONTAINER_OF(base, struct channel_task, task);

        task->run(task->channel, (struct span){ task->data, task->size });
        channel_unref(task->channel);
}

/* Calls `run` on the thread of `loop`, with a copy of `data`. Returns 0 or -ENOMEM. */
static int post_task(struct channel *channel, struct loop *loop, struct span data,
                     void (*run)(struct channel *channel, struct span data)) {
        struct channel_task *task = malloc(sizeof(*task) + data.size);

        if (!task)
                return -ENOMEM;
        *task = (struct channel_task){ .channel = channel, .run = run, .size = data.size };
        memcpy(task->data, data.data, data.size);
        ck_pr_inc_uint(&channel->reference_count);
        loop_post(loop, &task->task, run_task);
        return 0;
}

static void deliver_end(struct task *task) {
        struct channel *channel = CONTAINER_OF(task, struct channel, task);

        if (channel->request.owner)
                channel->request.on_ended(channel->request.owner, channel->io.error_code,
                                          buffer_to_string(&channel->io.error_message));
        channel_unref(channel);
}

static void end_channel(struct channel *channel, enum error_code code, const char *error_message) {
        channel->state = CHANNEL_ENDED;
        channel_relay_deinit(&channel->relay);
        channel_io_close(&channel->io, code, error_message);
        buffer_deinit(&channel->initial_request);
        fd_close_all(channel->request.fds, FRAME_FD_COUNT);
        spec_free(channel->request.spec);
        spec_free(channel->request.client_spec);
        key_unref(channel->request.key);
        if (channel->is_returned)
                channel_unref(channel);
        else
                loop_post(channel->request.main_loop, &channel->task, deliver_end);
}

static void on_pause(struct downstream *downstream, bool is_paused) {
        struct channel_io *io = channel_io_from_downstream(downstream);

        if (io->relay)
                channel_relay_pause(io->relay, is_paused);
        else
                stream_pause(&io->stream, is_paused);
}

static void deliver_stderr(struct channel *channel, struct span text) {
        if (channel->request.owner)
                channel->request.on_stderr(channel->request.owner, text);
        ck_pr_sub_uint(&channel->pending_stderr_bytes, (unsigned)text.size);
}

static void on_stderr(struct downstream *downstream, struct span text) {
        struct channel *channel = channel_from_downstream(downstream);

        if (!channel->io.ledger.header ||
            ck_pr_load_uint(&channel->pending_stderr_bytes) >= MAX_PENDING_STDERR_BYTES)
                return;
        ck_pr_add_uint(&channel->pending_stderr_bytes, (unsigned)text.size);
        if (post_task(channel, channel->request.main_loop, text, deliver_stderr) < 0)
                ck_pr_sub_uint(&channel->pending_stderr_bytes, (unsigned)text.size);
}

static void on_persist_state(struct downstream *downstream, const struct lease_recovery_state *state) {
        ledger_write_state(&channel_io_from_downstream(downstream)->ledger, state);
}

int resolve_named_server(struct config *config, const struct spec *client_spec, struct key **key,
                         struct spec **spec, struct buffer *error_message) {
        return config_resolve(config, client_spec->server, client_spec, spec, error_message)
                       ?: key_intern(key, *spec, client_spec->server);
}

static int on_resolve(struct downstream *downstream, struct key **key, struct spec **spec,
                      struct buffer *error_message) {
        const struct channel_request *request = &channel_from_downstream(downstream)->request;

        return resolve_named_server(request->config, request->client_spec, key, spec, error_message);
}

static void on_lease_closed(struct downstream *downstream, enum error_code code, const char *error_message) {
        struct channel *channel = channel_from_downstream(downstream);

        if (channel->state == CHANNEL_LEASED)
                end_channel(channel, code, error_message);
        else
                channel_io_detach_lease(&channel->io);
}

static const struct downstream_ops downstream_ops = {
        .send_response = channel_io_send_response,
        .on_request_discarded = channel_io_discard_request,
        .send = channel_io_send,
        .pause = on_pause,
        .on_stderr = on_stderr,
        .persist_state = on_persist_state,
        .resolve = on_resolve,
        .on_drained = channel_io_on_drained,
        .relay = channel_relay_write,
        .on_response_relayed = channel_relay_on_response,
        .close_input = channel_relay_close_input,
        .close_output = channel_relay_close_output,
        .mark_busy = channel_relay_mark_busy,
        .mark_intact = channel_relay_mark_intact,
        .suspend = channel_io_suspend,
        .on_closed = on_lease_closed,
};

/* A passed descriptor shares its flags with the host's. So this replaces a pipe in `*fd` with a non-blocking
 * one, unless it is the library's own and non-blocking already. Returns whether it is a socket, or -errno. */
static int reopen_nonblocking(int *fd, int access, bool is_shared) {
        struct stat file;

        if (fstat(*fd, &file) < 0)
                return -errno;
        if (S_ISSOCK(file.st_mode))
                return true;
        if (!S_ISFIFO(file.st_mode))
                return -ENOTSOCK;
        if (!is_shared && (fcntl(*fd, F_GETFL) & O_NONBLOCK))
                return false;

        int reopened_fd = fd_reopen_nonblocking(*fd, access);
        if (reopened_fd < 0)
                return -errno;
        close(*fd);
        *fd = reopened_fd;
        return false;
}

/* Transfers ownership of the descriptor to the caller. */
static int move_fd(struct channel *channel, enum frame_fd role) {
        int fd = channel->request.fds[role];

        channel->request.fds[role] = -1;
        return fd;
}

static int attach_fds(struct channel *channel) {
        CLEANUP(fd_closep) int ledger_fd = move_fd(channel, FRAME_FD_LEDGER);
        struct channel_io *io = &channel->io;
        int *fds = channel->request.fds;

        int input_is_socket = reopen_nonblocking(&fds[FRAME_FD_INPUT], O_RDONLY, ledger_fd >= 0);
        if (input_is_socket < 0)
                return input_is_socket;
        int output_is_socket = reopen_nonblocking(&fds[FRAME_FD_OUTPUT], O_WRONLY, ledger_fd >= 0);
        if (output_is_socket < 0)
                return output_is_socket;

        int r = ledger_fd >= 0 ? ledger_open(&io->ledger, ledger_fd, &io->stream) : 0;
        if (r == 0 && io->relay)
                r = channel_relay_init(io->relay, io, move_fd(channel, FRAME_FD_SHIM));
        if (r < 0)
                return r;
        return stream_attach(&io->stream, move_fd(channel, FRAME_FD_INPUT), input_is_socket,
                             move_fd(channel, FRAME_FD_OUTPUT), output_is_socket);
}

/* `error` is LEASE_E_* or -errno. */
static void reject_checkout(struct channel *channel, int error) {
        char error_message[160];

        if (error == LEASE_E_STOPPING) {
                end_channel(channel, ERROR_STOPPING, STOPPING_TEXT);
        } else if (error == -EPROTO) {
                end_channel(channel, ERROR_REFUSED,
                            "another version of mcpool opened this connection; reconnect the host");
        } else if (error == -ENOTSOCK) {
                end_channel(channel, ERROR_REFUSED, "a channel's descriptors must be pipes or sockets");
        } else {
                snprintf(error_message, sizeof(error_message), "the broker cannot accept this checkout: %s",
                         error < 0 ? strerror(-error) : "lease or key limit reached");
                end_channel(channel, ERROR_LIMIT, error_message);
        }
}

static void open_lease(struct channel *channel) {
        struct lease_request request = {
                .client = channel->request.client,
                .key = channel->request.key,
                .spec = channel->request.spec,
                .client_spec = channel->request.client_spec,
                .scope_owner = move_fd(channel, FRAME_FD_OWNER),
                .shim = channel->relay.shim,
        };

        channel->state = CHANNEL_LEASED;
        int r = channel_io_open_lease(&channel->io, channel->request.router, request);
        if (r != 0) {
                reject_checkout(channel, r);
                return;
        }
        /* A shim's channel is never reopened, and its spec would be much of an idle host's memory. */
        if (channel->io.ledger.header)
                channel->request.spec = spec_free(channel->request.spec);
        if (channel->io.relay)
                channel_relay_start(channel->io.relay);
        else
                stream_read(&channel->io.stream); /* the first request has usually arrived */
}

static void on_update_without_lease(struct channel_io *io) {
        struct channel *channel = CONTAINER_OF(io, struct channel, io);

        if (io->error_code != ERROR_NONE || channel->is_returned) {
                end_channel(channel, ERROR_NONE, "");
        } else if (channel->state == CHANNEL_REOPENING) {
                int r = stream_replace_input(&io->stream, buffer_to_span(&channel->initial_request));

                buffer_deinit(&channel->initial_request);
                if (r < 0) {
                        channel_io_fail(io, ERROR_LIMIT, strerror(-r));
                        return;
                }
                stream_write_text(&io->stream, SPAN_NONE);
                open_lease(channel);
        }
}

static void on_open(struct task *task) {
        struct channel *channel = CONTAINER_OF(task, struct channel, task);

        channel->io = (struct channel_io){
                .downstream.ops = &downstream_ops,
                .relay = channel->request.fds[FRAME_FD_SHIM] >= 0 ? &channel->relay : nullptr,
                .on_update_without_lease = on_update_without_lease,
                .is_piped = channel->request.is_piped,
        };
        channel_io_init(&channel->io, channel->loop);

        int r = attach_fds(channel);
        if (r != 0)
                reject_checkout(channel, r);
        else
                open_lease(channel);
}

int channel_new(struct channel **out, const struct channel_request *request) {
        struct channel *channel = calloc(1, sizeof(*channel));

        if (!channel)
                return -ENOMEM;
        channel->request = *request;
        channel->reference_count = 2; /* the owner's and the worker's */
        channel->loop = router_get_loop(request->router, request->key->worker);
        loop_post(channel->loop, &channel->task, on_open);
        *out = channel;
        return 0;
}

static void on_cache(struct channel *channel, struct span) {
        if (channel->state == CHANNEL_ENDED)
                return;
        channel->state = CHANNEL_IDLE;
        if (channel->io.lease)
                lease_return(channel->io.lease);
        channel_io_discard_input(&channel->io);
}

int channel_cache(struct channel *channel) {
        return post_task(channel, channel->loop, SPAN_NONE, on_cache);
}

static void on_reopen(struct channel *channel, struct span initial_request) {
        if (channel->state == CHANNEL_ENDED)
                return;
        channel->state = CHANNEL_REOPENING;
        if (!buffer_assign(&channel->initial_request, initial_request))
                channel_io_fail(&channel->io, ERROR_LIMIT, NO_MEMORY_TEXT);
        channel_io_schedule_update(&channel->io);
}

int channel_reopen(struct channel *channel, struct span initial_request) {
        return post_task(channel, channel->loop, initial_request, on_reopen);
}

void channel_release(struct channel *channel) {
        channel->request.owner = nullptr;
        channel_unref(channel);
}

static void on_return(struct task *task) {
        struct channel *channel = CONTAINER_OF(task, struct channel, return_task);

        channel->is_returned = true;
        if (channel->io.lease)
                lease_return(channel->io.lease);
        else if (channel->state != CHANNEL_ENDED)
                channel_io_schedule_update(&channel->io);
        channel_unref(channel);
}

void channel_return(struct channel *channel) {
        channel->request.owner = nullptr;
        loop_post(channel->loop, &channel->return_task, on_return);
}
