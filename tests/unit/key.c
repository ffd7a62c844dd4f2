#include "broker/key/key.h"

#include <sodium.h>

#include "broker/key/display_name.h"
#include "tests/support/support.h"

#define LIST(...) ((char *const *)(const char *const[]){ __VA_ARGS__, nullptr })

static struct key *make_key(char *const *arguments, char *const *environment) {
        CLEANUP(spec_freep) struct spec *spec = nullptr;
        struct key *key;

        CHECK_SYSCALL(spec_new(&spec) == 0 && string_list_add_all(&spec->arguments, arguments) == 0 &&
                      string_list_add_all(&spec->environment, environment) == 0);
        spec->executable = strdup(format_string("/usr/bin/%s", arguments[0]));
        CHECK_SYSCALL(key_intern(&key, spec, nullptr) == 0);
        return key;
}

static const char *redact_text(const struct key *key, const char *text) {
        CLEANUP(buffer_deinit) struct buffer out = {};

        key_redact(key, span_from_string(text), &out);
        return format_string("%s", buffer_to_string(&out));
}

static const char *format_digest(const struct digest *digest) {
        char hex[2 * sizeof(digest->bytes) + 1];

        return format_string("%s", sodium_bin2hex(hex, sizeof(hex), digest->bytes, sizeof(digest->bytes)));
}

/* The journal and the scope file store these digests. The values are those of a little-endian machine. */
Test(key, persisted_digests_are_stable) {
        struct key *key = make_key(LIST("s", "--flag"), LIST("A=1")), *named_key;
        struct digest identity;

        ASSERT_TEXT(format_digest(&key->digest),
                    "8c400d81207a387a0f2826aedd382c1436628047a106e6144d2b815eb6c965dc");
        CHECK_SYSCALL(key_intern(&named_key, key->spec, "name") == 0 &&
                      key_get_scope_identity(&identity, named_key, nullptr) == 0);
        ASSERT_TEXT(format_digest(&identity),
                    "62a3dac534640062497a649c0bd91b82591129bde9065b2c97fec3116d853a85");
}

