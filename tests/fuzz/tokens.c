/* A token file is rejected with an error message, or authenticates KNOWN_TOKEN and no absent token. */

#include "broker/frontend/http/tokens.h"

#include <sys/mman.h>

#include "tests/fuzz/fuzz.h"

#define KNOWN_TOKEN "added-by-the-fuzzer"

static int load_tokens(struct tokens **out, struct span text, struct buffer *error_message) {
        CLEANUP(fd_closep) int fd = memfd_create("tokens", MFD_CLOEXEC);
        char path[32];

        INVARIANT(fd >= 0 && write(fd, text.data, text.size) == (ssize_t)text.size);
        snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
        return tokens_new(out, path, error_message);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
        SCRATCH file = {};
        SCRATCH error_message = {};
        struct tokens *tokens;

        buffer_append(&file, make_input_span(data, size));
        buffer_append(&file, SPAN("\n" KNOWN_TOKEN " tenant"));
        if (load_tokens(&tokens, buffer_to_span(&file), &error_message) < 0) {
                INVARIANT(error_message.size > 0 &&
                          !contains_text(buffer_to_span(&error_message), KNOWN_TOKEN));
                return 0;
        }

        const struct token *token = tokens_authenticate(tokens, SPAN("Bearer " KNOWN_TOKEN));
        INVARIANT(token && strcmp(token->tenant, "tenant") == 0);
        INVARIANT(!tokens_authenticate(tokens, SPAN("Bearer ")));
        INVARIANT(!tokens_authenticate(tokens, SPAN("Bearer absent")) ||
                  contains_text(buffer_to_span(&file), "absent"));
        tokens_authenticate(tokens, make_input_span(data, size));
        tokens_free(tokens);
        return 0;
}
