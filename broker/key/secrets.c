#include "broker/key/secrets.h"

#include <ctype.h>
#include <curl/curl.h>

#include "broker/base/string_set.h"
#include "broker/key/display_name.h"
#include "common/json.h"

#define REDACTED_TEXT "[hidden]"
#define WHITESPACE " \t\r\n"

constexpr size_t MIN_NAMED_SECRET_BYTES = 3;       /* for a value that its name marks as a secret */
constexpr size_t MIN_UNNAMED_SECRET_BYTES = 8;     /* redacting shorter values would remove ordinary words */
constexpr size_t MAX_EMBEDDED_SECRET_BYTES = 1024; /* keeps the scan of a value linear in its size */

static bool is_secret_name(struct span name) {
        while (name.size && !SPAN_HAS_PREFIX_NOCASE(name, "TOKEN", "KEY", "SECRET", "PASS", "AUTH",
                                                    "CREDENTIAL", "_PWD", "COOKIE"))
                name = span_skip(name, 1);
        return name.size > 0;
}

static void add_secret(struct buffer *secrets, struct span secret, size_t min_size) {
        if (secret.size >= min_size)
                buffer_append(secrets, (struct span){ (const char *)&secret, sizeof(secret) });
}

/* Adds `value` and its parts: the token of "Bearer TOKEN", the password in a URL, each line of a PEM key. */
static void add_with_parts(struct buffer *secrets, struct span value, size_t min_size) {
        add_secret(secrets, value, min_size);
        for (struct span remaining = value; remaining.size;) {
                struct span part = span_split_any(&remaining, WHITESPACE ":=&?/@,;\"'");

                if (part.size < value.size)
                        add_secret(secrets, part, MIN_UNNAMED_SECRET_BYTES);
        }
}

/* Paths are useful in error messages, so a path is a secret only if `name` marks it as one. */
static void add_named_value(struct buffer *secrets, struct span name, const char *value) {
        if (is_secret_name(name))
                add_with_parts(secrets, span_from_string(value), MIN_NAMED_SECRET_BYTES);
        else if (value[0] != '/' && strncmp(value, "./", 2) != 0)
                add_with_parts(secrets, span_from_string(value), MIN_UNNAMED_SECRET_BYTES);
}

/* `pair` is a name and a value, with `separator` between them. */
static void add_pair(struct buffer *secrets, const char *pair, char separator) {
        const char *value = strchr(pair, separator);

        if (value)
                add_named_value(secrets, span_from_range(pair, value), value + 1 + strspn(value + 1, " "));
}

/* Returns the prefix of `text` before any of `delimiters`, limited to MAX_EMBEDDED_SECRET_BYTES. */
static struct span get_prefix(const char *text, const char *delimiters) {
        size_t size = 0;

        while (size < MAX_EMBEDDED_SECRET_BYTES && !strchr(delimiters, text[size]))
                size++;
        return (struct span){ text, size };
}

/* Adds the password of USER:PASSWORD@HOST at the start of `text`, which ends before any of `delimiters`. */
static void add_userinfo_password(struct buffer *secrets, const char *text, const char *delimiters) {
        struct span authority = get_prefix(text, delimiters);
        const char *colon = memchr(authority.data, ':', authority.size);
        const char *at_sign = memrchr(authority.data, '@', authority.size);

        if (colon && at_sign && colon < at_sign)
                add_secret(secrets, span_from_range(colon + 1, at_sign), MIN_NAMED_SECRET_BYTES);
}

/* Returns whether the name before `separator`, which points into `text`, is that of a secret. */
static bool follows_secret_name(const char *text, const char *separator) {
        const char *end = separator;

        while (end > text && strchr(" \"'", end[-1]))
                end--;

        const char *start = end;
        while (start > text && (isalnum((uint8_t)start[-1]) || strchr("_-.", start[-1])))
                start--;

        /* PWD is the working directory as a variable, but the password in a connection string. */
        struct span name = span_from_range(start, end);
        return is_secret_name(name) || SPAN_HAS_PREFIX_NOCASE(span_get_suffix(name, strlen("pwd")), "pwd");
}

/* The syntax around `value` is unknown, so this adds it as each common syntax would delimit it. */
static void add_embedded_value(struct buffer *secrets, const char *value) {
        static const char *const delimiter_sets[] = { "&#", ";", WHITESPACE, ("&#;,\"'" WHITESPACE) };
        size_t previous_size = 0;

        value += strspn(value, " ");
        if (value[0] == '"' || value[0] == '\'' || value[0] == '{') {
                const char closing[] = { (char)(value[0] == '{' ? '}' : value[0]), '\0' };

                add_secret(secrets, get_prefix(value + 1, closing), MIN_NAMED_SECRET_BYTES);
                return;
        }
        for (size_t i = 0; i < ARRAY_SIZE(delimiter_sets); i++) {
                struct span secret = get_prefix(value, delimiter_sets[i]);

                if (secret.size != previous_size)
                        add_secret(secrets, secret, MIN_NAMED_SECRET_BYTES);
                previous_size = secret.size;
        }
}

