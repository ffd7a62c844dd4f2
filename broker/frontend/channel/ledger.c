#include "broker/frontend/channel/ledger.h"

#include <sys/mman.h>

constexpr uint32_t LEDGER_VERSION = 1;
constexpr uint32_t INITIAL_BLOCK_COUNT = 64;
constexpr uint32_t MAX_BLOCK_COUNT = 131072;
constexpr size_t BLOCK_TEXT_BYTES = 48;

struct ledger_header {
        uint32_t version;
        uint32_t has_partial_write;
        uint64_t cursor;      /* of the line buffer */
        uint32_t block_count; /* the highest index that can be in use */
        uint32_t log_level;
        uint32_t flags; /* enum ledger_flag */
        uint32_t handshake_size;
        char handshake[LIMIT_HANDSHAKE_BYTES];
};

struct ledger_block {
        uint64_t cursor;       /* the line buffer's cursor at the request's line */
        uint32_t next;         /* the continuation of a long id, or the next free block */
        uint16_t id_size;      /* nonzero only in the first block of a complete entry */
        uint16_t reports_loss; /* an error response to this request reports the loss of state */
        char text[BLOCK_TEXT_BYTES];
};

/* The file holds the header, the blocks and the line buffer, in this order. */
constexpr size_t HEADER_BYTES = 256 * KIB;
constexpr size_t INPUT_OFFSET = HEADER_BYTES + MAX_BLOCK_COUNT * sizeof(struct ledger_block);

static_assert(sizeof(struct ledger_header) <= HEADER_BYTES && sizeof(struct ledger_block) == 64 &&
                      offsetof(struct ledger_header, flags) == SHIM_LEDGER_FLAGS_OFFSET,
              "ledger layout changed");

static size_t get_blocks_size(uint32_t count) {
        return count * sizeof(struct ledger_block);
}

static int resize_blocks(struct ledger *ledger, uint32_t capacity) {
        void *blocks = capacity <= MAX_BLOCK_COUNT ? mremap(ledger->blocks, get_blocks_size(ledger->capacity),
                                                            get_blocks_size(capacity), MREMAP_MAYMOVE)
                                                   : MAP_FAILED;

        if (blocks == MAP_FAILED)
                return -ENOMEM;
        ledger->blocks = blocks;
        ledger->capacity = capacity;
        return 0;
}

static void *map_range(int fd, size_t offset, size_t size) {
        void *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);

        return address == MAP_FAILED ? nullptr : address;
}

int ledger_open(struct ledger *ledger, int fd, struct stream *stream) {
        /* The seal prevents the shim from truncating the file, which would raise SIGBUS in the broker. */
        if (ftruncate(fd, INPUT_OFFSET + LINE_BUFFER_MAX_BYTES) < 0 ||
            fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) < 0)
                return -errno;
        ledger->header = map_range(fd, 0, HEADER_BYTES);
        ledger->blocks = map_range(fd, HEADER_BYTES, get_blocks_size(INITIAL_BLOCK_COUNT));
        ledger->capacity = INITIAL_BLOCK_COUNT;
        if (!ledger->header || !ledger->blocks)
                return -ENOMEM;

        struct ledger_header *header = ledger->header;
        ledger->has_previous_state = header->version != 0;
        if (ledger->has_previous_state &&
            (header->version != LEDGER_VERSION || header->handshake_size > LIMIT_HANDSHAKE_BYTES))
                return -EPROTO;
        header->version = LEDGER_VERSION;
        while (header->block_count >= ledger->capacity)
                if (resize_blocks(ledger, 2 * ledger->capacity) < 0)
                        return -ENOMEM;
        stream_set_partial_write_flag(stream, &header->has_partial_write);
        return line_buffer_init_durable(&stream->line_buffer, fd, INPUT_OFFSET, &header->cursor,
                                        ledger->has_previous_state);
}

void ledger_deinit(struct ledger *ledger) {
        if (ledger->header)
                munmap(ledger->header, HEADER_BYTES);
        if (ledger->blocks)
                munmap(ledger->blocks, get_blocks_size(ledger->capacity));
        *ledger = (struct ledger){};
}

/* Returns 0 if the ledger is full. */
static uint32_t allocate_block(struct ledger *ledger) {
        uint32_t index = ledger->free_block;

        if (index) {
                ledger->free_block = ledger->blocks[index].next;
                return index;
        }
        if (ledger->header->block_count + 1 >= ledger->capacity &&
            resize_blocks(ledger, 2 * ledger->capacity) < 0)
                return 0;
        return ++ledger->header->block_count;
}

static void free_chain(struct ledger *ledger, uint32_t index) {
        while (index) {
                struct ledger_block *block = &ledger->blocks[index];
                uint32_t next = block->next;

                block->next = ledger->free_block;
                ledger->free_block = index;
                index = next;
        }
}

