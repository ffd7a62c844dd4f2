/*
 * Schedules teardown attempts in rounds. A round lasts until no job is ready. A failed job waits for a later
 * round, so it delays no other job. TEARDOWN_MAX_IN_FLIGHT failures in one round open the circuit breaker:
 * the round starts no more attempts, and the next round starts after an exponential backoff.
 */
#include "broker/teardown/teardown.h"

#include <pthread.h>
#include <semaphore.h>

#include "broker/base/log.h"
#include "broker/teardown/packed_queue.h"
#include "broker/teardown/teardown_jobs.h"
#include "common/error.h"

constexpr uint64_t ATTEMPT_TIMEOUT = 10 * SECOND;
constexpr uint64_t STOP_TIMEOUT = SECOND;
constexpr uint64_t INITIAL_BACKOFF = SECOND;
constexpr uint64_t MAX_BACKOFF = 30 * SECOND;

/* Packed, because a burst can queue one command for each job. */
struct [[gnu::packed]] command {
        struct key *key; /* an owned reference */
        enum teardown_operation operation;
        enum teardown_kind kind;
};

/* Commands from any thread to the queue's thread. */
static struct {
        pthread_mutex_t lock; /* guards the other fields; never held during I/O */
        struct loop *loop;    /* nullptr while the queue is not running */
        struct packed_queue queue;
        struct task task; /* posted when `queue` becomes non-empty */
        bool has_unresolved_keys;
} commands = { .lock = PTHREAD_MUTEX_INITIALIZER };

struct teardown_attempt {
        struct teardown_job job; /* its `key` is nullptr while this attempt is unused */
        bool is_permanent_failure;
};

/* After teardown_start(), only the queue's thread accesses it. */
static struct scheduler {
        struct loop *loop;
        struct segment *segment;
        teardown_handler handlers[TEARDOWN_KIND_COUNT];
        struct teardown_attempt attempts[TEARDOWN_MAX_IN_FLIGHT];
        unsigned in_flight_count;
        struct deferred update;

        unsigned failure_count; /* in this round */
        bool has_new_failure;   /* a job failed for the first time in this round */
        char last_error_message[400];

        struct timer retry_timer;
        uint64_t retry_backoff, outage_backoff;
        bool is_backing_off; /* from the end of a round with an open circuit until `retry_timer` fires */

        struct task stop_task;
        struct timer stop_timer; /* armed from the stop request until `is_stopped` */
        sem_t stopped;
        bool is_stopped;
} scheduler;

static void update_state(struct deferred *deferred);

static void process_commands(void) {
        struct packed_queue batch;
        struct command command;

        packed_queue_init(&batch, sizeof(command));
        pthread_mutex_lock(&commands.lock);
        packed_queue_concat(&batch, &commands.queue);
        pthread_mutex_unlock(&commands.lock);

        for (; batch.count; packed_queue_pop(&batch)) {
                struct span id = packed_queue_peek(&batch, &command);
                int r = teardown_jobs_apply(command.operation, command.kind, command.key, id);

                if (r < 0)
                        log_warning(command.key->name, "cannot store a teardown job: %s", strerror(-r));
                key_unref(command.key);
        }
}

static void on_commands_posted(struct task *) {
        if (scheduler.is_stopped)
                return;
        process_commands();
        loop_defer(scheduler.loop, &scheduler.update, update_state);
}

static int push_command_locked(const struct command *command, struct span id) {
        if (command->operation == TEARDOWN_RESOLVE_KEY && !commands.has_unresolved_keys)
                return 0;
        if (!commands.loop)
                return -ESHUTDOWN;
        if (id.size > TEARDOWN_MAX_ID_BYTES || memchr(id.data, '\n', id.size))
                return -EINVAL;

        int r = packed_queue_push(&commands.queue, command, id);
        if (r < 0)
                return r;
        key_ref(command->key);
        if (commands.queue.count == 1)
                loop_post(commands.loop, &commands.task, on_commands_posted);
        return 0;
}

static void enqueue_command(struct command command, struct span id) {
        pthread_mutex_lock(&commands.lock);
        int r = push_command_locked(&command, id);
        pthread_mutex_unlock(&commands.lock);

        if (r < 0)
                log_warning(command.key->name, "cannot queue a teardown job: %s", strerror(-r));
}

void teardown_add(enum teardown_kind kind, struct key *key, struct span id) {
        enqueue_command((struct command){ key, TEARDOWN_ADD, kind }, id);
}

void teardown_register(enum teardown_kind kind, struct key *key, struct span id) {
        enqueue_command((struct command){ key, TEARDOWN_REGISTER, kind }, id);
}

void teardown_unregister(enum teardown_kind kind, struct key *key, struct span id) {
        enqueue_command((struct command){ key, TEARDOWN_UNREGISTER, kind }, id);
}

void teardown_on_key_available(struct key *key) {
        for (enum teardown_kind kind = 0; kind < TEARDOWN_KIND_COUNT; kind++)
                enqueue_command((struct command){ key, TEARDOWN_RESOLVE_KEY, kind }, SPAN_NONE);
}

static bool is_circuit_open(void) {
        return scheduler.failure_count >= TEARDOWN_MAX_IN_FLIGHT;
}

/* Doubles `backoff`, which is 0 before the first failure, and schedules the next round after it. */
static void arm_retry_timer(uint64_t *backoff) {
        *backoff = *backoff ? MIN(2 * *backoff, MAX_BACKOFF) : INITIAL_BACKOFF;
        timer_arm(&scheduler.retry_timer, *backoff);
}

