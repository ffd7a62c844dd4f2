#include "broker/frontend/http/address.h"

#include <arpa/inet.h>

#include "common/error.h"

/* Returns the host of "host:port" or "[host]:port", and leaves the port in `authority`. */
static struct span split_host(struct span *authority) {
        if (!span_starts_with(*authority, SPAN("[")))
                return span_trim(span_split(authority, ':'));

        *authority = span_skip(*authority, 1);
        struct span host = span_trim(span_split(authority, ']'));
        return span_trim(span_split(authority, ':')).size == 0 ? host : SPAN_NONE;
}

static bool parse_host(union address *address, struct span host) {
        char text[INET6_ADDRSTRLEN];

        if (span_equal_ignore_case(host, SPAN("localhost")))
                host = SPAN("127.0.0.1");
        if (host.size >= sizeof(text))
                return false;
        memcpy(text, host.data, host.size);
        text[host.size] = '\0';

        bool is_v6 = strchr(text, ':');
        *address = (union address){ .v6.sin6_family = is_v6 ? AF_INET6 : AF_INET };
        return inet_pton(address->any.sa_family, text,
                         is_v6 ? (void *)&address->v6.sin6_addr : (void *)&address->v4.sin_addr) == 1;
}

int address_parse(union address *address, const char *text, struct buffer *error_message) {
        struct span port = span_from_string(text);
        struct span host = split_host(&port);
        unsigned long number = strtoul(port.data, nullptr, 10);

        if (!parse_host(address, host) || port.size == 0 || strspn(port.data, "0123456789") != port.size ||
            number > UINT16_MAX)
                return error_format(error_message, -EINVAL,
                                    "--listen %s: expected an IP address and a port, such as 127.0.0.1:8080",
                                    text);
        address->v4.sin_port = htons((uint16_t)number); /* sin6_port has the same offset */
        return 0;
}

bool address_is_loopback(const union address *address) {
        if (address->any.sa_family == AF_INET6)
                return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
        return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

void address_append(const union address *address, struct buffer *out) {
        char text[INET6_ADDRSTRLEN];

        if (address->any.sa_family == AF_INET6)
                buffer_printf(out, "[%s]", inet_ntop(AF_INET6, &address->v6.sin6_addr, text, sizeof(text)));
        else
                buffer_printf(out, "%s", inet_ntop(AF_INET, &address->v4.sin_addr, text, sizeof(text)));
        buffer_printf(out, ":%u", ntohs(address->v4.sin_port));
}

/* Returns the "host:port" of "scheme://host:port", which may end in a slash, or else an empty span. */
static struct span get_origin_authority(struct span origin) {
        if (span_trim(span_split(&origin, ':')).size == 0 || !span_starts_with(origin, SPAN("//")))
                return SPAN_NONE;
        origin = span_skip(origin, 2);

        struct span authority = span_trim(span_split(&origin, '/'));
        return origin.size == 0 ? authority : SPAN_NONE;
}

int address_check_allowed(const struct string_list *hosts, const struct string_list *origins,
                          struct buffer *error_message) {
        for (char **host = hosts->items; host && *host; host++)
                if (!**host || strpbrk(*host, "/*, "))
                        return error_format(
                                error_message, -EINVAL,
                                "--allow-host %s: expected one host name, such as mcp.example.com", *host);
        for (char **origin = origins->items; origin && *origin; origin++)
                if (get_origin_authority(span_from_string(*origin)).size == 0 || strpbrk(*origin, "*, "))
                        return error_format(
                                error_message, -EINVAL,
                                "--allow-origin %s: expected one origin, such as https://example.com",
                                *origin);
        return 0;
}

bool address_allows_host(const struct string_list *hosts, struct span host) {
        struct span name = split_host(&host);
        union address address;

        for (size_t i = 0; i < hosts->count; i++) {
                struct span allowed = span_from_string(hosts->items[i]);

                if (span_equal_ignore_case(split_host(&allowed), name))
                        return true;
        }
        return parse_host(&address, name);
}

bool address_lists_origin(const struct string_list *origins, struct span origin) {
        for (size_t i = 0; i < origins->count; i++) {
                struct span allowed = span_from_string(origins->items[i]);

                allowed.size -= span_equal(span_get_suffix(allowed, 1), SPAN("/"));
                if (span_equal_ignore_case(allowed, origin))
                        return true;
        }
        return false;
}

bool address_origin_is_loopback(struct span origin) {
        struct span authority = get_origin_authority(origin);
        union address address;

        return parse_host(&address, split_host(&authority)) && address_is_loopback(&address);
}
