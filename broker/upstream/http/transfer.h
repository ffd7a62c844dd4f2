#pragma once

#include "broker/upstream/http/credentials.h"
#include "broker/upstream/http/curl_multi.h"

/* One HTTP request and its response, with a key's URL, headers, proxy and CA file. It follows same-origin
 * redirects, and retries once with new credentials after a 401. In no other case is a POST sent again. */

enum http_verb {
        HTTP_POST,
        HTTP_GET,
        HTTP_DELETE,
};

enum http_status {
        HTTP_ACCEPTED = 202,
        HTTP_BAD_REQUEST = 400,
        HTTP_UNAUTHORIZED = 401,
        HTTP_FORBIDDEN = 403,
        HTTP_NOT_FOUND = 404,
        HTTP_BAD_METHOD = 405,
        HTTP_PROXY_UNAUTHORIZED = 407,
        HTTP_TIMEOUT = 408,
        HTTP_CONFLICT = 409,
        HTTP_TOO_MANY_REQUESTS = 429,
        HTTP_SERVER_ERROR = 500,
        HTTP_NOT_IMPLEMENTED = 501,
};

struct transfer {
        long status; /* 0 until the response headers are complete */
        bool is_event_stream;
        struct buffer response; /* the body so far; the owner may consume it */
        bool was_sent;          /* the server may have received the request */
        bool is_done;
        struct buffer error_message; /* empty unless the transfer was aborted; contains no secret */

        struct loop *loop;
        struct key *key; /* borrowed */
        void (*on_progress)(struct transfer *transfer);
        enum http_verb verb;
        struct buffer url; /* NUL-terminated, or empty for the key's URL; updated by redirects */
        struct buffer headers;
        struct span body;
        struct multi_job job;
        struct curl_slist *header_list;
        struct credentials credentials;
        struct deferred notification;
        unsigned redirect_count;
        bool has_refreshed;
        bool is_paused;
        bool is_curl_paused; /* on_data() has returned CURL_WRITEFUNC_PAUSE */
        char curl_error[CURL_ERROR_SIZE];
};

/* `on_progress` runs from the loop when the response grows or ends. It may stop, start or free `transfer`. */
void transfer_init(struct transfer *transfer, struct loop *loop, struct key *key,
                   void (*on_progress)(struct transfer *transfer));
void transfer_deinit(struct transfer *transfer);

/* Stops any earlier request. `url` includes its NUL; an absent one keeps the current URL. Takes `headers`,
 * which are in the format of header_lines.h and override the key's. Borrows `body`. */
void transfer_start(struct transfer *transfer, enum http_verb verb, struct span url, struct buffer headers,
                    struct span body);
void transfer_stop(struct transfer *transfer); /* closes the connection, unless the response had ended */
void transfer_pause(struct transfer *transfer, bool is_paused);

const char *transfer_get_url(const struct transfer *transfer);
const char *transfer_get_header(const struct transfer *transfer, const char *name); /* nullptr if absent */

/* Appends `error_message`, or else the HTTP status and, if `should_quote_body`, the start of the body. */
void transfer_format_error(const struct transfer *transfer, bool should_quote_body, struct buffer *out);
bool transfer_body_contains(const struct transfer *transfer, const char *text); /* non-2xx; ignores case */

static inline bool transfer_is_ok(const struct transfer *transfer) {
        return transfer->status / 100 == 2;
}

/* True for a 4xx status other than those for authentication, timeout and rate limit. */
bool transfer_is_rejected(const struct transfer *transfer);
