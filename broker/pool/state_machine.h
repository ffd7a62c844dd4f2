#pragma once

#include "common/util.h"

/* A transition table has, for each state, the BIT() of each state that may follow it. Aborts on any other. */
void check_transition(const uint8_t *transitions, unsigned from_state, unsigned to_state);
