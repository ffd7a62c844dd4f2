#pragma once

#include <ctype.h>

#include "common/buffer.h"

/* Builds and validates HTTP headers. A `lines` buffer holds a sequence of NUL-terminated "Name: value". */

static inline void header_append(struct buffer *lines, struct span name, struct span value) {
        buffer_append(lines, name);
        buffer_append(lines, SPAN(": "));
        buffer_append(lines, value);
        buffer_append(lines, SPAN("\0"));
}

static inline bool header_value_is_safe(struct span value) {
        for (size_t i = 0; i < value.size; i++)
                if (iscntrl((unsigned char)value.data[i]))
                        return false;
        return true;
}
