#include "client/lib/lease.h"

#include <sys/epoll.h>

#include "client/lib/error.h"
#include "common/deadline.h"
#include "common/message.h"

struct pending_request {
        uint64_t id;
        mcpool_reply_callback callback;
        void *context;
        TAILQ_ENTRY(pending_request) link;
};

/* Indexed by the current state, then by the next one. */
static const bool is_transition_allowed[CLIENT_LEASE_STATE_COUNT][CLIENT_LEASE_STATE_COUNT] = {
        [CLIENT_LEASE_OPENING] = { [CLIENT_LEASE_OPEN] = true,
                                   [CLIENT_LEASE_FAILED] = true,
                                   [CLIENT_LEASE_RETURNED] = true },
        [CLIENT_LEASE_OPEN] = { [CLIENT_LEASE_FAILED] = true, [CLIENT_LEASE_RETURNED] = true },
        [CLIENT_LEASE_FAILED] = { [CLIENT_LEASE_FINALIZED] = true, [CLIENT_LEASE_RETURNED] = true },
        [CLIENT_LEASE_FINALIZED] = { [CLIENT_LEASE_RETURNED] = true },
};

/* Returns false, and changes nothing, if the transition is not allowed. */
static bool lease_set_state(struct mcpool_lease *lease, enum client_lease_state state) {
        if (!is_transition_allowed[lease->state][state])
                return false;
        lease->state = state;
        return true;
}

static bool accepts_input(const struct mcpool_lease *lease) {
        return lease_is_active(lease) || lease->state == CLIENT_LEASE_FAILED;
}

int lease_allocate(struct mcpool_lease **out, struct mcpool *pool, void (*on_failed)(struct mcpool *pool),
                   const struct mcpool_target *target, const struct mcpool_handlers *handlers) {
        struct mcpool_lease *lease = malloc(sizeof(*lease));

        if (!lease)
                return error_set_system(ENOMEM, "allocate a lease");
        *lease = (struct mcpool_lease){
                .pool = pool,
                .on_failed = on_failed,
                .handlers = handlers ? *handlers : (struct mcpool_handlers){},
                .channel = CHANNEL_CLOSED,
                .epoll_fd = -1,
                .requests = TAILQ_HEAD_INITIALIZER(lease->requests),
        };

        int r = message_builder_init(&lease->builder, target);
        if (r < 0)
                lease_deallocate(lease);
        else
                *out = lease;
        return r;
}

void lease_deallocate(struct mcpool_lease *lease) {
        while (!TAILQ_EMPTY(&lease->requests))
                lease_discard_request(lease, TAILQ_FIRST(&lease->requests)->id);
        channel_deinit(&lease->channel);
        message_builder_deinit(&lease->builder);
        buffer_deinit(&lease->deferred_lines);
        free(lease->server_info);
        free(lease->error.message);
        free(lease);
}

void lease_set_error(struct mcpool_lease *lease, int status, int code, struct span error_message) {
        if (lease->error.status)
                return;
        lease->error.status = status;
        lease->error.code = code;
        lease->error.message = strndup(error_message.data, error_message.size);
        if (lease_set_state(lease, CLIENT_LEASE_FAILED))
                lease->on_failed(lease->pool);
}

/* A line may have been transferred in part, so any system error is terminal. */
static void set_system_error(struct mcpool_lease *lease, int error) {
        int status = error_set_system(error, "use the channel to the broker");

        lease_set_error(lease, status, 0, span_from_string(mcpool_error()));
}

int lease_get_error(const struct mcpool_lease *lease) {
        if (lease_is_active(lease))
                return MCPOOL_OK;
        if (!lease->error.status)
                return error_set(MCPOOL_E_ENDED, "the lease was returned");
        error_record(lease->error.code, "%s", lease->error.message ?: "the lease has ended");
        return lease->error.status;
}

static void set_watch(struct mcpool_lease *lease, int fd, uint32_t events, bool *is_watched, bool is_needed) {
        struct epoll_event event = { .events = events, .data.ptr = lease };

        if (lease->epoll_fd < 0 || *is_watched == is_needed)
                return;
        if (epoll_ctl(lease->epoll_fd, is_needed ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, fd, &event) < 0)
                set_system_error(lease, errno);
        else
                *is_watched = is_needed;
}

/* A failed lease watches for EPOLLOUT too, so that the caller's event loop wakes and finalizes it. */
static void update_watches(struct mcpool_lease *lease) {
        const struct channel *channel = &lease->channel;

        set_watch(lease, channel->from_broker, EPOLLIN, &lease->is_input_watched, accepts_input(lease));
        set_watch(lease, channel->to_broker, EPOLLOUT, &lease->is_output_watched,
                  lease_is_active(lease) ? channel_has_output(channel) : lease->state == CLIENT_LEASE_FAILED);
}

void lease_set_epoll_fd(struct mcpool_lease *lease, int epoll_fd) {
        lease->epoll_fd = epoll_fd;
        update_watches(lease);
}

