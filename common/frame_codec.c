/* Encodes frames as msgpack and decodes them. One field table for each map drives both directions. */

#include <endian.h>
#include <msgpack.h>

#include "common/error.h"
#include "common/frame.h"

/* Exceeds the number of arguments and variables that execve() accepts by default. An item costs 24 bytes. */
constexpr size_t MAX_ITEMS = 256 * KIB;
constexpr size_t ZONE_CHUNK_BYTES = 4 * KIB;

enum value_type {
        TYPE_U32,
        TYPE_I32,
        TYPE_U64,
        TYPE_SPAN,
        TYPE_STRING,
        TYPE_LIST,
        TYPE_LIMITS,
        TYPE_CPU_SET, /* an array of CPU numbers */
        TYPE_OPTIONS,
};

struct field {
        char key[24];
        enum value_type type;
        size_t offset;
};

static const struct field frame_fields[] = {
        { "version", TYPE_U32, offsetof(struct frame, version) },
        { "pid", TYPE_U32, offsetof(struct frame, pid) },
        { "tag", TYPE_U64, offsetof(struct frame, tag) },
        { "code", TYPE_I32, offsetof(struct frame, code) },
        { "count", TYPE_U32, offsetof(struct frame, count) },
        { "piped", TYPE_U32, offsetof(struct frame, is_piped) },
        { "text", TYPE_SPAN, offsetof(struct frame, text) },
};

static const struct field spec_fields[] = {
        { "executable", TYPE_STRING, offsetof(struct spec, executable) },
        { "arguments", TYPE_LIST, offsetof(struct spec, arguments) },
        { "url", TYPE_STRING, offsetof(struct spec, url) },
        { "headers", TYPE_LIST, offsetof(struct spec, headers) },
        { "server", TYPE_STRING, offsetof(struct spec, server) },
        { "environment", TYPE_LIST, offsetof(struct spec, environment) },
        { "directory", TYPE_STRING, offsetof(struct spec, directory) },
        { "directory_inode", TYPE_U64, offsetof(struct spec, directory_inode) },
        { "umask", TYPE_U32, offsetof(struct spec, umask) },
        { "nice", TYPE_I32, offsetof(struct spec, nice) },
        { "limits", TYPE_LIMITS, offsetof(struct spec, limits) },
        { "options", TYPE_OPTIONS, offsetof(struct spec, options) },
};

/* The optional "settings" map of a spec. */
static const struct field settings_fields[] = {
        { "cpu_affinity", TYPE_CPU_SET, offsetof(struct process_settings, cpu_affinity) },
        { "scheduling_policy", TYPE_U32, offsetof(struct process_settings, scheduling_policy) },
        { "scheduling_priority", TYPE_U32, offsetof(struct process_settings, scheduling_priority) },
        { "io_priority", TYPE_U32, offsetof(struct process_settings, io_priority) },
        { "timer_slack", TYPE_U64, offsetof(struct process_settings, timer_slack) },
        { "personality", TYPE_U32, offsetof(struct process_settings, personality) },
        { "oom_score_adj", TYPE_I32, offsetof(struct process_settings, oom_score_adj) },
};

static const char type_names[FRAME_TYPE_COUNT][12] = {
        [FRAME_HELLO] = "hello",         [FRAME_CHECKOUT] = "checkout",   [FRAME_RETURN] = "return",
        [FRAME_KEEP] = "keep",           [FRAME_RENEW] = "renew",         [FRAME_ENDED] = "ended",
        [FRAME_STDERR] = "stderr",       [FRAME_END_SCOPE] = "end_scope", [FRAME_RESTART] = "restart",
        [FRAME_RELOAD] = "reload",       [FRAME_STOP] = "stop",           [FRAME_DONE] = "done",
        [FRAME_TAKE_OVER] = "take_over",
};

static const char fd_names[FRAME_FD_COUNT][8] = {
        [FRAME_FD_INPUT] = "input", [FRAME_FD_OUTPUT] = "output", [FRAME_FD_LEDGER] = "ledger",
        [FRAME_FD_OWNER] = "owner", [FRAME_FD_SHIM] = "shim",
};

static int write_to_buffer(void *buffer, const char *data, size_t size) {
        buffer_append(buffer, (struct span){ data, size });
        return 0;
}

static void pack_name(msgpack_packer *packer, const char *name) {
        msgpack_pack_str_with_body(packer, name, strlen(name));
}

