/* The four state machines of broker/pool and broker/proxy. */

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "tests/unit/worker/fixture.h"

static const struct {
        const char *name;
        const uint8_t *transitions;
        unsigned state_count;
} machines[] = {
        { "lease", lease_transitions, LEASE_STATE_COUNT },
        { "binding", binding_transitions, BINDING_STATE_COUNT },
        { "request", request_transitions, REQUEST_STATE_COUNT },
        { "session", session_transitions, PROTOCOL_STATE_COUNT },
};

Test(transitions, worker_tests_take_every_allowed_transition, .init = sandbox_open, .fini = sandbox_close) {
        run_all_worker_tests();
        for (size_t i = 0; i < ARRAY_SIZE(machines); i++) {
                for (unsigned from = 0; from < machines[i].state_count; from++) {
                        unsigned missing = machines[i].transitions[from] &
                                           ~get_reached_states(machines[i].transitions, from);

                        cr_expect_eq(missing, 0, "no test takes a %s from state %u to the states %#x",
                                     machines[i].name, from, missing);
                }
        }
}

static bool does_transition_abort(const uint8_t *transitions, unsigned from, unsigned to) {
        pid_t child = fork();
        int status;

        if (child == 0) {
                prctl(PR_SET_DUMPABLE, 0);
                signal(SIGABRT, SIG_DFL);
                close(STDERR_FILENO);
                check_transition(transitions, from, to);
                _exit(0);
        }
        CHECK_SYSCALL(child > 0 && waitpid(child, &status, 0) == child);
        return WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
}

Test(transitions, transition_that_is_not_in_the_table_aborts) {
        cr_assert(does_transition_abort(lease_transitions, LEASE_CLOSING, LEASE_OPEN));
        cr_assert(does_transition_abort(request_transitions, REQUEST_DRAINING, REQUEST_QUEUED));
        cr_assert_not(does_transition_abort(request_transitions, REQUEST_DRAINING, REQUEST_DONE));
}
