#include "broker/base/loop.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include "common/busy_poll.h"

/* A fast server responds within this time, so yielding the CPU earlier would only delay the read. */
constexpr uint64_t SPIN_DURATION = 10 * MICROSECOND;
constexpr unsigned BUSY_POLL_THRESHOLD = 4; /* consecutive messages from the same two sources */

/* Limits cross-thread tasks per iteration, so that a burst of revocations cannot starve I/O. */
constexpr int TASKS_PER_ITERATION = 2;

struct loop {
        ck_stack_t posted_tasks; /* any thread pushes; the loop's thread pops */
        unsigned is_signalled;   /* any thread: `wakeup_fd` has been written and not yet read */
        int wakeup_fd;

        struct event_base *base;
        struct event wakeup_event;
        ck_stack_entry_t *first_task, *last_task; /* collected, and not yet run */
        TAILQ_HEAD(, deferred) deferred;
        struct task quit_task;
        pthread_t thread;
        bool has_thread;
        bool is_quitting;
        bool has_activity;
        uintptr_t recent_sources[2]; /* the last two distinct sources */
        unsigned consecutive_count;  /* messages from `recent_sources`, up to BUSY_POLL_THRESHOLD */
        struct busy_poll busy_poll;
};

/* Appends the posted tasks to the run queue, oldest first. */
static void collect_tasks(struct loop *loop) {
        ck_stack_entry_t *newest = ck_stack_batch_pop_upmc(&loop->posted_tasks), *oldest = nullptr;

        if (!newest)
                return;
        for (ck_stack_entry_t *entry = newest, *next; entry; entry = next) {
                next = entry->next;
                entry->next = oldest;
                oldest = entry;
        }
        *(loop->first_task ? &loop->last_task->next : &loop->first_task) = oldest;
        loop->last_task = newest;
}

static void on_wakeup(int fd, short, void *context) {
        struct loop *loop = context;
        eventfd_t count;

        /* Cleared before the pop: a task that the pop misses writes `wakeup_fd` again. */
        eventfd_read(fd, &count);
        ck_pr_fas_uint(&loop->is_signalled, 0);
        ck_pr_fence_atomic();
        collect_tasks(loop);
}

void loop_post(struct loop *loop, struct task *task, void (*run)(struct task *task)) {
        task->run = run;
        ck_stack_push_upmc(&loop->posted_tasks, &task->link);
        ck_pr_fence_atomic();
        if (ck_pr_fas_uint(&loop->is_signalled, 1) == 0)
                eventfd_write(loop->wakeup_fd, 1);
}

int loop_new(struct loop **out) {
        struct loop *loop = calloc(1, sizeof(*loop));

        if (!loop)
                return -ENOMEM;
        TAILQ_INIT(&loop->deferred);
        loop->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        loop->base = loop->wakeup_fd >= 0 ? event_base_new() : nullptr;
        if (loop->base)
                event_assign(&loop->wakeup_event, loop->base, loop->wakeup_fd, EV_READ | EV_PERSIST,
                             on_wakeup, loop);

        int r = loop->base && event_add(&loop->wakeup_event, nullptr) == 0 ? 0 : get_errno_or_default(ENOMEM);
        *out = r < 0 ? loop_free(loop) : loop;
        return r;
}

struct loop *loop_free(struct loop *loop) {
        if (!loop)
                return nullptr;
        if (loop->base)
                event_base_free(loop->base);
        fd_close(loop->wakeup_fd);
        free(loop);
        return nullptr;
}

struct event_base *loop_get_base(struct loop *loop) {
        return loop->base;
}

void loop_defer(struct loop *loop, struct deferred *deferred, void (*run)(struct deferred *deferred)) {
        if (!deferred->run)
                TAILQ_INSERT_TAIL(&loop->deferred, deferred, link);
        deferred->run = run;
}

void loop_cancel_deferred(struct loop *loop, struct deferred *deferred) {
        if (deferred->run)
                TAILQ_REMOVE(&loop->deferred, deferred, link);
        deferred->run = nullptr;
}

static void run_deferred(struct loop *loop) {
        for (struct deferred *deferred; (deferred = TAILQ_FIRST(&loop->deferred));) {
                void (*run)(struct deferred *) = deferred->run;

                loop_cancel_deferred(loop, deferred);
                run(deferred);
        }
}