/* Paths, variables and stderr need not be UTF-8, which a msgpack str must be. */
static void pack_bytes(msgpack_packer *packer, struct span bytes) {
        msgpack_pack_bin_with_body(packer, bytes.data, bytes.size);
}

static void pack_options(msgpack_packer *packer, const struct options *options) {
        CLEANUP(buffer_deinit) struct buffer text = {};
        struct buffer *out = packer->data;

        msgpack_pack_map(packer, (size_t)__builtin_popcount(options->explicit_mask));
        for (enum pool_option option = 0; option < OPTION_COUNT; option++) {
                if (!options_is_set(options, option))
                        continue;
                buffer_clear(&text);
                options_format(options, option, &text);
                out->failed |= text.failed;
                pack_name(packer, option_get_name(option));
                pack_bytes(packer, buffer_to_span(&text));
        }
}

static void pack_value(msgpack_packer *packer, enum value_type type, const void *value) {
        switch (type) {
        case TYPE_U32:
                msgpack_pack_uint32(packer, *(const uint32_t *)value);
                break;
        case TYPE_I32:
                msgpack_pack_int32(packer, *(const int32_t *)value);
                break;
        case TYPE_U64:
                msgpack_pack_uint64(packer, *(const uint64_t *)value);
                break;
        case TYPE_SPAN:
                pack_bytes(packer, *(const struct span *)value);
                break;
        case TYPE_STRING:
                if (*(char *const *)value)
                        pack_bytes(packer, span_from_string(*(char *const *)value));
                else
                        msgpack_pack_nil(packer);
                break;
        case TYPE_LIST:
                const struct string_list *list = value;
                msgpack_pack_array(packer, list->count);
                for (size_t i = 0; i < list->count; i++)
                        pack_bytes(packer, span_from_string(list->items[i]));
                break;
        case TYPE_LIMITS:
                const struct rlimit *limits = value;
                msgpack_pack_array(packer, (size_t)2 * SPEC_LIMIT_COUNT);
                for (size_t i = 0; i < SPEC_LIMIT_COUNT; i++) {
                        msgpack_pack_uint64(packer, limits[i].rlim_cur);
                        msgpack_pack_uint64(packer, limits[i].rlim_max);
                }
                break;
        case TYPE_CPU_SET:
                size_t cpu_count = (size_t)CPU_COUNT((const cpu_set_t *)value);
                msgpack_pack_array(packer, cpu_count);
                for (uint32_t cpu = 0; cpu_count > 0; cpu++) {
                        if (CPU_ISSET(cpu, (const cpu_set_t *)value)) {
                                msgpack_pack_uint32(packer, cpu);
                                cpu_count--;
                        }
                }
                break;
        case TYPE_OPTIONS:
                pack_options(packer, value);
                break;
        }
}

static void pack_fields(msgpack_packer *packer, const struct field *fields, size_t count,
                        const void *record) {
        for (size_t i = 0; i < count; i++) {
                pack_name(packer, fields[i].key);
                pack_value(packer, fields[i].type, (const char *)record + fields[i].offset);
        }
}

static void pack_checkout(msgpack_packer *packer, const struct frame *frame) {
        pack_name(packer, "fds");
        msgpack_pack_array(packer, frame_count_fds(frame->fds));
        for (size_t i = 0; i < FRAME_FD_COUNT; i++)
                if (frame->fds[i] >= 0)
                        pack_name(packer, fd_names[i]);

        pack_name(packer, "spec");
        msgpack_pack_map(packer, ARRAY_SIZE(spec_fields) + (frame->spec->settings.is_present ? 1 : 0));
        pack_fields(packer, spec_fields, ARRAY_SIZE(spec_fields), frame->spec);
        if (frame->spec->settings.is_present) {
                pack_name(packer, "settings");
                msgpack_pack_map(packer, ARRAY_SIZE(settings_fields));
                pack_fields(packer, settings_fields, ARRAY_SIZE(settings_fields), &frame->spec->settings);
        }
}

