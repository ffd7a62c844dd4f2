#include "common/tools_list.h"

#include "common/json.h"
#include "common/protocol.h"

struct span tools_list_get_next_cursor(struct span result) {
        struct span cursor = json_get(result, "nextCursor");

        return json_is_string(cursor) ? cursor : SPAN_NONE;
}

void tools_list_append_params(struct buffer *out, struct span meta, struct span cursor) {
        buffer_append(out, SPAN("{"));
        if (meta.size)
                buffer_printf(out, "\"_meta\":%.*s%s", SPAN_ARGS(meta), cursor.size ? "," : "");
        if (cursor.size)
                buffer_printf(out, "\"cursor\":%.*s", SPAN_ARGS(cursor));
        buffer_append(out, SPAN("}"));
}

void tools_list_append_request(struct buffer *out, struct span id, struct span meta, struct span cursor) {
        buffer_printf(out, JSONRPC_PREFIX "\"id\":%.*s,\"method\":\"tools/list\",\"params\":", SPAN_ARGS(id));
        tools_list_append_params(out, meta, cursor);
        buffer_append(out, SPAN("}"));
}