static void run_tasks(struct loop *loop) {
        for (int i = 0; i < TASKS_PER_ITERATION && loop->first_task; i++) {
                struct task *task = CONTAINER_OF(loop->first_task, struct task, link);

                loop->first_task = task->link.next;
                task->run(task);
                run_deferred(loop);
        }
}

void loop_record_activity(struct loop *loop, const void *source) {
        uintptr_t address = (uintptr_t)source;

        if (address == loop->recent_sources[0] || address == loop->recent_sources[1]) {
                loop->consecutive_count = MIN(loop->consecutive_count + 1, BUSY_POLL_THRESHOLD);
        } else {
                loop->recent_sources[1] = loop->recent_sources[0];
                loop->recent_sources[0] = address;
                loop->consecutive_count = 0;
        }
        loop->has_activity = true;
}

static bool should_poll(struct loop *loop, bool was_polling) {
        bool has_activity = loop->has_activity;

        loop->has_activity = false;
        if (loop->consecutive_count < BUSY_POLL_THRESHOLD)
                return false;
        return has_activity ? busy_poll_on_message(&loop->busy_poll)
                            : was_polling && busy_poll_on_empty(&loop->busy_poll, SPIN_DURATION);
}

void loop_run(struct loop *loop) {
        run_deferred(loop);
        for (bool is_polling = false; !loop->is_quitting; is_polling = should_poll(loop, is_polling)) {
                event_base_loop(loop->base,
                                is_polling || loop->first_task ? EVLOOP_ONCE | EVLOOP_NONBLOCK : EVLOOP_ONCE);
                run_tasks(loop);
                run_deferred(loop);
        }
}

static void *run_thread(void *context) {
        loop_run(context);
        return nullptr;
}

int loop_start(struct loop *loop, const char *name) {
        int r = pthread_create(&loop->thread, nullptr, run_thread, loop);

        if (r != 0)
                return -r;
        loop->has_thread = true;
        pthread_setname_np(loop->thread, name);
        return 0;
}

bool loop_is_started(const struct loop *loop) {
        return loop->has_thread;
}

void loop_quit(struct loop *loop) {
        loop->is_quitting = true;
}

static void on_quit(struct task *task) {
        loop_quit(CONTAINER_OF(task, struct loop, quit_task));
}

void loop_join(struct loop *loop) {
        if (!loop || !loop->has_thread)
                return;
        loop_post(loop, &loop->quit_task, on_quit);
        pthread_join(loop->thread, nullptr);
        loop->has_thread = false;
}

static void on_timer(int, short, void *context) {
        struct timer *timer = context;

        timer->armed = false;
        timer->fire(timer);
}

void timer_init(struct timer *timer, struct loop *loop, void (*fire)(struct timer *timer)) {
        *timer = (struct timer){ .loop = loop, .fire = fire };
        event_assign(&timer->event, loop->base, -1, 0, on_timer, timer);
}

void timer_arm(struct timer *timer, uint64_t delay) {
        struct timeval timeout = { (time_t)(delay / SECOND), (suseconds_t)(delay % SECOND / MICROSECOND) };

        if (delay == TIMEOUT_INFINITE)
                timer_disarm(timer);
        else if (event_add(&timer->event, &timeout) < 0)
                event_active(&timer->event, EV_TIMEOUT, 0); /* out of memory: fire now instead of never */
        timer->armed = delay != TIMEOUT_INFINITE;
}

void timer_arm_at(struct timer *timer, uint64_t deadline) {
        uint64_t now = loop_get_time(timer->loop);

        /* libevent's clock is coarser than get_monotonic_time(), so the minimum delay is 1 ms. */
        timer_arm(timer, deadline == TIMEOUT_INFINITE ? TIMEOUT_INFINITE
                                                      : MAX(deadline - MIN(deadline, now), MILLISECOND));
}

void timer_disarm(struct timer *timer) {
        if (timer->armed)
                event_del(&timer->event);
        timer->armed = false;
}

uint64_t loop_get_time(const struct loop *) {
        return get_monotonic_time();
}

void loop_run_pending_work(struct loop *loop) {
        run_deferred(loop);
        for (collect_tasks(loop); loop->first_task; collect_tasks(loop))
                run_tasks(loop);
}