void lease_attach(struct mcpool_lease *lease, struct channel *channel, uint64_t tag, uint64_t cache_key) {
        lease->channel = *channel;
        lease->tag = tag;
        lease->cache_key = cache_key;
        *channel = CHANNEL_CLOSED;
}

bool lease_mark_returned(struct mcpool_lease *lease) {
        bool was_open = lease->state == CLIENT_LEASE_OPEN;

        lease_set_state(lease, CLIENT_LEASE_RETURNED);
        update_watches(lease);
        return was_open && lease->cache_key && !lease->error.status && channel_is_idle(&lease->channel);
}

static int write_line(struct mcpool_lease *lease, struct line line, uint64_t deadline) {
        int r = 0;

        if (lease->state == CLIENT_LEASE_OPENING) {
                line_append(&lease->deferred_lines, line);
                r = lease->deferred_lines.failed ? -ENOMEM : 0;
        } else {
                r = channel_write(&lease->channel, line, deadline);
        }
        if (r < 0)
                set_system_error(lease, r);
        update_watches(lease);
        return lease_get_error(lease);
}

int lease_send_message(struct mcpool_lease *lease, uint64_t deadline) {
        struct message_builder *builder = &lease->builder;
        struct line line = { buffer_to_span(&builder->prefix), builder->body, builder->suffix };
        int r = write_line(lease, line, deadline);

        buffer_deinit(&builder->compacted_body);
        return r;
}

int lease_send_request(struct mcpool_lease *lease, mcpool_reply_callback callback, void *context,
                       uint64_t deadline) {
        struct pending_request *request = malloc(sizeof(*request));
        int r = request ? lease_send_message(lease, deadline) : error_set_system(ENOMEM, "send a request");

        if (r < 0) {
                free(request);
                return r;
        }
        *request = (struct pending_request){ lease->builder.last_id, callback, context, {} };
        TAILQ_INSERT_TAIL(&lease->requests, request, link);
        return MCPOOL_OK;
}

/* The caller frees the result. Returns nullptr if no request with `id` is pending. */
static struct pending_request *remove_request(struct mcpool_lease *lease, uint64_t id) {
        struct pending_request *request = TAILQ_FIRST(&lease->requests);

        while (request && request->id != id)
                request = TAILQ_NEXT(request, link);
        if (request)
                TAILQ_REMOVE(&lease->requests, request, link);
        return request;
}

bool lease_discard_request(struct mcpool_lease *lease, uint64_t id) {
        CLEANUP(freep) struct pending_request *request = remove_request(lease, id);

        return request != nullptr;
}

/* Overwrites the JSON delimiter that follows `value` with NUL. Returns nullptr for an absent value. */
static const char *terminate_in_place(struct span value) {
        if (value.size == 0)
                return nullptr;
        ((char *)value.data)[value.size] = '\0';
        return value.data;
}

static void handle_initial_result(struct mcpool_lease *lease, struct span result) {
        struct span initialized = SPAN(JSONRPC_PREFIX "\"method\":\"notifications/initialized\"}\n");
        struct line lines = { lease->builder.meta.size ? SPAN_NONE : initialized,
                              buffer_to_span(&lease->deferred_lines), SPAN_NONE };

        lease->server_info = strndup(result.data, result.size);
        if (!lease->server_info)
                set_system_error(lease, ENOMEM);
        if (lease_set_state(lease, CLIENT_LEASE_OPEN) && lines.prefix.size + lines.body.size > 0)
                write_line(lease, lines, 0);
        buffer_deinit(&lease->deferred_lines);
}

static void handle_initial_error(struct mcpool_lease *lease, struct span error) {
        int code = error_record_jsonrpc(error);

        if (code == ERROR_METHOD_NOT_FOUND)
                error_record(code, "the server does not implement %s, so it supports only revisions %s %s",
                             get_initial_method(&lease->builder),
                             lease->builder.meta.size ? "before" : "from", MCPOOL_PROTOCOL_MODERN);
        lease_set_error(lease, MCPOOL_E_REPLY, code, span_from_string(mcpool_error()));
}

static void handle_response(struct mcpool_lease *lease, const struct message *message) {
        bool is_error = message->kind == MESSAGE_ERROR;
        struct span body = is_error ? message->error : message->result;
        int64_t id = 0;

        if (!json_to_id_number(message->id, &id))
                return;
        if (id == INITIAL_REQUEST_ID && !lease->server_info)
                (is_error ? handle_initial_error : handle_initial_result)(lease, body);

        CLEANUP(freep) struct pending_request *request = remove_request(lease, (uint64_t)id);
        if (!request)
                return;

        int code = is_error ? error_record_jsonrpc(body) : 0;
        struct mcpool_reply reply = { terminate_in_place(body), body.size, code };
        request->callback(lease, is_error ? MCPOOL_E_REPLY : MCPOOL_OK, &reply, request->context);
}

