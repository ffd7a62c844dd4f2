#include "common/message.h"

#include "common/message_batch.h"
#include "common/tools_list.h"
#include "tests/support/assertions.h"

#define ASSERT_SPAN(span, expected)                                                                          \
        ASSERT_TEXT(format_string("%.*s", SPAN_ARGS(span)),                                                  \
                    replace_single_quotes(format_string("%s", expected)))

typedef bool parse_function(struct message *message, struct span text, struct parse_error *error);

/* Asserts that `parse` fails with `expected_code`, or succeeds if that is 0. */
static struct message parse_text(parse_function *parse, const char *text, int expected_code) {
        struct message message;
        struct parse_error error = { .description = "accepted" };
        bool is_accepted =
                parse(&message, span_from_string(replace_single_quotes(format_string("%s", text))), &error);

        cr_assert_eq(is_accepted ? 0 : error.code, expected_code, "%.200s: %s", text, error.description);
        return message;
}

static struct message assert_accepted(const char *text) {
        return parse_text(message_parse, text, 0);
}

static struct message assert_rejected(const char *text, enum error_code code) {
        return parse_text(message_parse, text, code);
}

/* Asserts that only the lenient parser accepts `text`. */
static struct message parse_nonstandard(const char *text) {
        struct message message;
        struct parse_error error;

        cr_assert_not(message_parse(&message,
                                    span_from_string(replace_single_quotes(format_string("%s", text))),
                                    &error),
                      "%.200s", text);
        return parse_text(message_parse_lenient, text, 0);
}

Test(message, request_is_indexed_regardless_of_key_order_and_escapes) {
        struct message message = assert_accepted(
                " {'params': {'arguments': {'name': 'no', 'id': 0, 'id': 0}, 'n\\u0061me': 'echo', '_meta': {"
                "'progressToken': 1e3, 'io.modelcontextprotocol\\/protocolVersion': 'v', "
                "'io.modelcontextprotocol/clientCapabilities': {}, 'io.modelcontextprotocol/logLevel': "
                "'info'}},"
                "'extra': 1, 'method': 'tools\\/call', '\\u0069d': 9007199254740993}\r\n");

        ASSERT_EQUAL(message.kind, MESSAGE_REQUEST);
        ASSERT_EQUAL(message.method, METHOD_TOOLS_CALL);
        ASSERT_SPAN(message.id, "9007199254740993");
        ASSERT_SPAN(message.name, "'echo'");
        ASSERT_SPAN(message.progress_token, "1e3");
        ASSERT_SPAN(message.protocol_version, "'v'");
        ASSERT_SPAN(message.client_capabilities, "{}");
        ASSERT_SPAN(message.log_level, "'info'");
        cr_assert(message.text.data[0] == '{' && message.text.data[message.text.size - 1] == '}');
}

Test(message, kind_is_derived_from_envelope_members) {
        ASSERT_EQUAL(assert_accepted("{'method':'notifications/cancelled'}").kind, MESSAGE_NOTIFICATION);
        ASSERT_EQUAL(assert_accepted("{'id':'','method':'tools/calls'}").method, METHOD_OTHER);
        ASSERT_EQUAL(assert_accepted("{'id':1,'result':null}").kind, MESSAGE_RESULT);
        ASSERT_EQUAL(assert_accepted("{'id':1,'result':{},'error':null}").kind, MESSAGE_RESULT);
        ASSERT_EQUAL(assert_accepted("{'id':1,'result':null,'error':{}}").kind, MESSAGE_ERROR);
        ASSERT_EQUAL(assert_accepted("{'id':null,'error':{}}").kind, MESSAGE_ERROR);
        ASSERT_EQUAL(assert_accepted("{'error':{}}").kind, MESSAGE_ERROR);
        ASSERT_EQUAL(assert_accepted("[1]").kind, MESSAGE_BATCH);
}

Test(message, progress_token_location_depends_on_kind) {
        const char *params = "'params':{'progressToken':'own','_meta':{'progressToken':'meta'}}";

        ASSERT_SPAN(assert_accepted(format_string("{%s,'method':'notifications/progress'}", params))
                            .progress_token,
                    "'own'");
        ASSERT_SPAN(assert_accepted(format_string("{%s,'method':'x','id':1}", params)).progress_token,
                    "'meta'");
        ASSERT_SPAN(assert_accepted(format_string("{%s,'method':'x'}", params)).progress_token, "");
        ASSERT_SPAN(assert_accepted("{'id':1,'result':{'_meta':{'progressToken':1}}}").progress_token, "");
}

