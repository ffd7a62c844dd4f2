# manual_clock.c and worker/fixture.c intercept these functions.
WRAPPED_FUNCTIONS := check_transition teardown_on_key_available proctree_get_cpu_time proctree_is_listening \
	loop_get_time timer_arm timer_arm_at timer_disarm

$(BUILD)/tests/unit: $(call objects,$(wildcard tests/unit/worker/*.c))
$(BUILD)/tests/unit: private LDFLAGS += $(WRAPPED_FUNCTIONS:%=-Wl,--wrap=%)
