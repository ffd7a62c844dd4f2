#include "broker/pool/request.h"

#include "broker/pool/session.h"
#include "common/hash.h"

constexpr size_t INITIAL_BUCKET_COUNT = 8;

/* With preserved ids, the broker's own start here: above any usual client id, and within 32 bits. */
constexpr uint64_t FIRST_INTERNAL_ID = 2'000'000'000;
constexpr uint64_t TEXT_HASH_BIT = UINT64_C(1) << 63; /* distinguishes the hash of a text from a number */

const uint8_t request_transitions[REQUEST_STATE_COUNT] = {
        [REQUEST_NEW] = BIT(REQUEST_QUEUED) | BIT(REQUEST_IN_FLIGHT) | BIT(REQUEST_DONE),
        [REQUEST_QUEUED] = BIT(REQUEST_IN_FLIGHT) | BIT(REQUEST_DONE),
        [REQUEST_IN_FLIGHT] =
                BIT(REQUEST_QUEUED) | BIT(REQUEST_SUSPENDED) | BIT(REQUEST_DRAINING) | BIT(REQUEST_DONE),
        [REQUEST_SUSPENDED] = BIT(REQUEST_IN_FLIGHT) | BIT(REQUEST_DONE),
        [REQUEST_DRAINING] = BIT(REQUEST_DONE),
};

/* Ids that an SDK treats as equal, such as 7, 7.0 and "7", have the same hash. */
static uint64_t hash_id(struct span id) {
        CLEANUP(buffer_deinit) struct buffer decoded = {};
        int64_t number;
        unsigned hash;

        if (json_to_id_number(id, &number))
                return (uint64_t)number;
        json_decode_string(&decoded, id);

        struct span text = json_is_string(id) ? buffer_to_span(&decoded) : id;
        HASH_VALUE(text.data, text.size, hash);
        return TEXT_HASH_BIT | hash;
}

/* Ids are consecutive, so their low bits are evenly distributed. */
static struct request **get_bucket(const struct request_table *table, uint64_t id) {
        return &table->buckets[id & (table->bucket_count - 1)];
}

static void add_to_bucket(struct request_table *table, struct request *request) {
        request->entry.next_in_bucket = *get_bucket(table, request->entry.id);
        *get_bucket(table, request->entry.id) = request;
}

static bool grow_buckets(struct request_table *table) {
        size_t bucket_count = MAX(2 * table->bucket_count, INITIAL_BUCKET_COUNT);
        struct request **buckets = calloc(bucket_count, sizeof(struct request *)), *request;

        if (!buckets)
                return false;
        free(table->buckets);
        table->buckets = buckets;
        table->bucket_count = bucket_count;
        TAILQ_FOREACH(request, &table->all, entry.link)
                add_to_bucket(table, request);
        return true;
}

static void remove_from_table(struct request_table *table, struct request *request) {
        struct request **link = get_bucket(table, request->entry.id);

        while (*link != request)
                link = &(*link)->entry.next_in_bucket;
        *link = request->entry.next_in_bucket;
        TAILQ_REMOVE(&table->all, request, entry.link);
        table->count--;
        table->executing_count -= request->runs_server_code;
        table->draining_count -= request->state == REQUEST_DRAINING;
        table->listen_count -= request->method == METHOD_LISTEN;
        table->relayed_count -= request->entry.is_relayed;
}

struct request *request_table_find(const struct request_table *table, uint64_t id) {
        struct request *request = table->count ? *get_bucket(table, id) : nullptr;

        while (request && request->entry.id != id)
                request = request->entry.next_in_bucket;
        return request;
}

/* A client may use an id twice, or both 7 and "7". The oldest exact match takes precedence. */
static struct request *find_by_client_id(const struct request_table *table, struct span id) {
        uint64_t hash = hash_id(id);
        bool is_number = (hash ^ TEXT_HASH_BIT) > UINT32_MAX;
        struct request *exact = nullptr, *equivalent = nullptr;

        for (struct request *request = request_table_find(table, hash); request;
             request = request->entry.next_in_bucket) {
                if (request->entry.id == hash && json_scalars_equal(request->client_id, id))
                        exact = request;
                else if (request->entry.id == hash && is_number)
                        equivalent = request;
        }
        return exact ?: equivalent;
}

struct request *request_table_find_json(const struct request_table *table, struct span id) {
        int64_t number;

        if (table->preserves_ids)
                return id.size ? find_by_client_id(table, id) : nullptr;
        return json_to_id_number(id, &number) ? request_table_find(table, (uint64_t)number) : nullptr;
}

struct span request_table_format_id(const struct request_table *table, const struct request *request,
                                    struct id_text *text) {
        char *end = text->digits + sizeof(text->digits), *cursor = end;

        if (table->preserves_ids && request->client_id.size)
                return request->client_id;
        for (uint64_t id = request->entry.id; id > 0 || cursor == end; id /= 10)
                *--cursor = (char)('0' + id % 10);
        return (struct span){ cursor, (size_t)(end - cursor) };
}

