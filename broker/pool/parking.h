#pragma once

#include "broker/pool/binding.h"

/*
 * With --park-after, a private session that has seen only initialize and list requests holds no state, so its
 * process can be stopped and started again later. For the same reason, clients that start together can
 * coalesce: they get the initialize response and the lists of one session, and begin parked.
 */
struct parking {
        struct timer timer;
        struct binding_list coalesced;
        bool has_background_activity;
};

void parking_init(struct session *session);
void parking_start(struct session *session);   /* it has become ready */
void parking_disable(struct session *session); /* coalesced bindings leave it */
void parking_on_unsolicited_message(struct session *session);
void parking_on_background_activity(struct session *session); /* coalesced bindings get their own sessions */

bool parking_is_allowed(struct binding *binding);
bool parking_try_coalesce(struct binding *binding);

/* The session's own client may never send what `binding` waits for, so this ends the coalescing soon. */
void parking_wait_for_holder(struct binding *binding);
