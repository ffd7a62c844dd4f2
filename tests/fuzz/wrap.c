/* A wrapped file can be read, wrapping it again changes nothing, and unwrapping restores every byte. */

#include "client/cli/wrap/rewrite.h"
#include "tests/fuzz/fuzz.h"

#define SHIM "/opt/my \"tools\"/mcpool"

/* Returns the number of servers that were already wrapped, or -1 if the file is rejected. */
static ssize_t rewrite_text(const char *name, struct span text, const char *shim, struct buffer *out) {
        CLEANUP(document_deinit) struct document document = {};
        CLEANUP(rewrite_deinit) struct rewrite rewrite = { .shim = shim };
        SCRATCH error_message = {};
        SCRATCH diff = {};

        if (document_parse(&document, name, text, &error_message) < 0 ||
            rewrite_plan(&rewrite, &document, &error_message) < 0)
                return -1;
        patch_apply(&rewrite.patch, out);
        patch_format_diff(&rewrite.patch, rewrite.redacted_source.data, &diff);
        INVARIANT(!contains_text(buffer_to_span(&diff), "\033") &&
                  contains_text(buffer_to_span(&diff), "\n@@") == !!rewrite.changed_count);
        return (ssize_t)rewrite.wrapped_count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
        struct span text = make_input_span(data, size);
        const char *name = choose_file_name(text);
        SCRATCH wrapped = {};
        SCRATCH rewrapped = {};
        SCRATCH restored = {};
        SCRATCH restored_again = {};
        ssize_t wrapped_count = rewrite_text(name, text, SHIM, &wrapped);

        if (wrapped_count < 0)
                return 0;
        INVARIANT(rewrite_text(name, buffer_to_span(&wrapped), SHIM, &rewrapped) >= wrapped_count);
        INVARIANT(buffers_equal(&wrapped, &rewrapped));
        INVARIANT(rewrite_text(name, buffer_to_span(&wrapped), nullptr, &restored) >= 0);
        if (wrapped_count == 0)
                INVARIANT(span_equal(buffer_to_span(&restored), text));
        else
                INVARIANT(rewrite_text(name, buffer_to_span(&restored), nullptr, &restored_again) >= 0);
        return 0;
}
