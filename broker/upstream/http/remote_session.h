#pragma once

#include "broker/mcp/mcp_headers.h"
#include "broker/upstream/upstream.h"

/* The state that all HTTP requests of one upstream share, and from which their headers are built. No I/O. */

enum remote_session_state {
        REMOTE_OPEN,
        REMOTE_EXPIRED, /* the server rejects the session id; the requests in flight are draining */
        REMOTE_FAILED,
        REMOTE_CLOSING,
};

enum remote_transport {
        TRANSPORT_STREAMABLE,
        TRANSPORT_SSE_FALLBACK, /* `initialize` was rejected; waiting for the `endpoint` event of HTTP+SSE */
        TRANSPORT_SSE,
};

struct remote_session {
        struct upstream *upstream; /* raises the session's events */
        struct loop *loop;
        struct key *key; /* an owned reference */
        enum remote_session_state state;
        enum remote_transport transport;
        bool has_handshake; /* `initialize` has been submitted */

        /* "SESSION-ID VERSION" of a legacy session, where either may be empty. Also its teardown id. */
        struct buffer header_values;
        struct buffer modern_version; /* as JSON; empty unless the last request was modern */
        struct buffer endpoint;       /* TRANSPORT_SSE: the NUL-terminated URL for POST requests */
        struct buffer fallback_error; /* TRANSPORT_SSE_FALLBACK: why `initialize` was rejected */
        struct tool_schema_cache tool_schemas;
};

void remote_session_deinit(struct remote_session *session); /* queues the DELETE request */
void remote_session_set_state(struct remote_session *session, enum remote_session_state state);

/* Infers the era from a request that is about to be sent. Returns false if out of memory. */
[[nodiscard]] bool remote_session_infer_era(struct remote_session *session, const struct message *request);

/* Both update the teardown journal. They return false for an invalid header value, or if out of memory. */
[[nodiscard]] bool remote_session_set_id(struct remote_session *session, struct span id);
[[nodiscard]] bool remote_session_set_version(struct remote_session *session, struct span version);
struct span remote_session_get_id(const struct remote_session *session);

/* Queues a DELETE request for a session that the server opened, and that this upstream will not use. */
void remote_session_delete_unused(struct key *key, struct span id);

void remote_session_begin_sse_fallback(struct remote_session *session, struct span error_message);

/* Enters TRANSPORT_SSE. Returns false, and appends to `error_message`, unless `reference` is same-origin. */
[[nodiscard]] bool remote_session_set_endpoint(struct remote_session *session, const char *base_url,
                                               struct span reference, struct buffer *error_message);

/* Appends Mcp-Session-Id and MCP-Protocol-Version, in the format of header_lines.h. */
void session_headers_append(struct span header_values, struct buffer *lines);

static inline bool remote_session_delivers_events(const struct remote_session *session) {
        return session->state == REMOTE_OPEN || session->state == REMOTE_EXPIRED;
}
