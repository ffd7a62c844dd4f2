#pragma once

#include "broker/key/key.h"
#include "common/message.h"
#include "common/segment.h"

/* A client's response to roots/list. */
struct roots {
        enum roots_state : uint8_t {
                ROOTS_NONE, /* the client has no roots capability */
                ROOTS_UNKNOWN,
                ROOTS_REQUESTED,
                ROOTS_KNOWN,
        } state;
        struct digest digest;
        struct buffer response_json; /* "result":... or "error":...; empty if the client did not respond */
};

/* What a client has declared, and so what a session was initialized with. It decides which match. */
struct profile {
        enum era era;
        bool has_roots;
        bool accepts_server_requests;      /* sampling or elicitation */
        struct digest capabilities_digest; /* of the protocol version and the capabilities */
        struct digest params_digest;       /* of all initialize parameters */
        struct roots roots;
};

void profile_deinit(struct profile *profile);
[[nodiscard]] bool profile_parse_initialize(struct profile *profile, struct span request);
void profile_set_era(struct profile *profile, enum era era); /* for a client without an initialize request */
void profile_copy(struct profile *profile, const struct profile *source); /* all but the roots themselves */

void roots_set_response(struct roots *roots, const struct message *response); /* nullptr: there was none */
[[nodiscard]] bool roots_copy(struct roots *roots, const struct roots *source);

static inline void roots_set_state(struct roots *roots, enum roots_state state) {
        roots->state = state;
}

static inline bool roots_are_resolved(const struct roots *roots) {
        return roots->state == ROOTS_NONE || roots->state == ROOTS_KNOWN;
}

static inline bool roots_equal(const struct roots *a, const struct roots *b) {
        return a->state == b->state && digest_equal(&a->digest, &b->digest);
}
