#include "broker/base/inherited_context.h"

#include <sys/prctl.h>

#include "tests/support/support.h"

constexpr uid_t NOBODY_UID = 65534;

Test(inherited_context, rejects_oom_score_adj_below_the_broker_minimum) {
        CLEANUP(buffer_deinit) struct buffer error_message = {};
        CLEANUP(spec_freep) struct spec *spec = nullptr;

        if (geteuid() == 0)
                CHECK_SYSCALL(setuid(NOBODY_UID) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0);
        CHECK_SYSCALL(spec_new(&spec) == 0 && spec_inherit(spec) == 0);
        inherited_context_reset();
        ASSERT_EQUAL(inherited_context_check_spec(spec, &error_message), 0);

        spec->settings.oom_score_adj = -1001;
        ASSERT_EQUAL(inherited_context_check_spec(spec, &error_message), -EPERM);
        ASSERT_CONTAINS(buffer_to_string(&error_message), "oom_score_adj");
}
