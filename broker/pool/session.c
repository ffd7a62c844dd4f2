#include "broker/pool/session.h"

#include "broker/base/log.h"
#include "broker/mcp/message_builder.h"
#include "common/proctree.h"

/* Idle runtimes still collect garbage, and the kernel counts in ticks. Below 2% or 20 ms is not busy. */
constexpr uint64_t BUSY_SHARE_DIVISOR = 50;
constexpr uint64_t MIN_BUSY_TIME = 20 * MILLISECOND;

constexpr uint8_t ENDING_STATES = BIT(PROTOCOL_EXPIRING) | BIT(PROTOCOL_CLOSED);

const uint8_t session_transitions[PROTOCOL_STATE_COUNT] = {
        [PROTOCOL_NEW] = BIT(PROTOCOL_SPARE) | BIT(PROTOCOL_PROBING) | BIT(PROTOCOL_INITIALIZING) |
                         BIT(PROTOCOL_READY) | BIT(PROTOCOL_CLOSED),
        [PROTOCOL_SPARE] = BIT(PROTOCOL_NEW) | BIT(PROTOCOL_CLOSED),
        [PROTOCOL_PROBING] = ENDING_STATES,
        [PROTOCOL_INITIALIZING] =
                BIT(PROTOCOL_NEW) | BIT(PROTOCOL_AWAITING_ROOTS) | BIT(PROTOCOL_READY) | ENDING_STATES,
        [PROTOCOL_AWAITING_ROOTS] = BIT(PROTOCOL_READY) | ENDING_STATES,
        [PROTOCOL_READY] = BIT(PROTOCOL_AWAITING_ROOTS) | ENDING_STATES,
        [PROTOCOL_EXPIRING] = BIT(PROTOCOL_CLOSED),
};

void session_set_state(struct session *session, enum protocol_state state) {
        check_transition(session_transitions, session->state, state);
        pool_count_spares(session->pool, (state == PROTOCOL_SPARE) - (session->state == PROTOCOL_SPARE));
        session->state = state;
        session->ops->on_state_changed(session);
}

bool session_apply_slot_event(struct session *session, enum slot_event event) {
        return slot_apply(session->pool->worker->store_context, session->record_ref.index, event);
}

struct session *pool_get_session(const struct pool *pool, uint32_t index) {
        const struct store *store = pool->worker->group->store;

        return index ? CONTAINER_OF(store->session_refs[index], struct session, record_ref) : nullptr;
}

static void on_evicted(struct task *task) {
        struct session *session = CONTAINER_OF(task, struct session, record_ref.revocation_task);

        session->disposition.is_evicted = true;
        session_close(session, CLOSE_EVICTED);
}

/* A shim that has had a server can no longer run one without the broker, so it is never refused the next. */
static bool can_exceed_global_limit(const struct binding *binding) {
        return binding && binding->policy->is_relayed && !binding->limits.allows_parking &&
               (binding->is_start_counted || binding->config.is_reconnected);
}

int session_new(struct session **out, struct pool *pool, const struct binding *binding,
                const struct session_ops *ops) {
        struct worker *worker = pool->worker;
        struct session *session = calloc(1, sizeof(*session) + worker->group->handler->context_size);

        if (!session)
                return -ENOMEM;
        session->ops = ops;
        session->pool = pool;
        session->record_ref = (struct record_ref){ .on_revoked = on_evicted };
        session->limits = binding ? binding->limits : pool->limits;
        session->file_fingerprint = pool_get_fingerprint(pool);
        session->requests = (struct request_table){ .preserves_ids = binding && binding->policy->is_relayed };
        TAILQ_INIT(&session->requests.all);
        TAILQ_INIT(&session->attached.bindings);
        TAILQ_INIT(&session->lock.waiters);

        int r = (can_exceed_global_limit(binding) ? slot_create_above_cap : slot_create)(
                worker->store_context, pool->index, &session->record_ref);
        if (r != 0) {
                free(session);
                return r;
        }
        session->shared = &worker->group->store->segment->sessions[session->record_ref.index];
        *out = session;
        return 0;
}

