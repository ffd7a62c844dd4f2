#include "broker/upstream/http/remote_session.h"

#include "broker/mcp/header_lines.h"
#include "broker/teardown/teardown.h"
#include "broker/upstream/http/url.h"
#include "common/error.h"

constexpr size_t MAX_VALUE_BYTES = TEARDOWN_MAX_ID_BYTES / 2 - 1;

void session_headers_append(struct span header_values, struct buffer *lines) {
        struct span id = span_split(&header_values, ' '), version = header_values;

        if (id.size)
                header_append(lines, SPAN("Mcp-Session-Id"), id);
        if (version.size)
                header_append(lines, SPAN("MCP-Protocol-Version"), version);
}

static bool needs_delete(const struct key *key, struct span header_values) {
        return span_split(&header_values, ' ').size && !key->spec->options.keep_remote_sessions;
}

static bool is_valid_header_value(struct span value) {
        return value.size <= MAX_VALUE_BYTES && header_value_is_safe(value) && !span_contains(value, ' ');
}

/* Replaces `values` and its entry in the teardown journal. Changes nothing on failure. */
static bool set_values(struct buffer *values, struct key *key, struct span id, struct span version) {
        struct buffer joined = {};

        if (!is_valid_header_value(id) || !is_valid_header_value(version))
                return false;
        buffer_printf(&joined, "%.*s %.*s", SPAN_ARGS(id), SPAN_ARGS(version));
        if (joined.failed)
                return false;
        if (!span_equal(buffer_to_span(&joined), buffer_to_span(values))) {
                if (needs_delete(key, buffer_to_span(&joined)))
                        teardown_register(TEARDOWN_DELETE, key, buffer_to_span(&joined));
                if (needs_delete(key, buffer_to_span(values)))
                        teardown_unregister(TEARDOWN_DELETE, key, buffer_to_span(values));
        }
        buffer_deinit(values);
        *values = joined;
        return true;
}

static void queue_session_delete(struct key *key, struct span header_values) {
        if (needs_delete(key, header_values))
                teardown_add(TEARDOWN_DELETE, key, header_values);
}

void remote_session_deinit(struct remote_session *session) {
        queue_session_delete(session->key, buffer_to_span(&session->header_values));
        buffer_deinit(&session->header_values);
        buffer_deinit(&session->modern_version);
        buffer_deinit(&session->endpoint);
        buffer_deinit(&session->fallback_error);
        tool_schema_cache_deinit(&session->tool_schemas);
        session->key = key_unref(session->key);
}

void remote_session_set_state(struct remote_session *session, enum remote_session_state state) {
        session->state = state;
}

bool remote_session_infer_era(struct remote_session *session, const struct message *request) {
        session->has_handshake |= request->method == METHOD_INITIALIZE;
        return buffer_assign(&session->modern_version,
                             session->has_handshake ? SPAN_NONE : request->protocol_version);
}

bool remote_session_set_id(struct remote_session *session, struct span id) {
        struct span version = buffer_to_span(&session->header_values);

        span_split(&version, ' ');
        return set_values(&session->header_values, session->key, id, version);
}

bool remote_session_set_version(struct remote_session *session, struct span version) {
        return set_values(&session->header_values, session->key, remote_session_get_id(session), version);
}

struct span remote_session_get_id(const struct remote_session *session) {
        struct span values = buffer_to_span(&session->header_values);

        return span_split(&values, ' ');
}

void remote_session_delete_unused(struct key *key, struct span id) {
        CLEANUP(buffer_deinit) struct buffer values = {};

        if (set_values(&values, key, id, SPAN_NONE))
                queue_session_delete(key, buffer_to_span(&values));
}

void remote_session_begin_sse_fallback(struct remote_session *session, struct span error_message) {
        buffer_append(&session->fallback_error, error_message);
        session->transport = TRANSPORT_SSE_FALLBACK;
}

bool remote_session_set_endpoint(struct remote_session *session, const char *base_url, struct span reference,
                                 struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer text = {};

        if (!buffer_assign(&text, reference))
                return error_format(error_message, false, "out of memory");
        if (!url_resolve_same_origin(&session->endpoint, base_url, buffer_to_string(&text), error_message))
                return false;
        session->transport = TRANSPORT_SSE;
        return true;
}
