/*
 * Linked into a broker with --wrap, so that the project's own allocations and system calls pass through here.
 * A site is a call with its two callers. Each run fails the first site that no earlier run has failed, once,
 * and adds it to the file named in MCPOOL_FAULT_SITES.
 */
#include <event2/event.h>
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "common/util.h"

constexpr int BACKTRACE_DEPTH = 5; /* includes two frames in this file */

/* A file that persists across broker runs. run.sh reads `count` from its first four bytes. */
struct fault_sites {
        uint32_t count;
        uint64_t failed[8000];
};

static struct fault_sites *sites;
static atomic_bool has_failed;

[[gnu::constructor]] static void map_sites(void) {
        FILE *file = fopen(getenv("MCPOOL_FAULT_SITES") ?: "", "r+e");
        void *frames[1];

        INVARIANT(file);
        backtrace(frames, 1); /* its first call loads a library */
        void *memory = mmap(nullptr, sizeof(*sites), PROT_READ | PROT_WRITE, MAP_SHARED, fileno(file), 0);
        INVARIANT(memory != MAP_FAILED);
        fclose(file);
        sites = memory;
}

[[gnu::noinline]] static bool should_fail(const char *function, int error) {
        void *frames[BACKTRACE_DEPTH] = {};
        uint64_t site = 0;

        if (!sites || atomic_load(&has_failed))
                return false;
        backtrace(frames, BACKTRACE_DEPTH);
        /* The low bits of an address are the same in every run, in a library too. */
        for (int i = 1; i < BACKTRACE_DEPTH; i++)
                site = site << 12 | ((uintptr_t)frames[i] & 0xfff);
        for (uint32_t i = 0; i < sites->count; i++)
                if (sites->failed[i] == site)
                        return false;
        if (atomic_exchange(&has_failed, true))
                return false;

        INVARIANT(sites->count < ARRAY_SIZE(sites->failed));
        sites->failed[sites->count++] = site;
        fprintf(stderr, "failing %s\n", function);
        backtrace_symbols_fd(frames + 2, BACKTRACE_DEPTH - 2, STDERR_FILENO);
        errno = error;
        return true;
}

/* NOLINTBEGIN(bugprone-macro-parentheses,bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#define WRAP(type, name, failure, error, parameters, arguments)                                              \
        type __real_##name parameters;                                                                       \
        type __wrap_##name parameters;                                                                       \
        type __wrap_##name parameters {                                                                      \
                return should_fail(#name, error) ? (failure) : __real_##name arguments;                      \
        }

/* clang-format off */
WRAP(void *, malloc, nullptr, ENOMEM, (size_t a), (a))
WRAP(void *, calloc, nullptr, ENOMEM, (size_t a, size_t b), (a, b))
WRAP(void *, realloc, nullptr, ENOMEM, (void *a, size_t b), (a, b))
WRAP(void *, reallocarray, nullptr, ENOMEM, (void *a, size_t b, size_t c), (a, b, c))
WRAP(char *, strdup, nullptr, ENOMEM, (const char *a), (a))
WRAP(char *, strndup, nullptr, ENOMEM, (const char *a, size_t b), (a, b))
WRAP(void *, mmap, MAP_FAILED, ENOMEM, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f))
WRAP(void *, mremap, MAP_FAILED, ENOMEM, (void *a, size_t b, size_t c, int d), (a, b, c, d))
WRAP(int, open, -1, EMFILE, (const char *a, int b, mode_t c), (a, b, c))
WRAP(int, pipe2, -1, EMFILE, (int a[2], int b), (a, b))
WRAP(int, socket, -1, EMFILE, (int a, int b, int c), (a, b, c))
WRAP(int, socketpair, -1, EMFILE, (int a, int b, int c, int d[2]), (a, b, c, d))
WRAP(int, accept4, -1, EMFILE, (int a, void *b, void *c, int d), (a, b, c, d))
WRAP(int, eventfd, -1, EMFILE, (unsigned a, int b), (a, b))
WRAP(int, signalfd, -1, EMFILE, (int a, const sigset_t *b, int c), (a, b, c))
WRAP(int, memfd_create, -1, EMFILE, (const char *a, unsigned b), (a, b))
WRAP(int, pidfd_open, -1, EMFILE, (pid_t a, unsigned b), (a, b))
WRAP(int, ftruncate, -1, ENOSPC, (int a, off_t b), (a, b))
WRAP(ssize_t, write, -1, ENOSPC, (int a, const void *b, size_t c), (a, b, c))
WRAP(ssize_t, writev, -1, ENOMEM, (int a, const void *b, int c), (a, b, c))
WRAP(ssize_t, read, -1, ENOMEM, (int a, void *b, size_t c), (a, b, c))
WRAP(int, event_add, -1, ENOMEM, (struct event *a, const struct timeval *b), (a, b))
WRAP(int, pthread_create, EAGAIN, EAGAIN, (void *a, void *b, void *c, void *d), (a, b, c, d))
WRAP(int, posix_spawn, EAGAIN, EAGAIN, (void *a, void *b, void *c, void *d, void *e, void *f), (a, b, c, d, e, f))
/* clang-format on */
/* NOLINTEND(bugprone-macro-parentheses,bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