int frame_encode(const struct frame *frame, struct buffer *out) {
        bool is_checkout = frame->type == FRAME_CHECKOUT;
        size_t start = out->size;
        uint32_t length = 0;
        msgpack_packer packer = { .data = out, .callback = write_to_buffer };

        buffer_append(out, (struct span){ (const char *)&length, FRAME_LENGTH_BYTES });
        msgpack_pack_map(&packer, 1 + ARRAY_SIZE(frame_fields) + (is_checkout ? 2 : 0));
        pack_name(&packer, "type");
        pack_name(&packer, type_names[frame->type]);
        pack_fields(&packer, frame_fields, ARRAY_SIZE(frame_fields), frame);
        if (is_checkout)
                pack_checkout(&packer, frame);

        size_t size = out->size - start - FRAME_LENGTH_BYTES;
        if (out->failed || size > LIMIT_FRAME_BYTES) {
                out->size = start;
                return out->failed ? -ENOMEM : -EMSGSIZE;
        }
        length = htobe32((uint32_t)size);
        memcpy(out->data + start, &length, FRAME_LENGTH_BYTES);
        return 0;
}

/* The layout of the data after each msgpack marker from 0xc0 to 0xdf. */
static const struct marker_format {
        uint8_t length_bytes;
        uint8_t fixed_bytes;
        uint8_t items_per_length; /* 0 if the length counts bytes */
} marker_formats[32] = {
        [0x04] = { 1, 0, 0 }, { 2, 0, 0 }, { 4, 0, 0 },                            /* bin */
        [0x07] = { 1, 1, 0 }, { 2, 1, 0 }, { 4, 1, 0 },                            /* ext */
        [0x0a] = { 0, 4, 0 }, { 0, 8, 0 },                                         /* float */
        [0x0c] = { 0, 1, 0 }, { 0, 2, 0 }, { 0, 4, 0 }, { 0, 8, 0 },               /* uint */
        [0x10] = { 0, 1, 0 }, { 0, 2, 0 }, { 0, 4, 0 }, { 0, 8, 0 },               /* int */
        [0x14] = { 0, 2, 0 }, { 0, 3, 0 }, { 0, 5, 0 }, { 0, 9, 0 }, { 0, 17, 0 }, /* fixext */
        [0x19] = { 1, 0, 0 }, { 2, 0, 0 }, { 4, 0, 0 },                            /* str */
        [0x1c] = { 2, 0, 1 }, { 4, 0, 1 },                                         /* array */
        [0x1e] = { 2, 0, 2 }, { 4, 0, 2 },                                         /* map */
};

/* msgpack-c allocates a container's declared size up front, so first check that all items are present. */
static bool is_complete_value(struct span body) {
        const uint8_t *cursor = (const uint8_t *)body.data, *end = cursor + body.size;
        uint64_t declared_count = 1, parsed_count = 0;

        for (; parsed_count < declared_count && declared_count <= MAX_ITEMS && cursor < end; parsed_count++) {
                struct marker_format format = {};
                uint8_t marker = *cursor++;
                uint64_t length = 0;

                if (marker >= 0x80 && marker < 0xa0) /* fixmap and fixarray */
                        declared_count += (uint64_t)(marker & 0x0f) * (marker < 0x90 ? 2 : 1);
                else if (marker >= 0xa0 && marker < 0xc0) /* fixstr */
                        length = marker & 0x1f;
                else if (marker >= 0xc0 && marker < 0xe0)
                        format = marker_formats[marker - 0xc0];
                if (format.length_bytes > end - cursor)
                        return false;
                for (size_t i = 0; i < format.length_bytes; i++)
                        length = length << 8 | *cursor++;
                declared_count += length * format.items_per_length;

                uint64_t payload = format.fixed_bytes + (format.items_per_length ? 0 : length);
                if (payload > (uint64_t)(end - cursor))
                        return false;
                cursor += payload;
        }
        return parsed_count == declared_count && cursor == end;
}

static bool unpack_span(const msgpack_object *object, struct span *out) {
        if (object->type != MSGPACK_OBJECT_STR && object->type != MSGPACK_OBJECT_BIN)
                return false;
        /* `via.str` and `via.bin` have the same members. */
        *out = object->via.bin.size ? (struct span){ object->via.bin.ptr, object->via.bin.size } : SPAN_NONE;
        return true;
}

static bool unpack_string(const msgpack_object *object, struct span *out) {
        return unpack_span(object, out) && !memchr(out->data, '\0', out->size);
}

static bool name_equals(const msgpack_object *object, const char *name) {
        struct span text;

        return object && unpack_span(object, &text) && span_equal(text, span_from_string(name));
}

