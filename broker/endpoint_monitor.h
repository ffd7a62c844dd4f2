#pragma once

#include "broker/base/loop.h"
#include "broker/takeover.h"

/* Detects with inotify that the endpoint's files were removed or replaced, and claims the endpoint again. */

struct endpoint_monitor_hooks {
        bool (*should_reclaim)(void *context); /* false if the broker exits instead */

        /* Called with the lock held. Recreates each missing file. Returns 0, or -errno and a message. */
        int (*restore_files)(void *context, struct buffer *error_message);

        void (*on_endpoint_lost)(void *context); /* the broker must exit */
        void *context;
};

struct endpoint_monitor {
        struct takeover takeover; /* its `instance` is nullptr unless the monitor is running */
        struct endpoint_monitor_hooks hooks;
        struct event event; /* of the inotify descriptor */
        struct timer timer;
};

/* Returns 0 or -errno. */
[[nodiscard]] int endpoint_monitor_init(struct endpoint_monitor *monitor, struct loop *loop,
                                        struct instance *instance, bool can_displace,
                                        const struct endpoint_monitor_hooks *hooks);

/* Idempotent, and accepts a zeroed monitor. Of the hooks, only on_endpoint_lost() may call it. */
void endpoint_monitor_deinit(struct endpoint_monitor *monitor);
