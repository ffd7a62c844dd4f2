/* The legacy handshake. The filter stores each client's initialize request, and sends it to every session
 * that is started for that client. The client's own request gets the response that a session has stored. */

#include "broker/proxy/filter.h"

#define INITIALIZED_JSON JSONRPC_PREFIX "\"method\":\"notifications/initialized\"}"
#define TOO_LARGE_TEXT "the initialize request exceeds the limit of 252 KiB"

struct initialize_lease {
        struct buffer request;
};

static bool store_request(struct lease *lease, struct span text) {
        return text.size <= LIMIT_HANDSHAKE_BYTES &&
               buffer_assign(&LEASE_STATE(initialize, lease)->request, text) &&
               profile_parse_initialize(&lease->binding.profile, text);
}

static bool store_response(struct session *session, const struct message *response) {
        if (!session_set_initialize_response(session, response->text))
                return false;

        /* An experimental capability may stand for anything, such as messages that the server pushes. */
        if (!json_is_empty(session_get_capability(session, "experimental")))
                parking_on_background_activity(session);
        return true;
}

static void send_initialized(struct session *session, const struct splice *notification) {
        session_confirm_handshake(session);
        session_send(session, notification);
        binding_list_schedule_updates(&session->parking.coalesced);
}

static void reject_client(struct request *request, struct span response) {
        profile_set_era(&request->binding->profile, ERA_UNKNOWN);
        request_respond_text(request, response);
}

static void on_rejected(struct session *session, const struct message *response) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct binding *binding = TAILQ_FIRST(&session->attached.bindings);
        struct pool *pool = session->pool;

        discover_cache_remove_errors(&pool->discover_cache);
        if (!pool->policy->is_private)
                discover_cache_add_initialize_error(&pool->discover_cache, &session->profile, response,
                                                    session->file_fingerprint);

        if (!binding || !binding_is_initializing(binding)) {
                buffer_append(&error_message, SPAN("the server rejected initialize:  "));
                key_redact(pool->key, json_get(response->error, "message"), &error_message);
                session_fail(session, CLOSE_START_FAILED, buffer_to_string(&error_message));
                return;
        }

        /* The server may speak the other era, so a private client keeps its process, as it would directly. */
        reject_client(binding_get_first_queued(binding), response->text);
        if (pool->policy->is_private) {
                session_set_state(session, PROTOCOL_NEW);
                parking_disable(session);
        } else {
                session_close(session, CLOSE_RELEASED);
        }
}

static void on_session_response(struct session *session, const struct request *,
                                const struct message *response) {
        const struct binding *holder = session_get_holder(session);
        AUTO_MESSAGE(notification);

        if (!response || session->state != PROTOCOL_INITIALIZING)
                return;
        if (response->kind == MESSAGE_ERROR) {
                on_rejected(session, response);
        } else if (!store_response(session, response)) {
                session_fail(session, CLOSE_START_FAILED, NO_MEMORY_TEXT);
        } else if (holder && holder->policy->is_private && binding_is_initializing(holder)) {
                session_set_state(session, PROTOCOL_READY); /* the client confirms the handshake itself */
        } else {
                send_initialized(session, message_wrap_text(&notification, SPAN(INITIALIZED_JSON)));
                session_set_state(session,
                                  session->profile.has_roots ? PROTOCOL_AWAITING_ROOTS : PROTOCOL_READY);
        }
}

static void start_session(struct lease *lease) {
        struct session *session = lease->binding.session;

        session_set_profile(session, &lease->binding.profile);
        if (lease->is_resuming)
                session_confirm_handshake(session);
        if (session->profile.era != ERA_LEGACY || lease->is_resuming) {
                session_set_state(session, PROTOCOL_READY);
                return;
        }
        session_set_state(session, PROTOCOL_INITIALIZING);
        dispatch_internal_request(session, on_session_response, "%s",
                                  buffer_to_string(&LEASE_STATE(initialize, lease)->request));
}

/* An initialize request after others. A private server gets it as it would directly; no other server does. */
static enum filter_result on_late_initialize(struct lease *lease, struct request *request) {
        const struct session *session = lease->binding.session;

