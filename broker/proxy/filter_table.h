#pragma once

/* The filters, in calling order. session_loss comes last, so that it sees only what needs a server. */
/* clang-format off */
#define FILTERS(X) \
        X(ping) \
        X(discover) \
        X(roots) \
        X(initialize) \
        X(progress) \
        X(log_level) \
        X(subscriptions) \
        X(tasks) \
        X(lists) \
        X(listen) \
        X(session_loss)
/* clang-format on */

#define DECLARE_FILTER(name) extern struct filter name##_filter;
#define FILTER_ADDRESS(name) &name##_filter,

FILTERS(DECLARE_FILTER)
