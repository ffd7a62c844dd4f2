/* Tasks and URL elicitations outlive the request that creates them. The filter records which client owns each
 * id, keeps other clients from using it, and cancels a client's running tasks when it leaves the session. */

#include "broker/proxy/filter.h"

constexpr unsigned MAX_OWNED_IDS = 4096;

enum owned_id_kind : uint8_t {
        OWNED_ID_TASK,
        OWNED_ID_ELICITATION,
};

struct owned_id {
        LIST_ENTRY(owned_id) link;
        enum owned_id_kind kind;
        bool is_transferable; /* it outlives its lease: for any stateless client, or for its scope */
        bool is_running;
        struct lease *owner; /* nullptr once that has left */
        uint64_t request_id; /* of the request that created the task, which is its upstream progress token */
        struct span id;
        struct span progress_token;
        char storage[];
};

struct tasks_session {
        LIST_HEAD(, owned_id) entries; /* newest first */
        unsigned count;
        bool is_incomplete;          /* entries have been dropped, so an unknown id may be another client's */
        struct buffer visible_tasks; /* for the tasks/list response that is being sent */
};

static struct owned_id *find_entry(struct session *session, enum owned_id_kind kind, struct span id) {
        struct owned_id *entry;

        LIST_FOREACH(entry, &SESSION_STATE(tasks, session)->entries, link)
                if (entry->kind == kind && json_scalars_equal(entry->id, id))
                        break;
        return entry;
}

/* Drops the oldest entry that is not running or, if all are, the oldest. */
static void evict_entry(struct tasks_session *state) {
        struct owned_id *victim = LIST_FIRST(&state->entries), *entry;

        LIST_FOREACH(entry, &state->entries, link)
                if (!entry->is_running || victim->is_running)
                        victim = entry;
        LIST_REMOVE(victim, link);
        free(victim);
        state->count--;
        state->is_incomplete = true;
}

static struct owned_id *add_entry(struct lease *lease, enum owned_id_kind kind, struct span id,
                                  struct span progress_token) {
        const struct binding *binding = &lease->binding;
        struct tasks_session *state = SESSION_STATE(tasks, binding->session);

        /* The client of a single-use session owns everything in it. */
        if (binding->policy->is_single_use || !id.size)
                return nullptr;
        if (state->count >= MAX_OWNED_IDS)
                evict_entry(state);

        struct owned_id *entry = malloc(sizeof(*entry) + id.size + progress_token.size);
        if (!entry) {
                state->is_incomplete = true;
                return nullptr;
        }
        *entry = (struct owned_id){
                .kind = kind,
                .owner = lease,
                .is_transferable =
                        binding->scope || (lease->is_stateless_client && !binding->policy->is_exclusive),
                .id = { entry->storage, id.size },
                .progress_token = { entry->storage + id.size, progress_token.size },
        };
        memcpy(mempcpy(entry->storage, id.data, id.size), progress_token.data, progress_token.size);
        LIST_INSERT_HEAD(&state->entries, entry, link);
        state->count++;
        return entry;
}

static struct lease *find_owner(struct session *session, enum owned_id_kind kind, struct span id) {
        const struct owned_id *entry = find_entry(session, kind, id);

        return entry ? entry->owner : nullptr;
}

static struct lease *find_task_owner(struct session *session, struct span task_id) {
        return find_owner(session, OWNED_ID_TASK, task_id);
}

static void add_elicitation(struct lease *lease, struct span params) {
        add_entry(lease, OWNED_ID_ELICITATION, json_get(params, "elicitationId"), SPAN_NONE);
}

static void on_server_request_sent(struct lease *lease, const struct message *request) {
        if (request->method == METHOD_ELICIT)
                add_elicitation(lease, request->params);
}

static bool has_terminal_status(struct span task) {
        struct span status = json_get(task, "status");

        return json_string_equals(status, "completed") || json_string_equals(status, "failed") ||
               json_string_equals(status, "cancelled");
}

static void mark_finished(struct session *session, struct span task_id) {
        struct owned_id *entry = find_entry(session, OWNED_ID_TASK, task_id);

        if (entry)
                entry->is_running = false;
}

