#include "client/cli/monitor/table.h"

#include <wchar.h>

#include "common/utf8.h"

constexpr size_t COLUMN_GAP = 2;
constexpr size_t FIRST_COLUMN_MIN_WIDTH = 12;

struct table_row {
        uint64_t sort_key;
        size_t first_cell; /* an offset into the cells */
};

struct span truncate_to_width(struct span text, size_t max_width, size_t *width) {
        size_t offset = 0;

        *width = 0;
        while (offset < text.size) {
                size_t size =
                        MAX(utf8_sequence_size((const uint8_t *)text.data + offset, text.size - offset), 1);
                mbstate_t state = {};
                wchar_t character;
                bool is_valid = mbrtowc(&character, text.data + offset, size, &state) == size;
                int columns = is_valid && wcwidth(character) >= 0 ? wcwidth(character) : 1;

                if ((size_t)columns > max_width - *width)
                        break;
                *width += (size_t)columns;
                offset += size;
        }
        return (struct span){ text.data, offset };
}

static size_t get_text_width(const char *text) {
        size_t width;

        truncate_to_width(span_from_string(text), SIZE_MAX, &width);
        return width;
}

void table_init(struct table *table, const struct column *columns, size_t column_count) {
        const char *headings[TABLE_MAX_COLUMNS] = {};

        INVARIANT(column_count <= TABLE_MAX_COLUMNS);
        *table = (struct table){ .columns = columns, .column_count = column_count };
        for (size_t i = 0; i < column_count; i++)
                headings[i] = columns[i].heading;
        table_add_row(table, 0, headings);
}

void table_deinit(struct table *table) {
        buffer_deinit(&table->cells);
        buffer_deinit(&table->rows);
}

void table_add_row(struct table *table, uint64_t sort_key, const char *const *cells) {
        struct table_row row = { sort_key, table->cells.size };

        buffer_append(&table->rows, (struct span){ (const char *)&row, sizeof(row) });
        table->cells.failed |= table->rows.failed;
        for (size_t i = 0; i < table->column_count; i++) {
                buffer_append_printable(&table->cells, span_from_string(cells[i]));
                buffer_append(&table->cells, SPAN("\0"));
        }
}

static int compare_rows(const void *left, const void *right) {
        const struct table_row *a = left, *b = right;

        if (a->sort_key != b->sort_key)
                return a->sort_key < b->sort_key ? -1 : 1;
        return a->first_cell < b->first_cell ? -1 : 1;
}

/* In `widths`, 0 marks an omitted column. */
static void measure_columns(const struct table *table, const struct table_row *rows, size_t row_count,
                            size_t *widths) {
        for (size_t row = 1; row < row_count; row++) {
                const char *cell = table->cells.data + rows[row].first_cell;

                for (size_t i = 0; i < table->column_count; i++, cell += strlen(cell) + 1)
                        widths[i] = MAX(widths[i], get_text_width(cell));
        }
        for (size_t i = 0; i < table->column_count; i++)
                if (widths[i] > 0 || !table->columns[i].is_optional)
                        widths[i] = MAX(widths[i], strlen(table->columns[i].heading));
}

static size_t get_excess_width(const struct table *table, const size_t *widths, size_t max_width) {
        size_t total = widths[0];

        for (size_t i = 1; i < table->column_count; i++)
                total += widths[i] ? COLUMN_GAP + widths[i] : 0;
        return total - MIN(total, max_width);
}

static void shrink_first_column(const struct table *table, size_t *widths, size_t max_width,
                                size_t min_width) {
        if (widths[0] > min_width)
                widths[0] -= MIN(get_excess_width(table, widths, max_width), widths[0] - min_width);
}

static void fit_columns(const struct table *table, size_t *widths, size_t max_width) {
        size_t full_width = widths[0];

        shrink_first_column(table, widths, max_width, MAX(max_width / 4, FIRST_COLUMN_MIN_WIDTH));
        for (unsigned priority = TABLE_MAX_COLUMNS; priority > 0; priority--)
                for (size_t i = 1; i < table->column_count; i++)
                        if (table->columns[i].drop_priority == priority &&
                            get_excess_width(table, widths, max_width))
                                widths[i] = 0;
        widths[0] = full_width;
        shrink_first_column(table, widths, max_width, strlen(table->columns[0].heading));
}

static void render_row(const struct table *table, const char *cell, const size_t *widths,
                       struct buffer *out) {
        size_t pending_spaces = 0;

        for (size_t i = 0; i < table->column_count; i++, cell += strlen(cell) + 1) {
                if (widths[i] == 0)
                        continue;

                bool is_truncated = get_text_width(cell) > widths[i];
                size_t width, max_width = widths[i] - is_truncated;
                struct span text = truncate_to_width(span_from_string(cell), max_width, &width);
                size_t padding = max_width - width;

                pending_spaces += table->columns[i].is_number ? padding : 0;
                if (text.size) {
                        buffer_printf(out, "%*s%.*s%s", (int)pending_spaces, "", SPAN_ARGS(text),
                                      is_truncated ? "~" : "");
                        pending_spaces = 0;
                }
                pending_spaces += COLUMN_GAP + (table->columns[i].is_number ? 0 : padding);
        }
        buffer_append(out, SPAN("\n"));
}

void table_render(struct table *table, size_t max_width, struct buffer *out) {
        struct table_row *rows = (void *)table->rows.data;
        size_t row_count = table->rows.size / sizeof(*rows);
        size_t widths[TABLE_MAX_COLUMNS] = {};

        out->failed |= table->cells.failed;
        if (out->failed || row_count <= 1)
                return;
        qsort(rows + 1, row_count - 1, sizeof(*rows), compare_rows);
        measure_columns(table, rows, row_count, widths);
        fit_columns(table, widths, max_width);
        for (size_t row = 0; row < row_count; row++)
                render_row(table, table->cells.data + rows[row].first_cell, widths, out);
}
