#include "broker/upstream/http/transfer.h"

#include "broker/upstream/http/url.h"
#include "common/protocol.h"

constexpr unsigned MAX_REDIRECTS = 5;
constexpr long CONNECT_TIMEOUT_SECONDS = 10;
constexpr size_t READ_BYTES = 64 * KIB;
constexpr size_t MAX_RESPONSE_BYTES = LIMIT_MESSAGE_BYTES + READ_BYTES; /* allows for an event's framing */
constexpr size_t MAX_QUOTED_BYTES = 200;

/* A request that races with the server's close of an idle connection fails, and must not be sent again.
 * Common servers close after 5 s, so a connection is reused only if it has been idle for less than 4 s. */
constexpr long IDLE_CONNECTION_SECONDS = 3;

static void on_notification(struct deferred *deferred);

static void schedule_notification(struct transfer *transfer) {
        loop_defer(transfer->loop, &transfer->notification, on_notification);
}

/* Records `prefix` and the redacted `detail`, unless an earlier error is recorded. */
static void record_error(struct transfer *transfer, const char *prefix, const char *detail) {
        if (!transfer->error_message.size) {
                buffer_append(&transfer->error_message, span_from_string(prefix));
                key_redact(transfer->key, span_from_string(detail), &transfer->error_message);
        }
}

static void on_done(struct multi_job *job, CURLcode result) {
        struct transfer *transfer = CONTAINER_OF(job, struct transfer, job);

        if (result != CURLE_OK)
                record_error(transfer, "",
                             *transfer->curl_error ? transfer->curl_error : curl_easy_strerror(result));
        transfer->is_done = true;
        schedule_notification(transfer);
}

/* If a reused connection closes without a response, libcurl retries on a new one. This blocks it for POST. */
static int on_before_request(void *context, char *, char *, int, int) {
        struct transfer *transfer = context;

        if (transfer->was_sent && transfer->verb == HTTP_POST) {
                record_error(transfer, "the connection closed without a response", "");
                return CURL_PREREQFUNC_ABORT;
        }
        transfer->was_sent = true;
        return CURL_PREREQFUNC_OK;
}

static size_t on_header(char *line, size_t, size_t size, void *context) {
        struct transfer *transfer = context;
        const char *type = nullptr;
        long status = 0;

        if (line[0] != '\r' && line[0] != '\n')
                return size;
        curl_easy_getinfo(transfer->job.easy, CURLINFO_RESPONSE_CODE, &status);
        curl_easy_getinfo(transfer->job.easy, CURLINFO_CONTENT_TYPE, &type);
        if (status >= 200) {
                transfer->status = status;
                transfer->is_event_stream =
                        type && strncasecmp(type, "text/event-stream", strlen("text/event-stream")) == 0;
                schedule_notification(transfer);
        }
        return size;
}

static size_t on_data(char *data, size_t, size_t size, void *context) {
        struct transfer *transfer = context;

        if (transfer->is_paused) {
                transfer->is_curl_paused = true;
                return CURL_WRITEFUNC_PAUSE;
        }
        /* The owner of an event stream consumes complete events, and limits the remainder. */
        if (transfer->response.size > MAX_RESPONSE_BYTES * (transfer->is_event_stream ? 2 : 1)) {
                record_error(transfer, "the response exceeds the limit of 64 MiB", "");
                return 0;
        }
        buffer_append(&transfer->response, (struct span){ data, size });
        if (transfer->response.failed) {
                record_error(transfer, "", strerror(ENOMEM));
                return 0;
        }
        if (transfer->is_event_stream)
                schedule_notification(transfer);
        return size;
}

static curl_socket_t on_open_socket(void *, curlsocktype, struct curl_sockaddr *address) {
        return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
}

/* A wrong body length would corrupt the next request on the connection, which may be another client's. */
static bool is_framing_header(const char *line) {
        return strncasecmp(line, "Content-Length:", strlen("Content-Length:")) == 0 ||
               strncasecmp(line, "Transfer-Encoding:", strlen("Transfer-Encoding:")) == 0;
}

