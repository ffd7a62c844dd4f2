#pragma once

#include <microhttpd.h>

#include "broker/base/loop.h"
#include "broker/frontend/http/address.h"

/* Runs libmicrohttpd on one worker's loop, and adds an accept pause for when descriptors run out, deadlines
 * for slow senders, and detection of a disconnect while a connection is suspended. */
struct httpd;

struct httpd_connection {
        LIST_ENTRY(httpd_connection) link;
        struct httpd *httpd;
        struct MHD_Connection *handle;
        int fd;
        struct timer deadline; /* for receiving; aborts the connection */
        bool is_suspended;
        bool is_disconnected;
        struct http_transaction *transaction; /* the current request, or nullptr */
};

/* The events of one request. Returning false closes the connection. */
struct httpd_events {
        bool (*on_headers)(void *context, struct httpd_connection *connection, const char *method,
                           const char *path, struct http_transaction **out);
        void (*on_body)(struct http_transaction *transaction, struct span part);
        /* Repeated if the connection is resumed with no response queued. */
        bool (*on_body_complete)(void *context, struct http_transaction *transaction);
        void (*on_ended)(struct http_transaction *transaction);
};

/* Call before `loop` runs. Sets the port of `address` if it is 0. Returns 0 or -errno. */
[[nodiscard]] int httpd_new(struct httpd **out, struct loop *loop, union address *address,
                            const struct httpd_events *events, void *context);
struct httpd *httpd_free(struct httpd *httpd); /* after `loop` has ended */
void httpd_stop_accepting(struct httpd *httpd);

/* Only from libmicrohttpd's callback for `connection`. The second may repeat on_body_complete() instead. */
void httpd_suspend(struct httpd_connection *connection);
void httpd_await_response(struct httpd_connection *connection);

void httpd_resume(struct httpd_connection *connection); /* at the end of this loop iteration */
void httpd_abort(struct httpd_connection *connection);  /* as if the client had disconnected */
