#pragma once

#include "common/util.h"

/* Constants that clients and the broker share: limits, message fragments and error codes. */

constexpr size_t LIMIT_MESSAGE_BYTES = 64 * MIB;
constexpr int LIMIT_NESTING = 1024;
constexpr size_t LIMIT_ID_BYTES = 4 * KIB;
constexpr size_t LIMIT_HANDSHAKE_BYTES = 252 * KIB;
constexpr int LIMIT_CALLS_IN_FLIGHT = 16384;     /* for each lease */
constexpr size_t LIMIT_QUEUED_BYTES = 128 * MIB; /* for each lease and direction */
constexpr size_t LIMIT_FRAME_BYTES = 4 * MIB;

/* The start of every message, up to its second member. These are macros, for string concatenation. */
#define JSONRPC_PREFIX "{\"jsonrpc\":\"2.0\","
#define META_PREFIX "io.modelcontextprotocol/" /* of the `_meta` keys that MCP reserves */
#define MODERN_PROTOCOL_VERSION "2026-07-28"

/* JSON-RPC error codes. The broker's own are outside the range that JSON-RPC and MCP reserve. */
enum error_code {
        ERROR_NONE = 0,
        ERROR_PARSE = -32700,
        ERROR_INVALID_REQUEST = -32600,
        ERROR_METHOD_NOT_FOUND = -32601,
        ERROR_INVALID_PARAMS = -32602,
        ERROR_HEADER_MISMATCH = -32020,
        ERROR_CAPABILITY_MISSING = -32021,
        ERROR_BAD_VERSION = -32022,

        ERROR_START_FAILED = -31001, /* the server did not become ready */
        ERROR_SESSION_LOST = -31002, /* state is lost; an in-flight request may have executed */
        ERROR_SCOPE_LOST = -31003,   /* the same, for the session of a scope */
        ERROR_WAIT_TIMEOUT = -31004, /* no session became available; the request was not sent */
        ERROR_CALL_TIMEOUT = -31005,
        ERROR_LIMIT = -31006,       /* a limit was exceeded, or a resource is exhausted */
        ERROR_BROKER_LOST = -31007, /* the broker died; an in-flight request may have executed */
        ERROR_STOPPING = -31008,    /* the broker is shutting down */
        ERROR_UPSTREAM = -31009,    /* one HTTP request failed; the session remains usable */
        ERROR_REFUSED = -31010,     /* a checkout or command that the broker cannot accept */
        ERROR_NO_CLIENT = -31011,   /* to a server: no client can respond to its request */
};

#define NO_MEMORY_TEXT "the broker is out of memory"
#define STOPPING_TEXT "the broker is stopping"
