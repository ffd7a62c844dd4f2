/* Routes a progress notification to the client of its request, with that client's own token. */

#include "broker/proxy/filter.h"

/* A single-use session's tokens are not remapped, so its client also gets those that no request has. */
static enum filter_result route_unmapped(struct session *session, const struct message *progress) {
        const struct request *request, *found = nullptr;

        TAILQ_FOREACH(request, &session->requests.all, entry.link) {
                if (request->progress_token.size &&
                    span_equal(request->progress_token, progress->progress_token))
                        found = request;
                if (found && found->binding)
                        break;
        }
        if (found && !found->binding)
                return FILTER_DROPPED;
        lease_deliver(session_get_lease(session), progress, found);
        return FILTER_HANDLED;
}

static enum filter_result on_notification(struct session *session, const struct message *progress,
                                          struct request *) {
        const struct binding *holder = session_get_holder(session);

        if (progress->method != METHOD_PROGRESS)
                return FILTER_CONTINUE;
        if (holder && holder->policy->is_single_use)
                return route_unmapped(session, progress);

        const struct request *request = request_table_find_json(&session->requests, progress->progress_token);
        if (!request)
                return FILTER_CONTINUE;
        if (!request->binding || !request->progress_token.size)
                return FILTER_DROPPED;
        lease_send_replacing(lease_from_binding(request->binding), progress, progress->progress_token,
                             request->progress_token, request->context);
        return FILTER_HANDLED;
}

struct filter progress_filter = { .on_notification = on_notification };
