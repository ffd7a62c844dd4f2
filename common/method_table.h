#pragma once

#include <stdint.h>

#include "common/span.h"

/* The MCP methods that mcpool treats specially, most frequent first, and what is known of each. */
enum method : uint8_t {
        METHOD_OTHER,
        METHOD_TOOLS_CALL,
        METHOD_PROGRESS,
        METHOD_PING,
        METHOD_INITIALIZE,
        METHOD_DISCOVER,
        METHOD_TOOLS_LIST,
        METHOD_PROMPTS_GET,
        METHOD_PROMPTS_LIST,
        METHOD_RESOURCES_READ,
        METHOD_RESOURCES_LIST,
        METHOD_TEMPLATES_LIST,
        METHOD_SUBSCRIBE,
        METHOD_UNSUBSCRIBE,
        METHOD_SET_LEVEL,
        METHOD_LISTEN,
        METHOD_TASKS_GET,
        METHOD_TASKS_RESULT,
        METHOD_TASKS_UPDATE,
        METHOD_TASKS_CANCEL,
        METHOD_TASKS_LIST,
        METHOD_ROOTS_LIST,
        METHOD_ELICIT,
        METHOD_INITIALIZED,
        METHOD_CANCELLED,
        METHOD_LOG,
        METHOD_ACKNOWLEDGED,
        METHOD_TOOLS_CHANGED,
        METHOD_PROMPTS_CHANGED,
        METHOD_RESOURCES_CHANGED,
        METHOD_RESOURCE_UPDATED,
        METHOD_ROOTS_CHANGED,
        METHOD_TASK_STATUS,
        METHOD_TASK_EVENT,
        METHOD_ELICITATION_COMPLETE,
        METHOD_COUNT,
};

struct method_info {
        struct span name;

        /* Messages from a client. */
        bool is_stateless;          /* the server keeps no state because of it */
        bool is_management;         /* it manages subscriptions or tasks, and runs no tool code */
        bool is_legacy_only;        /* the modern era has removed it */
        bool retains_text;          /* the broker reads the request again after sending it */
        enum method invalidated_by; /* of a list request: its list_changed notification */
        enum : uint8_t {
                METHOD_NAME_FROM_NONE,
                METHOD_NAME_FROM_NAME,
                METHOD_NAME_FROM_URI,
        } name_source; /* the parameter that the Mcp-Name header repeats */

        /* Messages from a server. */
        bool is_client_independent; /* a request that no particular tool call causes */
        bool is_addressed;          /* a notification whose parameters name the request that it is about */
        bool is_broadcast;          /* a notification that is never about one request */
        const char *changed_list;   /* of a list_changed notification: the capability that has the list */
};

extern const struct method_info method_table[METHOD_COUNT];

/* Returns the method that `name`, a JSON string with its quotes, denotes. */
enum method method_find(struct span name);
