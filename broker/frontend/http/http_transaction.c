#include "broker/frontend/http/http_transaction.h"

constexpr size_t MAX_BUFFERED_BYTES = 512 * MIB; /* in all request bodies, and again in all responses */
constexpr size_t CONGESTED_BYTES = MIB;
constexpr size_t MIN_UPLOAD_RATE = 16 * KIB;         /* per second */
constexpr uint64_t BODY_TIMEOUT = 10 * SECOND;       /* how far a sender may lag behind that rate */
constexpr uint64_t HEARTBEAT_INTERVAL = 15 * SECOND; /* proxies and clients time out on a silent response */

/* A rejected body of up to this size is read first, because a TCP reset would lose the error response. */
constexpr size_t MAX_DISCARDED_BYTES = 64 * KIB;

#define EVENT_STREAM "text/event-stream"

static void update_usage(size_t *usage, size_t *total, size_t size) {
        *total = *total - *usage + size;
        *usage = size;
}

static void drop_output(struct http_transaction *transaction) {
        update_usage(&transaction->usage.response_bytes, &transaction->total_usage->response_bytes, 0);
        buffer_deinit(&transaction->output);
        transaction->written_count = 0;
}

void http_transaction_set_owner(struct http_transaction *transaction, struct transaction_owner *owner) {
        transaction->owner = owner;
        if (owner || transaction->connection)
                return;
        http_transaction_drop_body(transaction);
        buffer_deinit(&transaction->batch.responses);
        buffer_deinit(&transaction->schema_fetch.cursor);
        free(transaction);
}

void http_transaction_set_identity(struct http_transaction *transaction, const struct digest *identity) {
        transaction->is_authenticated = identity;
        if (identity)
                transaction->identity = *identity;
}

void http_transaction_set_cors_origin(struct http_transaction *transaction, const char *origin) {
        transaction->cors_origin = origin;
}

void http_transaction_set_session_id(struct http_transaction *transaction, const char *id) {
        snprintf(transaction->session_id, sizeof(transaction->session_id), "%s", id);
}

struct span http_transaction_get_header(const struct http_transaction *transaction, const char *name) {
        struct span value = {};

        MHD_lookup_connection_value_n(transaction->connection->handle, MHD_HEADER_KIND, name, strlen(name),
                                      &value.data, &value.size);
        return span_trim(value);
}

struct header_counter {
        const char *name;
        unsigned count;
};

static enum MHD_Result count_header(void *context, enum MHD_ValueKind, const char *name, const char *) {
        struct header_counter *counter = context;

        counter->count += strcasecmp(name, counter->name) == 0;
        return MHD_YES;
}

bool http_transaction_repeats_header(const struct http_transaction *transaction, const char *name) {
        struct header_counter counter = { name, 0 };

        MHD_get_connection_values(transaction->connection->handle, MHD_HEADER_KIND, count_header, &counter);
        return counter.count > 1;
}

void http_transaction_drop_body(struct http_transaction *transaction) {
        update_usage(&transaction->usage.request_bytes, &transaction->total_usage->request_bytes, 0);
        buffer_deinit(&transaction->body);
        transaction->request.id = SPAN_NONE;
}

static ssize_t on_stream_read(void *context, uint64_t, char *out, size_t capacity) {
        struct http_transaction *transaction = context;
        size_t size = MIN(transaction->output.size - transaction->written_count, capacity);

        if (transaction->connection->is_disconnected)
                return MHD_CONTENT_READER_END_WITH_ERROR;
        if (size == 0 && transaction->state == TRANSACTION_COMPLETE)
                return MHD_CONTENT_READER_END_OF_STREAM;
        if (size == 0) {
                drop_output(transaction);
                httpd_suspend(transaction->connection);
                return 0;
        }

        memcpy(out, transaction->output.data + transaction->written_count, size);
        transaction->written_count += size;
        if (transaction->written_count >= transaction->output.size / 2) {
                buffer_drop(&transaction->output, transaction->written_count);
                transaction->written_count = 0;
        }
        if (transaction->is_congested && transaction->output.size == 0) {
                transaction->is_congested = false;
                if (transaction->owner)
                        transaction->owner->on_drained(transaction->owner);
        }
        return (ssize_t)size;
}