/* Ignores a line whose header name is already in the list. Returns false if out of memory. */
static bool add_header(struct transfer *transfer, const char *line) {
        size_t name_size = strcspn(line, ":");

        if (is_framing_header(line))
                return true;
        for (const struct curl_slist *other = transfer->header_list; other; other = other->next)
                if (strncasecmp(other->data, line, name_size) == 0 && strchr(":;", other->data[name_size]))
                        return true;

        struct curl_slist *item = curl_slist_append(nullptr, line);
        if (!item)
                return false;
        if (line[name_size] && !line[name_size + 1 + strspn(line + name_size + 1, " \t")])
                memcpy(item->data + name_size, ";", sizeof(";")); /* libcurl's syntax for an empty value */
        item->next = transfer->header_list;
        transfer->header_list = item;
        return true;
}

static bool add_headers(struct transfer *transfer, const struct buffer *lines) {
        for (size_t offset = 0; offset < lines->size; offset += strlen(lines->data + offset) + 1)
                if (!add_header(transfer, lines->data + offset))
                        return false;
        return true;
}

static bool build_header_list(struct transfer *transfer) {
        const struct string_list *key_headers = &transfer->key->spec->headers;

        transfer->header_list = curl_slist_append(nullptr, "Expect:"); /* avoids the wait for status 100 */
        bool is_built = transfer->header_list && !transfer->headers.failed && !transfer->url.failed &&
                        add_headers(transfer, &transfer->headers) &&
                        add_headers(transfer, &transfer->credentials.lines);
        for (size_t i = key_headers->count; is_built && i > 0; i--)
                is_built = add_header(transfer, key_headers->items[i - 1]);
        return is_built;
}

#define SET(option, value) (curl_easy_setopt(transfer->job.easy, CURLOPT_##option, value) == CURLE_OK)

static bool set_request_options(struct transfer *transfer) {
        if (!SET(URL, transfer_get_url(transfer)) || !SET(HTTPHEADER, transfer->header_list) ||
            !SET(USERAGENT, "mcpool/" MCPOOL_VERSION))
                return false;
        if (transfer->verb == HTTP_POST)
                return SET(POSTFIELDS, transfer->body.data) &&
                       SET(POSTFIELDSIZE_LARGE, (curl_off_t)transfer->body.size);
        return transfer->verb == HTTP_GET || SET(CUSTOMREQUEST, "DELETE");
}

/* Reads the client's environment, never the broker's. */
static const char *get_variable(const struct spec *spec, const char *lower_name, const char *upper_name) {
        return string_list_get_variable(&spec->environment, lower_name)
                       ?: string_list_get_variable(&spec->environment, upper_name);
}

static const char *get_proxy(const struct spec *spec) {
        bool is_secure = strncasecmp(spec->url, "https:", strlen("https:")) == 0;
        const char *proxy = is_secure ? get_variable(spec, "https_proxy", "HTTPS_PROXY")
                                      : get_variable(spec, "http_proxy", "HTTP_PROXY");

        if (!proxy || !*proxy)
                proxy = get_variable(spec, "all_proxy", "ALL_PROXY");
        return proxy ?: "";
}

/* HTTP/1.1, so that a stream can be closed or paused without affecting another client's. */
static bool set_connection_options(struct transfer *transfer) {
        const struct spec *spec = transfer->key->spec;
        const char *no_proxy = get_variable(spec, "no_proxy", "NO_PROXY") ?: "localhost,127.0.0.1,::1";

        return SET(PROTOCOLS_STR, "http,https") && SET(HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) &&
               SET(PROXY, get_proxy(spec)) && SET(NOPROXY, no_proxy) && SET(SUPPRESS_CONNECT_HEADERS, 1L) &&
               SET(CONNECTTIMEOUT, CONNECT_TIMEOUT_SECONDS) && SET(MAXAGE_CONN, IDLE_CONNECTION_SECONDS) &&
               SET(TCP_KEEPALIVE, 1L) && SET(NOSIGNAL, 1L) &&
               SET(QUICK_EXIT, 1L) /* an abort does not wait for the resolver */ &&
               SET(BUFFERSIZE, (long)READ_BYTES);
}

