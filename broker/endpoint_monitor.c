#include "broker/endpoint_monitor.h"

#include <sys/inotify.h>

#include "broker/base/log.h"

/* Lets a recursive removal finish, which would fail if files reappeared in its directory. */
constexpr uint64_t RECLAIM_DELAY = 100 * MILLISECOND;

/* Each inode is watched individually, so that unrelated files in the directory cause no wakeup. Unlinking a
 * file changes its link count, which raises IN_ATTRIB. An unreadable or missing path is skipped. */
static void resume_watching(struct endpoint_monitor *monitor) {
        static const char *const suffixes[] = { "", ENDPOINT_LOCK, ENDPOINT_SEGMENT, ENDPOINT_LOG,
                                                ENDPOINT_SCOPES };
        const struct endpoint *endpoint = &monitor->takeover.instance->endpoint;
        struct endpoint_path ancestor = endpoint_get_path(endpoint, "");
        int fd = event_get_fd(&monitor->event);

        for (size_t i = 0; i < ARRAY_SIZE(suffixes); i++)
                inotify_add_watch(fd, endpoint_get_path(endpoint, suffixes[i]).text,
                                  IN_ATTRIB | IN_MOVE_SELF | IN_DONT_FOLLOW);
        for (char *slash; (slash = strrchr(ancestor.text, '/')) != ancestor.text;) {
                *slash = '\0';
                inotify_add_watch(fd, ancestor.text, IN_MOVE_SELF);
        }
        /* The check follows the watches, so that a removal between the two is not missed. */
        if (!instance_is_intact(monitor->takeover.instance))
                timer_arm(&monitor->timer, RECLAIM_DELAY);
}

static void on_timer(struct timer *timer) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        struct endpoint_monitor *monitor = CONTAINER_OF(timer, struct endpoint_monitor, timer);
        const char *path = monitor->takeover.instance->endpoint.address.sun_path;
        bool was_intact = !monitor->takeover.deadline && instance_is_intact(monitor->takeover.instance);

        if (!was_intact && !monitor->hooks.should_reclaim(monitor->hooks.context)) {
                monitor->hooks.on_endpoint_lost(monitor->hooks.context);
                return;
        }

        int r = takeover_poll(&monitor->takeover, &error_message)
                        ?: monitor->hooks.restore_files(monitor->hooks.context, &error_message);
        const char *reason = error_message.size ? buffer_to_string(&error_message) : strerror(-r);
        if (r == -EAGAIN) {
                timer_arm(timer, TAKEOVER_POLL_INTERVAL);
        } else if (r < 0 && !was_intact) {
                log_warning(nullptr, "cannot reclaim %s after it or its lock was removed or replaced: %s",
                            path, reason);
                monitor->hooks.on_endpoint_lost(monitor->hooks.context);
        } else {
                if (r < 0)
                        log_warning(nullptr, "cannot recreate the files next to %s: %s", path, reason);
                else if (!was_intact)
                        log_warning(nullptr, "reclaimed %s after it or its lock was removed or replaced",
                                    path);
                resume_watching(monitor);
        }
}

static void on_inotify(int fd, short, void *context) {
        struct endpoint_monitor *monitor = context;
        char discarded_events[KIB];

        if (read(fd, discarded_events, sizeof(discarded_events)) > 0 && !monitor->timer.armed)
                timer_arm(&monitor->timer, RECLAIM_DELAY);
}

int endpoint_monitor_init(struct endpoint_monitor *monitor, struct loop *loop, struct instance *instance,
                          bool can_displace, const struct endpoint_monitor_hooks *hooks) {
        int fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);

        if (fd < 0)
                return -errno;
        monitor->takeover = (struct takeover){ .instance = instance, .can_displace = can_displace };
        monitor->hooks = *hooks;
        timer_init(&monitor->timer, loop, on_timer);
        event_assign(&monitor->event, loop_get_base(loop), fd, EV_READ | EV_PERSIST, on_inotify, monitor);
        if (event_add(&monitor->event, nullptr) < 0) {
                endpoint_monitor_deinit(monitor);
                return -ENOMEM;
        }
        resume_watching(monitor);
        return 0;
}

void endpoint_monitor_deinit(struct endpoint_monitor *monitor) {
        if (!monitor->takeover.instance)
                return;
        takeover_cancel(&monitor->takeover);
        timer_disarm(&monitor->timer);
        event_del(&monitor->event);
        close(event_get_fd(&monitor->event));
        monitor->takeover = (struct takeover){};
}