Test(key, display_name_of_a_url_is_its_verbatim_host_and_port) {
        static const char *const cases[][2] = {
                { "https://example.com/token?key=a@b", "example.com" },
                { "http://user:p@ss@example.com:8080/mcp", "example.com:8080" },
                { "http://[0:0::1]:080#fragment", "[0:0::1]:080" },
                { "http://127.1:99999", "127.1:99999" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                struct span name = get_display_name(&(struct spec){ .url = (char *)cases[i][0] });

                ASSERT_TEXT(format_string("%.*s", SPAN_ARGS(name)), cases[i][1]);
        }
}

Test(key, ignores_environment_order_and_volatile_variables) {
        cr_assert_eq(make_key(LIST("s"), LIST("A=1", "B=2", "SHLVL=3")),
                     make_key(LIST("s"), LIST("B=2", "TMUX_PANE=%1", "A=1")));
}

Test(key, process_settings_split_a_key_without_changing_its_stored_digest) {
        struct key *original = make_key(LIST("s"), nullptr), *modified = nullptr;
        CLEANUP(spec_freep) struct spec *spec = nullptr;

        CHECK_SYSCALL(spec_copy(&spec, original->spec) == 0);
        spec->settings = (struct process_settings){ .oom_score_adj = 1, .is_present = 1 };
        CHECK_SYSCALL(key_intern(&modified, spec, nullptr) == 0);
        cr_assert_neq(modified, original);
        cr_assert(digest_equal(&modified->digest, &original->digest));
        ASSERT_TEXT(modified->difference_summary, "oom_score_adj");
}

Test(key, distinguishes_field_boundaries) {
        cr_assert_neq(make_key(LIST("s", "a", "b"), nullptr), make_key(LIST("s", "ab"), nullptr));
        cr_assert_neq(make_key(LIST("s", "A=1"), nullptr), make_key(LIST("s"), LIST("A=1")));
        cr_assert_neq(make_key(LIST("s", ""), nullptr), make_key(LIST("s"), nullptr));
}

Test(key, difference_summary_has_names_and_no_values) {
        make_key(LIST("s"), LIST("A=1", "TOKEN=first"));
        ASSERT_TEXT(make_key(LIST("s"), LIST("A=1", "TOKEN=second", "Z=1"))->difference_summary,
                    "$TOKEN, $Z");
}

Test(key, display_name_of_a_container_is_its_image) {
        ASSERT_TEXT(make_key(LIST("docker", "run", "-i", "--rm", "mcp/fetch"), nullptr)->name, "fetch");
        ASSERT_TEXT(make_key(LIST("podman", "run", "-e", "TOKEN", "--cpus=2", "localhost:5000/a/notes:1.2",
                                  "hunter2"),
                             nullptr)
                            ->name,
                    "notes");
        ASSERT_TEXT(make_key(LIST("docker", "run", "notes@sha256:0a1b"), nullptr)->name, "notes");
        ASSERT_TEXT(make_key(LIST("docker", "run", "--secret", "hunter2", "notes"), nullptr)->name, "docker");
        ASSERT_TEXT(make_key(LIST("docker", "run", "-e"), nullptr)->name, "docker");
}

Test(key, display_name_is_the_program_and_never_an_argument_value) {
        ASSERT_TEXT(make_key(LIST("npx", "-y", "@scope/server-x", "hunter2"), nullptr)->name, "server-x");
        ASSERT_TEXT(make_key(LIST("npx", "--token", "hunter2", "server"), nullptr)->name, "npx");
        ASSERT_TEXT(make_key(LIST("node", "/opt/notes/dist/index.js"), nullptr)->name, "notes");
        ASSERT_TEXT(make_key(LIST("node", "./index.js"), nullptr)->name, "index.js");
        ASSERT_TEXT(make_key(LIST("npx", "@stripe/mcp@latest"), nullptr)->name, "stripe/mcp");
        ASSERT_TEXT(make_key(LIST("npx", "notes@1.2.3"), nullptr)->name, "notes");
        ASSERT_TEXT(make_key(LIST("server", "hunter2"), nullptr)->name, "server");
}

Test(key, display_name_skips_launcher_options) {
        ASSERT_TEXT(make_key(LIST("uv", "--directory", "/srv/a", "run", "weather.py"), nullptr)->name,
                    "weather.py");
        ASSERT_TEXT(make_key(LIST("uvx", "--from", "git+https://a/b", "notes"), nullptr)->name, "notes");
        ASSERT_TEXT(make_key(LIST("uv", "run", "python3.12", "-m", "python_notes"), nullptr)->name,
                    "python_notes");
        ASSERT_TEXT(make_key(LIST("deno", "run", "-A", "--env=a", "notes.ts"), nullptr)->name, "notes.ts");
        ASSERT_TEXT(make_key(LIST("env", "TOKEN=hunter2", "node", "notes.js"), nullptr)->name, "notes.js");
        ASSERT_TEXT(make_key(LIST("uvx", "notes==1.2", "hunter2"), nullptr)->name, "uvx");
        ASSERT_TEXT(make_key(LIST("env", "A=1", "uvx", "notes>=1", "hunter2"), nullptr)->name, "env");
        ASSERT_TEXT(make_key(LIST("node", "bin/env", "hunter2"), nullptr)->name, "env");
        ASSERT_TEXT(make_key(LIST("python3", "-m", "tool", "hunter2"), nullptr)->name, "tool");
        ASSERT_TEXT(make_key(LIST("uv", "tool", "run", "exec", "hunter2"), nullptr)->name, "exec");
        ASSERT_TEXT(make_key(LIST("node", "run", "hunter2"), nullptr)->name, "run");
        ASSERT_TEXT(make_key(LIST("java", "-jar", "node", "hunter2"), nullptr)->name, "node");
        ASSERT_TEXT(make_key(LIST("sh", "-c", "TOKEN=hunter2 notes", "hunter2"), nullptr)->name, "sh");
}

Test(key, difference_summary_uses_the_most_similar_existing_key) {
        struct key *first = make_key(LIST("s"), LIST("R=a", "T=1"));
        struct key *second = make_key(LIST("s"), LIST("R=b", "T=2", "Z=1"));
        struct key *third = make_key(LIST("s"), LIST("R=c", "T=1"));

        ASSERT_TEXT(third->difference_summary, "$R");
        key_unref(third);
        key_unref(first);
        ASSERT_TEXT(make_key(LIST("s"), LIST("R=c", "T=1"))->difference_summary, "$R, $T, $Z");
        key_unref(second);
        ASSERT_TEXT(make_key(LIST("s"), LIST("R=b", "T=2"))->difference_summary, "$R, $T");
}

Test(key, redacts_json_escaped_secrets_and_short_flag_values) {
        const struct key *key = make_key(LIST("s", "-pswordfish1"), LIST("PASSWORD=a\"b\\c\td"));

        ASSERT_TEXT(redact_text(key, "{\"p\":\"a\\\"b\\\\c\\td\"} -pswordfish1"),
                    "{\"p\":\"[hidden]\"} -p[hidden]");
}

Test(key, redacts_secrets_and_keeps_paths) {
        const struct key *key = make_key(
                LIST("node", "/srv/a.js", "--api-key", "k3y", "--header", "Authorization: Bearer abcdefgh12"),
                LIST("DB=postgres://me:correcthorse@db/x", "HOME=/home/somebody"));

        ASSERT_TEXT(redact_text(key, "/srv/a.js: k3y abcdefgh12 correcthorse /home/somebody"),
                    "/srv/a.js: [hidden] [hidden] [hidden] /home/somebody");
}