void session_free(struct session *session) {
        struct worker *worker = session->pool->worker;

        loop_cancel_deferred(worker->loop, &session->update);
        slot_destroy(worker->store_context, &session->record_ref);
        buffer_deinit(&session->handshake.response);
        profile_deinit(&session->profile);
        free(session->requests.buckets);
        free(session);
        pool_notify_global_capacity(worker->group);
}

void session_on_granted(struct session *session, const struct binding *binding) {
        if (session->state == PROTOCOL_SPARE)
                session_set_state(session, PROTOCOL_NEW);
        session->limits = binding->limits;
        session->disposition.has_client_died = false;
        session->scope = binding->scope;
        ck_pr_store_8(&session->shared->is_scoped, session->scope != nullptr);
        if (session->attached.count == 0)
                session_schedule_update(session);
}

void session_on_released(struct session *session, bool has_client_died) {
        session_apply_slot_event(session, SLOT_RELEASE); /* for a dead client, the reclaimer has done so */
        session->disposition.has_client_died = has_client_died;
        session_schedule_update(session);
}

void session_set_profile(struct session *session, const struct profile *profile) {
        profile_copy(&session->profile, profile);
        ck_pr_store_8(&session->shared->era, profile->era);
}

void session_record_output(struct session *session) {
        if (session->shared->is_ready || session->state == PROTOCOL_SPARE)
                return;
        ck_pr_store_8(&session->shared->is_ready, true);
        session->handshake.first_output_at = session_get_time(session);
        pool_allow_spares(session->pool, true);
}

struct span session_get_capability(const struct session *session, const char *name) {
        struct span result = json_get(buffer_to_span(&session->handshake.response), "result");

        return json_get(json_get(result, "capabilities"), name);
}

void session_send(struct session *session, const struct splice *splice) {
        if (session->state == PROTOCOL_CLOSED || (splice && session_is_relaying(session, splice->message)))
                return;
        if (splice) {
                session->upstream->ops->send(session->upstream, splice, 0);
        } else {
                session->disposition.is_out_of_memory = true;
                session_schedule_update(session);
        }
}

void session_send_format(struct session *session, const char *format, ...) {
        AUTO_MESSAGE(built);

        session_send(session, MESSAGE_FORMAT_ARGUMENTS(&built, format));
}

void session_notify_waiters(struct session *session) {
        binding_list_schedule_updates(&session->attached);
        binding_list_schedule_updates(&session->parking.coalesced);
        pool_schedule_update(session->pool);
        session_schedule_update(session);
}

const char *close_reason_get_description(enum close_reason reason) {
        static const char *const descriptions[CLOSE_REASON_COUNT] = {
                [CLOSE_ABANDONED_CALL] = "a cancelled call did not finish within the drain timeout",
                [CLOSE_IDLE_TIMEOUT] = "it expired, idle for longer than the idle timeout",
                [CLOSE_LIFETIME] = "it expired, older than its maximum lifetime",
                [CLOSE_EVICTED] = "it was evicted at a session limit",
                [CLOSE_RESTARTED] = "the server was restarted on request",
                [CLOSE_SCOPE_ENDED] = "its scope was ended",
                [CLOSE_START_FAILED] = "the server failed to start",
                [CLOSE_SERVER_LOST] = "the server died",
                [CLOSE_EXPIRED] = "the remote server expired it",
                [CLOSE_SHUTDOWN] = "the broker was stopped or killed",
        };

        return reason < CLOSE_REASON_COUNT && descriptions[reason] ? descriptions[reason] : "it was closed";
}

static enum upstream_close_mode get_close_mode(const struct session *session, enum close_reason reason) {
        if (session->disposition.close_mode != UPSTREAM_CLOSE_GRACEFUL)
                return session->disposition.close_mode;
        if (session->pool->worker->is_stopping)
                return UPSTREAM_CLOSE_SHUTDOWN;

