#include "common/method_table.h"

#include "common/json.h"

#define NAME(literal) .name = { literal, sizeof(literal) - 1 }
#define LIST(change) .is_stateless = true, .retains_text = true, .invalidated_by = (change)

const struct method_info method_table[METHOD_COUNT] = {
        [METHOD_TOOLS_CALL] = { NAME("tools/call"), .name_source = METHOD_NAME_FROM_NAME },
        [METHOD_PROGRESS] = { NAME("notifications/progress"), .is_addressed = true },
        [METHOD_PING] = { NAME("ping"), .is_stateless = true, .is_legacy_only = true,
                          .is_client_independent = true },
        [METHOD_INITIALIZE] = { NAME("initialize"), .is_stateless = true, .is_legacy_only = true,
                                .retains_text = true },
        [METHOD_DISCOVER] = { NAME("server/discover"), .is_stateless = true },
        [METHOD_TOOLS_LIST] = { NAME("tools/list"), LIST(METHOD_TOOLS_CHANGED) },
        [METHOD_PROMPTS_GET] = { NAME("prompts/get"), .name_source = METHOD_NAME_FROM_NAME },
        [METHOD_PROMPTS_LIST] = { NAME("prompts/list"), LIST(METHOD_PROMPTS_CHANGED) },
        [METHOD_RESOURCES_READ] = { NAME("resources/read"), .name_source = METHOD_NAME_FROM_URI },
        [METHOD_RESOURCES_LIST] = { NAME("resources/list"), LIST(METHOD_RESOURCES_CHANGED) },
        [METHOD_TEMPLATES_LIST] = { NAME("resources/templates/list"), LIST(METHOD_RESOURCES_CHANGED) },
        [METHOD_SUBSCRIBE] = { NAME("resources/subscribe"), .is_management = true, .is_legacy_only = true,
                               .retains_text = true },
        [METHOD_UNSUBSCRIBE] = { NAME("resources/unsubscribe"), .is_management = true,
                                 .is_legacy_only = true },
        [METHOD_SET_LEVEL] = { NAME("logging/setLevel"), .is_stateless = true, .is_legacy_only = true },
        [METHOD_LISTEN] = { NAME("subscriptions/listen"), .is_management = true, .retains_text = true },
        [METHOD_TASKS_GET] = { NAME("tasks/get"), .is_management = true },
        [METHOD_TASKS_RESULT] = { NAME("tasks/result"), .is_management = true, .retains_text = true },
        [METHOD_TASKS_UPDATE] = { NAME("tasks/update"), .is_management = true },
        [METHOD_TASKS_CANCEL] = { NAME("tasks/cancel"), .is_management = true },
        [METHOD_TASKS_LIST] = { NAME("tasks/list"), .is_management = true },
        [METHOD_ROOTS_LIST] = { NAME("roots/list"), .is_client_independent = true },
        [METHOD_ELICIT] = { NAME("elicitation/create") },
        [METHOD_INITIALIZED] = { NAME("notifications/initialized"), .is_stateless = true },
        [METHOD_CANCELLED] = { NAME("notifications/cancelled"), .is_addressed = true },
        [METHOD_LOG] = { NAME("notifications/message") },
        [METHOD_ACKNOWLEDGED] = { NAME("notifications/subscriptions/acknowledged") },
        [METHOD_TOOLS_CHANGED] = { NAME("notifications/tools/list_changed"), .is_broadcast = true,
                                   .changed_list = "tools" },
        [METHOD_PROMPTS_CHANGED] = { NAME("notifications/prompts/list_changed"), .is_broadcast = true,
                                     .changed_list = "prompts" },
        [METHOD_RESOURCES_CHANGED] = { NAME("notifications/resources/list_changed"), .is_broadcast = true,
                                       .changed_list = "resources" },
        [METHOD_RESOURCE_UPDATED] = { NAME("notifications/resources/updated"), .is_broadcast = true },
        [METHOD_ROOTS_CHANGED] = { NAME("notifications/roots/list_changed"), .is_stateless = true },
        [METHOD_TASK_STATUS] = { NAME("notifications/tasks/status") },
        [METHOD_TASK_EVENT] = { NAME("notifications/tasks") },
        [METHOD_ELICITATION_COMPLETE] = { NAME("notifications/elicitation/complete") },
};

enum method method_find(struct span name) {
        struct span text = { name.data + 1, name.size - 2 };

        for (enum method method = METHOD_OTHER + 1; method < METHOD_COUNT; method++)
                if (span_equal(text, method_table[method].name))
                        return method;

        /* PHP and some Java libraries escape each slash. */
        if (memchr(text.data, '\\', text.size))
                for (enum method method = METHOD_OTHER + 1; method < METHOD_COUNT; method++)
                        if (json_string_equals(name, method_table[method].name.data))
                                return method;
        return METHOD_OTHER;
}
