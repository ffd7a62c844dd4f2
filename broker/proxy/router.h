#pragma once

#include "broker/pool/worker.h"

/* The workers as a whole. proxy.h has its functions for the frontends. */
struct router {
        struct worker_group *group;
        struct session_handler session_handler;
        struct loop *main_loop;
};

static inline struct worker *router_get_worker(struct router *router, unsigned index) {
        return &router->group->workers[index];
}
