#pragma once

#include "broker/base/loop.h"

/* From here on, only loop_advance_clock() changes the time of `loop`. One loop at a time has this clock. */
void loop_use_manual_clock(struct loop *loop, uint64_t start_time);

/* Runs all tasks and deferred work. Then fires each timer that is due within `duration` (inclusive), ordered
 * by deadline and then by arming, with the clock at that deadline, and runs tasks and deferred work after
 * each. Never blocks, and polls no descriptor. */
void loop_advance_clock(struct loop *loop, uint64_t duration);
