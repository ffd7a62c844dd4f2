/* Caches the lists that a parkable client has been given. They are served while it is parked or coalesced,
 * and compared with those of its next session: each difference causes a list_changed notification. */

#include "broker/proxy/filter.h"

constexpr size_t MAX_ENTRIES = 256;

/* A list request and its response. It is shared between caches, and never changes. */
struct list_cache_entry {
        unsigned reference_count;
        enum method method;
        struct digest key;
        uint64_t expires_at;
        struct buffer request;
        struct buffer response; /* empty while it is being fetched */
};

/* The lists that a client has been given, or that a session can share. Zero is an empty cache. */
struct list_cache {
        struct list_cache_entry **entries;
        size_t count;
};

struct lists_session {
        struct list_cache cache;
};

struct lists_lease {
        struct list_cache cache;
        bool was_migrated; /* to another config entry, and no list_changed has been sent yet */
};

/* The key covers all of a request that could change its response. False if an allocation fails. */
static bool compute_key(const struct message *request, struct digest *out) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        struct json_cursor cursor = json_enter(request->params);

        buffer_printf(&text, "%d %.*s %.*s", request->method, SPAN_ARGS(request->protocol_version),
                      SPAN_ARGS(request->client_capabilities));
        for (struct span name, value; json_next_member(&cursor, &name, &value);)
                if (!json_string_equals(name, "_meta"))
                        buffer_printf(&text, " %.*s:%.*s", SPAN_ARGS(name), SPAN_ARGS(value));
        *out = digest_compute(buffer_to_span(&text));
        return !text.failed;
}

/* A legacy list is valid until the server sends list_changed. A modern one has a time to live. */
static uint64_t get_time_to_live(const struct message *request, const struct message *response) {
        int64_t milliseconds;

        if (!response || !request->protocol_version.size)
                return TIMEOUT_INFINITE;
        if (!json_to_integer(json_get(response->result, "ttlMs"), &milliseconds))
                return 0;
        return (uint64_t)MIN(MAX(milliseconds, 0), INT32_MAX) * MILLISECOND;
}

static void list_cache_entry_unref(struct list_cache_entry *entry) {
        if (entry && --entry->reference_count == 0) {
                buffer_deinit(&entry->request);
                buffer_deinit(&entry->response);
                free(entry);
        }
}

/* `response` may be nullptr. Returns nullptr if an allocation fails. */
static struct list_cache_entry *list_cache_entry_new(const struct message *request,
                                                     const struct message *response, uint64_t now) {
        struct list_cache_entry *entry = calloc(1, sizeof(*entry));

        if (!entry)
                return nullptr;
        entry->reference_count = 1;
        entry->method = request->method;
        entry->expires_at = time_add_saturating(now, get_time_to_live(request, response));
        if (compute_key(request, &entry->key) && buffer_assign(&entry->request, request->text) &&
            (!response || buffer_assign(&entry->response, response->text)))
                return entry;
        list_cache_entry_unref(entry);
        return nullptr;
}

static void list_cache_clear(struct list_cache *cache) {
        for (size_t i = 0; i < cache->count; i++)
                list_cache_entry_unref(cache->entries[i]);
        free(cache->entries);
        *cache = (struct list_cache){};
}

/* Returns `cache->count` if no entry has the key. */
static size_t find_index(const struct list_cache *cache, const struct digest *key) {
        size_t i = 0;

        while (i < cache->count && !digest_equal(&cache->entries[i]->key, key))
                i++;
        return i;
}

static struct list_cache_entry *list_cache_find(const struct list_cache *cache,
                                                const struct message *request) {
        struct digest key;

        if (cache->count == 0 || !compute_key(request, &key))
                return nullptr;

        size_t i = find_index(cache, &key);
        return i < cache->count ? cache->entries[i] : nullptr;
}

/* Replaces any entry with the same key. False if the cache is full or an allocation fails. */
static bool list_cache_put(struct list_cache *cache, struct list_cache_entry *entry) {
        size_t i = find_index(cache, &entry->key);

        if (i == cache->count) {
                void *entries = i < MAX_ENTRIES ? realloc(cache->entries, (i + 1) * sizeof(void *)) : nullptr;

                if (!entries)
                        return false;
                cache->entries = entries;
                cache->entries[cache->count++] = nullptr;
        }
        entry->reference_count++;
        list_cache_entry_unref(cache->entries[i]);
        cache->entries[i] = entry;
        return true;
}

