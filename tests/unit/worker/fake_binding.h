#pragma once

#include "tests/unit/worker/fixture.h"

/* A binding without a lease. It makes each new session ready at once, and records the events that it gets. */
struct fake_binding {
        struct binding binding;
        struct record_ref record_ref;
        struct binding_status status;
        struct deferred stop;
        unsigned update_count;
        enum error_code error_code; /* of the last failed wait or request */
        const char *error_message;
        const char *loss_message;
        const char *name;                /* of a named server */
        const struct spec *current_spec; /* what that name resolves to */
};

struct fake_binding *create_binding(const struct spec *spec, const char *name);
struct fake_binding *open_binding(const char *options); /* and waits for a session */
void acquire_session(struct fake_binding *fake);
void close_binding(struct fake_binding *fake);

/* Returns nullptr, and leaves the binding waiting for the execution lock, if it cannot get that. */
struct request *send_call(struct fake_binding *fake);
void cancel_call(struct request *request);
struct request *queue_request(struct fake_binding *fake, const struct message *message);
