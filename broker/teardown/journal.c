#include "broker/teardown/journal.h"

#include "broker/base/endpoint_lock.h"
#include "broker/base/log.h"

#define TEMPORARY_SUFFIX ENDPOINT_JOURNAL ".new"

constexpr size_t WRITE_BUFFER_BYTES = 32 * KIB;
constexpr size_t COMPACTION_THRESHOLD = 1024; /* records in excess of twice the outstanding count */
constexpr uint64_t RETRY_INTERVAL = SECOND;

static void write_buffered(struct journal *journal) {
        struct span remaining = buffer_to_span(&journal->unwritten);

        if (journal->unwritten.failed)
                journal->error = -ENOMEM;
        while (remaining.size && !journal->error) {
                ssize_t count = write(journal->fd, remaining.data, remaining.size);

                if (count >= 0)
                        remaining = span_skip(remaining, (size_t)count);
                else if (errno != EINTR)
                        journal->error = -errno;
        }
        buffer_clear(&journal->unwritten);
}

void journal_append(struct journal *journal, const struct journal_record *record) {
        journal->record_count++;
        if (record->type == JOURNAL_RECORD_DONE)
                journal->outstanding_count--;
        else
                journal->outstanding_count++;

        if (journal->fd < 0 || journal->error)
                return; /* the next rewrite includes the record */
        journal_format_record(&journal->unwritten, record);
        if (journal->unwritten.size >= WRITE_BUFFER_BYTES)
                write_buffered(journal);
}

/* Writes the outstanding records to a temporary file, which then replaces the journal atomically. */
static void rewrite_file(struct journal *journal) {
        struct endpoint_path temporary_path = endpoint_get_path(&journal->endpoint, TEMPORARY_SUFFIX);
        struct endpoint_path path = endpoint_get_path(&journal->endpoint, ENDPOINT_JOURNAL);

        /* The path may belong to another broker. journal_flush() retries once the lock is held again. */
        if (endpoint_lock_is_lost())
                return;
        fd_close(journal->fd);
        journal->fd = endpoint_open(&journal->endpoint, TEMPORARY_SUFFIX, O_WRONLY | O_CREAT | O_TRUNC);
        journal->error = MIN(journal->fd, 0);
        journal->record_count = journal->outstanding_count = 0;
        buffer_clear(&journal->unwritten);
        journal_format_header(&journal->unwritten);
        journal->append_all();

        /* fdatasync() blocks the queue, so it is used only for a large backlog. */
        bool should_sync = journal->outstanding_count >= COMPACTION_THRESHOLD;
        write_buffered(journal);
        if (!journal->error &&
            ((should_sync && fdatasync(journal->fd) < 0) || rename(temporary_path.text, path.text) < 0))
                journal->error = -errno;
        if (journal->error)
                unlink(temporary_path.text);
}

static bool is_file_current(const struct journal *journal) {
        return endpoint_matches_fd(&journal->endpoint, ENDPOINT_JOURNAL, journal->fd);
}

void journal_flush(struct journal *journal) {
        if (journal->is_disabled || (journal->error && loop_get_time(journal->loop) < journal->retry_at))
                return;

        write_buffered(journal);
        if (journal->error || (journal->record_count && !is_file_current(journal)) ||
            journal->record_count > 2 * journal->outstanding_count + COMPACTION_THRESHOLD)
                rewrite_file(journal);

        if (journal->error && !journal->retry_at)
                log_warning(nullptr, "cannot write the teardown journal, so a crash may leak sessions: %s",
                            strerror(-journal->error));
        journal->retry_at = journal->error ? loop_get_time(journal->loop) + RETRY_INTERVAL : 0;
}

/* Returns 0, for journal_open(): the broker can run without a journal. */
static int disable_journal(struct journal *journal, const char *reason) {
        log_warning(nullptr, "cannot load teardown journal %s: %s; journaling is disabled",
                    endpoint_get_path(&journal->endpoint, ENDPOINT_JOURNAL).text, reason);
        journal->is_disabled = true;
        return 0;
}

int journal_open(struct journal *journal, const struct endpoint *endpoint, const struct loop *loop,
                 journal_visitor visit, void (*append_all)(void)) {
        CLEANUP(fd_closep) int fd = endpoint_open(endpoint, ENDPOINT_JOURNAL, O_RDONLY);
        CLEANUP(buffer_deinit) struct buffer text = {};
        int r = fd < 0 ? fd : buffer_read_fd(&text, fd, SIZE_MAX);
        size_t corrupt_count;

        *journal = (struct journal){ *endpoint, loop, append_all, .fd = -1 };
        if (r < 0 && r != -ENOENT)
                return disable_journal(journal, strerror(-r));
        if (!text.size)
                return 0;

        r = journal_replay(buffer_to_span(&text), visit, nullptr, &corrupt_count);
        if (r == JOURNAL_E_NEWER)
                return disable_journal(journal, "its format version is too new");
        if (r == 0)
                rewrite_file(journal); /* a record appended to a truncated line would be lost */
        if (corrupt_count)
                log_warning(nullptr, "skipped %zu truncated or corrupt lines of the teardown journal",
                            corrupt_count);
        return r;
}

void journal_close(struct journal *journal) {
        journal->retry_at = MIN(journal->retry_at, 1); /* retry immediately, without another warning */
        journal_flush(journal);
        if (!journal->outstanding_count && is_file_current(journal))
                unlink(endpoint_get_path(&journal->endpoint, ENDPOINT_JOURNAL).text);
        journal->fd = fd_close(journal->fd);
        buffer_deinit(&journal->unwritten);
}
