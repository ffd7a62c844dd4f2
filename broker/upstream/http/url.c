#include "broker/upstream/http/url.h"

#include <curl/curl.h>

#include "common/error.h"

static void url_freep(CURLU **url) {
        curl_url_cleanup(*url);
}

static void part_freep(char **part) {
        curl_free(*part);
}

static bool append_origin(struct buffer *out, CURLU *url) {
        CLEANUP(part_freep) char *scheme = nullptr, *host = nullptr, *port = nullptr;

        if (curl_url_get(url, CURLUPART_SCHEME, &scheme, 0) || curl_url_get(url, CURLUPART_HOST, &host, 0) ||
            curl_url_get(url, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT))
                return false;
        buffer_printf(out, "%s://%s:%s", scheme, host, port);
        return !out->failed;
}

static bool copy_part(CURLU *to, CURLU *from, CURLUPart part, CURLUcode absent_code) {
        CLEANUP(part_freep) char *text = nullptr;
        CURLUcode result = curl_url_get(from, part, &text, 0);

        return (result == CURLUE_OK || result == absent_code) && curl_url_set(to, part, text, 0) == CURLUE_OK;
}

bool url_resolve_same_origin(struct buffer *out, const char *base, const char *reference,
                             struct buffer *error_message) {
        CLEANUP(url_freep) CURLU *from = curl_url(), *to = curl_url();
        CLEANUP(buffer_deinit) struct buffer old_origin = {}, new_origin = {};
        CLEANUP(part_freep) char *text = nullptr;

        if (!from || !to || curl_url_set(from, CURLUPART_URL, base, 0) ||
            curl_url_set(to, CURLUPART_URL, base, 0) || curl_url_set(to, CURLUPART_URL, reference, 0) ||
            !append_origin(&old_origin, from) || !append_origin(&new_origin, to) ||
            !copy_part(to, from, CURLUPART_USER, CURLUE_NO_USER) ||
            !copy_part(to, from, CURLUPART_PASSWORD, CURLUE_NO_PASSWORD) ||
            curl_url_get(to, CURLUPART_URL, &text, 0))
                return error_format(error_message, false, "the server's redirect or endpoint URL is invalid");
        if (strcasecmp(buffer_to_string(&old_origin), buffer_to_string(&new_origin)) != 0) {
                buffer_printf(error_message, "the server's redirect or endpoint has another origin, ");
                buffer_append_printable(error_message, buffer_to_span(&new_origin));
                return error_format(error_message, false,
                                    "; nothing was sent to it; if you trust it, use it as the URL");
        }
        if (!buffer_assign(out, (struct span){ text, strlen(text) + 1 }))
                return error_format(error_message, false, "out of memory");
        return true;
}
