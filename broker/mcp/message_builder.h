#pragma once

#include "broker/mcp/splice.h"

/* A message that the broker writes or has stored, parsed and ready to send. */
struct built_message {
        struct buffer text;
        struct message message;
        struct splice splice;
};

#define AUTO_MESSAGE(name) CLEANUP(built_message_deinit) struct built_message name = {}

void built_message_deinit(struct built_message *built);

/* Each of the following fills an empty `built`. It returns its splice, or nullptr if an allocation failed. */
[[nodiscard]] struct splice *message_format_error(struct built_message *built, struct span id,
                                                  enum error_code code, const char *error_message);

/* In a variadic function: formats its `format` parameter and the arguments that follow it. */
#define MESSAGE_FORMAT_ARGUMENTS(built, format)                                                              \
        ({                                                                                                   \
                va_list arguments_;                                                                          \
                va_start(arguments_);                                                                        \
                buffer_vprintf(&(built)->text, format, arguments_);                                          \
                va_end(arguments_);                                                                          \
                message_wrap_text(built, buffer_to_span(&(built)->text));                                    \
        })

/* Parses `text`, which was valid when it was stored, without copying it. */
struct splice *message_wrap_text(struct built_message *built, struct span text);