/* Adds passwords in URLs, and the values of secret-like names in queries, connection strings and JSON. */
static void add_embedded_secrets(struct buffer *secrets, const char *text) {
        add_userinfo_password(secrets, text, "/" WHITESPACE); /* no scheme, as in Go's MySQL DSN */
        for (const char *cursor = text; (cursor = strpbrk(cursor, ":=")); cursor++) {
                bool is_assignment =
                        *cursor == '=' || (cursor > text && (cursor[-1] == '"' || cursor[-1] == '\''));

                if (is_assignment && follows_secret_name(text, cursor))
                        add_embedded_value(secrets, cursor + 1);
                if (strncmp(cursor, "://", 3) == 0) {
                        add_userinfo_password(secrets, cursor + 3, "/?#" WHITESPACE);
                        /* Many drivers accept these three characters unescaped in a password. */
                        if (!memchr(cursor, '@', 3 + get_prefix(cursor + 3, "/?#").size))
                                add_userinfo_password(secrets, cursor + 3, WHITESPACE);
                }
        }
}

static void add_arguments(struct buffer *secrets, const struct spec *spec) {
        size_t program = spec->executable ? find_program_argument(spec) : 0;

        for (size_t i = 1; i < spec->arguments.count; i++) {
                const char *argument = spec->arguments.items[i], *previous = spec->arguments.items[i - 1];

                add_pair(secrets, argument, '=');
                add_embedded_secrets(secrets, argument);
                if (argument[0] == '-' && argument[1] && argument[1] != '-')
                        add_named_value(secrets, SPAN_NONE, argument + 2); /* as in -pPASSWORD */
                if (i != program && argument[0] != '-')
                        add_named_value(secrets, previous[0] == '-' ? span_from_string(previous) : SPAN_NONE,
                                        argument);
        }
}

static void add_url(struct buffer *secrets, const char *url) {
        struct span host = get_url_host(url);

        add_embedded_secrets(secrets, url);
        add_with_parts(secrets, span_from_range(url, host.data), SIZE_MAX);
        add_with_parts(secrets, span_from_string(host.data + host.size), MIN_UNNAMED_SECRET_BYTES);
}

void secrets_find(const struct spec *spec, struct buffer *secrets) {
        add_arguments(secrets, spec);
        for (size_t i = 0; i < spec->environment.count; i++) {
                const char *variable = spec->environment.items[i];
                struct span name = { variable, strcspn(variable, "=") };

                if (!SPAN_IS_ONE_OF(name, "USER", "LOGNAME", "HOSTNAME", "LANG", "LC_ALL", "TERM", "PATH",
                                    "NODE_ENV"))
                        add_pair(secrets, variable, '=');
                if (variable[name.size])
                        add_embedded_secrets(secrets, variable + name.size + 1);
        }
        for (size_t i = 0; i < spec->headers.count; i++) {
                const char *header = spec->headers.items[i], *value = strchrnul(header, ':');

                add_pair(secrets, header, ':');
                add_embedded_secrets(secrets, value + strspn(value, ": "));
        }
        if (spec->url)
                add_url(secrets, spec->url);
}

/* `is_secret` has one element for each byte of `text`. */
static void mark_occurrences(bool *is_secret, struct span text, struct span secret) {
        const char *end = text.data + text.size;

        for (const char *match = text.data;
             (match = memmem(match, (size_t)(end - match), secret.data, secret.size)); match += secret.size)
                memset(is_secret + (match - text.data), true, secret.size);
}

/* Marks `secret` both verbatim and JSON-escaped. */
static void mark_encodings(bool *is_secret, struct span text, struct span secret, struct buffer *scratch) {
        mark_occurrences(is_secret, text, secret);
        if (!memchr(text.data, '\\', text.size))
                return;
        buffer_clear(scratch);
        json_encode_string(scratch, secret);
        if (scratch->failed)
                memset(is_secret, true, text.size);
        else if (scratch->size - 2 != secret.size)
                mark_occurrences(is_secret, text, (struct span){ scratch->data + 1, scratch->size - 2 });
}

/* With `is_form`, "+" also decodes to a space, as in the query of a URL. */
static void mark_percent_decoded(bool *is_secret, struct span text, struct span secret, bool is_form,
                                 struct buffer *scratch) {
        if (!memchr(secret.data, is_form ? '+' : '%', secret.size))
                return;

        char *encoded = strndup(secret.data, secret.size);
        for (char *plus = encoded; is_form && plus && (plus = strchr(plus, '+'));)
                *plus = ' ';

        int size = 0;
        char *decoded = encoded ? curl_easy_unescape(nullptr, encoded, 0, &size) : nullptr;
        if (!decoded)
                memset(is_secret, true, text.size);
        else if ((size_t)size >= MIN_NAMED_SECRET_BYTES)
                mark_encodings(is_secret, text, (struct span){ decoded, (size_t)size }, scratch);
        curl_free(decoded);
        free(encoded);
}

/* Secrets may overlap, so all are marked before any is replaced. */
void secrets_redact(const struct buffer *secrets, struct span text, struct buffer *out) {
        CLEANUP(buffer_deinit) struct buffer scratch = {};
        const struct span *spans = (const void *)secrets->data;
        CLEANUP(freep) bool *is_secret = text.size && !secrets->failed ? calloc(text.size, 1) : nullptr;

        if (!is_secret) {
                buffer_append(out, text.size ? SPAN(REDACTED_TEXT) : SPAN_NONE);
                return;
        }
        for (size_t i = 0; i < secrets->size / sizeof(*spans); i++) {
                mark_encodings(is_secret, text, spans[i], &scratch);
                mark_percent_decoded(is_secret, text, spans[i], false, &scratch);
                mark_percent_decoded(is_secret, text, spans[i], true, &scratch);
        }
        for (size_t start = 0, end = 0; start < text.size; start = end) {
                while (end < text.size && is_secret[end] == is_secret[start])
                        end++;
                buffer_append(out, is_secret[start] ? SPAN(REDACTED_TEXT)
                                                    : (struct span){ text.data + start, end - start });
        }
}