static void list_cache_invalidate(struct list_cache *cache, enum method list_changed) {
        size_t kept_count = 0;

        for (size_t i = 0; i < cache->count; i++) {
                if (method_table[cache->entries[i]->method].invalidated_by == list_changed)
                        list_cache_entry_unref(cache->entries[i]);
                else
                        cache->entries[kept_count++] = cache->entries[i];
        }
        cache->count = kept_count;
}

/* Returns nullptr for an error that may be transient: any but "method not found". */
static struct list_cache_entry *build_entry(struct session *session, const struct request *request,
                                            const struct message *response) {
        AUTO_MESSAGE(built);

        if (!response || !message_wrap_text(&built, buffer_to_span(&request->text)) ||
            (response->error.size && message_get_error_code(response->error) != ERROR_METHOD_NOT_FOUND))
                return nullptr;
        return list_cache_entry_new(&built.message, response, session_get_time(session));
}

static void on_response(struct lease *lease, struct request *request, struct splice *response) {
        if (!parking_is_allowed(&lease->binding))
                return;

        struct list_cache_entry *entry = build_entry(request->session, request, response->message);
        if (entry) {
                list_cache_put(&LEASE_STATE(lists, lease)->cache, entry);
                list_cache_put(&SESSION_STATE(lists, request->session)->cache, entry);
                list_cache_entry_unref(entry);
        }
}

static void on_fetched(struct session *session, const struct request *request,
                       const struct message *response) {
        /* After a stateful request, the list may show the state of the session's own client. */
        if (session->shared->is_stateful || session->state == PROTOCOL_CLOSED)
                return;

        struct list_cache_entry *entry = build_entry(session, request, response);
        if (!entry || !list_cache_put(&SESSION_STATE(lists, session)->cache, entry))
                parking_disable(session);
        list_cache_entry_unref(entry);
        binding_list_schedule_updates(&session->parking.coalesced);
}

static enum filter_result fetch_list(struct session *session, const struct message *request) {
        struct list_cache_entry *placeholder = list_cache_entry_new(request, nullptr, 0);
        bool is_sent = placeholder && list_cache_put(&SESSION_STATE(lists, session)->cache, placeholder) &&
                       dispatch_internal_request(session, on_fetched, "%.*s", SPAN_ARGS(request->text));

        list_cache_entry_unref(placeholder);
        return is_sent ? FILTER_BLOCKED : FILTER_CONTINUE;
}

static enum filter_result serve_from_coalesced(struct lease *lease, struct request *request,
                                               const struct message *message) {
        struct session *session = lease->binding.coalesced_session;
        enum filter_result result = RUN_FILTERS(nullptr, before_sharing_response, lease);

        if (result != FILTER_CONTINUE)
                return result == FILTER_BLOCKED ? FILTER_BLOCKED : FILTER_CONTINUE;

        struct list_cache_entry *entry = list_cache_find(&SESSION_STATE(lists, session)->cache, message);
        if (!entry && session->handshake.is_confirmed)
                return fetch_list(session, message);
        if (!entry)
                parking_wait_for_holder(&lease->binding);
        if (!entry || !entry->response.size)
                return FILTER_BLOCKED;
        list_cache_put(&LEASE_STATE(lists, lease)->cache, entry);
        request_respond_text(request, buffer_to_span(&entry->response));
        return FILTER_HANDLED;
}

static enum filter_result on_input(struct lease *lease, struct request *request, struct splice *splice) {
        struct binding *binding = &lease->binding;

        if (binding->state != BINDING_PARKED && binding->state != BINDING_COALESCED)
                return FILTER_CONTINUE;

        const struct list_cache_entry *entry =
                list_cache_find(&LEASE_STATE(lists, lease)->cache, splice->message);
        if (entry && entry->expires_at > loop_get_time(binding->pool->worker->loop)) {
                request_respond_text(request, buffer_to_span(&entry->response));
                return FILTER_HANDLED;
        }
        if (!binding->coalesced_session)
                return FILTER_CONTINUE;

        enum filter_result result = serve_from_coalesced(lease, request, splice->message);
        if (result == FILTER_BLOCKED)
                binding_start_timeout(binding, binding->limits.wait_timeout);
        return result;
}

