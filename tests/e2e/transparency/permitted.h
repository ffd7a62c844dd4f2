#pragma once

#include "tests/e2e/transparency/observation.h"
#include "tests/fixtures/probe/scenario.h"

/* Returns what a run through the broker must observe, given the `direct` run of the same scenario. */
struct observation permitted_apply_differences(const struct scenario *scenario, struct observation direct,
                                               const struct observation *brokered);

/* Waits until the broker's log has each line that permitted_apply_differences() removes from stdout. */
void permitted_wait_for_logged_lines(const struct scenario *scenario);