Test(message, invalid_envelope_is_rejected) {
        static const char *const texts[] = {
                "[]",
                "7",
                "{}",
                "{'id':1}",
                "{'result':{}}",
                "{'id':null,'method':'x'}",
                "{'id':1,'method':7}",
                "{'id':1,'method':'x','params':7}",
                "{'id':1,'method':'x','result':{}}",
                "{'id':1,'result':{},'error':{}}",
        };

        for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
                assert_rejected(texts[i], ERROR_INVALID_REQUEST);
        ASSERT_SPAN(assert_rejected("{'id':{},'method':'x'}", ERROR_INVALID_REQUEST).id, "");
}

Test(message, duplicate_routing_key_is_rejected) {
        assert_rejected("{'id':1,'method':'x','\\u0069d':2}", ERROR_INVALID_REQUEST);
        assert_rejected("{'id':1,'method':'x','params':{'name':'a','name':'b'}}", ERROR_INVALID_REQUEST);
        assert_rejected("{'id':1,'method':'x','params':{'_meta':{'progressToken':1,'progressToken':1}}}",
                        ERROR_INVALID_REQUEST);
}

Test(message, id_is_recovered_before_or_after_parse_error) {
        ASSERT_SPAN(assert_rejected("{'id':'a','method':'x','params':{oops", ERROR_PARSE).id, "'a'");
        ASSERT_SPAN(assert_rejected("{'result':{'id':1,'text':'\xff\\'}','n':NaN},'id':2}", ERROR_PARSE).id,
                    "2");
        ASSERT_SPAN(assert_rejected("{'params':[,],'method':'x'}", ERROR_PARSE).method_name, "'x'");
        ASSERT_SPAN(assert_rejected("{'method':7,'id':1}", ERROR_INVALID_REQUEST).method_name, "7");
        ASSERT_SPAN(assert_rejected("{'method':'x','id':12", ERROR_PARSE).id, "");
}

Test(message, exceeded_limit_is_reported_as_error_limit) {
        const char *deep = format_string("%s%s", repeat_string("[", LIMIT_NESTING - 2),
                                         repeat_string("]", LIMIT_NESTING - 2));

        assert_accepted(format_string("{'result':{'a':%s},'id':5}", deep));
        ASSERT_SPAN(assert_rejected(format_string("{'result':{'a':[%s]},'id':5}", deep), ERROR_LIMIT).id,
                    "5");
        assert_accepted(format_string("{'method':'x','id':%s}", repeat_string("1", LIMIT_ID_BYTES)));
        assert_rejected(format_string("{'method':'x','id':%s}", repeat_string("1", LIMIT_ID_BYTES + 1)),
                        ERROR_LIMIT);
}

Test(message, error_response_escapes_newlines) {
        CLEANUP(buffer_deinit) struct buffer out = {};

        message_write_error(&out, SPAN_NONE, ERROR_PARSE, SPAN("a\nb"));
        ASSERT_SPAN(buffer_to_span(&out), "{'jsonrpc':'2.0','error':{'code':-32700,'message':'a\\nb'}}");
}

Test(message, lenient_parsing_accepts_invalid_utf8_and_non_finite_numbers) {
        const char *long_string = format_string("'%s'", repeat_string("caf\xe9 \\'\xf0", 40));
        const char *const values[] = { "'\xe9'", "'\xf0\x9f'", long_string, "NaN", "Infinity", "-Infinity" };

        for (size_t i = 0; i < ARRAY_SIZE(values); i++) {
                struct message message = parse_nonstandard(
                        format_string("{'result':{'\xff':[%s],'a':%s,'b':2},'id':1}", values[i], values[i]));

                ASSERT_SPAN(message.id, "1");
                ASSERT_SPAN(json_get(message.result, "a"), values[i]);
                ASSERT_SPAN(json_get(message.result, "b"), "2");
        }
}

Test(message, lenient_parsing_indexes_only_the_last_duplicate) {
        struct message message = parse_nonstandard(
                "{'id':1,'result':{'task':{},'_meta':{'io.modelcontextprotocol/subscriptionId':3}},"
                "'result':{'taskId':'a','taskId':'b'},'\\u0069d':2}");

        ASSERT_SPAN(message.id, "2");
        ASSERT_SPAN(message.task_id, "'b'");
        ASSERT_EQUAL(message.task.size + message.meta.size + message.subscription_id.size, 0);

        message = parse_nonstandard("{'id':1,'method':'x','params':{'_meta':{'progressToken':1},'_meta':7}}");
        ASSERT_SPAN(message.meta, "7");
        ASSERT_SPAN(message.progress_token, "");
        ASSERT_SPAN(parse_text(message_parse_lenient, "{'id':1,'result':oops,'id':2}", ERROR_PARSE).id, "2");
}