static bool listens_only_to_lists(const struct message *listen) {
        struct json_cursor cursor = json_enter(json_get(listen->params, "notifications"));
        const struct span suffix = SPAN("ListChanged\"");

        for (struct span key, value; json_next_member(&cursor, &key, &value);)
                if (!span_equal(span_get_suffix(key, suffix.size), suffix) && !json_is_empty(value))
                        return false;
        return true;
}

bool request_is_stateful(const struct message *message) {
        if (message->method == METHOD_LISTEN)
                return !listens_only_to_lists(message);
        return !method_table[message->method].is_stateless;
}

static struct span copy_span(char *storage, struct span bytes) {
        if (bytes.size)
                memcpy(storage, bytes.data, bytes.size);
        return (struct span){ storage, bytes.size };
}

struct request *request_new(struct binding *binding, const struct message *message, void *context) {
        struct request *request = malloc(sizeof(*request) + message->id.size + message->progress_token.size);
        bool is_request = message->kind == MESSAGE_REQUEST, is_stateful = request_is_stateful(message);

        if (!request)
                return nullptr;
        *request = (struct request){
                .method = message->method,
                .is_notification = !is_request,
                .is_stateful = is_stateful,
                .runs_server_code = is_request && is_stateful && !method_table[message->method].is_management,
                .requests_logs = message->log_level.size > 0,
                .binding = binding,
                .context = context,
        };
        request->client_id = copy_span(request->storage, message->id);
        request->progress_token = copy_span(request->storage + message->id.size, message->progress_token);
        if (binding)
                binding->requests.count++;
        return request;
}

struct request *request_new_internal(const struct message *message, response_handler handler) {
        struct request *request = request_new(nullptr, message, nullptr);

        if (!request || !buffer_assign(&request->text, message->text)) {
                free(request);
                return nullptr;
        }
        request->on_response = handler;
        request->client_id = SPAN_NONE;
        return request;
}

/* Returns the list of its binding that holds the request, or nullptr. */
static struct request_list *get_list(const struct request *request) {
        struct request_set *set = request->binding ? &request->binding->requests : nullptr;

        if (!set || request->state == REQUEST_NEW || request->state >= REQUEST_DRAINING)
                return nullptr;
        if (request->state == REQUEST_IN_FLIGHT)
                return &set->in_flight;
        return request->state == REQUEST_QUEUED ? &set->queued : &set->suspended;
}

static void remove_from_list(struct request *request) {
        struct request_list *list = get_list(request);

        if (!list)
                return;
        TAILQ_REMOVE(list, request, link);
        if (request->state == REQUEST_QUEUED) {
                request->binding->requests.queued_count--;
                request->binding->requests.queued_bytes -= request->text.size;
        }
}

static void add_to_list(struct request *request) {
        struct request_list *list = get_list(request);
        struct request *successor = nullptr;

        if (!list)
                return;
        if (request->state == REQUEST_QUEUED) {
                request->binding->requests.queued_count++;
                request->binding->requests.queued_bytes += request->text.size;

                /* A requeued request arrived before all that have never been sent. */
                if (request->is_requeued)
                        TAILQ_FOREACH(successor, list, link)
                                if (!successor->is_requeued)
                                        break;
        }
        if (successor)
                TAILQ_INSERT_BEFORE(successor, request, link);
        else
                TAILQ_INSERT_TAIL(list, request, link);
}

void request_set_state(struct request *request, enum request_state state) {
        struct session *session = request->session;

        check_transition(request_transitions, request->state, state);
        remove_from_list(request);
        if (state == REQUEST_IN_FLIGHT || state == REQUEST_DRAINING) {
                request->sent_at = session_get_time(session);
        } else if (session) {
                remove_from_table(&session->requests, request);
                request->session = nullptr;
        }
        if (state == REQUEST_DRAINING) {
                session->requests.draining_count++;
                session->requests.relayed_count -= request->entry.is_relayed;
                request->entry.is_relayed = false;
        }
        if (session)
                ck_pr_store_32(&session->shared->in_flight_count, session->requests.count);

        request->is_requeued |= session && state == REQUEST_QUEUED;
        request->state = state;
        add_to_list(request);
}

bool request_enter_session(struct request *request, struct session *session, bool is_relayed) {
        struct request_table *table = &session->requests;

        if (table->count >= table->bucket_count && !grow_buckets(table))
                return false;

        request->entry.id = ++table->last_id;
        if (table->preserves_ids)
                request->entry.id =
                        request->binding ? hash_id(request->client_id) : FIRST_INTERNAL_ID + table->last_id;
        request->entry.is_relayed = is_relayed;
        add_to_bucket(table, request);
        TAILQ_INSERT_TAIL(&table->all, request, entry.link);
        table->count++;
        table->executing_count += request->runs_server_code;
        table->listen_count += request->method == METHOD_LISTEN;
        table->relayed_count += is_relayed;
        request->session = session;
        request_set_state(request, REQUEST_IN_FLIGHT);
        return true;
}

void request_detach_from_binding(struct request *request) {
        remove_from_list(request);
        request->binding->requests.count--;
        request->binding = nullptr;
}

void request_free(struct request *request) {
        INVARIANT(request->state == REQUEST_DONE);
        if (request->binding)
                request_detach_from_binding(request);
        buffer_deinit(&request->text);
        buffer_deinit(&request->deferred_cancellation);
        free(request);
}
