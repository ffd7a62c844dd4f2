#include "broker/proxy/client_input.h"

#include "broker/proxy/filter.h"
#include "broker/proxy/filters/session_loss.h"

static void send_request(struct lease *lease, struct request *request, struct splice *splice) {
        uint64_t call_timeout = lease->binding.limits.call_timeout;
        bool retains_text = method_table[request->method].retains_text;

        if ((retains_text && !request->text.size && !buffer_assign(&request->text, splice->message->text)) ||
            !dispatch_request(request, lease->binding.session, splice)) {
                request_respond_error(request, ERROR_LIMIT, NO_MEMORY_TEXT);
                return;
        }
        if (call_timeout != TIMEOUT_INFINITE && !lease->call_timer.armed)
                timer_arm(&lease->call_timer, call_timeout);
        lease_record_sent(lease, splice->message->text.size);
        if (!retains_text && request->text.data)
                buffer_deinit(&request->text);
}

void client_input_on_call_timer(struct timer *call_timer) {
        struct binding *binding = &CONTAINER_OF(call_timer, struct lease, call_timer)->binding;
        uint64_t now = loop_get_time(binding->pool->worker->loop);

        FOREACH_SAFE(request, &binding->requests.in_flight, link) {
                uint64_t deadline = time_add_saturating(request->sent_at, binding->limits.call_timeout);

                if (request->method == METHOD_LISTEN)
                        continue;
                if (deadline > now) {
                        timer_arm_at(call_timer, deadline);
                        return;
                }
                request_cancel_with_error(request, ERROR_CALL_TIMEOUT,
                                          "the call timed out and was cancelled; its outcome is unknown");
        }
}

/* Sends a session that is new to the lease what the previous one knew. */
static void restore_session(struct lease *lease) {
        binding_set_state(&lease->binding, BINDING_BOUND, nullptr);
        timer_disarm(&lease->binding.wait_timer);
        FOREACH_SAFE(listen, &lease->binding.requests.suspended, link) {
                AUTO_MESSAGE(built);

                if (message_wrap_text(&built, buffer_to_span(&listen->text)))
                        send_request(lease, listen, &built.splice);
        }
        CALL_FILTERS(on_restore, lease);
}

/* True if the lease can send now. If not, it gets an update when that may have changed. */
static bool acquire_session(struct lease *lease) {
        struct binding *binding = &lease->binding;

        FOREACH_FILTER(filter, can_acquire_session)
                if (!filter->can_acquire_session(lease))
                        return false;
        if (!binding->session) {
                binding_wait_for_session(binding);
                return false;
        }
        if (binding->session->state == PROTOCOL_NEW)
                CALL_FILTERS(start_session, lease);
        if (binding->session->state != PROTOCOL_READY)
                return false;

        binding_set_needs_session(binding, false);
        if (binding->state == BINDING_RESTORING)
                restore_session(lease);
        return true;
}

static bool can_execute(struct binding *binding) {
        return !binding->session->deadlines.is_admission_paused &&
               (!binding->session->lock.is_enabled || execution_lock_acquire(binding));
}

/* For a client that has sent no initialize request. */
static void infer_era(struct lease *lease, const struct message *message) {
        enum method method = message->method;

        /* A dedicated server gets these unchanged, and none of them determines the era. */
        if (lease->relay &&
            (method == METHOD_INITIALIZE || method == METHOD_DISCOVER || method == METHOD_PING))
                return;
        profile_set_era(&lease->binding.profile, message->protocol_version.size ? ERA_MODERN : ERA_BARE);
        if (lease->relay && lease_is_ready(lease))
                session_set_profile(lease->binding.session, &lease->binding.profile);
}

/* Sends or completes `request`, and returns true; or returns false if it must wait. */
static bool process_message(struct lease *lease, struct request *request, const struct message *message) {
        struct splice splice;

        if (!binding_has_client(&lease->binding))
                return false;
        splice_init(&splice, message);

        enum filter_result result = RUN_FILTERS(request, on_input, lease, request, &splice);
        if (result != FILTER_CONTINUE)
                return result == FILTER_HANDLED;

        if (lease->binding.profile.era == ERA_UNKNOWN)
                infer_era(lease, message);
        if (!acquire_session(lease) || (request->runs_server_code && !can_execute(&lease->binding)))
                return false;
        result = RUN_FILTERS(request, on_send, lease, request, &splice);
        if (result != FILTER_CONTINUE)
                return result == FILTER_HANDLED;

        if (request->is_stateful) {
                request_mark_first_stateful(request, !lease->binding.is_stateful);
                lease_mark_stateful(lease);
        }
        if (request->is_notification) {
                lease_forward(lease, &splice);
                request_discard(request);
        } else {
                send_request(lease, request, &splice);
        }
        return true;
}

