#pragma once

#include "client/cli/monitor/report.h"

/* The sections of status and top, appended to `out` as printable text. An empty table is omitted. */

void render_summary(const struct report *report, struct buffer *out);
void render_pools(const struct report *report, bool with_rates, size_t max_width, struct buffer *out);
void render_differences(const struct report *report, struct buffer *out); /* between pools of one command */

/* Lists the sessions, and the leases that have no exclusive session. */
void render_sessions(const struct report *report, size_t max_width, struct buffer *out);
