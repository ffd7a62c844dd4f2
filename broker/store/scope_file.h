#pragma once

#include "broker/key/key.h"
#include "common/endpoint.h"
#include "common/segment.h"

/* A memory-mapped hash table of the scopes whose session has or had client state, stored as digests. With it,
 * a session loss is reported at the scope's next use, however late, even by another broker. Thread-safe. */
struct scope_file;

struct scope_id {
        uint8_t name[16];
        uint8_t key[16];
};

struct scope_id scope_id_compute(const struct digest *identity, const char *name);

/* Scopes that the previous broker left live count as lost, with the reason CLOSE_SHUTDOWN. */
[[nodiscard]] int scope_file_open(struct scope_file **out, const struct endpoint *endpoint,
                                  struct buffer *error_message);
struct scope_file *scope_file_free(struct scope_file *file);

/* Main thread only. If the file was removed or replaced, merges all entries into the one at its path. */
int scope_file_reopen(struct scope_file *file, const struct endpoint *endpoint, struct buffer *error_message);

void scope_file_mark_live(struct scope_file *file, const struct scope_id *id);
void scope_file_mark_lost(struct scope_file *file, const struct scope_id *id, enum close_reason reason);
bool scope_file_is_lost(struct scope_file *file, const struct scope_id *id, enum close_reason *reason);
void scope_file_remove(struct scope_file *file, const struct scope_id *id);
unsigned scope_file_remove_by_name(struct scope_file *file, struct span name); /* returns the entry count */
