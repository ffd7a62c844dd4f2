#include "broker/teardown/packed_queue.h"

#include "broker/base/pages.h"

/* The chunk size grows with the entry count, so that a short queue is small. Large chunks are mapped: memory
 * that one thread frees is not reused by malloc() in another, so moving entries would double the usage. */
constexpr size_t MAPPED_CHUNK_BYTES = 128 * KIB;
constexpr size_t MAX_HEAP_CHUNK_BYTES = 16 * KIB;

struct packed_chunk {
        STAILQ_ENTRY(packed_chunk) link;
        size_t start, end; /* offsets of the queued entries */
        size_t capacity;
        char bytes[] __attribute__((counted_by(capacity)));
};

static struct packed_chunk *allocate_chunk(size_t capacity) {
        bool is_mapped = capacity > MAX_HEAP_CHUNK_BYTES;
        struct packed_chunk *chunk =
                is_mapped ? pages_map(MAPPED_CHUNK_BYTES) : malloc(sizeof(*chunk) + capacity);

        if (chunk)
                *chunk = (struct packed_chunk){ .capacity = is_mapped ? MAPPED_CHUNK_BYTES - sizeof(*chunk)
                                                                      : capacity };
        return chunk;
}

void packed_queue_init(struct packed_queue *queue, size_t header_size) {
        *queue = (struct packed_queue){ .header_size = header_size };
        STAILQ_INIT(&queue->chunks);
}

void packed_queue_deinit(struct packed_queue *queue) {
        while (queue->count)
                packed_queue_pop(queue);
}

static size_t get_entry_size(const struct packed_queue *queue, size_t id_size) {
        return sizeof(uint16_t) + queue->header_size + id_size;
}

static struct span get_entry_id(const struct packed_queue *queue, const char *entry) {
        uint16_t size;

        memcpy(&size, entry, sizeof(size));
        return (struct span){ entry + get_entry_size(queue, 0), size };
}

int packed_queue_push(struct packed_queue *queue, const void *header, struct span id) {
        struct packed_chunk *chunk = queue->last;
        size_t size = get_entry_size(queue, id.size);

        if (id.size > UINT16_MAX)
                return -E2BIG;
        if (!chunk || chunk->capacity - chunk->end < size) {
                chunk = allocate_chunk(size * (queue->count + 1));
                if (!chunk)
                        return -ENOMEM;
                STAILQ_INSERT_TAIL(&queue->chunks, chunk, link);
                queue->last = chunk;
        }

        char *cursor = mempcpy(chunk->bytes + chunk->end, &(uint16_t){ (uint16_t)id.size }, sizeof(uint16_t));
        cursor = mempcpy(cursor, header, queue->header_size);
        memcpy(cursor, id.data, id.size);
        chunk->end += size;
        queue->count++;
        return 0;
}

void packed_queue_concat(struct packed_queue *queue, struct packed_queue *source) {
        if (!source->count)
                return;
        STAILQ_CONCAT(&queue->chunks, &source->chunks);
        queue->last = source->last;
        queue->count += source->count;
        packed_queue_init(source, source->header_size);
}

struct span packed_queue_peek(const struct packed_queue *queue, void *header) {
        const struct packed_chunk *chunk = STAILQ_FIRST(&queue->chunks);

        memcpy(header, chunk->bytes + chunk->start + sizeof(uint16_t), queue->header_size);
        return get_entry_id(queue, chunk->bytes + chunk->start);
}

void packed_queue_pop(struct packed_queue *queue) {
        struct packed_chunk *chunk = STAILQ_FIRST(&queue->chunks);

        chunk->start += get_entry_size(queue, get_entry_id(queue, chunk->bytes + chunk->start).size);
        if (--queue->count == 0)
                queue->last = nullptr;
        if (chunk->start < chunk->end)
                return;
        STAILQ_REMOVE_HEAD(&queue->chunks, link);
        if (chunk->capacity > MAX_HEAP_CHUNK_BYTES)
                munmap(chunk, MAPPED_CHUNK_BYTES);
        else
                free(chunk);
}

void packed_queue_visit(const struct packed_queue *queue, packed_queue_visitor *visit, void *context) {
        const struct packed_chunk *chunk;

        STAILQ_FOREACH(chunk, &queue->chunks, link) {
                for (const char *entry = chunk->bytes + chunk->start; entry < chunk->bytes + chunk->end;) {
                        struct span id = get_entry_id(queue, entry);

                        visit(context, entry + sizeof(uint16_t), id);
                        entry = id.data + id.size;
                }
        }
}
