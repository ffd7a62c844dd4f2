#pragma once

/* Parsing of JSON and lookups in it. The values that they return are valid until the test ends. */

#include <json-c/json.h>

json_object *parse_json(const char *text);
/* Returns the text that was passed to parse_json() or, for any other value, compact JSON. */
const char *get_json_source(json_object *value);

/* Lookups by JSON pointer, such as "/result/tools/0/name". The getters fail the test if there is no value. */
bool has_json_value(json_object *value, const char *pointer);
json_object *get_json_value(json_object *value, const char *pointer);
const char *get_json_string(json_object *value, const char *pointer); /* returns other types as JSON text */
int64_t get_json_integer(json_object *value, const char *pointer);
size_t get_array_length(json_object *value, const char *pointer);

/* Members of a JSON-RPC response. Each fails the test, and prints `response`, if the member is missing. */
const char *get_response_text(json_object *response); /* the text of a tool result's first content item */
int get_response_number(json_object *response);       /* the same, parsed as an integer */
int get_error_code(json_object *response);
const char *get_error_message(json_object *response);