static bool add_headers(const struct http_transaction *transaction, struct MHD_Response *response) {
        bool is_stream = span_equal(span_from_string(transaction->content_type), SPAN(EVENT_STREAM));
        bool is_preflight =
                transaction->cors_origin && http_transaction_has_method(transaction, MHD_HTTP_METHOD_OPTIONS);
        const char *const headers[][2] = {
                { "Content-Type", transaction->content_type },
                { "Mcp-Session-Id", transaction->session_id[0] ? transaction->session_id : nullptr },
                { "Cache-Control", is_stream ? "no-cache, no-transform" : nullptr },
                { "X-Accel-Buffering", is_stream ? "no" : nullptr },
                { "Connection", transaction->is_authenticated ? nullptr : "close" },
                { "WWW-Authenticate",
                  transaction->status == MHD_HTTP_UNAUTHORIZED ? "Bearer realm=\"mcpool\"" : nullptr },
                { "Allow", transaction->allowed_methods },
                { "Retry-After", transaction->status == MHD_HTTP_SERVICE_UNAVAILABLE ? "1" : nullptr },
                { "Access-Control-Allow-Origin", transaction->cors_origin },
                { "Access-Control-Expose-Headers",
                  transaction->cors_origin ? "Mcp-Session-Id, WWW-Authenticate" : nullptr },
                { "Access-Control-Allow-Methods", is_preflight ? "GET, POST, DELETE" : nullptr },
                { "Access-Control-Allow-Headers", is_preflight ? "Authorization, *" : nullptr },
        };

        for (size_t i = 0; i < ARRAY_SIZE(headers); i++)
                if (headers[i][1] &&
                    MHD_add_response_header(response, headers[i][0], headers[i][1]) != MHD_YES)
                        return false;
        return true;
}

static bool queue_response(struct http_transaction *transaction) {
        struct MHD_Response *response =
                transaction->state == TRANSACTION_STREAMING
                        ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, 4 * KIB, on_stream_read,
                                                            transaction, nullptr)
                        : MHD_create_response_from_buffer(transaction->output.size, transaction->output.data,
                                                          MHD_RESPMEM_PERSISTENT);

        if (!response)
                return false;
        transaction->is_response_queued =
                !transaction->output.failed && add_headers(transaction, response) &&
                MHD_queue_response(transaction->connection->handle, transaction->status, response) == MHD_YES;
        MHD_destroy_response(response);
        return transaction->is_response_queued;
}

/* Returns whether `output` is within the limits. Above MAX_BUFFERED_BYTES, only small responses are. */
static bool check_output_size(struct http_transaction *transaction) {
        size_t size = transaction->output.size - transaction->written_count;

        update_usage(&transaction->usage.response_bytes, &transaction->total_usage->response_bytes, size);
        return !transaction->output.failed &&
               size <= (transaction->total_usage->response_bytes > MAX_BUFFERED_BYTES ? 64 * KIB
                                                                                      : LIMIT_QUEUED_BYTES);
}

/* Makes libmicrohttpd write the new output, or aborts the connection if that exceeds a limit. */
static void schedule_write(struct http_transaction *transaction) {
        struct httpd_connection *connection = transaction->connection;

        /* With neither flag, http_transaction_continue() is yet to run, and must queue the response. */
        bool can_queue = transaction->is_response_queued || connection->is_suspended;
        if (can_queue && !(check_output_size(transaction) &&
                           (transaction->is_response_queued || queue_response(transaction)))) {
                transaction->state = TRANSACTION_COMPLETE;
                httpd_abort(connection);
        }
        httpd_resume(connection);
}

/* Sends `output` as part of an event stream, and enters `state`. */
static void stream_output(struct http_transaction *transaction, enum transaction_state state) {
        transaction->status = MHD_HTTP_OK;
        transaction->content_type = EVENT_STREAM;
        transaction->state = state;
        if (transaction->output.size - transaction->written_count > CONGESTED_BYTES)
                transaction->is_congested = true;
        schedule_write(transaction);
}