/* The server itself rejects an id that nobody owns. */
static bool can_use_task(const struct lease *lease, struct span task_id) {
        const struct owned_id *entry = find_entry(lease->binding.session, OWNED_ID_TASK, task_id);

        if (!entry)
                return !SESSION_STATE(tasks, lease->binding.session)->is_incomplete;
        return entry->owner == lease || (entry->is_transferable && lease->is_stateless_client);
}

static enum filter_result on_send(struct lease *lease, struct request *request, struct splice *splice) {
        constexpr uint64_t methods_with_task_id = BIT(METHOD_TASKS_GET) | BIT(METHOD_TASKS_RESULT) |
                                                  BIT(METHOD_TASKS_UPDATE) | BIT(METHOD_TASKS_CANCEL);
        bool is_allowed = true;

        if (lease_is_private(lease))
                return FILTER_CONTINUE;
        if (BIT(request->method) & methods_with_task_id) {
                is_allowed = can_use_task(lease, splice->message->task_id);
        } else if (request->method == METHOD_LISTEN) {
                struct json_cursor cursor =
                        json_enter(json_get(json_get(splice->message->params, "notifications"), "taskIds"));

                for (struct span task_id; is_allowed && json_next_element(&cursor, &task_id);)
                        is_allowed = can_use_task(lease, task_id);
        }
        if (is_allowed)
                return FILTER_CONTINUE;
        request_respond_error(request, ERROR_INVALID_PARAMS, "no such task");
        return FILTER_HANDLED;
}

static void hide_foreign_tasks(const struct lease *lease, struct splice *response) {
        struct buffer *visible = &SESSION_STATE(tasks, lease->binding.session)->visible_tasks;
        struct span tasks = json_get(response->message->result, "tasks");
        struct json_cursor cursor = json_enter(tasks);

        buffer_assign(visible, SPAN("["));
        for (struct span task; json_next_element(&cursor, &task);) {
                struct span task_id = json_get(task, "taskId");

                /* A server lists a task before it sends the response that shows whose it is. */
                if (find_entry(lease->binding.session, OWNED_ID_TASK, task_id) &&
                    can_use_task(lease, task_id)) {
                        buffer_append(visible, visible->size > 1 ? SPAN(",") : SPAN_NONE);
                        buffer_append(visible, task);
                }
        }
        buffer_append(visible, SPAN("]"));
        splice_replace(response, tasks, visible->failed ? SPAN("[]") : buffer_to_span(visible));
}

static void on_response(struct lease *lease, struct request *request, struct splice *splice) {
        const struct message *response = splice->message;

        if (response->kind == MESSAGE_ERROR) {
                struct json_cursor cursor =
                        json_enter(json_get(json_get(response->error, "data"), "elicitations"));

                for (struct span params; json_next_element(&cursor, &params);)
                        add_elicitation(lease, params);
        } else if (request->runs_server_code && (response->task.size || response->task_id.size)) {
                struct span task = response->task.size ? response->task : response->result;
                struct owned_id *entry =
                        add_entry(lease, OWNED_ID_TASK, json_get(task, "taskId"), request->progress_token);

                if (entry) {
                        entry->request_id = request->entry.id;
                        entry->is_running = !has_terminal_status(task);
                }
        } else if (request->method == METHOD_TASKS_GET || request->method == METHOD_TASKS_CANCEL) {
                if (has_terminal_status(response->result))
                        mark_finished(request->session, response->task_id);
        } else if (request->method == METHOD_TASKS_RESULT) {
                /* It is answered only when the task has finished, and the response does not name the task. */
                mark_finished(request->session, json_get(request_get_params(request), "taskId"));
        } else if (request->method == METHOD_TASKS_LIST && !lease_is_private(lease)) {
                hide_foreign_tasks(lease, splice);
        }
}

/* A task continues to report progress with the token of the request that created it. */
static enum filter_result route_progress(struct session *session, const struct message *progress) {
        const struct owned_id *entry;
        int64_t request_id;

