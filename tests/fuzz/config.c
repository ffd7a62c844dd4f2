/* A config file yields specs, or an error with a line number. The input is also parsed as a .env file. */

#include "broker/config/entry.h"
#include "broker/config/variables.h"
#include "tests/fuzz/fuzz.h"

static int load_server(const struct host_server *server, void *context, struct buffer *error_message) {
        CLEANUP(spec_freep) struct spec *spec = nullptr;

        /* These two keys would access the file system. */
        if (node_get(server->entry, "envFile") || node_get(server->entry, "cwd"))
                return 0;

        int r = entry_to_spec(context, server, &spec, error_message);
        INVARIANT(r == 0 ? !spec->url != !spec->arguments.count
                         : contains_text(buffer_to_span(error_message), ": line "));
        return MIN(r, 0);
}

static void read_as_config(struct span text) {
        static char directory[] = "/project", home[] = "HOME=/home/user", token[] = "TOKEN=x",
                    empty[] = "EMPTY=";
        static char *variables[] = { home, token, empty, nullptr };
        struct spec base = { .directory = directory,
                             .environment = { variables, ARRAY_SIZE(variables) - 1 } };
        struct entry_context context = { &base, "/socket", directory };
        CLEANUP(document_deinit) struct document document = {};
        SCRATCH error_message = {};

        options_init(&base.options);
        int r = document_parse(&document, choose_file_name(text), text, &error_message);
        if (r == 0)
                r = host_file_visit(&document, load_server, &context, &error_message);
        INVARIANT(r == 0 || contains_text(buffer_to_span(&error_message), ": line "));
        INVARIANT(!contains_text(buffer_to_span(&error_message), "\033") &&
                  !contains_text(buffer_to_span(&error_message), "\n"));
}

static void read_as_variables(struct span text) {
        CLEANUP(string_list_deinit) struct string_list environment = {};
        SCRATCH terminated = {};
        SCRATCH error_message = {};

        buffer_append(&terminated, text);
        int r = variables_parse_file(&environment, ".env", buffer_to_string(&terminated), &error_message);
        INVARIANT(r == 0 || contains_text(buffer_to_span(&error_message), ": line "));
        for (size_t i = 0; i < environment.count; i++)
                INVARIANT(strchr(environment.items[i], '=') > environment.items[i]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
        read_as_config(make_input_span(data, size));
        read_as_variables(make_input_span(data, size));
        return 0;
}
