#pragma once

#include "broker/base/loop.h"
#include "broker/key/key.h"

/* Runs a key's --header-command and caches the headers that it prints. A refresh token may be valid only
 * once, so all transfers, on any thread, wait for a single run and share its output. */

struct credentials {
        struct buffer lines; /* in the format of header_lines.h */
        uint64_t generation; /* identifies the run that printed `lines` */
        struct credentials_waiter *waiter;
        void (*on_ready)(struct credentials *credentials, const char *error_message); /* nullptr on success */
};

constexpr int CREDENTIALS_E_PENDING = 1; /* `on_ready` will run later; credentials_deinit() cancels that */

/* Sets `lines`, from a newer run than `generation` if `force_refresh`. Returns 0, E_PENDING or -errno. */
[[nodiscard]] int credentials_get(struct credentials *credentials, struct loop *loop, struct key *key,
                                  bool force_refresh);
void credentials_deinit(struct credentials *credentials);

/* Parses "Name: value" lines, a JSON object of headers, or a bearer token. Returns an error or nullptr. */
[[nodiscard]] const char *credentials_parse(struct span output, struct buffer *lines);