static int build_default_response(struct message_builder *builder, const char *id, bool is_ping) {
        return is_ping ? build_result_response(builder, id, nullptr)
                       : build_error_response(builder, id, ERROR_METHOD_NOT_FOUND, "Method not found");
}

static void handle_request_or_notification(struct mcpool_lease *lease, const struct message *message) {
        CLEANUP(buffer_deinit) struct buffer name = {};
        const struct mcpool_handlers *handlers = &lease->handlers;

        json_decode_string(&name, message->method_name);

        const char *method = buffer_to_string(&name);
        const char *params = terminate_in_place(message->params), *id = terminate_in_place(message->id);
        bool is_ping = message->method == METHOD_PING;
        if (name.failed)
                lease_set_error(lease, MCPOOL_E_SYSTEM, 0, SPAN("out of memory"));
        else if (!id && handlers->notification)
                handlers->notification(lease, method, params, handlers->context);
        else if (id && !is_ping && handlers->request)
                handlers->request(lease, id, method, params, handlers->context);
        else if (id && lease_is_active(lease) && build_default_response(&lease->builder, id, is_ping) == 0)
                lease_send_message(lease, 0);
}

/* The broker forwards only what message_parse_lenient() accepts, and a batch only in response to one. */
static void handle_line(struct mcpool_lease *lease, struct span line) {
        struct message message;
        struct parse_error parse_error;

        if (!message_parse_lenient(&message, line, &parse_error) || message.kind == MESSAGE_BATCH)
                lease_set_error(lease, MCPOOL_E_ENDED, ERROR_PARSE,
                                SPAN("the broker sent a line that is not a JSON-RPC message"));
        else if (message.kind == MESSAGE_RESULT || message.kind == MESSAGE_ERROR)
                handle_response(lease, &message);
        else
                handle_request_or_notification(lease, &message);
}

/* Reads once and handles the complete lines. Returns false at EOF or after a read error. */
static bool read_messages(struct mcpool_lease *lease) {
        int r = channel_read(&lease->channel);

        if (r < 0 && r != -EPIPE)
                set_system_error(lease, r);
        for (struct span line; accepts_input(lease) && channel_extract_line(&lease->channel, &line);)
                handle_line(lease, line);
        return r == 0;
}

void lease_finalize(struct mcpool_lease *lease) {
        bool was_ended_by_broker =
                lease->error.status == MCPOOL_E_ENDED || lease->error.status == MCPOOL_E_BROKER_LOST;

        if (was_ended_by_broker && lease->state == CLIENT_LEASE_FAILED &&
            deadline_wait(lease->channel.from_broker, POLLIN, 0) == 0 && read_messages(lease))
                return;
        lease_set_state(lease, CLIENT_LEASE_FINALIZED);
        update_watches(lease);
        channel_close(&lease->channel);
        /* A callback may return the lease. */
        while (lease->state == CLIENT_LEASE_FINALIZED && !TAILQ_EMPTY(&lease->requests)) {
                struct pending_request request = *TAILQ_FIRST(&lease->requests);
                struct mcpool_reply reply = { .error_code = lease->error.code };

                lease_discard_request(lease, request.id);
                request.callback(lease, lease_get_error(lease), &reply, request.context);
        }
}

int lease_handle_io(struct mcpool_lease *lease, bool is_readable, bool is_writable) {
        if (is_writable && lease_is_active(lease)) {
                int r = channel_flush(&lease->channel);

                if (r < 0)
                        set_system_error(lease, r);
                update_watches(lease);
        }
        return is_readable && lease_is_active(lease) && !read_messages(lease) ? LEASE_NEEDS_ENDED_FRAME
                                                                              : MCPOOL_OK;
}

int lease_poll(struct mcpool_lease *lease, int control_fd, uint64_t deadline) {
        struct channel *channel = &lease->channel;
        bool is_open = lease->state == CLIENT_LEASE_OPEN;

        if (!lease_is_active(lease)) {
                lease_finalize(lease);
                return accepts_input(lease) ? MCPOOL_OK : lease_get_error(lease);
        }
        /* The broker closes the channel when it ends an open lease, so the control socket needs no poll. */
        if (is_open && !channel_has_output(channel) &&
            (channel_busy_poll(channel) ||
             (deadline == TIMEOUT_INFINITE && channel_set_blocking(channel) == 0)))
                return lease_handle_io(lease, true, false);

        struct pollfd fds[] = {
                { channel->from_broker, POLLIN, 0 },
                { channel_has_output(channel) ? channel->to_broker : -1, POLLOUT, 0 },
                { is_open ? -1 : control_fd, POLLIN, 0 },
        };
        int r = deadline_poll(fds, ARRAY_SIZE(fds), deadline);
        if (r < 0)
                return r == -ETIMEDOUT ? MCPOOL_E_TIMEOUT : error_set_system(r, "poll the channel");
        r = lease_handle_io(lease, fds[0].revents, fds[1].revents);
        return r == MCPOOL_OK && fds[2].revents ? LEASE_CONTROL_READABLE : r;
}