void http_transaction_respond(struct http_transaction *transaction, unsigned status,
                              const char *content_type) {
        transaction->state = TRANSACTION_COMPLETE;
        transaction->status = status;
        transaction->content_type = content_type;
        schedule_write(transaction);
}

void http_transaction_reject(struct http_transaction *transaction, unsigned status, enum error_code code,
                             const char *text) {
        if (!http_transaction_is_open(transaction))
                return;

        bool is_streaming = transaction->state == TRANSACTION_STREAMING;
        if (is_streaming)
                buffer_append(&transaction->output, SPAN("data: "));
        message_write_error(&transaction->output, transaction->request.id, code, span_from_string(text));
        if (is_streaming) {
                buffer_append(&transaction->output, SPAN("\n\n"));
                stream_output(transaction, TRANSACTION_COMPLETE);
        } else {
                http_transaction_respond(transaction, status, "application/json");
        }
}

void http_transaction_reject_method(struct http_transaction *transaction, const char *allowed_methods,
                                    const char *text) {
        transaction->allowed_methods = allowed_methods;
        http_transaction_reject(transaction, MHD_HTTP_METHOD_NOT_ALLOWED, ERROR_INVALID_REQUEST, text);
}

void sse_append_message(struct buffer *out, const struct splice *splice) {
        buffer_append(out, SPAN("event: message\ndata: "));

        size_t start = out->size;
        splice_append(splice, out);
        if (!out->failed)
                json_replace_newlines(out->data + start, out->size - start);
        buffer_append(out, SPAN("\n\n"));
}

void http_transaction_send_events(struct http_transaction *transaction, struct span events) {
        if (!http_transaction_is_open(transaction))
                return;
        buffer_append(&transaction->output, events);
        stream_output(transaction, TRANSACTION_STREAMING);
}

void http_transaction_send_message(struct http_transaction *transaction, const struct splice *splice) {
        if (!http_transaction_is_open(transaction))
                return;
        sse_append_message(&transaction->output, splice);
        stream_output(transaction, TRANSACTION_STREAMING);
}

void http_transaction_send_response(struct http_transaction *transaction, const struct splice *splice,
                                    unsigned status) {
        if (!http_transaction_is_open(transaction))
                return;
        if (transaction->state == TRANSACTION_STREAMING) {
                sse_append_message(&transaction->output, splice);
                stream_output(transaction, TRANSACTION_COMPLETE);
                return;
        }
        buffer_reserve(&transaction->output, splice->message->text.size + transaction->request.id.size + 64);
        splice_append(splice, &transaction->output);
        http_transaction_respond(transaction, status, "application/json");
}

void http_transaction_finish(struct http_transaction *transaction) {
        struct buffer *responses = &transaction->batch.responses;
        struct message response = { .text = buffer_to_span(responses) };
        struct splice splice;

        splice_init(&splice, &response);
        if (responses->failed) {
                http_transaction_reject(transaction, MHD_HTTP_INTERNAL_SERVER_ERROR, ERROR_LIMIT,
                                        "the batch was executed, but its responses are too large to buffer");
        } else if (responses->size && transaction->state == TRANSACTION_STREAMING) {
                /* The official clients read one message from each event. */
                for (struct json_cursor cursor = json_enter(response.text);
                     json_next_element(&cursor, &response.text);)
                        http_transaction_send_message(transaction, &splice);
        } else if (responses->size) {
                http_transaction_send_response(transaction, &splice, MHD_HTTP_OK);
        }
        if (http_transaction_is_open(transaction))
                stream_output(transaction, TRANSACTION_COMPLETE);
}

static void on_heartbeat(struct timer *timer) {
        timer_arm(timer, HEARTBEAT_INTERVAL);
        http_transaction_send_events(CONTAINER_OF(timer, struct http_transaction, heartbeat), SSE_COMMENT);
}

