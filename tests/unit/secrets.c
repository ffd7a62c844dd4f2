#include "broker/key/key.h"
#include "tests/support/support.h"

enum source {
        SOURCE_VARIABLE,
        SOURCE_ARGUMENT,
        SOURCE_HEADER,
        SOURCE_COUNT
};

/* Returns `text` as redacted for a server that is configured with `value` in `source`. */
static const char *redact_text(enum source source, const char *value, const char *text) {
        CLEANUP(spec_freep) struct spec *spec = nullptr;
        CLEANUP(buffer_deinit) struct buffer out = {};
        struct key *key;

        CHECK_SYSCALL(spec_new(&spec) == 0 && string_list_add(&spec->arguments, SPAN("server")) == 0);
        spec->executable = strdup("/usr/bin/server");
        if (source == SOURCE_VARIABLE)
                CHECK_SYSCALL(string_list_add(&spec->environment,
                                              span_from_string(format_string("SETTING=%s", value))) == 0);
        else if (source == SOURCE_ARGUMENT)
                CHECK_SYSCALL(string_list_add(&spec->arguments, span_from_string(value)) == 0);
        else
                CHECK_SYSCALL(string_list_add(&spec->headers,
                                              span_from_string(format_string("X-Setting: %s", value))) == 0);
        CHECK_SYSCALL(key_intern(&key, spec, nullptr) == 0);
        key_redact(key, span_from_string(text), &out);
        key_unref(key);
        return format_string("%s", buffer_to_string(&out));
}

static void assert_redacted(const char *value, const char *secret) {
        for (enum source source = 0; source < SOURCE_COUNT; source++)
                cr_assert_str_eq(redact_text(source, value, format_string("app <%s> db", secret)),
                                 "app <[hidden]> db", "source %d, value %s, secret %s", source, value,
                                 secret);
}

Test(secrets, redacts_a_short_password_in_a_url) {
        assert_redacted("postgres://app:hunter2@db/x", "hunter2");
        assert_redacted("redis://:abc@db:6379", "abc");
        assert_redacted("jdbc:mysql://app:a:b@c@db/x?owner=a@b", "a:b@c");
        assert_redacted("postgres://app:a/b#c@db/x", "a/b#c");
        assert_redacted("amqp://app:one@db/x,amqp://app:two@db/y", "two");
        assert_redacted("/bin/tool --db postgres://app:abc@db", "abc");
        assert_redacted("app:abc@tcp(db:3306)/x", "abc");
        assert_redacted("--dsn=app:abc@db", "abc");
}

Test(secrets, redacts_the_percent_decoded_form) {
        assert_redacted("postgres://app:p%40s%2Fs@db/x", "p%40s%2Fs");
        assert_redacted("postgres://app:p%40s%2fs@db/x", "p@s/s");
        assert_redacted("postgres://app:a%22b+c@db/x", "a\\\"b+c");
        assert_redacted("postgres://app:a%zz%41%4@db/x", "a%zzA%4");
        assert_redacted("https://db/x?password=a+b%21", "a b!");
        assert_redacted("https://db/x?password=a+b%2B", "a b+");
}

Test(secrets, redacts_a_named_secret_inside_a_value) {
        assert_redacted("postgres://db/x?password=abc", "abc");
        assert_redacted("/x?user=app&api_key=a;c&ssl=1", "a;c");
        assert_redacted("Server=db;Uid=app;Pwd=abc;", "abc");
        assert_redacted("Server=db; Password = a b&c;Uid=app", "a b&c");
        assert_redacted("Server=db;PWD={a;c};Uid=app", "a;c");
        assert_redacted("host=db password=abc user=app", "abc");
        assert_redacted("host=db password='a c' user=app", "a c");
        assert_redacted("user=app,token=abc,host=db", "abc");
        assert_redacted("{\"user\": \"app\", \"password\": \"abc\"}", "abc");
}

Test(secrets, keeps_ports_paths_and_values_below_three_bytes) {
        ASSERT_TEXT(redact_text(SOURCE_VARIABLE, "http://db:8080/x?page=one", "8080 one"), "8080 one");
        ASSERT_TEXT(redact_text(SOURCE_VARIABLE, "/opt/keys:/usr/bin", "/usr/bin"), "/usr/bin");
        ASSERT_TEXT(redact_text(SOURCE_VARIABLE, "redis://app:ab@db?key=", "ab"), "ab");
        ASSERT_TEXT(redact_text(SOURCE_VARIABLE, "redis://app:%41@db", "A"), "A");
}
