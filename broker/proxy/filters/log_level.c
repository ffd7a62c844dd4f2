/* A server has one log level, so the filter keeps each client's, and sets the most verbose of them. */

#include "broker/proxy/filter.h"

/* A level is an index into level_names. */
constexpr int LEVEL_UNSET = 0;
constexpr int LEVEL_DEBUG = 1;
static const char *const level_names[] = {
        "",          "\"debug\"",    "\"info\"",  "\"notice\"",   "\"warning\"",
        "\"error\"", "\"critical\"", "\"alert\"", "\"emergency\""
};

struct log_level_lease {
        int level;
};

struct log_level_session {
        int level;
};

static int parse_level(struct span params) {
        struct span name = json_get(params, "level");

        for (size_t i = LEVEL_DEBUG; name.size && i < ARRAY_SIZE(level_names); i++)
                if (json_scalars_equal(name, span_from_string(level_names[i])))
                        return (int)i;
        return LEVEL_UNSET;
}

/* A level cannot be unset again, so a client that has set none needs the most verbose. */
static int compute_required_level(struct session *session, const struct lease *excluded) {
        int required = LEVEL_UNSET;

        FOREACH_LEASE(lease, &session->attached) {
                int level = MAX(LEASE_STATE(log_level, lease)->level, LEVEL_DEBUG);

                if (lease != excluded && (required == LEVEL_UNSET || level < required))
                        required = level;
                if (required == LEVEL_DEBUG)
                        break;
        }
        return required;
}

static void update_server_level(struct session *session, const struct lease *excluded) {
        int required = compute_required_level(session, excluded);

        if (required == LEVEL_UNSET || required == SESSION_STATE(log_level, session)->level)
                return;
        SESSION_STATE(log_level, session)->level = required;
        dispatch_internal_request(session, nullptr,
                                  JSONRPC_PREFIX
                                  "\"id\":0,\"method\":\"logging/setLevel\",\"params\":{\"level\":%s}}",
                                  level_names[required]);
}

static void store_level(struct lease *lease, int level) {
        LEASE_STATE(log_level, lease)->level = level;
        lease_persist_state(lease);
}

/* A lease without a session starts no server for this; its next session gets the level. */
static enum filter_result on_input(struct lease *lease, struct request *request, struct splice *splice) {
        int level = parse_level(splice->message->params);

        if (lease->binding.session || !lease->server_has_logging || level == LEVEL_UNSET)
                return FILTER_CONTINUE;
        store_level(lease, level);
        request_respond_empty(request);
        return FILTER_HANDLED;
}

static enum filter_result on_send(struct lease *lease, struct request *, struct splice *splice) {
        int level = parse_level(splice->message->params);
        int *server_level = &SESSION_STATE(log_level, lease->binding.session)->level;

        if (level == LEVEL_UNSET)
                return FILTER_CONTINUE;
        store_level(lease, level);
        *server_level = compute_required_level(lease->binding.session, nullptr);
        if (*server_level != level)
                splice_replace(splice, json_get(splice->message->params, "level"),
                               span_from_string(level_names[*server_level]));
        return FILTER_CONTINUE;
}

/* A modern log message is delivered only if all requests that ask for logs are from one client. */
static enum filter_result on_notification(struct session *session, const struct message *log,
                                          struct request *related) {
        const struct request *request, *requester = nullptr;

        if (log->method != METHOD_LOG || related || log->subscription_id.size ||
            session->profile.era != ERA_MODERN || session->pool->policy->is_exclusive ||
            json_get(log->related_task, "taskId").size)
                return FILTER_CONTINUE;
        TAILQ_FOREACH(request, &session->requests.all, entry.link) {
                if (!request->requests_logs)
                        continue;
                if (requester && requester->binding != request->binding)
                        return FILTER_DROPPED;
                requester = request;
        }

        struct lease *lease = requester ? lease_from_binding(requester->binding) : nullptr;
        return lease_deliver(lease, log, requester) ? FILTER_HANDLED : FILTER_DROPPED;
}

static bool accepts_notification(struct lease *lease, const struct message *log) {
        return log->method != METHOD_LOG || parse_level(log->params) >= LEASE_STATE(log_level, lease)->level;
}

static void on_granted(struct lease *lease) {
        if (lease->is_resuming)
                SESSION_STATE(log_level, lease->binding.session)->level =
                        LEASE_STATE(log_level, lease)->level;
}

/* A scope's level is part of the state that its next connection expects to find. */
static void on_restore(struct lease *lease) {
        if (LEASE_STATE(log_level, lease)->level ||
            (SESSION_STATE(log_level, lease->binding.session)->level && !lease->binding.scope))
                update_server_level(lease->binding.session, nullptr);
}

static void on_releasing(struct lease *lease) {
        if (lease->binding.state == BINDING_BOUND && SESSION_STATE(log_level, lease->binding.session)->level)
                update_server_level(lease->binding.session, lease);
}

static void save_state(struct lease *lease, struct lease_recovery_state *state) {
        state->log_level = LEASE_STATE(log_level, lease)->level;
}

static int restore_state(struct lease *lease, const struct lease_recovery_state *state) {
        LEASE_STATE(log_level, lease)->level = state->log_level;
        return 0;
}

struct filter log_level_filter = {
        .lease_state_size = sizeof(struct log_level_lease),
        .session_state_size = sizeof(struct log_level_session),
        .client_requests = BIT(METHOD_SET_LEVEL),
        .on_input = on_input,
        .on_send = on_send,
        .on_notification = on_notification,
        .accepts_notification = accepts_notification,
        .on_granted = on_granted,
        .on_restore = on_restore,
        .on_releasing = on_releasing,
        .save_state = save_state,
        .restore_state = restore_state,
};