        /* A probe has no state to save, and a client waits for its exit. */
        return reason == CLOSE_PROBED ? UPSTREAM_CLOSE_IMMEDIATE : UPSTREAM_CLOSE_GRACEFUL;
}

void session_fail(struct session *session, enum close_reason reason, const char *error_message) {
        struct pool *pool = session->pool;

        /* If an evictor has won the slot, its task is pending, and the session must exist until it runs. */
        if (session->state == PROTOCOL_CLOSED ||
            (!session_apply_slot_event(session, SLOT_CLOSE) && !session->disposition.is_evicted))
                return;

        pool_count_sessions(pool, 0, 1);
        counter_add(&pool->worker->counters->close_count[reason], 1);
        log_line(close_reason_is_failure(reason) ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO, pool->key->name,
                 "session %u closed (%s)%s%s", session->record_ref.index, close_reason_get_name(reason),
                 error_message ? ": " : "", error_message ?: "");
        if (session->state == PROTOCOL_SPARE && reason != CLOSE_STALE && reason != CLOSE_RESTARTED)
                pool_allow_spares(pool, false);

        session_set_state(session, PROTOCOL_CLOSED);
        session->ops->on_closing(session, reason, error_message ?: close_reason_get_description(reason));
        session->scope = nullptr;
        session->upstream->ops->close(session->upstream, get_close_mode(session, reason));
        pool_schedule_update(pool);
}

void session_close(struct session *session, enum close_reason reason) {
        session_fail(session, reason, nullptr);
}

void session_close_when_idle(struct session *session, enum close_reason reason) {
        if (session->disposition.is_close_pending)
                return;
        session->disposition.is_close_pending = true;
        session->disposition.reason = reason;
        session_schedule_update(session);
}

struct sample_task {
        struct task task;
        struct loop *home_loop;
        pid_t root_pid;
        uint64_t cpu_time;
        struct process_sample sample;
        struct session *session; /* the home worker only; nullptr once cancelled */
        sample_handler on_sample;
};

static void deliver_sample(struct task *base) {
        CLEANUP(freep) struct sample_task *task = CONTAINER_OF(base, struct sample_task, task);

        if (!task->session)
                return;

        struct process_sampler *sampler = &task->session->sampler;
        uint64_t now = session_get_time(task->session);
        uint64_t used_time = task->cpu_time - MIN(task->cpu_time, sampler->cpu_time);

        task->sample.is_busy =
                !sampler->sampled_at ||
                used_time >= MAX((now - sampler->sampled_at) / BUSY_SHARE_DIVISOR, MIN_BUSY_TIME);
        *sampler = (struct process_sampler){ .sampled_at = now, .cpu_time = task->cpu_time };
        task->on_sample(task->session, &task->sample);
}

static void read_sample(struct task *base) {
        struct sample_task *task = CONTAINER_OF(base, struct sample_task, task);

        task->cpu_time = proctree_get_cpu_time(task->root_pid);
        task->sample.is_listening = proctree_is_listening(task->root_pid);
        task->sample.memory_bytes = proctree_get_memory(task->root_pid);
        loop_post(task->home_loop, base, deliver_sample);
}

void sampler_start(struct session *session, sample_handler on_sample) {
        struct worker *worker = session->pool->worker;
        struct sample_task *task = malloc(sizeof(*task));

        if (session->sampler.task)
                session->sampler.task->session = nullptr;
        session->sampler.task = task;
        if (!task)
                return;
        *task = (struct sample_task){ .home_loop = worker->loop,
                                      .root_pid = (pid_t)session->shared->keeper_pid,
                                      .session = session,
                                      .on_sample = on_sample };
        loop_post(worker->group->background, &task->task, read_sample);
}

void sampler_reset(struct process_sampler *sampler) {
        if (sampler->task)
                sampler->task->session = nullptr;
        *sampler = (struct process_sampler){};
}