static enum filter_result on_notification(struct session *session, const struct message *notification,
                                          struct request *) {
        struct lease *holder = session_get_lease(session);

        if (!method_table[notification->method].changed_list)
                return FILTER_CONTINUE;
        list_cache_invalidate(&SESSION_STATE(lists, session)->cache, notification->method);
        if (holder)
                list_cache_invalidate(&LEASE_STATE(lists, holder)->cache, notification->method);
        FOREACH_LEASE(lease, &session->parking.coalesced) {
                list_cache_invalidate(&LEASE_STATE(lists, lease)->cache, notification->method);
                if (lease->is_initialized)
                        lease_deliver(lease, notification, nullptr);
                lease_schedule_update(lease);
        }
        return FILTER_CONTINUE;
}

static bool is_listening_to(const struct request *listen, enum method list_changed) {
        char name[32];

        snprintf(name, sizeof(name), "%sListChanged", method_table[list_changed].changed_list);
        return listen->method == METHOD_LISTEN &&
               span_equal(json_get(json_get(request_get_params(listen), "notifications"), name),
                          SPAN("true"));
}

static void send_list_changed(struct lease *lease, enum method method) {
        const char *name = method_table[method].name.data;

        list_cache_invalidate(&LEASE_STATE(lists, lease)->cache, method);
        if (lease->binding.profile.era == ERA_LEGACY)
                lease_send_format(lease, nullptr, JSONRPC_PREFIX "\"method\":\"%s\"}", name);
        FOREACH_SAFE(listen, &lease->binding.requests.in_flight, link)
                if (is_listening_to(listen, method))
                        lease_send_format(lease, listen->context,
                                          JSONRPC_PREFIX "\"method\":\"%s\","
                                                         "\"params\":{\"_meta\":{\"" META_PREFIX
                                                         "subscriptionId\":%.*s}}}",
                                          name, SPAN_ARGS(listen->client_id));
}

static void on_revalidated(struct session *session, const struct request *request,
                           const struct message *response) {
        struct lease *lease = session_get_lease(session);
        AUTO_MESSAGE(built);

        if (!lease || !response || !message_wrap_text(&built, buffer_to_span(&request->text)))
                return;

        const struct list_cache_entry *entry =
                list_cache_find(&LEASE_STATE(lists, lease)->cache, &built.message);
        if (entry && !span_equal(json_get(buffer_to_span(&entry->response), "result"), response->result))
                send_list_changed(lease, method_table[request->method].invalidated_by);
}

static void clear_lease_cache(struct lease *lease) {
        list_cache_clear(&LEASE_STATE(lists, lease)->cache);
}

/* Most leases have no cached lists to compare, so after a migration every list counts as changed. */
static void send_all_lists_changed(struct lease *lease) {
        clear_lease_cache(lease);
        for (enum method method = METHOD_OTHER; method < METHOD_COUNT; method++) {
                const char *list = method_table[method].changed_list;

                if (list && (lease->binding.profile.era == ERA_MODERN ||
                             session_get_capability(lease->binding.session, list).size))
                        send_list_changed(lease, method);
        }
}

static void on_restore(struct lease *lease) {
        struct lists_lease *lists = LEASE_STATE(lists, lease);

        if (lists->was_migrated)
                send_all_lists_changed(lease);
        lists->was_migrated = false;
        for (size_t i = 0; i < lists->cache.count; i++)
                dispatch_internal_request(lease->binding.session, on_revalidated, "%s",
                                          buffer_to_string(&lists->cache.entries[i]->request));
}

static void on_migrated(struct lease *lease) {
        LEASE_STATE(lists, lease)->was_migrated =
                lease->is_initialized || lease->binding.profile.era == ERA_MODERN;
}

static void clear_session_cache(struct session *session) {
        list_cache_clear(&SESSION_STATE(lists, session)->cache);
}

struct filter lists_filter = {
        .lease_state_size = sizeof(struct lists_lease),
        .session_state_size = sizeof(struct lists_session),
        .client_requests = BIT(METHOD_TOOLS_LIST) | BIT(METHOD_PROMPTS_LIST) | BIT(METHOD_RESOURCES_LIST) |
                           BIT(METHOD_TEMPLATES_LIST),
        .on_input = on_input,
        .on_response = on_response,
        .on_notification = on_notification,
        .on_restore = on_restore,
        .on_migrated = on_migrated,
        .clear_state = clear_lease_cache,
        .on_parking_disabled = clear_session_cache, /* which happens when it closes too */
};
