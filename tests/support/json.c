#include "tests/support/json.h"

#include "common/protocol.h"
#include "tests/support/assertions.h"

json_object *parse_json(const char *text) {
        json_tokener *tokener = json_tokener_new_ex(2 * LIMIT_NESTING);
        json_object *value;

        CHECK_SYSCALL(tokener);
        json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
        value = json_tokener_parse_ex(tokener, text, (int)strlen(text) + 1);
        json_tokener_free(tokener);
        if (!value)
                fail_test("invalid JSON: %s", text);
        if (!json_object_is_type(value,
                                 json_type_double)) /* json-c stores a double's text in its user data */
                json_object_set_userdata(value, track_allocation(strdup(text)), nullptr);
        return track_allocation(value);
}

const char *get_json_source(json_object *value) {
        const char *source = json_object_get_userdata(value);
        int flags = JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE;

        return source ? source : track_allocation(strdup(json_object_to_json_string_ext(value, flags)));
}

bool has_json_value(json_object *value, const char *pointer) {
        return json_pointer_get(value, pointer, nullptr) == 0;
}

json_object *get_json_value(json_object *value, const char *pointer) {
        json_object *found;

        if (json_pointer_get(value, pointer, &found) < 0)
                fail_test("no value at %s in %s", pointer, get_json_source(value));
        return found;
}

static json_object *get_typed_value(json_object *value, const char *pointer, json_type type) {
        json_object *found = get_json_value(value, pointer);

        if (!json_object_is_type(found, type))
                fail_test("%s is not of type %s in %s", pointer, json_type_to_name(type),
                          get_json_source(value));
        return found;
}

const char *get_json_string(json_object *value, const char *pointer) {
        json_object *found = get_json_value(value, pointer);

        return json_object_is_type(found, json_type_string) ? json_object_get_string(found)
                                                            : get_json_source(found);
}

int64_t get_json_integer(json_object *value, const char *pointer) {
        return json_object_get_int64(get_typed_value(value, pointer, json_type_int));
}

size_t get_array_length(json_object *value, const char *pointer) {
        return json_object_array_length(get_typed_value(value, pointer, json_type_array));
}

const char *get_response_text(json_object *response) {
        return get_json_string(response, "/result/content/0/text");
}

int get_response_number(json_object *response) {
        const char *text = get_response_text(response);
        char *end;
        long number = strtol(text, &end, 10);

        if (end == text || *end)
                fail_test("the result text is not a number: %s", get_json_source(response));
        return (int)number;
}

int get_error_code(json_object *response) {
        return (int)get_json_integer(response, "/error/code");
}

const char *get_error_message(json_object *response) {
        return get_json_string(response, "/error/message");
}
