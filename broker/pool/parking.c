#include "broker/pool/parking.h"

#include "broker/pool/session.h"

constexpr uint64_t STARTUP_WINDOW = 3 * SECOND; /* unsolicited messages within it only restart the timer */
constexpr uint64_t COALESCE_WINDOW = 2 * SECOND;
constexpr uint64_t BASELINE_DELAY = SECOND; /* coalesced clients soon learn that their server listens */
constexpr uint64_t MIN_SAMPLE_INTERVAL = 100 * MILLISECOND;
constexpr uint64_t HOLDER_TIMEOUT = SECOND;
constexpr unsigned MAX_COALESCE_CANDIDATES = 32;

bool parking_is_allowed(struct binding *binding) {
        if (!binding->limits.allows_parking || binding->scope || binding->is_stateful ||
            binding->profile.era == ERA_BARE || binding->pool->key->spec->url)
                return false;

        struct binding_status status = binding_get_status(binding);
        return !status.is_irreplaceable && !status.has_subscriptions;
}

static bool is_parkable(const struct session *session) {
        struct binding *holder = session_get_holder(session);

        return holder && parking_is_allowed(holder) && !session->parking.has_background_activity &&
               !session->shared->is_stateful;
}

/* CPU usage is the difference of two samples: a baseline, and one at `park_after`. */
static uint64_t get_baseline_delay(const struct session *session) {
        return MIN(session->limits.park_after / 2, BASELINE_DELAY);
}

static void schedule_sample(struct session *session, uint64_t elapsed_time) {
        timer_arm(&session->parking.timer,
                  MAX(session->limits.park_after - elapsed_time, MIN_SAMPLE_INTERVAL));
}

static void on_baseline_sample(struct session *session, const struct process_sample *sample) {
        if (sample->is_listening)
                parking_on_background_activity(session);
        else
                schedule_sample(session, get_baseline_delay(session));
}

static void on_final_sample(struct session *session, const struct process_sample *sample) {
        if (!is_parkable(session))
                return;

        struct binding *holder = session_get_holder(session);
        bool is_in_use = session->requests.count > session->requests.listen_count ||
                         holder->requests.queued_count > 0 || binding_get_status(holder).has_server_requests;

        if (sample->is_listening || sample->is_busy)
                parking_on_background_activity(session);
        if (sample->is_listening)
                return;
        if (sample->is_busy || is_in_use) {
                session->parking.has_background_activity = false; /* the activity may end */
                schedule_sample(session, 0);
                return;
        }
        ck_pr_store_32(&session->pool->shared->parked_kib, (uint32_t)(sample->memory_bytes / KIB));
        session_close(session, CLOSE_PARKED);
}

static void on_timer(struct timer *timer) {
        struct session *session = CONTAINER_OF(timer, struct session, parking.timer);

        if (!is_parkable(session))
                return;
        if (session->shared->is_ready)
                sampler_start(session, session->sampler.sampled_at ? on_final_sample : on_baseline_sample);
        else
                timer_arm(timer, BASELINE_DELAY);
}

void parking_init(struct session *session) {
        timer_init(&session->parking.timer, session->pool->worker->loop, on_timer);
        TAILQ_INIT(&session->parking.coalesced.bindings);
}

void parking_start(struct session *session) {
        sampler_reset(&session->sampler);
        if (is_parkable(session))
                timer_arm(&session->parking.timer, get_baseline_delay(session));
}

void parking_disable(struct session *session) {
        timer_disarm(&session->parking.timer);
        session_get_handler(session)->on_parking_disabled(session);
        FOREACH_SAFE(binding, &session->parking.coalesced.bindings, link)
                binding_stop_coalescing(binding);
}

void parking_on_unsolicited_message(struct session *session) {
        if (session->state != PROTOCOL_READY || !is_parkable(session))
                return;
        if (session_get_time(session) - session->handshake.first_output_at > STARTUP_WINDOW)
                parking_on_background_activity(session);
        else
                parking_start(session);
}

void parking_on_background_activity(struct session *session) {
        struct binding *binding;

        session->parking.has_background_activity = true;
        TAILQ_FOREACH(binding, &session->parking.coalesced.bindings, link)
                binding_set_needs_session(binding, binding->state == BINDING_COALESCED);
        parking_disable(session);
}

static bool can_coalesce_with(const struct session *session, const struct binding *binding) {
        if (session->state == PROTOCOL_CLOSED || !is_parkable(session) ||
            session->disposition.is_close_pending || session->profile.era != ERA_LEGACY)
                return false;

        const struct binding *holder = session_get_holder(session);
        bool is_within_window = session->state == PROTOCOL_INITIALIZING ||
                                binding->shared->created_at < holder->shared->created_at + COALESCE_WINDOW;

        return holder->policy->is_single_use && is_within_window &&
               session->file_fingerprint == pool_get_fingerprint(session->pool) &&
               digest_equal(&session->profile.params_digest, &binding->profile.params_digest);
}

void parking_wait_for_holder(struct binding *binding) {
        timer_arm(&binding->wait_timer, HOLDER_TIMEOUT);
}

bool parking_try_coalesce(struct binding *binding) {
        const struct request *request;
        unsigned candidate_count = 0;

        if (!binding->policy->is_single_use || binding->has_tried_coalescing ||
            !parking_is_allowed(binding) || !binding_is_initializing(binding))
                return false;
        binding_mark_coalescing_tried(binding);

        /* With a stateful request already queued, coalescing would only delay the client's own start. */
        TAILQ_FOREACH(request, &binding->requests.queued, link)
                if (request->is_stateful)
                        return false;

        FOREACH_SESSION(session, binding->pool) {
                if (can_coalesce_with(session, binding)) {
                        binding_set_state(binding, BINDING_COALESCING, session);
                        return true;
                }
                if (++candidate_count == MAX_COALESCE_CANDIDATES)
                        break;
        }
        return false;
}