struct http_transaction *http_transaction_new(struct httpd_connection *connection, const char *method,
                                              const char *path, struct buffer_usage *total_usage) {
        struct http_transaction *transaction = malloc(sizeof(*transaction));

        if (!transaction)
                return nullptr;
        *transaction = (struct http_transaction){ .connection = connection, .method = method, .path = path };
        transaction->total_usage = total_usage;
        timer_init(&transaction->heartbeat, connection->deadline.loop, on_heartbeat);
        return transaction;
}

/* Reserves capacity for a body of `size` bytes in total, or rejects the request. */
static bool reserve_body(struct http_transaction *transaction, uint64_t size) {
        if (size <= transaction->usage.request_bytes)
                return true;
        if (size > LIMIT_MESSAGE_BYTES) {
                http_transaction_reject(transaction, MHD_HTTP_CONTENT_TOO_LARGE, ERROR_LIMIT,
                                        "the body is larger than 64 MiB");
        } else if (transaction->total_usage->request_bytes - transaction->usage.request_bytes + size >
                           MAX_BUFFERED_BYTES ||
                   !buffer_reserve(&transaction->body, size - transaction->body.size)) {
                http_transaction_reject(transaction, MHD_HTTP_SERVICE_UNAVAILABLE, ERROR_LIMIT,
                                        "too many request bytes buffered; this request was not sent");
        } else {
                update_usage(&transaction->usage.request_bytes, &transaction->total_usage->request_bytes,
                             size);
                return true;
        }
        http_transaction_drop_body(transaction);
        return false;
}

bool http_transaction_expect_body(struct http_transaction *transaction) {
        struct span length = http_transaction_get_header(transaction, MHD_HTTP_HEADER_CONTENT_LENGTH);
        uint64_t size = length.data ? strtoull(length.data, nullptr, 10) : 0;

        transaction->body_deadline = get_monotonic_time() + BODY_TIMEOUT;
        timer_arm_at(&transaction->connection->deadline, transaction->body_deadline);
        if (transaction->state == TRANSACTION_RECEIVING && reserve_body(transaction, size))
                return true;
        return size <= MAX_DISCARDED_BYTES || queue_response(transaction);
}

void http_transaction_receive(struct http_transaction *transaction, struct span part) {
        if (transaction->state != TRANSACTION_RECEIVING ||
            !reserve_body(transaction, transaction->body.size + part.size))
                return;
        buffer_append(&transaction->body, part);
        transaction->body_deadline = MIN(transaction->body_deadline + part.size * SECOND / MIN_UPLOAD_RATE,
                                         get_monotonic_time() + BODY_TIMEOUT);
        timer_arm_at(&transaction->connection->deadline, transaction->body_deadline);
}

bool http_transaction_parse_body(struct http_transaction *transaction) {
        struct parse_error error;
        char text[200];

        if (message_parse(&transaction->request, span_skip_bom(buffer_to_span(&transaction->body)), &error)) {
                json_replace_newlines(transaction->body.data, transaction->body.size);
                return true;
        }
        snprintf(text, sizeof(text), "%s, at byte %zu of the body", error.description, error.offset);
        http_transaction_reject(transaction, MHD_HTTP_BAD_REQUEST, error.code, text);
        return false;
}

bool http_transaction_continue(struct http_transaction *transaction) {
        timer_disarm(&transaction->connection->deadline);
        if (transaction->state == TRANSACTION_COMPLETE)
                return check_output_size(transaction) && queue_response(transaction);
        if (transaction->connection->is_disconnected)
                return false;

        timer_arm(&transaction->heartbeat, HEARTBEAT_INTERVAL);
        if (transaction->state == TRANSACTION_STREAMING)
                return queue_response(transaction);
        transaction->state = TRANSACTION_WAITING;
        httpd_await_response(transaction->connection);
        return true;
}

void http_transaction_end(struct http_transaction *transaction) {
        timer_disarm(&transaction->heartbeat);
        drop_output(transaction);
        transaction->connection = nullptr;
        transaction->is_congested = false;
        if (transaction->owner)
                transaction->owner->on_disconnect(transaction->owner, transaction);
        else
                http_transaction_set_owner(transaction, nullptr);
}