/* A nil counts as absent. `map` may be nullptr. */
static const msgpack_object *find_member(const msgpack_object *map, const char *key) {
        for (size_t i = 0; map && map->type == MSGPACK_OBJECT_MAP && i < map->via.map.size; i++)
                if (name_equals(&map->via.map.ptr[i].key, key) &&
                    map->via.map.ptr[i].val.type != MSGPACK_OBJECT_NIL)
                        return &map->via.map.ptr[i].val;
        return nullptr;
}

static bool is_unsigned(const msgpack_object *object, uint64_t max) {
        return object->type == MSGPACK_OBJECT_POSITIVE_INTEGER && object->via.u64 <= max;
}

/* These return 0, -ENOMEM, or -EBADMSG for a value of the wrong type. */

static int unpack_list(const msgpack_object *object, struct string_list *list) {
        struct span text;
        int r = object->type == MSGPACK_OBJECT_ARRAY ? 0 : -EBADMSG;

        for (size_t i = 0; r == 0 && i < object->via.array.size; i++)
                r = unpack_string(&object->via.array.ptr[i], &text) ? string_list_add(list, text) : -EBADMSG;
        return r;
}

static int unpack_limits(const msgpack_object *object, struct rlimit *limits) {
        if (object->type != MSGPACK_OBJECT_ARRAY || object->via.array.size != 2 * SPEC_LIMIT_COUNT)
                return -EBADMSG;
        for (size_t i = 0; i < SPEC_LIMIT_COUNT; i++) {
                const msgpack_object *pair = &object->via.array.ptr[2 * i];

                if (!is_unsigned(&pair[0], UINT64_MAX) || !is_unsigned(&pair[1], UINT64_MAX))
                        return -EBADMSG;
                limits[i] = (struct rlimit){ pair[0].via.u64, pair[1].via.u64 };
        }
        return 0;
}

static int unpack_cpu_set(const msgpack_object *object, cpu_set_t *set) {
        if (object->type != MSGPACK_OBJECT_ARRAY)
                return -EBADMSG;
        for (size_t i = 0; i < object->via.array.size; i++) {
                if (!is_unsigned(&object->via.array.ptr[i], CPU_SETSIZE - 1))
                        return -EBADMSG;
                CPU_SET(object->via.array.ptr[i].via.u64, set);
        }
        return 0;
}

/* May also return -EINVAL. An unknown option is rejected, since it may be one that isolates clients. */
static int unpack_options(const msgpack_object *object, struct options *options,
                          struct buffer *error_message) {
        struct span name, value;
        int r = object->type == MSGPACK_OBJECT_MAP ? 0 : -EBADMSG;

        for (size_t i = 0; r == 0 && i < object->via.map.size; i++) {
                const msgpack_object_kv *member = &object->via.map.ptr[i];
                if (!unpack_span(&member->key, &name) || !unpack_span(&member->val, &value))
                        return -EBADMSG;

                int option = option_find(name);
                if (option < 0) {
                        buffer_append(error_message, SPAN("broker " MCPOOL_VERSION " has no option "));
                        buffer_append_printable(error_message,
                                                (struct span){ name.data, MIN(name.size, 64) });
                        return -EINVAL;
                }
                r = options_set(options, option, value, error_message);
        }
        return r;
}

static int unpack_value(const msgpack_object *object, enum value_type type, void *value,
                        struct buffer *error_message) {
        struct span text;

        switch (type) {
        case TYPE_U32:
                if (!is_unsigned(object, UINT32_MAX))
                        return -EBADMSG;
                *(uint32_t *)value = (uint32_t)object->via.u64;
                return 0;
        case TYPE_I32:
                if (!is_unsigned(object, INT32_MAX) &&
                    (object->type != MSGPACK_OBJECT_NEGATIVE_INTEGER || object->via.i64 < INT32_MIN))
                        return -EBADMSG;
                *(int32_t *)value = (int32_t)object->via.i64;
                return 0;
        case TYPE_U64:
                if (!is_unsigned(object, UINT64_MAX))
                        return -EBADMSG;
                *(uint64_t *)value = object->via.u64;
                return 0;
        case TYPE_SPAN:
                return unpack_span(object, value) ? 0 : -EBADMSG;
        case TYPE_STRING:
                if (!unpack_string(object, &text))
                        return -EBADMSG;
                *(char **)value = strndup(text.data, text.size);
                return *(char **)value ? 0 : -ENOMEM;
        case TYPE_LIST:
                return unpack_list(object, value);
        case TYPE_LIMITS:
                return unpack_limits(object, value);
        case TYPE_CPU_SET:
                return unpack_cpu_set(object, value);
        default:
                return unpack_options(object, value, error_message);
        }
}