static void end_round(void) {
        struct teardown_counts counts = teardown_jobs_get_counts();

        if (is_circuit_open()) {
                scheduler.is_backing_off = true;
                arm_retry_timer(&scheduler.outage_backoff);
                log_warning(nullptr,
                            "teardown circuit breaker opened; %zu jobs pending, next round in %u s: %s",
                            counts.pending_count, (unsigned)(scheduler.outage_backoff / SECOND),
                            scheduler.last_error_message);
        } else {
                scheduler.outage_backoff = 0;
                if (!counts.retry_count)
                        scheduler.retry_backoff = 0;
                else if (scheduler.has_new_failure)
                        log_warning(nullptr, "a teardown failed and will be retried: %s",
                                    scheduler.last_error_message);
        }
        scheduler.failure_count = 0;
        scheduler.has_new_failure = false;
}

static void on_retry_timer(struct timer *) {
        if (is_circuit_open())
                return; /* end_round() arms the timer again */
        if (scheduler.in_flight_count)
                end_round(); /* otherwise the repeated failures of one job would open the circuit */
        scheduler.is_backing_off = false;
        teardown_jobs_retry();
        loop_defer(scheduler.loop, &scheduler.update, update_state);
}

static void record_failure(const struct teardown_job *job, const char *error_message) {
        scheduler.failure_count++;
        scheduler.has_new_failure |= job->history.failure_count == 0;
        snprintf(scheduler.last_error_message, sizeof(scheduler.last_error_message), "%s: %s", job->key->name,
                 error_message);
        if (!scheduler.retry_timer.armed)
                arm_retry_timer(&scheduler.retry_backoff);
}

void teardown_mark_permanent_failure(struct teardown_attempt *attempt) {
        attempt->is_permanent_failure = true;
}

void teardown_finish(struct teardown_attempt *attempt, const char *error_message) {
        if (!scheduler.is_stopped) {
                ck_pr_inc_64(error_message ? &scheduler.segment->teardown_failure_count
                                           : &scheduler.segment->completed_teardown_count);
                if (error_message)
                        record_failure(&attempt->job, error_message);
                teardown_jobs_complete(&attempt->job, error_message, attempt->is_permanent_failure);
                loop_defer(scheduler.loop, &scheduler.update, update_state);
        }
        key_unref(attempt->job.key);
        buffer_deinit(&attempt->job.id);
        *attempt = (struct teardown_attempt){};
        scheduler.in_flight_count--;
}

/* Returns whether it started any attempt. */
static bool start_attempts(void) {
        bool has_started = false;

        for (size_t i = 0; i < TEARDOWN_MAX_IN_FLIGHT && !is_circuit_open(); i++) {
                struct teardown_job *job = &scheduler.attempts[i].job;

                if (job->key || !teardown_jobs_dequeue(job))
                        continue;
                has_started = true;
                scheduler.in_flight_count++;
                scheduler.handlers[job->kind](&scheduler.attempts[i], scheduler.loop, job->key,
                                              buffer_to_span(&job->id), ATTEMPT_TIMEOUT);
        }
        return has_started;
}

static void publish_counts(void) {
        struct teardown_counts counts = teardown_jobs_get_counts();

        ck_pr_store_32(&scheduler.segment->pending_teardown_count, (uint32_t)counts.pending_count);
        pthread_mutex_lock(&commands.lock);
        commands.has_unresolved_keys = counts.unresolved_key_count > 0;
        pthread_mutex_unlock(&commands.lock);
}

static void finish_stop(struct timer *) {
        pthread_mutex_lock(&commands.lock);
        commands.loop = nullptr;
        commands.has_unresolved_keys = false;
        pthread_mutex_unlock(&commands.lock);

        process_commands();
        teardown_jobs_close();
        timer_disarm(&scheduler.retry_timer);
        timer_disarm(&scheduler.stop_timer);
        loop_cancel_deferred(scheduler.loop, &scheduler.update);
        scheduler.is_stopped = true;
        sem_post(&scheduler.stopped);
}

static void update_state(struct deferred *) {
        bool is_busy = !scheduler.is_backing_off && (start_attempts() || scheduler.in_flight_count);

        if (!is_busy && !scheduler.is_backing_off)
                end_round();
        teardown_jobs_flush();
        publish_counts();
        if (scheduler.stop_timer.armed && !is_busy)
                finish_stop(nullptr);
}

int teardown_start(struct loop *loop, const struct endpoint *endpoint, struct segment *segment,
                   const teardown_handler handlers[TEARDOWN_KIND_COUNT], struct buffer *error_message) {
        scheduler = (struct scheduler){ .loop = loop, .segment = segment };

        int r = sem_init(&scheduler.stopped, 0, 0) < 0 ? -errno : teardown_jobs_open(endpoint, loop);
        if (r < 0)
                return error_format(error_message, r, "cannot load the teardown journal: %s", strerror(-r));
        memcpy(scheduler.handlers, handlers, sizeof(scheduler.handlers));
        timer_init(&scheduler.retry_timer, loop, on_retry_timer);
        timer_init(&scheduler.stop_timer, loop, finish_stop);
        publish_counts();

        packed_queue_init(&commands.queue, sizeof(struct command));
        commands.loop = loop;
        loop_defer(loop, &scheduler.update, update_state);
        return 0;
}

/* Runs after `commands.task`, so the commands that precede the request have been processed. */
static void on_stop_requested(struct task *) {
        timer_arm(&scheduler.stop_timer, STOP_TIMEOUT);
        loop_defer(scheduler.loop, &scheduler.update, update_state);
}

void teardown_request_stop(void) {
        loop_post(scheduler.loop, &scheduler.stop_task, on_stop_requested);
}

void teardown_stop(void) {
        teardown_request_stop();
        while (sem_wait(&scheduler.stopped) < 0)
                INVARIANT(errno == EINTR);
}
