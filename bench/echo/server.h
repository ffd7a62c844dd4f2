#pragma once

#include "common/buffer.h"

/*
 * The echo server, independent of the transport. Its tools:
 *
 *   echo   returns its arguments
 *   read   returns the stamp of its arguments and 12 MB of text
 *   count  reports progress 1,000 times, then echoes
 *   hold   never responds, and records the arrival and the cancellation of the call
 */
struct server {
        bool is_modern;
        bool lists_many_tools; /* tools/list returns 500 placeholder tools instead of these four */
        int events_fd;         /* receives each struct event; -1 to disable */

        struct buffer prefix;   /* of the message being sent */
        struct buffer held_ids; /* the ids of held calls, each between newlines */
};

constexpr size_t MESSAGE_PART_COUNT = 4;

/* Sends the messages for one request: any notifications, then the response. */
struct responder {
        void (*send)(struct responder *responder, const struct span parts[MESSAGE_PART_COUNT],
                     bool is_response);
};

void server_handle_message(struct server *server, struct span message, struct responder *responder);
void server_record_event(const struct server *server, uint64_t event_kind);

void serve_stdio(struct server *server); /* until EOF */
[[noreturn]] void serve_http(struct server *server, uint16_t port);
