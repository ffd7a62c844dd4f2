#pragma once

#include "common/span.h"

/* An owned list of strings. A zeroed struct is empty; otherwise `items` ends in nullptr, for execve(). */
struct string_list {
        char **items;
        size_t count;
};

void string_list_deinit(struct string_list *list);

/* These return 0 or -ENOMEM. `items` may be nullptr. */
[[nodiscard]] int string_list_add(struct string_list *list, struct span text);
[[nodiscard]] int string_list_add_all(struct string_list *list, char *const *items);
void string_list_remove(struct string_list *list, struct span text);
void string_list_remove_at(struct string_list *list, size_t index);
bool string_list_contains(const struct string_list *list, struct span text);

/* For lists of NAME=VALUE. Setting a `value` of nullptr removes the variable. */
const char *string_list_get_variable(const struct string_list *list, const char *name);
[[nodiscard]] int string_list_set_variable(struct string_list *list, const char *name, const char *value);
