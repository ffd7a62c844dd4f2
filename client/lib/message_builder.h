#pragma once

#include "client/lib/target.h"

/* Serializes the JSON-RPC messages of one lease, without I/O. Results are an enum mcpool_status. */

constexpr int INITIAL_REQUEST_ID = 0; /* of `initialize` or `server/discover` */

struct message_builder {
        struct buffer meta; /* the default `_meta` object of a request; empty in the legacy era */
        uint64_t last_id;

        /* The last message that was built, as in struct line. */
        struct buffer prefix;
        struct span body, suffix;
        struct buffer compacted_body; /* holds a `body` that had newlines, until the message is written */
};

static inline const char *get_initial_method(const struct message_builder *builder) {
        return builder->meta.size ? "server/discover" : "initialize";
}

/* Leaves the whole initial request for `target`, with its newline, in `builder->prefix`. */
[[nodiscard]] int message_builder_init(struct message_builder *builder, const struct mcpool_target *target);
void message_builder_deinit(struct message_builder *builder);

/* These three take a method or tool name, and a JSON object or nullptr. A request increments `last_id`. */
typedef int build_function(struct message_builder *builder, const char *name, const char *json);
[[nodiscard]] build_function build_request, build_tool_call, build_notification;

[[nodiscard]] int build_result_response(struct message_builder *builder, const char *id, const char *result);
[[nodiscard]] int build_error_response(struct message_builder *builder, const char *id, int code,
                                       const char *error_message);
