#include "broker/frontend/http/tokens.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <sys/stat.h>

#include "broker/base/log.h"
#include "broker/frontend/http/text.h"

#define MAX_FILE_BYTES (4 * MIB)
#define ADVISED_TOKEN_SIZE 16

struct tokens {
        struct token *items; /* sorted by identity; nullptr when anyone may pass */
        size_t count;
};

static const struct token anyone;

/* Made with the first tokens, before any worker reads it. */
static uint8_t identity_key[crypto_generichash_KEYBYTES];

static struct digest identity_of(struct span secret) {
        struct digest identity;

        crypto_generichash(identity.bytes, sizeof(identity.bytes), (const uint8_t *)secret.data, secret.size,
                           identity_key, sizeof(identity_key));
        return identity;
}

static int compare_tokens(const void *a, const void *b) {
        return memcmp(&((const struct token *)a)->identity, &((const struct token *)b)->identity,
                      sizeof(struct digest));
}

static int read_file(const char *path, struct buffer *text) {
        CLEANUP(fd_closep) int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
        struct stat status;

        if (fd < 0 || fstat(fd, &status) < 0)
                return -errno;
        if (S_ISREG(status.st_mode) && (status.st_mode & S_IROTH))
                log_warning(nullptr, "every user may read the token file %s; run chmod 600 on it", path);

        while (text->size <= MAX_FILE_BYTES) {
                char *room = buffer_reserve(text, 64 * KIB);
                if (!room)
                        return -ENOMEM;
                ssize_t size = read(fd, room, 64 * KIB);
                if (size <= 0)
                        return size < 0 ? -errno : 0;
                text->size += (size_t)size;
        }
        return -EFBIG;
}

/* RFC 6750's b64token. */
static bool is_token(struct span text) {
        while (text.size && text.data[text.size - 1] == '=')
                text.size--;
        for (size_t i = 0; i < text.size; i++)
                if (!isalnum((unsigned char)text.data[i]) && !memchr("-._~+/", text.data[i], 6))
                        return false;
        return text.size > 0;
}

static int add_line(struct tokens *tokens, struct span line, unsigned number, struct buffer *error_message) {
        struct span rest = text_take(&line, "#");
        struct span secret = text_take(&rest, " \t");

        rest = span_trim(rest);
        if (text_is(secret, "Bearer") && rest.size)
                secret = text_take(&rest, " \t");
        if (secret.size == 0)
                return 0;

        struct span tenant = span_trim(rest);
        bool hash_is_inside = line.size && secret.data + secret.size + 1 == line.data;
        if (!is_token(secret) || hash_is_inside) {
                buffer_printf(error_message,
                              "line %u: expected TOKEN [TENANT], where a token has only letters, digits "
                              "and -._~+/, and no quotes",
                              number);
                return -EINVAL;
        }
        if (tenant.size && line.size && tenant.data + tenant.size + 1 == line.data) {
                buffer_printf(error_message, "line %u: a tenant cannot hold #; put a space before a comment",
                              number);
                return -EINVAL;
        }
        if (secret.size < ADVISED_TOKEN_SIZE)
                log_warning(nullptr, "the token on line %u of the token file is short enough to guess",
                            number);

        struct token *token = &tokens->items[tokens->count++];
        *token = (struct token){ .identity = identity_of(secret), .line = number };
        if (tenant.size && !(token->tenant = strndup(tenant.data, tenant.size)))
                return -ENOMEM;
        return 0;
}

static int check_unique(const struct tokens *tokens, struct buffer *error_message) {
        for (size_t i = 1; i < tokens->count; i++) {
                const struct token *a = &tokens->items[i - 1];
                const struct token *b = &tokens->items[i];

                if (digest_equal(&a->identity, &b->identity)) {
                        buffer_printf(error_message, "line %u: the same token as on line %u",
                                      MAX(a->line, b->line), MIN(a->line, b->line));
                        return -EINVAL;
                }
        }
        return 0;
}

static int parse(struct tokens *tokens, struct span text, struct buffer *error_message) {
        size_t line_count = 1;

        if (memchr(text.data, '\0', text.size)) {
                buffer_printf(error_message, "it is UTF-16 or not text; save it as UTF-8");
                return -EINVAL;
        }
        for (size_t i = 0; i < text.size; i++)
                line_count += text.data[i] == '\n';
        tokens->items = calloc(line_count, sizeof(*tokens->items));
        if (!tokens->items)
                return -ENOMEM;

        for (unsigned number = 1; text.size; number++) {
                int r = add_line(tokens, text_take(&text, "\n"), number, error_message);
                if (r < 0)
                        return r;
        }
        qsort(tokens->items, tokens->count, sizeof(*tokens->items), compare_tokens);
        return check_unique(tokens, error_message);
}

static int load(struct tokens *tokens, const char *path, struct buffer *error_message) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        CLEANUP(buffer_deinit) struct buffer cause = {};

        if (sodium_is_zero(identity_key, sizeof(identity_key)))
                crypto_generichash_keygen(identity_key);

        int r = read_file(path, &text);
        if (r == 0)
                r = parse(tokens, span_skip_bom(buffer_span(&text)), &cause);
        if (r == 0 && tokens->count == 0) {
                buffer_printf(&cause, "it holds no token");
                r = -EINVAL;
        }
        if (r < 0)
                buffer_printf(error_message, "token file %s: %s", path,
                              cause.size ? buffer_string(&cause) : strerror(-r));
        return r;
}

int tokens_new(struct tokens **out, const char *path, struct buffer *error_message) {
        struct tokens *tokens = calloc(1, sizeof(*tokens));

        if (!tokens) {
                buffer_printf(error_message, "out of memory");
                return -ENOMEM;
        }
        int r = path ? load(tokens, path, error_message) : 0;
        if (r < 0) {
                tokens_free(tokens);
                return r;
        }
        *out = tokens;
        return 0;
}

struct tokens *tokens_free(struct tokens *tokens) {
        if (!tokens)
                return nullptr;
        for (size_t i = 0; i < tokens->count; i++)
                free(tokens->items[i].tenant);
        free(tokens->items);
        free(tokens);
        return nullptr;
}

const struct token *tokens_find(const struct tokens *tokens, const struct digest *identity) {
        struct token wanted = { .identity = *identity };

        if (!tokens->items)
                return &anyone;
        return bsearch(&wanted, tokens->items, tokens->count, sizeof(wanted), compare_tokens);
}

const struct token *tokens_authenticate(const struct tokens *tokens, struct span authorization) {
        if (!tokens->items)
                return &anyone;
        if (!text_is(text_take(&authorization, " "), "Bearer"))
                return nullptr;

        struct digest identity = identity_of(span_trim(authorization));
        return tokens_find(tokens, &identity);
}
