/* The functions of mcpool.h that send messages or block. The others are in connection.c and target.c. */

#include <inttypes.h>

#include "client/lib/connection.h"

/* Receives the response of a blocking call. */
struct call_result {
        bool is_complete;
        int status;
        struct mcpool_reply reply;
};

const char *mcpool_version(void) {
        return MCPOOL_VERSION;
}

int mcpool_end_scope(struct mcpool *pool, const char *scope, int timeout_ms) {
        if (!scope || !*scope)
                return error_set(MCPOOL_E_INVALID, "the scope is empty");
        return connection_run_command(pool, FRAME_END_SCOPE, scope, timeout_to_deadline(timeout_ms));
}

int mcpool_checkout(struct mcpool_lease **out, struct mcpool *pool, struct mcpool_target *target,
                    const struct mcpool_handlers *handlers, int timeout_ms) {
        int r = connection_enter(pool);

        *out = nullptr;
        if (r < 0)
                return r;
        r = mcpool_checkout_start(out, pool, target, handlers);
        for (uint64_t deadline = timeout_to_deadline(timeout_ms); r == MCPOOL_OK && !(*out)->server_info;)
                r = connection_poll_lease(pool, *out, deadline);
        if (r == MCPOOL_E_TIMEOUT && *out)
                error_record(0, "the server did not respond to %s in time",
                             get_initial_method(&(*out)->builder));
        r = r ?: lease_get_error(*out);
        if (r < 0) {
                mcpool_return(*out);
                *out = nullptr;
        }
        connection_leave(pool);
        return r;
}

const char *mcpool_server_info(const struct mcpool_lease *lease) {
        return lease->server_info;
}

static int check_lease(const struct mcpool_lease *lease) {
        return connection_check_process(lease->pool) ?: lease_get_error(lease);
}

int mcpool_send(struct mcpool_lease *lease, const char *method, const char *params,
                mcpool_reply_callback callback, void *context, uint64_t *id) {
        int r = callback ? check_lease(lease) : error_set(MCPOOL_E_INVALID, "the callback is NULL");

        r = r ?: build_request(&lease->builder, method, params);
        r = r ?: lease_send_request(lease, callback, context, 0);
        if (r == MCPOOL_OK && id)
                *id = lease->builder.last_id;
        return r;
}

int mcpool_notify(struct mcpool_lease *lease, const char *method, const char *params) {
        int r = check_lease(lease) ?: build_notification(&lease->builder, method, params);

        return r ?: lease_send_message(lease, 0);
}

int mcpool_respond(struct mcpool_lease *lease, const char *id, const char *result) {
        int r = check_lease(lease) ?: build_result_response(&lease->builder, id, result);

        return r ?: lease_send_message(lease, 0);
}

int mcpool_respond_error(struct mcpool_lease *lease, const char *id, int code, const char *message) {
        int r = check_lease(lease) ?: build_error_response(&lease->builder, id, code, message);

        return r ?: lease_send_message(lease, 0);
}

int mcpool_cancel(struct mcpool_lease *lease, uint64_t id) {
        char params[64];

        if (!lease_discard_request(lease, id) || !lease_is_active(lease))
                return MCPOOL_OK;
        snprintf(params, sizeof(params), "{\"requestId\":%" PRIu64 "}", id);
        return mcpool_notify(lease, "notifications/cancelled", params);
}

static void on_response(struct mcpool_lease *, int status, const struct mcpool_reply *reply, void *context) {
        *(struct call_result *)context = (struct call_result){ true, status, *reply };
}

/* Waits for the response to the last request, and cancels that request if the wait fails. */
static int wait_for_response(struct mcpool_lease *lease, struct call_result *result, uint64_t deadline) {
        uint64_t id = lease->builder.last_id;
        int r = MCPOOL_OK;

        while (r == MCPOOL_OK && !result->is_complete) {
                r = connection_poll_lease(lease->pool, lease, deadline);
                /* Under a continuous stream of notifications, the poll itself never times out. */
                if (r == MCPOOL_OK && !result->is_complete && deadline != TIMEOUT_INFINITE &&
                    get_monotonic_time() >= deadline)
                        r = MCPOOL_E_TIMEOUT;
        }
        if (lease->state == CLIENT_LEASE_RETURNED) {
                result->reply = (struct mcpool_reply){};
                return lease_get_error(lease);
        }
        /* The callbacks for later lines may have overwritten mcpool_error(). */
        if (result->status == MCPOOL_E_REPLY && result->reply.json)
                error_record_jsonrpc((struct span){ result->reply.json, result->reply.size });
        if (result->is_complete)
                return result->status;
        mcpool_cancel(lease, id);
        return r == MCPOOL_E_TIMEOUT ? error_set(r, "the request timed out and was cancelled") : r;
}

static int call_and_wait(struct mcpool_lease *lease, build_function *build, const char *name,
                         const char *json, int timeout_ms, struct mcpool_reply *reply) {
        struct mcpool *pool = lease->pool;
        uint64_t deadline = timeout_to_deadline(timeout_ms);
        struct call_result result = {};
        int r = connection_enter(pool);

        if (r == MCPOOL_OK) {
                r = lease_get_error(lease) ?: build(&lease->builder, name, json);
                r = r ?: lease_send_request(lease, on_response, &result, deadline);
                r = r ?: wait_for_response(lease, &result, deadline);
                connection_leave(pool);
        }
        if (reply)
                *reply = result.reply;
        return r;
}

int mcpool_call(struct mcpool_lease *lease, const char *method, const char *params, int timeout_ms,
                struct mcpool_reply *reply) {
        return call_and_wait(lease, build_request, method, params, timeout_ms, reply);
}

int mcpool_call_tool(struct mcpool_lease *lease, const char *tool, const char *arguments, int timeout_ms,
                     struct mcpool_reply *reply) {
        return call_and_wait(lease, build_tool_call, tool, arguments, timeout_ms, reply);
}
