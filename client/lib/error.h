#pragma once

#include <mcpool.h>

#include "common/buffer.h"
#include "common/protocol.h"

/* The calling thread's last error, which mcpool_error() and mcpool_error_code() return. */

#define BROKER_LOST_MESSAGE "broker connection lost; a call in flight may or may not have run"

void error_record(int code, const char *format, ...) PRINTF_LIKE(2);
int error_record_jsonrpc(struct span error); /* from a JSON-RPC error object; returns its code */

/* Each of these records an error message and evaluates to an enum mcpool_status. */

#define error_set(status, ...) (error_record(0, __VA_ARGS__), (status))
#define error_set_broker_lost() (error_record(ERROR_BROKER_LOST, BROKER_LOST_MESSAGE), MCPOOL_E_BROKER_LOST)

/* `error` is an errno value of either sign. */
static inline int error_set_system(int error, const char *action) {
        return error_set(MCPOOL_E_SYSTEM, "cannot %s: %s", action, strerror(abs(error)));
}

/* Converts the 0 or -errno result, and the error message, of a function in common/. */
int error_set_from_result(int result, struct buffer *error_message);

/* Checks that `text` is one JSON object. `name` identifies it in the error message. */
[[nodiscard]] int validate_json_object(const char *name, struct span text);
