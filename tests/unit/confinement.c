#include "client/lib/confinement.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/securebits.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "tests/support/support.h"

#define NOBODY 65534

/* Forks a child that calls `change` and then blocks. It acts as the broker in comparisons. */
static pid_t fork_with_change(bool (*change)(void)) {
        bool has_changed = false;
        int pipe_fds[2];

        CHECK_SYSCALL(pipe(pipe_fds) == 0);
        pid_t pid = fork();
        if (pid == 0) {
                has_changed = change() && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0;
                if (write(pipe_fds[1], &has_changed, sizeof(has_changed)) > 0)
                        pause();
                _exit(EXIT_FAILURE);
        }
        CHECK_SYSCALL(pid > 0 && read(pipe_fds[0], &has_changed, sizeof(has_changed)) > 0);
        require(has_changed, "the privileges to confine a process");
        return pid;
}

static const char *get_mismatch(pid_t pid) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        int r = confinement_compare(pid, &error_message);

        ASSERT_EQUAL(r, error_message.size ? -EPERM : 0);
        return format_string("%s", buffer_to_string(&error_message));
}

static bool change_nothing(void) {
        return true;
}

static bool change_root_directory(void) {
        return chroot("/usr") == 0 && chdir("/") == 0;
}

static bool drop_capability(void) {
        return prctl(PR_CAPBSET_DROP, CAP_CHOWN) == 0;
}

static bool change_group(void) {
        return setgid(NOBODY) == 0;
}

static bool install_seccomp_filter(void) {
        struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);

        return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 1, &allow }) == 0;
}

static bool increase_nice_value(void) {
        return setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + 1) == 0;
}

static bool disable_dumpable(void) {
        return prctl(PR_SET_DUMPABLE, 0) == 0;
}

static bool add_primary_group(void) {
        return setgroups(1, &(gid_t){ getegid() }) == 0;
}

static bool add_other_group(void) {
        return setgroups(1, &(gid_t){ NOBODY }) == 0;
}

static bool change_inheritable_and_effective_sets(void) {
        struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
        struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];

        if (syscall(SYS_capget, &header, sets) < 0)
                return false;
        sets[0].inheritable |= CAP_TO_MASK(CAP_CHOWN);
        sets[0].effective = 0;
        return syscall(SYS_capset, &header, sets) == 0;
}

Test(confinement, differences_that_grant_no_privilege_are_accepted) {
        require(setgroups(0, nullptr) == 0, "root, to change groups");
        ASSERT_TEXT(get_mismatch(fork_with_change(add_primary_group)), "");
        ASSERT_TEXT(get_mismatch(fork_with_change(change_inheritable_and_effective_sets)), "");
        ASSERT_CONTAINS(get_mismatch(fork_with_change(add_other_group)), "groups");
}

Test(confinement, root_whose_children_get_no_capabilities_cannot_use_a_broker_that_has_them) {
        pid_t pid = fork_with_change(change_nothing);

        require(prctl(PR_SET_SECUREBITS, SECBIT_NOROOT) == 0, "root, to set securebits");
        ASSERT_CONTAINS(get_mismatch(pid), "permitted capabilities");
}

Test(confinement, a_fork_matches_until_it_exits) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        pid_t pid = fork_with_change(change_nothing);

        ASSERT_TEXT(get_mismatch(pid), "");
        process_signal(pid, SIGKILL);
        WAIT_UNTIL_EXITED(pid);
        ASSERT_EQUAL(confinement_compare(pid, &error_message), -ESRCH);
}

Test(confinement, each_mismatch_is_named) {
        ASSERT_CONTAINS(get_mismatch(fork_with_change(change_root_directory)), "root directory");
        ASSERT_CONTAINS(get_mismatch(fork_with_change(drop_capability)), "bounding set");
        ASSERT_CONTAINS(get_mismatch(fork_with_change(change_group)), "group id");
        ASSERT_CONTAINS(get_mismatch(fork_with_change(install_seccomp_filter)), "seccomp");
}

Test(confinement, an_unused_pid_namespace_is_a_mismatch) {
        pid_t pid = fork_with_change(change_nothing);

        require(unshare(CLONE_NEWPID) == 0, "the privilege to create a PID namespace");
        ASSERT_CONTAINS(get_mismatch(pid), "PID namespace");
        /* The leak checker needs the original namespace. */
        CHECK_SYSCALL(setns(open("/proc/self/ns/pid", O_RDONLY | O_CLOEXEC), CLONE_NEWPID) == 0);
}

Test(confinement, a_user_cannot_use_an_unreadable_broker_or_one_with_a_higher_nice_value) {
        if (geteuid() == 0)
                CHECK_SYSCALL(setuid(NOBODY) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0);
        pid_t unchanged_pid = fork_with_change(change_nothing);

        ASSERT_CONTAINS(get_mismatch(fork_with_change(increase_nice_value)), "nice");
        ASSERT_CONTAINS(get_mismatch(fork_with_change(disable_dumpable)), "counts as confined");
        CHECK_SYSCALL(increase_nice_value());
        ASSERT_TEXT(get_mismatch(unchanged_pid), "");
}
