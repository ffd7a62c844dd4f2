#pragma once

#include "common/buffer.h"

/* Pagination of `tools/list`. Spans are JSON text, copied unchanged. Each caller limits the page count. */

/* The `nextCursor` string of `result`, with its quotes. Absent on the last page; "" is a valid cursor. */
struct span tools_list_get_next_cursor(struct span result);

/* Appends the `params` object. `meta` is the value of `_meta`. An absent `meta` or `cursor` is omitted. */
void tools_list_append_params(struct buffer *out, struct span meta, struct span cursor);

/* Appends a complete request with those params, without a newline. */
void tools_list_append_request(struct buffer *out, struct span id, struct span meta, struct span cursor);
