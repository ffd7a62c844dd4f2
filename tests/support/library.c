#include "tests/support/library.h"

json_object *library_checkout_and_call(struct mcpool *pool, struct mcpool_target *target, const char *tool,
                                       const char *arguments) {
        struct mcpool_reply reply;
        struct mcpool_lease *lease;

        ASSERT_OK(mcpool_checkout(&lease, pool, target, nullptr, WAIT_TIMEOUT_MS));
        ASSERT_OK(mcpool_call_tool(lease, tool, replace_single_quotes(format_string("%s", arguments)),
                                   WAIT_TIMEOUT_MS, &reply));

        json_object *result = parse_json(format_string("%s", reply.json));
        mcpool_return(lease);
        return result;
}

json_object *library_call_once(struct mcpool_target *target, const char *tool) {
        struct mcpool *pool;

        ASSERT_OK(mcpool_connect(&pool, nullptr));

        json_object *result = library_checkout_and_call(pool, target, tool, "{}");
        mcpool_disconnect(pool);
        return result;
}
