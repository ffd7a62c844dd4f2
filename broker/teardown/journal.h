#pragma once

#include "broker/base/loop.h"
#include "broker/teardown/journal_format.h"
#include "common/endpoint.h"

/* The journal file: an append-only log that is compacted by rewriting its outstanding records. The file is
 * created for the first record. These functions block, so only the teardown queue's thread calls them. */
struct journal {
        struct endpoint endpoint;
        const struct loop *loop;  /* the clock for `retry_at` */
        void (*append_all)(void); /* calls journal_append() for each outstanding record */
        int fd;
        struct buffer unwritten;
        size_t record_count; /* written and unwritten */
        size_t outstanding_count;
        int error;         /* -errno of a failed write: the file is incomplete until it is rewritten */
        uint64_t retry_at; /* the earliest time for that rewrite; 0 unless an error has been logged */
        bool is_disabled;  /* the existing file could not be loaded, so it must not be overwritten */
};

/* Passes the outstanding records to `visit`. If the file is unreadable or has a newer format, logs a warning
 * and disables the journal. Returns 0, -ENOMEM or the visitor's -errno. */
[[nodiscard]] int journal_open(struct journal *journal, const struct endpoint *endpoint,
                               const struct loop *loop, journal_visitor visit, void (*append_all)(void));
void journal_close(struct journal *journal); /* removes the file if no record is outstanding */
void journal_append(struct journal *journal, const struct journal_record *record);

/* Writes the appended records, without fsync(), so that they survive a crash. May call `append_all`. */
void journal_flush(struct journal *journal);
