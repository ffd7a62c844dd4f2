#pragma once

#include "broker/pool/dispatch.h"
#include "broker/proxy/completion.h"
#include "broker/proxy/filter_table.h"

/* A filter implements one protocol feature. It owns a zero-initialized block of state in each lease and in
 * each session, and never refers to another filter. filter_table.h lists the filters in calling order. */

enum filter_result : uint8_t {
        FILTER_CONTINUE,
        FILTER_HANDLED, /* a client's message has been completed, or a server's delivered */
        FILTER_BLOCKED, /* a client's message stays queued, and is tried again at the lease's next update */
        FILTER_DROPPED, /* a server's message is for no connected client */
};

constexpr uint64_t ALL_METHODS = UINT64_MAX;

/* Every hook is optional. */
struct filter {
        size_t lease_state_size, session_state_size;
        size_t lease_state_offset, session_state_offset; /* set by filter_chain_init() */

        /* The next three hooks see only a client's messages whose method has its BIT() here. */
        uint64_t client_requests, client_notifications;
        enum filter_result (*on_input)(struct lease *lease, struct request *request, struct splice *splice);
        enum filter_result (*on_send)(struct lease *lease, struct request *request, struct splice *splice);
        void (*on_response)(struct lease *lease, struct request *request, struct splice *response);

        /* Before a coalesced lease gets a response of that session. FILTER_DROPPED forbids it. */
        enum filter_result (*before_sharing_response)(struct lease *lease);

        /* Messages from a server. `related` is as in struct session_handler. */
        void (*on_late_response)(struct session *session, const struct message *response);
        enum filter_result (*on_notification)(struct session *session, const struct message *notification,
                                              struct request *related);
        bool (*accepts_notification)(struct lease *lease, const struct message *notification);
        enum filter_result (*on_server_request)(struct session *session, const struct message *request);
        struct lease *(*find_task_owner)(struct session *session, struct span task_id);
        void (*on_server_request_sent)(struct lease *lease, const struct message *request);
        void (*on_server_request_done)(struct lease *lease, enum method, const struct message *response);

        /* A lease and its session, in the order in which they occur. */
        bool (*can_acquire_session)(struct lease *lease); /* false blocks the lease's messages */
        void (*start_session)(struct lease *lease);       /* which is in PROTOCOL_NEW */
        void (*on_granted)(struct lease *lease);
        void (*on_restore)(struct lease *lease); /* the session is ready: send it the client's settings */
        void (*on_state_lost)(struct lease *lease, const char *error_message);
        void (*on_session_closed)(struct lease *lease, enum close_reason reason, const char *error_message);
        void (*on_releasing)(struct lease *lease); /* a session that stays open */

        /* A lease. */
        void (*get_status)(struct lease *lease, struct binding_status *status);
        void (*save_state)(struct lease *lease, struct lease_recovery_state *state);
        int (*restore_state)(struct lease *lease, const struct lease_recovery_state *state); /* 0 or -errno */
        void (*on_migrated)(struct lease *lease);
        void (*on_input_ended)(struct lease *lease);
        void (*on_drained)(struct lease *lease);
        void (*clear_state)(struct lease *lease); /* before on_state_lost() and on_lease_free() */
        void (*on_lease_free)(struct lease *lease);

        /* A session. */
        void (*on_session_state_changed)(struct session *session);
        void (*on_parking_disabled)(struct session *session);
        bool (*has_running_task)(struct session *session);
        void (*on_session_free)(struct session *session);
};

struct filter_chain {
        struct filter *const *filters; /* ends with nullptr */
        size_t lease_state_size, session_state_size;
};

extern struct filter_chain filter_chain;

void filter_chain_init(struct filter *const *filters); /* before any worker starts */

/* Iterates over the filters that have `hook`. */
#define FOREACH_FILTER(item, hook)                                                                           \
        for (struct filter *const *cursor_ = filter_chain.filters, *(item); ((item) = *cursor_); cursor_++)  \
                if ((item)->hook)

#define CALL_FILTERS(hook, ...)                                                                              \
        do {                                                                                                 \
                FOREACH_FILTER(filter_, hook)                                                                \
                        filter_->hook(__VA_ARGS__);                                                          \
        } while (0)

/* Calls `hook` until a result is not FILTER_CONTINUE, and yields that. A `request` selects by its method. */
#define RUN_FILTERS(request, hook, ...)                                                                      \
        ({                                                                                                   \
                enum filter_result result_ = FILTER_CONTINUE;                                                \
                FOREACH_FILTER(filter_, hook)                                                                \
                        if (result_ == FILTER_CONTINUE && filter_matches(filter_, request))                  \
                                result_ = filter_->hook(__VA_ARGS__);                                        \
                result_;                                                                                     \
        })

static inline bool filter_matches(const struct filter *filter, const struct request *request) {
        return !request ||
               (request->is_notification ? filter->client_notifications : filter->client_requests) &
                       BIT(request->method);
}

/* The state of the filter `name`, which defines `struct name_lease` or `struct name_session` for it. */
#define LEASE_STATE(name, lease)                                                                             \
        ((struct name##_lease *)((lease)->filter_state + name##_filter.lease_state_offset))
#define SESSION_STATE(name, session)                                                                         \
        ((struct name##_session *)((session)->context + name##_filter.session_state_offset))
