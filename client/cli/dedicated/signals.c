#include "client/cli/dedicated/signals.h"

#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "common/util.h"

constexpr uint64_t SIGNAL_HANDLER_TIMEOUT = 5 * SECOND;

/* Sent from the shim to the filter. */
struct signal_record {
        int number;
        int code;
        uint64_t value; /* of sigqueue() */
};

static bool is_stop_signal(int number) {
        return number == SIGTSTP || number == SIGTTIN || number == SIGTTOU;
}

static bool terminates_by_default(int number) {
        return !is_stop_signal(number) && number != SIGCHLD && number != SIGCONT && number != SIGURG &&
               number != SIGWINCH;
}

static sigset_t make_set(int number) {
        sigset_t set;

        sigemptyset(&set);
        sigaddset(&set, number);
        return set;
}

int signals_init(struct signal_state *state) {
        sigset_t all_signals;

        sigfillset(&all_signals);
        state->fd = signalfd(-1, &all_signals, SFD_CLOEXEC | SFD_NONBLOCK);
        if (state->fd < 0)
                return -errno;
        sigprocmask(SIG_SETMASK, nullptr, &state->inherited_mask);
        state->was_sigchld_ignored = signal(SIGCHLD, SIG_DFL) == SIG_IGN;
        signals_unblock(state);
        return 0;
}

void signals_block_all(struct signal_state *state) {
        sigset_t all_signals;

        sigfillset(&all_signals);
        sigprocmask(SIG_SETMASK, &all_signals, nullptr);
        sigemptyset(&state->received);
        state->last_terminating_at = 0;
}

void signals_unblock(const struct signal_state *state) {
        sigset_t mask = state->inherited_mask;

        sigaddset(&mask, SIGCHLD);
        sigaddset(&mask, SIGPIPE);
        sigprocmask(SIG_SETMASK, &mask, nullptr);
}

void signals_restore(const struct signal_state *state) {
        if (state->was_sigchld_ignored)
                signal(SIGCHLD, SIG_IGN);
        sigprocmask(SIG_SETMASK, &state->inherited_mask, nullptr);
}

/* Raises the blocked signal `number`, and unblocks it briefly so that it takes effect. */
static void deliver_to_self(int number) {
        sigset_t set = make_set(number);

        raise(number);
        sigprocmask(SIG_UNBLOCK, &set, nullptr);
        sigprocmask(SIG_BLOCK, &set, nullptr);
}

void signals_forward(struct signal_state *state, int filter_pipe) {
        struct signalfd_siginfo info;

        while (read(state->fd, &info, sizeof(info)) > 0) {
                int number = (int)info.ssi_signo;
                struct signal_record record = { number, info.ssi_code, info.ssi_ptr };

                /* These two result from this process's own children and writes. */
                if ((number == SIGCHLD && info.ssi_code > 0) ||
                    (number == SIGPIPE && (pid_t)info.ssi_pid == getpid()))
                        continue;
                sigaddset(&state->received, number);
                if (terminates_by_default(number))
                        state->last_terminating_at = get_monotonic_time();
                state->is_stop_requested =
                        is_stop_signal(number) || (state->is_stop_requested && number != SIGCONT);
                /* This fails once the server has exited, possibly because of this signal. */
                [[maybe_unused]] ssize_t size = write(filter_pipe, &record, sizeof(record));
        }
}

/* A server may handle SIGHUP or SIGUSR1 and continue, so a much later crash still counts as a crash. */
bool signals_caused_exit(const struct signal_state *state, int status) {
        bool is_recent = state->last_terminating_at &&
                         get_monotonic_time() - state->last_terminating_at < SIGNAL_HANDLER_TIMEOUT;
        bool is_shutdown = sigismember(&state->received, SIGTERM) || sigismember(&state->received, SIGINT) ||
                           sigismember(&state->received, SIGQUIT);

        if (WIFEXITED(status))
                return is_recent || is_shutdown;
        return sigismember(&state->received, WTERMSIG(status)) || (is_recent && is_shutdown);
}

void signals_mirror_stop(struct signal_state *state, int number) {
        if (state->is_stop_requested)
                deliver_to_self(number);
}

int signals_mirror_exit(int status) {
        if (WIFEXITED(status))
                return WEXITSTATUS(status);
        prctl(PR_SET_DUMPABLE, 0); /* the server has dumped its own core */
        signal(WTERMSIG(status), SIG_DFL);
        deliver_to_self(WTERMSIG(status));
        return 128 + WTERMSIG(status);
}

static bool consume_pending_signal(int number) {
        sigset_t set = make_set(number);

        return sigtimedwait(&set, nullptr, &(struct timespec){}) == number;
}

static void send_signal(int pidfd, const struct signal_record *record) {
        siginfo_t info = { .si_signo = record->number, .si_code = SI_QUEUE };

        info.si_pid = getpid();
        info.si_uid = getuid();
        info.si_value.sival_ptr = (void *)(uintptr_t)record->value;
        pidfd_send_signal(pidfd, record->number, record->code == SI_QUEUE ? &info : nullptr, 0);
}

/*
 * The kernel signals the newest member of a group first, so the filter receives a group signal before the
 * shim does. Standard signals do not queue, so one pending instance covers all records of its number in a
 * batch.
 */
void signals_run_filter(int filter_pipe, int server_pidfd, pid_t server_pid, bool is_shim_group_leader) {
        bool has_forwarded_stop = false;
        struct signal_record records[64];

        for (ssize_t size; (size = read(filter_pipe, records, sizeof(records))) > 0;) {
                /* Without the shim, the server would lead the group and could not leave it. */
                bool misses_group_signals = is_shim_group_leader && getpgid(server_pid) != getpgrp();
                sigset_t sent_to_group;

                sigemptyset(&sent_to_group);
                for (size_t i = 0; i < (size_t)size / sizeof(records[0]); i++) {
                        int number = records[i].number;
                        bool can_be_for_group = records[i].code != SI_QUEUE && records[i].code != SI_TKILL;
                        bool is_for_group = can_be_for_group &&
                                            (consume_pending_signal(number) ||
                                             (number < SIGRTMIN && sigismember(&sent_to_group, number)));

                        if (is_for_group)
                                sigaddset(&sent_to_group, number);
                        /* A SIGCONT to the group may have arrived before a forwarded stop signal. */
                        if (is_for_group && !misses_group_signals &&
                            !(number == SIGCONT && has_forwarded_stop))
                                continue;
                        send_signal(server_pidfd, &records[i]);
                        has_forwarded_stop =
                                is_stop_signal(number) || (has_forwarded_stop && number != SIGCONT);
                }
        }
}
