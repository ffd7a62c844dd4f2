#pragma once

#include "client/cli/dedicated/server.h"
#include "client/cli/shim.h"
#include "common/shim_link.h"

/* A dedicated shim's attachment to one broker: the checkout and its shim link (see common/shim_link.h). */
struct attachment {
        struct shim *shim;
        struct server *server;
        int socket;          /* of the shim link, or -1 */
        bool is_half_closed; /* a descriptor that the next broker would need has been closed */
};

/* These find or start a broker and check out. The first returns once the lease is open, the second once the
 * broker has the server. They return an enum mcpool_status; after a failure the broker has read no input. */
[[nodiscard]] int attachment_open(struct attachment *attachment, uint64_t timeout);
[[nodiscard]] int attachment_open_with_server(struct attachment *attachment, uint64_t timeout);
void attachment_close(struct attachment *attachment);

void attachment_handle_messages(struct attachment *attachment); /* when `socket` is readable */
void attachment_report_closed_output(struct attachment *attachment);

/* Whether the last broker held no data or state of this session, so that the server can be kept. */
bool attachment_is_intact(const struct attachment *attachment);
void attachment_mark_lost(const struct attachment *attachment); /* tells the next broker the opposite */