/* Without CAPATH, libcurl caches the parsed CA bundle instead of parsing it for each connection. */
static bool set_tls_options(struct transfer *transfer) {
        CLEANUP(buffer_deinit) struct buffer path = {};
        const struct spec *spec = transfer->key->spec;
        const char *file = spec->options.ca_file;

        if (file)
                buffer_printf(&path, "%s/%s", *file == '/' ? "" : spec->directory, file + (*file == '/'));
        return SET(CAPATH, (char *)nullptr) && !path.failed &&
               (!file || (SET(CAINFO, buffer_to_string(&path)) && SET(CA_CACHE_TIMEOUT, 60L)));
}

static bool submit_request(struct transfer *transfer) {
        return build_header_list(transfer) && multi_acquire_handle(transfer->loop, &transfer->job) &&
               set_request_options(transfer) && set_connection_options(transfer) &&
               set_tls_options(transfer) && SET(PREREQFUNCTION, on_before_request) &&
               SET(PREREQDATA, transfer) && SET(HEADERFUNCTION, on_header) && SET(HEADERDATA, transfer) &&
               SET(WRITEFUNCTION, on_data) && SET(WRITEDATA, transfer) &&
               SET(OPENSOCKETFUNCTION, on_open_socket) && SET(ERRORBUFFER, transfer->curl_error) &&
               multi_start_job(&transfer->job);
}

static void on_credentials_ready(struct credentials *credentials, const char *error_message) {
        struct transfer *transfer = CONTAINER_OF(credentials, struct transfer, credentials);

        if (!error_message && submit_request(transfer))
                return;
        record_error(transfer, error_message ? "the header command failed: " : "libcurl setup failed",
                     error_message);
        transfer->is_done = true;
        schedule_notification(transfer);
}

static void start_attempt(struct transfer *transfer, bool force_refresh) {
        int r = 0;

        transfer_stop(transfer);
        transfer->status = 0;
        transfer->is_event_stream = transfer->was_sent = transfer->is_done = false;
        transfer->curl_error[0] = '\0';
        buffer_clear(&transfer->response);
        buffer_clear(&transfer->error_message);

        if (transfer->key->spec->options.header_command)
                r = credentials_get(&transfer->credentials, transfer->loop, transfer->key, force_refresh);
        if (r != CREDENTIALS_E_PENDING)
                on_credentials_ready(&transfer->credentials, r < 0 ? strerror(-r) : nullptr);
}

/* 303 means that the request has been processed, so only a GET follows it. */
static bool is_redirect(const struct transfer *transfer) {
        long status = transfer->status;

        return status == 307 || status == 308 ||
               (transfer->verb != HTTP_POST && (status == 301 || status == 302)) ||
               (transfer->verb == HTTP_GET && status == 303);
}

/* Sets `url` from the Location header. Returns false if the redirect cannot be followed. */
static bool apply_redirect(struct transfer *transfer) {
        const char *location = transfer_get_header(transfer, "Location");

        if (!location || transfer->error_message.size)
                return false;
        if (++transfer->redirect_count > MAX_REDIRECTS)
                record_error(transfer, "too many redirects; the limit is 5", "");
        else if (url_resolve_same_origin(&transfer->url, transfer_get_url(transfer), location,
                                         &transfer->error_message))
                return true;
        transfer->was_sent = false;
        return false;
}

static void on_notification(struct deferred *deferred) {
        struct transfer *transfer = CONTAINER_OF(deferred, struct transfer, notification);

        if (!transfer_is_ok(transfer) && !transfer->is_done)
                return; /* an error response is reported only when it is complete */

        if (is_redirect(transfer) && apply_redirect(transfer)) {
                start_attempt(transfer, false);
        } else if (transfer->status == HTTP_UNAUTHORIZED && transfer->key->spec->options.header_command &&
                   !transfer->has_refreshed) {
                transfer->has_refreshed = true;
                start_attempt(transfer, true);
        } else {
                if (!transfer_is_ok(transfer))
                        buffer_to_string(&transfer->response); /* adds the NUL that strcasestr() needs */
                transfer->on_progress(transfer);
        }
}

