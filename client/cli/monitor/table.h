#pragma once

#include "common/buffer.h"

/* Formats aligned tables. Every cell is escaped to printable text, and measured in terminal columns. */

constexpr size_t TABLE_MAX_COLUMNS = 16;
constexpr size_t TABLE_ANY_WIDTH = SIZE_MAX;

/* Contains no pointers, because their relocations would dirty one page in each shim. */
struct column {
        char heading[12];
        bool is_number;        /* aligned to the right */
        uint8_t drop_priority; /* up to TABLE_MAX_COLUMNS; a narrow table omits the highest first, never 0 */
        bool is_optional;      /* omitted if it is empty in every row */
};

struct table {
        const struct column *columns;
        size_t column_count;
        struct buffer cells; /* NUL-terminated; `failed` covers the whole table */
        struct buffer rows;  /* of struct table_row */
};

void table_init(struct table *table, const struct column *columns, size_t column_count);
void table_deinit(struct table *table);

/* `cells` has one string per column. Rows are sorted by `sort_key`, then by insertion. */
void table_add_row(struct table *table, uint64_t sort_key, const char *const *cells);

/* Appends the header line and the rows, or nothing if there is no row. */
void table_render(struct table *table, size_t max_width, struct buffer *out);

/* Returns the longest prefix of printable `text` that fits in `max_width` columns, and sets its `*width`. */
struct span truncate_to_width(struct span text, size_t max_width, size_t *width);