int ledger_add(struct ledger *ledger, struct span id, bool is_stateful, uint32_t *entry) {
        uint32_t first = 0;

        *entry = 0;
        if (!ledger->header)
                return 0;
        for (size_t remaining_count = (id.size + BLOCK_TEXT_BYTES - 1) / BLOCK_TEXT_BYTES;
             remaining_count > 0; remaining_count--) {
                struct span part = span_skip(id, (remaining_count - 1) * BLOCK_TEXT_BYTES);
                uint32_t index = allocate_block(ledger);

                if (!index) {
                        free_chain(ledger, first);
                        return -ENOMEM;
                }
                ledger->blocks[index].next = first;
                memcpy(ledger->blocks[index].text, part.data, MIN(part.size, BLOCK_TEXT_BYTES));
                first = index;
        }
        ledger->blocks[first].cursor = ledger->header->cursor;
        ledger->blocks[first].reports_loss = is_stateful;
        ck_pr_barrier();
        ck_pr_store_16(&ledger->blocks[first].id_size, (uint16_t)id.size);
        ledger->entry_count++;
        *entry = first;
        return 0;
}

/* The host may receive this response and ignore a later error, so that error cannot report a loss. */
void ledger_mark_answered(struct ledger *ledger, uint32_t entry) {
        if (entry)
                ck_pr_store_16(&ledger->blocks[entry].reports_loss, false);
}

void ledger_remove(struct ledger *ledger, uint32_t entry) {
        if (!entry)
                return;
        ck_pr_store_16(&ledger->blocks[entry].id_size, 0);
        ck_pr_barrier();
        free_chain(ledger, entry);
        if (--ledger->entry_count == 0)
                ledger->free_block = ledger->header->block_count = 0;
}

void ledger_trim(struct ledger *ledger) {
        if (!ledger->header || ledger->entry_count > 0 || ledger->header->block_count > 0)
                return;
        madvise(ledger->blocks, get_blocks_size(ledger->capacity), MADV_REMOVE);
        resize_blocks(ledger, INITIAL_BLOCK_COUNT);
}

/* Only SIGKILL can separate this store from its neighbours, so compiler barriers suffice. */
void ledger_set_flag(struct ledger *ledger, enum ledger_flag flag, bool is_set) {
        struct ledger_header *header = ledger->header;

        ck_pr_barrier();
        if (header)
                ck_pr_store_32(&header->flags, is_set ? header->flags | flag : header->flags & ~flag);
        ck_pr_barrier();
}

bool ledger_has_flag(const struct ledger *ledger, enum ledger_flag flag) {
        return ledger->header && (ledger->header->flags & flag);
}

void ledger_write_state(struct ledger *ledger, const struct lease_recovery_state *state) {
        struct ledger_header *header = ledger->header;

        if (!header)
                return;
        header->log_level = (uint32_t)state->log_level;
        ledger_set_flag(ledger, LEDGER_HOLDS_STATE, state->is_stateful);
        ledger_set_flag(ledger, LEDGER_OPAQUE, state->is_opaque);
        if (header->handshake_size == 0 && state->handshake.size > 0) {
                memcpy(header->handshake, state->handshake.data, state->handshake.size);
                ck_pr_barrier();
                ck_pr_store_32(&header->handshake_size, (uint32_t)state->handshake.size);
        }
}

static struct span read_id(const struct ledger *ledger, uint32_t index, char id[LIMIT_ID_BYTES]) {
        size_t size = MIN(ledger->blocks[index].id_size, LIMIT_ID_BYTES);

        for (size_t offset = 0; offset < size; offset += BLOCK_TEXT_BYTES) {
                memcpy(id + offset, ledger->blocks[index].text, MIN(size - offset, BLOCK_TEXT_BYTES));
                index = MIN(ledger->blocks[index].next, ledger->header->block_count);
        }
        return (struct span){ id, size };
}

void ledger_read_state(const struct ledger *ledger, struct lease_recovery_state *state) {
        const struct ledger_header *header = ledger->header;

        *state = (struct lease_recovery_state){ .handshake = { header->handshake, header->handshake_size },
                                                .log_level = (int)header->log_level,
                                                .is_stateful = ledger_has_flag(ledger, LEDGER_HOLDS_STATE),
                                                .is_opaque = ledger_has_flag(ledger, LEDGER_OPAQUE) };
}

bool ledger_iterate_requests(struct ledger *ledger, ledger_callback *callback, void *context) {
        struct ledger_header *header = ledger->header;
        bool has_stateful_request = false;
        char id[LIMIT_ID_BYTES];

        /* Counts all entries first, since the callback may remove its entry. */
        for (uint32_t i = 1; i <= header->block_count; i++) {
                struct ledger_block *block = &ledger->blocks[i];

                /* Its line was not consumed, so no server has seen it, and it will be parsed again. */
                if (block->id_size && block->cursor == header->cursor)
                        block->id_size = 0;
                ledger->entry_count += block->id_size > 0;
        }
        for (uint32_t i = 1; i <= header->block_count; i++) {
                const struct ledger_block *block = &ledger->blocks[i];

                if (!block->id_size)
                        continue;
                has_stateful_request |= block->reports_loss;
                callback(context, i, read_id(ledger, i, id), block->reports_loss);
        }
        return has_stateful_request;
}