static int unpack_fields(const msgpack_object *map, const struct field *fields, size_t count, void *record,
                         struct buffer *error_message) {
        int r = 0;

        for (const struct field *field = fields; field < fields + count && r == 0; field++) {
                const msgpack_object *object = find_member(map, field->key);

                if (object)
                        r = unpack_value(object, field->type, (char *)record + field->offset, error_message);
                if (r == -EBADMSG)
                        buffer_printf(error_message, "\"%s\" in a frame has the wrong type", field->key);
        }
        return r;
}

static bool unpack_fd_positions(const msgpack_object *names, int *positions) {
        if (!names || names->type != MSGPACK_OBJECT_ARRAY)
                return !names;
        for (size_t position = 0; position < names->via.array.size; position++) {
                size_t i = 0;

                while (i < FRAME_FD_COUNT && !name_equals(&names->via.array.ptr[position], fd_names[i]))
                        i++;
                if (i == FRAME_FD_COUNT || positions[i] >= 0)
                        return false;
                positions[i] = (int)position;
        }
        return true;
}

static int unpack_spec(const msgpack_object *map, struct spec *spec, struct buffer *error_message) {
        const msgpack_object *settings = find_member(map, "settings");
        int r = unpack_fields(map, spec_fields, ARRAY_SIZE(spec_fields), spec, error_message);

        if (r == 0 && settings) {
                if (settings->type != MSGPACK_OBJECT_MAP)
                        return error_format(error_message, -EBADMSG, "\"settings\" in a frame is not a map");
                spec->settings = PROCESS_SETTINGS_DEFAULT;
                r = unpack_fields(settings, settings_fields, ARRAY_SIZE(settings_fields), &spec->settings,
                                  error_message);
        }
        return r ?: spec_check(spec, error_message);
}

static int unpack_checkout(const msgpack_object *map, struct frame *frame, struct buffer *error_message) {
        const msgpack_object *spec = find_member(map, "spec");

        if (!unpack_fd_positions(find_member(map, "fds"), frame->fds))
                return error_format(error_message, FRAME_E_MALFORMED, "\"fds\" is not a list of known names");
        /* These have no safe default: a server must never get more privileges than its client. */
        if (!find_member(spec, "limits") || !find_member(spec, "umask") || !find_member(spec, "nice"))
                return error_format(error_message, FRAME_E_BAD_SPEC, "a spec needs limits, umask and nice");

        int r = spec_new(&frame->spec) ?: unpack_spec(spec, frame->spec, error_message);
        if (r == 0)
                return 0;
        frame->spec = spec_free(frame->spec);
        return r == -ENOMEM ? r : FRAME_E_BAD_SPEC;
}

static int unpack_frame(const msgpack_object *map, struct frame *frame, struct buffer *error_message) {
        const msgpack_object *type = find_member(map, "type");

        while (frame->type < FRAME_TYPE_COUNT && !name_equals(type, type_names[frame->type]))
                frame->type++;
        if (frame->type == FRAME_TYPE_COUNT)
                return error_format(error_message, FRAME_E_MALFORMED, "a frame has no known \"type\"");
        if (unpack_fields(map, frame_fields, ARRAY_SIZE(frame_fields), frame, error_message) < 0)
                return FRAME_E_MALFORMED;
        return frame->type == FRAME_CHECKOUT ? unpack_checkout(map, frame, error_message) : 0;
}

int frame_decode(struct span body, struct frame *out, struct buffer *error_message) {
        msgpack_object map;
        msgpack_zone zone;

        *out = (struct frame){ .text = SPAN_NONE, .fds = FRAME_NO_FDS };
        if (!is_complete_value(body))
                return error_format(error_message, FRAME_E_MALFORMED,
                                    "a frame is not one msgpack value of at most %zu items", MAX_ITEMS);
        if (!msgpack_zone_init(&zone, ZONE_CHUNK_BYTES))
                return -ENOMEM;

        int r = msgpack_unpack(body.data, body.size, nullptr, &zone, &map) == MSGPACK_UNPACK_SUCCESS
                        ? unpack_frame(&map, out, error_message)
                        : error_format(error_message, FRAME_E_MALFORMED,
                                       "a frame is invalid or too deeply nested");
        msgpack_zone_destroy(&zone);
        return r;
}