        if (!json_to_id_number(progress->progress_token, &request_id))
                return FILTER_DROPPED;
        LIST_FOREACH(entry, &SESSION_STATE(tasks, session)->entries, link) {
                if (entry->request_id == (uint64_t)request_id && entry->owner && entry->progress_token.size) {
                        lease_send_replacing(entry->owner, progress, progress->progress_token,
                                             entry->progress_token, nullptr);
                        return FILTER_HANDLED;
                }
        }
        return FILTER_DROPPED;
}

static enum filter_result on_notification(struct session *session, const struct message *notification,
                                          struct request *related) {
        enum method method = notification->method;
        bool is_status = method == METHOD_TASK_STATUS || method == METHOD_TASK_EVENT;
        struct lease *owner;

        if (is_status && has_terminal_status(notification->params))
                mark_finished(session, notification->task_id);
        if (method == METHOD_PROGRESS)
                return route_progress(session, notification);
        if (session->pool->policy->is_private || method_table[method].is_addressed ||
            notification->subscription_id.size)
                return FILTER_CONTINUE;

        struct span task_id =
                is_status ? notification->task_id : json_get(notification->related_task, "taskId");
        if (task_id.size)
                owner = find_task_owner(session, task_id);
        else if (method == METHOD_ELICITATION_COMPLETE)
                owner = find_owner(session, OWNED_ID_ELICITATION,
                                   json_get(notification->params, "elicitationId"));
        else
                return FILTER_CONTINUE;
        return lease_deliver(owner, notification, related) ? FILTER_HANDLED : FILTER_DROPPED;
}

static void cancel_task(struct session *session, struct span task_id) {
        static const char modern_meta[] =
                ",\"_meta\":{\"" META_PREFIX "protocolVersion\":\"" MODERN_PROTOCOL_VERSION "\","
                "\"" META_PREFIX "clientCapabilities\":{\"extensions\":{\"" META_PREFIX "tasks\":{}}}}";

        dispatch_internal_request(session, nullptr,
                                  JSONRPC_PREFIX
                                  "\"id\":0,\"method\":\"tasks/cancel\",\"params\":{\"taskId\":%.*s%s}}",
                                  SPAN_ARGS(task_id), session->profile.era == ERA_MODERN ? modern_meta : "");
        if (session->pool->policy->is_exclusive)
                session_mark_tainted(session);
}

/* A cancelled request may have created a task. */
static void on_late_response(struct session *session, const struct message *response) {
        struct span task_id = response->task.size ? json_get(response->task, "taskId") : response->task_id;

        if (task_id.size) {
                SESSION_STATE(tasks, session)->is_incomplete = true;
                cancel_task(session, task_id);
        }
}

static void on_releasing(struct lease *lease) {
        struct owned_id *entry;

        LIST_FOREACH(entry, &SESSION_STATE(tasks, lease->binding.session)->entries, link) {
                if (entry->owner != lease)
                        continue;
                entry->owner = nullptr;
                if (entry->is_running && !entry->is_transferable) {
                        entry->is_running = false;
                        cancel_task(lease->binding.session, entry->id);
                }
        }
}

static bool has_running_task(struct session *session) {
        const struct owned_id *entry;

        LIST_FOREACH(entry, &SESSION_STATE(tasks, session)->entries, link)
                if (entry->is_running && entry->owner)
                        return true;
        return false;
}

static void on_session_free(struct session *session) {
        struct tasks_session *state = SESSION_STATE(tasks, session);

        for (struct owned_id *entry = LIST_FIRST(&state->entries), *next; entry; entry = next) {
                next = LIST_NEXT(entry, link);
                free(entry);
        }
        buffer_deinit(&state->visible_tasks);
}

struct filter tasks_filter = {
        .session_state_size = sizeof(struct tasks_session),
        .client_requests = ALL_METHODS,
        .on_send = on_send,
        .on_response = on_response,
        .on_late_response = on_late_response,
        .on_notification = on_notification,
        .find_task_owner = find_task_owner,
        .on_server_request_sent = on_server_request_sent,
        .on_releasing = on_releasing,
        .has_running_task = has_running_task,
        .on_session_free = on_session_free,
};
