#include "broker/base/line_buffer.h"

#include <sys/mman.h>

#include "tests/support/support.h"

/* Writes lines of random size in random chunks, and reopens the buffer at random points. */
Test(line_buffer, durable_buffer_neither_loses_nor_repeats_lines) {
        CLEANUP(buffer_deinit) struct buffer sent = {}, consumed = {};
        unsigned short seed[3] = { 1, 2, 3 };
        int fd = memfd_create("line-buffer", 0);
        uint64_t cursor = 0;
        struct line_buffer line_buffer;
        struct span line;

        for (int i = 0; i < 2000; i++)
                buffer_printf(&sent, "%*d\n", (int)(nrand48(seed) % (i % 100 ? 200 : 300000)), i);
        CHECK_SYSCALL(ftruncate(fd, LINE_BUFFER_MAX_BYTES) == 0 &&
                      line_buffer_init_durable(&line_buffer, fd, 0, &cursor, false) == 0);
        for (struct span remaining = buffer_to_span(&sent); consumed.size < sent.size;) {
                size_t requested_size = (size_t)nrand48(seed) % 5000;

                CHECK_SYSCALL(line_buffer_reserve(&line_buffer) == 0);
                size_t size =
                        MIN(MIN(requested_size, remaining.size), line_buffer.capacity - line_buffer.end);
                memcpy(line_buffer.data + line_buffer.end, remaining.data, size);
                remaining = span_skip(remaining, size);
                line_buffer_commit(&line_buffer, size);
                if (nrand48(seed) % 8 == 0) {
                        line_buffer_deinit(&line_buffer);
                        CHECK_SYSCALL(line_buffer_init_durable(&line_buffer, fd, 0, &cursor, true) == 0);
                }
                while (nrand48(seed) % 50 && line_buffer_find_line(&line_buffer, &line)) {
                        buffer_append(&consumed, line);
                        line_buffer_consume(&line_buffer, line.data + line.size);
                }
                if (nrand48(seed) % 8 == 0)
                        line_buffer_trim(&line_buffer);
        }
        cr_assert(span_equal(buffer_to_span(&consumed), buffer_to_span(&sent)));
        line_buffer_deinit(&line_buffer);
}