/* A quadratic algorithm would exceed the test's timeout. */
Test(message, lenient_parsing_handles_many_duplicates) {
        const char *members = repeat_string("'result':{'_meta':{'a':'\xe9'},'_meta':{}},", 200000);

        ASSERT_SPAN(parse_nonstandard(format_string("{%s'result':{},'id':1}", members)).result, "{}");
}

Test(message, lenient_parsing_ignores_members_of_another_kind) {
        static const struct {
                const char *text;
                enum message_kind kind;
                const char *task_id;
        } cases[] = {
                { "{'id':1,'result':{'taskId':1},'error':false}", MESSAGE_RESULT, "1" },
                { "{'id':1,'result':{'taskId':1},'method':null,'params':{'taskId':2}}", MESSAGE_RESULT, "1" },
                { "{'id':1,'result':{'taskId':1},'error':{'code':1}}", MESSAGE_ERROR, "" },
                { "{'id':1,'method':'x','params':{'taskId':2},'error':{'code':1}}", MESSAGE_ERROR, "" },
                { "{'id':1,'method':'x','result':null,'error':null}", MESSAGE_REQUEST, "" },
                { "{'method':'x','params':{'taskId':2},'result':{'taskId':1}}", MESSAGE_NOTIFICATION, "2" },
                { "{'id':null,'method':'x'}", MESSAGE_NOTIFICATION, "" },
                { "{'id':-Infinity,'method':'x'}", MESSAGE_NOTIFICATION, "" },
        };

        for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
                struct message message = parse_nonstandard(cases[i].text);

                cr_assert_eq(message.kind, cases[i].kind, "%s", cases[i].text);
                ASSERT_SPAN(message.task_id, cases[i].task_id);
                ASSERT_SPAN(message.id, cases[i].kind == MESSAGE_NOTIFICATION ? "" : "1");
                ASSERT_EQUAL(!!message.method_name.size + !!message.result.size + !!message.error.size, 1);
        }
}

Test(message, lenient_parsing_rejects_what_both_sdks_reject) {
        static const char *const values[] = { "-NaN", "+Infinity", "Inf",  "nan",
                                              "01",   "[1,]",      "'\t'", "'\xe9\\x'" };

        for (size_t i = 0; i < ARRAY_SIZE(values); i++) {
                const char *text = format_string("{'result':{'a':%s},'id':1}", values[i]);

                ASSERT_SPAN(parse_text(message_parse_lenient, text, ERROR_PARSE).id, "1");
        }
        parse_text(message_parse_lenient, "{'id':-Infinity,'result':{}}", ERROR_INVALID_REQUEST);
        parse_text(message_parse_lenient, "{'id':1,'method':7}", ERROR_INVALID_REQUEST);
        parse_text(message_parse_lenient, "{'id':1}", ERROR_INVALID_REQUEST);
}

Test(message, batch_element_cannot_be_a_batch_or_optionally_initialize) {
        const struct span initialize = SPAN("{\"id\":1,\"method\":\"initialize\"}");
        const struct span nonstandard = SPAN("{\"id\":1,\"result\":NaN}");
        struct message message;
        struct parse_error error;

        cr_assert(message_parse_batch_element(&message, initialize, 0, &error));
        cr_assert_not(message_parse_batch_element(&message, initialize, BATCH_REJECT_INITIALIZE, &error));
        ASSERT_SPAN(message.id, "1");
        cr_assert_not(message_parse_batch_element(&message, nonstandard, 0, &error));
        cr_assert(message_parse_batch_element(&message, nonstandard, BATCH_LENIENT, &error));
        cr_assert_not(message_parse_batch_element(&message, SPAN("[1]"), BATCH_LENIENT, &error));
        ASSERT_EQUAL(error.code, ERROR_INVALID_REQUEST);
}

Test(message, tools_list_request_passes_on_an_empty_cursor) {
        CLEANUP(buffer_deinit) struct buffer out = {};
        struct span cursor = tools_list_get_next_cursor(SPAN("{\"nextCursor\":\"\"}"));

        tools_list_append_request(&out, SPAN("1"), SPAN("{}"), cursor);
        ASSERT_SPAN(buffer_to_span(&out),
                    "{'jsonrpc':'2.0','id':1,'method':'tools/list','params':{'_meta':{},'cursor':''}}");
        ASSERT_EQUAL(tools_list_get_next_cursor(SPAN("{\"nextCursor\":null}")).size, 0);
}
