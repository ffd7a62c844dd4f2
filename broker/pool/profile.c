#include "broker/pool/profile.h"

void profile_deinit(struct profile *profile) {
        buffer_deinit(&profile->roots.response_json);
}

bool profile_parse_initialize(struct profile *profile, struct span request) {
        CLEANUP(buffer_deinit) struct buffer canonical = {};
        struct span params = json_get(request, "params"), capabilities = json_get(params, "capabilities");

        buffer_append(&canonical, json_get(params, "protocolVersion"));
        json_append_canonical(&canonical, capabilities);
        if (canonical.failed)
                return false;

        profile->era = ERA_LEGACY;
        profile->has_roots = json_is_object(json_get(capabilities, "roots"));
        profile->accepts_server_requests = json_is_object(json_get(capabilities, "sampling")) ||
                                           json_is_object(json_get(capabilities, "elicitation"));
        profile->capabilities_digest = digest_compute(buffer_to_span(&canonical));
        profile->params_digest = digest_compute(params);
        profile->roots.state = profile->has_roots ? ROOTS_UNKNOWN : ROOTS_NONE;
        return true;
}

void profile_set_era(struct profile *profile, enum era era) {
        *profile = (struct profile){ .era = era, .roots = profile->roots };
        profile->roots.state = ROOTS_NONE;
}

void profile_copy(struct profile *profile, const struct profile *source) {
        struct roots roots = profile->roots;

        *profile = *source;
        profile->roots = roots;
        profile->roots.state = source->has_roots ? ROOTS_UNKNOWN : ROOTS_NONE;
}

void roots_set_response(struct roots *roots, const struct message *response) {
        CLEANUP(buffer_deinit) struct buffer canonical = {};
        bool is_result = response && response->kind == MESSAGE_RESULT;

        buffer_clear(&roots->response_json);
        if (response)
                buffer_printf(&roots->response_json, "\"%s\":%.*s", is_result ? "result" : "error",
                              SPAN_ARGS(is_result ? response->result : response->error));
        if (is_result)
                json_append_canonical(&canonical, response->result);
        if (roots->response_json.failed || canonical.failed) {
                buffer_clear(&roots->response_json);
                buffer_clear(&canonical);
        }
        roots->digest = digest_compute(buffer_to_span(&canonical));
        roots->state = ROOTS_KNOWN;
}

bool roots_copy(struct roots *roots, const struct roots *source) {
        roots->state = source->state;
        roots->digest = source->digest;
        return buffer_assign(&roots->response_json, buffer_to_span(&source->response_json));
}
