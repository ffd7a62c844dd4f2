#include "tests/unit/worker/fake_binding.h"

#include "broker/pool/dispatch.h"
#include "broker/pool/pool_manager.h"
#include "broker/pool/scope.h"
#include "broker/pool/session_lifecycle.h"

static struct fake_binding *fake_from_binding(struct binding *binding) {
        return CONTAINER_OF(binding, struct fake_binding, binding);
}

static void on_update(struct deferred *update) {
        CONTAINER_OF(update, struct fake_binding, binding.update)->update_count++;
}

static struct binding_status get_status(struct binding *binding) {
        return fake_from_binding(binding)->status;
}

static void on_granted(struct binding *binding) {
        timer_disarm(&binding->wait_timer);
        if (binding->session->state == PROTOCOL_NEW) {
                session_set_profile(binding->session, &binding->profile);
                session_set_state(binding->session, PROTOCOL_READY);
                session_record_output(binding->session);
        }
}

static void ignore_event(struct binding *) {
}

static void record_error(struct binding *binding, enum error_code code, const char *error_message) {
        fake_from_binding(binding)->error_code = code;
        fake_from_binding(binding)->error_message = format_string("%s", error_message);
}

static void on_acquire_failed(struct binding *binding, enum error_code code, const char *error_message) {
        record_error(binding, code, error_message);
        binding_cancel_wait(binding);
}

static void on_request_failed(struct request *request, enum error_code code, const char *error_message) {
        record_error(request->binding, code, error_message);
        dispatch_finish(request);
}

static void finish_requests(struct request_list *requests) {
        FOREACH_SAFE(request, requests, link)
                dispatch_finish(request);
}

static void on_session_closed(struct binding *binding, enum close_reason reason, const char *) {
        finish_requests(&binding->requests.in_flight);
        release_session(binding, reason == CLOSE_PARKED ? RELEASE_PARKED : RELEASE_RETURNED);
}

static void on_scope_lost(struct binding *binding, const char *error_message) {
        fake_from_binding(binding)->loss_message = error_message;
}

static int resolve_name(struct binding *binding, struct key **key, struct spec **spec, struct buffer *) {
        const struct fake_binding *fake = fake_from_binding(binding);

        *key = intern_key(fake->current_spec, fake->name);
        return spec_copy(spec, fake->current_spec);
}

static void destroy_binding(struct fake_binding *fake) {
        struct binding *binding = &fake->binding;

        finish_requests(&binding->requests.queued);
        finish_requests(&binding->requests.in_flight);
        binding_cancel_wait(binding);
        binding_stop_coalescing(binding);
        if (binding->session)
                release_session(binding, RELEASE_RETURNED);
        scope_leave(binding);
        cr_assert(slot_end_lease(fixture.worker->store_context, &fake->record_ref));
        slot_destroy_lease(fixture.worker->store_context, &fake->record_ref);
        binding_deinit(binding);
}

static void on_stop_update(struct deferred *update) {
        destroy_binding(CONTAINER_OF(update, struct fake_binding, stop));
}

static void on_stop(struct binding *binding, bool) {
        loop_defer(fixture.loop, &fake_from_binding(binding)->stop, on_stop_update);
}

/* Takes the place of the proxy's server input. */
static void on_message(struct session *session, const struct message *response, struct request *) {
        struct request *request = request_table_find_json(&session->requests, response->id);

        if (!request)
                return;
        if (request->state == REQUEST_DRAINING) {
                dispatch_complete_draining(request, response);
        } else if (request->binding) {
                dispatch_count_response(request);
                dispatch_finish(request);
        } else {
                dispatch_complete_internal(request, response);
        }
}

struct fake_binding *create_binding(const struct spec *spec, const char *name) {
        static const struct binding_ops ops = {
                .on_update = on_update,
                .get_status = get_status,
                .on_granted = on_granted,
                .on_releasing = ignore_event,
                .on_acquire_failed = on_acquire_failed,
                .on_request_failed = on_request_failed,
                .on_session_closed = on_session_closed,
                .on_scope_lost = on_scope_lost,
                .resolve = resolve_name,
                .on_migrated = ignore_event,
                .on_stop = on_stop,
        };
        struct fake_binding *fake = track_allocation(calloc(1, sizeof(*fake)));
        struct binding_config config = { .ops = &ops, .client = register_client() };
        struct key *key = intern_key(spec, name);
        struct pool *pool;

        fixture.router->session_handler.on_message = on_message;
        fake->name = name;
        fake->current_spec = spec;
        CHECK_SYSCALL(pool_get(&pool, fixture.worker, key, spec->options.scope, nullptr) == 0);
        key_unref(key);
        CHECK_SYSCALL(binding_init(&fake->binding, pool, spec, &config) == 0);
        CHECK_SYSCALL(slot_open_lease(fixture.worker->store_context, pool->index, config.client,
                                      &fake->record_ref) == 0);
        binding_join_pool(&fake->binding, pool, &fixture.store->segment->leases[fake->record_ref.index]);
        CHECK_SYSCALL(!spec->options.scope ||
                      scope_join(&fake->binding, spec->options.scope, &(int){ -1 }) == 0);
        profile_set_era(&fake->binding.profile, ERA_LEGACY);
        return fake;
}

void acquire_session(struct fake_binding *fake) {
        binding_set_needs_session(&fake->binding, true);
        binding_wait_for_session(&fake->binding);
        run_pending_work();
}

struct fake_binding *open_binding(const char *options) {
        struct fake_binding *fake = create_binding(create_spec(options), nullptr);

        acquire_session(fake);
        return fake;
}

void close_binding(struct fake_binding *fake) {
        destroy_binding(fake);
        run_pending_work();
}

struct request *send_call(struct fake_binding *fake) {
        const struct message *message = parse_message("{'id':'a','method':'tools/call'}");
        struct session *session = fake->binding.session;
        struct splice splice;

        if (session->lock.is_enabled && !execution_lock_acquire(&fake->binding))
                return nullptr;

        struct request *request = request_new(&fake->binding, message, nullptr);
        splice_init(&splice, message);
        mark_session_stateful(&fake->binding);
        CHECK_SYSCALL(request && dispatch_request(request, session, &splice));
        return request;
}

void cancel_call(struct request *request) {
        request_detach_from_binding(request);
        dispatch_cancel(request, nullptr);
        run_pending_work();
}

struct request *queue_request(struct fake_binding *fake, const struct message *message) {
        struct request *request = request_new(&fake->binding, message, nullptr);

        CHECK_SYSCALL(request && buffer_assign(&request->text, message->text));
        request_set_state(request, REQUEST_QUEUED);
        return request;
}