void client_input_process_queue(struct lease *lease) {
        struct binding *binding = &lease->binding;
        struct request *blocked;

        while ((blocked = binding_get_first_queued(binding))) {
                AUTO_MESSAGE(built);

                INVARIANT(message_wrap_text(&built, buffer_to_span(&blocked->text)));
                if (!process_message(lease, blocked, &built.message))
                        break;
        }

        /* The request that it waited for may have been cancelled. */
        if (!blocked || !blocked->runs_server_code || !binding_has_client(binding))
                execution_lock_cancel_wait(binding);

        bool can_restore = lease_is_ready(lease) &&
                           (lease_is_private(lease) || roots_are_resolved(&binding->profile.roots));
        if (!blocked && (binding->needs_session || can_restore) && lease->state == LEASE_OPEN) {
                acquire_session(lease);
        } else if (!blocked) {
                binding_cancel_wait(binding);
                timer_disarm(&binding->wait_timer);
        }
        lease_update_pause(lease);
}

const char *client_input_check_limits(const struct lease *lease, const struct message *message) {
        if (lease->binding.requests.count >= LIMIT_CALLS_IN_FLIGHT)
                return "this client has too many calls in flight; the limit is 16384";
        if (message->progress_token.size > LIMIT_ID_BYTES)
                return "the progress token is too long; the limit is 4 KiB";
        if (lease->binding.requests.queued_bytes + lease->backpressure_bytes + message->text.size >
            LIMIT_QUEUED_BYTES)
                return "queued request data exceeds the per-lease limit of 128 MiB";
        return nullptr;
}

/* A host that pings while its request waits for a session must not conclude that the server is dead. */
static bool can_bypass_queue(const struct binding *binding, const struct message *message) {
        return message->kind == MESSAGE_REQUEST && message->method == METHOD_PING &&
               !message->protocol_version.size && !binding_is_initializing(binding) &&
               !binding_needs_probe(binding);
}

static void accept_message(struct lease *lease, const struct message *message, void *context,
                           bool is_interrupted) {
        const char *limit_error = client_input_check_limits(lease, message);
        struct request *request = request_new(&lease->binding, message, context);
        bool has_queue = lease->binding.requests.queued_count > 0;

        if (!request) {
                if (message->kind == MESSAGE_REQUEST)
                        lease->downstream->ops->on_request_discarded(lease->downstream, context);
                lease_send(lease, nullptr, nullptr);
        } else if (lease->state != LEASE_OPEN && !session_is_relaying(lease->binding.session, message)) {
                request_respond_error(request, ERROR_STOPPING, NOT_SENT_STOPPING_TEXT);
        } else if (is_interrupted) {
                session_loss_fail_interrupted(request);
        } else if (limit_error) {
                request_respond_error(request, ERROR_LIMIT, limit_error);
        } else if (has_queue && can_bypass_queue(&lease->binding, message)) {
                request_respond_empty(request);
        } else if (has_queue || !process_message(lease, request, message)) {
                if (buffer_assign(&request->text, message->text))
                        request_set_state(request, REQUEST_QUEUED);
                else
                        request_respond_error(request, ERROR_LIMIT, NO_MEMORY_TEXT);
                lease_update_pause(lease);
        }
}

/* Cancels the request with the id that `notification` names or, if that is nullptr, with `context`. */
static void cancel_matching(struct lease *lease, const struct message *notification, const void *context) {
        struct request_set *set = &lease->binding.requests;
        struct request_list *lists[] = { &set->in_flight, &set->queued, &set->suspended };

        for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
                FOREACH_SAFE(request, lists[i], link) {
                        if (request->is_notification ||
                            (notification && request->method == METHOD_INITIALIZE))
                                continue;
                        if (notification ? json_scalars_equal(request->client_id, notification->request_id)
                                         : request->context == context) {
                                request_cancel(request, notification);
                                return;
                        }
                }
        }
}

void lease_cancel(struct lease *lease, void *request_context) {
        cancel_matching(lease, nullptr, request_context);
}

void lease_cancel_requests(struct lease *lease) {
        struct request_set *set = &lease->binding.requests;
        struct request_list *lists[] = { &set->queued, &set->in_flight };

        for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
                FOREACH_SAFE(request, lists[i], link)
                        if (!request->is_notification && request->method != METHOD_LISTEN &&
                            request->method != METHOD_INITIALIZE)
                                request_cancel(request, nullptr);
}

void lease_submit(struct lease *lease, const struct message *message, void *request_context) {
        bool is_notification = message->kind == MESSAGE_NOTIFICATION;
        bool is_interrupted = lease->is_line_interrupted;

        lease_set_line_interrupted(lease, false);
        if (message->kind == MESSAGE_RESULT || message->kind == MESSAGE_ERROR) {
                server_request_route_response(lease, message);
        } else if (is_notification && message->method == METHOD_CANCELLED) {
                if (message->request_id.size)
                        cancel_matching(lease, message, nullptr);
        } else if (is_notification && message->method == METHOD_PROGRESS &&
                   lease->server_requests.count > 0 && lease->binding.session) {
                lease_forward(lease, &(struct splice){ .message = message });
        } else {
                accept_message(lease, message, request_context, is_interrupted);
        }
}