        if (lease_is_private(lease)) {
                request_mark_stateful(request);
                return FILTER_CONTINUE;
        }
        if (lease->binding.profile.era != ERA_LEGACY) {
                request_respond_error(request, ERROR_INVALID_REQUEST,
                                      "initialize must be the first request of a connection");
                return FILTER_HANDLED;
        }
        if (session && session->handshake.response.size) {
                request_respond_initialize(request, session);
                return FILTER_HANDLED;
        }
        if (!session)
                binding_wait_for_session(&lease->binding);
        return FILTER_BLOCKED;
}

static enum filter_result on_initialize(struct lease *lease, struct request *request, struct span text) {
        struct binding *binding = &lease->binding;
        struct session *source = binding->session ?: binding->coalesced_session;
        enum era era = binding->profile.era;

        /* A dedicated server answers for itself, unless its response may be shared. */
        if (lease->relay && !lease->is_initialized &&
            (!binding->limits.allows_parking || (lease_is_ready(lease) && !source->handshake.response.size)))
                return FILTER_CONTINUE;
        if (lease->is_initialized || era == ERA_MODERN || era == ERA_BARE)
                return on_late_initialize(lease, request);
        if (era == ERA_UNKNOWN && !store_request(lease, text)) {
                request_respond_error(request, ERROR_LIMIT, TOO_LARGE_TEXT);
                return FILTER_HANDLED;
        }

        struct span cached_error = discover_cache_find_initialize_error(
                &binding->pool->discover_cache, &binding->profile, pool_get_fingerprint(binding->pool));
        if (!binding->session && cached_error.size) {
                reject_client(request, cached_error);
                return FILTER_HANDLED;
        }

        if (!source)
                binding_wait_for_session(binding);
        else if (binding->session && source->state == PROTOCOL_NEW)
                start_session(lease);
        if (!source || !source->handshake.response.size)
                return FILTER_BLOCKED;
        if (binding->state == BINDING_COALESCING) {
                binding_set_state(binding, BINDING_COALESCED, nullptr);
                binding_count_start(binding, true);
        }
        request_respond_initialize(request, source);
        return FILTER_HANDLED;
}

static enum filter_result on_input(struct lease *lease, struct request *request, struct splice *splice) {
        if (request->method == METHOD_INITIALIZE)
                return on_initialize(lease, request, splice->message->text);

        if (lease_is_ready(lease) && lease_is_private(lease) &&
            !lease->binding.session->handshake.is_confirmed)
                send_initialized(lease->binding.session, splice);
        request_discard(request);
        return FILTER_HANDLED;
}

/* A dedicated server has answered its client's initialize request, which is stored for its next server. */
static void on_response(struct lease *lease, struct request *request, struct splice *response) {
        struct session *session = request->session;

        if (!lease->relay || lease->is_initialized || response->message->kind != MESSAGE_RESULT)
                return;
        if (store_request(lease, buffer_to_span(&request->text)) &&
            store_response(session, response->message)) {
                session_set_profile(session, &lease->binding.profile);
                lease_mark_initialized(lease, session);
        } else {
                lease_mark_opaque(lease, TOO_LARGE_TEXT);
        }
}

static void save_state(struct lease *lease, struct lease_recovery_state *state) {
        if (lease->is_initialized)
                state->handshake = buffer_to_span(&LEASE_STATE(initialize, lease)->request);
}

static int restore_state(struct lease *lease, const struct lease_recovery_state *state) {
        return !state->handshake.size || store_request(lease, state->handshake) ? 0 : -ENOMEM;
}

static void on_lease_free(struct lease *lease) {
        buffer_deinit(&LEASE_STATE(initialize, lease)->request);
}

struct filter initialize_filter = {
        .lease_state_size = sizeof(struct initialize_lease),
        .client_requests = BIT(METHOD_INITIALIZE),
        .client_notifications = BIT(METHOD_INITIALIZED),
        .on_input = on_input,
        .on_response = on_response,
        .start_session = start_session,
        .save_state = save_state,
        .restore_state = restore_state,
        .on_lease_free = on_lease_free,
};
