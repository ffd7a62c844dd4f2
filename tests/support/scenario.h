#pragma once

#include "tests/support/support.h"

/*
 * A scenario is one test body that runs on a direct connection, as the control, and through `mcpool run`.
 * Its parameter `launcher` is the text that precedes the server's command.
 */

#define LAUNCHER_DIRECT ""
#define LAUNCHER_DEFAULT "mcpool run --"

#define SCENARIO_TEST(suite, name, suffix, launcher)                                                         \
        static void run_##name(const char *);                                                                \
        Test(suite, name##_##suffix) {                                                                       \
                run_##name(launcher);                                                                        \
        }

/* Defines the tests NAME_direct and NAME_default. The body follows. */
#define SCENARIO(suite, name)                                                                                \
        SCENARIO_TEST(suite, name, direct, LAUNCHER_DIRECT)                                                  \
        SCENARIO_TEST(suite, name, default, LAUNCHER_DEFAULT)                                                \
        static void run_##name(const char *launcher)

/* Also defines NAME_reuse and NAME_shared. */
#define SCENARIO_WITH_POOLING(suite, name)                                                                   \
        SCENARIO_TEST(suite, name, reuse, "mcpool run --mode reuse --")                                      \
        SCENARIO_TEST(suite, name, shared, "mcpool run --mode shared --")                                    \
        SCENARIO(suite, name)

static inline bool launcher_uses_broker(const char *launcher) {
        return launcher[0] != '\0';
}

static inline bool launcher_uses_pooling(const char *launcher) {
        return strstr(launcher, "--mode") != nullptr;
}

/* Asserts that the broker has the sessions, since a shim that fell back to a direct run would not test it. */
static inline void wait_for_sessions(const char *launcher, int session_count) {
        if (launcher_uses_broker(launcher))
                WAIT_UNTIL(count_sessions() == session_count);
}

/* The command that runs fixtures/scenario_server.mjs with `flags`, preceded by `launcher`. */
static inline const char *format_server_command(const char *launcher, const char *flags) {
        return format_string("%s node '%s' %s", launcher,
                             get_source_path("tests/fixtures/scenario_server.mjs"), flags);
}
