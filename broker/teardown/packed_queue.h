#pragma once

#include <sys/queue.h>

#include "common/span.h"
#include "common/util.h"

/* A FIFO queue, packed into chunks. An entry is a 16-bit size, a fixed-size header and a variable-size id. */
struct packed_queue {
        STAILQ_HEAD(, packed_chunk) chunks;
        struct packed_chunk *last;
        size_t header_size;
        size_t count;
};

void packed_queue_init(struct packed_queue *queue, size_t header_size);
void packed_queue_deinit(struct packed_queue *queue);

/* Returns 0, -ENOMEM or -E2BIG. */
[[nodiscard]] int packed_queue_push(struct packed_queue *queue, const void *header, struct span id);
void packed_queue_concat(struct packed_queue *queue, struct packed_queue *source); /* empties `source` */

/* These require a non-empty queue. The returned id is valid until its entry is popped. */
struct span packed_queue_peek(const struct packed_queue *queue, void *header);
void packed_queue_pop(struct packed_queue *queue);

/* Calls `visit` for each entry, oldest first. `header` is not aligned. */
typedef void packed_queue_visitor(void *context, const void *header, struct span id);
void packed_queue_visit(const struct packed_queue *queue, packed_queue_visitor *visit, void *context);
