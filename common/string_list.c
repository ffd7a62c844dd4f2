#include "common/string_list.h"

#include "common/util.h"

constexpr int CAPACITY_STEP = 16;

void string_list_deinit(struct string_list *list) {
        for (size_t i = 0; i < list->count; i++)
                free(list->items[i]);
        free(list->items);
        *list = (struct string_list){};
}

/* Takes ownership of `item`, which is nullptr if its allocation failed. */
static int append_owned(struct string_list *list, char *item) {
        char **items = list->items;

        if (item && list->count % CAPACITY_STEP == 0)
                items = reallocarray(items, list->count + CAPACITY_STEP + 1, sizeof(*items));
        if (!item || !items) {
                free(item);
                return -ENOMEM;
        }
        list->items = items;
        items[list->count++] = item;
        items[list->count] = nullptr;
        return 0;
}

int string_list_add(struct string_list *list, struct span text) {
        return append_owned(list, strndup(text.size ? text.data : "", text.size));
}

int string_list_add_all(struct string_list *list, char *const *items) {
        int r = 0;

        for (; items && *items && r == 0; items++)
                r = string_list_add(list, span_from_string(*items));
        return r;
}

static size_t find_text(const struct string_list *list, struct span text) {
        size_t i = 0;

        while (i < list->count && !span_equal(span_from_string(list->items[i]), text))
                i++;
        return i;
}

void string_list_remove_at(struct string_list *list, size_t index) {
        free(list->items[index]);
        memmove(&list->items[index], &list->items[index + 1], (list->count - index) * sizeof(*list->items));
        list->count--;
}

void string_list_remove(struct string_list *list, struct span text) {
        size_t i = find_text(list, text);

        if (i < list->count)
                string_list_remove_at(list, i);
}

bool string_list_contains(const struct string_list *list, struct span text) {
        return find_text(list, text) < list->count;
}

static size_t find_variable(const struct string_list *list, const char *name) {
        size_t size = strlen(name), i = 0;

        while (i < list->count && (strncmp(list->items[i], name, size) != 0 || list->items[i][size] != '='))
                i++;
        return i;
}

const char *string_list_get_variable(const struct string_list *list, const char *name) {
        size_t i = find_variable(list, name);

        return i < list->count ? list->items[i] + strlen(name) + 1 : nullptr;
}

int string_list_set_variable(struct string_list *list, const char *name, const char *value) {
        char *item = nullptr;

        if (value && asprintf(&item, "%s=%s", name, value) < 0)
                return -ENOMEM;
        for (size_t i; (i = find_variable(list, name)) < list->count;)
                string_list_remove_at(list, i);
        return item ? append_owned(list, item) : 0;
}
