#include "broker/pool/state_machine.h"

void check_transition(const uint8_t *transitions, unsigned from_state, unsigned to_state) {
        INVARIANT(transitions[from_state] & BIT(to_state));
}
