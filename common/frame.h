#pragma once

#include "common/protocol.h"
#include "common/spec.h"

/* The control socket carries frames: a 32-bit big-endian length, then one msgpack map. Unknown keys are
 * ignored. Descriptors are attached to the first byte of their frame. Each type lists the fields it uses. */

constexpr int FRAME_VERSION = 1;
constexpr size_t FRAME_LENGTH_BYTES = sizeof(uint32_t);

enum frame_type {
        /* First in each direction: version, text (the release), and from a client its host's pid. A client
         * need not wait for the broker's. A broker that rejects it sets code and text, and disconnects. */
        FRAME_HELLO,

        /* tag, spec, descriptors. A successful checkout gets no response on the control socket. */
        FRAME_CHECKOUT,
        FRAME_RETURN, /* tag. Cancels in-flight requests; has no response. */
        FRAME_KEEP,   /* tag. The same, but keeps the channel open. */
        FRAME_RENEW,  /* tag, text (the first line). A checkout of the same spec on a kept channel. */
        FRAME_ENDED,  /* from the broker: tag, code, text. A rejected checkout, or an ended lease. */
        FRAME_STDERR, /* from the broker: tag, text. A private server's stderr, if there is a ledger. */

        /* Commands. Each has a tag, and its response is FRAME_DONE. */
        FRAME_END_SCOPE, /* text */
        FRAME_RESTART,   /* text */
        FRAME_RELOAD,
        FRAME_STOP,
        FRAME_TAKE_OVER, /* from a configured broker; only a broker that a client started accepts it */
        FRAME_DONE,      /* tag, code, text, count (of affected objects) */
        FRAME_TYPE_COUNT,
};

enum frame_fd {
        FRAME_FD_INPUT,  /* the broker reads the client's messages here: a pipe or a stream socket */
        FRAME_FD_OUTPUT, /* and writes its own here */
        FRAME_FD_LEDGER, /* optional: a sealable memfd, initially empty, passed to each new broker */
        FRAME_FD_OWNER,  /* optional: a pidfd of the scope's owner */
        FRAME_FD_SHIM,   /* optional, with a ledger: makes the lease dedicated; see shim_link.h */
        FRAME_FD_COUNT,
};

#define FRAME_NO_FDS { -1, -1, -1, -1, -1 }

struct frame {
        enum frame_type type;
        uint32_t version;
        uint32_t pid;
        uint32_t count;
        uint32_t is_piped; /* of a checkout: 1 if the writer of its input does not read the responses */
        int32_t code;      /* enum error_code */
        uint64_t tag;
        struct span text;        /* when received, valid until the next call on the reader */
        struct spec *spec;       /* when received, owned */
        int fds[FRAME_FD_COUNT]; /* of a checkout only; -1 if absent; when received, owned */
        bool fds_lost;           /* the receiver reached its descriptor limit, so `fds` are absent */
};

static inline size_t frame_count_fds(const int fds[FRAME_FD_COUNT]) {
        size_t count = 0;

        for (size_t i = 0; i < FRAME_FD_COUNT; i++)
                count += fds[i] >= 0;
        return count;
}

void frame_deinit(struct frame *frame); /* frees the `spec` and closes the `fds` of a received frame */

/* Appends the frame. 0, -ENOMEM or -EMSGSIZE. */
[[nodiscard]] int frame_encode(const struct frame *frame, struct buffer *out);

/* Sends a frame and its descriptors, blocking until `deadline`. Returns 0 or -errno; raises no SIGPIPE. */
int frame_send(int socket, const struct frame *frame, uint64_t deadline);

/* Buffers input from a control socket. A zeroed struct is valid. It frees its memory between frames. */
struct frame_reader {
        struct buffer bytes;
        size_t consumed;
        int fd_groups[2][FRAME_FD_COUNT]; /* one per recvmsg(), padded with -1; all -1 if lost */
        size_t fd_group_count;
};

void frame_reader_deinit(struct frame_reader *reader);

/* Reads once, without blocking. Returns the byte count, 0 at EOF, or -errno, including -EAGAIN. Consume all
 * complete frames before calling it again. */
ssize_t frame_reader_fill(struct frame_reader *reader, int socket);

/* Whether a complete frame is buffered, which poll() would not report. */
bool frame_reader_has_frame(const struct frame_reader *reader);

enum {
        FRAME_E_INCOMPLETE = 1,
        FRAME_E_MALFORMED, /* unrecoverable; a description is appended to `error_message` */
        FRAME_E_BAD_SPEC,  /* a checkout with an invalid spec; `tag` and `error_message` are set */
};

/* Returns 0 with the next frame in `out`, a positive FRAME_E_* value, or -errno. */
[[nodiscard]] int frame_reader_next(struct frame_reader *reader, struct frame *out,
                                    struct buffer *error_message);

/* The same for one map without its length prefix. `out->fds` gets each descriptor's position in its group. */
[[nodiscard]] int frame_decode(struct span body, struct frame *out, struct buffer *error_message);