void transfer_init(struct transfer *transfer, struct loop *loop, struct key *key,
                   void (*on_progress)(struct transfer *transfer)) {
        *transfer = (struct transfer){ .loop = loop, .key = key, .on_progress = on_progress };
        transfer->job = (struct multi_job){ .on_done = on_done };
        transfer->credentials = (struct credentials){ .on_ready = on_credentials_ready };
}

void transfer_deinit(struct transfer *transfer) {
        transfer_stop(transfer);
        buffer_deinit(&transfer->url);
        buffer_deinit(&transfer->headers);
        buffer_deinit(&transfer->response);
        buffer_deinit(&transfer->error_message);
}

void transfer_start(struct transfer *transfer, enum http_verb verb, struct span url, struct buffer headers,
                    struct span body) {
        if (url.size) {
                buffer_clear(&transfer->url);
                buffer_append(&transfer->url, url);
        }
        buffer_deinit(&transfer->headers);
        transfer->headers = headers;
        transfer->verb = verb;
        transfer->body = body;
        transfer->redirect_count = 0;
        transfer->has_refreshed = false;
        start_attempt(transfer, false);
}

void transfer_stop(struct transfer *transfer) {
        multi_release_handle(&transfer->job);
        curl_slist_free_all(transfer->header_list);
        transfer->header_list = nullptr;
        transfer->is_curl_paused = false;
        credentials_deinit(&transfer->credentials);
        loop_cancel_deferred(transfer->loop, &transfer->notification);
}

void transfer_pause(struct transfer *transfer, bool is_paused) {
        transfer->is_paused = is_paused;
        if (is_paused || !transfer->is_curl_paused)
                return;
        transfer->is_curl_paused = false;

        CURLcode result = curl_easy_pause(transfer->job.easy, CURLPAUSE_CONT);
        if (result != CURLE_OK)
                on_done(&transfer->job, result);
}

const char *transfer_get_url(const struct transfer *transfer) {
        return transfer->url.size ? transfer->url.data : transfer->key->spec->url;
}

const char *transfer_get_header(const struct transfer *transfer, const char *name) {
        struct curl_header *header;
        CURLHcode result = curl_easy_header(transfer->job.easy, name, 0, CURLH_HEADER, -1, &header);

        return result == CURLHE_OK ? header->value : nullptr;
}

bool transfer_body_contains(const struct transfer *transfer, const char *text) {
        return transfer->response.size && !transfer->response.failed &&
               strcasestr(transfer->response.data, text);
}

static bool is_auth_failure(const struct transfer *transfer) {
        return transfer->status == HTTP_UNAUTHORIZED || transfer->status == HTTP_FORBIDDEN ||
               transfer->status == HTTP_PROXY_UNAUTHORIZED;
}

bool transfer_is_rejected(const struct transfer *transfer) {
        return transfer->status / 100 == 4 && !is_auth_failure(transfer) &&
               transfer->status != HTTP_TIMEOUT && transfer->status != HTTP_TOO_MANY_REQUESTS;
}

/* A body may echo credentials. key_redact() hides the key's, but not those from --header-command. */
static void quote_response_body(const struct transfer *transfer, struct buffer *out) {
        CLEANUP(buffer_deinit) struct buffer redacted = {};

        if (!transfer->response.size || transfer->response.size > READ_BYTES ||
            transfer->key->spec->options.header_command)
                return;
        key_redact(transfer->key, buffer_to_span(&transfer->response), &redacted);
        buffer_append(out, SPAN(": "));
        buffer_append_printable(out, (struct span){ redacted.data, MIN(redacted.size, MAX_QUOTED_BYTES) });
}

void transfer_format_error(const struct transfer *transfer, bool should_quote_body, struct buffer *out) {
        if (transfer->error_message.size) {
                buffer_append_printable(out, buffer_to_span(&transfer->error_message));
                return;
        }
        buffer_printf(out, "the server returned HTTP %ld", transfer->status);
        if (is_auth_failure(transfer))
                buffer_printf(out, "; check the credentials in --header or --header-command");
        else if (should_quote_body)
                quote_response_body(transfer, out);
}
