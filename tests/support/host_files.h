#pragma once

#include "tests/support/assertions.h"

/*
 * The config files in tests/fixtures/hosts. Each has a server "mock" that runs `mock_server first "two
 * words"` with GREETING=hello. Most have a server "remote", whose bearer token is the variable TOKEN.
 */
struct host_fixture {
        const char *name;
        const char *path;       /* relative to the home or project directory */
        int stdio_server_count; /* servers with a command */
        bool has_remote;
};

constexpr size_t HOST_FIXTURE_COUNT = 9;
extern const struct host_fixture host_fixtures[HOST_FIXTURE_COUNT];

/* Variations in how an editor saves a file. */
enum file_format {
        FILE_FORMAT_PLAIN,
        FILE_FORMAT_WINDOWS,          /* a byte-order mark and CRLF */
        FILE_FORMAT_EXTRA_WHITESPACE, /* blank lines, trailing whitespace and no final newline */
        FILE_FORMAT_COUNT,
};

/* Writes the file to its path in the sandbox, and returns its text. */
const char *host_fixture_install(const struct host_fixture *fixture, enum file_format format);
