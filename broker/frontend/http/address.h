#pragma once

#include <netinet/in.h>

#include "common/buffer.h"
#include "common/string_list.h"

/* The listener's socket address, and the Host and Origin headers that it accepts. */
union address {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
};

/* These return 0, or -EINVAL with the reason appended to `error_message`. */
[[nodiscard]] int address_parse(union address *address, const char *text, struct buffer *error_message);
[[nodiscard]] int address_check_allowed(const struct string_list *hosts, const struct string_list *origins,
                                        struct buffer *error_message);

bool address_is_loopback(const union address *address);
void address_append(const union address *address, struct buffer *out);

/* DNS rebinding needs a name, so an IP address or localhost is always an allowed Host. */
bool address_allows_host(const struct string_list *hosts, struct span host);
bool address_lists_origin(const struct string_list *origins, struct span origin);
bool address_origin_is_loopback(struct span origin);

static inline bool span_equal_ignore_case(struct span a, struct span b) {
        return a.size == b.size && strncasecmp(a.data, b.data, a.size) == 0;
}
